"""Deep check, stats, diff and export give the same on a real Dask cluster as on threads."""

import os
import pickle
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from distributed import Client, LocalCluster

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.tasks import run_tasks
from tests import corpus


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, processes=True, **options) as cluster, Client(cluster) as made:
        yield made


def die_once(marker, function, task):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return function(task)
    os._exit(1)


class Watched(Executor):
    """Notes the size of each task. With a marker, the first worker to get a task dies."""

    def __init__(self, inner, marker=None):
        self.inner, self.marker, self.sizes = inner, marker, []

    def submit(self, function, task):
        self.sizes.append(len(pickle.dumps((function, task))))
        if self.marker:
            return self.inner.submit(die_once, self.marker, function, task)
        return self.inner.submit(function, task)


def everything(folder, out, executor):
    ckpt = di.open(corpus.path("fsdp2_tp_2x2"))
    out.mkdir()
    ckpt.export(out / "weights.safetensors", executor=executor)
    ckpt.export(out / "dcp", "dcp", executor=executor)
    difference = di.diff(ckpt, corpus.path("hsdp_2x2"), executor=executor)
    frames = [
        di.open(folder).check(deep=True, executor=executor).findings,
        ckpt.stats(executor=executor),
        ckpt.stats(by="shard", executor=executor),
        difference.keys,
        difference.shards,
    ]
    files = [file for file in out.rglob("*") if file.suffix in (".distcp", ".safetensors")]
    return frames, {file.relative_to(out): file.read_bytes() for file in files}


@pytest.mark.parametrize("worker_dies", [False, True])
def test_results_are_identical_on_dask(client, tmp_path, worker_dies):
    damaged = corpus.copy("fsdp2_adamw", tmp_path)
    data = bytearray((damaged / "__2_0.distcp").read_bytes())
    data[20_000:24_096] = bytes(4096)
    (damaged / "__2_0.distcp").write_bytes(data)
    executor = Watched(client.get_executor(), tmp_path / "died" if worker_dies else None)

    frames, files = everything(damaged, tmp_path / "threads", None)
    dask_frames, dask_files = everything(damaged, tmp_path / "dask", executor)

    assert "error" in set(frames[0].severity)
    assert all(left.equals(right) for left, right in zip(frames, dask_frames, strict=True))
    assert files == dask_files and len(files) > 1
    assert len(executor.sizes) >= 6 and max(executor.sizes) < 200_000
    assert (tmp_path / "died").exists() == worker_dies


def test_an_edit_runs_on_dask(client, tmp_path):
    def edited(state):
        q, k = (state[f"model.layers.0.attn.{name}.weight"] for name in ("wq", "wk"))
        return {"fused": torch.cat([q, k]).T.half(), "centred": q - k.amax(0) * torch.ones(1)}

    ckpt, executor = di.sample(), client.get_executor()
    edit, eager = di.open(edited(ckpt.state_dict(flat=True, lazy=True))), ckpt.state_dict(flat=True)
    exported = edit.export(tmp_path / "out", "dcp", executor=executor).path
    assert di.diff(exported, edited(eager), executor=executor).equal
    assert edit.stats(executor=executor).equals(edit.stats())
    damaged = testing.flip_bit(ckpt, tmp_path / "bad", key="model.layers.0.attn.wk.weight")
    with pytest.raises(di.DamageError, match="CRC"):
        bad = di.open(edited(di.open(damaged).state_dict(flat=True, lazy=True)))
        bad.export(tmp_path / "no", keys="centred", executor=executor)


def test_a_pool_that_cannot_redo_a_task_is_not_damage(tmp_path):
    ckpt = di.open(corpus.save({"w": torch.ones(3)}, tmp_path / "ckpt"))
    with (
        ProcessPoolExecutor(1, get_context("fork")) as pool,
        pytest.raises(di.CheckpointError, match="lost a worker"),
    ):
        ckpt.check(deep=True, executor=Watched(pool, tmp_path / "died"))


def test_a_client_in_place_of_its_executor_is_explained(client):
    with pytest.raises(di.CheckpointError, match=r"client\.get_executor\(\)"):
        di.sample().check(deep=True, executor=client)


def test_bytes_in_flight_are_bounded_and_answers_keep_their_order():
    answers = []
    with ThreadPoolExecutor(4) as pool:
        watched = Watched(pool)
        for answer in run_tasks(str, range(50), lambda _: 10, watched, max_bytes=30):
            assert len(watched.sizes) - len(answers) <= 3
            answers.append(answer)
    assert answers == [str(number) for number in range(50)]
