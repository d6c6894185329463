"""Seals: what they prove, when they are refused, and their stored format."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus
from tests.check.reports import check, codes, contents, lost, the, where

SEAL, FILE = "dcp_inspect.seal.json", "__1_0.distcp"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")


@pytest.fixture(scope="module")
def sealed(step10, tmp_path_factory):
    path = testing.copy(step10, tmp_path_factory.mktemp("sealed"))
    assert di.open(path).seal().ok
    return path


def test_a_seal_only_adds_a_file_that_torch_ignores(step10, sealed):
    after = contents(sealed)
    assert after.pop(SEAL)
    assert after == contents(step10)
    state = {"step": 0}
    dcp.load(state, checkpoint_id=sealed)
    assert state == {"step": 10}


@pytest.mark.parametrize("deep", [False, True])
def test_swapped_files_of_one_layout(new, deep):
    source = testing.healthy(new(), {"w": torch.arange(60_000.0)}, ranks=3)
    assert codes(check(testing.swap_files(source, new(), "__0_0.distcp", FILE), deep)) == []
    di.open(source).seal()
    report = check(testing.swap_files(source, new(), "__0_0.distcp", FILE), deep)
    assert codes(report) == ["seal-mismatch"] * 2
    assert "holds what '__1_0.distcp' (rank 1) held" in report.findings.message[0]
    assert lost(report) == {("w", (0,), (20_000,)), ("w", (20_000,), (20_000,))}


@pytest.mark.parametrize("deep", [False, True])
def test_a_file_from_another_step(sealed, step20, new, deep):
    report = check(testing.take_file(sealed, new(), FILE, step20), deep)
    assert where(the(report, "seal-mismatch")) == ("error", None, FILE, 1)
    killed = check(testing.overwrite(sealed, new(), step20, killed_after=range(4)), deep)
    assert codes(killed) == ["seal-mismatch"] * 4


def test_damage_is_told_once(sealed, new):
    for path, code in (
        (testing.flip_bit(sealed, new(), "model.head.weight"), "checksum-mismatch"),
        (testing.truncate_file(sealed, new(), FILE), "file-truncated"),
        (testing.delete_file(sealed, new(), FILE), "file-missing"),
    ):
        assert codes(check(path, deep=True)) == [code]


def test_edited_metadata_and_side_files(sealed, new):
    path = testing.change_dtype(sealed, new(), "model.head.weight", torch.int32)
    assert the(check(path), "seal-mismatch")["file"] == ".metadata"
    path = testing.copy(corpus.path("megatron_0_16"), new())
    (path / "notes.txt").write_text("first")
    di.open(path).seal()
    (path / "notes.txt").write_text("other")
    (path / "common.pt").unlink()
    found = check(path).findings[["severity", "file"]].to_numpy().tolist()
    assert found == [["error", "common.pt"], ["warning", "notes.txt"]]


def test_safetensors_become_verifiable(new):
    for case in ("hf_sharded", "safetensors_format"):
        source = testing.copy(corpus.path(case), new())
        checkpoint = di.open(source)
        checkpoint.seal()
        shard = checkpoint.shards.query("numel > 0").iloc[0]
        report = check(testing.flip_bit(source, new(), shard.key), deep=True)
        assert lost(report) == {(shard.key, shard.offsets, shard.sizes)}
    source = testing.copy(corpus.path("hf_sharded"), new())
    di.open(source).seal()
    last = "shard-00003-model-00001-of-00001.safetensors"
    assert the(check(testing.delete_file(source, new(), last)), "seal-mismatch")["file"] == last


def test_a_seal_left_from_an_overwritten_save(new):
    path = corpus.save({"w": torch.zeros(4)}, new())
    di.open(path).seal()
    corpus.save({"w": torch.ones(4)}, path)
    for deep in (False, True):
        assert codes(check(path, deep)) == ["seal-stale"]
        assert check(path, deep).ok
    assert codes(di.open(path).seal()) == []
    assert codes(check(path, deep=True)) == []


def test_saves_that_have_no_id(new):
    source = testing.copy(corpus.path("torch_2_3"), new())
    di.open(source).seal()
    later = testing.set_values(source, new(), "model.embed.weight", 1.0)
    assert codes(check(testing.overwrite(source, new(), later), deep=True)) == ["seal-stale"]
    killed = testing.overwrite(source, new(), later, killed_after=[0, 1])
    assert codes(check(killed, deep=True)) == ["seal-mismatch"] * 2


def test_a_damaged_checkpoint_is_not_blessed(step10, new):
    path = testing.flip_bit(step10, new(), "model.head.weight")
    with pytest.raises(di.CheckpointError, match=r"was not sealed.*model\.head\.weight"):
        di.open(path).seal(overwrite=True)
    assert not (path / SEAL).exists()


def test_evidence_is_replaced_only_on_request(sealed, step20, new):
    path = testing.take_file(sealed, new(), FILE, step20)
    with pytest.raises(di.CheckpointError, match="overwrite=True"):
        di.open(path).seal()
    assert (path / SEAL).read_bytes() == (sealed / SEAL).read_bytes()
    assert codes(di.open(path).seal(overwrite=True)) == ["steps-disagree"]
    assert check(path, deep=True).ok


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda text: text[:100], "seal-corrupt"),
        (lambda text: "[]", "seal-corrupt"),
        (lambda text: text.replace('"sample": ', '"sample": 1', 1), "seal-corrupt"),
        (lambda text: json.dumps({"version": 3}), "seal-too-new"),
    ],
)
def test_an_unusable_seal_is_not_blamed_on_the_data(sealed, new, change, code):
    path = testing.copy(sealed, new())
    (path / SEAL).write_text(change((path / SEAL).read_text()))
    report = check(path, deep=True)
    assert codes(report) == [code]
    assert report.ok
    with pytest.raises(di.CheckpointError, match="overwrite=True"):
        di.open(path).seal()
    assert di.open(path).seal(overwrite=True).ok
    assert codes(check(path)) == []


def test_where_no_seal_can_be_written(step10, sealed, new, monkeypatch):
    with pytest.raises(di.CheckpointError, match="Seal a copy"):
        di.sample().seal()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = testing.copy(sealed, new())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(di.CheckpointError, match="No space left"):
        di.open(path).seal()
    assert contents(path) == contents(sealed)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(di.CheckpointError, match="read-only"):
        di.open(path).seal()


def test_version_1_is_still_read_and_written(new):
    fixture = corpus.DATA / "formats" / "seal_v1"
    path = Path(shutil.copytree(fixture, new()))
    (path / SEAL).write_bytes((fixture / SEAL).read_bytes().replace(b"\n", b"\r\n"))
    report = check(path, deep=True)
    assert codes(report) == []
    assert "every byte against the seal" in report.checked
    swapped = testing.swap_files(path, new(), "__0_0.distcp", FILE)
    assert codes(check(swapped)) == ["seal-mismatch"] * 2
    di.open(path).seal()
    assert (path / SEAL).read_bytes() == (fixture / SEAL).read_bytes()
