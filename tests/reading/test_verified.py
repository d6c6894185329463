"""Every way to values is verified: by the items' own checksums, and by a seal."""

import json
import random
import shutil
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.storage.checksums import middle_crc
from dcp_inspect.storage.store import LocalStore
from tests import corpus

SEAL, SECOND_FILE = "dcp_inspect.seal.json", "__1_0.distcp"
pytestmark = pytest.mark.filterwarnings("ignore:Detected an exist")


@pytest.fixture
def bytes_read(monkeypatch):
    """Gives how many bytes of data files were read since it was last asked."""
    counts = []
    read_ranges, read_into = LocalStore.read_ranges, LocalStore.read_into

    def count(name, length):
        if name not in (SEAL, ".metadata"):
            counts.append(length)

    def counted_ranges(store, name, ranges):
        count(name, sum(length for _, length in ranges))
        return read_ranges(store, name, ranges)

    def counted_into(store, name, start, buffer):
        count(name, len(buffer))
        return read_into(store, name, start, buffer)

    def since_last():
        total = sum(counts)
        counts.clear()
        return total

    monkeypatch.setattr(LocalStore, "read_ranges", counted_ranges)
    monkeypatch.setattr(LocalStore, "read_into", counted_into)
    return since_last


def code_of(read):
    with pytest.raises((di.DamageError, CheckpointException)) as caught:
        read()
    error = caught.value
    return (error.failures[0][0] if isinstance(error, CheckpointException) else error).code


def sealed(path):
    di.open(path).seal()
    return path


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("rows", [32, 4096])
def test_a_slice_verifies_the_shards_that_it_touches(rows, tmp_path):
    weights = torch.randn(2 * rows, 128)
    good = testing.healthy(tmp_path / "good", {"w": weights}, ranks=2)
    bad = di.open(testing.flip_bit(good, tmp_path / "bad", "w", shard=0))
    for index in (0, rows - 1, (slice(None), 5), 0):
        assert code_of(lambda: bad["w"][index]) == "checksum-mismatch"  # noqa: B023
    assert torch.equal(bad["w"][rows:, ::3], weights[rows:, ::3])
    assert bad.get_slice("w", verify=False)[0].shape == (128,)
    assert code_of(lambda: bad.get_slice("w")[0]) == "checksum-mismatch"


@pytest.mark.parametrize("rows", [200, 2000])
def test_a_handle_verifies_each_shard_once(rows, tmp_path, bytes_read):
    weights = torch.randn(2 * rows, 256)
    path = testing.healthy(tmp_path / "w", {"w": weights}, ranks=2)
    ckpt, shard_bytes = di.open(path), weights.nbytes // 2
    bytes_read()
    for row, expected in ((5, shard_bytes), (rows - 1, 0), (rows, shard_bytes), (5, 0)):
        assert torch.equal(ckpt["w"][row], weights[row])
        assert expected <= bytes_read() < expected + 5000
    assert torch.equal(di.open(path).get_slice("w", verify=False)[7], weights[7])
    assert bytes_read() < 5000


def test_slices_keep_passing_over_a_damaged_copy(tmp_path):
    ckpt = di.open(corpus.path("rank_local"))
    key = (
        ckpt.shards.query("numel > 1 and sizes != ()")
        .groupby(["key", "offsets"])
        .size()
        .idxmax()[0]
    )
    bad, whole = di.open(testing.flip_bit(ckpt, tmp_path / "bad", key)), ckpt.read(key)
    for row in range(len(whole)):
        assert torch.equal(bad[key][row], whole[row])


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Two saves of one layout. The second is sealed."""
    folder = tmp_path_factory.mktemp("steps")
    for step in (1, 2):
        state = {"w": torch.full((8, 4), float(step)), "a": [f"step {step}"], "b": [f"step {step}"]}
        testing.healthy(folder / str(step), state, ranks=2)
        (folder / str(step) / "notes.json").write_text(json.dumps({"step": step}))
    return folder / "1", sealed(folder / "2")


def load(ckpt, **options):
    dcp.load({"w": torch.zeros(8, 4)}, storage_reader=ckpt.storage_reader(**options))


WAYS = {
    "read": lambda ckpt: ckpt.read("w"),
    "state_dict": lambda ckpt: ckpt.state_dict(),
    "slice": lambda ckpt: ckpt["w"][7, :2],
    "unverified slice": lambda ckpt: ckpt.get_slice("w", verify=False)[7, :2],
    "lazy": lambda ckpt: di.open({"x": ckpt.state_dict("w", lazy=True)["w"].T * 2}).read("x"),
    "load": load,
    "unverified load": lambda ckpt: load(ckpt, verify=False),
}


@pytest.mark.parametrize("file", [SECOND_FILE, ".metadata"])
def test_a_seal_binds_every_way_to_values(steps, file, tmp_path):
    other, path = steps
    mixed = di.open(testing.take_file(path, tmp_path / "mixed", file, other))
    for way in WAYS.values():
        way(di.open(path))
        assert code_of(lambda: way(mixed)) == "seal-mismatch"  # noqa: B023
    assert mixed.stats().status.tolist() == ["damaged"]
    assert di.diff(path, mixed, keys="w").keys.status.tolist() == ["unreadable"]
    assert "seal-mismatch" in mixed.check().findings.code.tolist()
    mixed.seal(overwrite=True)
    assert mixed.read("w")[0, 0] == 2


def test_what_is_as_sealed_still_reads(steps, tmp_path):
    mixed = di.open(testing.take_file(steps[1], tmp_path / "mixed", SECOND_FILE, steps[0]))
    assert mixed["w"][:4].unique().tolist() == [2]
    assert mixed.stats(by="shard").status.tolist() == ["ok", "damaged"]
    assert mixed.read("notes.json") == {"step": 2}


@pytest.mark.parametrize("raw", [False, True])
def test_a_seal_binds_objects_and_side_files(steps, raw, tmp_path):
    other, path = steps
    file = di.open(path).objects.set_index("key").file["a"]
    mixed = testing.take_file(path, tmp_path / "mixed", file, other)
    shutil.copy(other / "notes.json", mixed)
    (mixed / "later.txt").write_text("added")
    ckpt = di.open(mixed)
    assert code_of(lambda: ckpt.read("a", raw=raw)) == "seal-mismatch"
    assert code_of(lambda: ckpt.read("notes.json", raw=raw)) == "seal-mismatch"
    assert ckpt.read("later.txt") == "added"


@pytest.mark.parametrize("value", [2.0, 3.0])
def test_a_seal_of_an_earlier_save_binds_nothing(value, tmp_path):
    sealed(corpus.save({"w": torch.full((4,), 2.0)}, tmp_path))
    corpus.save({"w": torch.full((4,), value)}, tmp_path)
    assert di.open(tmp_path).read("w").tolist() == [value] * 4


def test_nor_does_it_where_saves_have_no_id(tmp_path):
    key, source = "model.embed.weight", sealed(corpus.copy("torch_2_3", tmp_path))
    later = testing.set_values(source, tmp_path / "later", key, 1.0)
    assert di.open(testing.overwrite(source, tmp_path / "over", later)).read(key).eq(1).all()
    killed = di.open(testing.overwrite(source, tmp_path / "killed", later, killed_after=[0]))
    assert code_of(lambda: killed.read(key)) == "seal-mismatch"


@pytest.mark.parametrize("text", ["{", '{"version": 99}'])
def test_an_unusable_seal_warns_once(steps, text, tmp_path):
    path = testing.copy(steps[1], tmp_path / "copy")
    (path / SEAL).write_text(text)
    ckpt = di.open(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ckpt.read("w")[0, 0] == ckpt["w"][0, 0] == 2
    assert [warning.category for warning in caught] == [RuntimeWarning]


KINDS = [
    *(corpus.path(case) for case in ("zstd", "safetensors_format", "hf_sharded", "rank_local")),
    *(corpus.path(case) for case in ("hf_consolidated", "uneven_and_empty", "megatron_0_16")),
    corpus.DATA / "dialects" / "deepspeed_zero2" / "ckpt",
    corpus.DATA / "dialects" / "verl_fsdp2" / "ckpt",
]


@pytest.mark.parametrize("source", KINDS, ids=lambda path: path.parent.name)
def test_sealed_files_of_any_kind_read_alike_or_raise(source, tmp_path):
    plain = di.open(source)
    path = sealed(testing.copy(plain, tmp_path / "sealed"))
    assert di.diff(plain, path).keys.status.eq("equal").all()
    shard = plain.shards.query("numel > 8").drop_duplicates(["key", "offsets"], keep=False).iloc[0]
    bad = di.open(testing.flip_bit(path, tmp_path / "bad", shard.key))
    corner = tuple(slice(at, at + 1) for at in shard.offsets)
    assert code_of(lambda: bad.read(shard.key))
    assert code_of(lambda: bad[shard.key][corner])


def test_items_without_checksums_get_the_seal_s(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = sealed(corpus.save({"w": torch.ones(100_000)}, tmp_path))
    finally:
        torch.serialization.set_crc32_options(True)
    assert di.open(path)["w"][5] == 1
    flip(path / "__0_0.distcp", 200_000)
    assert code_of(lambda: di.open(path).read("w")) == "seal-mismatch"
    assert code_of(lambda: di.open(path)["w"][5]) == "seal-mismatch"
    assert di.open(path).check().ok  # the bit lies between its samples
    assert code_of(lambda: di.open(path).export(path.with_name("flipped.pt"))) == "seal-mismatch"


def test_the_header_of_a_safetensors_file_is_bound(tmp_path):
    from safetensors.torch import save_file

    save_file({"a": torch.ones(4), "b": torch.zeros(4)}, file := tmp_path / "model.safetensors")
    sealed(tmp_path)
    swapped = file.read_bytes().replace(b'"a"', b'"c"').replace(b'"b"', b'"a"')
    file.write_bytes(swapped)
    assert code_of(lambda: di.open(tmp_path).read("a")) == "seal-mismatch"


def test_a_slice_of_a_cut_item_names_the_cause(tmp_path):
    path = Path(di.open({"w": torch.ones(1000, 1000)}).export(tmp_path / "whole").path)
    cut = di.open(testing.truncate_file(path, tmp_path / "cut", di.open(path).shards.file[0]))
    assert code_of(lambda: cut["w"][0]) == "file-truncated"
    assert cut.get_slice("w", verify=False)[0].sum() == 1000


def test_a_handle_is_bound_by_the_seal_that_it_makes(tmp_path):
    ckpt = di.open(corpus.copy("safetensors_format", tmp_path))
    ckpt.read("rows")
    ckpt.seal()
    flipped = testing.flip_bit(ckpt, tmp_path / "flipped", "rows")
    shutil.copytree(flipped, ckpt.path, dirs_exist_ok=True)  # with the same times
    assert code_of(lambda: ckpt.read("rows")) == "seal-mismatch"


def test_a_lost_last_shard_file_does_not_shrink_a_tensor(tmp_path):
    path = sealed(corpus.copy("hf_sharded", tmp_path))
    last = di.open(path).shards.query("key == 'rows' and numel > 0").sort_values("file").iloc[-1]
    (path / last.file).unlink()
    assert code_of(lambda: di.open(path).read(last.key)) == "seal-mismatch"


def test_torch_save_files_of_two_steps(tmp_path):
    for step in (1, 2):
        (tmp_path / str(step)).mkdir()
        for rank in range(2):
            state = {f"w{rank}": torch.full((4,), step), f"n{rank}": step}
            torch.save(state, tmp_path / str(step) / f"model_world_size_2_rank_{rank}.pt")
    sealed(tmp_path / "2")
    shutil.copy(tmp_path / "1" / "model_world_size_2_rank_1.pt", tmp_path / "2")
    ckpt = di.open(tmp_path / "2")
    (w0,), (w1,), (n1,) = ckpt.keys("*w0"), ckpt.keys("*w1"), ckpt.keys("*n1")
    assert ckpt.read(w0).tolist() == [2] * 4
    assert code_of(lambda: ckpt.read(w1)) == code_of(lambda: ckpt.read(n1)) == "seal-mismatch"


def test_a_seal_costs_no_second_read(tmp_path, bytes_read):
    path = corpus.save({"w": torch.randn(1000, 1000), "blob": bytes(3 * 10**6)}, tmp_path)
    di.open(path).state_dict()
    unsealed = bytes_read()
    sealed(path)
    bytes_read()
    di.open(path).state_dict()
    assert bytes_read() < unsealed + 5000
    di.open(path).export(tmp_path.with_name("once.safetensors"), keys="w")
    assert bytes_read() < 4.1e6


def test_the_middle_of_a_crc():
    rng = random.Random(0)
    for _ in range(50):
        head, middle, tail = (rng.randbytes(rng.choice([0, 1, 700])) for _ in range(3))
        whole = zlib.crc32(head + middle + tail)
        found = middle_crc(whole, zlib.crc32(head), len(middle), zlib.crc32(tail), len(tail))
        assert found == zlib.crc32(middle)
