"""Findings about GRPO, DAPO and CISPO, whose batches are sequences of tokens and may be ragged."""

from typing import Any

from tensordict import TensorDictBase

from .._tensors import label
from ..errors import ShapeError
from ..objectives import wrap_module
from . import inspection, results
from .report import Finding, Findings, Unexamined
from .sandbox import copied, outcome
from .subject import refusal

_NOISE = 0.05  # the mean gap between log-probs that 16 bits, or another inference engine, can cause


def findings(batch: TensorDictBase, loss: Any, on_policy: bool) -> Findings:
    wrapped = wrap_module(copied(loss))
    if isinstance(error := outcome(wrapped, batch), Exception):
        yield refusal(error) if isinstance(error, ShapeError) else results.cannot_run(error)
        return
    yield from results.not_finite(loss, batch)
    for key in inspection.TOKEN_MASKS if type(wrapped) is not type(loss) else ():
        if key in batch:
            effect = "Tokens that were drawn under the mask are scored without it, so the ratios are wrong."
            yield Finding("mask", key, "Nothing reads it.", effect, "Use torchrl_shapes.wrap(loss).")
    if not len(gap := inspection.token_log_ratios(wrapped, batch)):
        fix = "Store finite log-probs, and the masks that masking_strategy reads."
        yield Finding("mask", "masks", "No token is scored.", "Every loss is 0, so nothing trains.", fix)
    elif not on_policy:
        yield Unexamined("Whether the policy reproduces the stored log-probs, since on_policy is False.")
    elif gap.abs().mean() > _NOISE:
        yield Finding(
            "log-prob",
            label(loss.tensor_keys.sample_log_prob),
            f"The policy gives other log-probs: ratios from {gap.min().exp():.3g} to {gap.max().exp():.3g}.",
            "Ratios are not 1 before any update, so gradients are clipped or weighted for no reason.",
            'If you sampled under a grammar, store its masks as "action_bitmask", and log-probs under '
            "them. Sample at temperature 1 with no top-k or top-p, and call model.eval()."
            + " Store NaN as each first token's log-prob."
            * (loss.masking_strategy == "generic"),
        )
    yield Unexamined("Broadcasts in a subclass's own code, and whether the tokens were drawn at random.")
