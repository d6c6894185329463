"""What passes a deep check, torch loads, and with the right values."""

import io
import pickle
import random
import warnings
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import limits, testing
from tests import corpus
from tests.check.reports import check, codes, edit_storage, lost, the

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {
    "model": {"w": torch.arange(12.0).reshape(4, 3), "b": torch.arange(4.0).bfloat16()},
    "train": {"step": torch.tensor(7), "name": "run", "extra": (1, torch.arange(3), torch.ones(2))},
}


def loaded_by_torch(path, like):
    """None if it raises."""
    target = {
        part: {k: torch.zeros_like(v) if torch.is_tensor(v) else None for k, v in values.items()}
        for part, values in like.items()
    }
    try:
        dcp.load(target, checkpoint_id=path)
    except (Exception, dcp.CheckpointException):
        return None
    return target


def passes(path):
    try:
        return di.open(path).check(deep=True).ok
    except di.CheckpointError:
        return False


def flips(file, count, start=0, length=None):
    """Changes one bit of the file at a time."""
    data = file.read_bytes()
    for bit in random.Random(0).sample(range(8 * (length or len(data))), count):
        changed = bytearray(data)
        changed[start + bit // 8] ^= 1 << bit % 8
        file.write_bytes(changed)
        yield bit


def replaced(source, dest, old, new):
    file = testing.copy(source, dest) / ".metadata"
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    return dest


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return testing.healthy(tmp_path_factory.mktemp("torch") / "saved", STATE, ranks=2)


def test_no_flipped_bit_of_the_metadata_passes_unless_torch_loads_it(saved, new):
    path, harmless = testing.copy(saved, new()), 0
    for bit in flips(path / ".metadata", 400):
        if passes(path):
            harmless += 1
            assert repr(loaded_by_torch(path, STATE)) == repr(STATE), bit
    assert harmless  # such as those in the save's id


def test_no_flipped_bit_of_a_compressed_item_passes_unless_torch_loads_it(new):
    extensions = pytest.importorskip("torch.distributed.checkpoint._extension")
    state = {"train": {"extra": STATE["train"]["extra"], "w": torch.arange(4.0)}}
    writer = dcp.FileSystemWriter(path := new(), _extensions=[extensions.ZStandard()])
    corpus.save(state, path, storage_writer=writer)
    assert passes(path)
    for bit in flips(path / "__0_0.distcp", 250):
        assert not passes(path) or repr(loaded_by_torch(path, state)) == repr(state), bit


@pytest.mark.parametrize(
    ("old", "garbled", "deep"),
    [
        (b"TensorStorageMetadata", b"TensorStorageMetadaua", False),
        (
            b"torch.distributed.checkpoint.filesystem",
            b"uorch.distributed.checkpoint.filesystem",
            False,
        ),
        (b"_get_layout", b"_get_layoUt", False),
        (b"torch.strided", b"torch.striddd", True),
        (b"\x80\x04\x95", b"\x80\x06\x95", True),
    ],
)
def test_an_export_cures_garbled_metadata(saved, new, old, garbled, deep):
    path = replaced(saved, new(), old, garbled)
    assert loaded_by_torch(path, STATE) is None
    finding = the(check(path, deep), "metadata-garbled")
    assert (finding["severity"], finding["file"]) == ("error", ".metadata")
    assert 'export(dest, format="dcp")' in finding["fix"]
    cured = di.open(path).export(new(), format="dcp").path
    assert repr(loaded_by_torch(cured, STATE)) == repr(STATE)


def test_a_garbled_dtype_or_key(saved, new):
    report = check(replaced(saved, new(), b"bfloat16", b"bfloat17"))
    assert codes(report) == ["metadata-garbled"]
    assert set(report.casualties.key) == {"model.b"}
    report = check(replaced(saved, new(), b"model.w", b"model.v"))
    assert the(report, "metadata-garbled")["key"] == "model.v"
    report = check(replaced(saved, new(), b"model.w", b"model.b"), deep=True)
    assert the(report, "metadata-garbled")["file"] == ".metadata"


def test_an_unknown_name_of_torch_is_a_warning(saved, new):
    report = check(replaced(saved, new(), b"_StorageInfo", b"_StoragePart"), deep=True)
    assert report.ok
    assert "_StoragePart" in the(report, "metadata-name-unknown")["message"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_long_pickles_with_long_texts_are_sound(saved, new, protocol, monkeypatch):
    file = testing.copy(saved, new()) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.notes = [[str(n) for n in range(20_000)], "x" * 70_000, "y" * 70_000]
    file.write_bytes(pickle.dumps(metadata, protocol))
    assert codes(check(file.parent, deep=True)) == []
    monkeypatch.setattr(limits, "AUDITED_BYTES", 1000)
    assert "past the limit of 1 kB" in check(file.parent, deep=True).not_checked[0]


@pytest.mark.parametrize(
    ("key", "dropped"),
    [("w", None), ("w", "version"), ("w", "data/0"), ("extra", "version"), ("extra", "data/1")],
)
def test_an_item_that_lacks_a_record(new, key, dropped):
    state = {"x": {key: {"w": torch.ones(3), "extra": STATE["train"]["extra"]}[key]}}
    file = testing.healthy(new(), state, ranks=1) / "__0_0.distcp"
    with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as old, zipfile.ZipFile(file, "w") as kept:
        for name in (name for name in old.namelist() if name.partition("/")[2] != dropped):
            kept.writestr(name, old.read(name))
    edit_storage(file.parent, f"x.{key}", (0,) if key == "w" else None, length=file.stat().st_size)
    report = check(file.parent, deep=True)
    assert report.ok == (loaded_by_torch(file.parent, state) is not None) == (dropped is None)
    assert report.ok or dropped in the(report, "corrupt-item")["message"]


@pytest.mark.parametrize(
    ("stored", "declared"), [("bfloat16", "float32"), ("float32", "float16"), ("int32", "int64")]
)
def test_a_dtype_that_differs_from_cached_metadata_reads_as_torch_loads_it(new, stored, declared):
    values = (torch.arange(600.0).reshape(20, 30) / 7).to(getattr(torch, stored))
    source = testing.healthy(new(), {"x": {"w": values}}, ranks=2)
    path = testing.change_dtype(source, new(), "x.w", declared)
    with warnings.catch_warnings(action="error"):
        report = check(path, deep=True)
    assert (report.ok, codes(report), report.intact_keys) == (True, ["dtype-stale"], ["x.w"])
    expected = loaded_by_torch(path, {"x": {"w": values.to(getattr(torch, declared))}})["x"]["w"]
    with pytest.warns(RuntimeWarning, match=f"{stored}.*{declared}"):
        checkpoint = di.open(path)
        assert corpus.same_bits(checkpoint.read("x.w"), expected)
        assert corpus.same_bits(checkpoint["x.w"][3:17:2, 5], expected[3:17:2, 5])
        assert checkpoint.stats()["max"][0] == expected.max().item()
        copy = di.open(checkpoint.export(new(), format="dcp").path)
    assert corpus.same_bits(copy.read("x.w"), expected)


def test_integers_that_do_not_fit_a_stale_dtype_are_not_wrapped(new):
    source = testing.healthy(new(), {"n": torch.tensor([2**40])}, ranks=1)
    with pytest.raises(di.UnsupportedError, match="int32"):
        di.open(testing.change_dtype(source, new(), "n", "int32")).read("n")


def test_one_chunk_of_another_dtype_is_from_another_save(new):
    half, brain = (
        testing.healthy(new(), {"w": torch.ones(4, dtype=dtype)}, ranks=2)
        for dtype in (torch.float16, torch.bfloat16)
    )
    report = check(testing.take_file(half, new(), "__1_0.distcp", brain), deep=True)
    assert (codes(report), lost(report)) == (["item-mismatch"], {("w", (2,), (2,))})
