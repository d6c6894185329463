import json
import math
import subprocess
import sys

import pytest

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.cli import main
from tests.values.tiling import noise, rank_local, tiled


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a sound step, one with a NaN and one with a flipped bit."""
    sound = tiled(tmp_path / "step-1", {"model.w": noise(8, 4)}, (4,))
    testing.set_values(sound, tmp_path / "step-2", "model.w", math.nan, (5, 1))
    testing.flip_bit(sound, tmp_path / "step-3", "model.w")
    monkeypatch.chdir(tmp_path)

    def run(line):
        status, output = main(line.split()), capsys.readouterr().out
        return status, json.loads(output) if "--json" in line else output

    return run


def test_stats(run):
    status, text = run("stats step-1")
    assert status == 0 and text.startswith("OK: 1 tensor")
    status, text = run("stats step-2")
    assert status == 1 and text.startswith("FAULTS") and "[5, 1]" in text and "rank 2" in text
    status, found = run("stats step-3 --by shard --json")
    assert (status, found["ok"], found["faults"]) == (1, False, ["model.w"])
    assert [row["nan"] for row in found["stats"]] == [None, 0, 0, 0]
    assert run("stats step-1 --keys nothing")[0] == run("stats absent")[0] == 2


def test_stats_fails_for_a_damaged_replica(run, tmp_path):
    sound = rank_local(tmp_path / "local", [{"w": noise(4)}] * 2)
    testing.flip_bit(sound, "flipped", "w")
    status, text = run("stats flipped")
    assert status == 1 and "CRC" in text


def test_diff(run, tmp_path):
    assert run("diff step-1 step-1")[0] == 0
    status, found = run("diff step-1 step-2 --json")
    assert (status, found["equal"], found["counts"]) == (1, False, {"different": 1})
    assert (found["keys"][0]["max_abs"], found["shards"][0]["rank_b"]) == ("inf", 2)
    assert run("diff step-1 step-3")[0] == 1
    status, text = run("diff step-1 step-2 --metadata-only")
    assert status == 0 and "not all was compared" in text
    assert run("diff step-1 absent")[0] == run("diff step-1 step-1 --atol -1")[0] == 2
    tiled(tmp_path / "cast", {"w": noise(8, 4).half()})
    assert run("diff step-1 cast --rename model.= --rtol 1e-3")[0] == 1
    assert run("diff step-1 cast --rename model.= --rtol 1e-3 --ignore-dtype")[0] == 0
    assert run("diff step-1 cast --strip-prefix model --rtol 1e-3 --ignore-dtype")[0] == 0
    assert run("diff step-1 cast --rename modle.=")[0] == 2


def test_a_crash_is_not_taken_for_a_difference(run, monkeypatch):
    monkeypatch.setattr("dcp_inspect.checkpoint.diff", lambda *args, **options: 1 / 0)
    assert run("diff step-1 step-1")[0] == 2


def test_scan(run, tmp_path):
    status, text = run("scan .")
    assert status == 1 and text.startswith("Newest sound: 'step-1'")
    status, found = run("scan . --deep --stats nan --json")
    assert (status, found["newest_sound"]) == (1, str(tmp_path / "step-1"))
    assert [row["status"] for row in found["checkpoints"]] == ["ok", "nan", "damaged"]
    assert run("scan . --newest") == (0, f"{tmp_path / 'step-1'}\n")
    assert run("scan step-3 --newest --deep") == (1, "")
    (tmp_path / "step-4").mkdir()
    assert run("scan . --json")[1]["checkpoints"][3]["modified"] is None
    assert run("scan absent")[0] == 2


def test_no_command_imports_torch(run):
    lines = ["stats step-1", "diff step-1 step-2", "scan . --stats norm"]
    script = (
        "import sys; from dcp_inspect.cli import main\n"
        f"assert [main(line.split()) for line in {lines}] == [0, 1, 1]\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_diff_of_two_steps_shows_weights_first(tmp_path):
    steps = [di.testing.healthy(tmp_path / f"at-{step}", step=step) for step in (1, 2)]
    assert repr(di.diff(*steps)).split("Values\n")[1].splitlines()[1].startswith("  model.")


def test_a_glob_that_lacks_its_outer_level_is_completed():
    with pytest.raises(di.CheckpointError, match=r"'optimizer\.state\.\*'"):
        di.sample().stats("state.*")
