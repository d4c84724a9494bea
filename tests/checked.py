"""Runs `check` on every loss that a page or a notebook trains with, to show that it raises no false alarm."""

import traceback
from contextlib import contextmanager

from tensordict import TensorDictBase
from torch.nn.modules.module import register_module_forward_pre_hook
from torchrl.objectives import LossModule

from torchrl_shapes import check
from torchrl_shapes.diagnostics.inspection import is_wrapped


def inside_check():
    return any(frame.f_code is check.__code__ for frame, _ in traceback.walk_stack(None))


@contextmanager
def checking():
    """Check the first batch that each wrapped loss gets. Yields the reports."""
    reports = {}

    def first_call(module, args):
        is_new = isinstance(module, LossModule) and is_wrapped(module) and module not in reports
        if is_new and args and isinstance(args[0], TensorDictBase) and not inside_check():
            reports[module] = check(args[0], module, on_policy=False)

    with register_module_forward_pre_hook(first_call):
        yield reports.values()
