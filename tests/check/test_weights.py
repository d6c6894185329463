"""Weights that are named but have no values, and tensors that only look like that."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import dcp_inspect as di
from tests.reading import dialects

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def tensors(**shapes):
    return {key.replace("__", "."): torch.ones(shape) for key, shape in shapes.items()}


def saved(state, kind, folder):
    path = folder / {"dcp": "ckpt", "torch": "model.pt", "safetensors": "model.safetensors"}[kind]
    if kind == "dcp":
        dcp.save(state, checkpoint_id=path)
    else:
        (torch.save if kind == "torch" else save_file)(state, path)
    return di.open(path)


@pytest.mark.parametrize("kind", ["dcp", "torch", "safetensors"])
def test_ungathered_parameters_fail_a_check_and_an_export(kind, tmp_path, tmp_path_factory):
    state = tensors(fc__weight=0, fc__bias=0, fc__gain=0, norm__weight=4, fc___extra_state=0)
    ckpt, out = saved(state, kind, tmp_path), tmp_path_factory.mktemp("out") / "out.safetensors"
    report = ckpt.check()
    assert list(report.findings.code) == ["weights-without-values"] and not report.ok
    assert set(report.casualties.key) == {"fc.weight", "fc.bias", "fc.gain"}
    for source in (ckpt, di.open(ckpt.state_dict(lazy=True))):
        with pytest.raises(di.DamageError) as caught:
            source.export(out)
        assert caught.value.code == "weights-without-values"
    ckpt.export(out, salvage=True)
    assert set(load_file(out)) == {"norm.weight", "fc._extra_state"}


def test_parameters_of_any_name_count_where_most_are_empty(tmp_path):
    state = tensors(model__w1=0, model__w2=0, model__mask=3)
    assert set(saved(state, "torch", tmp_path).check().casualties.key) == {"model.w1", "model.w2"}


@pytest.mark.parametrize(
    "shapes",
    [
        {"a__up__weight": (0, 4), "a__up__bias": 0, "a__norm__weight": 0},
        {"bn__weight": 0, "bn__bias": 0, "bn__running_mean": 0},
        {"fc__weight": (4, 4), "fc__bias": 0},
        {"fc__weight": 0, "fc__qweight": (4, 4)},
        {"queue": 0, "fc__observer__min_val": 0},
        {"optim__state__fc__weight": 0},
    ],
    ids=["pruned", "no channels", "no bias", "quantized", "buffers", "optimizer"],
)
def test_tensors_that_are_empty_on_purpose_are_no_damage(shapes, tmp_path):
    assert saved(tensors(head__weight=(2, 4), **shapes), "torch", tmp_path).check().ok


@pytest.mark.parametrize("place", ["final/global_step3", "checkpoint-3/global_step3"])
def test_the_fix_names_a_checkpoint_nearby_that_has_the_values(place, tmp_path):
    source = di.open(dialects.path("deepspeed_zero3"))
    names = [key.removeprefix("model.") for key in source.tensors.key if key.startswith("model.")]
    shutil.copytree(source.path, tmp_path / place)
    final = tmp_path / "final"
    final.mkdir(exist_ok=True)
    (fix,) = saved(dict.fromkeys(names, torch.empty(0)), "torch", final).check().findings.fix
    assert place in fix
    (fix,) = saved(tensors(other__weight=0), "torch", final).check().findings.fix
    assert place not in fix


def test_flat_parameters_are_not_taken_for_weights(tmp_path, tmp_path_factory):
    ckpt = saved(tensors(model___flat_param=8, model__block___flat_param=6), "dcp", tmp_path)
    out, report = tmp_path_factory.mktemp("out"), ckpt.check()
    assert report.ok and list(report.findings.code) == ["flat-parameters"]
    assert "FSDP1" in ckpt.summary().to_dict()["parallelism"]
    for name in ("all.safetensors", "all.pt"):
        with pytest.raises(di.UnsupportedError, match="_flat_param"):
            ckpt.export(out / name)
    by_name = ckpt.export(out / "one.safetensors", keys="model._flat_param")
    for written in (by_name, ckpt.export(out / "dcp", "dcp")):
        assert "flat-parameters" in list(written.findings.code)
