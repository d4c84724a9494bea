import pytest
import torch

from torchrl_shapes._versions import VERSION


def since(*version, why):
    """Skips a test on an older TorchRL. `test_versions.py` says what happens there."""
    return pytest.mark.skipif(version > VERSION, reason=f"needs TorchRL {version}: {why}")


# CI runs these slow tests on the older TorchRLs too.
slow_on_every_version = pytest.mark.slow(every_version=True)

compiles_users_code = pytest.mark.skipif(
    torch.__version__ < "2.13",
    reason="its compiler cannot copy an object, or resume after a graph break here",
)
