"""Metadata from writers that the corpus lacks, and the fast path for large metadata."""

import collections
import dataclasses
import os
import pickle
import random
import re
import tracemalloc
import typing

import pandas as pd
import pytest
import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

import dcp_inspect as di
from dcp_inspect.formats.pickle import runs
from fuzz.mutations import mutated
from fuzz.targets import assert_runs_change_nothing
from tests import corpus
from tests.reading.crafting import edited_metadata


@dataclasses.dataclass
class OwnInfo:
    checksum: str
    length: int
    offset: int
    relative_path: str


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenInfo:
    relative_path: str
    offset: int
    length: int


@dataclasses.dataclass(slots=True)
class SlotsInfo:
    relative_path: str
    offset: int
    length: int


class TupleInfo(typing.NamedTuple):
    relative_path: str
    offset: int
    length: int


@dataclasses.dataclass
class BlobInfo:
    bucket: str


class OwnMetadata(md.Metadata):
    pass


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("info", [OwnInfo, FrozenInfo, SlotsInfo, TupleInfo, dict])
def test_records_are_known_by_their_fields(tmp_path, info, protocol):
    folder = corpus.copy("fsdp2_tp_2x2", tmp_path)
    original = pickle.loads((folder / ".metadata").read_bytes())
    extra = {"checksum": "x"} if info is OwnInfo else {}
    storage = {
        index: info(relative_path=old.relative_path, offset=old.offset, length=old.length, **extra)
        for index, old in original.storage_data.items()
    }
    entries = collections.OrderedDict(original.state_dict_metadata)
    own = OwnMetadata(entries, {"anything": [1, {}]}, storage)
    (folder / ".metadata").write_bytes(pickle.dumps(own, protocol))
    ckpt = di.open(folder)
    pd.testing.assert_frame_equal(ckpt.shards, di.open(corpus.path("fsdp2_tp_2x2")).shards)
    assert ckpt.state_dict()["optim.param_groups.0.lr"] == 0.01


def test_storage_entries_of_another_kind_are_named(tmp_path):
    folder = corpus.copy("zstd", tmp_path)
    with edited_metadata(folder) as metadata:
        metadata.storage_data = dict.fromkeys(metadata.storage_data, BlobInfo("b"))
    with pytest.raises(di.CheckpointError, match=r"BlobInfo.*'bucket'"):
        di.open(folder)


def test_data_files_in_subfolders_and_without_ranks(tmp_path):
    folder = corpus.save({"w": torch.arange(3)}, tmp_path)
    (folder / "parts").mkdir()
    (folder / "__0_0.distcp").rename(folder / "parts" / "weights.bin")
    with edited_metadata(folder) as metadata:
        next(iter(metadata.storage_data.values())).relative_path = "parts/weights.bin"
    ckpt = di.open(folder)
    assert ckpt.read("w").tolist() == [0, 1, 2]
    assert ckpt.shards["rank"].isna().all() and ckpt.world_size is None
    assert ckpt.files.set_index("file")["size"]["parts/weights.bin"] > 0


def test_idle_ranks_count_but_old_empty_files_do_not(tmp_path):
    folder = corpus.save({"w": torch.ones(2)}, tmp_path)
    for rank in (1, 2, 3):
        (folder / f"__{rank}_0.distcp").touch()
    assert di.open(folder).ranks["items"].tolist() == [1, 0, 0, 0]
    os.utime(folder / "__2_0.distcp", (0, 0))
    assert di.open(folder).world_size == 2


def random_metadata(rng, most_chunks=1100):
    """Many chunks, with values shared and unshared in the ways that pickle tells apart."""
    entries, storage, everything = {}, {}, []
    files = [f"__{rank}_0.distcp" for rank in range(9)]
    for number in range(25):
        key = f"k{number}" + "é" * rng.choice([0, 5, 200])
        if rng.random() < 0.2:
            entries[key] = md.BytesStorageMetadata()
            storage[md.MetadataIndex(key)] = _StorageInfo(rng.choice(files), 5, 7)
            continue
        rest = [rng.choice([1, 300, 70_000]) for _ in range(rng.choice([0, 1, 2]))]
        rest += [1] * rng.choice([0, 3])
        count, sizes = (
            rng.choice([1, 2, 4, min(40, most_chunks), most_chunks]),
            torch.Size([3, *rest]),
        )
        chunks = [
            md.ChunkStorageMetadata(
                torch.Size([3 * row] + [0] * len(rest)), rng.choice([sizes, torch.Size(sizes)])
            )
            for row in range(count)
        ]
        everything += rng.sample(chunks, min(3, count))
        shape = torch.Size([3 * count, *rest])
        entries[key] = md.TensorStorageMetadata(md.TensorProperties(), shape, chunks)
        for chunk in chunks:
            index = md.MetadataIndex(rng.choice([key, key[:1] + key[1:]]), chunk.offsets)
            transforms = rng.choice([None] * 20 + [["stream.zstd/1"], ["a", "b"]])
            place = rng.choice(files), rng.randrange(2 ** rng.choice([8, 31, 40])), 999
            storage[index] = _StorageInfo(*place)
            storage[index].transform_descriptors = transforms  # not a field in torch 2.6
    # A later tensor that refers back to records inside earlier runs.
    shared = [chunk for chunk in everything if len(chunk.offsets) == 1]
    entries["again"] = md.TensorStorageMetadata(md.TensorProperties(), torch.Size([9]), shared)
    metadata = md.Metadata(entries, {key: (key[0], key[1:], 0) for key in entries}, storage)
    items = [WriteItem(md.MetadataIndex(i.fqn, i.offset), WriteItemType.SHARD) for i in storage]
    metadata.all_local_plans = [SavePlan(items[:40]), SavePlan(items[40:80])]
    return metadata


@pytest.fixture
def eager(monkeypatch):
    """Even the smallest metadata takes the fast path."""
    monkeypatch.setattr(runs, "PATIENCE", 0)


def entries_in_runs(data):
    machine = runs.RunMachine(data)
    machine.run()
    return sum(len(run.rows) for _, run in machine.runs)


@pytest.mark.parametrize("seed", range(3))
def test_the_fast_path_agrees_with_torch(tmp_path, eager, seed):
    metadata = random_metadata(random.Random(seed))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    shards = di.open(tmp_path).shards[["key", "offsets", "sizes", "file", "file_offset"]]
    wanted = collections.Counter()
    for key, entry in metadata.state_dict_metadata.items():
        for chunk in getattr(entry, "chunks", ()):
            info = metadata.storage_data.get(md.MetadataIndex(key, chunk.offsets))
            place = (info.relative_path, info.offset) if info else (None, 0)
            wanted[key, tuple(chunk.offsets), tuple(chunk.sizes), *place] += 1
    assert collections.Counter(shards.itertuples(index=False, name=None)) == wanted
    assert di.open(tmp_path)._index.paths == metadata.planner_data
    assert entries_in_runs(pickle.dumps(metadata)) > len(metadata.storage_data) / 2


@pytest.mark.parametrize("seed", range(2))
def test_the_fast_path_agrees_with_the_interpreter_on_mutated_input(eager, seed):
    rng = random.Random(seed)
    data = pickle.dumps(random_metadata(rng, 9))
    assert entries_in_runs(data) > 50
    opened = [assert_runs_change_nothing(mutated(data, rng)) for _ in range(60)]
    assert any(opened) and not all(opened)


def test_parts_of_values_that_looked_like_entries_are_read_again(tmp_path, eager):
    folder = corpus.save({"w": torch.ones(2)}, tmp_path)
    with edited_metadata(folder) as metadata:
        pairs = [("a", n) for n in range(20)]
        metadata.extra = [*pairs[:9], tuple(pairs[9:12]), tuple(pairs[12:])]
    with pytest.raises(runs.InDoubt):
        runs.RunMachine((folder / ".metadata").read_bytes()).run()
    assert di.open(folder).read("w").tolist() == [1, 1]


def test_a_frame_that_begins_inside_an_entry_does_not_end_it(eager):
    """Up to its state, a tensor's entry has the bytes of an object's."""
    entries = {f"object_{n}": md.BytesStorageMetadata() for n in range(30)}
    entries["w"] = md.TensorStorageMetadata(md.TensorProperties(), torch.Size([2]), [])
    entries["v"] = md.TensorStorageMetadata(md.TensorProperties(), torch.Size([2]), [])
    entries = {key: entries[key] for key in ("w", *entries)}
    data = pickle.dumps(md.Metadata(entries))
    state = data.index(pickle.NEWOBJ + pickle.MEMOIZE, data.index(b"\x01v\x94")) + 2
    assert entries_in_runs(data[:state] + pickle.FRAME + bytes(8) + data[state:]) > 20


def test_small_metadata_is_only_interpreted():
    assert not entries_in_runs((di.checkpoint.SAMPLE_FOLDER / ".metadata").read_bytes())


def test_a_large_file_that_is_no_pickle_is_refused_unread(tmp_path):
    with (tmp_path / ".metadata").open("wb") as file:
        file.truncate(2**30)
    tracemalloc.start()
    with pytest.raises(di.CheckpointError, match="is corrupt, or is no pickle"):
        di.open(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_the_fast_path_agrees_on_real_metadata(monkeypatch, case):
    slow = di.open(corpus.roots(case)[0])
    monkeypatch.setattr(runs, "PATIENCE", 0)
    fast = di.open(corpus.roots(case)[0])
    assert fast.shards.equals(slow.shards) and fast.objects.equals(slow.objects)
    assert (fast._index.paths, repr(fast)) == (slow._index.paths, repr(slow))


def test_frames_keep_their_dtypes_when_empty_and_are_copies(tmp_path):
    full = di.open(corpus.path("zstd"))
    for state, names in (({"n": 1}, ["tensors", "shards"]), ({"w": torch.ones(1)}, ["objects"])):
        ckpt = di.open(corpus.save(state, tmp_path / names[0]))
        for name in names:
            assert len(getattr(ckpt, name)) == 0
            assert getattr(ckpt, name).dtypes.equals(getattr(full, name).dtypes)
    assert str(full.shards["rank"].dtype) == "Int64"
    for name in ("tensors", "shards", "objects", "files", "ranks"):
        before, frame = getattr(full, name).copy(deep=True), getattr(full, name)
        for column in frame:
            frame[column].array[0] = frame[column].array[-1]
        assert getattr(full, name).equals(before)
    sizes = full.shards.query("key == 'rows'").sizes.tolist()
    assert sizes[0] is sizes[1] and type(sizes[0][0]) is int


def test_key_selection():
    ckpt = di.open(corpus.path("single_process_zoo"))
    assert ckpt.keys("tied.*") == ["tied.embed.weight", "tied.head.weight"]
    assert ckpt.keys(["权重.a/b[0]", re.compile(r"\.uint8$")]) == ["dtypes.uint8", "权重.a/b[0]"]
    with pytest.raises(KeyError, match=r"use 'tied\.\*'"):
        ckpt.state_dict("tied")
    with pytest.raises(KeyError, match=r"Did you mean 'tied\.head\.weight'"):
        ckpt.read("tied.haed.weight")
    with pytest.raises(di.CheckpointError, match="No key matches 'nothing"):
        ckpt.keys(["tied.*", "nothing*"])
