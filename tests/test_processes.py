"""Two gloo processes on loopback, against one process on the whole batch."""

import copy
import pickle
import socket
import traceback
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrl.collectors import Evaluator
from torchrl.modules import MLP
from torchrl.objectives import ClipPPOLoss, DistributionalDQNLoss
from torchrl.objectives.llm import GRPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers import EvaluatorHook, UpdateWeights

from torchrl_shapes import DistributionalQValueActor, ShapeWarning, check, valid_mean, wrap
from torchrl_shapes._versions import BCLoss, PercentileValueNorm, PopArtValueNorm, RunningValueNorm

from .objectives.cases import LOSSES, Case
from .objectives.test_more_losses import qmix
from .objectives.test_own_losses import SPEC, weighted
from .test_at_scale import taxi
from .test_trainers import on_policy, trained, weights
from .tokens.models import Sequences, make_actor

pytestmark = pytest.mark.slow
MASK, ROWS = ("collector", "mask"), 12
# The first process's rows, and the rows that count.
SPLITS = {
    "no padding": (6, None),
    "unequal sizes": (11, None),
    "one has no rows": (12, None),
    "most rows in one": (6, [0, 1, 2, 3, 4, 5, 9]),
    "one has only padding": (6, [6, 7, 8, 10]),
    "one row in each": (6, [2, 7]),
    "one row in all": (6, [3]),
    "only padding": (6, []),
}


class WithOwnTerms(ClipPPOLoss):
    def forward(self, batch):
        value = self.critic_network(batch.copy())["state_value"]
        own = {
            "loss_mean": valid_mean((value - valid_mean(value, batch)).pow(3), batch),
            "loss_reduced": self._reduce_loss(value, batch),
        }
        return super().forward(batch).update(own)


class WithOwnSteps(ClipPPOLoss):
    def _standardize_advantage(self, advantage, batch):
        return super()._standardize_advantage(advantage, batch).tanh()

    def _reduce_loss(self, terms, batch, **options):
        return super()._reduce_loss(2 * terms, batch, **options)


class WithTeamCritic(ClipPPOLoss):
    def loss_critic(self, batch):
        return super().loss_critic(batch)[0].sum(-2), None, None


def usual(name, shape=(ROWS,), agents=(), cls=None, turns=False, entries=dict, drop=(), **options):
    case = Case(name, shape, agents)
    loss, batch = case.loss(**copy.deepcopy(options)), case.batch.exclude(*drop).update(entries())
    if cls is not None:
        loss.__class__ = cls
    if turns:
        return loss, batch.set("on_turn", torch.rand(*shape, *agents) < 0.5), {"turn_key": "on_turn"}
    return loss, batch, {}


def with_dead_agents(**options):
    loss, batch, _ = usual("ClipPPO", agents=(3,), **options)
    return loss, batch.set("shifted_valid", torch.rand(ROWS, 3) < 0.6), {}


def team():
    return *qmix(Case("DQN", (ROWS,), (3,), nested=True)), {}


def cloning():
    case = Case("DQN", (ROWS,))
    return BCLoss(case.actor({})), case.batch, {}


def distributional():
    batch, options = (
        Case("DQN", (ROWS,)).batch,
        {"action_space": "categorical", "action_mask_key": "action_mask"},
    )
    actor = DistributionalQValueActor(MLP(3, (5, 4), num_cells=[4]), torch.linspace(-2, 2, 5), **options)
    return DistributionalDQNLoss(actor, gamma=0.9, delay_value=False), batch, {}


def grpo(**options):
    torch.manual_seed(0)
    data = Sequences(actor := make_actor(), (4, 6, 5) * (ROWS // 3))
    return GRPOLoss(actor, masking_strategy="generic", kl_to_ref_coeff=0.5, **options), data.batch(), {}


normalised = partial(usual, "ClipPPO", normalize_advantage=True)
SET_UPS = {name: partial(usual, name) for name in LOSSES} | {
    "normalised": normalised,
    "summed": partial(normalised, reduction="sum"),
    "summed DQN": partial(usual, "DQN", reduction="sum"),
    "sequences": partial(normalised, (ROWS, 3)),
    "each sequence apart": partial(normalised, (ROWS, 3), normalize_advantage_exclude_dims=(0,)),
    "each agent apart": partial(normalised, agents=(3,), normalize_advantage_exclude_dims=(-2,)),
    "turns": partial(normalised, agents=(2,), turns=True, normalize_advantage_exclude_dims=(-2,)),
    "dead agents": with_dead_agents,
    "a team's critic": partial(with_dead_agents, cls=WithTeamCritic),
    "KLPEN, normalised": partial(usual, "KLPEN", normalize_advantage=True),
    "KLPEN, below its target": partial(usual, "KLPEN", dtarg=100.0),
    "prioritised DQN": partial(usual, "DQN", entries=lambda: {"priority_weight": torch.rand(ROWS)}),
    "PopArt": partial(usual, "MAPPO", agents=(3,), value_norm=PopArtValueNorm()),
    "running moments": partial(usual, "MAPPO", agents=(3,), value_norm=RunningValueNorm()),
    "percentiles": partial(
        normalised,
        (ROWS, 1),
        drop=["advantage"],
        normalize_advantage=False,
        advantage_norm=PercentileValueNorm(),
    ),
    "GRPO": grpo,
    "GRPO, by prompt": partial(grpo, aggregation="prompt_mean"),
    "QMIX": team,
    "cloning": cloning,
    "distributional DQN": distributional,
    "own terms": partial(normalised, cls=WithOwnTerms),
    "own steps": partial(normalised, cls=WithOwnSteps),
    "own loss": lambda: (*weighted((ROWS,)), {"spec": SPEC}),
}


def built(name, split):
    (loss, batch, options), (_, counted) = SET_UPS[name](), SPLITS[split]
    if counted is not None:
        mask = torch.isin(torch.arange(ROWS), torch.tensor(counted))
        batch[MASK] = mask.reshape(-1, *[1] * (batch.ndim - 1)).expand(batch.shape).clone()
    if counted == [] and ("next", "reward") in batch:  # or QMIX takes the mask for a placeholder
        batch["next", "reward"].zero_()
    return loss, batch, options


def step(module, loss, batch):
    """The losses, and what a step leaves in the loss."""
    out = {name: x for name, x in module(batch).items() if name.startswith("loss") and x is not None}
    sum(out.values()).backward()
    state = {name: x.grad for name, x in loss.named_parameters() if x.grad is not None}
    return TensorDict(out).detach(), state | dict(loss.named_buffers())


def same_as_one_process(name, split):
    loss, batch, options = built(name, split)
    losses, state = step(wrap(loss, **options), loss, batch)
    loss, batch, options = built(name, split)
    own = batch.split([SPLITS[split][0], ROWS - SPLITS[split][0]])[dist.get_rank()]
    module = DistributedDataParallel(wrap(loss, **options, process_group=dist.group.WORLD))
    own_losses, own_state = step(module, loss, own)
    own_losses.apply_(lambda x: dist.all_reduce(x) or x / 2)
    assert_close((dict(own_losses), own_state), (dict(losses), state), atol=2e-5, rtol=2e-4)


def half(batch):
    return batch.chunk(2)[dist.get_rank()]


def collectives(loss, batch):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        step(loss, loss, batch)
    return reduce.call_count


def number_of_collectives():
    for name, expected in {
        "ClipPPO": 1,
        "normalised": 1,
        "KLPEN": 1,
        "KLPEN, normalised": 2,
        "DQN": 1,
    }.items():
        loss, batch, _ = built(name, "most rows in one")
        assert collectives(wrap(loss), half(batch)) == 0
        assert collectives(wrap(loss, process_group=dist.group.WORLD), half(batch)) == expected


def without_the_group_each_process_counts_its_own():
    for split, is_right in ("no padding", True), ("most rows in one", False):
        loss, batch, _ = built("ClipPPO", split)
        expected = step(wrap(loss), loss, batch)[1]
        loss = built("ClipPPO", split)[0]
        found = step(DistributedDataParallel(wrap(loss)), loss, half(batch))[1]
        assert all(found[name].allclose(x, atol=1e-5) for name, x in expected.items()) == is_right


def estimator_and_its_gradient():
    batch = Case("DQN", (4, 5)).batch.refine_names(None, "time")
    batch["observation"][:, 1:] = batch["next", "observation"][:, :-1]
    critic, weight = nn.Linear(3, 1), torch.randn(4, 5, 1)
    for step in batch, batch["next"]:
        step["state_value"] = critic(step["observation"])
    make = partial(GAE, gamma=0.9, lmbda=0.8, value_network=None, average_gae=True, differentiable=True)
    batch["next", "state_value"] = batch["next", "state_value"].detach()
    whole = make()(batch.copy())["advantage"]
    own = wrap(make(), process_group=dist.group.WORLD)(half(batch).copy())["advantage"]
    assert_close(own, half(whole))
    (found,) = torch.autograd.grad((own * half(weight)).sum(), critic.weight, retain_graph=True)
    dist.all_reduce(found)
    assert_close(found, *torch.autograd.grad((whole * weight).sum(), critic.weight))


def estimator_in_a_process_with_no_rows():
    batch = Case("DQN", (4, 5)).batch.refine_names(None, "time")
    batch["observation"][:, 1:] = batch["next", "observation"][:, :-1]
    batch["state_value"], batch["next", "state_value"] = torch.randn(2, 4, 5, 1)
    make = partial(GAE, gamma=0.9, lmbda=0.8, value_network=None, average_gae=True)
    own = slice(4 * dist.get_rank())
    found = wrap(make(), process_group=dist.group.WORLD)(batch[own])["advantage"]
    assert_close(found, make()(batch)["advantage"][own])


def copies_checks_and_pickles():
    loss, batch, _ = built("normalised", "no padding")
    wrap(loss, process_group=dist.group.WORLD)
    assert collectives(copy.deepcopy(loss), half(batch)) == 1
    parallel = DistributedDataParallel(loss)
    with pytest.raises(TypeError, match="Wrap the loss first"):
        wrap(parallel)
    if dist.get_rank() == 0:  # a collective would now hang
        assert check(batch, loss, on_policy=False).ok and check(batch, parallel, on_policy=False).ok
        with pytest.warns(ShapeWarning, match="process_group again"):
            loaded = pickle.loads(pickle.dumps(loss))
        assert collectives(loaded, batch) == 0
    assert loss.state_dict().keys() == built("normalised", "no padding")[0].state_dict().keys()


def parallel_trainer(**options):
    trainer = on_policy(clip_norm=0.01, **options)
    for parameter in trainer.loss_module.parameters():  # the processes start apart
        parameter.data += dist.get_rank()
    wrap(trainer, process_group=dist.group.WORLD)
    torch.manual_seed(dist.get_rank())
    return trainer


def trainers_stay_in_step():
    found, trainer = trained(parallel_trainer()), parallel_trainer()
    trainer.loss_module = DistributedDataParallel(trainer.loss_module)
    assert_close(found, trained(trainer))
    for own in found:
        dist.broadcast(first := own.clone(), 0)
        assert own.equal(first)


def a_trainers_hooks_and_checkpoints_are_as_without_the_group():
    trainer, plain, saved = parallel_trainer(), on_policy(), {}
    assert trainer.state_dict()["loss_module"].keys() == plain.state_dict()["loss_module"].keys()
    evaluator = Evaluator(taxi, plain.loss_module.actor_network, max_steps=3)
    EvaluatorHook(evaluator, every_frames=1).register(trainer)
    sources = {"policy": "loss_module.actor_network"}
    UpdateWeights(trainer.collector, 1, weight_update_map=sources, trainer=trainer).register(trainer)
    trainer.register_op("post_steps", lambda: saved.update(trainer.state_dict()))
    trained(trainer)
    plain.loss_module.load_state_dict(saved["loss_module"])
    assert_close(weights(plain), weights(trainer))


def compiles_as_one_graph():
    loss, batch, _ = built("normalised", "most rows in one")
    expected = step(wrap(loss, process_group=dist.group.WORLD), loss, half(batch))[0]
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(dict(step(compiled, loss, half(batch))[0]), dict(expected))


TRIALS = {
    f"{name}: {split}": partial(same_as_one_process, name, split)
    for name in SET_UPS
    for split in SPLITS
    if "GRPO" not in name or split != "one has no rows"  # TorchRL's wrapper takes no empty batch
}
TRIALS |= {
    trial.__name__: trial
    for trial in (
        number_of_collectives,
        without_the_group_each_process_counts_its_own,
        estimator_and_its_gradient,
        estimator_in_a_process_with_no_rows,
        copies_checks_and_pickles,
        trainers_stay_in_step,
        a_trainers_hooks_and_checkpoints_are_as_without_the_group,
        compiles_as_one_graph,
    )
}


def run_trials(rank, folder):
    torch.set_num_threads(1)
    store, errors = (folder / "store").as_uri(), {}
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    for name, trial in TRIALS.items():
        try:
            trial()
        except (Exception, pytest.fail.Exception):
            errors[name] = traceback.format_exc()
    torch.save(errors, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(run_trials, (tmp_path,), nprocs=2)
    errors = torch.load(tmp_path / "1.pt") | torch.load(tmp_path / "0.pt")
    assert not errors, "\n".join(f"{name}\n{error}" for name, error in errors.items())


def test_a_process_group_must_be_one():
    with pytest.raises(TypeError, match=r"group\.WORLD"):
        wrap(Case("ClipPPO").loss(), process_group="world")
