"""What to tell the user about two steps that have two honest readings."""

from .step_info import DONE

# For each: what was found, and how to choose the reading in which the steps belong together.
EDITED = (
    "the first's next observation is not the second's observation. Either one was edited, or two "
    "rollouts meet.",
    'If it was edited, add a StepCounter, keep the collector\'s ids and name the dim "time".',
)
FLAGS_DROPPED = (
    "the id changes with no flag set, but the observations or the count lead on. Either a flag was dropped, "
    "or two rollouts meet by chance.",
    'If a flag was dropped, keep it in "next", or leave the ids out.',
)
COUNT_STALLS = (
    '"step_count" does not go on, here or anywhere, or "is_init" is set twice. Either a step was skipped, '
    "the count is a placeholder, or the second does not follow the first.",
    'If a step was skipped, keep the collector\'s ids and name the dim "time". Leave a placeholder out.',
)
PLACEHOLDERS = (
    'the observation changes, but "next" only repeats each step\'s own. Either those are placeholders, or '
    "two rollouts meet.",
    "If they are placeholders, store the real next observations.",
)
BLANK = (
    "the first is masked out and holds zeros. Either it is padding, or a burn-in step of trajectory 0. "
    "We carry the recurrent state from it into the second, as TorchRL does. If it is padding, start each "
    "sequence in a row of its own, as to_sequences does. If it is a burn-in step, add a StepCounter."
)
_APART = f"If the steps are not consecutive, set {DONE} at the first."


def describe(ambiguity: tuple[str, str], is_joined: bool) -> str:
    choice = "We join them, as TorchRL does" if is_joined else "We cut between them"
    return f"{ambiguity[0]} {choice}. {ambiguity[1]} {_APART}"
