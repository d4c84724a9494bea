"""Slates in actors, collectors, losses and `check`."""

from math import nan

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, LossModule
from torchrl.objectives.value import GAE

from torchrl_shapes import LossSpec, MaskedPlackettLuce, ShapeError, check, valid_mean, wrap
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..objectives.cases import assert_same, results
from ..versions import since
from . import by_hand

N = 4
LOSSES = [ClipPPOLoss, pytest.param(A2CLoss, marks=since(0, 14, why="A2C")), KLPENPPOLoss]


class Subclass(MaskedPlackettLuce):
    pass


def factory(logits, mask, k):
    return MaskedPlackettLuce(logits, mask=mask, k=k)


def make_actor(k, cls=MaskedPlackettLuce, mask="action_mask"):
    return ProbabilisticActor(
        TensorDictModule(nn.Linear(3, N), ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": mask},
        distribution_class=cls,
        distribution_kwargs={"k": k},
        return_log_prob=True,
    )


def make_critic():
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])


@torch.no_grad()
def collect(actor, agents=(), least=1):
    rows = (N, *agents)
    mask = (torch.rand(*rows, N) < 0.6) | (torch.rand(*rows, N).argsort(-1) < least)
    batch = TensorDict({"observation": torch.randn(*rows, 3), "action_mask": mask}, [N])
    batch.update({name: torch.randn(*rows, 1) for name in ("advantage", "value_target")})
    with set_exploration_type(ExplorationType.RANDOM):
        return actor(batch)


def seeded(loss, batch):
    torch.manual_seed(1)
    return results(loss, batch)


@pytest.mark.parametrize("cls", LOSSES)
@pytest.mark.parametrize("k", [1, 2, N])
@pytest.mark.parametrize("agents", [(), (1,), (N,)])
def test_wrapped_is_plain_with_or_without_stray_axes(cls, k, agents):
    actor, critic = make_actor(k), make_critic()
    batch = collect(actor, agents)
    actor[0].module.weight.data.mul_(1.2)
    wanted = seeded(cls(actor, critic), batch)
    assert_same(seeded(wrap(cls(actor, critic)), batch), wanted)
    for key in "action_mask", "action", "action_log_prob", "observation":
        stray = batch.copy().set(key, batch[key].unsqueeze(1))
        assert_same(seeded(wrap(cls(actor, critic)), stray), wanted, squeeze=agents == (1,))


@pytest.mark.slow
@pytest.mark.parametrize("cls", LOSSES)
@pytest.mark.parametrize("k", [1, 2, N])
@pytest.mark.parametrize("agents", [(), (N,)])
@pytest.mark.parametrize("junk", [0, -7, 99])
@pytest.mark.parametrize("how", ["padding", "turns"])
def test_excluded_rows_may_hold_anything(cls, k, agents, junk, how):
    actor = make_actor(k)
    batch = collect(actor, agents)
    counts = torch.arange(N) < 3 if how == "padding" else torch.rand(N, *agents) < 0.6
    counts[0], counts[-1] = True, False
    batch[("collector", "mask") if how == "padding" else "on_turn"] = counts
    batch["action"][~counts], batch["action_log_prob"][~counts] = junk, nan if how == "padding" else junk
    loss = wrap(cls(actor, make_critic()), **({"turn_key": "on_turn"} if how == "turns" else {}))
    assert check(batch, loss).ok
    assert all(x.isfinite().all() for x in results(loss, batch).values())

    weight, real = actor[0].module.weight, {key: x[counts] for key, x in batch.exclude("collector").items()}
    log_prob = by_hand.log_probs(actor[0].module(real["observation"]), real["action_mask"], real["action"])
    term = log_prob if cls is A2CLoss else (log_prob - real["action_log_prob"]).exp()
    wanted = -(term * real["advantage"][..., 0]).mean().float()
    if cls is KLPENPPOLoss:  # its penalty is sampled
        loss.beta.zero_()
    found = loss(batch)["loss_objective"]
    assert_close((found, torch.autograd.grad(found, weight)), (wanted, torch.autograd.grad(wanted, weight)))


@pytest.mark.parametrize("cls", LOSSES)
def test_a_plain_loss_takes_padding_of_zeros(cls):
    actor = make_actor(2)
    batch = collect(actor)
    batch[-1] = batch[-1].apply(torch.zeros_like)
    assert all(x.isfinite().all() for x in results(cls(actor, make_critic()), batch).values())


@pytest.mark.parametrize("cls", [Subclass, factory])
@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("is_stray", [False, True])
@pytest.mark.parametrize("how", ["padding", "turns"])
def test_a_users_class_or_factory(cls, k, is_stray, how):
    found = []
    for each in MaskedPlackettLuce, cls:
        torch.manual_seed(0)
        batch = collect(actor := make_actor(k, each))
        batch[("collector", "mask") if how == "padding" else "on_turn"] = torch.arange(N) < 3
        batch["action"][-1] = 0
        if is_stray:
            batch["action_mask"] = batch["action_mask"].unsqueeze(1)
        loss = ClipPPOLoss(actor, make_critic())
        found.append(seeded(wrap(loss, **({"turn_key": "on_turn"} if how == "turns" else {})), batch))
    assert_same(*found)


def test_a_users_loss():
    class Likelihood(LossModule):
        def __init__(self, actor):
            super().__init__()
            self.actor = actor

        def forward(self, batch):
            return -valid_mean(self.actor.get_dist(batch).log_prob(batch["action"]), batch)

    batch = collect(actor := make_actor(2)).set(("collector", "mask"), torch.arange(N) < 3)
    batch["action"][-1] = 99
    assert_close(
        wrap(Likelihood(actor), LossSpec(policy="actor"))(batch), -batch["action_log_prob"][:3].mean()
    )


@pytest.mark.parametrize("cls", LOSSES)
@pytest.mark.parametrize(
    ("slate", "message"),
    [
        ([0, 3], "forbidden"),
        ([3, 0], "forbidden"),
        ([1, 1], "repeats"),
        ([0, -1], "ends in -1"),
        ([0, N], "to 3"),
    ],
)
def test_a_wrong_slate_fails_the_loss_and_check(cls, slate, message):
    batch = collect(actor := make_actor(2))
    loss = wrap(cls(actor, make_critic()))
    batch["action_mask"][1], batch["action"][1] = torch.arange(N) < 3, torch.tensor(slate)
    with pytest.raises(ShapeError, match=rf"{message}.* 1 of 4 rows \(first: \[1\]\)"):
        loss(batch)
    for each in loss, cls(actor, make_critic()):
        (finding,) = [x for x in check(batch, each).findings if x.kind == "action"]
        assert finding.failure and message in finding.found
    batch["collector", "mask"] = torch.arange(N) != 1  # the advised fix
    assert check(batch, loss).ok and loss(batch)["loss_objective"].isfinite()


def test_check_finds_another_k_a_wider_mask_and_an_empty_one():
    batch = collect(make_actor(2), least=2)
    assert not check(batch, wrap(ClipPPOLoss(make_actor(3), make_critic())), on_policy=False).ok
    loss = wrap(ClipPPOLoss(make_actor(2, mask="own"), make_critic()))
    batch["own"] = batch["action_mask"].clone()
    batch["action_mask"][0, batch["action"][0, 1]] = False
    assert "forbidden by the stored mask" in str(check(batch, loss, on_policy=False))
    report = check(batch.set("own", torch.zeros(N, N)), loss, on_policy=False)
    assert any(x.failure and "No legal item" in x.found for x in report.findings)


class Shelf(EnvBase):
    """Pays for the sum of the items' numbers. At least `least` are in stock."""

    def __init__(self, spec, least):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(3), action_mask=Binary(N, dtype=torch.bool))
        self.action_spec, self.reward_spec, self.least = spec, Unbounded(1), least

    def _reset(self, _):
        mask = (torch.rand(N) < 0.6) | (torch.randperm(N) < self.least)
        return TensorDict(observation=torch.randn(3), action_mask=mask)

    def _step(self, data):
        items = data["action"][data["action"] >= 0]
        assert data["action_mask"][items].all() and len(items.unique()) == len(items)
        return self._reset(None).update({"reward": items.sum()[None].float(), "done": torch.rand(1) < 0.2})

    def _set_seed(self, seed):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 2, N])
@pytest.mark.parametrize("kind", ["bounded", "multi", "categorical"])
def test_a_collected_batch_passes_check(k, kind):
    specs = {"multi": MultiCategorical([N] * k), "categorical": Categorical(N, (k,))}
    env = Shelf(specs[kind], k) if kind in specs else Shelf(Bounded(-1, N - 1, (k,), dtype=torch.int64), 1)
    actor, critic = make_actor(k), make_critic()
    (batch,) = Collector(env, actor, frames_per_batch=32, total_frames=32, **COLLECTOR_OPTIONS)
    with torch.no_grad():
        wrap(GAE(gamma=0.9, lmbda=0.9, value_network=critic))(batch)
    wanted = by_hand.log_probs(batch["logits"], batch["action_mask"], batch["action"])
    assert_close(batch["action_log_prob"], wanted.float())
    for loss in ClipPPOLoss(actor, critic), wrap(ClipPPOLoss(actor, critic)):
        check(batch, loss, env).raise_if_failed()
        check(batch, loss).raise_if_failed()


@pytest.mark.parametrize("k", [1, N])
def test_agents_in_a_group(k):
    flat, critic = make_actor(k), make_critic()
    batch = collect(flat, (N,))
    grouped = TensorDict(agents=TensorDict(batch.to_dict(), [N, N]), batch_size=[N])
    actor = ProbabilisticActor(
        TensorDictModule(flat[0].module, [("agents", "observation")], [("agents", "logits")]),
        in_keys={"logits": ("agents", "logits"), "mask": ("agents", "action_mask")},
        out_keys=[("agents", "action")],
        distribution_class=MaskedPlackettLuce,
        distribution_kwargs={"k": k},
        return_log_prob=True,
    )
    own = TensorDictModule(critic.module, [("agents", "observation")], [("agents", "state_value")])
    names = {"value": "state_value", "sample_log_prob": "action_log_prob"}
    names |= {name: name for name in ("action", "advantage", "value_target")}
    loss = wrap(ClipPPOLoss(actor, own))
    loss.set_keys(**{field: ("agents", name) for field, name in names.items()})
    assert_same(seeded(loss, grouped), seeded(ClipPPOLoss(flat, critic), batch))
    check(grouped, loss).raise_if_failed()
