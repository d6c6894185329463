"""`SealingWriter` in one process: what it stores, measures and says."""

import io
import math
import os
import shutil
import warnings

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.compare.recorded import recorded_shards
from dcp_inspect.formats import seal_file
from dcp_inspect.training import data_file, host_memory
from dcp_inspect.training.statistics import measure_tensors
from tests import corpus

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SEAL = "dcp_inspect.seal.json"
DATA = "__0_0.distcp"


def save(state, path, **options):
    writer = di.SealingWriter(path)
    dcp.save(state, storage_writer=writer, **options)
    return writer


def codes(report):
    return report.findings.code.tolist()


def odd_tensors(device="cpu"):
    base = torch.randn(300, 70, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "plain": base,
        "transposed": base.t(),
        "strided": base[::7, 3],
        "one": base[5:6, 2],
        "expanded": base[0].expand(3, -1),
        "scalar": base[1, 1],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(base[:2].clone()),
        "conjugate": torch.complex(base[0], base[1]).conj(),
        "negated": torch.complex(base[0], base[1]).conj().imag,
        "bool": base > 0,
        "long": (base * 100).long(),
        **{name: base.to(getattr(torch, name)) for name in ("bfloat16", "half", "double")},
        "float8": base.to(torch.float8_e4m3fn),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_stock_torch_loads_it_and_it_is_sealed(device, in_pieces, tmp_path, monkeypatch):
    if in_pieces:
        for name in ("_PIECE_BYTES", "_COPY_AHEAD_BYTES", "_QUEUED_BYTES"):
            monkeypatch.setattr(host_memory, name, getattr(host_memory, name) // 2**11)
        monkeypatch.setattr(data_file, "_HELD_OBJECT_BYTES", 0)
    tensors = odd_tensors(device) | {"on_host": torch.ones(3)}
    save({"t": tensors, "step": 7, "note": "text"}, tmp_path)
    target = {key: torch.empty(t.shape, dtype=t.dtype) for key, t in tensors.items()}
    loaded = {"t": target, "step": 0, "note": ""}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert (loaded["step"], loaded["note"]) == (7, "text")
    for key, tensor in tensors.items():
        expected = tensor.detach().cpu().resolve_conj().resolve_neg()
        assert corpus.same_bits(target[key], expected.clone().contiguous()), key

    ckpt = di.open(tmp_path)
    report = ckpt.check(deep=True)
    assert codes(report) == [] and "every byte against the seal" in report.checked
    assert codes(ckpt.check()) == []
    # Sealing it by reading gives the same sums, and keeps the statistics.
    written = (tmp_path / SEAL).read_bytes()
    ckpt.seal()
    assert (tmp_path / SEAL).read_bytes() == written


def test_nothing_is_read_back(tmp_path, bytes_read):
    save({"w": torch.ones(100_000), "step": 1}, tmp_path)
    assert not bytes_read


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_statistics_are_torchs(device):
    tensors = odd_tensors(device)
    base = tensors["plain"]
    spoiled = base.clone()
    spoiled[0, :3], spoiled[-1, -2:], spoiled[150:200] = math.nan, -math.inf, 0
    tensors |= {"huge": base * 1e30, "tiny": base * 1e-30, "vast": base.double() * 1e300}
    tensors |= {"spoiled": spoiled, "lost": base * math.nan, "wide": base.repeat(40, 1)}
    del tensors["empty"]
    for (key, tensor), row in zip(
        tensors.items(), measure_tensors([*tensors.values()]), strict=True
    ):
        values = tensor.detach().cpu()
        values = values.abs().double() if values.is_complex() else values.double()
        finite = values[values.isfinite()].tolist() or [0.0]
        expected = (math.hypot(*finite), max(map(abs, finite)), min(finite))
        assert row.item()[:3] == pytest.approx(expected, rel=1e-6, abs=0), key
        counts = (values.isnan(), values.isinf(), values == 0)
        assert row.item()[3:] == tuple(int(mask.sum()) for mask in counts), key


class Tagged(torch.Tensor):
    pass


def test_a_subclass_is_stored_as_torch_stores_it(tmp_path):
    state = {
        "before": torch.ones(3),
        "w": torch.ones(9000).as_subclass(Tagged),
        "after": torch.ones(2),
    }
    save(state, tmp_path)
    target = {key: torch.zeros(value.shape) for key, value in state.items()}
    with torch.serialization.safe_globals([Tagged]):
        dcp.load(target, checkpoint_id=tmp_path)
    assert all(value.eq(1).all() for value in target.values())
    assert di.open(tmp_path).check().ok and di.open(tmp_path).check(deep=True).ok
    assert set(recorded_shards(di.open(tmp_path)._reader)) == {"before", "after"}
    (tmp_path / ".metadata").unlink()
    assert di.recover(tmp_path).read("after").tolist() == [1, 1]


@pytest.mark.parametrize(("value", "code"), [(math.nan, "nan-values"), (math.inf, "inf-values")])
def test_bad_values_are_saved_with_a_warning_and_a_verdict(value, code, tmp_path, bytes_read):
    weight = torch.ones(100, 1000)
    weight[3, 5] = value
    with pytest.warns(RuntimeWarning, match=r"'model\.head\.weight'.* rank 0"):
        writer = save({"model": {"head.weight": weight}}, tmp_path)
    verdict = writer.verdict()
    assert not verdict.ok and codes(verdict) == [code]
    assert bytes_read[DATA] <= 16 * 1024  # the sample
    assert corpus.same_bits(di.open(tmp_path).read("model.head.weight"), weight)


def test_a_warning_that_is_an_error_comes_after_the_save(tmp_path):
    with warnings.catch_warnings(), pytest.raises(dcp.CheckpointException):
        warnings.simplefilter("error", RuntimeWarning)
        save({"model": {"weight": torch.full((2, 2), math.nan)}}, tmp_path)
    assert di.open(tmp_path).read("model.weight").isnan().all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_mask_and_a_best_loss_may_be_infinite(tmp_path):
    mask = torch.full((4, 4), -math.inf).triu(1)
    state = {
        "model": {"weight": torch.ones(2, 2), "mask": mask},
        "best_loss": torch.tensor(math.inf),
    }
    assert save(state, tmp_path).verdict().ok


def test_no_verdict_is_ok_before_the_save_has_ended(tmp_path):
    writer = di.SealingWriter(tmp_path / "step")
    assert not writer.verdict().ok
    dcp.async_save({"w": torch.ones(2)}, storage_writer=writer).result()
    assert writer.verdict().ok
    os.truncate(tmp_path / "step" / DATA, 100)
    assert not writer.verdict().ok


def test_files_of_two_saves_do_not_mix(tmp_path):
    for step in (1, 2):
        save({"w": torch.full((9000,), float(step))}, tmp_path / str(step))
    shutil.copy(tmp_path / "1" / DATA, tmp_path / "2" / DATA)
    assert codes(di.open(tmp_path / "2").check()) == ["seal-mismatch"]
    with pytest.raises(di.DamageError):
        di.open(tmp_path / "2")["w"][:3]


def test_a_writer_is_reused_and_stock_torch_may_save_over_it(tmp_path):
    writer = di.SealingWriter(tmp_path / "unused")
    (tmp_path / "config.json").write_text("{}")
    for step in (1, 2):
        dcp.save({"w": torch.tensor(step)}, storage_writer=writer, checkpoint_id=tmp_path)
        assert di.open(tmp_path).read("w") == step and writer.verdict().ok
    assert set(os.listdir(tmp_path)) == {".metadata", SEAL, "__0_1.distcp", "config.json"}
    with pytest.warns(UserWarning, match="existing checkpoint"):
        dcp.save({"w": torch.tensor(3)}, checkpoint_id=tmp_path)
    report = di.open(tmp_path).check(deep=True)
    assert report.ok and "seal-stale" in codes(report)
    assert di.open(tmp_path).read("w") == 3


class OwnObjects(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        return value if isinstance(value, torch.Tensor) else io.BytesIO(value.encode())


def test_recover_knows_every_key_of_a_cut_file(tmp_path):
    """The tensors are alike in all but their values, and there is no other step to compare with."""
    state = {"a": {"x": torch.ones(999), "y": torch.zeros(999)}, "z": torch.ones(999) * 2}
    save({**state, "text": '"no zip"'}, tmp_path / "step", planner=OwnObjects())
    (tmp_path / "step" / ".metadata").unlink()
    assert di.recover(tmp_path / "step").check(deep=True).ok
    cut = tmp_path / "step" / DATA
    os.truncate(cut, cut.stat().st_size - 2000)
    ckpt = di.recover(tmp_path / "step")
    assert list(ckpt) == ["a.x", "a.y", "z", "text"]
    assert ckpt.check(deep=True).casualties.key.tolist() == ["z"]
    assert ckpt.read("text", raw=True) == b'"no zip"'
    path = ckpt.export(tmp_path / "saved", "dcp", keys=["a.*", "z"], salvage=True).path
    assert di.diff(path, di.open({"a": state["a"]})).equal


def test_seal_version_2_opens(tmp_path):
    fixture = corpus.DATA / "formats" / "seal_v2"
    ckpt = di.open(fixture)
    report = ckpt.check(deep=True)
    assert codes(report) == [] and "every byte against the seal" in report.checked
    assert seal_file.decode((fixture / SEAL).read_bytes()).ranks == 2
    top, bottom = recorded_shards(ckpt._reader)["model.weight"]
    assert (top.rank, top.min, top.max_abs, top.zeros) == (0, 0, 5, 1)
    assert (bottom.rank, bottom.norm) == (1, pytest.approx(math.hypot(*range(6, 12))))
    assert ckpt.layout("model.weight").evidence == "recorded"
    path = testing.copy(fixture, tmp_path / "killed")
    (path / ".metadata").unlink()
    assert di.diff(di.recover(path), ckpt).equal


def test_any_fsspec_filesystem_will_do(tmp_path):
    url = f"memory://{tmp_path.name}/step"
    for step in (1, 2):
        assert save({"w": torch.full((3,), float(step))}, url).verdict().ok
    assert di.open(url).read("w").tolist() == [2, 2, 2]
    memory = fsspec.filesystem("memory")
    assert len(memory.find(url)) == 3
    memory.rm(url, recursive=True)
