import pytest
import torch

import dcp_inspect as di
from dcp_inspect.scenarios import _report, _training

NEEDS_GPU = "fsdp1-cpu-offload"


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.gpu] * (n == NEEDS_GPU)) for n in di.scenarios.names()],
)
def test_each_case_goes_as_the_scenario_says(name):
    report = di.scenarios.run(name)
    if report.skipped and torch.__version__ < (2, 13):
        pytest.skip(report.skipped)
    assert report.skipped is None and len(report.cases) >= 3
    for case, expected in zip(report.cases.case, report.cases.expected, strict=True):
        trip = report.reports[case]
        if expected == "right":
            assert trip.ok and set(trip.keys.status) == {"equal"}, trip
            assert trip.keys.dropna(subset="dtype").proven.all(), trip
        else:
            assert expected in set(trip.findings.code) and not trip.ok, trip
    assert report.ok


def test_offload_is_skipped_without_an_accelerator():
    report = di.scenarios.run(NEEDS_GPU, device="cpu")
    assert "needs an accelerator" in report.skipped
    assert report.cases.empty and repr(report).startswith("SKIPPED")


def test_a_changed_state_dict_config_fails_the_scenario():
    def build(mesh):
        state = _training._full_type(_training.ShardingStrategy.FULL_SHARD, mesh)
        _training.FSDP.set_state_dict_type(
            state["trainer"].model, _training.StateDictType.FULL_STATE_DICT
        )
        return state

    case = _report.case("meddling", build, 2, verify=_training._unchanged)
    report = _report.ScenarioReport("trial", _report.Scenario("", [case]), "cpu")
    assert not report.ok and report.cases.found[0] == "verify-failed"


def test_an_unknown_name_lists_the_known():
    with pytest.raises(di.CheckpointError, match="'rank-local'"):
        di.scenarios.run("rank_local")
