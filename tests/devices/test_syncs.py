"""On another device, results are the CPU's, and the host waits no more often than the docs say."""

from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import GRUModule, LSTMModule
from torchrl.objectives import ValueEstimators, value

from torchrl_shapes import (
    MaskedCategorical,
    MaskedLinear,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    ShapeError,
    _versions,
    masked_cross_entropy,
    to_sequences,
    wrap,
)

from ..objectives.cases import LOSSES, Case, assert_same, results
from ..objectives.test_recurrent import each_step_alone, errors, make
from ..objectives.test_structured import OPTIONS, Game
from ..versions import since
from .simulated import host_syncs

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def on_cpu(found):
    return {name: x.cpu() for name, x in found.items()}


def moved(module, device):
    for network in (getattr(module, name, None) for name in ("value_network", "actor_network")):
        if isinstance(module, value.ValueEstimatorBase) and network is not None:
            network.to(device)  # an estimator does not own them
    return module.to(device)


def added_syncs(device, build, batch, run=results):
    """Compare the wrapped `build()` on `device` with the CPU, and count its syncs less plain TorchRL's."""
    wrapped, plain, there = wrap(moved(build(), device)), moved(build(), device), batch.to(device)
    assert_same(on_cpu(run(wrapped, there)), run(wrap(build()), batch))
    run(plain, there)
    ours, theirs = (host_syncs(device, lambda x=x: run(x, there)) for x in (wrapped, plain))
    print(*ours, "Plain TorchRL:", *theirs, sep="\n")
    return len(ours) - len(theirs)


def test_each_kind_of_sync_is_counted(device):
    x, index = torch.ones(3).to(device), torch.tensor([0])
    calls = [x.cpu, x.nonzero, x.tolist, x.sum().item, lambda: x[x > 0], lambda: x[index]]
    calls += [lambda: index.to(device), lambda: x.new_tensor([1, 2])]
    assert [len(host_syncs(device, call)) for call in calls] == [1] * len(calls)
    assert not host_syncs(device, lambda: x * 2 + index.to(device, non_blocking=True))


@pytest.mark.parametrize(
    "build",
    [
        lambda x, mask: MaskedCategorical(x, mask=mask),
        lambda x, mask: MaskedCategorical(x, mask=mask.to(torch.int8), on_empty="raise", neg_inf=-9),
        lambda x, mask: MaskedCategorical(probs=x.exp(), mask=mask, temperature=x[:, 0].exp()),
        lambda x, mask: MaskedCategorical(x, indices=mask.long().topk(2).indices, temperature=0),
        lambda x, mask: MaskedOneHotCategorical(x, mask=mask),
        lambda x, mask: MaskedMultiCategorical(x, mask=mask, nvec=[2, 4]),
    ],
)
def test_distributions(device, build):
    logits, mask = torch.randn(6, 6), torch.tensor([1, 0, 1, 1, 0, 1]).bool().repeat(6, 1)

    def use(logits, mask):
        dist = build(logits := logits.detach().requires_grad_(), mask)
        dist.log_prob(dist.sample()), dist.sample((2,)), dist.logits
        found = [dist.log_prob(dist.mode), dist.entropy(), dist.probs]
        found += [torch.distributions.kl_divergence(dist, build(logits * 2, mask))]
        return *found, torch.autograd.grad(sum(x.sum() for x in found), logits)[0]

    there = logits.to(device), mask.to(device)
    assert_close([x.cpu() for x in use(*there)], use(logits, mask))
    assert host_syncs(device, lambda: use(*there)) == []


def test_a_masked_layer_with_a_soft_target(device):
    layer, hidden = MaskedLinear(3, 5).to(device), torch.randn(2, 3).to(device)
    legal, target = torch.tensor([[0, 2], [4, -1]]).to(device), torch.tensor([[0.5, 0.5], [1, 0]]).to(device)

    def step():
        masked_cross_entropy(layer(hidden, indices=legal), None, target, indices=legal).sum().backward()

    step()
    assert host_syncs(device, step) == []


def padded(case):
    return case.batch.set(("collector", "mask"), torch.arange(6) < 4)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("agents", [(), (2,)])
@pytest.mark.filterwarnings("ignore:std.*degrees of freedom")  # TorchRL's MAPPO, with no agent axis
def test_feed_forward_losses_add_none(device, name, is_padded, agents):
    case = Case(name, agents=agents, nested=bool(agents))
    assert added_syncs(device, case.reference, padded(case) if is_padded else case.batch) <= 0


@since(0, 14, why="these classes")
@pytest.mark.parametrize("setting", ["value_norm", "advantage_norm"])
@pytest.mark.parametrize("kind", ["PopArt", "Running", "Percentile"])
def test_running_statistics_add_none(device, setting, kind):
    case, cls = Case("MAPPO", agents=(2,), nested=True), getattr(_versions, f"{kind}ValueNorm")

    def build():
        return case.loss(**{setting: cls()}, normalize_advantage=False)

    batch = padded(case)
    if setting == "advantage_norm":  # it is updated only with an advantage that the loss computes
        batch = batch.exclude(("agents", "advantage"), ("agents", "state_value"))

    def run(loss, data):
        loss.make_value_estimator(ValueEstimators.TD0)
        return results(loss, data)

    assert added_syncs(device, build, batch, run) <= 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "DQN", "double DQN", "CQL"])
@pytest.mark.parametrize("module", [LSTMModule, GRUModule])
@pytest.mark.parametrize("source", ["as collected", "sequences", "buffer"])
def test_recurrent_losses(device, name, module, source):
    batch = make(name, module)[1].clone()
    if source != "as collected":
        batch = to_sequences(batch, 5)[[3, 0, 1, 7, 4]]
    if source == "buffer":
        (buffer := ReplayBuffer(storage=LazyTensorStorage(9))).extend(batch)
        batch = buffer.sample(4)
    losses = iter([make(name, module)[0] for _ in range(3)])
    if source != "as collected":
        assert added_syncs(device, losses.__next__, batch) <= 0
    else:  # where TorchRL's module restarts inside a row, it waits for the device many times itself
        there = results(wrap(next(losses).to(device)), batch.to(device))
        assert_same(on_cpu(there), results(wrap(next(losses)), batch))


ESTIMATORS = {
    "GAE": lambda critic: value.GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True),
    "shifted": lambda critic: value.GAE(gamma=0.9, lmbda=0.9, value_network=critic, shifted=True),
    "loop": lambda critic: value.GAE(gamma=0.9, lmbda=0.9, value_network=critic, vectorized=False),
    "TD0": lambda critic: value.TD0Estimator(gamma=0.9, value_network=critic),
    "TD1": lambda critic: value.TD1Estimator(gamma=0.9, value_network=critic),
    "TDLambda": lambda critic: value.TDLambdaEstimator(gamma=0.9, lmbda=0.9, value_network=critic),
}


@pytest.fixture(scope="module")
def collected():
    return make("PPO")[1].clone().exclude("advantage", "value_target")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ESTIMATORS, "VTrace"])
@pytest.mark.parametrize("layout", ["rows", "flat", "interleaved", "sequences", "no ids"])
def test_an_estimator_syncs_to_read_the_signs_and_each_order_of_observations(collected, device, name, layout):
    batch = {
        "rows": lambda x: x,
        "flat": lambda x: x.reshape(-1),
        "interleaved": lambda x: x.permute(1, 0).reshape(-1),
        "sequences": lambda x: to_sequences(x, 5),
        "no ids": lambda x: x.exclude("collector"),
    }[layout](collected)
    batch["action_mask"] = torch.ones(*batch.shape, 2, dtype=torch.bool)

    def build():
        torch.manual_seed(0)
        critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
        if name != "VTrace":
            return ESTIMATORS[name](critic)
        actor = Case("PPO", n=2).actor({})
        actor[0].module = nn.Linear(4, 2)
        return value.VTrace(gamma=0.9, actor_network=actor, value_network=critic)

    def run(estimator, data):
        return dict(estimator(data.copy()).select("advantage", "value_target"))

    most = {"rows": 1, "sequences": 0, "flat": 2, "no ids": 2, "interleaved": 4}[layout]
    assert added_syncs(device, build, batch, run) <= most + (name == "shifted")


def test_a_shuffled_batch_is_refused_unless_lmbda_is_zero(collected, device):
    batch = collected.exclude("collector").reshape(-1)[torch.randperm(60)].to(device)
    critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"]).to(device)
    plain, ours = (value.GAE(gamma=0.9, lmbda=0.0, value_network=critic).to(device) for _ in range(2))
    plain.vectorized = False
    assert_close(wrap(ours)(batch.copy())["advantage"].cpu(), plain(batch.copy())["advantage"].cpu())
    with pytest.raises(ShapeError, match="shuffled"):
        wrap(value.GAE(gamma=0.9, lmbda=0.5, value_network=critic).to(device))(batch)


def recurrent_ppo(device, **options):
    """A loss without the entropy bonus, in which TorchRL syncs, and two minibatches of sequences."""
    loss, batch = make("PPO", partial(LSTMModule, **options))
    loss.entropy_bonus = False
    return wrap(loss).to(device), to_sequences(batch.clone(), 5)[:8].to(device).chunk(2)


def test_two_distant_sequences_in_one_row_restart(device):
    loss, batch = make("PPO")
    batch["expected"] = each_step_alone(loss, batch).detach().reshape(3, 20)
    sequences = to_sequences(batch.clone(), 2)
    ids, whole = sequences["collector", "traj_ids"][:, 0], sequences["collector", "mask"].all(1)
    first = int(((ids[:-2] == ids[2:]) & whole[2:]).nonzero()[0])
    row = torch.cat([sequences[first : first + 1], sequences[first + 2 : first + 3]], 1).refine_names(
        None, "time"
    )
    assert_close(errors(wrap(loss).to(device), row.to(device)).cpu(), row["expected"], atol=1e-4, rtol=1e-4)


def test_only_torchrls_module_syncs_in_a_recurrent_loss(device):
    loss, (batch, _) = recurrent_ppo(device)
    results(loss, batch)
    (place,) = host_syncs(device, lambda: results(loss, batch))
    assert Path(place.split(":")[0]).name == "rnn.py"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_of_a_recurrent_loss():
    loss, (batch, other) = recurrent_ppo("cuda", recurrent_backend="scan")
    with torch.cuda.stream(torch.cuda.Stream()):
        results(loss, batch)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(loss, batch)
    batch.update_(other)
    graph.replay()
    assert_same(captured, results(loss, other))


@pytest.mark.parametrize("padded", [False, True])
def test_a_masked_composite_adds_no_sync(device, padded, monkeypatch):
    monkeypatch.setitem(OPTIONS, "extra_kwargs", {"power": {"validate_args": False}})
    game = Game()
    batch = game.batch.update({("collector", "mask"): torch.arange(6) < 4} if padded else {})
    loss, there = wrap(game.loss(functional=False).to(device)), batch.to(device)
    assert_same(on_cpu(results(loss, there)), results(wrap(game.loss(functional=False)), batch))
    dist = loss.actor_network.get_dist(there.copy())
    assert not host_syncs(device, lambda: (results(loss, there), dist.sample(), dist.mode))
