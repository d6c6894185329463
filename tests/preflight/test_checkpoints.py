"""Old, foreign and damaged checkpoints."""

import os
import pickle
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect.storage.store import LocalStore
from tests import corpus
from tests.preflight.support import codes, load, message, saved


def blank(ckpt):
    tensors = ckpt.tensors
    rows = zip(tensors.key, tensors["shape"], tensors.dtype, strict=True)
    zeros = {key: torch.zeros(shape, dtype=getattr(torch, dtype)) for key, shape, dtype in rows}
    return zeros | dict.fromkeys(ckpt.objects.key)


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_the_verdict_on_the_corpus_is_torchs(case):
    for root in corpus.roots(case):
        ckpt = di.open(root)
        target, options = blank(ckpt), {}
        report = ckpt.preflight(target)
        if "reader-needed" in codes(report, "warning"):
            assert load(target, ckpt)
            if not hasattr(dcp, "HuggingFaceStorageReader"):
                pytest.skip("this torch has no Hugging Face reader")
            options["storage_reader"] = dcp.HuggingFaceStorageReader(str(root))
        assert report.ok == (load(target, ckpt, **options) is None)


@pytest.mark.parametrize("case", ["torch_2_0", "torch_2_3"])
def test_the_old_flattening_is_no_alarm(case):
    ckpt = di.open(corpus.path(case))
    target = ckpt.state_dict()
    assert isinstance(target["config"], dict)
    report = ckpt.preflight(target)
    assert report.findings.empty and set(report.keys.status) == {"ok"}
    assert load(target, ckpt) is None


@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("torch_1_13", "format-unloadable"),
        ("safetensors_format", "format-unloadable"),
        ("megatron_0_12", "module-missing"),
    ],
)
def test_dialects_that_torch_cannot_load(case, code):
    ckpt = di.open(corpus.path(case))
    assert codes(ckpt.preflight(blank(ckpt))) == {code}


def test_a_rank_local_save_shows_one_rank_only(tmp_path):
    ckpt = di.open(corpus.path("rank_local"))
    rows = torch.full_like(ckpt.read("rows"), torch.nan)
    report = ckpt.preflight({"rows": rows})
    assert codes(report) == {"region-unfilled"} and "rank-local-save" in codes(report, "warning")
    assert set(report.keys.key) == set(ckpt.keys())
    assert "Another rank" in message(ckpt.preflight(blank(ckpt)), "key-missing")

    folder = corpus.copy("rank_local", tmp_path)
    (folder / "__0.metadata").unlink()
    assert "rank-metadata-missing" in codes(di.open(folder).preflight({"step": 0}))


def test_a_stale_metadata_file_wins(tmp_path):
    folder = corpus.copy("rank_local", tmp_path)
    earlier = corpus.save({"earlier": 1}, tmp_path / "earlier") / ".metadata"
    os.utime(earlier.rename(folder / ".metadata"), (1, 1))
    report = di.open(folder / "__0.metadata").preflight({"step": 0})
    assert {"metadata-stale", "key-missing"} <= codes(report)


@pytest.mark.parametrize(
    ("size", "code"), [(None, "file-missing"), (0, "file-truncated"), (-1, "file-truncated")]
)
def test_a_lost_file_matters_only_to_the_keys_in_it(tmp_path, size, code):
    state = {"a": torch.ones(2), "b": torch.ones(2)}
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False)
    shards = saved(state, tmp_path, storage_writer=writer).shards
    file = tmp_path / shards.file[shards.key == "b"].item()
    file.unlink() if size is None else file.write_bytes(file.read_bytes()[:size])
    ckpt = di.open(tmp_path)
    report = ckpt.preflight(state)
    assert report.findings[["code", "key", "file"]].to_numpy().tolist() == [[code, "b", file.name]]
    assert report.keys.loads.tolist() == [True, False]
    assert load(state, ckpt)
    assert ckpt.preflight({"a": state["a"]}).ok and load({"a": state["a"]}, ckpt) is None


def test_a_chunk_without_a_storage_entry(tmp_path):
    state = {"w": torch.ones(2)}
    file = corpus.save(state, tmp_path) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.storage_data.clear()
    file.write_bytes(pickle.dumps(metadata))
    assert codes(di.open(tmp_path).preflight(state)) == {"no-storage-entry"}
    assert "KeyError" in load(state, di.open(tmp_path))


def test_a_damaged_object(tmp_path):
    saved({"seen": [1, 2]}, tmp_path)
    file = tmp_path / "__0_0.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    assert codes(di.open(tmp_path).preflight({"seen": []})) == {"object-unreadable"}
    assert load({"seen": []}, di.open(tmp_path))


def test_classes_are_looked_for_but_never_imported(tmp_path, monkeypatch):
    package = tmp_path / "site" / "some_trainer"
    (package / "state").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "state" / "cursor.py").write_text("class Cursor: pass\n")
    monkeypatch.syspath_prepend(package.parent)
    from some_trainer.state.cursor import Cursor

    file = corpus.save({"cursor": [Cursor()]}, tmp_path / "ckpt") / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.extra = Cursor()
    file.write_bytes(pickle.dumps(metadata))
    for name in ("some_trainer", "some_trainer.state", "some_trainer.state.cursor"):
        del sys.modules[name]

    ckpt = di.open(file.parent)
    assert ckpt.preflight({"cursor": None}).findings.empty
    (package / "state" / "cursor.py").unlink()
    monkeypatch.syspath_prepend(package.parent)  # this clears the finders' caches
    findings = ckpt.preflight({"cursor": None}).findings
    assert findings.code.tolist() == ["module-missing"] * 2
    assert findings.message.str.contains("some_trainer.state.cursor.Cursor").all()
    assert "some_trainer" not in sys.modules


def test_tensor_values_are_not_read(tmp_path, monkeypatch):
    tied = torch.rand(2**19)
    target = {"a": torch.rand(2**19), "b": torch.rand(2**19), "embed": tied, "head": tied}
    ckpt = saved(target, tmp_path)
    ranges, read = [], LocalStore.read_ranges
    monkeypatch.setattr(LocalStore, "read_into", None)
    monkeypatch.setattr(
        LocalStore, "read_ranges", lambda *call: ranges.extend(call[2]) or read(*call)
    )
    assert ckpt.preflight(target).ok
    assert 0 < sum(length for _, length in ranges) < 10_000


def test_metadata_that_torch_cannot_unpickle_is_no_ok(tmp_path):
    metadata = corpus.save({"w": torch.ones(2)}, tmp_path) / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"torch.strided", b"torch.strieed"))
    report = di.open(tmp_path).preflight({"w": torch.zeros(2)})
    assert report.findings.code.tolist() == ["format-unloadable"]
