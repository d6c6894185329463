"""Simulated saves and loads against real ones. `at_length.py` does the same for many more."""

from functools import partial

import pytest
import torch

import dcp_inspect as di
from tests import versions
from tests.simulation import jobs

JOBS = [
    jobs.Job(
        {"pp": 2, "dp": 2}, stages=(2, 1), rows=3, experts=2, optimizer=True, ranked_keys=True
    ),
    jobs.Job({"replicate": 2, "dp": 2}, rows=1, columns=5, dtype=torch.bfloat16),
    jobs.Job({"dp": 2, "tp": 2}, rows=6, columns=3, optimizer=True),
]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    versions.skip_on_torch_2_6("cannot cut uneven strided shards")
    folder = tmp_path_factory.mktemp("real")
    di.launch(jobs.save_each, 4, args=(JOBS, folder), device="cpu")
    return folder


@pytest.mark.parametrize("number", range(len(JOBS)))
def test_every_item_has_the_writer_and_the_place_of_a_real_save(saves, number):
    job, saved = di.simulate(JOBS[number], JOBS[number].mesh), di.open(saves / str(number))
    assert jobs.differences(job.checkpoint, saved) == []
    assert job.ok and job.ranks.was_run.all()
    assert job.ranks.file_bytes.tolist() == saved.ranks.file_length.tolist()
    facts = [ckpt.summary().to_dict() for ckpt in (job.checkpoint, saved)]
    assert [one["files"] for one in facts] == [5, 5]
    assert facts[0]["imbalance"] == facts[1]["imbalance"]
    stock_size = facts[1]["metadata_size"] - len(saved._index.recorded)
    assert facts[0]["metadata_size"] == pytest.approx(stock_size, rel=0.1, abs=500)
    if number == 0:  # no stage takes the others' keys for unread
        report = saved.preflight(job)
        assert report.findings.empty and set(report.keys.status) == {"ok"}
        assert sorted(report.keys.key) == sorted(saved.keys())


def test_the_ranks_that_fail_are_those_of_a_real_load_and_padding_cures_them(tmp_path):
    versions.skip_on_torch_2_6("cannot cut uneven strided shards")
    mesh = {"dp": 3, "tp": 2}
    ckpt = di.open(jobs.saved_layer(7, tmp_path))
    uneven, padded = (di.simulate(partial(jobs.counting_layer, rows, 2), mesh) for rows in (7, 8))
    report = ckpt.preflight(uneven)
    assert not uneven.ok and "from 7 to 8" in report.findings.fix[0]
    assert "from 7 to 8" in ckpt.plan_load(uneven).summary().warnings[0]
    assert padded.ok and di.open(jobs.saved_layer(8, tmp_path)).preflight(padded).ok

    def load():
        return [jobs.loads_wrongly(mesh, rows, tmp_path / str(rows)) for rows in (7, 8)]

    real = di.launch(load, 6, device="cpu")
    assert report.failing_ranks == tuple(rank for rank in range(6) if real[rank][0]) != ()
    assert not any(fails for _, fails in real)
