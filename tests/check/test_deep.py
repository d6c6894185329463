"""Faults that only reading the items shows."""

import io
import json
import math
import random
import shutil
import threading
import zipfile
import zlib
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.check import examine
from dcp_inspect.check.contents import items
from dcp_inspect.check.contents.items import Inspected, Sound, inspect_item
from dcp_inspect.errors import ChangedError, DamageError
from dcp_inspect.formats import item_bytes
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.storage import checksums as crc
from dcp_inspect.values import template
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit
from tests import corpus
from tests.check.reports import check, codes, edit_storage, lost, the, where

KEY, FILE = "model.embed.weight", "__1_0.distcp"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def fresh_templates(monkeypatch):
    monkeypatch.setattr(template, "_templates", {})
    monkeypatch.setattr(template, "_misses", {})


class InMemory(Reading):
    def bytes_of(self, stored):
        return ItemBytes(stored.snapshot.store, stored.item, self.data)

    def verdict(self, checkpoint, item, data):
        """`Sound`, or else the code of the damage."""
        self.data = bytes(data)
        try:
            answer = inspect_item(Unit([Inspected(checkpoint._reader.located(item))], 0), self)
        except DamageError as error:
            answer = error
        return answer if isinstance(answer, Sound) else answer.code


@pytest.mark.parametrize(
    ("part", "code"),
    [("values", "checksum-mismatch"), ("header", "corrupt-item"), ("directory", "corrupt-item")],
)
def test_a_flipped_bit_is_traced_to_its_shard(step10, new, part, code):
    checkpoint = di.open(testing.flip_bit(step10, new(), KEY, shard=1, part=part))
    assert checkpoint.check().ok
    report = checkpoint.check(deep=True)
    assert codes(report) == [code]
    assert where(the(report, code)) == ("error", KEY, FILE, 1)
    assert lost(report) == {(KEY, (16, 0), (16, 32))}
    diagnosis = examine(checkpoint._reader, deep=True)
    row = checkpoint._index.tensors[KEY].first_row + 1
    assert diagnosis.damaged.nonzero()[0].tolist() == [row]
    assert diagnosis.codes[row] == code


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("torch_1_13", "model.position"),
        ("torch_1_13", "optim.param_groups"),
        ("torch_2_3", "model.position"),
        ("torch_2_14", "model.position"),
        ("single_process_zoo", "layout.zero_size"),
    ],
)
def test_no_byte_of_an_item_can_change_unseen(case, key, fresh_templates):
    checkpoint = di.open(corpus.path(case))
    store, item = checkpoint._store, checkpoint._index.items(key)[0]
    data = store.read(item.file, item.file_offset, item.file_length)
    reading = InMemory()  # from its third item on, it tries a template first
    in_full = reading.verdict(checkpoint, item, data)
    assert in_full.crc == zlib.crc32(data)
    assert [reading.verdict(checkpoint, item, data) for _ in "23"] == [in_full] * 2
    assert bool(template._templates) == (key == "model.position")
    bits = random.Random(0)
    for position in range(len(data)):
        for bit in bits.sample(range(8), 2):
            flipped = bytearray(data)
            flipped[position] ^= 1 << bit
            assert type(reading.verdict(checkpoint, item, flipped)) is str, (position, bit)


def test_items_that_share_one_fault_are_all_found(step10, fresh_templates):
    checkpoint, reading = di.open(step10), InMemory()
    item = checkpoint._index.items(KEY)[0]
    data = bytearray(checkpoint._store.read(item.file, item.file_offset, item.file_length))
    data[data.index(b"ZZZ")] ^= 1  # padding, which a read passes over
    assert [reading.verdict(checkpoint, item, data) for _ in "123"] == ["corrupt-item"] * 3


def test_a_zip_of_another_writer_is_accepted(step10):
    saved, repacked = io.BytesIO(), io.BytesIO()
    torch.save({"lr": 0.1}, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(repacked, "w") as dest:
        for name in source.namelist():
            dest.writestr(name, source.read(name))
    data = repacked.getvalue()
    item = Item("x", FILE, 1, 0, len(data))
    assert isinstance(InMemory().verdict(di.open(step10), item, data), Sound)


def test_a_zeroed_block_names_every_item_under_it(step10, new):
    second = di.open(step10).shards.query("file == @FILE").sort_values("file_offset").iloc[1]
    report = check(testing.zero_bytes(step10, new(), FILE, int(second.file_offset) - 2048), True)
    shards = di.open(step10).shards.query("file == @FILE")
    under = shards[
        (shards.file_offset < second.file_offset + 2048)
        & (shards.file_offset + shards.file_length > second.file_offset - 2048)
    ]
    assert len(under) > 1
    assert sorted(report.findings.key) == sorted(under.key)


def test_a_file_of_zeros_is_one_finding(step10, new):
    report = check(testing.zero_bytes(step10, new(), FILE, 0, 10**9), deep=True)
    assert codes(report) == ["item-mismatch"]
    assert len(report.casualties) == di.open(step10).files.set_index("file")["items"][FILE]


def test_large_items_are_summed_in_pieces_on_any_executor(new, monkeypatch):
    for module in (crc, items):
        monkeypatch.setattr(module, "PIECE_BYTES", 300_001)
    state = {"w": torch.randn(2, 400_000), "blob": (torch.randn(200_000), torch.randn(200_000))}
    source = testing.healthy(new(), state, ranks=2)
    assert codes(check(source, deep=True)) == []
    blob = di.open(source)._index.items("blob")[0]
    path = testing.zero_bytes(source, new(), blob.file, blob.file_offset + 1_000_000)
    checkpoint = di.open(testing.flip_bit(path, new(), "w", shard=1))
    report = checkpoint.check(deep=True)
    assert lost(report) == {("w", (1, 0), (1, 400_000)), ("blob", None, None)}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert checkpoint.check(deep=True, executor=pool).to_dict() == report.to_dict()


def test_a_chunk_of_another_shape_or_dtype(step10, new):
    path = testing.change_dtype(step10, new(), KEY, torch.int32)
    assert check(path).ok
    findings = check(path, deep=True).findings
    assert findings[["code", "key"]].to_numpy().tolist() == [["item-mismatch", KEY]] * 4
    assert "float32" in findings.message[0] and "int32" in findings.message[0]

    path = testing.change_chunk(step10, new(), KEY, shard=0, sizes=(12, 32))
    path = testing.change_chunk(path, new(), KEY, shard=1, offsets=(12, 0), sizes=(20, 32))
    assert check(path).ok
    assert codes(check(path, deep=True)) == ["item-mismatch"] * 2


def test_compressed_items_and_objects(step10, new):
    source = di.open(corpus.path("zstd"))
    for key in source:
        assert key in set(check(testing.flip_bit(source, new(), key), True).casualties.key)
    report = check(testing.flip_bit(step10, new(), "step"), deep=True)
    assert the(report, "checksum-mismatch")["key"] == "step"


def test_no_crcs_means_unverifiable_until_sealed(new):
    torch.serialization.set_crc32_options(False)
    try:
        source = testing.healthy(new(), {"small": torch.ones(8), "large": torch.ones(600_000)})
    finally:
        torch.serialization.set_crc32_options(True)
    report = check(testing.flip_bit(source, new(), "small"), deep=True)
    assert codes(report) == []
    assert any("8 items, unverifiable" in phrase for phrase in report.not_checked)
    di.open(source).seal()
    for key, box in (("small", ((2,), (2,))), ("large", ((150_000,), (150_000,)))):
        report = check(testing.flip_bit(source, new(), key, shard=1), deep=True)
        assert where(the(report, "seal-mismatch")) == ("error", key, FILE, 1)
        assert lost(report) == {(key, *box)}
        assert not any("unverifiable" in phrase for phrase in report.not_checked)


def test_an_item_that_cannot_be_read_is_not_called_damaged(new):
    path = testing.healthy(new(), {"w": torch.ones(4)}, ranks=2)
    edit_storage(path, "w", (2,), transform_descriptors=["stream.rot13/1"])
    report = check(path, deep=True)
    assert codes(report) == []
    assert "stream.rot13/1" in " ".join(report.not_checked)


def test_a_frameworks_side_file(new):
    source = corpus.path("megatron_0_16")
    for path in (
        testing.zero_bytes(source, new(), "common.pt", 70, 8),
        testing.truncate_file(source, new(), "common.pt"),
    ):
        assert the(check(path, deep=True), "side-file-damaged")["file"] == "common.pt"
    assert codes(check(testing.lfs_pointers(source, new(), "common.pt"), True)) == ["lfs-pointer"]


def test_a_planners_own_bytes_are_not_damage_but_garbage_is(new):
    class JsonPlanner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value if item.tensor_data else io.BytesIO(json.dumps(value).encode())

    state = {"w": torch.ones(2), "a": "one", "b": "two"}
    report = check(corpus.save(state, new(), planner=JsonPlanner()), deep=True)
    assert codes(report) == []
    assert "2 items of 'a', 'b'" in report.not_checked[0]

    path = corpus.save(state, new())
    item = di.open(path)._index.items("a")[0]
    with (path / item.file).open("r+b") as file:
        file.seek(item.file_offset)
        file.write(b"x" * item.file_length)
    assert the(check(path, deep=True), "item-mismatch")["key"] == "a"


class Meddling(ThreadPoolExecutor):
    """Does something once the first task has run."""

    def __init__(self, action):
        super().__init__(1)
        self.actions = [action]

    def submit(self, function, *args):
        future = super().submit(function, *args)
        future.exception()
        while self.actions:
            self.actions.pop()()
        return future


@pytest.mark.parametrize("verb", ["check", "seal"])
@pytest.mark.parametrize("pattern", ["*", FILE])
def test_a_save_meanwhile_raises(step10, step20, new, verb, pattern):
    path = testing.copy(step10, new())

    def save():
        for file in step20.glob(pattern):
            shutil.copyfile(file, path / file.name)

    options = {"deep": True} if verb == "check" else {}
    with Meddling(save) as pool, pytest.raises(ChangedError, match=r"\.metadata|__1_0"):
        getattr(di.open(path), verb)(executor=pool, **options)
    assert not list(path.glob("*seal*"))


@pytest.mark.parametrize("piece_bytes", [2**20, 2**26])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])  # only floats are measured
def test_an_interrupt_stops_the_workers_within_a_block(new, monkeypatch, piece_bytes, dtype):
    state = {"w": torch.ones(5_000_000, dtype=dtype)}
    checkpoint = di.open(testing.healthy(new(), state, ranks=1))
    monkeypatch.setattr(items, "PIECE_BYTES", piece_bytes)
    began, interrupted, blocks = threading.Event(), threading.Event(), []

    def summing(data, start=0):
        if len(data) == crc.SUMMED_BYTES:
            blocks.append(began.set())
            interrupted.wait()
        return zlib.crc32(data, start)

    def result(future):
        while not began.wait(0.01):
            if future.done():
                return waited(future)
        raise KeyboardInterrupt

    waited = Future.result
    for module in (crc, item_bytes, items):
        monkeypatch.setattr(module, "crc32", summing)
    monkeypatch.setattr(Future, "result", result)
    with ThreadPoolExecutor(1) as pool:
        try:
            with pytest.raises(KeyboardInterrupt):
                checkpoint.check(deep=True, executor=pool)
        finally:
            interrupted.set()
    assert len(blocks) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("others", [-2.0, 2.0], ids=["among negative", "among positive"])
def test_a_deep_check_judges_values_as_stats_does(new, dtype, others):
    odd_values = {"fine": 0.0, "nan": math.nan, "-nan": -math.nan, "inf": math.inf}
    odd_values |= {"-inf": -math.inf, "huge": 1e9, "-huge": -1e9, "negative": -0.5}
    for name, odd in odd_values.items():
        values = torch.full((300,), others, dtype=dtype)
        values[123] = torch.tensor(odd).to(dtype)
        moments = {"exp_avg_sq": values if name == "negative" else torch.ones(300, dtype=dtype)}
        state = {"model": {"a.weight": values}, "optim": {"state": {"a.weight": moments}}}
        checkpoint = di.open(testing.healthy(new(), state, ranks=1))
        assert checkpoint.check(deep=True).ok == (name == "fine"), name
        assert (set(checkpoint.stats().status) == {"ok"}) == (name == "fine"), name
