"""What the first word may be, and what a typing error gets. Here the wording is the point."""

import pytest

from dcp_inspect.cli import main
from tests import corpus


def test_a_path_alone_gives_the_summary(run, monkeypatch):
    path = corpus.path("hsdp_2x2")
    assert run(path) == run("summary", path)
    assert run("--json", "sample", "--mesh", "4x2") == run(
        "summary", "sample", "--mesh=4x2", "--json"
    )
    monkeypatch.chdir(path.parent)
    assert run(path.name, "--json") == run("summary", path.name, "--json")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("chekc", "check"), ("Diff", "diff"), ("stat", "stats"), ("list", "ls"), ("verify", "check")],
)
def test_a_mistyped_command_gets_the_nearest(run, typed, meant):
    assert f"Did you mean the command `{meant}`" in run(typed, "sample", status=2)


def test_a_word_that_is_neither_gets_both_guesses(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checks").mkdir()
    assert "the command `check` or the path 'checks'?" in run("chek", status=2)
    assert "Did you mean" not in run("step_100", status=2)
    assert "does not exist" in run("run/step_100", "--json", status=2)["error"]


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("sample check", "`dcp-inspect check PATH`"),
        ("--deep check sample", "`dcp-inspect check PATH`"),
        ("preflight sample", "dcp_inspect.Checkpoint.preflight"),
        ("check sample --depe", "Did you mean --deep?"),
        ("export sample out --max_shard_size=1GB", "Did you mean --max-shard-size?"),
        ("sample --deep", "It belongs to `check`"),
        ("stats --keys model.* sample", "--keys takes all the words after it"),
        ("summary sample other", "'other'"),
        ("show sample", "required: key"),
    ],
)
def test_a_slip_is_explained(run, typed, said):
    assert said in run(*typed.split(), status=2)
    assert said in run(*typed.split(), "--json", status=2)["error"]


@pytest.mark.parametrize(
    "words", [["--storage_options", '{"secret": "hunter2"}'], ["memory://me:hunter2@bucket"]]
)
def test_a_slip_repeats_no_credentials(run, words):
    assert "hunter2" not in run("summary", "sample", *words, status=2)


def test_paths_may_stand_on_both_sides_of_a_flag(run):
    assert len(run("check", "sample", "--json", "sample")) == 2


def test_help(run, capsys):
    assert "export" in run(status=2)
    with pytest.raises(SystemExit) as stopped:
        main(["help", "check"])
    assert stopped.value.code == 0 and "--deep" in capsys.readouterr().out
