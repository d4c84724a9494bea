import pytest
import torch
from hypothesis import HealthCheck, settings
from torchrl.modules import set_recurrent_mode

from torchrl_shapes import ShapeError
from torchrl_shapes._versions import VERSION

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("deep", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older TorchRL, skip what the library refuses there. `test_versions.py` fixes what that may be."""
    try:
        return (yield)
    except ShapeError as error:
        if error.entry == "torchrl" and VERSION < (0, 15):
            pytest.skip(error.found)
        raise


@pytest.fixture(autouse=True)
def _fresh_state(request):
    torch.manual_seed(0)
    if any(word in request.node.name for word in ("compile", "graph")):  # every loss shares one `forward`
        torch.compiler.reset()
    with set_recurrent_mode(None):  # an older TorchRL shares the mode among threads, which can leave it on
        yield
