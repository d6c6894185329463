"""Damage is an error, or is left out and listed. It never reaches an export."""

import io
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect.errors import ChangedError
from dcp_inspect.values import scanning
from tests import corpus
from tests.export.reading import DESTINATIONS, assert_same, export, stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CASE, KEY = "fsdp2_adamw", "model.embed.weight"


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def flip_value(folder, key=KEY, shard=1):
    ckpt = di.open(folder)
    row = ckpt.shards.query("key == @key").iloc[shard]
    box = tuple(slice(o, o + n) for o, n in zip(row.offsets, row.sizes, strict=True))
    values = ckpt[key][box].contiguous().numpy().tobytes()
    flip(folder / row.file, (folder / row.file).read_bytes().index(values, row.file_offset))
    return {key}


def cut_file(folder):
    ckpt = di.open(folder)
    size = (folder / "__1_0.distcp").stat().st_size - 3000
    os.truncate(folder / "__1_0.distcp", size)
    shards = ckpt.shards.query("rank == 1 and numel > 0")
    return set(shards.key[shards.file_offset + shards.file_length > size])


def drop_chunk(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata[KEY].chunks.pop(2)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return {KEY}


@pytest.mark.parametrize("kind", DESTINATIONS)
@pytest.mark.parametrize(
    ("damage", "code"),
    [(flip_value, "checksum-mismatch"), (cut_file, "file-truncated"), (drop_chunk, "chunk-gap")],
)
def test_damage_is_an_error_unless_salvaged(damage, code, kind, tmp_path):
    folder = corpus.copy(CASE, tmp_path)
    lost = damage(folder)
    with pytest.raises(di.CheckpointError, match="salvage=True") as raised:
        export(di.open(folder), tmp_path / "new", kind)
    assert raised.value.code == code and any(key in str(raised.value) for key in lost)
    assert os.listdir(tmp_path) == [CASE]

    report = export(di.open(folder), tmp_path, kind, salvage=True)
    rows = report.left_out.query("code != 'objects-left-out'")
    assert not report.complete and set(rows.key) == lost and set(rows.code) == {code}
    assert set(report.findings.query("code == 'key-left-out'").key) == lost
    assert not lost & set(report.keys.key)
    intact = {key: value for key, value in corpus.expected(CASE).items() if key not in lost}
    assert_same(stock_tensors(report.path, kind), intact)


def test_damage_outside_the_selection_does_not_stop_it(tmp_path):
    folder = corpus.copy(CASE, tmp_path)
    drop_chunk(folder)
    report = export(di.open(folder), tmp_path, "file", exclude=KEY)
    assert report.complete and "source-damaged" in set(report.findings.code)


def test_salvage_of_nothing_writes_nothing(tmp_path):
    folder = corpus.copy(CASE, tmp_path)
    flip_value(folder)
    with pytest.raises(di.CheckpointError, match=KEY):
        export(di.open(folder), tmp_path, "dcp", keys=KEY, salvage=True)
    assert os.listdir(tmp_path) == [CASE]


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_a_damaged_object_is_not_carried_over(kind, tmp_path):
    folder = corpus.save({"w": torch.ones(2), "note": "a long remark", "n": 3}, tmp_path / "ckpt")
    file = folder / "__0_0.distcp"
    flip(file, file.read_bytes().index(b"long remark"))
    with pytest.raises(di.CheckpointError, match="'note'") as raised:
        export(di.open(folder), tmp_path, kind)
    assert raised.value.code == "checksum-mismatch"
    report = export(di.open(folder), tmp_path, kind, salvage=True)
    assert report.left_out[["key", "kind"]].to_numpy().tolist() == [["note", "object"]]
    state = torch.load(report.path) if kind == "torch" else di.open(report.path).state_dict()
    assert list(state) == ["w", "n"] and state["n"] == 3


def test_a_seal_keeps_a_swapped_file_out(tmp_path):
    options = {"thread_count": 2, "sync_files": False}
    for name, start in (("old", 0), ("new", 100)):
        state = {"a": torch.arange(start, start + 9), "b": torch.arange(start, start + 8)}
        corpus.save(
            state, tmp_path, storage_writer=dcp.FileSystemWriter(tmp_path / name, **options)
        )
    ckpt = di.open(tmp_path / "new")
    ckpt.seal()
    file = ckpt.shards.set_index("key").file["a"]
    shutil.copy(tmp_path / "old" / file, tmp_path / "new" / file)
    with pytest.raises(di.CheckpointError) as raised:
        export(ckpt, tmp_path, "file")
    assert raised.value.code == "seal-mismatch"
    report = export(ckpt, tmp_path, "file", salvage=True)
    assert_same(stock_tensors(report.path, "file"), {"b": torch.arange(100, 108)})


@pytest.mark.filterwarnings("ignore:Detected an existing")
def test_a_checkpoint_overwritten_since_it_was_opened_is_refused(tmp_path):
    ckpt = di.open(corpus.save({"a": torch.ones(4), "b": torch.zeros(4)}, tmp_path / "ckpt"))
    corpus.save({"other": torch.zeros(4), "b": torch.ones(4)}, tmp_path / "ckpt")
    with pytest.raises(di.CheckpointError) as raised:
        export(ckpt, tmp_path, "file", salvage=True)
    assert raised.value.code == "index-stale"


@pytest.mark.filterwarnings("ignore:Detected an existing")
@pytest.mark.parametrize("salvage", [False, True])
@pytest.mark.parametrize("kind", ["folder", "torch", "dcp"])
def test_a_save_during_the_export_publishes_nothing(kind, salvage, tmp_path, monkeypatch):
    def save(value):
        return corpus.save({key: torch.full((9,), value) for key in "abc"}, tmp_path / "latest")

    class Trainer(ThreadPoolExecutor):
        copies = 0

        def submit(self, *arguments):
            self.copies += any(tmp_path.glob(".*.partial-*"))
            if self.copies == 2:
                save(2.0)
            wait([future := super().submit(*arguments)])
            return future

    monkeypatch.setattr(scanning, "BATCH_BYTES", 36)
    ckpt = di.open(save(1.0))
    ckpt.seal()
    with Trainer(1) as trainer, pytest.raises(ChangedError):
        export(ckpt, tmp_path, kind, salvage=salvage, executor=trainer)
    assert trainer.copies == 3 and os.listdir(tmp_path) == ["latest"]


def test_a_rank_without_metadata_is_a_loss_of_unknown_keys(tmp_path):
    folder = corpus.copy("rank_local", tmp_path)
    (folder / "__2.metadata").unlink()
    with pytest.raises(di.CheckpointError) as raised:
        export(di.open(folder), tmp_path, "dcp", keys="config.*")
    assert raised.value.code == "rank-metadata-missing"
    assert export(di.open(folder), tmp_path / "named", "dcp", keys="step").complete
    report = export(di.open(folder), tmp_path, "dcp", salvage=True)
    assert not report.complete and "keys-unknown" in set(report.findings.code)


def save_rank_local(folder):
    rank = torch.distributed.get_rank()
    state = {
        "same": torch.arange(1000.0),
        "large": torch.arange(3_000_000.0),
        "own": torch.full((3,), rank),
        "shaped": torch.ones(rank + 1),
        "cursor": 10 + rank,
        "stream": io.BytesIO(b"same"),
    }
    dcp.save(state, checkpoint_id=folder, use_collectives=False)


@pytest.fixture(scope="module")
def rank_local(tmp_path_factory):
    if torch.__version__ < (2, 9):
        pytest.skip("rank-local saves need torch 2.9")
    folder = tmp_path_factory.mktemp("rank_local")
    di.launch(save_rank_local, 2, (str(folder),), device="cpu")
    return folder


@pytest.mark.parametrize("key", ["own", "shaped", "cursor"])
def test_copies_that_differ_need_a_rank(key, rank_local, tmp_path):
    with pytest.raises(di.CheckpointError, match=rf"'{key}'.*rank="):
        export(di.open(rank_local), tmp_path, "dcp", keys=["same", key])
    assert not os.listdir(tmp_path)


def test_rank_chooses_among_copies(rank_local, tmp_path):
    merged = di.open(export(di.open(rank_local), tmp_path, "dcp", rank=1).path)
    assert merged.check(deep=True).ok and len(merged.shards) == 4
    state = merged.state_dict()
    assert (state["own"].tolist(), len(state["shaped"]), state["cursor"]) == ([1, 1, 1], 2, 11)
    with pytest.raises(ValueError, match="'2'"):
        export(di.open(rank_local), tmp_path, "torch", rank=2)


def test_a_sound_replica_stands_in_for_a_damaged_one(rank_local, tmp_path):
    folder = shutil.copytree(rank_local, tmp_path / "ckpt")
    for key in ("same", "large"):
        flip_value(folder, key, shard=0)
    report = export(di.open(folder), tmp_path, "file", keys=["same", "large"])
    expected = {"same": torch.arange(1000.0), "large": torch.arange(3_000_000.0)}
    assert_same(stock_tensors(report.path, "file"), expected)
