"""The table of docs/versions.md: on every TorchRL, a result is right or an error names a version."""

from contextlib import nullcontext

import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from torch.testing import assert_close
from torchrl.objectives.llm import GRPOLoss
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

import torchrl_shapes
from torchrl_shapes import ShapeError, ShapeWarning, check, wrap
from torchrl_shapes._versions import VERSION

from .objectives.cases import Case, assert_same, results
from .objectives.test_estimators import assert_estimates, by_definition, make, rollout
from .objectives.test_layouts import contract_case, spoil
from .transforms.judges import Judge
from .transforms.play import host, masked, play

MASK = ("collector", "mask")


@pytest.fixture
def from_version():
    """Expects the error before that version. From it on, the error fails the test and does not skip it."""

    class Unrefused(nullcontext):
        def __exit__(self, kind, error, trace):
            assert not isinstance(error, ShapeError), error

    def expect(minor):
        message = rf"needs TorchRL 0\.{minor} or later"
        return (
            Unrefused()
            if (0, *map(int, str(minor).split("."))) <= VERSION
            else pytest.raises(ShapeError, match=message)
        )

    return expect


def test_grpo(from_version):
    with from_version("14.1"):
        wrap(GRPOLoss())


def losses(found):
    return {name: x for name, x in found.items() if name.startswith("loss") or "params" in name}


PPO = ["PPO", "ClipPPO", "KLPEN"]
SINCE = dict.fromkeys(PPO, (11, 11)) | dict.fromkeys(["DQN", "SAC", "IQL", "CQL"], (11, 14))
SINCE |= {"A2C": (14, 14), "Reinforce": ("14.1", "14.1")}


@pytest.mark.parametrize("name", SINCE)
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("agents", [(), (6,)])
@pytest.mark.filterwarnings("ignore:You requested advantage norm", "ignore:Advantages are normalised across")
def test_a_loss_with_stray_axes(from_version, name, is_padded, agents):
    case, valid = Case(name, agents=agents, nested=bool(agents)), torch.arange(6) < (4 if is_padded else 6)
    batch = spoil(case.batch, valid, torch.nan, -1).set(MASK, valid)
    batch.update({key: batch[key].unsqueeze(-2) for key in [case.key("action_mask")]})
    options = {"normalize_advantage": True, "clip_value": 0.1} if name in PPO else {}
    with from_version(SINCE[name][is_padded]):
        found = results(wrap(case.loss(**options)), batch)
        assert_same(losses(found), losses(results(case.reference(**options), case.batch[valid])))


@pytest.mark.parametrize("cls", [GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace])
@pytest.mark.parametrize("shifted", [False, True])
def test_an_estimator_on_flat_steps_of_agents(from_version, cls, shifted):
    rows = rollout(3, 6, (2,))
    with from_version(14 if cls is VTrace else 11):
        found = wrap(make(cls, shifted=shifted))(rows.reshape(-1))
        assert_estimates(found, by_definition(cls, rows).reshape(-1))


def test_our_distribution_in_an_unwrapped_loss():
    case, batch = contract_case()
    loss = case.loss(None, torchrl_shapes)
    if VERSION >= (0, 14):
        with pytest.warns(ShapeWarning):
            loss(batch)
    else:
        with pytest.raises(ShapeError, match=r"wrap\(loss\)"):
            loss(batch)
        assert not check(batch, loss, on_policy=False).ok
    assert_close(losses(results(wrap(loss), batch)), losses(results(case.loss(), case.batch)))


def test_one_hot_actions_with_several_heads(from_version):
    judges = [Judge(MultiDiscrete([2, 3]))]
    play(masked(host("single", judges)), judges)  # with index actions, as the error advises
    with from_version(12):
        masked(host("single", judges, False)).rollout(5)
