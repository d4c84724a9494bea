"""The reverse scan behind every value estimator, alone and with GAE's deltas and targets.

One kernel of each back end serves both. It has no gradient, so `scan_reference` runs where one is needed.
"""

from torch import Tensor

from . import backends, scan_reference
from .loss_reference import Tables


def reverse_scan(terms: Tensor, decay: Tensor, stops: Tensor, axis: int) -> Tensor:
    """Return `out[t] = terms[t] + decay[t] * out[t + 1]` along `axis`, with 0 after the last place.

    `terms` and `decay`, which broadcasts to it, are float32 or float64. Nothing passes a place where `stops`
    is True or the decay is 0, not even NaN.
    """
    found = backends.run_scan((terms, None, None, None, stops, None, None, decay, None), axis)
    return found[0] if found else scan_reference.reverse_scan(terms, decay, stops, axis)


def generalized_advantage(tables: Tables, axis: int) -> tuple[Tensor, Tensor]:
    """Return the advantage of Schulman et al., 2016, and the value target, with time along `axis`.

    The `tables` are those of `scan_tables`, and broadcast to the reward. A sum stops after a step that is
    done, is cut, or has no valid step next. Steps that are not valid give 0 and may hold anything, as may
    the next value of a terminated one. Results are float64 if the reward or a value is, and else float32.
    """
    return backends.run_scan(tables, axis) or scan_reference.generalized_advantage(tables, axis)
