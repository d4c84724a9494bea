"""Us and the peers, each as a call with no arguments that does one whole piece of work."""

import copy
import functools
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch
import torchrl.modules
import torchrl.objectives
from sb3_contrib.common.maskable.distributions import (
    MaskableCategorical,
    MaskableMultiCategoricalDistribution,
)
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.objectives.value import GAE

import torchrl_shapes

Calls = dict[str, Callable[[], Any]]
# Lower bounds, which do only a part of the work.
FLOOR, NETWORKS = "memory floor", "networks alone"


class Batch(NamedTuple):
    logits: Tensor
    mask: Tensor
    action: Tensor


def make_batch(
    rows: int, nvec: tuple[int, ...], legal: float, device: str, dtype: torch.dtype = torch.float32
) -> Batch:
    """Each slot is legal with probability `legal`, and each head's action is legal in any case."""
    action = torch.stack([torch.randint(n, (rows,), device=device) for n in nvec], -1)
    mask = torch.rand(rows, sum(nvec), device=device) < legal
    for head, part in enumerate(mask.split(nvec, -1)):
        part.scatter_(-1, action[:, head, None], True)
    return Batch(torch.randn_like(mask, dtype=dtype).requires_grad_(), mask, action.squeeze(-1))


# Two ways to write it in PyTorch, since which is faster depends on the size and on torch.compile. Both give
# `exp` a 0 in masked slots, as it is slow on very negative numbers. Each returns `logit - top` and its `exp`.


def by_selects(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    top = torch.where(mask, logits.detach(), -inf).amax(-1, keepdim=True)
    shifted = torch.where(mask, logits - top, 0)
    return shifted, torch.where(mask, shifted.exp(), 0)


def by_products(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Wrong if a masked slot holds NaN or infinity, which is allowed here for the sake of speed."""
    legal = mask.view(torch.uint8).to(logits.dtype)
    top = (logits.detach() + (legal - 1) * 1e30).amax(-1, keepdim=True)
    shifted = (logits - top) * legal
    return shifted, shifted.exp() * legal


def score(way: Callable[..., Any], logits: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    shifted, weights = way(logits, mask)
    total = weights.sum(-1)
    log_total = total.log()
    return shifted.gather(-1, action[:, None])[:, 0] - log_total, log_total - (weights * shifted).sum(
        -1
    ) / total


def _sample(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    shifted, weights = by_products(logits, mask)
    cdf = weights.cumsum(-1)
    total = cdf[:, -1:]
    action = torch.searchsorted(cdf, torch.rand_like(total) * total, right=True)
    return action[:, 0], (shifted.gather(-1, action) - total.log())[:, 0]


_compiled_score = torch.compile(score, dynamic=False, fullgraph=True)
_compiled_sample = torch.compile(_sample, dynamic=False, fullgraph=True)

CLASSES: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "ours": lambda logits, mask: torchrl_shapes.MaskedCategorical(logits, mask=mask),
    "TorchRL": lambda logits, mask: torchrl.modules.MaskedCategorical(logits, mask=mask),
    "sb3-contrib": lambda logits, mask: MaskableCategorical(logits=logits, masks=mask),
}


def _through(
    build: Callable[..., Any], logits: Tensor, mask: Tensor, action: Tensor
) -> tuple[Tensor, Tensor]:
    dist = build(logits, mask)
    return dist.log_prob(action), dist.entropy()


def _train(scorer: Callable[..., Any], batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    log_prob, entropy = scorer(*batch)
    return log_prob, entropy, torch.autograd.grad((log_prob + entropy).sum(), batch.logits)[0]


def training(batch: Batch, compiled: bool = False) -> Calls:
    """Constructor, log-prob, entropy and backward. Names that differ only after a colon are one contender."""
    scores = {name: functools.partial(_through, build) for name, build in CLASSES.items()}
    for way in by_selects, by_products:
        scores[f"PyTorch eager: {way.__name__}"] = functools.partial(score, way)
        if compiled:
            scores[f"torch.compile: {way.__name__}"] = functools.partial(_compiled_score, way)
    calls: Calls = {name: functools.partial(_train, scorer, batch) for name, scorer in scores.items()}
    return calls | {FLOOR: functools.partial(torch.empty_like(batch.logits).copy_, batch.logits.detach())}


def sampling(batch: Batch, compiled: bool = False) -> Calls:
    """Constructor, sample and its log-prob, without gradient."""
    logits = batch.logits.detach()

    @torch.no_grad()
    def draw(build: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        dist = build(logits, batch.mask)
        action = dist.sample()
        return action, dist.log_prob(action)

    calls: Calls = {name: functools.partial(draw, build) for name, build in CLASSES.items()}
    for name, sample in [("PyTorch eager", _sample)] + [("torch.compile", _compiled_sample)] * compiled:
        calls[name] = functools.partial(torch.no_grad()(sample), logits, batch.mask)
    return calls | {FLOOR: functools.partial(torch.empty_like(logits).copy_, logits)}


def multi_discrete(batch: Batch, nvec: tuple[int, ...]) -> Calls:
    """As `training`, with several heads."""

    def ours(logits: Tensor, mask: Tensor) -> Any:
        return torchrl_shapes.MaskedMultiCategorical(logits, mask=mask, nvec=nvec)

    def sb3(logits: Tensor, mask: Tensor) -> Any:
        dist = MaskableMultiCategoricalDistribution(list(nvec)).proba_distribution(logits)
        dist.apply_masking(mask)
        return dist

    builds = {"ours": ours, "sb3-contrib": sb3}
    return {
        name: functools.partial(_train, functools.partial(_through, build), batch)
        for name, build in builds.items()
    }


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, width))


def dqn_steps(batch: Batch) -> Calls:
    """A masked DQN loss, which is the cheapest that `wrap` takes, its backward pass and an Adam step."""
    (rows, n), device = batch.mask.shape, batch.mask.device
    q, done = network(n).to(device), torch.zeros(rows, 1, dtype=torch.bool, device=device)
    now, after = (
        {"observation": torch.randn(rows, 32, device=device), "action_mask": batch.mask} for _ in "ab"
    )
    after |= {"reward": torch.randn(rows, 1, device=device), "done": done, "terminated": done}
    data = TensorDict(now | {"action": batch.action, "next": after}, [rows])

    def make_step(wrap: Callable[[Any], Any]) -> Callable[[], Any]:
        own = copy.deepcopy(q)
        actor = torchrl.modules.QValueActor(own, action_space="categorical", action_mask_key="action_mask")
        loss = wrap(torchrl.objectives.DQNLoss(actor, action_space="categorical", delay_value=False))
        optimiser = torch.optim.Adam(loss.parameters(), 1e-5)

        def step() -> Any:
            value = loss(data)["loss"]
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
            return value, own[-1].weight.grad

        return step

    return {"ours": make_step(torchrl_shapes.wrap), "ours, unwrapped": make_step(lambda loss: loss)}


def cutting(steps: int) -> Callable[[], Any]:
    """`to_sequences` on flat episodes of 50 steps on average, with 8 features, cut to length 20."""
    done = torch.rand(steps, 1) < 1 / 50
    episodes = done[:, 0].cumsum(0) - done[:, 0].long()
    entries = {"observation": torch.randn(steps, 8), "action": torch.randint(6, (steps,))}
    nested = {"next": {"done": done, "reward": torch.randn(steps, 1)}, "collector": {"traj_ids": episodes}}
    return functools.partial(torchrl_shapes.to_sequences, TensorDict(entries | nested, [steps]), 20)


# The chance that an episode ends at a step.
EPISODES = {"no ends": 0, "short episodes": 0.1, "one long episode, one padded step": 0.1}


def collected(envs: int, time: int, episodes: str, counted: bool) -> TensorDict:
    """A collector's batch with 32 features. It is `counted` if a `StepCounter` wrote to it."""
    done, seen = torch.rand(envs, time, 1) < EPISODES[episodes], torch.randn(envs, time + 1, 32)
    data = TensorDict(batch_size=[envs, time], names=[None, "time"])
    if "long" in episodes:
        done[0] = False
        done[-1, -2] = True
        data["collector", "mask"] = torch.arange(envs * time).reshape(envs, time) < envs * time - 1
    first = torch.cat([torch.ones(envs, 1, dtype=torch.bool), done[:, :-1, 0]], 1)
    data["collector", "traj_ids"] = first.flatten().cumsum(0).reshape(envs, time)
    if counted:
        clock = torch.arange(time)
        data["step_count"] = (clock - (clock * first).cummax(1).values).unsqueeze(-1)
    data["observation"] = seen[:, :-1].clone()
    after = torch.where(done, torch.randn(envs, time, 32), seen[:, 1:])
    data["next"] = {
        "observation": after,
        "reward": torch.randn(envs, time, 1),
        "done": done,
        "terminated": done,
    }
    return data


def estimating(envs: int, time: int, episodes: str, critic: bool, counted: bool, device: str) -> Calls:
    data = collected(envs, time, episodes, counted).to(device)
    values = torchrl.modules.ValueOperator(network(1)).to(device)
    if not critic:
        with torch.no_grad():
            values(data), values(data["next"])

    def make_call(wrap: Callable[[Any], Any]) -> Callable[[], Any]:
        gae = wrap(GAE(gamma=0.99, lmbda=0.95, value_network=values if critic else None))
        return lambda: (gae(data.copy())["advantage"][:, :-1],)

    return {"ours": make_call(torchrl_shapes.wrap), "TorchRL": make_call(lambda gae: gae)}


def require_agreement(calls: Calls) -> None:
    """Every contender's results must be ours, up to float32 rounding."""
    ours = calls["ours"]()
    for name, call in calls.items():
        if name not in ("ours", FLOOR, NETWORKS):
            for found, wanted in zip(call(), ours, strict=True):
                atol = 1e-4 * wanted.detach().abs().max().item() + 1e-6
                torch.testing.assert_close(found, wanted, rtol=1e-4, atol=atol, msg=f"{name}: {{}}".format)


def require_right_samples(calls: Calls, batch: Batch) -> None:
    """Every contender's actions must be legal, and come with our log-probs for them."""
    for name, call in calls.items():
        if name != FLOOR:
            action, log_prob = call()
            wanted = torchrl_shapes.masked_log_prob(batch.logits.detach(), batch.mask, action)
            torch.testing.assert_close(log_prob, wanted, rtol=1e-4, atol=1e-4, msg=f"{name}: {{}}".format)
