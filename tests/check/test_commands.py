"""`dcp-inspect check` and `seal`, and the list of codes in the docs."""

import json

import pytest

from dcp_inspect import testing
from dcp_inspect.cli import main
from tests import corpus


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return command


def test_exit_statuses(run, step10, new):
    flipped = testing.flip_bit(step10, new(), "model.head.weight", shard=2)
    assert run("check", flipped)[0] == 0
    status, report = run("check", flipped, "--deep")
    assert (status, report["ok"]) == (1, False)
    assert report["casualties"][0]["offsets"] == [32, 0]
    assert run("check", new())[0] == 2
    assert run("check", corpus.path("rank_local"))[0] == 0
    assert run("check", corpus.path("rank_local"), "--strict")[0] == 1
    assert run("seal", flipped)[0] == 1
    assert run("seal", "sample")[0] == 2


def test_seal_then_check(run, step10, step20, new):
    path = testing.copy(step10, new())
    assert run("seal", path)[0] == 0
    mixed = testing.take_file(path, new(), "__1_0.distcp", step20)
    assert [run("check", mixed)[0], run("seal", mixed)[0]] == [1, 1]
    assert [run("seal", mixed, "--overwrite")[0], run("check", mixed)[0]] == [0, 0]


@pytest.mark.parametrize(
    ("damage", "rest", "code"),
    [
        (testing.delete_file, [".metadata"], "metadata-missing"),
        (testing.truncate_file, [".metadata"], "metadata-truncated"),
        (testing.zero_bytes, [".metadata", 0], "metadata-corrupt"),
        (testing.lfs_pointers, [".metadata"], "lfs-pointer"),
        (testing.unfinished_metadata, [], "metadata-unfinished"),
    ],
)
def test_metadata_that_does_not_open_is_a_finding(run, step10, new, damage, rest, code):
    status, report = run("check", damage(step10, new(), *rest))
    assert status == 1
    assert [(f["code"], f["file"]) for f in report["findings"]] == [(code, ".metadata")]


def test_the_verdict_comes_first(step10, new, capsys):
    main(["check", str(testing.delete_file(step10, new(), "__1_0.distcp"))])
    assert capsys.readouterr().out.startswith("FAILED (1 error): check of ")
