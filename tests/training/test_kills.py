"""A save that is killed, or that fails, leaves the old checkpoint or the new one, whole."""

import errno
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from tests import versions
from tests.training.kills import NEW, OLD, SCENARIOS


@pytest.fixture(scope="module")
def kills(tmp_path_factory):
    names = [name for name in SCENARIOS if versions.RANK_LOCAL or name != "rank-local"]
    work = tmp_path_factory.mktemp("kills")
    command = [sys.executable, "-m", "tests.training.kills", work, *names]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert sum(map(len, found.values())) >= 50
    return found


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_kill_at_any_moment(scenario, kills):
    if scenario not in kills:
        pytest.skip("rank-local saves need torch 2.9")
    earlier, outcomes = SCENARIOS[scenario][0], kills[scenario]
    before = [OLD] if earlier else None
    for found in outcomes:
        assert found["ours"] == found["stock"] and found["ours"] in (before, [NEW])
        assert found["recovered"] in (None, [], before, [NEW])
        if found["ours"] == [NEW] or earlier in ("sealed", "rank-local"):
            assert found["sealed"]
        assert found["files_later"] == 3  # the metadata, the seal and one data file
    assert any(found["ours"] == before and found["recovered"] == [NEW] for found in outcomes)
    assert any(found["ours"] == [NEW] for found in outcomes)


@pytest.mark.parametrize("failing_call", range(3), ids=["data", "seal", "metadata"])
def test_a_full_disk_is_named_and_loses_nothing(failing_call, tmp_path, monkeypatch):
    writer = di.SealingWriter(tmp_path)
    dcp.save({"w": torch.ones(4)}, storage_writer=writer)
    assert writer.verdict().ok
    files = []

    def fsync(descriptor):
        if os.path.isfile(descriptor):
            files.append(descriptor)
            if len(files) > failing_call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(dcp.CheckpointException, match="No space left") as raised:
        dcp.save({"w": torch.zeros(4)}, storage_writer=writer)
    assert not writer.verdict().ok
    assert isinstance(raised.value.failures[0][0], di.StorageError)
    ckpt = di.open(tmp_path)
    assert ckpt.read("w").tolist() == [1] * 4
    assert "every byte against the seal" in ckpt.check(deep=True).checked


def test_files_reach_the_disk_before_the_metadata_names_them(tmp_path, monkeypatch):
    flushed, fsync = set(), os.fsync

    def noted(descriptor):
        if not (tmp_path / "safe" / ".metadata").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noted)
    state = {"w": torch.ones(4)}
    dcp.save(state, storage_writer=di.SealingWriter(tmp_path / "quick", sync_files=False))
    assert not flushed
    dcp.save(state, storage_writer=di.SealingWriter(tmp_path / "safe"))
    paths = [tmp_path, tmp_path / "safe", *(tmp_path / "safe").iterdir()]
    assert flushed == {path.stat().st_ino for path in paths}


def test_a_save_whose_files_a_later_one_cleared_does_not_commit(tmp_path):
    class Overtaken(di.SealingWriter):
        def finish(self, metadata, results):
            dcp.save({"w": torch.ones(4)}, storage_writer=di.SealingWriter(tmp_path))
            super().finish(metadata, results)

    with pytest.raises(dcp.CheckpointException) as raised:
        dcp.save({"w": torch.zeros(4)}, storage_writer=Overtaken(tmp_path))
    assert isinstance(raised.value.failures[0][0], di.ChangedError)
    assert di.open(tmp_path).read("w").tolist() == [1] * 4


def test_no_verdict_is_about_the_checkpoint_that_is_to_be_replaced(tmp_path):
    dcp.save({"w": torch.ones(4)}, storage_writer=di.SealingWriter(tmp_path))
    writer = di.SealingWriter(tmp_path)
    assert not writer.verdict().ok
    copy = pickle.loads(pickle.dumps(writer))  # as `async_save` sends it to its process
    assert not writer.verdict().ok
    dcp.save({"w": torch.zeros(4)}, storage_writer=copy)
    assert writer.verdict().ok
