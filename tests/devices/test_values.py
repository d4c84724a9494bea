"""On another device, a bad value always gives an error or NaN, and a loss touches only what it reads."""

import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.envs import GymWrapper
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import torchrl_shapes
from torchrl_shapes import (
    MaskedCategorical,
    MaskedOneHotCategorical,
    ReadActionMask,
    ShapeError,
    check,
    masked_cross_entropy,
    wrap,
)

from ..diagnostics.setups import Game, MaskInObservation
from ..harm.test_networks import with_batch_norm, with_padding
from ..objectives.cases import LOSSES, Case, assert_same, results
from ..objectives.test_layouts import spoil

MASK = torch.tensor([True, True, False, True, True, True]).repeat(6, 1)
ZEROS = torch.zeros(6, dtype=torch.int64)
BAD = {
    "out of range": (MaskedCategorical, {"mask": MASK}, ZEROS + 6),
    "a fraction": (MaskedCategorical, {"mask": MASK}, ZEROS + 0.5),
    "one-hot": (MaskedCategorical, {"mask": MASK}, one_hot(ZEROS, 6)),
    "not one-hot": (MaskedOneHotCategorical, {"mask": MASK}, MASK),
    "additive mask": (MaskedCategorical, {"mask": MASK.float().log()}, ZEROS),
    "empty mask": (MaskedCategorical, {"mask": MASK & False, "on_empty": "raise"}, ZEROS),
    "bad indices": (MaskedCategorical, {"indices": torch.tensor([[0, 9]])}, ZEROS),
    "temperature": (MaskedCategorical, {"mask": MASK, "temperature": ZEROS - 1.0}, ZEROS),
}


@pytest.mark.parametrize("name", BAD)
def test_a_distribution_gives_nan_or_if_asked_an_error(device, name):
    cls, given, action = BAD[name]
    given = {key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in given.items()}
    logits, action = torch.randn(6, 6).to(device), action.to(device)
    for _ in range(2):
        assert cls(logits, **given).log_prob(action).isnan().all()
        with pytest.raises(ShapeError):
            cls(logits, **given, validate_args=True).log_prob(action)


def test_weight_on_a_forbidden_action(device):
    logits = torch.randn(6, 6).to(device)
    assert masked_cross_entropy(logits, MASK.to(device), logits.softmax(-1)).isnan().all()


FAULTS = {
    "out of range": lambda batch: batch["action"].fill_(9),
    "forbidden": lambda batch: batch.set("action_mask", one_hot(batch["action"], 4) == 0),
    "all zeros as an additive mask": lambda batch: batch.set("action_mask", torch.zeros(6, 4)),
    "counts as a mask": lambda batch: batch.set("action_mask", batch["action_mask"] * 2),
}


@pytest.mark.parametrize("name", ["ClipPPO", "SAC", "DQN"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrapped_loss_gives_nan_and_check_finds_the_cause(device, name, fault):
    case = Case(name)
    FAULTS[fault](case.batch)
    loss, batch = wrap(case.loss()).to(device), case.batch.to(device)
    on_cpu = check(case.batch, wrap(case.loss()), on_policy=False)
    for _ in range(2):
        if fault != "out of range" or name == "ClipPPO":  # else TorchRL's own gather fails
            assert not sum(x for key, x in loss(batch.copy()).items() if key.startswith("loss")).isfinite()
        report = check(batch, loss, on_policy=False)
        assert not report.ok
        assert [x.found for x in report.findings] == [x.found for x in on_cpu.findings]


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if "additive" not in fault])
def test_validate_args_inside_a_wrapped_loss(device, fault):
    case = Case("ClipPPO")
    FAULTS[fault](case.batch)
    actor = case.actor({}, torchrl_shapes, validate_args=True)
    loss = torchrl_shapes.ClipPPOLoss(actor, case.net(1, "state_value", {})).to(device)
    for _ in range(2):
        with pytest.raises(ShapeError):
            loss(case.batch.to(device))


def test_read_action_mask_checks_every_step(device):
    class Counting(Game):
        def observe(self):
            observation, info = super().observe()
            return observation, {"action_mask": info["action_mask"] * (1 + (self.steps > 2))}

    game = MaskInObservation(Counting(4))
    game.observation_space["action_mask"] = type(game.observation_space["action_mask"])(0, 2, (4,), int)
    env = GymWrapper(game, categorical_action_encoding=True).append_transform(ReadActionMask())
    reader, step = env.transform, env.reset()
    for count in (1, 1, 2):
        after = TensorDict({"action_mask": torch.tensor([0, 1, count, 0])}).to(device)
        if count == 1:
            assert reader._step(step, after)["action_mask"].device.type == device.type
    with pytest.raises(ShapeError, match="holds 2"):
        reader._step(step, after)


class Reads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.shapes |= {x.shape[1:] for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", LOSSES)
def test_entries_that_nothing_reads_are_not_touched(device, name):
    case = Case(name, agents=(2,), nested=True)
    batch = case.batch.set(("collector", "mask"), torch.arange(6) < 4).to(device).clear_device_()
    batch["pixels"], batch["next", "pixels"] = torch.rand(2, 6, 7, 11).to(device)
    batch["left behind"] = torch.rand(6, 13)
    touched = []
    for loss in wrap(case.loss()).to(device), case.reference().to(device):
        with Reads() as reads:
            results(loss, batch)
        assert (2, 3) in reads.shapes
        touched.append(reads.shapes & {(7, 11), (77,), (13,)})
    assert touched[0] <= touched[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("missing", [0, 1, 3])
@pytest.mark.filterwarnings("ignore:.*two readings")
def test_observations_cut_a_batch_where_they_do_on_the_cpu(device, dtype, missing):
    seen = (torch.rand(13, 3) * 200).to(dtype)
    after, never = seen[1:].clone(), torch.zeros(12, 1, dtype=torch.bool)
    after[3, 2] += 8
    if dtype.is_floating_point:
        after[[3, 7], :missing] = torch.nan
    values = {"state_value": torch.randn(12, 1)}
    after = {"observation": after, "done": never, "reward": torch.ones(12, 1)} | values
    batch = TensorDict({"observation": seen[:-1], "next": after} | values, [12])
    gae = wrap(GAE(gamma=1, lmbda=1, value_network=None))
    found = gae(batch.to(device))["value_target"].cpu()
    assert_close(found, gae(batch)["value_target"])
    is_cut = missing < 3 or not dtype.is_floating_point
    assert is_cut == found[3].allclose(1 + values["state_value"][3], atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_nan_in_padding_reaches_no_gradient(device, name):
    """There is no second run here that could hide an entry which was not cleaned."""
    case, valid = Case(name, agents=(2,), nested=True), torch.arange(6) < 4
    batch = spoil(case.batch, valid, torch.nan, -1).set(("collector", "mask"), valid)
    found = results(wrap(case.loss()).to(device), batch.to(device))
    wanted = results(case.reference(), case.batch[valid])
    names = [name for name in wanted if name.startswith("loss") or "params" in name]
    assert_same({name: found[name].cpu() for name in names}, {name: wanted[name] for name in names})


def test_a_subclass_may_read_any_entry(device):
    class Weighted(ClipPPOLoss):
        def _log_weight(self, batch, adv_shape):
            log_ratio, *rest = super()._log_weight(batch, adv_shape)
            return log_ratio * batch["weight"], *rest

    case, valid = Case("ClipPPO"), torch.arange(6) < 4
    batch = case.batch.update(
        {("collector", "mask"): valid, "weight": valid.float().log().sqrt()[:, None] + 1}
    )
    loss = wrap(Weighted(case.actor({}), case.net(1, "state_value", {}))).to(device)
    assert all(x.isfinite().all() for x in results(loss, batch.to(device)).values())


@pytest.mark.parametrize("number", [-torch.inf, 1e30])
def test_padding_that_swamps_batch_norm_gives_nan_and_spares_its_statistics(device, number):
    loss, batch = with_batch_norm().to(device), with_padding(number, 1).to(device)
    loss.entropy_bonus = False  # TorchRL would sample from the NaN, and raise
    assert loss(batch)["loss_objective"].isnan()
    assert loss.critic_network.module.layers[1].running_var.cpu().tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["ClipPPO", "SAC", "DQN"])
@pytest.mark.parametrize("number", [-torch.inf, torch.finfo().min])
def test_infinite_padding_reaches_no_gradient(device, name, number):
    case, valid = Case(name), torch.arange(6) < 4
    batch = spoil(case.batch, valid, number, -1).set(("collector", "mask"), valid)
    found, wanted = (
        results(wrap(case.loss()).to(device), batch.to(device)),
        results(case.reference(), case.batch[valid]),
    )
    names = [name for name in wanted if name.startswith("loss") or "params" in name]
    assert_same({name: found[name].cpu() for name in names}, {name: wanted[name] for name in names})
