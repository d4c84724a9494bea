"""The order of a batch's steps, and the layouts that are built on it."""

from .fragments import Fragments, are_sequences, find_fragments
from .sequences import from_sequences, initial_state, to_sequences
from .starts import fragment_starts
from .step_info import DONE
from .time_major import from_time_major, to_time_major

__all__ = ["DONE", "Fragments", "are_sequences", "find_fragments", "fragment_starts"]
__all__ += ["from_sequences", "from_time_major", "initial_state", "to_sequences", "to_time_major"]
