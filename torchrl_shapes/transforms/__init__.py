"""`ReadActionMask`, and how a mask fits an action space."""

from .actions import own_inverses
from .environments import base_env, holds_others
from .forms import to_mask
from .openspiel import stores_returns
from .parents import chosen_row
from .read_action_mask import ReadActionMask, stored_masks

# Pickles from 0.1.0 look these up here.
from .sources import InfoKeeper as _InfoKeeper
from .sources import _call_directly, _call_each, _call_through_wrappers
from .spaces import Space, find_space
from .targets import Target as _Target
