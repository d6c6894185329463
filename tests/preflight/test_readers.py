"""What torch's own readers cannot take."""

import json
import pickle
from collections import namedtuple
from dataclasses import dataclass
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import _StorageInfo

import dcp_inspect as di
from tests import corpus, versions
from tests.preflight.support import codes, keys_of, load, message, saved

needs_reader = pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageReader"), reason="no reader")


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("zstd", [False, True])
def test_a_subclass_among_plain_tensors(tmp_path, zstd):
    options = {}
    if zstd:
        extension = pytest.importorskip("torch.distributed.checkpoint._extension").ZStandard()
        options["storage_writer"] = dcp.FileSystemWriter(tmp_path, _extensions=[extension])
    state = {"a": torch.ones(2), "b": torch.ones(2).as_subclass(Tagged), "c": torch.ones(2)}
    ckpt, target = saved(state, tmp_path, **options), {key: torch.zeros(2) for key in state}
    report = ckpt.preflight(target)
    assert "Tagged" in message(report, "class-refused") and "Tagged" in load(target, ckpt)
    assert report.keys.loads.tolist() == [True, False, True]
    with torch.serialization.safe_globals([Tagged]):
        assert ckpt.preflight(target).ok and load(target, ckpt) is None
    ckpt.export(tmp_path.with_name(f"plain-{zstd}"), format="dcp")
    copy = di.open(tmp_path.with_name(f"plain-{zstd}"))
    assert copy.preflight(target).ok and load(target, copy) is None


@pytest.mark.parametrize("placeholder", [None, 0])
@pytest.mark.parametrize("size", [3, 100_000])
def test_an_object_with_a_tensor_on_an_absent_device(tmp_path, size, placeholder):
    with mock.patch("torch.serialization.location_tag", lambda storage: "cuda:63"):
        ckpt = saved({"w": torch.ones(2), "carry": (torch.ones(size), 5)}, tmp_path)
    target = {"w": torch.zeros(2), "carry": placeholder}
    assert keys_of(ckpt.preflight(target), "device-missing") == {"carry"}
    assert "CUDA" in load(target, ckpt)
    del target["carry"]
    assert ckpt.preflight(target).ok and load(target, ckpt) is None
    assert ckpt.read("carry")[0].equal(torch.ones(size))


@dataclass
class Record:
    relative_path: str
    offset: int
    length: int


class Inheriting(_StorageInfo):
    pass


Row = namedtuple("Row", "relative_path offset length")


@pytest.mark.parametrize("kind", [Record, Inheriting, Row, dict])
def test_storage_records_of_another_framework(tmp_path, kind):
    file = corpus.save({"w": torch.ones(2)}, tmp_path / "theirs") / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    for index, info in metadata.storage_data.items():
        metadata.storage_data[index] = kind(**{name: getattr(info, name) for name in Row._fields})
    file.write_bytes(pickle.dumps(metadata))
    ckpt, target = di.open(file.parent), {"w": torch.zeros(2)}
    works = load(target, ckpt) is None
    assert works == (kind is Inheriting) or versions.TORCH_2_6
    assert codes(ckpt.preflight(target)) == (set() if works else {"format-unloadable"})
    ckpt.export(tmp_path / "ours", format="dcp")
    assert di.open(tmp_path / "ours").preflight(target).ok
    assert load(target, di.open(tmp_path / "ours")) is None and target["w"].all()


def hugging_face(folder, files, indexed):
    folder.mkdir()
    for name, tensors in files.items():
        save_file(tensors, folder / name) if tensors else (folder / name).write_bytes(b"\0\5\26\7")
    if indexed:
        weights = {key: name for name in indexed for key in files[name]}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weights}))
    return folder


@needs_reader
@pytest.mark.parametrize(
    ("other", "indexed", "code"),
    [
        ({"w": torch.zeros(2)}, True, "key-conflict"),
        ({"w": torch.zeros(2)}, False, "key-conflict"),
        ({"w": torch.ones(2)}, False, None),
        ({"unrelated": torch.zeros(2)}, True, None),
        (None, True, "format-unloadable"),
    ],
)
def test_hugging_faces_reader_takes_every_file(tmp_path, other, indexed, code):
    files = {"model.safetensors": {"w": torch.ones(2)}, "old.safetensors": other}
    folder = hugging_face(tmp_path / "hf", files, ["model.safetensors"] * indexed)
    ckpt, target = di.open(folder), {"w": torch.full((2,), 7.0)}
    assert codes(ckpt.preflight(target)) == ({code} - {None})
    raised = load(target, ckpt, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert bool(raised) == (code == "format-unloadable")
    if code:
        (folder / "old.safetensors").unlink()
        assert di.open(folder).preflight(target).ok
        assert not load(target, ckpt, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert target["w"].tolist() == [1, 1]


@needs_reader
def test_hugging_faces_reader_opens_no_url(tmp_path):
    folder = hugging_face(tmp_path / "hf", {"model.safetensors": {"w": torch.ones(2)}}, None)
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    memory.pipe(f"{url}/model.safetensors", (folder / "model.safetensors").read_bytes())
    ckpt, target = di.open(url), {"w": torch.zeros(2)}
    assert codes(ckpt.preflight(target)) == {"format-unloadable"}
    assert load(target, ckpt, storage_reader=dcp.HuggingFaceStorageReader(url))
    memory.rm(url, recursive=True)
