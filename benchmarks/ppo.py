"""A masked ClipPPO loss with its backward pass: ours, TorchRL's, one by hand, and the networks alone."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torchrl.modules
import torchrl.objectives
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import torchrl_shapes

from .contenders import NETWORKS, Batch, Calls, by_products, by_selects, network, score

AGENTS = 4


def _entries(batch: Batch, policy: nn.Module) -> dict[str, Tensor]:
    """The stored log-probs are near the policy's, so that some ratios are clipped."""
    rows, device = len(batch.mask), batch.mask.device
    widths = {"observation": 32, "advantage": 1, "value_target": 1}
    entries = {key: torch.randn(rows, width, device=device) for key, width in widths.items()}
    with torch.no_grad():
        log_prob = score(by_selects, policy(entries["observation"]), batch.mask, batch.action)[0]
    stored = log_prob + 0.1 * torch.randn_like(log_prob)
    return entries | {"action_mask": batch.mask, "action": batch.action, "action_log_prob": stored}


def _with_backward(terms: Callable[[], Any], policy: nn.Sequential, value: nn.Module) -> Callable[[], Any]:
    parameters = [*policy.parameters(), *value.parameters()]

    def step() -> Any:
        for parameter in parameters:
            parameter.grad = None
        first, *others = found = terms()
        sum(others, first).backward()
        return *found, parameters[0].grad, parameters[-1].grad

    return step


def _loss(
    networks: list[Any], data: TensorDict, library: Any, wrap: Callable[[Any], Any], *group: str
) -> Callable[[], Any]:
    policy, value = copy.deepcopy(networks)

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
    plain = torchrl.objectives.ClipPPOLoss(actor, critic)
    plain.set_keys(advantage=key("advantage"), value_target=key("value_target"), value=key("state_value"))
    loss = wrap(plain)

    def terms() -> Any:
        out = loss(data)
        return out["loss_objective"], out["loss_entropy"], out["loss_critic"]

    return _with_backward(terms, policy, value)


def our_step(networks: list[Any], data: TensorDict, wrap: Callable[[Any], Any]) -> Callable[[], Any]:
    return _loss(networks, data, torchrl_shapes, wrap)


def _by_hand(networks: list[Any], entries: dict[str, Tensor], way: Callable[..., Any]) -> Callable[[], Any]:
    policy, value = copy.deepcopy(networks)
    seen, mask, action, stored = (
        entries[key] for key in ("observation", "action_mask", "action", "action_log_prob")
    )
    advantage, target, logged = entries["advantage"][:, 0], entries["value_target"], {}

    def terms() -> Any:
        log_prob, entropy = score(way, policy(seen), mask, action)
        log_ratio, values = log_prob - stored, value(seen)
        ratio = log_ratio.exp()
        objective = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        with torch.no_grad():
            logged["kl_approx"] = -log_ratio.mean()
            logged["clip_fraction"] = ((ratio - 1).abs() > 0.2).float().mean()
            logged["explained_variance"] = 1 - (target - values).var() / target.var()
        return objective, -0.01 * entropy.mean(), nn.functional.smooth_l1_loss(values, target)

    return _with_backward(terms, policy, value)


def _networks_alone(networks: list[Any], seen: Tensor) -> Callable[[], Any]:
    policy, value = copy.deepcopy(networks)
    return _with_backward(lambda: (policy(seen).mean(), value(seen).mean()), policy, value)


def set_up(batch: Batch) -> tuple[list[Any], TensorDict]:
    networks = [network(width).to(batch.mask.device) for width in (batch.mask.shape[1], 1)]
    return networks, TensorDict(_entries(batch, networks[0]), [len(batch.mask)])


def against_peers(batch: Batch, compiled: bool = False) -> Calls:
    networks, data = set_up(batch)
    calls = {
        "ours": our_step(networks, data, torchrl_shapes.wrap),
        "TorchRL": _loss(networks, data, torchrl.modules, lambda loss: loss),
        **{
            f"PPO by hand: {way.__name__}": _by_hand(networks, dict(data), way)
            for way in (by_selects, by_products)
        },
        NETWORKS: _networks_alone(networks, data["observation"]),
        "ours, unwrapped": our_step(networks, data, lambda loss: loss),
    }
    if compiled:
        calls["ours, compiled"] = our_step(
            networks, data, lambda loss: torch.compile(torchrl_shapes.wrap(loss), dynamic=False)
        )
    return calls


def layouts(batch: Batch) -> tuple[Calls, Calls, Calls]:
    """Ours and TorchRL's on the same rows: as they are, with a tenth padding, and as teams of agents."""
    networks, data = set_up(batch)
    rows = torch.arange(len(data), device=batch.mask.device)
    padded = data.copy().set(("collector", "mask"), rows < 0.9 * len(data))
    teams = TensorDict(agents=data.reshape(-1, AGENTS), batch_size=[len(data) // AGENTS])
    first, second, third = (
        {
            "ours": _loss(networks, each, torchrl_shapes, torchrl_shapes.wrap, *group),
            "TorchRL": _loss(networks, each, torchrl.modules, lambda loss: loss, *group),
        }
        for each, *group in ([data], [padded], [teams, "agents"])
    )
    return first, second, third
