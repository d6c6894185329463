"""Exports that earlier releases wrote still open, and a DCP export needs only torch 2.6."""

import json
import pickle
import pickletools
import zipfile

import pytest
import torch
from safetensors import safe_open

import dcp_inspect as di
from tests import corpus
from tests.export.reading import assert_same, export, stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
V1 = corpus.DATA / "formats" / "export_v1"
PATHS = {"file": "one.safetensors", "folder": "sharded", "torch": "state.pt", "dcp": "dcp"}
TENSORS = {"model.weight": torch.arange(12.0).reshape(4, 3), "model.ids": torch.tensor([1, 2])}


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens(version, kind):
    path = V1.with_name(f"export_v{version}") / PATHS[kind]
    assert_same(stock_tensors(path, kind), TENSORS)
    if kind == "torch":
        assert torch.load(path)["step"] == 7
    ckpt = di.open(path)
    report = ckpt.check(deep=True)
    assert report.ok
    lacks_crcs = version == 1 and kind in ("file", "folder")
    assert ("without checksums" in str(report.not_checked)) == lacks_crcs
    assert_same(ckpt.state_dict("model.*", flat=True), TENSORS)


def test_each_format_carries_its_version(tmp_path):
    paths = {kind: export(di.open(V1 / "dcp"), tmp_path / kind, kind).path for kind in PATHS}
    name = "dcp_inspect_export"
    with safe_open(paths["file"], "pt") as file:
        assert file.metadata().items() >= {"format": "pt", name: "2"}.items()
    index = json.loads((paths["folder"] / "model.safetensors.index.json").read_text())
    assert index["metadata"][name] == 2
    assert zipfile.ZipFile(paths["torch"]).read(f"archive/.data/{name}") == b"2"
    assert getattr(pickle.loads((paths["dcp"] / ".metadata").read_bytes()), name) == 2


def described(value):
    """Every class in a value, each with a field that it has."""
    if isinstance(value, dict | list | tuple):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return set().union(*map(described, parts))
    fields = vars(value) if type(value).__module__.startswith("torch.distributed") else {}
    return {(type(value).__name__, name) for name in fields} | described([*fields.values()])


@pytest.mark.parametrize("release", ["torch_2_6", "torch_2_9", "torch_2_14"])
def test_metadata_has_what_each_torch_release_writes_itself(release, tmp_path):
    source = di.open(corpus.path(release))
    data = (export(source, tmp_path, "dcp").path / ".metadata").read_bytes()
    named = {
        text.replace(" ", ".") for op, text, _ in pickletools.genops(data) if op.name == "GLOBAL"
    }
    assert named and named <= source._index.classes
    if release != "torch_2_9":  # whose Python 3.13 path does not unpickle on 3.11
        theirs = pickle.loads((corpus.path(release) / ".metadata").read_bytes())
        assert described(theirs) <= described(pickle.loads(data))
