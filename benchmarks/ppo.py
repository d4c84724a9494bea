"""A masked ClipPPO loss with its backward pass: ours, TorchRL's, one by hand, and the networks alone."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchrl.modules
import torchrl.objectives
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import torchrl_shapes

from .contenders import NETWORKS, Batch, Calls, by_products, by_selects, network, score

AGENTS = 4
BY_HAND = "PPO by hand"
Terms = Callable[[TensorDict], tuple[Tensor, ...]]


class Contender(NamedTuple):
    """The terms of a loss, on its own copy of the networks."""

    terms: Terms
    parameters: list[nn.Parameter]


def _entries(batch: Batch, policy: nn.Module) -> dict[str, Tensor]:
    """The stored log-probs are near the policy's, so that some ratios are clipped."""
    rows, device = len(batch.mask), batch.mask.device
    widths = {"observation": 32, "advantage": 1, "value_target": 1}
    entries = {key: torch.randn(rows, width, device=device) for key, width in widths.items()}
    with torch.no_grad():
        log_prob = score(by_selects, policy(entries["observation"]), batch.mask, batch.action)[0]
    stored = log_prob + 0.1 * torch.randn_like(log_prob)
    return entries | {"action_mask": batch.mask, "action": batch.action, "action_log_prob": stored}


def _with_backward(contender: Contender, data: Any) -> Callable[[], Any]:
    terms, parameters = contender

    def step() -> Any:
        for parameter in parameters:
            parameter.grad = None
        first, *others = found = terms(data)
        sum(others, first).backward()
        return *found, parameters[0].grad, parameters[-1].grad

    return step


def clip_ppo(policy: nn.Module, value: nn.Module, library: Any, *group: str, **options: Any) -> Any:
    """TorchRL's loss, on the `MaskedCategorical` of `library`."""

    def key(name: str) -> Any:
        return (*group, name) if group else name

    actor = torchrl.modules.ProbabilisticActor(
        TensorDictModule(policy, [key("observation")], [key("logits")]),
        in_keys={"logits": key("logits"), "mask": key("action_mask")},
        out_keys=[key("action")],
        distribution_class=library.MaskedCategorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(value, [key("observation")], [key("state_value")])
    loss = torchrl.objectives.ClipPPOLoss(actor, critic, **options)
    loss.set_keys(advantage=key("advantage"), value_target=key("value_target"), value=key("state_value"))
    return loss


def terms_of(loss: Any) -> Terms:
    def terms(data: TensorDict) -> Any:
        out = loss(data)
        return out["loss_objective"], out["loss_entropy"], out["loss_critic"]

    return terms


def _loss(networks: list[Any], library: Any, wrap: Callable[[Any], Any], *group: str) -> Contender:
    policy, value = copy.deepcopy(networks)
    parameters = [*policy.parameters(), *value.parameters()]
    return Contender(terms_of(wrap(clip_ppo(policy, value, library, *group))), parameters)


def our_step(networks: list[Any], data: TensorDict, wrap: Callable[[Any], Any]) -> Callable[[], Any]:
    return _with_backward(_loss(networks, torchrl_shapes, wrap), data)


def _by_hand(networks: list[Any], way: Callable[..., Any]) -> Contender:
    (policy, value), logged = copy.deepcopy(networks), {}

    def terms(data: Any) -> Any:
        seen, advantage, target = data["observation"], data["advantage"], data["value_target"]
        log_prob, entropy = score(way, policy(seen), data["action_mask"], data["action"])
        log_ratio, values = log_prob - data["action_log_prob"], value(seen)
        ratio, advantage = log_ratio.exp(), advantage.flatten()
        objective = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        with torch.no_grad():
            logged["kl_approx"] = -log_ratio.mean()
            logged["clip_fraction"] = ((ratio - 1).abs() > 0.2).float().mean()
            logged["explained_variance"] = 1 - (target - values).var() / target.var()
        return objective, -0.01 * entropy.mean(), nn.functional.smooth_l1_loss(values, target)

    return Contender(terms, [*policy.parameters(), *value.parameters()])


def _networks_alone(networks: list[Any]) -> Contender:
    policy, value = copy.deepcopy(networks)
    parameters = [*policy.parameters(), *value.parameters()]
    return Contender(lambda seen: (policy(seen).mean(), value(seen).mean()), parameters)


def contenders(networks: list[Any]) -> dict[str, Contender]:
    return {
        "ours": _loss(networks, torchrl_shapes, torchrl_shapes.wrap),
        "TorchRL": _loss(networks, torchrl.modules, lambda loss: loss),
        **{f"{BY_HAND}: {way.__name__}": _by_hand(networks, way) for way in (by_selects, by_products)},
    }


def padded(data: TensorDict) -> TensorDict:
    """`data`, with its last tenth excluded."""
    rows = torch.arange(len(data), device=data["action"].device)
    return data.copy().set(("collector", "mask"), rows < 0.9 * len(data))


def set_up(batch: Batch) -> tuple[list[Any], TensorDict]:
    networks = [network(width).to(batch.mask.device) for width in (batch.mask.shape[1], 1)]
    return networks, TensorDict(_entries(batch, networks[0]), [len(batch.mask)])


def against_peers(batch: Batch, compiled: bool = False) -> Calls:
    networks, data = set_up(batch)
    bare = dict(data) | {"advantage": data["advantage"].flatten()}
    calls = {
        name: _with_backward(contender, bare if name.startswith(BY_HAND) else data)
        for name, contender in contenders(networks).items()
    }
    calls[NETWORKS] = _with_backward(_networks_alone(networks), data["observation"])
    calls["ours, unwrapped"] = our_step(networks, data, lambda loss: loss)
    if compiled:
        calls["ours, compiled"] = our_step(
            networks, data, lambda loss: torch.compile(torchrl_shapes.wrap(loss), dynamic=False)
        )
    return calls


def layouts(batch: Batch) -> tuple[Calls, Calls, Calls]:
    """Ours and TorchRL's on the same rows: as they are, with a tenth padding, and as teams of agents."""
    networks, data = set_up(batch)
    teams = TensorDict(agents=data.reshape(-1, AGENTS), batch_size=[len(data) // AGENTS])
    first, second, third = (
        {
            "ours": _with_backward(_loss(networks, torchrl_shapes, torchrl_shapes.wrap, *group), each),
            "TorchRL": _with_backward(_loss(networks, torchrl.modules, lambda loss: loss, *group), each),
        }
        for each, *group in ([data], [padded(data)], [teams, "agents"])
    )
    return first, second, third
