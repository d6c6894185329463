from tests import versions
from tests.training import crashes


def test_a_job_that_is_killed_and_damaged_has_the_losses_of_one_that_never_stopped(tmp_path):
    versions.skip_on_torch_2_6("does not run FSDP2 on the CPU")
    steady = crashes.steady_losses(tmp_path / "steady", kills=2)
    due, events = crashes.crash_and_resume(tmp_path / "crashing", seed=0, kills=2)
    wrong_starts, largest_error = crashes.departures(tmp_path / "crashing", due, steady)
    assert events["none"] < 2
    assert wrong_starts == []
    assert largest_error < 1e-9
