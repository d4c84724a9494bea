"""A wrapped loss is still the loss, and touches nothing that it shares."""

import copy
import pickle

import pytest
import torch
import torchrl.objectives
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor

import torchrl_shapes
from torchrl_shapes import ClipPPOLoss, MaskedCategorical, ShapeError, ShapeWarning, wrap

from ..versions import since
from .cases import LOSSES, VALUE_LOSSES, Case, assert_same, results, unrelated_steps
from .test_layouts import contract_case


class MyLoss(torchrl.objectives.ClipPPOLoss):
    calls = 0

    def forward(self, tensordict, scale=1.0):
        self.calls += 1
        out = super().forward(tensordict)
        return out.set(
            "loss_mine", scale * (tensordict["advantage"][:, 0] * tensordict["action_log_prob"]).mean()
        )


def test_it_is_the_same_object_and_wraps_once():
    case, batch = contract_case()
    loss = case.loss()
    assert wrap(loss) is loss
    assert type(wrap(loss)) is type(wrap(case.loss()))
    assert isinstance(loss, torchrl.objectives.ClipPPOLoss)
    loss.clip_epsilon = torch.tensor(0.05)
    assert_same(results(loss, batch), results(case.loss(clip_epsilon=0.05), case.batch))
    assert_close(loss.forward(batch).to_dict(), loss(tensordict=batch).to_dict())


def test_the_ready_made_class():
    case, batch = contract_case()
    plain = case.loss()
    loss = ClipPPOLoss(plain.actor_network, plain.critic_network)
    assert wrap(loss) is loss
    assert_same(results(pickle.loads(pickle.dumps(loss)), batch), results(plain, case.batch))


def test_a_users_subclass_sees_aligned_entries():
    case, batch = contract_case()
    networks = case.actor({}), case.net(1, "state_value", {})
    loss = wrap(MyLoss(*networks))
    assert_close(loss(batch, scale=2.0).to_dict(), MyLoss(*networks)(case.batch, scale=2.0).to_dict())
    assert pickle.loads(pickle.dumps(loss)).calls == 1


@pytest.mark.parametrize("name", LOSSES)
def test_copies_and_checkpoints(name):
    case = Case(name, agents=(2,))
    batch = case.batch.copy().set("action_mask", case.batch["action_mask"].unsqueeze(1))
    loss, plain = wrap(case.loss()), case.loss()
    clones = [copy.deepcopy(loss)]
    if name not in ("SAC", "IQL"):  # TorchRL's own cannot be pickled
        clones.append(pickle.loads(pickle.dumps(loss)))
    expected = results(loss, batch)
    for clone in clones:
        assert type(clone) is type(loss)
        assert not set(clone.parameters()) & set(loss.parameters())
        assert_same(results(clone, batch), expected)
    plain(case.batch.copy())
    assert list(loss.state_dict()) == list(plain.state_dict())
    plain.load_state_dict(loss.state_dict())
    loss.load_state_dict(plain.state_dict())


def test_state_dict_without_functional_parameters():
    case = Case("ClipPPO")
    assert list(wrap(case.loss(functional=False)).state_dict()) == list(
        case.loss(functional=False).state_dict()
    )


@pytest.mark.parametrize("name", VALUE_LOSSES)
def test_training_with_soft_updates_tracks_torchrl(name):
    case = Case(name)
    batch = case.batch.copy().set("action_mask", case.batch["action_mask"].unsqueeze(1))
    found = []
    for loss, data in ((wrap(case.loss()), batch), (case.reference(), case.batch)):
        updater, optimizer = (
            torchrl.objectives.SoftUpdate(loss, eps=0.5),
            torch.optim.SGD(loss.parameters(), 0.1),
        )
        for _ in range(3):
            sum(value for key, value in loss(data.copy()).items() if key.startswith("loss")).backward()
            optimizer.step(), optimizer.zero_grad(), updater.step()
        found.append(results(loss, data))
    assert_same(*found)


@pytest.mark.parametrize("name", VALUE_LOSSES)
def test_only_td_error_reaches_the_callers_batch(name):
    case = Case(name)
    old = torch.zeros(6, 1)
    batch = case.batch.copy().set("td_error", old)
    wrap(case.loss())(batch)
    assert set(batch.keys()) == {*case.batch.keys(), "td_error"}
    assert batch["td_error"].all() and not old.any()


@unrelated_steps
def test_keyword_call():
    case, batch = contract_case()
    batch, clean = (
        data.exclude("advantage", "value_target") for data in (batch, case.batch.exclude("state_value"))
    )
    loss = wrap(case.loss())
    expected = case.loss()(clean)
    found = loss(**batch.select(*loss.in_keys).flatten_keys("_"))
    assert_close(found, tuple(expected[key] for key in loss.out_keys))


def test_the_parts_of_a_loss_can_be_called_alone():
    case = Case("CQL")
    batch = case.batch.copy().set("action", case.batch["action"].reshape(6, 1, 1))
    for method in ("value_loss", "cql_loss"):
        assert_close(
            getattr(wrap(case.loss()), method)(batch)[0], getattr(case.loss(), method)(case.batch)[0]
        )
    case = Case("ClipPPO")
    batch = case.batch.select("observation").set("value_target", case.batch["value_target"][:, 0])
    assert_close(wrap(case.loss()).loss_critic(batch)[0], case.loss().loss_critic(case.batch)[0])


def test_networks_and_the_actor_are_left_alone():
    case, batch = contract_case()
    received = []

    def spy(mask, action, advantage):
        received.append((mask, action, advantage))
        return mask

    def spying():
        return TensorDictModule(spy, ["action_mask", "action", "advantage"], ["_"])

    batch["advantage"] = batch["advantage"][:, 0]
    trunk = TensorDictSequential(spying(), case.net(4, "logits", {}))
    actor = ProbabilisticActor(
        trunk,
        {"logits": "logits", "mask": "action_mask"},
        distribution_class=torchrl.modules.MaskedCategorical,
    )
    before = type(actor), dict(vars(actor)), dict(vars(actor[-1]))
    wrap(
        torchrl.objectives.ClipPPOLoss(actor, TensorDictSequential(spying(), case.net(1, "state_value", {})))
    )(batch.lock_())
    assert (type(actor), vars(actor), vars(actor[-1])) == before
    assert len(received) == 2
    assert all(
        x is batch[key]
        for seen in received
        for x, key in zip(seen, ("action_mask", "action", "advantage"), strict=True)
    )


def test_a_replaced_network_is_aligned_too():
    case, batch = contract_case()
    loss, plain = wrap(case.loss(functional=False)), case.loss(functional=False)
    loss.actor_network = plain.actor_network = case.actor({})
    assert_same(results(loss, batch), results(plain, case.batch))


def test_a_lazy_stack():
    case, batch = contract_case()
    assert_same(results(wrap(case.loss()), lazy_stack(list(batch))), results(case.loss(), case.batch))


def test_an_actor_with_its_own_get_dist():
    class Actor(TensorDictModule):
        def get_dist(self, data):
            return MaskedCategorical(self(data)["logits"], mask=data["action_mask"])

    case, batch = contract_case()
    plain = case.loss()
    net = plain.actor_network[0].module
    loss = wrap(torchrl.objectives.ClipPPOLoss(Actor(net, ["observation"], ["logits"]), plain.critic_network))
    assert_close(loss(batch).to_dict(), plain(case.batch).to_dict())


@since(0, 14, why="delay_actor")
@unrelated_steps
def test_a_delayed_actor_and_an_advantage_made_by_the_loss():
    case, batch = contract_case()
    batch, clean = (
        data.exclude("advantage", "value_target") for data in (batch, case.batch.exclude("state_value"))
    )
    batch["next", "reward"] = batch["next", "reward"][:, 0]
    losses = wrap(case.loss({"state_value": ()}, delay_actor=True)), case.loss(delay_actor=True)
    for loss in losses:
        torchrl.objectives.HardUpdate(loss)
    assert_same(results(losses[0], batch), results(losses[1], clean))


@unrelated_steps
def test_a_loss_mask_that_may_hide_turns_warns():
    case = Case("ClipPPO", (8,))
    batch = case.batch.exclude("advantage", "value_target").set("on_turn", torch.arange(8) % 2 == 0)
    loss, plain = wrap(case.loss()), case.loss()
    loss.loss_mask_key = "on_turn"
    with pytest.warns(ShapeWarning, match=r"(?s)may exclude steps inside an episode.*turn_key"):
        loss(batch)
    expected = plain(plain.value_estimator(batch.exclude("state_value").clone())[::2])
    found = wrap(case.loss(), turn_key="on_turn", find_order=False)(batch)
    assert_close(found["loss_objective"], expected["loss_objective"])


def test_a_mistyped_loss_mask_key_lists_near_names():
    case = Case("ClipPPO")
    loss = wrap(case.loss())
    loss.loss_mask_key = "on_trun"
    with pytest.raises(ShapeError, match=r"'on_trun'.*Nearest names: on_turn"):
        loss(case.batch.set("on_turn", torch.ones(6, dtype=torch.bool)))


@pytest.mark.parametrize("thing", [nn.Linear(1, 1), torchrl.objectives.ClipPPOLoss])
def test_an_unsupported_object_lists_the_supported(thing):
    with pytest.raises(
        TypeError, match=r"(?s)LossSpec\(policy=.*A2CLoss, .*ClipPPOLoss.*ReinforceLoss.*GAE.*VTrace"
    ):
        wrap(thing)


@pytest.mark.parametrize(("name", "objective"), [("ClipPPO", 0.0), ("A2C", -0.6931)])
def test_known_right_values(name, objective):
    logits = nn.Embedding.from_pretrained(torch.tensor([[0.8, 0.2]] * 2).log(), freeze=False)
    net = TensorDictModule(logits, ["row"], ["logits"])
    actor = ProbabilisticActor(
        net, {"logits": "logits", "mask": "mask"}, distribution_class=MaskedCategorical
    )
    critic = TensorDictModule(nn.Embedding(2, 1), ["row"], ["state_value"])
    entries = {
        "row": [0, 1],
        "action": [0, 1],
        "mask": [[1, 1]] * 2,
        "advantage": [1.0, -1],
        "value_target": [0.0, 0],
    }
    batch = TensorDict({key: torch.tensor(value) for key, value in entries.items()}, [2])
    batch["action_log_prob"] = torch.tensor([[0.8], [0.2]]).log()
    found = wrap(getattr(torchrl.objectives, name + "Loss")(actor, critic))(batch)["loss_objective"]
    found.backward()
    assert_close(
        [found.item(), *logits.weight.grad[:, 0].tolist()], [objective, -0.1, -0.4], atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_compiles_as_one_graph_with_the_default_back_end():
    case, batch = contract_case()
    loss = wrap(case.loss())
    batch["is_init"] = torch.zeros(12, 1, dtype=torch.bool)  # it makes the loss look for recurrent modules
    compiled = torch.compile(loss, fullgraph=True)
    found = {key.removeprefix("_orig_mod."): value for key, value in results(compiled, batch).items()}
    assert_same(found, results(case.loss(), case.batch))
    batch["action_mask"][3] = torch.arange(4) != batch["action"][3]
    assert compiled(batch)["loss_objective"].isnan()


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
def test_a_changing_batch_size_does_not_recompile_each_time(padded):
    torch.compiler.reset()
    graphs, loss = [], wrap(Case("ClipPPO").loss(None, torchrl_shapes, normalize_advantage=True))
    compiled = torch.compile(loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (5, 6, 7, 8, 9):
        batch = Case("ClipPPO", (rows,)).batch
        batch["action_mask"] = batch["action_mask"].unsqueeze(1)
        if padded:
            batch["collector", "mask"] = torch.arange(rows) < 3
        assert_close(compiled(batch).to_dict(), loss(batch).to_dict())
    assert len(graphs) <= 2
