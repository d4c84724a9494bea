"""With a user's distributions, networks and containers, every result is right or we say why."""

import warnings

import torch

from torchrl_shapes import ShapeError, ShapeWarning, wrap

from ..versions import slow_on_every_version
from .outcomes import REFUSED, RIGHT, SILENT, WARNED, Outcome, Tally
from .users_code import draw


def step(loss, batch):
    """The losses, their gradients, and how often the critic has run."""
    terms = {key: x for key, x in loss(batch).items() if key.startswith("loss")}
    named = {name: x for name, x in loss.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(sum(terms.values()), list(named.values()), materialize_grads=True)
    calls = {name: x for name, x in loss.state_dict().items() if name.endswith("calls") and x.ndim == 0}
    return terms | dict(zip(named, gradients, strict=True)) | calls


def differences(found, expected):
    return [
        key
        for key, x in expected.items()
        if found[key].shape != x.shape or not found[key].allclose(x, rtol=1e-3, atol=1e-4)
    ]


def run(seed):
    setup = draw(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = step(setup.reference().loss(), setup.valid_rows())
        try:
            is_plain_right = not differences(step(setup.loss(), setup.batch()), expected)
        except Exception:
            is_plain_right = False
        caught.clear()
        try:
            wrong = differences(found := step(wrap(setup.loss(), setup.spec()), setup.batch()), expected)
        except ShapeError as error:
            return Outcome(is_plain_right, REFUSED, detail=f"{setup}: {error}")
    has_warned = any(issubclass(warning.category, ShapeWarning) for warning in caught)
    ours = RIGHT if not wrong else WARNED if has_warned else SILENT
    return Outcome(is_plain_right, ours, limit(setup, found) if wrong else None, f"{setup}: {wrong}")


def limit(setup, found):
    """The limit in docs/losses.md that covers this set-up. Each gives NaN, and no wrong number."""
    if all(x.isfinite().all() for x in found.values()) or setup.padding is None:
        return None
    if setup.name == "own IQL" and (setup.network == "normalises" or abs(setup.padding) == torch.inf):
        return "a network that the spec does not name gives NaN or infinity for padding"
    return None


@slow_on_every_version
def test_users_code_comes_to_no_harm():
    tally = Tally(run, range(200))
    assert not tally.failures, tally
    assert sum(x.ours == RIGHT for x in tally.outcomes) >= 190, tally
