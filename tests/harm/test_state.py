"""A call's state belongs to that call, and nothing outlives what the user has dropped."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator, VTrace

import torchrl_shapes
from torchrl_shapes import MaskedCategorical, MaskedMultiCategorical, MaskedOneHotCategorical, wrap

from ..objectives.cases import LOSSES, Case
from ..objectives.test_estimators import make, rollout

MASK = ("collector", "mask")
DISTRIBUTIONS = {
    "index": lambda x, mask: MaskedCategorical(x, mask=mask),
    "probs": lambda x, mask: MaskedCategorical(probs=x.exp(), mask=mask),
    "indices": lambda x, mask: MaskedCategorical(x, indices=mask.long()),
    "one-hot": lambda x, mask: MaskedOneHotCategorical(x, mask=mask),
    "multi": lambda x, mask: MaskedMultiCategorical(x, mask=mask, nvec=[2, 4]),
}


@pytest.fixture
def no_collector():
    """What is freed must be freed at once, and not whenever Python next looks for cycles."""
    gc.disable()
    yield
    gc.enable()


def watch(tensor):
    """Storage, since autograd can keep a tensor's memory without its Python object."""
    return weakref.ref(tensor.untyped_storage())


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_frees_its_inputs(name, entropy, backward):
    def use():
        leaf, mask = torch.randn(5, 6, requires_grad=True), torch.ones(5, 6, dtype=torch.bool)
        logits = leaf * 1
        dist = DISTRIBUTIONS[name](logits, mask)
        action = dist.sample()
        total = dist.log_prob(action).sum()
        total = total + dist.entropy().sum() if entropy else total
        if backward:
            total.backward()
        return [watch(x) for x in (leaf, logits, mask, action)]

    use()  # Compiling a kernel leaves cycles of its own.
    assert [ref() for ref in use()] == [None] * 4


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_a_wrapped_loss_frees_its_batch(name, padded, backward):
    case = Case(name, agents=(2,))
    loss = wrap(case.loss(distributions=torchrl_shapes))

    def use():
        batch = case.batch.clone()
        if padded:
            batch[MASK] = torch.arange(6) < 4
        out = loss(batch)
        if backward:
            sum(value for key, value in out.items() if key.startswith("loss")).backward()
        return [watch(x) for x in batch.values(True, True)]

    use()
    assert not any(ref() is not None for ref in use())


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("cls", [GAE, TD0Estimator, TDLambdaEstimator, VTrace])
def test_a_wrapped_estimator_frees_its_batch(cls, shifted):
    estimator = wrap(make(cls, shifted=shifted))

    def use():
        return [watch(x) for x in estimator(rollout(2, 5)).values(True, True)]

    use()
    assert not any(ref() is not None for ref in use())


def in_step(module, network, batches):
    """Call `module` on each batch in a thread of its own, with all of them inside `network` at once."""
    barrier = threading.Barrier(len(batches), timeout=30)
    hook = network.register_forward_hook(lambda *_: barrier.wait() * 0 or None)
    with hook, ThreadPoolExecutor(len(batches)) as pool:
        return list(pool.map(lambda batch: module(batch.clone()), batches))


def padded_batches():
    return [Case("ClipPPO", seed=seed).batch.set(MASK, torch.arange(6) < seed + 2) for seed in (0, 3)]


def test_two_threads_on_one_loss():
    loss, batches = wrap(Case("ClipPPO").loss(functional=False, normalize_advantage=True)), padded_batches()
    expected = [loss(batch).to_dict() for batch in batches]
    assert_close([out.to_dict() for out in in_step(loss, loss.actor_network[0].module, batches)], expected)
    assert_close([loss(batch).to_dict() for batch in batches], expected)


@pytest.mark.parametrize("cls", [GAE, TDLambdaEstimator, VTrace])
def test_two_threads_on_one_estimator(cls):
    estimator, batches = (
        wrap(make(cls, shifted=True)),
        [rollout(4, 9).transpose(0, 1), rollout(2, 7).reshape(-1)],
    )
    estimator.set_keys(terminated="done")
    before = dict(vars(estimator)), copy.copy(estimator.tensor_keys)
    expected = [estimator(batch.clone()).to_dict() for batch in batches]
    found = in_step(estimator, estimator.value_network[0].module, batches)
    assert_close([out.to_dict() for out in found], expected)
    assert estimator.tensor_keys == before[1]
    assert (getattr(estimator, "shifted_budget", 1), estimator.time_dim) == (1, None)
    assert vars(estimator).keys() - {"_shapes_plans"} == before[0].keys()


def nested(outer, inner, network):
    """The results of `outer()`, and of `inner()` called from inside `network` meanwhile."""
    found = []

    def call_inner(*_):
        hook.remove()
        found.append(inner())

    hook = network.register_forward_hook(call_inner)
    return outer(), found[0]


@pytest.mark.parametrize("method", ["forward", "loss_critic"])
def test_a_loss_called_from_inside_itself(method):
    loss, (first, second) = wrap(Case("ClipPPO").loss(functional=False)), padded_batches()
    second["value_target"] = second["value_target"][:, 0]

    def inner():
        out = getattr(loss, method)(second.clone())
        return out.to_dict() if method == "forward" else out[0]

    calls = lambda: loss(first).to_dict(), inner
    assert_close(nested(*calls, loss.actor_network[0].module), tuple(call() for call in calls))


def test_an_estimator_called_from_inside_itself():
    estimator, first, second = (
        wrap(make(TDLambdaEstimator, shifted=True)),
        rollout(3, 5),
        rollout(2, 4).reshape(-1),
    )
    calls = lambda: estimator(first.clone())["advantage"], lambda: estimator.value_estimate(second)
    assert_close(nested(*calls, estimator.value_network[0].module), tuple(call() for call in calls))


def test_an_exception_leaves_nothing_behind():
    loss, (first, second) = wrap(Case("ClipPPO").loss()), padded_batches()
    expected = loss(second).to_dict()
    with loss.critic_network.module.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        loss(first)
    assert_close(loss(second).to_dict(), expected)


def test_what_a_subclass_of_an_estimator_assigns_stays():
    class Counting(GAE):
        calls = 0

        def forward(self, tensordict):
            self.calls += 1
            return super().forward(tensordict)

    estimator = wrap(make(Counting))
    estimator(rollout()), estimator(rollout())
    assert estimator.calls == 2
