"""The tensor source and the scan, against torch's own indexing."""

import datetime
import os
import pickle
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.formats.pickle.placeholder import bounded_repr
from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.geometry.selection import Selection, slices
from dcp_inspect.storage.checksums import PartialCrc, crc32
from dcp_inspect.storage.store import LocalStore
from dcp_inspect.values import scanning, source
from dcp_inspect.values.scanning import Unit, answered, cells, scan
from dcp_inspect.values.torch_values import as_tensor
from tests import corpus
from tests.reading.crafting import random_storage, random_tiling, save_tiled


def by_rows(unit, reading):
    (part,) = unit.inputs
    return [(box, part.read(box, reading)) for box in source.row_major_slabs([part])]


def in_own_order(unit, reading):
    return list(unit.inputs[0].slabs(reading))


def assembled(tensor_source, boxes, work):
    result = torch.zeros(tensor_source.shape, dtype=getattr(torch, tensor_source.dtype))
    parts = map(pickle.loads, map(pickle.dumps, tensor_source.split(boxes)))
    units = [Unit([part], box) for part, box in zip(parts, boxes, strict=True)]
    with scan(work, units, "", tensor_source.nbytes) as answers:
        for unit, slabs in answers:
            for box, values in answered(slabs):
                result[slices(unit.detail)][slices(box)] = as_tensor(values, tensor_source.dtype)
    return result


@pytest.mark.parametrize("seed", range(30))
def test_any_part_of_any_tiling_in_any_storage_order(seed, nothing_held, tmp_path):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.randint(1, most) for most in rng.choice([[600], [40, 40], [14, 14, 14]])]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.complex64])
    tensor = torch.randn(shape, dtype=dtype, generator=generator)
    tiling = random_tiling(rng, shape)
    save_tiled(tmp_path / "ckpt", tensor, tiling, lambda p: random_storage(rng, p), seed % 4 == 0)
    whole = di.open(tmp_path / "ckpt")._reader.source("w")
    starts, steps = [rng.randrange(n) for n in shape], [rng.randint(1, 3) for _ in shape]
    picked = tensor[tuple(slice(at, None, step) for at, step in zip(starts, steps, strict=True))]
    part = whole.sliced(Selection(tuple(starts), tuple(picked.shape), tuple(steps)))
    for found, expected in ((whole, tensor), (part, picked)):
        other = Boxes.of(random_tiling(rng, found.shape), len(shape))
        for boxes in (found.boxes, cells([found], 1), other):
            for work in (by_rows, in_own_order):
                assert corpus.same_bits(assembled(found, boxes, work), expected)


@pytest.mark.parametrize("cut", [0, 1])
def test_a_chunk_that_several_tasks_share_is_verified(cut, tmp_path, bytes_read, monkeypatch):
    monkeypatch.setattr(scanning, "BATCH_BYTES", 100_000)
    tensor = torch.randn(1200, 400)
    folder = save_tiled(tmp_path / "ckpt", tensor, [((0, 0), tensor.shape)])
    halves = Boxes.of([((0, 0), (600, 400)), ((600, 0), (600, 400))], 2)
    boxes = Boxes.of([((0, 0), (1200, 200)), ((0, 200), (1200, 200))], 2) if cut else halves
    assert torch.equal(assembled(di.open(folder)._reader.source("w"), boxes, by_rows), tensor)
    assert bytes_read["__0_0.distcp"] < (1.02 + cut) * tensor.nbytes

    with open(folder / "__0_0.distcp", "r+b") as file:
        file.seek(tensor.nbytes - 100)
        file.write(b"\x55" * 4)
    with pytest.raises(di.DamageError, match="CRC-32"):
        assembled(di.open(folder)._reader.source("w"), boxes[:1], by_rows)


def test_runs_in_any_order_join_to_the_whole_crc():
    rng = random.Random(0)
    for _ in range(200):
        data, summed = rng.randbytes(50), PartialCrc(50)
        for start in (rng.randrange(50) for _ in range(rng.randrange(5))):
            summed.add(start, data[start : start + rng.randint(1, 20)])
        gaps = [(at, length, crc32(data[at : at + length])) for at, length in summed.gaps()]
        assert summed.completed(gaps) == crc32(data)


def test_an_old_handle_refuses_a_later_save(tmp_path):
    ckpt = di.open(corpus.save({"a": torch.zeros(9), "b": torch.ones(9), "n": 1}, tmp_path))
    before = os.stat(tmp_path / ".metadata").st_mtime
    corpus.save({"b": torch.ones(9), "a": torch.zeros(9), "n": 2}, tmp_path)
    assert os.stat(tmp_path / ".metadata").st_mtime > before
    for attempt in (ckpt.state_dict, lambda: ckpt["a"][:2], lambda: ckpt.read("n", raw=True)):
        with pytest.raises(di.ChangedError, match="open it again"):
            attempt()
    assert di.open(tmp_path).read("n") == 2


def test_a_save_under_way_is_noticed_before_its_metadata(tmp_path):
    ckpt = di.open(corpus.save({"a": torch.zeros(9)}, tmp_path / "latest"))
    later = corpus.save({"a": torch.ones(9)}, tmp_path / "later")
    (later / "__0_0.distcp").replace(tmp_path / "latest" / "__0_0.distcp")
    with pytest.raises(di.ChangedError, match="__0_0"):
        ckpt.read("a")


@pytest.mark.parametrize("own_executor", [False, True])
def test_leaving_a_scan_stops_its_threads_within_a_block(own_executor, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "block_bytes", 4096)
    monkeypatch.setattr(scanning, "BATCH_BYTES", 1)
    reader = di.open(corpus.save({"a": torch.ones(1), "b": torch.ones(2**20)}, tmp_path))._reader
    started, blocks = threading.Event(), []

    def slowly(unit, reading):
        for box, _ in unit.inputs[0].slabs(reading):
            if unit.detail == "b":
                blocks.append(box)
                started.set()
                threading.Event().wait(0.05)
        started.wait()

    units = [Unit([reader.source(key)], key) for key in "ab"]
    with (
        ThreadPoolExecutor(2) as pool,
        pytest.raises(KeyboardInterrupt),
        scan(slowly, units, "", 2**22, pool if own_executor else None) as answers,
    ):
        next(answers)
        raise KeyboardInterrupt
    assert 1 <= len(blocks) < 100  # of 1,024


def test_views_of_one_storage_are_read_and_verified_once(tmp_path, bytes_read):
    rows = torch.randn(300, 2048)
    views = di.open(corpus.save({"o": rows.unbind()}, tmp_path)).read("o")
    assert torch.equal(torch.stack(views), rows)
    assert bytes_read["__0_0.distcp"] < 1.1 * rows.nbytes


def test_a_large_object_is_not_held_many_times(tmp_path):
    array = torch.ones(8_000_000, dtype=torch.uint8).numpy()
    ckpt = di.open(corpus.save({"o": array}, tmp_path))
    tracemalloc.start()
    value = ckpt.read("o")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (value == array).all()
    assert peak < 2.2 * array.nbytes


def test_a_small_object_cannot_ask_for_a_gigabyte(tmp_path):
    shared = ("x" * 60,)
    for _ in range(23):
        shared = (shared, shared)
    state = {"wide": (torch.zeros(1).expand(2**28),), "deep": shared}
    ckpt = di.open(corpus.save(state, tmp_path))
    with pytest.raises(di.UnsupportedError, match="expand past the limit"):
        ckpt.read("wide")
    assert len(bounded_repr(ckpt.read("deep"), 500)) == 501
    assert bounded_repr({"b": 1, "a": (2,)}, 500) == "{'b': 1, 'a': (2,)}"


def test_a_time_a_quote_in_a_name_and_a_link_that_loops(tmp_path):
    corpus.save({"w": torch.ones(2), "t": datetime.time(1, 2)}, tmp_path / "run" / "step-1")
    (tmp_path / "run" / "latest").symlink_to("latest")
    ckpt = di.open(tmp_path / "run")
    assert ckpt.read("t") == datetime.time(1, 2)
    assert ckpt.export(tmp_path / "run 'best'").path.name == "run 'best'"
    assert di.scan(tmp_path / "run").step.tolist() == [1]
