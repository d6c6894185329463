import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def torch_keeps_its_own_modules():
    """Stock torch, unpickling a 1.13 checkpoint, puts second copies in its submodules' places."""
    yield
    for name in [n for n in sys.modules if n.startswith("torch.distributed._shard.checkpoint.")]:
        if original := sys.modules.get(name.replace("._shard.", ".")):
            setattr(sys.modules[original.__package__], name.rpartition(".")[2], original)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
