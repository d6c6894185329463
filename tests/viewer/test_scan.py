"""The scan of all keys, and the verdict that the viewer, the page and the command give."""

import json
import math
import re

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.check.examination import SEPARATE_FINDINGS
from dcp_inspect.cli import main
from tests import corpus
from tests.values.tiling import noise
from tests.viewer.cases import KEY, LAYER_9, holed, layers, page_data, sent


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_good_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers("good")


def verdict(viewer):
    found = sent(viewer, "_faults")["verdict"]
    return found["tone"], found["headline"]


def marks(viewer, checkpoint):
    return {checkpoint.keys()[int(n)]: mark for n, mark in sent(viewer, "_faults")["marks"].items()}


def amounts(viewer):
    return sent(viewer)["measures"][viewer.color]["values"]


@pytest.mark.parametrize(
    ("value", "amount", "mark"),
    [(1.5, 0.5, ["diff"]), (math.nan, "nan", ["diff", "nan"]), (math.inf, "inf", ["diff", "nan"])],
)
def test_it_opens_on_the_one_changed_value(value, amount, mark):
    changed = di.open(layers("changed", value))
    viewer = changed.explore(against="good")
    assert (viewer.key, amounts(viewer)) == (LAYER_9, [0, 0, amount, 0])
    assert marks(viewer, changed) == {LAYER_9: mark}
    tone, headline = verdict(viewer)
    assert tone != "good" and "differs from 'good' in 1 key" in headline


def test_it_opens_on_the_one_nan():
    viewer = di.open(layers("spoilt", math.nan)).explore(color="nan")
    assert (viewer.key, amounts(viewer)) == (LAYER_9, [0, 0, 1, 0])
    assert verdict(viewer) == ("error", "FAILED: 'spoilt' has NaN or Inf in 1 tensor")
    assert "first at [5, 1], written by rank 2" in sent(viewer)["findings"][0]["message"]


def test_a_chosen_key_is_all_that_is_read_until_the_scan():
    viewer = di.open(layers("changed", 2)).explore("layers.0.q.weight", against="good")
    assert verdict(viewer) == ("info", "UNFINISHED: 'changed' has 35 keys not yet compared")
    report = viewer.scan()
    assert (report.ok, report.findings["key"].tolist(), viewer.key) == (False, [LAYER_9], LAYER_9)
    same = di.open(layers("same")).explore(against="good")
    assert verdict(same) == ("good", "OK: 'same' has no NaN or Inf; equals 'good'")


def test_objects_do_not_count_as_scanned_before_a_scan():
    scanned = sent(di.sample().explore(), "_faults")["scanned"]
    assert (scanned["keys"], scanned["total"]) == (0, 60)


def test_the_worst_is_the_weight_that_moved_most_and_not_a_counter():
    def saved(name, a, b, step):
        weights = {"model.a": torch.full((4,), a), "model.b": torch.full((4,), b)}
        state = weights | {"optimizer.state.a.step": torch.tensor(step)}
        return di.open(di.testing.healthy(name, state))

    assert saved("new", 0.1, 0.2, 2e3).explore(against=saved("old", 0.0, 0.0, 1e3)).key == "model.b"


@pytest.mark.parametrize("side", ["this", "other"])
def test_a_lost_file_leaves_the_other_shards_compared(side):
    short = di.testing.delete_file(layers("changed", 3), "short", "__0_0.distcp")
    this, other = (short, "good") if side == "this" else ("good", short)
    viewer = di.open(this).explore(against=other)
    assert (viewer.key, amounts(viewer)) == (LAYER_9, [None, 0, 2, 0])
    assert verdict(viewer)[0] == "error"


def test_files_in_one_folder_are_told_apart():
    for step in (1, 2):
        torch.save({"w": torch.full((2,), step / 2)}, f"step_{step}.pt")
    viewer = di.open("step_2.pt").explore(against="step_1.pt")
    sentence = r"DIFFERENT: '.*step_2\.pt' differs from '.*step_1\.pt' in 1 key"
    assert re.fullmatch(sentence, verdict(viewer)[1])
    assert "step_1.pt" in sent(viewer)["findings"][0]["message"]


def test_a_state_dict_names_no_file_of_its_own():
    viewer = di.open(di.sample().state_dict(lazy=True)).explore()
    assert "the files of its sources in place" in verdict(viewer)[1]
    assert "places" not in sent(viewer)
    viewer.key = "step"
    assert "facts" not in sent(viewer)


def test_a_recovery_is_in_the_verdict_and_each_unproven_key_is_marked(tmp_path):
    for step in (1, 2):
        state = {f"w{n}": noise(4, seed=100 * step + n) for n in range(2 * SEPARATE_FINDINGS)}
        di.testing.healthy(f"run/step_{step}", state, ranks=1)
    (tmp_path / "run/step_2/.metadata").unlink()
    recovered = di.recover("run/step_2", keep_unproven=True)
    assert recovered.check().findings["key"].isna().all()  # one finding stands for them all
    viewer = recovered.explore()
    assert "was recovered" in verdict(viewer)[1]
    assert marks(viewer, recovered) == {key: ["warning"] for key in state}
    viewer.key = "w20"
    assert ["'w20'" in finding["message"] for finding in sent(viewer)["findings"]] == [True]


def test_a_key_has_the_finding_that_stands_for_many_lost_files(tmp_path):
    state = {f"w{n}": torch.ones(2 * SEPARATE_FINDINGS) for n in range(2)}
    folder = di.testing.healthy(tmp_path / "wide", state, ranks=2 * SEPARATE_FINDINGS)
    for rank in range(1, SEPARATE_FINDINGS + 2):
        (folder / f"__{rank}_0.distcp").unlink()
    assert [one["code"] for one in sent(di.open(folder).explore())["findings"]] == ["ranks-absent"]


def test_a_hole_leaves_the_other_shards_compared(tmp_path):
    viewer = di.sample().explore(KEY, against=holed(tmp_path))
    assert amounts(viewer) == [0, 0, 0, None, 0, 0, None, 0]


def test_keys_shapes_dtypes_and_objects_count_as_differences_and_show_no_values(tmp_path):
    def saved(name, size, dtype, token):
        state = {"shaped": torch.ones(size), "typed": torch.ones(2, dtype=dtype), "token": token}
        return di.open(corpus.save(state | {f"only_{name}": torch.ones(1)}, tmp_path / name))

    old, new = saved("old", 2, torch.float16, "a-secret"), saved("new", 3, torch.float32, "another")
    found = new.explore(against=old).scan().findings
    assert set(found["key"]) == {"shaped", "typed", "token", "only_old", "only_new"}
    assert "a-secret" not in new.to_html("page.html", against=old).read_text()


@pytest.mark.parametrize(
    ("value", "flags", "words", "code"),
    [
        (math.nan, ["--values"], "has NaN or Inf in 1 tensor", "nan-values"),
        (2, ["--against", "good"], "differs from 'good' in 1 key", "differs"),
    ],
)
def test_the_command_fails_for_what_the_values_show(tmp_path, capsys, value, flags, words, code):
    layers("changed", value)
    assert main(["report", "changed"]) == main(["report", "good", *flags]) == 0
    assert main(["report", "changed", *flags]) == 1
    assert words in capsys.readouterr().out
    data = page_data(tmp_path / "report.html")
    assert words in data["faults"]["verdict"]["headline"]
    assert di.open("changed").keys()[data["selection"]["key"]] == LAYER_9
    assert main(["report", "changed", *flags, "--json"]) == 1
    assert [one["code"] for one in json.loads(capsys.readouterr().out)["findings"]] == [code]


def test_corrupt_bytes_that_the_scan_meets_fail_the_page():
    di.testing.flip_bit("good", "flipped", LAYER_9, shard=1)
    assert main(["report", "flipped"]) == 0
    assert main(["report", "flipped", "--values"]) == 1


def test_the_commands_page_speaks_of_flags_and_pythons_of_arguments(tmp_path):
    def text(path):
        return path.read_text().split('<script type="module">')[0]

    broken = holed(tmp_path)
    main(["report", str(broken), "command.html"])
    assert not re.findall(r"\w+=True|\w+= |\w+\(\) ", text(tmp_path / "command.html"))
    assert "--deep" in text(tmp_path / "command.html")
    assert "deep=True" in text(di.open(broken).to_html("python.html"))
