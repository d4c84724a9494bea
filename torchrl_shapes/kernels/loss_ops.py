"""ClipPPO's objective, the value loss and the normalisation of advantages, each as one op."""

from collections.abc import Sequence

from torch import Tensor

from . import loss_reference


def clipped_objective(
    valid: Tensor | None,
    log_prob: Tensor,
    entropy: Tensor | None,
    stored: Tensor,
    advantage: Tensor,
    epsilons: tuple[Tensor, Tensor],
    entropy_coeff: Tensor,
    reduction: str,
    forbids: bool,
) -> dict[str, Tensor]:
    """What ClipPPO returns for its policy, over the rows `valid [*S]`. The others may hold anything.

    `log_prob`, `entropy` and the `stored` log-prob are `[*S]`, and `advantage` is `[*S, 1]`. With no
    `entropy`, its two results are left out. With `forbids`, a log-prob of `-inf` counts as NaN.
    """
    return loss_reference.clipped_objective(
        valid, log_prob, entropy, stored, advantage, epsilons, entropy_coeff, reduction, forbids
    )


def value_loss(
    valid: Tensor | None,
    target: Tensor,
    value: Tensor,
    kind: str,
    old: Tensor | None,
    clip: Tensor | None,
    coeff: Tensor | None,
    reduction: str,
    explains: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, the share of clipped values, and with `explains` the explained variance along the first axis.

    Tables are `[*S, 1]`. With `old`, a row's loss is no less than that of the value within `clip` of it.
    """
    return loss_reference.value_loss(valid, target, value, kind, old, clip, coeff, reduction, explains)


def normalized_advantage(
    valid: Tensor | None, advantage: Tensor, dims: Sequence[int], floor: float, less: int
) -> Tensor:
    """`loss_reference.standardize` of `advantage [*S, 1]`, in which a lone number stays as it is."""
    return loss_reference.standardize(valid, advantage, dims, floor, less, keeps_lone=True)
