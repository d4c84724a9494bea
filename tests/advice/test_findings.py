"""The fixes of `check` are followed, and the result is compared with a sound set-up or the definition."""

import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_shapes import MaskedCategorical, MaskedMultiCategorical, check, wrap

from ..diagnostics.setups import FAMILIES, FEATURES, Setup
from ..diagnostics.test_fixes import BatchNorm, advises, collect, planted, total
from ..objectives.cases import VALUE_LOSSES, Case, assert_same, results
from ..objectives.test_estimators import assert_estimates, by_definition, make, rollout
from ..transforms.judges import Judge
from ..transforms.play import host, masked


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["stray_axis_in_the_mask", "missing_axis_in_the_target"])
def test_give_an_entry_the_shape_that_is_named(name, family):
    setup, sound = planted(name, family, "Give it the shape"), Setup(family)
    (finding,) = [x for x in setup.check().findings if x.kind == "shape"]
    key = eval(finding.entry) if "(" in finding.entry else finding.entry
    setup.batch[key] = setup.batch[key].reshape(eval(finding.fix[finding.fix.index("[") :].split(" in ")[0]))
    assert not setup.check().findings
    assert_close(total(setup.loss, setup.batch), total(sound.loss, sound.batch))


def test_store_the_next_observations_real_mask():
    setup = Setup("DQN", wrapped=True)
    setup.batch["next", "action_mask"][2] = False
    advises(setup.check(), "next observation's real mask")
    setup.batch["next", "action_mask"][2] = setup.batch["action_mask"][3]
    sound = Setup("DQN")
    assert_close(total(setup.loss, setup.batch), total(sound.loss, sound.batch))


def test_wrap_what_reads_nan_in_terminal_states():
    batch = rollout()
    expected = by_definition(GAE, batch)
    batch["next", "observation"][batch["next", "terminated"][..., 0]] = torch.nan
    advises(check(batch), "Wrap the loss and estimator")
    assert_estimates(wrap(make(GAE))(batch), expected)


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("name", VALUE_LOSSES)
def test_store_0_in_terminal_states_for_q_learning(name):
    case = Case(name, (32,))
    batch, ends = case.batch.clone(), case.batch["next", "terminated"][:, 0]
    batch["next", "observation"][ends] = torch.nan
    advises(check(batch, wrap(case.loss())), "store 0 there")
    batch["next", "observation"][ends] = 0
    assert_same(results(wrap(case.loss()), batch), results(case.reference(), case.batch))


def test_use_layer_norm():
    setup = Setup("PPO", layer=BatchNorm(5).eval())
    setup.actor.train()
    advises(setup.check(), "Use layer norm")
    setup = Setup("PPO", layer=nn.LayerNorm(5))
    assert setup.check().ok
    assert_close(setup.loss(setup.batch)["loss_objective"], -setup.batch["advantage"].mean())


def test_check_a_fresh_batch_or_one_that_is_off_policy():
    setup = Setup("PPO")
    next(setup.actor.parameters()).data.mul_(3)
    advises(setup.check(), "Check a fresh batch, or pass on_policy=False")
    assert check(setup.batch, setup.loss, setup.env, on_policy=False).ok
    collect(setup)
    assert check(setup.batch, wrap(setup.loss), setup.env).ok
    assert_close(setup.loss(setup.batch)["kl_approx"], torch.zeros(()))


class Lenient(Judge):
    """Shows one mask, and takes any action."""

    def shown(self):
        return [1, 0, 1, 1, 0]

    def judge(self, action):
        pass


def ppo(env, width, features, cls, before=(), mask="action_mask", **options):
    """A batch, and a loss whose advantages are 1."""
    torch.manual_seed(0)
    net = TensorDictSequential(
        TensorDictModule(nn.Linear(features, width), ["observation"], ["logits"]), *before
    )
    keys = {"logits": "logits", "mask": mask}
    actor = ProbabilisticActor(
        net, keys, distribution_class=cls, distribution_kwargs=options, return_log_prob=True
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = env.rollout(40, actor, break_when_any_done=False)
    batch["advantage"], batch["value_target"] = torch.ones(2, 40, 1)
    return batch, wrap(
        ClipPPOLoss(actor, TensorDictModule(nn.Linear(features, 1), ["observation"], ["state_value"]))
    )


@pytest.mark.filterwarnings("ignore:The mask forbids")
def test_give_the_distribution_the_specs_nvec():
    env = masked(host("single", [Lenient(MultiDiscrete([2, 3]))]))
    advises(check(*ppo(env, 5, 1, MaskedMultiCategorical, nvec=[3, 2]), env), "the spec's nvec")
    batch, loss = ppo(env, 5, 1, MaskedMultiCategorical, nvec=env.action_spec.nvec)
    assert check(batch, loss, env).ok
    assert not batch["action"][:, 0].any()
    expected = batch["logits"][:, 2:4].log_softmax(-1).gather(-1, batch["action"][:, 1:])
    assert_close(batch["action_log_prob"], expected[:, 0])


@pytest.mark.filterwarnings("ignore:The mask forbids")
def test_give_the_policy_the_stored_mask_in_its_order():
    env = Setup("PPO").env
    flip = TensorDictModule(lambda mask: mask.flip(-1), ["action_mask"], ["own"])
    advises(check(*ppo(env, 5, FEATURES, MaskedCategorical, [flip], "own"), env), "slots in their order")
    batch, loss = ppo(env, 5, FEATURES, MaskedCategorical)
    assert check(batch, loss, env).ok
    assert batch["action_mask"].gather(-1, batch["action"].unsqueeze(-1)).all()


@pytest.mark.filterwarnings("ignore:The mask forbids")
def test_give_the_actor_a_masked_distribution():
    setup = planted("mask_that_nothing_reads", "PPO", "masked distribution with \"mask\": 'action_mask'")
    batch, loss = ppo(setup.env, 5, FEATURES, MaskedCategorical)
    assert check(batch, loss, setup.env).ok
    scores = batch["logits"].masked_fill(~batch["action_mask"], -torch.inf).log_softmax(-1)
    assert_close(batch["action_log_prob"], scores.gather(-1, batch["action"].unsqueeze(-1))[:, 0])


def test_name_a_possible_mask_to_the_environment():
    def make_env():
        return host("single", [Lenient(Discrete(5), "bool", "observation", "legal")])

    batch = make_env().rollout(40, break_when_any_done=False)
    batch["legal"] = batch["legal"].bool()
    assert "append ReadActionMask('legal')" in str(check(batch, env=make_env()))
    report = check(batch, env=masked(make_env(), "legal"))
    forbidden = int(((batch["action"] == 1) | (batch["action"] == 4)).sum())
    assert forbidden and f"Forbidden by its mask in {forbidden} of 40 rows" in str(report)
