import pytest
import torch

from torchrl_shapes._versions import VERSION


def since(*version, why):
    """Skips a test on an older TorchRL. `test_versions.py` says what happens there."""
    return pytest.mark.skipif(version > VERSION, reason=f"needs TorchRL {version}: {why}")


compiles_users_code = pytest.mark.skipif(
    torch.__version__ < "2.13",
    reason="its compiler cannot copy an object, or resume after a graph break here",
)
