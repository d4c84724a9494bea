"""Each kind of fault in docs/check.md, planted singly, and sound set-ups. The page gives these counts."""

import re
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn
from torchrl.data import MultiStep
from torchrl.objectives import LossModule

from ..versions import slow_on_every_version
from .setups import FAMILIES, Setup

# Equal sizes hide axis mistakes.
SIZES = {"distinct": {}, "equal": {"steps": 8, "agents": 8, "n": 8}}
POLICIES, ALL = ("PPO", "multi-agent"), FAMILIES
FAULTS = {}


def fault(kind, families=ALL, **options):
    def register(plant):
        FAULTS[plant.__name__] = kind, families, options, plant

    return register


def edit(setup, key, change):
    setup.batch[key] = change(setup.batch[key])


class Own(LossModule):
    """A user's loss: `formula` of the chosen action's masked score `[*S]` and a target `[*S, 1]`."""

    def __init__(self, setup, formula):
        super().__init__()
        self.net, self.formula = setup.actor[0], formula
        self.keys = setup.key("action"), setup.key("action_mask"), setup.next("reward")

    def forward(self, batch):
        action, mask, reward = map(batch.get, self.keys)
        scores = self.net(batch.copy())[self.net.out_keys[0]].masked_fill(~mask, -1e9).log_softmax(-1)
        return self.formula(scores.gather(-1, action.unsqueeze(-1)).squeeze(-1), reward + 1)


class Root(nn.Module):
    """Finite at 0, where its gradient is not."""

    def forward(self, x):
        return x + (x - x.detach()).abs().sqrt()


@fault("shape", POLICIES)
def stray_axis_in_the_log_prob(setup):
    edit(setup, setup.key("action_log_prob"), lambda x: x.unsqueeze(-1))


@fault("shape")
def stray_axis_in_the_mask(setup):
    edit(setup, setup.key("action_mask"), lambda x: x.unsqueeze(-2))


@fault("shape")
def missing_axis_in_the_target(setup):
    key = setup.next("reward") if setup.family == "DQN" else setup.key("value_target")
    edit(setup, key, lambda x: x.squeeze(-1))


@fault("action")
def action_out_of_range(setup):
    setup.batch[setup.key("action")][2] = -100


@fault("action")
def forbidden_action(setup):
    setup.batch[setup.key("action")][2] = setup.batch[setup.key("action_mask")][2].int().argmin(-1)


@fault("mask")
def no_legal_action(setup):
    setup.batch[setup.key("action_mask")][2] = False


@fault("mask", ["DQN"])
def no_legal_action_in_the_next_state(setup):
    setup.batch[setup.next("action_mask")][2] = False


@fault("mask", masked=False)
def mask_that_nothing_reads(setup):
    pass


@fault("mask", POLICIES)
def loss_mask_that_marks_turns(setup):
    rows = setup.batch[setup.key("action")].shape
    setup.batch[setup.key("on_turn")] = (torch.arange(rows[0]) % 2 == 0).expand(rows[::-1]).t().clone()
    setup.loss.loss_mask_key = setup.key("on_turn")


@fault("non-finite")
def nan_in_an_observation(setup):
    setup.batch[setup.key("observation")][2] = torch.nan


@fault("non-finite")
def nan_in_the_loss(setup):
    setup.loss = Own(setup, lambda score, target: (score * target.squeeze(-1) - 1).log().mean())


@fault("non-finite", layer=Root())
def nan_in_a_gradient(setup):
    pass


@fault("log-prob", POLICIES)
def stale_mask(setup):
    edit(setup, setup.key("action_mask"), torch.ones_like)


@fault("log-prob", POLICIES, layer=nn.Dropout())
def dropout(setup):
    pass


@fault("spec", ["PPO", "DQN"], spec_is_one_hot=True)  # TorchRL's PettingZoo wrapper raises by itself
def index_actions_for_a_one_hot_environment(setup):
    pass


@fault("spec")
def head_of_another_width(setup):
    setup.env = Setup(setup.family, agents=setup.agents, n=setup.n + 1).env


@fault("spec", start=-1, adds_start=False)
def actions_that_start_at_minus_one(setup):
    pass


@fault("broadcast")
def outer_product_over_the_last_axis_of_rows(setup):
    setup.loss = Own(setup, lambda score, target: (score.unsqueeze(-2) * target).mean())


@fault("n-step", ["DQN"], multi_step=MultiStep(0.9, 3))
def n_step_targets_past_the_end(setup):
    pass


@fault("loss")
def loss_that_cannot_run(setup):
    del setup.batch[setup.key("observation")]


@fault("loss")
def plain_mean_over_padding(setup):
    setup.batch["collector", "mask"] = torch.arange(setup.steps) < setup.steps - 3
    setup.loss = Own(setup, lambda score, target: (score * target.squeeze(-1)).mean())


PLANTED = [(name, family, size) for name, x in FAULTS.items() for family in x[1] for size in SIZES]
# The network runs with no other number of agents, and other axes have their size. The report names the line.
UNDECIDED = [("outer_product_over_the_last_axis_of_rows", "multi-agent", "equal")]
SOUND = list(product(FAMILIES, SIZES, [False, True], ["plain", "wrapped", "padded", "own"]))
SOUND = [case for case in SOUND if not (case[2] and case[3] == "own")]


@slow_on_every_version
@pytest.mark.parametrize(("name", "family", "size"), PLANTED)
def test_a_planted_fault_is_found(name, family, size):
    kind, _, options, plant = FAULTS[name]
    plant(setup := Setup(family, **SIZES[size], **options))
    report = setup.check()
    if (name, family, size) in UNDECIDED:
        assert report.ok and any(f"in pairs at {__file__}" in text for text in report.unexamined), report
    else:
        assert kind in [finding.kind for finding in report.findings if finding.failure], report


@slow_on_every_version
@pytest.mark.parametrize(("family", "size", "one_hot", "loss"), SOUND)
def test_a_sound_setup_passes(family, size, one_hot, loss):
    setup = Setup(family, **SIZES[size], one_hot=one_hot, wrapped=loss in ("wrapped", "padded"))
    if loss == "padded":
        setup.batch[-3:] = setup.batch[-3:].apply(torch.zeros_like)
        setup.batch["collector", "mask"] = torch.arange(setup.steps) < setup.steps - 3
        setup.loss(setup.batch.copy())  # an older TorchRL's DQN is refused here
    if loss == "own":
        setup.loss = Own(setup, lambda score, target: (score * target.squeeze(-1)).mean())
    report = setup.check()
    assert report.ok, report


def test_the_docs_give_these_counts():
    page = (Path(__file__).parents[2] / "docs/check.md").read_text()
    for family in FAMILIES:
        planted, sound = sum(x[1] == family for x in PLANTED), sum(x[0] == family for x in SOUND)
        found = planted - sum(x[1] == family for x in UNDECIDED)
        assert f"| {family} | {found} of {planted} | 0 of {sound} |" in page
    assert set(re.findall(r'(?m)^\| `"(.*?)"`', page)) == {x[0] for x in FAULTS.values()}
