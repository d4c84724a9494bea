"""The order of a batch's steps, and the layouts that are built on it."""

from .fragments import Fragments, Needs, are_sequences, find_fragments, of_sequences
from .links import read_links, restarts
from .repeats import without_repeats
from .sequences import from_sequences, initial_state, to_sequences
from .step_info import DONE, TRAJ_IDS, StepInfo, read_steps, time_axis
from .time_major import from_time_major, to_time_major
