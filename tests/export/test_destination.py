"""The destination appears whole or not at all, and nothing else is touched."""

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest

import dcp_inspect as di
from dcp_inspect.export.writers.files import OpenFiles
from dcp_inspect.tasks import stop_if_abandoned
from dcp_inspect.writing import destination
from tests import corpus
from tests.export.reading import DESTINATIONS, assert_same, export, stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CASE = "fsdp2_adamw"
KINDS = ["file", "torch", "dcp"]


@pytest.fixture(scope="module")
def ckpt():
    return di.open(corpus.path(CASE))


def child(prelude, dest, kind):
    script = f"import sys, dcp_inspect as di\n{prelude}\ndi.open(sys.argv[1]).export(*sys.argv[2:])"
    name, format = DESTINATIONS[kind]
    command = [sys.executable, "-c", script, corpus.path(CASE), dest / name, format]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


PAUSE_AFTER_SOME_WRITES = """
import itertools, os, time
pwrite, calls = os.pwrite, itertools.count()
def paused(*arguments):
    if next(calls) == 30:
        print("writing", flush=True)
        time.sleep(600)
    return pwrite(*arguments)
os.pwrite = paused
"""


@pytest.mark.parametrize("kind", ["folder", "torch", "dcp"])
def test_a_killed_export_leaves_no_destination(kind, ckpt, tmp_path):
    with child(PAUSE_AFTER_SOME_WRITES, tmp_path, kind) as process:
        try:
            assert process.stdout.readline() == "writing\n"
        finally:
            process.send_signal(signal.SIGKILL)
    (leftover,) = tmp_path.iterdir()
    assert leftover.name.startswith(".") and any(f.stat().st_size for f in leftover.glob("*/*"))
    with pytest.raises(di.CheckpointError):
        di.open(leftover)
    report = export(ckpt, tmp_path, kind)
    assert "unfinished-export" in set(report.findings.code)
    assert_same(stock_tensors(report.path, kind), corpus.expected(CASE))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_size_limit_leaves_nothing(kind, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    with child(limit, tmp_path / "new" / "parents", kind) as process:
        last_line = process.stderr.read().splitlines()[-1]
    assert "StorageError: Could not write" in last_line and "File too large" in last_line
    assert not list(tmp_path.iterdir())


def test_too_little_space_is_refused_at_once(ckpt, tmp_path, monkeypatch):
    usage = destination.shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(destination.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(di.CheckpointError, match="has space for 100 B") as raised:
        export(ckpt, tmp_path, "dcp")
    assert raised.value.errno == errno.ENOSPC and not list(tmp_path.iterdir())


def test_an_interrupt_stops_running_tasks_and_leaves_nothing(tmp_path, monkeypatch, interruptible):
    import torch

    ckpt = di.open(corpus.save({"w": torch.zeros(2**23)}, tmp_path / "ckpt"))
    writes = []

    def write(*_):
        writes.append(1)
        if len(writes) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            with suppress(CancelledError):  # wait until the caller has noticed
                for _ in range(3000):
                    stop_if_abandoned()
                    time.sleep(0.01)

    monkeypatch.setattr(OpenFiles, "write", write)
    with pytest.raises(KeyboardInterrupt):
        export(ckpt, tmp_path, "file")
    assert len(writes) == 1 and os.listdir(tmp_path) == ["ckpt"]


@pytest.mark.parametrize("has_renameat2", [True, False])
@pytest.mark.parametrize("kind", ["file", "dcp"])
def test_a_destination_that_appears_meanwhile_is_kept(
    kind, has_renameat2, ckpt, tmp_path, monkeypatch
):
    if not has_renameat2:
        monkeypatch.setattr(destination.ctypes, "CDLL", lambda _: None)
    rival = tmp_path / DESTINATIONS[kind][0]

    class Racing(ThreadPoolExecutor):
        def submit(self, *arguments):
            rival.write_text("theirs") if kind == "file" else rival.mkdir(exist_ok=True)
            return super().submit(*arguments)

    with Racing(1) as executor, pytest.raises(FileExistsError):
        export(ckpt, tmp_path, kind, executor=executor)
    assert list(tmp_path.iterdir()) == [rival]
    assert rival.read_text() == "theirs" if kind == "file" else not list(rival.iterdir())
    path = export(ckpt, tmp_path / "later", kind).path
    assert_same(stock_tensors(path, kind), corpus.expected(CASE))


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("gone")])
@pytest.mark.parametrize("typed", ["{}/out", "{}/out/", "{}/missing/../out"])
def test_an_existing_destination_is_refused(make, typed, ckpt, tmp_path):
    make(tmp_path / "out")
    with pytest.raises(di.CheckpointError) as raised:
        ckpt.export(typed.format(tmp_path), "dcp")
    assert isinstance(raised.value, FileExistsError) and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("source", "dest"),
    [(CASE, f"{CASE}/out"), (CASE, "link/a/b"), ("link", f"{CASE}/out"), (CASE, f"x/../{CASE}/o")],
)
def test_a_destination_inside_the_source_is_refused(source, dest, tmp_path, monkeypatch):
    folder = corpus.copy(CASE, tmp_path)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(di.CheckpointError, match="inside the checkpoint"):
        di.open(source).export(dest)
    assert sorted(tmp_path.rglob("*")) == before
    assert di.open(source).export(f"{CASE}_copy").ok


@pytest.mark.parametrize(
    ("dest", "words"),
    [
        (Path("memory://key:secret@bucket/out"), "is a URL"),
        (Path("simplecache::memory://bucket/out"), "is a URL"),
        ("", "path of a new file"),
        (None, "path of a new file"),
        ("file/out", "is not a folder"),
        ("n" * 300, "too long"),
    ],
)
def test_unusable_destinations(dest, words, ckpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(di.CheckpointError, match=words) as raised:
        ckpt.export(dest)
    assert "secret" not in str(raised.value) and os.listdir() == ["file"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~/a/b/out/", "a/b/out"),
        ("./é [1]/w.safetensors", "é [1]/w.safetensors"),
        ("'w.safetensors' ", "w.safetensors"),
        ("file://{}/out", "out"),
        ("step:100", "step:100"),
    ],
)
def test_destinations_as_people_type_them(typed, meant, ckpt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    report = ckpt.export(typed.format(tmp_path))
    assert report.path == tmp_path / meant and os.listdir(report.path.parent) == [report.path.name]
    assert report.path.is_file() == meant.endswith(".safetensors")


def test_permissions_follow_the_umask(ckpt, tmp_path):
    previous = os.umask(0o027)
    try:
        for kind in DESTINATIONS:
            export(ckpt, tmp_path / kind, kind)
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


def test_every_file_is_flushed_before_it_appears(ckpt, tmp_path, monkeypatch):
    flushed, fsync = set(), os.fsync

    def noted(descriptor):
        if not (tmp_path / "out").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noted)
    ckpt.export(tmp_path / "quick", "dcp", sync=False)
    assert not flushed
    path = export(ckpt, tmp_path, "dcp").path
    assert flushed == {file.stat().st_ino for file in path.iterdir()}


@pytest.mark.parametrize("kind", ["folder", "dcp"])
def test_an_upload_that_stops_is_never_a_finished_export(kind, ckpt, tmp_path, monkeypatch):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = {"max_shard_size": 4000} if kind == "folder" else {}
    upload, seen = destination._upload, []

    def failing(file, folder, name, advance):
        """Looks at what a kill before this file would leave."""
        seen.append(name)
        with suppress(di.CheckpointError):
            assert not di.open(url).check().ok or name.endswith("index.json")
        if name.endswith(("index.json", ".metadata")):
            raise KeyboardInterrupt
        upload(file, folder, name, advance)

    monkeypatch.setattr(destination, "_upload", failing)
    with pytest.raises(KeyboardInterrupt):
        ckpt.export(url, DESTINATIONS[kind][1], **options)
    assert seen[-1].endswith(("index.json", ".metadata"))
    assert len(seen) > 2 and not memory.find(url) and not os.listdir(tmp_path)
    monkeypatch.setattr(destination, "_upload", upload)
    assert ckpt.export(url, DESTINATIONS[kind][1], **options).ok
    assert len(memory.find(url)) == len(seen)
    memory.rm(url, recursive=True)
