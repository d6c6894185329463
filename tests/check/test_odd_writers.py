"""Files that are foreign though they fit in size, and sound ones that only look wrong."""

import io
import json
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus


def codes(report):
    return set(report.findings.code)


def rewritten(folder, state, change):
    dcp.save(state, checkpoint_id=folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    change(metadata.storage_data)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return di.open(folder)


@pytest.mark.parametrize("copied", [False, True])
def test_uneven_shards_give_away_a_swap_of_equally_long_files(tmp_path, copied):
    state = {"even": torch.rand(4, 4), "uneven": torch.rand(3, 4)}
    good = testing.healthy(tmp_path / "good", state, ranks=2)
    bad = testing.swap_files(good, tmp_path / "bad", "__0_0.distcp", "__1_0.distcp")
    if copied:
        shutil.copyfile(good / "__0_0.distcp", bad / "__0_0.distcp")
    assert di.open(bad).check().ok
    report = di.open(bad).check(deep=True)
    assert report.findings.code.tolist() == ["item-mismatch"] * (1 if copied else 2)
    assert report.intact_keys == []
    with pytest.raises(di.CheckpointError, match="nothing to salvage"):
        di.open(bad).export(tmp_path / "out", salvage=True)


def test_archives_at_other_offsets_give_away_a_file_of_the_right_size(tmp_path):
    short, long, first = torch.rand(8), torch.rand(400), torch.rand(8)
    ours = testing.healthy(tmp_path / "a", {"x": first, "y": short, "z": long}, ranks=1)
    theirs = testing.healthy(tmp_path / "b", {"x": -first, "y": long, "z": short}, ranks=1)
    bad = di.open(testing.take_file(ours, tmp_path / "bad", "__0_0.distcp", theirs))
    assert bad.check().ok and bad.check(deep=True).intact_keys == []


def test_a_sealed_safetensors_shard_that_is_gone_cuts_tensors_short(tmp_path):
    folder = testing.copy(corpus.path("hf_sharded"), tmp_path / "copy")
    di.open(folder).seal()
    max(folder.glob("shard-*")).unlink()
    assert "rows" in set(di.open(folder).check().casualties.key)
    with pytest.raises(di.CheckpointError, match="is gone"):
        di.open(folder).export(tmp_path / "out")


@pytest.mark.parametrize("case", ["rank_local", "hf_sharded"])
def test_one_rank_wrote_hours_after_the_others(tmp_path, case):
    folder = testing.copy(corpus.path(case), tmp_path / "copy")
    assert "overwrite-suspected" not in codes(di.open(folder).check())
    files = di.open(folder).files
    for name in files.file[files["rank"] == 1]:
        later = (folder / name).stat().st_mtime + 7200
        os.utime(folder / name, (later, later))
    assert "overwrite-suspected" in codes(di.open(folder).check())


def test_offsets_that_are_numpy_integers(tmp_path):
    def change(places):
        for place in places.values():
            place.offset, place.length = np.int64(place.offset), np.uint32(place.length)

    ckpt = rewritten(tmp_path, {"a": torch.ones(2), "b": torch.arange(3)}, change)
    assert ckpt.read("b").tolist() == [0, 1, 2] and ckpt.check(deep=True).ok


@pytest.mark.parametrize("stored_once", [True, False])
def test_tied_weights_may_share_an_item_if_no_bytes_are_left_over(tmp_path, stored_once):
    def change(places):
        first, second = sorted(places, key=lambda index: places[index].offset)
        if stored_once:
            os.truncate(tmp_path / "__0_0.distcp", places[second].offset)
        places[second] = replace(places[first])

    ckpt = rewritten(tmp_path, {"a": torch.ones(2), "b": torch.ones(2)}, change)
    assert ("byte-range-overlap" in codes(ckpt.check(deep=True))) != stored_once


def test_objects_that_a_planner_stores_as_json(tmp_path):
    class AsJson(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value if torch.is_tensor(value) else io.BytesIO(json.dumps(value).encode())

    folder = tmp_path / "saved"
    dcp.save({"w": torch.ones(2), "s": [1]}, checkpoint_id=folder, planner=AsJson())
    ckpt = di.open(folder)
    with pytest.raises(di.CheckpointError, match="raw=True"):
        ckpt.read("s")
    copy = di.open(ckpt.export(tmp_path / "copy", "dcp").path)
    assert copy.read("s", raw=True) == b"[1]" and di.diff(ckpt, copy).equal
    assert torch.load(ckpt.export(tmp_path / "state.pt", "torch").path)["s"] == b"[1]"


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("single_file", [False, True])
def test_safetensors_blobs_beside_objects_and_frames(tmp_path, single_file, compressed):
    kinds = getattr(dcp.filesystem, "SerializationFormat", None)
    if kinds is None:
        pytest.skip("this torch cannot write safetensors")
    from torch.distributed.checkpoint._extension import ZStandard

    writer = dcp.FileSystemWriter(
        tmp_path,
        single_file_per_rank=single_file,
        serialization_format=kinds.SAFETENSORS,
        _extensions=[ZStandard()] if compressed else None,
    )
    state = {"a": torch.rand(3, 2), "b": torch.arange(5), "step": 7}
    dcp.save(state, storage_writer=writer)
    ckpt = di.open(tmp_path)
    assert ckpt.check(deep=True).findings.empty
    torch.testing.assert_close(ckpt.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "key", ["cuda_rng_state_all", "rng_state_tracker", "dataloader_train", "dl_state", "generator"]
)
def test_more_names_of_a_ranks_own_state(tmp_path, key):
    folder = testing.healthy(tmp_path / "saved", {"w": torch.ones(4), key: [1]}, ranks=2)
    assert codes(di.open(folder).check()) == {"rank-state-stored-once"}


@pytest.mark.parametrize("step", [1, 2])
def test_what_is_left_of_a_truncated_file_is_compared_with_the_seal(tmp_path, step):
    sealed = testing.healthy(tmp_path / "sealed", ranks=1, step=1)
    di.open(sealed).seal()
    source = testing.healthy(tmp_path / "source", ranks=1, step=step)
    cut = testing.truncate_file(source, tmp_path / "cut", "__0_0.distcp")
    ckpt = di.open(testing.take_file(sealed, tmp_path / "bad", "__0_0.distcp", cut))
    assert any("what is left" in text for text in ckpt.check().not_checked)
    report = ckpt.check(deep=True)
    assert codes(report) - {"overwrite-suspected"} == {
        "file-truncated",
        *["seal-mismatch"] * (step - 1),
    }
    assert ("model.embed.weight" in report.intact_keys) == (step == 1)
    assert "model tensors" in repr(report)
