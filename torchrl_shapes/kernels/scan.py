"""The reverse scan behind every value estimator, alone and with GAE's deltas and targets.

One kernel of each back end serves both. It has no gradient, so `scan_reference` runs where one is needed.
"""

from torch import Tensor

from . import backends, scan_reference


def reverse_scan(terms: Tensor, decay: Tensor, stops: Tensor, axis: int) -> Tensor:
    """Return `out[t] = terms[t] + decay[t] * out[t + 1]` along `axis`, with 0 after the last place.

    `terms` and `decay`, which broadcasts to it, are float32 or float64. Nothing passes a place where `stops`
    is True or the decay is 0, not even NaN.
    """
    tables = terms, None, None, None, stops, None, None, decay, None
    if (backend := backends.for_scan(tables)) and (found := backend.scan(tables, axis)):
        return found[0]
    return scan_reference.reverse_scan(terms, decay, stops, axis)


def generalized_advantage(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    cuts: Tensor | None,
    valid: Tensor | None,
    discount: Tensor,
    lmbda: Tensor,
    axis: int,
) -> tuple[Tensor, Tensor]:
    """Return the advantage of Schulman et al., 2016, and the value target, with time along `axis`.

    The other tensors broadcast to `reward`. A sum stops after a step that is `done`, is in `cuts`, or has no
    `valid` step next. Steps that are not valid give 0 and may hold anything, as may `next_value` where
    `terminated`. The results are float64 if the reward or a value is, and otherwise float32.
    """
    tables = reward, value, next_value, terminated, done, cuts, valid, discount, lmbda
    if (backend := backends.for_scan(tables)) and (found := backend.scan(tables, axis)):
        return found
    return scan_reference.generalized_advantage(*tables, axis)
