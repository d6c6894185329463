import math
import pickle
import shutil

import fsspec
import pandas as pd
import pytest
import torch

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.errors import StorageError
from dcp_inspect.storage.store import LocalStore
from tests import corpus
from tests.values.tiling import noise, tiled

WEIGHT = "model.weight"


def state(step, weights_of=None):
    weights = {
        "weight": noise(8, 4, seed=weights_of or step),
        "bias": noise(8) + (weights_of or step),
    }
    return {"model": weights, "optim": {"exp_avg": noise(8, seed=step)}, "step": step}


def saved(run, name, step, **options):
    return testing.healthy(run / name, state(step, **options), ranks=2)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("sound"), "ckpt", 1)


@pytest.mark.parametrize(
    "scheme",
    [
        "step-{}",
        "step_{}/dcp",
        "iter_{:07}",
        "checkpoint-{}",
        "global_step{}",
        "epoch=1-step={}.ckpt",
        "val_loss=0.25-step={}-consumed_samples=640.0/weights",
        "{}",
        "llama3-8b/checkpoints/{}",
        "ep0-ba{}",
        "{}_steps",
        "gpt2_{}",
        "tuned_from_step5000/checkpoint-{}",
        "checkpoint_{}/pytorch_model_fsdp_0",
    ],
)
def test_steps_are_in_numeric_order(tmp_path, sound, scheme):
    for step in (100, 9, 20):
        shutil.copytree(sound, tmp_path / scheme.format(step))
    run = di.scan(tmp_path)
    assert run["step"].tolist() == [9, 20, 100] and run["ok"].all()
    assert run.newest_sound == run["path"].iloc[-1] == str(tmp_path / scheme.format(100))
    assert run["nbytes"].tolist() == [sum(file.stat().st_size for file in sound.iterdir())] * 3


def test_broken_and_unfinished_steps_are_rows(tmp_path, sound):
    testing.copy(sound, tmp_path / "step-1")
    testing.flip_bit(sound, tmp_path / "step-2", WEIGHT)
    testing.delete_file(sound, tmp_path / "step-3", "__1_0.distcp")
    testing.truncate_file(sound, tmp_path / "step-4", ".metadata")
    testing.delete_file(sound, tmp_path / "step-5", ".metadata")
    (tmp_path / "step-6").mkdir()
    (tmp_path / "logs").mkdir()
    (tmp_path / "latest").symlink_to("step-5")
    run = di.scan(tmp_path)
    assert run["status"].tolist() == ["ok", *["damaged"] * 3, "unfinished", "unfinished"]
    assert run["ok"].tolist() == [True, *[False] * 5]
    assert run["examined"].tolist() == ["full", "full", *["listing"] * 4]
    assert "__1_0.distcp" in run["detail"][2] and "is empty" in run["detail"][5]
    assert run.newest_sound == str(tmp_path / "step-1")
    assert run.skipped["step"].tolist() == [6, 5, 4, 3, 2]
    assert repr(run).startswith("Newest sound: 'step-1' (step 1), read in full")
    assert di.scan(tmp_path / "step-3").newest_sound is None


def test_a_step_is_sound_only_with_all_of_its_parts(tmp_path):
    for step in (1, 2, 3, 4):
        shutil.copytree(corpus.path("accelerate_fsdp2"), tmp_path / f"checkpoint-{step}")
    shutil.rmtree(tmp_path / "checkpoint-1/optimizer_0")
    (tmp_path / "checkpoint-3/optimizer_0/__0_0.distcp").unlink()
    shutil.rmtree(tmp_path / "checkpoint-4/optimizer_0")
    run = di.scan(tmp_path, keys=["model.*", "optimizer.*"])
    assert run["step"].tolist() == [1, 2, 2, 3, 3, 4, 4]
    assert run["name"][~run["ok"]].tolist() == [f"checkpoint-{n}/optimizer_0" for n in (3, 4)]
    assert run.newest_sound == str(tmp_path / "checkpoint-2")
    one = di.scan(tmp_path / "checkpoint-2")
    assert one["step"].tolist() == [2, 2] and one.newest_sound == run.newest_sound


def test_following_a_nan(tmp_path):
    run = tmp_path / "run"
    saved(run, "step-1", 1), saved(run, "step-2", 2)
    testing.set_values(saved(tmp_path, "clean", 3), run / "step-3", WEIGHT, math.nan, (5, 1))
    assert di.scan(run)["ok"].tolist() == [True, True, False]
    found = di.scan(run, keys="model.*", stats=["norm", "nan"])
    assert found["nan"].tolist() == [0, 0, 1] and found["status"].tolist() == ["ok", "ok", "nan"]
    together = torch.cat([tensor.flatten() for tensor in state(2)["model"].values()])
    assert found["norm"][1] == pytest.approx(float(together.double().norm()))
    assert found.newest_sound == str(run / "step-2")
    assert "at [5, 1], written by rank 1" in found["detail"][2]
    by_key = found.stats.pivot(index="step", columns="key", values="nan")
    assert by_key.loc[3].to_dict() == {WEIGHT: 1, "model.bias": 0}
    assert len(di.scan(run, stats="max").stats) == 9
    with pytest.raises(di.CheckpointError, match="No key matches"):
        di.scan(run, keys=["model.*", "modle.*"])
    with pytest.raises(di.CheckpointError, match="`stats` takes"):
        di.scan(run, stats="model.*")


def test_weights_that_did_not_change(tmp_path):
    saved(tmp_path, "step-1", 1), saved(tmp_path, "step-2", 2)
    saved(tmp_path, "step-3", 3, weights_of=2)
    weights = {f"model.{name}": tensor for name, tensor in state(2)["model"].items()}
    tiled(tmp_path / "step-4", weights, (3, 2))
    weights[WEIGHT][-1, -1] += 1
    tiled(tmp_path / "step-5", weights, (2,), transposed=True)
    assert di.scan(tmp_path)["unchanged"].isna().tolist() == [True] * 2 + [False] * 3
    run = di.scan(tmp_path, deep=True)
    assert run["unchanged"].tolist() == [pd.NA, 0, 2, 2, 1]
    stale = run.findings.query("code == 'weights-unchanged'")
    assert stale["step"].tolist() == [3, 4] and "since step 2" in repr(run)


def test_a_failing_mount_is_no_damage(tmp_path, sound, monkeypatch):
    testing.copy(sound, tmp_path / "step-1")
    monkeypatch.setattr(LocalStore, "read_ranges", lambda *_: raise_(StorageError("Stale handle")))
    with pytest.raises(StorageError):
        di.scan(tmp_path)


def raise_(error):
    raise error


def test_one_checkpoint_and_names_without_steps(tmp_path, sound):
    one = di.scan(testing.copy(sound, tmp_path / "step_7" / "dcp"))
    assert one[["name", "step", "ok"]].values.tolist() == [[".", 7, True]]
    testing.copy(sound, tmp_path / "final")
    run = di.scan(tmp_path)
    assert run["step"].tolist() == [7, pd.NA] and run.newest_sound == one.newest_sound
    assert any("'final'" in phrase for phrase in run.not_checked)
    assert len(di.scan(corpus.path("hf_consolidated"))) == 1


def test_a_job_number_is_no_step(tmp_path, sound):
    for name in ("4711/step-9", "4711/final"):
        testing.copy(sound, tmp_path / name)
    assert di.scan(tmp_path)["step"].tolist() == [9, pd.NA]


def test_a_step_that_cannot_be_opened_as_one_checkpoint_is_a_row(tmp_path, sound):
    shutil.copytree(sound, tmp_path / "step-1")
    (tmp_path / "step-2").mkdir()
    for name in ("model", "ema"):
        (tmp_path / f"step-2/{name}.safetensors.index.json").write_text('{"weight_map": {}}')
    assert di.scan(tmp_path).status.tolist() == ["ok", "unsupported"]


def test_a_url(sound):
    memory = fsspec.filesystem("memory")
    for step in (2, 10):
        memory.pipe({f"/scanned/step-{step}/{f.name}": f.read_bytes() for f in sound.iterdir()})
    run = di.scan("memory://scanned/")
    assert run["name"].tolist() == ["step-2", "step-10"] and run["unchanged"][1] == 2
    assert di.open(run.newest_sound).read("step") == 1
    memory.rm("/scanned", recursive=True)


def test_nothing_to_scan(tmp_path, sound):
    for path, told in ((tmp_path, "no checkpoint"), (tmp_path / "x", "does not exist")):
        with pytest.raises(FileNotFoundError, match=told):
            di.scan(path)
    with pytest.raises(di.CheckpointError, match="is a file"):
        di.scan(sound / ".metadata")


def test_it_is_an_ordinary_frame(tmp_path, sound):
    testing.copy(sound, tmp_path / "<i>step-1")
    run = di.scan(tmp_path)
    derived = run[run.ok], run[["step"]], run.head(), run.copy(), run.sort_values("step")
    for frame in (*derived, pd.concat([run, run]), run.merge(run, on="step"), run.T):
        assert type(frame) is pd.DataFrame
    assert pickle.loads(pickle.dumps(run)).newest_sound == run.newest_sound
    run["mine"] = 1
    del run["nbytes"], run["path"]
    assert "mine" in repr(run) and "&lt;i&gt;" in run._repr_html_()


@pytest.mark.parametrize(
    ("older", "newer", "steps"),
    [
        ("step_900", "step_1.5k", [900, 1500]),
        ("epoch_1_step_500", "epoch_2_step_10", [500, 10]),
        ("llama-100-loss0.93", "llama-200-loss0.41", [100, 200]),
        ("100_bf16", "200_bf16", [100, 200]),
        ("step-20240531", "step-20240601", [20240531, 20240601]),
        ("2024-05-31_23-10-59", "checkpoint_2024-06-01", []),
        ("20240531_235959", "20240601_000100", []),
    ],
)
def test_other_numbers_in_a_name(tmp_path, sound, older, newer, steps):
    for name in (older, newer):
        shutil.copytree(sound, tmp_path / name, copy_function=shutil.copyfile)
    run = di.scan(tmp_path)
    assert run.step.dropna().tolist() == steps and run.name.tolist() == [older, newer]


def test_a_checkpoint_in_the_folder_of_another_is_a_part_of_its_step(tmp_path, sound):
    for name in ("step-1", "step-1/optimizer_0", "step-2", "step-2/optimizer_0"):
        shutil.copytree(sound, tmp_path / name)
    (tmp_path / "step-2/optimizer_0/__0_0.distcp").unlink()
    assert di.scan(tmp_path).newest_sound == str(tmp_path / "step-1")
    assert any("'optimizer_0'" in text for text in di.open(tmp_path / "step-2").check().not_checked)
    assert len(di.scan(corpus.path("hf_consolidated"))) == 1


def test_an_occasional_export_is_not_due_at_every_step(tmp_path, sound):
    for name in ("step-1/dcp", "step-1/hf", "step-2/dcp"):
        shutil.copytree(sound, tmp_path / name)
    assert di.scan(tmp_path).newest_sound == str(tmp_path / "step-2/dcp")


def test_a_salvage_among_the_steps_is_flagged(tmp_path):
    testing.healthy(tmp_path / "run/step-1")
    later = testing.healthy(tmp_path / "later", step=2)
    damaged = di.open(testing.drop_chunk(later, tmp_path / "damaged", "model.embed.weight"))
    report = damaged.export(tmp_path / "run/step-2", "dcp", salvage=True)
    assert repr(report).startswith("INCOMPLETE") and "model tensors" in repr(report)
    assert di.scan(tmp_path / "run").codes.tolist() == [(), ("part-missing",)]
