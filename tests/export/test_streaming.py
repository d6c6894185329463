"""Any tiling and any storage order, cut into tiny slabs, against torch's own indexing."""

import pickle
import random
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import fsspec
import pytest
import torch

import dcp_inspect as di
from dcp_inspect.export.writers import bands
from dcp_inspect.storage.checksums import joined_crc
from dcp_inspect.storage.store import LocalStore
from dcp_inspect.writing import archives, pickling
from tests import corpus
from tests.export.reading import DESTINATIONS, assert_same, digests, export, stock_tensors
from tests.reading.crafting import random_storage, random_tiling, save_tiled

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def tiny_slabs(monkeypatch):
    monkeypatch.setattr(bands, "_SMALL_BAND_BYTES", 128)
    monkeypatch.setattr(LocalStore, "block_bytes", 56)


@pytest.mark.parametrize("seed", range(24))
def test_random_tilings_and_strides(seed, tiny_slabs, tmp_path):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.randint(1, 9) for _ in range(rng.randint(1, 3))]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.complex64])
    tensor = torch.randn(shape, dtype=dtype, generator=generator)
    tiling = random_tiling(rng, shape)
    folder = save_tiled(
        tmp_path / "ckpt", tensor, tiling, lambda part: random_storage(rng, part), seed % 3 == 0
    )
    cast = torch.float16 if seed % 2 and not dtype.is_complex else None
    expected = {"w": tensor.to(cast or dtype)}
    placements = [f"Shard({rng.randrange(len(shape))})" for _ in range(2)]
    sharded = {"mesh": (2, 3), "placements": placements}
    for number, (kind, options) in enumerate([("torch", {}), ("dcp", {}), ("dcp", sharded)]):
        path = export(di.open(folder), tmp_path / str(number), kind, dtype=cast, **options).path
        assert_same(stock_tensors(path, kind), expected)
        if kind == "torch":
            assert zipfile.ZipFile(path).testzip() is None
        else:
            assert di.open(path).check(deep=True).ok


def by_columns(tensor, count):
    rows, width = len(tensor), tensor.shape[1] // count
    return [((0, n * width), (rows, width)) for n in range(count)]


def transposed(part):
    return part.t().contiguous().t()


LARGE = {
    "whole": {},
    "columns": {"count": 4},
    "transposed": {"count": 2, "store": transposed},
    "zstd columns": {"count": 2, "compress": True},
}


def save_large(folder, count=1, rows=1024, **options):
    tensor = torch.arange(rows * 5000, dtype=torch.int32).reshape(rows, 5000)
    return tensor, save_tiled(folder, tensor, by_columns(tensor, count), **options)


@pytest.mark.parametrize("layout", LARGE)
def test_large_chunks_are_read_once_and_verified(layout, tmp_path, bytes_read):
    tensor, folder = save_large(tmp_path / "ckpt", **LARGE[layout])
    ckpt = di.open(folder)
    bytes_read.clear()
    assert_same(stock_tensors(export(ckpt, tmp_path, "file").path, "file"), {"w": tensor})
    assert 0.99 < bytes_read.total() / ckpt.shards.file_length.sum() < 1.01

    with open(folder / "__0_0.distcp", "r+b") as file:
        file.seek(ckpt.shards.file_length[0] // 2)
        file.write(b"\x55" * 16)
    with pytest.raises(di.CheckpointError, match=r"CRC|decompress"):
        export(ckpt, tmp_path, "torch")
    assert not (tmp_path / "out.pt").exists()


def test_memory_does_not_follow_the_size_of_a_chunk(tmp_path):
    tensor, folder = save_large(tmp_path / "ckpt", rows=4096)
    ckpt = di.open(folder)
    export(ckpt, tmp_path / "imports", "torch")
    tracemalloc.start()
    for kind in ("file", "torch", "dcp"):
        export(ckpt, tmp_path, kind)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 8


def test_a_url_source_with_many_columns(tmp_path):
    tensor, folder = save_large(tmp_path / "ckpt", count=8)
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/export-source", recursive=True)
    try:
        report = export(di.open("memory://export-source"), tmp_path, "file")
    finally:
        memory.rm("/export-source", recursive=True)
    assert_same(stock_tensors(report.path, "file"), {"w": tensor})


class Twice(ThreadPoolExecutor):
    """Runs each task two times, from its pickle, as a cluster does when a worker dies."""

    def submit(self, function, task):
        data = pickle.dumps((function, task))
        assert len(data) < 100_000

        def run():
            function, task = pickle.loads(data)
            function(task)
            return pickle.loads(pickle.dumps(function(task)))

        return super().submit(run)


def test_bytes_are_the_same_on_any_executor(tiny_slabs, tmp_path):
    ckpt = di.open(corpus.path("fsdp2_tp_2x2"))
    with Twice(3) as twice, ProcessPoolExecutor(1, get_context("spawn")) as processes:
        for kind in DESTINATIONS:
            found = [
                digests(export(ckpt, tmp_path / f"{kind}{n}", kind, executor=executor).path)
                for n, executor in enumerate([None, twice, processes])
            ]
            assert found[0] == found[1] == found[2]


def test_a_worker_without_the_destinations_disk_is_named(tmp_path):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, function, task):
            there = pickle.dumps(task).replace(b".out.partial-", b".out.missing-")
            return super().submit(function, pickle.loads(there))

    with Elsewhere(1) as executor, pytest.raises(di.CheckpointError, match="all of them mount"):
        export(di.sample(), tmp_path, "dcp", executor=executor, salvage=True)
    assert not list(tmp_path.iterdir())


def test_joined_crc_equals_zlib():
    rng = random.Random(0)
    for length in (0, 1, 2, 3, 255, 4096, 100_001):
        first, second = rng.randbytes(rng.randrange(9)), rng.randbytes(length)
        assert joined_crc(zlib.crc32(first), zlib.crc32(second), length) == zlib.crc32(
            first + second
        )


def test_archives_past_4_gib_open(tmp_path):
    """The large record is a hole in the file, so this writes almost nothing."""
    size = 2**32 + 64
    state = {"large": pickling.pickled_tensor("uint8", (size,), "0")}
    state["after"] = pickling.pickled_tensor("uint8", (3,), "1")
    layout = archives.ZipLayout({"version": b"3\n", "data/0": size, "data/1": b"\x01\x02\x03"})
    layout.add("data.pkl", pickling.whole_pickle(state))
    with open(tmp_path / "large.pt", "wb") as file:
        for start, data in layout.frame({"data/0": 0}):
            file.seek(start)
            file.write(data)
        assert file.tell() == layout.length
    loaded = torch.load(tmp_path / "large.pt", mmap=True)
    assert loaded["large"].shape == (size,) and loaded["after"].tolist() == [1, 2, 3]
    assert zipfile.ZipFile(tmp_path / "large.pt").read("archive/data/1") == b"\x01\x02\x03"
    (tmp_path / "large.pt").unlink()
