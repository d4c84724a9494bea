import pytest
import torch

from .simulated import other_device


@pytest.fixture(params=["simulated", "cuda"] if torch.cuda.is_available() else ["simulated"])
def device(request):
    with other_device(request.param) as found:
        yield found
