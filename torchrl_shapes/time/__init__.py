"""The order of a batch's steps, and the layouts that are built on it."""

from .fragments import Fragments, Needs, are_sequences, find_fragments, of_sequences
from .links import read_links, restarts
from .repeats import without_repeats
from .sequences import from_sequences, initial_state, to_sequences
from .step_info import DONE, TRAJ_IDS, StepInfo, read_steps, time_axis
from .time_major import from_time_major, to_time_major

__all__ = ["DONE", "Fragments", "StepInfo", "are_sequences", "find_fragments", "of_sequences", "read_steps"]
__all__ += ["TRAJ_IDS", "Needs", "read_links", "restarts", "time_axis", "without_repeats"]
__all__ += ["from_sequences", "from_time_major", "initial_state", "to_sequences", "to_time_major"]
