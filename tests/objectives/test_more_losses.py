"""QMIX and distributional DQN, and Q-values that hold their own mask."""

import copy
from math import nan

import pytest
import torch
import torchrl.modules
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, GRUModule, LSTMModule, ProbabilisticActor, QMixer, QValueModule
from torchrl.objectives.multiagent import QMixerLoss

from torchrl_shapes import DistributionalQValueActor, ReadActionMask, ShapeError, ShapeWarning, check, wrap
from torchrl_shapes._versions import VERSION
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..strategies import restrided, seeds
from ..versions import since
from .cases import Case, assert_same, results, unrelated_steps
from .test_layouts import spoil

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
MASK = ("collector", "mask")
SHAPES = st.sampled_from([(5,), (1,), (4,), (4, 4), (2, 3)])
masked_qmix = pytest.mark.skipif(VERSION < (0, 15), reason="QMIX refuses masks before TorchRL 0.15")
some = settings(max_examples=settings().max_examples // 2)


def padding(data, shape):
    valid = torch.rand(shape) < data.draw(st.sampled_from([0.6, 1]))
    valid.view(-1)[0] = True
    return valid


def stray(data, batch, rests):
    for key, rest in rests.items():
        batch[key] = batch[key].reshape(batch.shape + data.draw(restrided(rest)))
    return batch


def assert_loss(loss, batch, expected, name="loss"):
    parameters = [p for p in loss.parameters() if p.requires_grad]
    found = wrap(loss)(batch)[name]
    assert_close(
        *((x.float(), *torch.autograd.grad(x, parameters)) for x in (found, expected)), atol=2e-5, rtol=2e-4
    )


def index_of(action, is_one_hot):
    return action.argmax(-1) if is_one_hot else action


def qmix(case):
    (agents,), outputs = case.agents, [case.key(x) for x in ("action", "action_value", "chosen_action_value")]
    space = "one-hot" if case.is_one_hot else "categorical"
    pick = QValueModule(space, outputs[1], case.key("action_mask"), outputs)
    mixer = QMixer((3,), 4, agents, "cpu")
    mixer = TensorDictModule(mixer, [outputs[2], "state"], ["chosen_action_value"])
    batch, local = case.batch, case.net(case.n, "action_value", {})
    batch["state"], batch["next", "state"] = torch.randn(2, *case.shape, 3)
    for name in ("reward", "done", "terminated"):
        batch["next", name] = batch.pop(("next", "agents", name))[..., 0, :]
    return QMixerLoss(TensorDictSequential(local, pick), mixer, action_space=space), batch


@some
@given(st.data(), seeds, SHAPES, st.sampled_from([1, 2, 4]), st.booleans())
def test_qmix(data, seed, shape, agents, is_one_hot):
    case = Case("DQN", shape, (agents,), nested=True, is_one_hot=is_one_hot, seed=seed)
    loss, clean = qmix(case)
    clean["next", "agents", "action_mask"] &= torch.rand(*shape, agents, 1) < 0.6
    valid, net, mixer = padding(data, shape), loss.local_value_network[0].module, loss.mixer_network.module
    index = index_of(clean["agents", "action"], is_one_hot).unsqueeze(-1)
    team = mixer(net(clean["agents", "observation"]).gather(-1, index), clean["state"])
    after = clean["next", "agents"]
    best = net(after["observation"]).masked_fill(~after["action_mask"], -torch.inf).amax(-1, keepdim=True)
    best = mixer(best.nan_to_num(neginf=0), clean["next", "state"]).detach()
    errors = (team - clean["next", "reward"] - 0.99 * best * ~clean["next", "terminated"]).square()

    batch = spoil(clean, valid, nan, -1).set(MASK, valid)
    rests = {("next", "reward"): (), ("next", "done"): (), ("next", "terminated"): ()}
    stray(data, batch, rests)
    stray(data, batch["agents"], {"action_mask": (4,), "action": (4,) * is_one_hot})
    if VERSION < (0, 15) and not valid.all():
        with pytest.raises(ShapeError, match=r"TorchRL 0.15 or later.*pass only the rows that count"):
            wrap(loss)(batch)
        assert_loss(loss, batch[valid], errors[valid].mean())
        return
    assert_loss(loss, batch, errors[valid].mean())
    assert_close(
        batch["td_error"], torch.where(valid.unsqueeze(-1), errors, 0).detach(), atol=2e-5, rtol=2e-4
    )


@masked_qmix
def test_qmix_keeps_a_step_that_counts_for_any_agent():
    loss, batch = qmix(Case("DQN", (6,), (3,), nested=True))
    alive = torch.rand(6, 3) < 0.5
    alive[:4, 0], alive[4:] = True, False
    expected = results(copy.deepcopy(loss), batch[:4])
    found = results(wrap(loss), batch.set(MASK, alive))
    assert_same(found | {"priority": found["priority"][:4]}, expected)
    assert check(batch, loss).ok


@masked_qmix
def test_qmix_on_a_mask_that_excludes_every_row():
    loss, batch = qmix(Case("DQN", (6,), (3,), nested=True))
    expected = loss(batch.set(MASK, torch.zeros(6, dtype=torch.bool)).copy())["loss"]
    assert wrap(loss)(batch.clone().zero_())["loss"] == 0
    with pytest.warns(ShapeWarning, match="placeholder.*loss_mask_key"):
        assert_close(loss(batch)["loss"], expected)
    for key, value in ((None, expected), (MASK, expected * 0)):
        loss.loss_mask_key = key
        assert_close(loss(batch)["loss"], value)


SUPPORT = torch.linspace(-2, 2, 5)


def projected(probs, reward, discount):
    """The distribution of `reward + discount * z` on the support, one atom at a time."""
    place = (reward + discount * SUPPORT).clamp(-2, 2)
    return (probs.unsqueeze(-1) * (1 - (place.unsqueeze(-1) - SUPPORT).abs()).clamp_min(0)).sum(-2)


@some
@given(
    st.data(),
    seeds,
    SHAPES,
    st.booleans(),
    st.sampled_from([torchrl.modules.DistributionalQValueActor, DistributionalQValueActor]),
)
def test_distributional_dqn(data, seed, shape, is_one_hot, cls):
    clean = Case("DQN", shape, is_one_hot=is_one_hot, seed=seed).batch
    clean["steps_to_next_obs"], after = torch.randint(1, 3, shape), clean["next"]
    after["action_mask"] &= torch.rand(*shape, 1) < 0.7
    valid, net = padding(data, shape), MLP(3, (5, 4), num_cells=[4])
    actor = cls(
        net, SUPPORT, action_space="one-hot" if is_one_hot else "categorical", action_mask_key="action_mask"
    )

    def of(log_probs, index):
        return log_probs.take_along_dim(index[..., None, None], -1)[..., 0]

    ahead = net(after["observation"]).softmax(-2).detach()
    best = (ahead * SUPPORT[:, None]).sum(-2).masked_fill(~after["action_mask"], -9).argmax(-1)
    goes_on = ~after["terminated"] & after["action_mask"].any(-1, keepdim=True)
    target = projected(
        of(ahead, best), after["reward"], goes_on * 0.9 ** clean["steps_to_next_obs"][..., None]
    )
    terms = -(
        target * of(net(clean["observation"]).log_softmax(-2), index_of(clean["action"], is_one_hot))
    ).sum(-1)

    batch = spoil(clean, valid, nan, -1).set(MASK, valid)
    rests = {("next", name): () for name in ("reward", "done", "terminated")}
    stray(
        data, batch, rests | {"action": (4,) * is_one_hot, "action_mask": (4,), ("next", "action_mask"): (4,)}
    )
    assert_loss(objectives.DistributionalDQNLoss(actor, gamma=0.9), batch, terms[valid].mean())
    assert_close(batch["td_error"][..., 0], torch.where(valid, terms, 0).detach(), atol=2e-5, rtol=2e-4)


@pytest.mark.parametrize("rows", [11, 32])
def test_a_distributional_actor_collects_legal_actions(rows):
    net = nn.Sequential(nn.Embedding(500, 66), nn.Unflatten(-1, (11, 6)))
    arguments = {"support": torch.linspace(-1, 1, 11), "action_space": "categorical"}
    actor = DistributionalQValueActor(net, action_mask_key="action_mask", **arguments)
    theirs = torchrl.modules.DistributionalQValueActor(net, **arguments)
    assert list(actor.state_dict()) == list(theirs.state_dict())
    env = GymEnv("Taxi-v4", categorical_action_encoding=True, max_episode_steps=2).append_transform(
        ReadActionMask()
    )
    batch = next(iter(Collector(env, actor, frames_per_batch=rows, **COLLECTOR_OPTIONS)))
    for picked in (batch, actor(batch.copy())):
        assert picked["action_mask"].gather(-1, picked["action"].unsqueeze(-1)).all()
    assert not theirs(batch.copy())["action"].equal(batch["action"])
    loss = wrap(objectives.DistributionalDQNLoss(actor, gamma=0.9))
    assert loss(batch)["loss"].isfinite()
    assert check(batch, loss, env).ok


@pytest.mark.parametrize("name", ["DQN", "CQL"])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_q_values_that_add_the_log_of_their_mask(name, is_one_hot):
    case, space = Case(name, is_one_hot=is_one_hot), "one-hot" if is_one_hot else "categorical"
    case.batch["next", "action_mask"][:2], case.batch["next", "terminated"][0] = False, True
    reference = wrap(case.loss())
    add = TensorDictModule(lambda q, mask: q + mask.log(), ["action_value", "action_mask"], ["action_value"])
    net = TensorDictSequential(copy.deepcopy(reference.value_network[0]), add, QValueModule(space))
    found, expected = (
        results(wrap(type(reference)(net, action_space=space)), case.batch),
        results(reference, case.batch),
    )
    assert found["priority"].isfinite().all()
    assert_same(found, expected)


@since(0, 14, why="BCLoss")
@unrelated_steps
def test_a_recurrent_module_shared_by_agents():
    def make(group):
        memory = LSTMModule(3, 3, in_key=(*group, "observation"), out_key=(*group, "x"))
        net = TensorDictSequential(
            memory, TensorDictModule(nn.Linear(3, 4), [(*group, "x")], [(*group, "logits")])
        )
        actor = ProbabilisticActor(
            net,
            {"logits": (*group, "logits")},
            [(*group, "action")],
            distribution_class=torch.distributions.Categorical,
        )
        loss = objectives.BCLoss(actor)
        loss.set_keys(action=(*group, "action") if group else "action")
        return wrap(loss)

    batch = Case("DQN", (2, 5), (3,), nested=True).batch.set(
        "is_init", (torch.arange(5) == 0).expand(2, 5).unsqueeze(-1)
    )
    batch["next", "agents", "done"] = torch.zeros(2, 5, 3, 1, dtype=torch.bool)
    with pytest.raises(
        ShapeError, match=r"(?s)LSTMModule takes one vector a step.*\[2, 5, 3, 3\].*fold"
    ) as caught:
        make(("agents",))(batch)
    names = {"batch": batch}
    exec("\n".join(line.strip() for line in caught.value.fix.splitlines() if " = " in line), names)
    loss = make(())
    each = [loss(names["folded"][:, agent])["loss_bc"] for agent in range(3)]
    assert_close(loss(names["folded"])["loss_bc"], torch.stack(each).mean())


@pytest.mark.parametrize("name", ["SAC", "IQL"])
@unrelated_steps
def test_a_recurrent_q_network_under_vmap_names_the_fix(name):
    case = Case(name, (2, 5))
    batch = case.batch.set("is_init", (torch.arange(5) == 0).expand(2, 5).unsqueeze(-1))
    batch["next"].update({"recurrent_state": torch.zeros(2, 5, 1, 3), "done": torch.zeros(2, 5, 1).bool()})

    def make(memory, **options):
        key = "action_value" if name == "SAC" else "state_action_value"
        q = TensorDictSequential(
            GRUModule(3, 3, in_key="observation", out_key="x", **memory),
            TensorDictModule(nn.Linear(3, 4), ["x"], [key]),
        )
        if name == "SAC":
            return wrap(
                objectives.DiscreteSACLoss(
                    case.actor({}), q, action_space="categorical", num_actions=4, **options
                )
            )
        return wrap(
            objectives.DiscreteIQLLoss(
                case.actor({}), q, case.net(1, "state_value", {}), action_space="categorical"
            )
        )

    with pytest.raises(ShapeError, match="deactivate_vmap=True" if name == "SAC" else "python_based=True"):
        make({})(batch.copy())
    fixed = make({}, deactivate_vmap=True) if name == "SAC" else make({"python_based": True})
    assert fixed(batch)["loss_qvalue"].isfinite()
