import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_float64(request):
    """Derivatives are compared in float64, unless a test is marked `float32`."""
    torch.set_default_dtype(torch.float32 if request.node.get_closest_marker("float32") else torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)
