import signal
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from dcp_inspect.storage.store import LocalStore
from dcp_inspect.values import chunk, prefetch, reading, scanning, source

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


@pytest.fixture
def nothing_held(monkeypatch):
    """Small items then take the paths of huge ones."""
    monkeypatch.setattr(chunk, "SMALL_ITEM_BYTES", 0)
    monkeypatch.setattr(prefetch, "PREFETCHED_BYTES", 0)
    monkeypatch.setattr(LocalStore, "block_bytes", 96)
    monkeypatch.setattr(scanning, "BATCH_BYTES", 300)
    for module in (source, reading):
        monkeypatch.setattr(module, "BLOCK_BYTES", 400)


@pytest.fixture
def bytes_read(monkeypatch):
    read, read_into, read_ranges = Counter(), LocalStore.read_into, LocalStore.read_ranges

    def counted_into(store, name, start, buffer):
        read[name] += len(buffer)
        return read_into(store, name, start, buffer)

    def counted_ranges(store, name, ranges):
        read[name] += sum(length for _, length in ranges)
        return read_ranges(store, name, ranges)

    monkeypatch.setattr(LocalStore, "read_into", counted_into)
    monkeypatch.setattr(LocalStore, "read_ranges", counted_ranges)
    return read


@pytest.fixture
def interruptible():
    """A shell makes the jobs that it starts in the background ignore SIGINT."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
