"""Paths as people type them, and what is said when there is no checkpoint."""

import shutil
import tarfile

import fsspec
import pytest
import torch

import dcp_inspect as di
from tests import corpus

CASE = "thread_count_2"


def reads_right(ckpt):
    return torch.equal(ckpt.read("rows"), corpus.expected(CASE)["rows"])


@pytest.mark.parametrize(
    "typed",
    [
        "~/my run/größe [1] 权重",
        "$HOME/my run/größe [1] 权重/",
        "my run/größe [1] 权重//",
        " 'my run/größe [1] 权重'\n",
        "my run/größe [1] 权重/.metadata",
        "my run/größe [1] 权重/__1_1.distcp",
        "my run",
        ".",
        "URI",
    ],
)
def test_what_people_type(tmp_path, monkeypatch, typed):
    folder = shutil.copytree(corpus.path(CASE), tmp_path / "my run" / "größe [1] 权重")
    (folder / "._.metadata").write_bytes(b"\0\5\26\7")
    (tmp_path / "my run" / "latest").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    ckpt = di.open(folder.as_uri() if typed == "URI" else typed)
    monkeypatch.chdir("/")
    assert reads_right(ckpt)
    assert ckpt.path == str(folder)


def test_symlinked_files_in_a_read_only_folder(tmp_path):
    (tmp_path / "blobs").mkdir()
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(corpus.path(CASE).iterdir()):
        (snapshot / file.name).symlink_to(shutil.copy(file, tmp_path / "blobs" / str(number)))
    snapshot.chmod(0o555)
    before = sorted(snapshot.iterdir())
    assert reads_right(di.open(snapshot)) and reads_right(di.open(snapshot / ".metadata"))
    assert sorted(snapshot.iterdir()) == before


def test_fsspec_urls(tmp_path):
    memory = fsspec.filesystem("memory")
    for file in corpus.path(CASE).iterdir():
        memory.pipe(f"/paths/run/{file.name}", file.read_bytes())
    zipped = shutil.make_archive(tmp_path / "run", "zip", corpus.path(CASE))
    for url in ("memory://paths/run/", "memory://paths", "memory://paths/run/.metadata"):
        assert reads_right(di.open(url))
    assert reads_right(di.open(f"zip://::file://{zipped}"))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        di.open("memory://paths/walk")


def test_several_checkpoints_are_listed_in_step_order(tmp_path):
    for step in (10, 9):
        shutil.copytree(corpus.path(CASE), tmp_path / f"step_{step}")
    with pytest.raises(di.CheckpointError, match=r"2 checkpoints: .*step_9.*step_10"):
        di.open(tmp_path)


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes").write_text("hello")
    with tarfile.open(tmp_path / "run.tar.gz", "w:gz") as packed:
        packed.add(corpus.path(CASE), "run")
    messages = {
        "empty": "empty folder",
        "notes": "no part of a distributed checkpoint",
        "run.tar.gz": "Unpack it",
        "emty": "does not exist.*Did you mean.*empty",
        "": "no checkpoint.*it holds",
    }
    for name, words in messages.items():
        with pytest.raises(di.CheckpointError, match=words):
            di.open(tmp_path / name)
    for wrong in ("", None, 3, "a\0b"):
        with pytest.raises(di.CheckpointError):
            di.open(wrong)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda _: b"", "truncated"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: bytes(len(data)), "corrupt"),
        (lambda _: b"<html>Not found</html>", "corrupt"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda _: b"\x80\x04}.", "not DCP metadata"),
    ],
)
def test_bad_metadata_is_named(tmp_path, content, words):
    file = corpus.copy(CASE, tmp_path) / ".metadata"
    file.write_bytes(content(file.read_bytes()))
    with pytest.raises(di.CheckpointError, match=words):
        di.open(file.parent)


def test_absent_metadata_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"`\.metadata` is missing"):
        di.open(corpus.path("failed_save"))
    folder = corpus.copy(CASE, tmp_path)
    (folder / ".metadata").rename(folder / ".metadata.tmp")
    with pytest.raises(di.CheckpointError, match="killed in its last step"):
        di.open(folder)
    (folder / ".metadata.tmp").rename(folder / "metadata")
    with pytest.raises(di.CheckpointError, match="renamed it"):
        di.open(folder)
