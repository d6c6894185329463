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
from tests.viewer.cases import KEY, LAYER_9, RATE, holed, layers, page_data, sent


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
    [(1.5, 0.5, ["diff"]), (math.nan, "nan", ["diff", "nan"]), (math.inf, "inf", ["diff", "inf"])],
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


def test_no_key_counts_as_scanned_before_a_scan():
    scanned = sent(di.sample().explore(), "_faults")["scanned"]
    assert (scanned["keys"], scanned["total"]) == (0, 73)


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


def faulty_copy(fault):
    sample, moment = di.sample().path, f"optimizer.state.{KEY.removeprefix('model.')}.exp_avg_sq"
    if fault == "flipped shard":
        return di.testing.flip_bit(sample, "faulty", KEY, shard=5)
    if fault == "flipped object":
        return di.testing.flip_bit(sample, "faulty", RATE)
    if fault == "huge":
        return di.testing.set_values(sample, "faulty", KEY, 1e12, (5, 3))
    if fault == "negative moment":
        return di.testing.set_values(sample, "faulty", moment, -1.0, (5, 3))
    if fault == "wiped moment":
        return di.testing.set_values(sample, "faulty", moment, 0.0)
    rates = {"NaN rate": {"lr": math.nan}, "NaN beta": {"lr": 0.1, "betas": (0.9, math.nan)}}
    return di.testing.healthy("faulty", {"optimizer": {"param_groups": [rates[fault]]}})


def errors(report):
    found = report.findings.query("severity == 'error'")
    return set(found["code"])


@pytest.mark.parametrize(
    ("fault", "key"),
    [
        ("flipped shard", KEY),
        ("flipped object", RATE),
        ("huge", KEY),
        ("negative moment", "exp_avg_sq"),
        ("wiped moment", "exp_avg_sq"),
        ("NaN rate", RATE),
        ("NaN beta", "betas"),
    ],
)
def test_a_scan_finds_what_a_deep_check_finds_and_goes_there(fault, key):
    checkpoint = di.open(faulty_copy(fault))
    viewer, expected = checkpoint.explore(), errors(checkpoint.check(deep=True))
    assert expected and errors(viewer.scan()) == expected
    assert verdict(viewer)[0] == "error" and key in viewer.key
    assert list(marks(viewer, checkpoint)) == [viewer.key]
    deep = checkpoint.explore(deep=True)
    assert (verdict(deep)[0], deep.key) == ("error", viewer.key)


@pytest.mark.parametrize("name", [name for name in corpus.CASES if corpus.truth(name)["healthy"]])
def test_a_scan_of_a_real_checkpoint_agrees_with_a_deep_check(name):
    checkpoint = di.open(corpus.roots(name)[0])
    assert errors(checkpoint.explore().scan()) == errors(checkpoint.check(deep=True))


def test_rules_about_several_keys_wait_until_all_are_read():
    state = {f"layers.{n}.weight": torch.ones(8, 4) for n in range(4)}
    for n in range(3):
        state[f"layers.{n}.weight"][:2] = 0  # rank 0's part of three weights, but not of all
    viewer = di.open(di.testing.healthy("pruned", state)).explore(color="rank")
    for key in state:
        viewer.select(key=key, color="nan")
        assert verdict(viewer)[0] == "good"


def test_showing_an_object_judges_it():
    viewer = di.open(faulty_copy("flipped object")).explore(KEY)
    assert verdict(viewer)[0] == "good"
    viewer.key = RATE
    assert verdict(viewer)[0] == "error"


def test_a_scan_goes_on_past_a_file_that_was_deleted_after_opening(tmp_path):
    viewer = di.open(layers("spoilt", math.nan)).explore()
    (tmp_path / "spoilt/__0_0.distcp").unlink()
    assert errors(viewer.scan()) == {"file-missing", "nan-values"}


def test_a_folder_that_went_away_turns_the_badge_red(tmp_path):
    viewer = di.open("good").explore()
    (tmp_path / "good").rename(tmp_path / "moved")
    with pytest.raises(di.CheckpointError):
        viewer.color = "nan"
    assert (verdict(viewer)[0], viewer.color) == ("error", "rank")
