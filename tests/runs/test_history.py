import json
import math
import shutil
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import pandas as pd
import pytest
import torch

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.cli import main
from dcp_inspect.storage.store import LocalStore
from tests import corpus
from tests.runs import training
from tests.values.tiling import noise, rank_local, tiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")


def trained(folder, fault=None, **options):
    return di.history(training.train(folder, fault, at=45, steps=70, **options))


HEALTHY = {
    "cosine": {},
    "steps": {"schedule": "steps", "beta2": 0.999, "seed": 1},
    "zero head": {"build": training.with_zero_head, "sgd": True, "lr": 0.1},
    "bfloat16": {"build": training.in_bfloat16},
    "batch norm": {"build": training.with_batch_norm},
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_run_has_no_anomaly(tmp_path, kind):
    history = trained(tmp_path, **HEALTHY[kind])
    assert history.anomalies.empty and repr(history).startswith("NO ANOMALY FOUND in 7 steps")


@pytest.mark.parametrize(
    ("fault", "step", "first", "measure"),
    [
        ("bad batch", 50, "exp_avg_sq", "max_abs"),
        ("wrong learning rate", 50, "param_groups.0.lr", "value"),
        ("reset moments", 50, ".step", "value"),
        ("bad gradient", 50, "layers.2.up.weight.exp_avg_sq", "max_abs"),
        ("frozen layer", 60, "model.layers.1.", "change"),
    ],
)
def test_what_moved_first_in_a_real_run(tmp_path, fault, step, first, measure):
    found = trained(tmp_path, fault).anomalies
    top = found.iloc[0]
    assert (top["step"], top["measure"]) == (step, measure) and first in top["key"]
    if fault == "bad gradient":
        assert found["key"].str.contains("layers.2.up").all() and top["rank"] == 3


def state(step):
    weights = {
        f"layers.{n}.w": noise(8, 8, seed=n) + noise(8, 8, seed=9) * step / 1e3 for n in range(4)
    }
    moments = {key: {"exp_avg_sq": noise(8, 8, seed=step).abs()} for key in weights}
    optim = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(weights)}]}
    return {"model": weights, "optim": optim, "rng": torch.full((8,), 255, dtype=torch.uint8)}


def run_of(folder, edit=lambda step, state: None, steps=(10, 20, 30, 40, 50)):
    for step in steps:
        edit(step, saved := state(step))
        testing.healthy(folder / f"step-{step}", saved, ranks=4)
    return di.history(folder)


def first_of(history):
    return history.anomalies[["step", "key", "rank", "measure"]].iloc[0].tolist()


MOMENT = "optim.state.layers.2.w.exp_avg_sq"


def spike(step, state, at=40):
    state["optim"]["state"]["layers.2.w"]["exp_avg_sq"][2:4] *= 1e6 if step >= at else 1


@pytest.mark.parametrize("at", [20, 50])
def test_a_planted_jump_is_the_only_anomaly(tmp_path, at):
    history = run_of(tmp_path, lambda step, state: spike(step, state, at))
    assert first_of(history)[:3] == [at, MOMENT, 1] and len(history.anomalies) == 1
    assert repr(history).startswith(f"FIRST ANOMALY at step {at}: '{MOMENT}' grew")


def test_faults_of_one_rank(tmp_path):
    def edit(step, saved):
        weights = saved["model"]
        if step >= 30:
            weights["layers.0.w"][6:] = state(20)["model"]["layers.0.w"][6:]
        if step >= 40:
            saved["optim"]["state"]["layers.2.w"]["exp_avg_sq"][:2] = 0
            weights["layers.1.w"][4, 0] = math.nan

    found = run_of(tmp_path, edit).anomalies[["step", "key", "rank", "measure"]]
    assert found.values.tolist() == [
        [30, "model.layers.0.w", 3, "change"],
        [40, "model.layers.1.w", 2, "nan"],
        [40, MOMENT, 0, "norm"],
    ]


def test_weights_that_never_moved_while_the_optimizer_did(tmp_path):
    history = run_of(tmp_path, lambda _, saved: saved.update(model=state(0)["model"]))
    assert history.anomalies["step"].tolist() == [20] * 4 and "stopped changing" in repr(history)


@pytest.mark.parametrize(
    ("rates", "step"),
    [
        ((1, 2, 3, 2.5, 1, 0), None),
        ((1, 1, 0.1, 0.1, 0.01), None),
        ((3, 3, 3, 3, 0), None),
        ((1, 1, 1, 5, 5), 40),
        ((5, 4, 3, 0.1, 1), 40),
        ((10, 9, 8, 0.7, 0.6), 40),
    ],
)
def test_learning_rates_that_are_planned_and_not(tmp_path, rates, step):
    for at, rate in enumerate(rates, 1):
        corpus.save({"groups": ({"lr": rate},)}, tmp_path / f"step-{at}0")
    history = di.history(tmp_path)
    assert history.scalars["value"].tolist() == list(rates)
    assert history.anomalies["step"].tolist() == [step] * bool(step)


def test_steps_of_other_meshes_dtypes_and_keys_against_torch(tmp_path):
    a, b, c = noise(12, 12), noise(12, 12, seed=1).bfloat16(), noise(12, 12, seed=2)
    tiled(tmp_path / "step-1", {"model.w": a, "model.old": a}, (3,))
    tiled(
        tmp_path / "step-2", {"model._orig_mod.w": b, "model.old": a[:2]}, (2, 2), transposed=True
    )
    di.open({"model.w": c}).export(tmp_path / "step-3" / "model.safetensors", "safetensors")
    rows = di.history(tmp_path).tensors
    assert rows["change"][rows["key"] == "model.old"].isna().all()
    rows, values = rows[rows["key"].str.endswith(".w")], [t.double() for t in (a, b, c)]
    changes = [float((y - x).norm() / x.norm()) for x, y in pairwise(values)]
    assert rows["change"].tolist() == pytest.approx([math.nan, *changes], nan_ok=True)
    assert rows["norm"].tolist() == pytest.approx([float(t.norm()) for t in values])
    assert rows["max_abs"].tolist() == [float(t.abs().max()) for t in values]


def test_damaged_steps_are_told_and_stop_nothing(tmp_path):
    run_of(run := tmp_path / "run", spike)
    shutil.move(run / "step-20", tmp_path / "sound")
    testing.flip_bit(tmp_path / "sound", run / "step-20", "model.layers.0.w")
    (run / "step-45").mkdir()
    history = di.history(run)
    statuses = ["ok", "damaged", "ok", "unsound", "unfinished", "unsound"]
    assert history.steps["status"].tolist() == statuses
    rows = history.tensors.query("key == 'model.layers.0.w'")
    assert rows["change"].notna().tolist() == [False, False, True, True, True]
    assert first_of(history)[:2] == [40, MOMENT] and "2 checkpoints could not" in repr(history)


def test_a_damaged_step_hides_no_spike_in_the_next(tmp_path):
    def edit(step, saved):
        saved["model"]["layers.1.w"] += noise(8, 8, seed=7) * 0.07 * (step >= 70)
        del saved["optim"]["param_groups"]  # so that no learning rate tells the pace

    run_of(tmp_path, edit, steps=range(10, 80, 10))
    (tmp_path / "step-60" / "__0_0.distcp").unlink()
    assert first_of(di.history(tmp_path))[:2] == [70, "model.layers.1.w"]


def test_the_copy_of_one_rank(tmp_path):
    for step in (1, 2):
        copies = [{"model.w": noise(64) * (1e5 if (step, r) == (2, 1) else step)} for r in range(3)]
        rank_local(tmp_path / "ckpt", copies)
        (tmp_path / "run").mkdir(exist_ok=True)
        shutil.move(tmp_path / "ckpt", tmp_path / "run" / f"step-{step}")
        for rank in range(3):
            shutil.rmtree(tmp_path / f"ckpt-rank{rank}")
    assert first_of(di.history(tmp_path / "run"))[:3] == [2, "model.w", 1]


def test_each_step_is_read_at_most_twice(tmp_path, monkeypatch):
    for step in (1, 2, 3):
        tiled(tmp_path / f"step-{step}", {"w": noise(2, 300_000, seed=step)}, (2,))
    plain, lengths = LocalStore.read_into, []
    monkeypatch.setattr(LocalStore, "read_into", lambda *a: lengths.append(len(a[3])) or plain(*a))
    di.history(tmp_path)
    assert sum(lengths) == pytest.approx(5 * 2_400_000, rel=0.02)


def test_processes_keys_plots_and_the_command(tmp_path, capsys):
    history = run_of(run := tmp_path / "run", spike)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pd.testing.assert_frame_equal(di.history(run, executor=pool).tensors, history.tensors)
    chosen = di.history(run, "model.*")
    assert set(chosen.tensors["role"]) == {"model"} and chosen.anomalies.empty
    assert set(chosen.scalars["key"]) == {"optim.param_groups.0.lr"}
    for measure in ("change", "norm"):
        titles = [ax.get_title("left") for ax in history.plot(measure).axes]
        assert list(filter(None, titles)) == ["model", "optimizer", "learning rate"]
    with pytest.raises(di.CheckpointError, match="`measure` is one of"):
        history.plot("std")
    assert main(["history", str(run), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["anomalies"][0]["key"] == MOMENT
    assert main(["history", str(run), "--keys", "model.*"]) == 0
    shutil.copytree(run / "step-10", tmp_path / "other" / "step-10")
    with pytest.raises(di.CheckpointError, match="several runs"):
        di.history(tmp_path)


@pytest.mark.parametrize("saved", [{"w": noise(4)}, {"n": 1}], ids=["one tensor", "no tensor"])
def test_a_single_step(tmp_path, saved):
    history = di.history(corpus.save(saved, tmp_path / "ckpt"))
    assert history.anomalies.empty and history.plot()._repr_png_()
    assert history.to_html(tmp_path / "page.html").stat().st_size
    assert (history.explore().viewer is None) == ("n" in saved)


def test_the_padding_of_megatrons_buckets_is_no_anomaly(tmp_path):
    for name in ("iter_0000001", "iter_0000002"):
        shutil.copytree(corpus.DATA / "formats" / "megatron_buckets", tmp_path / name)
    rows, stats = di.history(tmp_path).tensors, di.open(tmp_path / name).stats().set_index("key")
    assert not rows["nan"].any()
    assert rows["norm"].tolist() == pytest.approx(stats["norm"][rows["key"]].tolist())


def test_the_map_follows_a_key_chosen_in_the_viewer(tmp_path):
    widget = run_of(tmp_path, spike).explore()
    widget.viewer.key = "model.layers.0.w"
    assert (widget.step, widget.key) == (40, "model.layers.0.w")
