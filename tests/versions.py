import pytest

from torchrl_shapes._compat import VERSION


def since(*version, why):
    """Skips a test on an older TorchRL. `test_versions.py` says what happens there."""
    return pytest.mark.skipif(version > VERSION, reason=f"needs TorchRL {version}: {why}")
