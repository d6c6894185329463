"""Suspicions, and the innocent checkpoints that must not raise them."""

import os

import pytest
import torch

from dcp_inspect import testing
from dcp_inspect.check.suspicions import written_after_a_pause
from tests import corpus
from tests.check.reports import check, codes, the, where

GB, HOUR = 10**9, 3600


def test_a_killed_overwrite_shows_in_the_times_and_the_steps(step10, step20, new):
    path = testing.overwrite(step10, new(), step20, killed_after=[1])
    finding = the(check(path), "overwrite-suspected")
    assert where(finding) == ("warning", None, "__1_0.distcp", 1)
    assert "60 minutes after" in finding["message"]
    for file in path.iterdir():
        os.utime(file, (1e9, 1e9))
    report = check(path, deep=True)
    assert report.ok
    assert codes(report) == ["steps-disagree"]
    assert where(the(report, "steps-disagree")) == ("warning", None, "__1_0.distcp", 1)
    assert "20 in '__1_0.distcp'" in the(report, "steps-disagree")["message"]


def test_a_finished_overwrite_is_clean_but_a_leftover_tmp_is_a_clue(step10, step20, new):
    path = testing.overwrite(step10, new(), step20)
    assert codes(check(path, deep=True)) == []
    (path / ".metadata.tmp").write_bytes(b"")
    assert codes(check(path)) == ["overwrite-suspected"]


def newer(metadata, data, sizes):
    files = {f"f{n}": pair for n, pair in enumerate(zip(data, sizes, strict=True))}
    found = written_after_a_pause({".metadata": (metadata, 10_000), **files}, ".metadata")
    return found and found[0]


@pytest.mark.parametrize(
    ("metadata", "data", "sizes"),
    [
        pytest.param(0, [0.01, 0.02, 0.03], [1000] * 3, id="checkout"),
        pytest.param(600, [0, 600, 1200, 1800], [GB] * 4, id="slow copy"),
        pytest.param(0, [0, 600], [50 * GB] * 2, id="slow copy of two large files"),
        pytest.param(0, [0, 600, 1200, 1800], [1000] * 4, id="throttled copy"),
        pytest.param(10, [0, 10, 1010, 1020], [1e6, 1e6, 1e8, 1e6], id="one larger file"),
        pytest.param(1, [0, 0, 1, 400, 401, 401], [20 * GB] * 6, id="upload in waves"),
        pytest.param(0, [HOUR, HOUR + 1, HOUR + 2], [1000] * 3, id="metadata uploaded first"),
        pytest.param(HOUR, [0, 1, 2], [1000] * 3, id="metadata uploaded last"),
        pytest.param(HOUR, [0, 1, HOUR - 1], [1000] * 3, id="a straggling rank"),
    ],
)
def test_copies_do_not_look_like_a_killed_overwrite(metadata, data, sizes):
    assert newer(metadata, data, sizes) is None


def test_killed_overwrites_at_any_scale():
    assert newer(1, [0, 120], [1000] * 2) == ["f1"]
    assert newer(100, [0, 60, 95, 1900, 1950], [8 * GB] * 5) == ["f3", "f4"]
    assert newer(0, [0.01, 0.02, HOUR], [1000] * 3) == ["f2"]  # over a checkout


def adam(steps):
    return {"state": {f"p{n}": {"step": step} for n, step in enumerate(steps)}}


def test_steps_that_differ_by_parameter_or_optimizer_are_fine(new):
    late = adam(map(torch.tensor, [9.0, 9.0, 9.0, 2.0]))
    two = {"generator": adam([torch.tensor(5.0)]), "critic": adam([torch.tensor(25.0)])}
    for state in ({"optim": late}, two):
        assert codes(check(testing.healthy(new(), state, ranks=2), deep=True)) == []


def test_steps_that_are_plain_integers(new):
    early, late = (testing.healthy(new(), {"opt": adam([n] * 4)}, ranks=2) for n in (3, 4))
    path = testing.take_file(early, new(), "__1_0.distcp", late)
    assert codes(check(path, deep=True)) == ["steps-disagree"]


def test_an_overwrite_by_fewer_ranks_is_a_note():
    report = check(corpus.path("overwritten_by_fewer_ranks"))
    finding = the(report, "unreferenced-files")
    assert finding["severity"] == "info"
    assert "2 data files of 3.15 kB" in finding["message"]


STATE = (torch.zeros(8, dtype=torch.uint8),)  # a tuple is stored once, as an object


@pytest.mark.parametrize(
    ("state", "suspected"),
    [
        ({"rng": STATE}, True),
        ({"train": {"cuda_rng_state": STATE}}, True),
        ({"random_states": {"python": (3,), "numpy": (4,)}}, True),
        ({"train_dataloader": {"position": 7, "epoch": 1}}, True),
        ({"rng_rank0": STATE, "rng_rank1": STATE}, False),
        ({"rng": {"0": STATE, "1": STATE}}, False),
        ({"rank_0": {"rng": STATE}, "rank_1": {"rng": STATE}}, False),
        ({"dataloader": {"dp_rank_0": STATE, "world_size": 2}}, False),
        ({"rng": torch.zeros(2, 8, dtype=torch.uint8)}, False),
        ({"model": {"sampler": {"scale": torch.tensor(1.0)}, "downsampler": STATE}}, False),
        ({"args": {"dataloader": "single"}, "random_seed": 1}, False),
    ],
)
def test_a_ranks_own_state_stored_once(new, state, suspected):
    report = check(testing.healthy(new(), state, ranks=2))
    assert codes(report) == ["rank-state-stored-once"] * suspected
    assert report.ok
    assert codes(check(testing.healthy(new(), state, ranks=1))) == []
