"""The scenarios themselves are run by live/test_scenarios.py."""

import os
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import dcp_inspect as di
from dcp_inspect.cli.selftest import on_ranks, trials
from dcp_inspect.cli.selftest.machine import Machine
from dcp_inspect.cli.selftest.privacy import shareable
from dcp_inspect.cli.selftest.running import Trial, run_trial
from dcp_inspect.scenarios import _report

OWN_TRIALS = ["launch", "round-trip", "storage-reader", "seal-and-resume"]


def statuses(report):
    return {row["name"]: row["status"] for row in report["results"]}


def test_what_runs_passes_and_what_cannot_is_skipped(run):
    needing_gpus = ["nccl", "fsdp1-cpu-offload"]
    report = run("selftest", "--device=cpu", "--json", "--only", *OWN_TRIALS, *needing_gpus)
    expected = dict.fromkeys(OWN_TRIALS, "passed") | dict.fromkeys(needing_gpus, "skipped")
    assert statuses(report) == expected
    assert report["ok"] and torch.__version__ in report["machine"]["torch"]


def test_if_nothing_ran_it_has_not_passed(run):
    assert "0 passed, 0 failed, 1 skipped" in run(
        "selftest", "--device=cpu", "--only=nccl", status=2
    )
    assert "round-trip" in run("selftest", "--only", "trip", status=2)
    assert "--timeout" in run("selftest", "--timeout", "nan", status=2)


def test_a_failure_stops_no_other_line_and_shows_no_private_path(run, monkeypatch, tmp_path):
    absent = Path.home() / "secret-project" / "absent"

    def on_a_rank():
        print(f"{socket.gethostname()}:41 is about to read {tmp_path}/data/x.bin")
        absent.read_bytes()

    def fail_on_a_rank():
        return di.launch(on_a_rank, 1, device="cpu")

    own = [Trial("a", fail_on_a_rank), Trial("b", lambda: di.open(1)), Trial("c", lambda: "fine")]
    monkeypatch.setattr(trials, "trials_for", lambda machine: own)
    report = run("selftest", "--json", status=1)
    assert statuses(report) == {"a": "failed", "b": "failed", "c": "passed"} and not report["ok"]
    text = str(report)
    assert "FileNotFoundError" in text and "x.bin" in text and "dcp_inspect/checkpoint.py" in text
    for private in (Path(di.__file__).parents[1], tmp_path.parent, "secret-project"):
        assert str(private) not in text
    assert f"{socket.gethostname()}:41" not in text


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("in '/scratch/ann/job 7/x.py', line 3", "in '…/x.py', line 3"),
        (f"File {torch.__file__}", "File torch/__init__.py"),
        ("1/2 of model/layers/0, and/or https://x.org/a/b", None),
    ],
)
def test_paths_are_cut_and_other_slashes_stay(text, shared):
    assert shareable(text) == (shared or text)


def test_a_hang_ends_with_where_the_ranks_were(tmp_path):
    def hang():
        (tmp_path / str(os.getpid())).touch()
        if dist.get_rank() == 0:
            dist.barrier()
        time.sleep(600)

    di.launch(int, 1, device="cpu")  # the server's start is not to count against the limit
    result = run_trial(Trial("hang", lambda: di.launch(hang, 2, device="cpu")), timeout=3)
    assert result.status == "failed" and "interrupted" in result.details
    for file in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(file.name), 0)


def test_a_resume_that_loses_the_optimizer_fails(monkeypatch):
    resume_and_compare = on_ranks.resume_and_compare

    def forgetful(run):
        resume = di.resume
        di.resume = lambda state, run: resume({"model": state["model"]}, run)
        return resume_and_compare(run)

    monkeypatch.setattr(trials, "on_ranks", SimpleNamespace(**vars(on_ranks)))
    trials.on_ranks.resume_and_compare = forgetful
    with pytest.raises(di.LaunchError, match="not close"):
        trials._seal_and_resume(Machine(0, False), 1)


def test_a_case_that_goes_wrong_fails_its_line(run, monkeypatch):
    def build(mesh):
        return {"weight": torch.ones(2)}

    scenario = _report.Scenario("", [_report.case("too good", build, 1, expected="not-restored")])
    monkeypatch.setattr(
        di.scenarios, "run", lambda name, device: _report.ScenarioReport(name, scenario, device)
    )
    printed = run("selftest", "--only", "rank-local", status=1)
    assert "FAILED" in printed and "too good" in printed


@pytest.mark.parametrize(
    ("gpus", "launches"),
    [
        (0, [(4, "cpu", "gloo")]),
        (1, [(1, "cuda", "nccl"), (4, "cuda", "gloo")]),
        (2, [(2, "cuda", "nccl")]),
        (16, [(8, "cuda", "nccl")]),
    ],
)
def test_the_trials_fit_the_gpus(gpus, launches):
    machine = Machine(gpus, has_nccl=True)
    sizes = [trial.run.args[1] for trial in trials.trials_for(machine) if trial.name == "launch"]
    assert [(size, machine.device, machine.backends([size])) for size in sizes] == launches


@pytest.mark.gpu
def test_on_the_gpus(run):
    report = run("selftest", "--device=cuda", "--json", "--only", *OWN_TRIALS)
    assert set(statuses(report).values()) == {"passed"}
