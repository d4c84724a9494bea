"""Stores what a release can store, with the numbers that it gives, for later releases to open.

Run it once for each release, with that release's package first on the path:

    python -m tests.released.store 0.1.0
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torchrl.objectives
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymEnv, OpenSpielEnv
from torchrl.modules import LLMMaskedCategorical, ProbabilisticActor, QValueActor
from torchrl.objectives.llm import GRPOLoss
from torchrl.objectives.value import GAE, TDLambdaEstimator, VTrace

import torchrl_shapes
from torchrl_shapes import MaskedCategorical, ReadActionMask, from_sequences, to_sequences, wrap


class Doubled(torchrl.objectives.A2CLoss):
    """A user's subclass."""

    def forward(self, tensordict):
        return super().forward(tensordict) * 2


class Tokens(nn.Linear):
    """A language model that names no class of transformers."""

    def get_dist(self, tensordict, **_):
        return LLMMaskedCategorical(self(tensordict["observation"]), tensordict["collector", "mask"])


def make_batch():
    """`[2, 5]`, with an episode end, a padded step and a stray axis in the mask."""
    seen, done = torch.randn(2, 6, 3), torch.zeros(2, 5, 1, dtype=torch.bool)
    done[0, 2] = True
    action, mask = torch.randint(4, (2, 5)), torch.rand(2, 6, 1, 4) < 0.6
    mask[:, :5].scatter_(-1, action[..., None, None], True)
    mask[:, 5, :, 0] = True
    entries = {
        "observation": seen[:, :5],
        "action_mask": mask[:, :5],
        "action": action,
        "on_turn": torch.arange(10).reshape(2, 5) % 2 == 0,
        "action_log_prob": -torch.rand(2, 5),
        "advantage": torch.randn(2, 5, 1),
        "value_target": torch.randn(2, 5, 1),
        "collector": {
            "traj_ids": torch.tensor([[0, 0, 0, 2, 2], [1, 1, 1, 1, 1]]),
            "mask": torch.arange(10).reshape(2, 5) < 9,
        },
        "next": {
            "observation": seen[:, 1:],
            "action_mask": mask[:, 1:],
            "reward": torch.randn(2, 5, 1),
            "done": done,
            "terminated": done,
        },
    }
    return TensorDict(entries, [2, 5]).clone()


def actor():
    net = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    return ProbabilisticActor(net, keys, distribution_class=MaskedCategorical, return_log_prob=True)


def critic():
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])


def ppo():
    return wrap(torchrl.objectives.ClipPPOLoss(actor(), critic()))


def taxi(transform):
    return GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(transform)


def make_things(batch):
    from tests.released.store import Doubled, Tokens  # Not under the name `__main__`.

    logits, mask, action = torch.randn(2, 5, 4), batch["action_mask"][:, :, 0], batch["action"]
    with_estimator, used = ppo(), MaskedCategorical(logits, mask=mask)
    with_estimator(batch.exclude("advantage"))
    used.sample(), used.log_prob(action)
    q = QValueActor(nn.Linear(3, 4), action_space="categorical", action_mask_key="action_mask")
    dqn = wrap(torchrl.objectives.DQNLoss(q, action_space="categorical", delay_value=False))
    dqn(batch.copy())
    attached = ReadActionMask()
    taxi(attached).rollout(2)
    heads = {"kind": MaskedCategorical, "target": MaskedCategorical}
    params = {
        "kind": {"logits": logits, "mask": mask},
        "target": {"logits": torch.randn(2, 5, 4, 4), "mask": mask},
    }
    structure = {"when": {"target": {"kind": [1, 2]}}, "given": {"target": "kind"}}
    game = OpenSpielEnv("cliff_walking", categorical_actions=True).append_transform(ReadActionMask())
    game.rollout(2)
    grpo = GRPOLoss(Tokens(3, 4), masking_strategy="generic")
    grpo.set_keys(action="action", sample_log_prob="action_log_prob")
    bitmask = (mask * 2 ** torch.arange(4)).sum(-1, keepdim=True).int()
    return {
        "game": game,
        "tokens": wrap(grpo),
        "distribution, bitmask": MaskedCategorical(logits, bitmask=bitmask),
        "loss, with turns": wrap(torchrl.objectives.ClipPPOLoss(actor(), critic()), turn_key="on_turn"),
        "estimator, as stored": wrap(GAE(gamma=0.9, lmbda=0.8, value_network=critic()), find_order=False),
        "composite": torchrl_shapes.MaskedComposite(TensorDict(params, [2, 5]), heads, **structure),
        "slate": torchrl_shapes.MaskedPlackettLuce(logits, mask=mask, k=2),
        "function, top_mask": partial(torchrl_shapes.top_mask, k=2),
        "function, layer": torchrl_shapes.MaskedLinear(4, 4),
        "loss, with a spec": wrap(
            Doubled(actor(), critic()), torchrl_shapes.LossSpec(scalars=[("next", "reward")])
        ),
        "distribution, tempered": MaskedCategorical(logits, mask=mask, temperature=0.5),
        "loss": ppo(),
        "loss, ready-made": torchrl_shapes.ClipPPOLoss(actor(), critic(), functional=False),
        "loss, with its estimator": with_estimator,
        "loss, DQN": dqn,
        "loss, subclass": wrap(Doubled(actor(), critic())),
        "estimator": wrap(GAE(gamma=0.9, lmbda=0.8, value_network=critic())),
        "estimator, TD": wrap(TDLambdaEstimator(gamma=0.9, lmbda=0.8, value_network=critic(), shifted=True)),
        "estimator, V-trace": wrap(VTrace(gamma=0.9, actor_network=actor(), value_network=critic())),
        "actor": actor(),
        "distribution": MaskedCategorical(logits, mask=mask),
        "distribution, used": used,
        "distribution, indices": MaskedCategorical(logits, indices=action.unsqueeze(-1).expand(2, 5, 2)),
        "distribution, one-hot": torchrl_shapes.MaskedOneHotCategorical(logits, mask=mask),
        "distribution, multi": torchrl_shapes.MaskedMultiCategorical(logits, mask=mask, nvec=[1, 3]),
        "transform": ReadActionMask(),
        "transform, used": attached,
        "report": torchrl_shapes.check(batch, ppo()),
        "state_dict": ppo().state_dict(),
        "sequences": to_sequences(batch, 2),
    }


def numbers(name, thing, batch):
    """What a stored thing gives when it is put to use."""
    kind, batch = name.split(",")[0], batch.clone()
    if kind == "state_dict":
        loss = ppo()
        loss.load_state_dict(thing)
        kind, thing = "loss", loss
    if kind == "loss":
        return thing(batch.exclude("advantage") if "estimator" in name else batch).detach().to_dict()
    if kind == "tokens":
        return thing(batch).to_tensordict(retain_none=False).detach().to_dict()
    if kind == "game":
        thing.set_seed(0)
        up = TensorDict({("agents", "action"): torch.tensor([1])})
        return thing.rollout(3, lambda tensordict: tensordict.update(up))["next", "agents", "reward"]
    if kind == "estimator":
        return thing(batch).select("advantage", "value_target").to_dict()
    if kind == "actor":
        with torch.no_grad():
            return thing.get_dist(batch).log_prob(batch["action"])
    if kind == "distribution":
        return thing.entropy(), thing.log_prob(thing.mode), thing.probs, thing.mode
    if kind == "composite":
        return thing.entropy(), thing.mode.to_dict(), thing.log_prob(thing.mode).to_dict()
    if kind == "slate":
        return thing.mode, thing.log_prob(thing.mode)
    if kind == "function":
        with torch.no_grad():
            return thing(torch.arange(40.0).sin().reshape(2, 5, 4), batch["action_mask"][:, :, 0])
    if kind == "transform":
        env = taxi(thing.clone())
        env.set_seed(0)
        return env.reset()["action_mask"]
    if kind == "report":
        return torch.tensor([thing.ok, len(thing.findings), len(thing.shapes), *str(thing).encode()])
    return from_sequences(thing).to_dict()


if __name__ == "__main__":
    torch.manual_seed(0)
    data = make_batch()
    things, folder = make_things(data), Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    torch.save(things, folder / "things.pt")
    expected = {name: numbers(name, thing, data) for name, thing in things.items()}
    torch.save({"batch": data.to_dict(), "numbers": expected}, folder / "numbers.pt")
