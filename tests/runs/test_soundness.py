"""What makes a step sound: the default answer, each rule, and what must not set one off."""

import json
import math
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from benchmarks import soundness as evaluation
from benchmarks.healthy_runs import RECIPES, Recipe, train
from benchmarks.injected_faults import FAULTS
from dcp_inspect import testing
from dcp_inspect.cli import main
from dcp_inspect.errors import StorageError
from dcp_inspect.soundness.judge import judge_step
from dcp_inspect.soundness.measures import Measures, ShardMeasures, StepMeasures, TensorMeasures
from dcp_inspect.storage.store import LocalStore
from tests.runs.training import one_thread

WEIGHT = "model.layers.0.weight"
FIRST, SECOND, COUNTER = (
    f"optim.state.layers.0.weight.{slot}" for slot in ("exp_avg", "exp_avg_sq", "step")
)


@pytest.fixture(scope="module")
def states():
    with one_thread():
        return {one.number: one.state for one in train(Recipe(), seed=0, saves=6, every=10)}


@pytest.fixture(scope="module")
def healthy(states, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    for step, state in states.items():
        testing.healthy(folder / f"step-{step}", state, ranks=2)
    return folder


@pytest.fixture
def run_with(states, healthy, tmp_path):
    """A run up to step `last`, in which `edit(state)` has changed the steps in `edited`."""

    def make(edit=None, edited=(30,), last=30, ranks=2):
        for step in range(10, last + 1, 10):
            if edit is None or step not in edited:
                shutil.copytree(healthy / f"step-{step}", tmp_path / f"step-{step}")
                continue
            state = pickle.loads(pickle.dumps(states[step]))
            edit(state)
            testing.healthy(tmp_path / f"step-{step}", state, ranks=ranks)
        return tmp_path

    return make


def newest(run, **options):
    return Path(di.scan(run, **options).newest_sound).name


def errors(frame):
    found = frame[frame["severity"] == "error"]
    return found[["code", "key"]].values.tolist()


def set_one(key, value):
    return lambda state: state[key].view(-1)[200:201].fill_(value)


SEEN_ALONE = {
    "NaN": (set_one(WEIGHT, math.nan), "nan-values", WEIGHT),
    "Inf": (set_one(FIRST, math.inf), "inf-values", FIRST),
    "huge": (set_one(WEIGHT, 1e30), "huge-values", WEIGHT),
    "negative": (set_one(SECOND, -1e-6), "negative-moment", SECOND),
    "second moment alone": (lambda state: state[SECOND][8:].zero_(), "values-wiped", SECOND),
}


@pytest.mark.parametrize("fault", SEEN_ALONE)
def test_every_feature_gives_one_checkpoint_the_same_verdict(run_with, capsys, fault):
    edit, code, key = SEEN_ALONE[fault]
    run = run_with(edit, edited=(20,), last=20)
    scan = di.scan(run)
    assert [code, key] in errors(scan.findings) and scan.newest_sound == str(run / "step-10")
    assert scan.findings.query("code == @code")["rank"].tolist() == [1]
    assert di.history(run).steps["status"].tolist() == scan["status"].tolist()
    faulty = di.open(run / "step-20")
    report = faulty.check(deep=True)
    assert errors(report.findings) == [[code, key]] and report.casualties.empty
    at_fault = "status in ['nan', 'inf', 'impossible']"
    assert faulty.stats().query(at_fault)["key"].tolist() == [key]
    assert faulty.stats(by="shard").query(at_fault)["rank"].tolist() == [1]
    assert main(["stats", str(run / "step-20"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["faults"] == [key]
    assert faulty.seal().ok  # people debug with such a step


def test_a_learning_rate_of_nan_is_seen_without_other_steps(run_with, capsys):
    key = "optim.param_groups.0.lr"
    step = run_with(lambda state: state.update({key: math.nan}), (10,), last=10) / "step-10"
    assert errors(di.open(step).check(deep=True).findings) == [["nan-values", key]]
    assert main(["stats", str(step)]) == 1


def test_state_that_training_does_not_need_rejects_nothing(run_with, capsys):
    def edit(state):
        state["trainer.best_val_loss"] = torch.tensor(math.nan)
        state["model.metric.min_value"] = torch.tensor([math.inf, math.nan])
        state["model.attn.bias"] = torch.full((4, 4), -math.inf).triu(1)
        state["model.attn.masked_bias"] = torch.tensor(-1e9)
        state["optim.loss_scaler.scale"] = torch.tensor(math.inf)
        state["optim.param_groups.0.max_grad_norm"] = math.inf
        if state["step"] < 30:
            state["eval.accuracy"] = torch.tensor(0.5)

    run = run_with(edit, edited=(10, 20, 30))
    scan = di.scan(run, strict=True)
    assert scan["ok"].all() and set(scan.findings["code"]) == {"nan-values", "inf-values"}
    assert di.open(run / "step-30").check(deep=True).ok
    assert main(["stats", str(run / "step-30")]) == main(["history", str(run)]) == 0
    capsys.readouterr()
    assert main(["scan", str(run), "--newest"]) == 0
    assert "Warning for 'step-30': 'trainer.best_val_loss'" in capsys.readouterr().err


def test_flags_that_change_nothing_for_the_newest_step(run_with, capsys):
    command = ["scan", str(run_with(last=10)), "--newest"]
    assert main([*command, "--strict"]) == 0
    printed = capsys.readouterr()
    assert printed.out.endswith("step-10\n") and "--strict" in printed.err
    assert main([*command, "--stats", "norm"]) == 2


def test_exclude(run_with, capsys):
    def edit(state):
        state["model.memory"] = torch.full((4, 4), math.nan if state["step"] == 30 else 1.0)
        if state["step"] == 20:
            state["scheduler.last_epoch"] = 20

    run = run_with(edit, edited=(20, 30))
    assert newest(run) == newest(run, exclude="model.memory") == "step-20"
    assert newest(run, exclude=["*.memory", "scheduler", "in.no.step"]) == "step-30"
    assert di.history(run, exclude=re.compile("memory|sched")).steps["status"].eq("ok").all()
    assert main(["scan", str(run), "--newest", "--exclude", "*.memory", "scheduler.*"]) == 0
    assert capsys.readouterr().out == f"{run / 'step-30'}\n"
    with pytest.raises(di.CheckpointError, match="`exclude` takes"):
        di.scan(run, exclude=3)


def test_the_answer_reads_one_step_and_its_neighbour_once(run_with, monkeypatch):
    run, read = run_with(last=60), {}
    read_ranges = LocalStore.read_ranges

    def counting(store, name, ranges):
        step = Path(store.location).name, name.endswith(".distcp")
        read[step] = read.get(step, 0) + sum(length for _, length in ranges)
        return read_ranges(store, name, ranges)

    monkeypatch.setattr(LocalStore, "read_ranges", counting)
    assert main(["scan", str(run), "--newest"]) == 0
    assert {step for step, _ in read} == {"step-50", "step-60"}
    read.clear()
    scan = di.scan(run)
    assert scan["examined"].tolist() == [*["listing"] * 4, "values", "full"]
    data = {step: nbytes for (step, is_data), nbytes in read.items() if is_data}
    assert data.keys() == {"step-50", "step-60"} and max(data.values()) < 1.2 * scan["nbytes"][5]
    assert di.scan(run, deep=True)["examined"][0] == "checksums"
    assert di.scan(run, strict=True)["examined"].eq("full").all()


def test_recorded_statistics_stand_in_for_all_but_the_chosen_step(states, tmp_path):
    for step in (10, 20, 30):
        state = pickle.loads(pickle.dumps(states[step]))
        if step == 30:
            grow(state)
        dcp.save(state, storage_writer=di.SealingWriter(tmp_path / f"step-{step}"), no_dist=True)
    scan = di.scan(tmp_path)
    assert scan["examined"].tolist() == ["listing", "full", "recorded"]
    assert errors(scan.findings) == errors(di.scan(tmp_path, strict=True).findings)
    assert errors(scan.findings) == [["values-jumped", WEIGHT]]


def test_a_storage_error_in_the_step_before_proves_nothing(run_with, monkeypatch):
    run, read_ranges = run_with(), LocalStore.read_ranges

    def failing(store, name, ranges):
        if store.location.endswith("step-20") and name.endswith(".distcp"):
            raise StorageError("Stale handle")
        return read_ranges(store, name, ranges)

    monkeypatch.setattr(LocalStore, "read_ranges", failing)
    with pytest.raises(StorageError):
        di.scan(run)


def test_set_aside_folders_are_listed_and_never_chosen(run_with, capsys):
    run = run_with()
    aside = ["step-40.tmp", "tmp-step-50", "step-60.bad", "step-70.partial", "trash/step-80"]
    for name in aside:
        shutil.copytree(run / "step-30", run / name)
    scan = di.scan(run, strict=True)
    assert scan.newest_sound == str(run / "step-30")
    assert scan.query("status == 'set-aside' and not ok")["name"].tolist() == aside
    assert scan.skipped["name"].tolist() == aside[::-1]
    assert di.history(run).steps["step"].tolist() == [10, 20, 30]
    assert main(["scan", str(run), "--newest", "--json"]) == 0
    assert [one["name"] for one in json.loads(capsys.readouterr().out)["skipped"]] == aside[::-1]


def test_a_first_save_that_was_not_renamed_is_no_save(healthy, tmp_path, capsys):
    command = ["scan", str(tmp_path), "--newest", "--allow-empty"]
    shutil.copytree(healthy / "step-10", tmp_path / "step-10.tmp")
    assert (main(command), capsys.readouterr().out) == (0, "")
    (tmp_path / "step-10.tmp").rename(tmp_path / "step-10.bad")
    assert main(command) == 1
    (tmp_path / "step-10.bad").rename(tmp_path / "bad_data_step_10")
    assert newest(tmp_path) == "bad_data_step_10"


def grow(state):
    state[WEIGHT][8:] *= 5000


def test_a_damaged_step_hides_no_jump_in_the_next(run_with):
    run = run_with(grow, edited=(40,), last=40, ranks=3)
    (run / "step-30" / "__1_0.distcp").unlink()
    scan = di.scan(run)
    assert scan.skipped["status"].tolist() == ["unsound", "damaged"]
    assert ["values-jumped", WEIGHT] in errors(scan.findings)
    assert di.history(run).anomalies[["step", "key"]].values.tolist()[0] == [40, WEIGHT]


LASTING = {
    "grew": grow,
    "grew to less than 100": lambda state: state[WEIGHT][8:].mul_(100),
    "shrank": lambda state: state[WEIGHT].mul_(1e-3),
    "wiped": lambda state: state[WEIGHT][8:].zero_(),
    "a norm was wiped": lambda state: state["model.norm.weight"].zero_(),
    "raced": lambda state: shift_counters("embed", 1)(state),
}


@pytest.mark.parametrize("fault", LASTING)
def test_a_fault_that_lasts_is_not_taken_for_the_new_normal(run_with, fault):
    last = 60 if fault == "grew" else 30
    assert newest(run_with(LASTING[fault], edited=range(20, 70), last=last)) == "step-10"


def test_a_job_that_raced_at_every_save(run_with):
    def edit(state):
        shift_counters("embed" if state["step"] == 10 else "head", 1)(state)

    assert di.scan(run_with(edit, edited=(10, 20), last=20)).newest_sound is None


@pytest.mark.parametrize(
    ("copied", "code"), [("step", "step-mismatch"), ("optim", "optimizer-stale")]
)
def test_state_that_was_left_over_from_a_damaged_step(states, run_with, copied, code):
    def edit(state):
        state.update({key: one for key, one in states[30].items() if key.startswith(copied)})

    run = run_with(edit, edited=(40,), last=40)
    for file in (run / "step-30").glob("*.distcp"):
        file.unlink()
    assert di.scan(run)["codes"].iloc[-1] == (code,)


def test_moments_that_never_change(states, run_with):
    def edit(state):
        state.update({key: one for key, one in states[10].items() if "exp_avg" in key})

    run = run_with(edit, edited=(20, 30))
    assert di.scan(run)["codes"].tolist() == [(), ("optimizer-stale",), ("optimizer-stale",)]
    history = di.history(run)
    assert history.steps["status"].tolist() == ["ok", "unsound", "unsound"]
    assert main(["history", str(run)]) == 1


def shift_counters(part, by):
    def edit(state):
        for key in state:
            if key.endswith(".step") and part in key:
                state[key] += by

    return edit


def reset_optimizer(state):
    for key in state:
        if key.startswith("optim.state"):
            state[key].zero_()


def wipe_after_a_reset(*names):
    def edit(state):
        shift_counters("optim", -27)(state)
        for key in state:
            if key.startswith("optim.state") and any(name in key for name in names):
                state[key].zero_()

    return edit


def decay_a_frozen_layer(state, before):
    state.update({key: before[key] for key in (FIRST, SECOND, COUNTER)})
    state[WEIGHT] = before[WEIGHT] * 0.99


def quantize_moments(state):
    for key in [key for key in state if "exp_avg" in key]:
        scale = state[key].abs().max()
        state |= {key: (state[key] / scale * 255 - 128).to(torch.int8), f"{key}_scale": scale}


def start_a_new_head(state):
    reset_optimizer(state)
    state["model.head.weight"].zero_()


def drop_a_layer(state, with_new_optimizer):
    for key in [key for key in state if "layers.1" in key]:
        del state[key]
    if with_new_optimizer:
        shift_counters("optim", -27)(state)


CASES = {
    "the last layer sat out the last step": (shift_counters("head", -1), None),
    "a new head starts from zero": (start_a_new_head, None),
    "a layer was taken out": (lambda state: drop_a_layer(state, True), None),
    "a layer was lost": (lambda state: drop_a_layer(state, False), "part-missing"),
    "a negative variance": (
        lambda state: state.update({"model.bn.running_var": -torch.ones(4)}),
        "negative-moment",
    ),
    "one counter ran ahead": (shift_counters("layers.0.bias", 1), "counters-disagree"),
    "half a layer is one short": (shift_counters("layers.0.bias", -1), "counters-disagree"),
    "a counter went back": (shift_counters("layers.0", -15), "counters-disagree"),
    "a layer was frozen": (shift_counters("layers.0", -4), None),
    "a layer sat out the last step": (shift_counters("layers.0", -1), None),
    "a layer's state was reset": (shift_counters("layers.0", -27), None),
    "all skipped a step": (shift_counters("optim", -1), None),
    "the stored step stood still": (lambda state: state.update(step=20), "step-mismatch"),
    "one moment is gone": (lambda state: state.pop(SECOND), "part-missing"),
    "a weight is empty": (lambda state: state.update({WEIGHT: torch.zeros(0, 16)}), "no-values"),
    "a reset at the save": (reset_optimizer, None),
    "all moments wiped, soon after a reset": (wipe_after_a_reset("exp_avg"), "values-wiped"),
    "no gradient since a reset": (wipe_after_a_reset("layers.0.weight.exp_avg"), None),
    "8-bit moments": (quantize_moments, None),
    "rows were pruned away": (lambda state: state.update({WEIGHT: state[WEIGHT][:4]}), None),
    "a frozen layer's state was dropped": (
        lambda state: [state.pop(key) for key in (FIRST, SECOND, COUNTER)],
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_and_is_not_an_error_against_the_step_before(run_with, case):
    edit, code = CASES[case]
    found = errors(di.scan(run_with(edit)).findings)
    assert [one for one, _ in found] == ([code] if code else [])


def test_a_decay_without_a_gradient_needs_no_new_moments(states, run_with):
    assert newest(run_with(lambda state: decay_a_frozen_layer(state, states[20]))) == "step-30"


def test_one_ranks_weights_are_those_of_the_step_before(states, run_with):
    def edit(state):
        for key in state:
            if key.startswith("model."):
                state[key].chunk(2)[1].copy_(states[20][key].chunk(2)[1])

    found = di.scan(run_with(edit)).findings
    assert found[["severity", "code", "rank"]].values.tolist() == [["error", "weights-stale", 1]]


def test_a_frozen_layer_is_not_blamed_for_the_wiped_moments_before_it(states, run_with):
    def edit(state):
        state.update({key: states[20][key].clone() for key in state if "layers.0" in key})
        if state["step"] == 20:
            state[FIRST][8:].zero_()

    assert di.scan(run_with(edit, edited=(20, 30)), strict=True)["ok"].tolist() == [
        True,
        False,
        True,
    ]


def test_a_weight_that_grew_from_zero_and_then_shrank(run_with):
    def edit(state):
        state["model.norm.bias"] = torch.full((16,), {10: 5e-4, 20: 2e-3, 30: 2e-6}[state["step"]])

    found = di.scan(run_with(edit, edited=(10, 20, 30))).findings
    assert errors(found) == [["values-jumped", "model.norm.bias"]]


@pytest.mark.parametrize("has_moved", [False, True])
def test_stale_moments_show_by_one_bfloat16_weight_on_other_ranks(tmp_path, has_moved):
    weight, moment = torch.randn(2, 96, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    for step, ranks in ((10, 2), (20, 3)):
        weight[50, 0] = 0.0101 if has_moved and step == 20 else 0.01
        state = {"model.fc.weight": weight, "optim.state.fc.weight.momentum_buffer": moment}
        testing.healthy(tmp_path / f"step-{step}", state, ranks=ranks)
    assert newest(tmp_path) == ("step-10" if has_moved else "step-20")


def test_a_plain_torch_save_loop_with_numbered_parameters(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
    model.register_buffer("alibi", torch.full((5, 5), -math.inf).triu(1) + torch.rand(5, 5))
    model.register_buffer("memory", torch.rand(3, 3))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 21):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if step % 10 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"config": {"lr": math.nan}}, tmp_path / f"step-{step}.pt")
            model.memory.zero_()
    assert di.scan(tmp_path, strict=True)["ok"].all()
    state["optimizer"]["state"][3]["step"] -= 1  # a bias, without its weight
    torch.save(state, tmp_path / "step-20.pt")
    assert [code for code, _ in errors(di.scan(tmp_path).findings)] == ["counters-disagree"]


def test_a_trainers_counters_do_not_vouch_for_its_stored_step(states, tmp_path):
    for step, stored in ((10, 10), (20, 10)):
        weights = {key: one for key, one in states[step].items() if key.startswith("model.")}
        folder = Path(testing.healthy(tmp_path / f"checkpoint-{step}", weights, ranks=1))
        optimizer = {"state": {0: {"step": torch.tensor(step)}}, "param_groups": [{"lr": 0.1}]}
        torch.save(optimizer, folder / "optimizer.pt")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": stored}))
    assert newest(tmp_path) == "checkpoint-10"


def test_a_trained_matrix_of_zeros_in_the_only_step_is_a_warning(run_with):
    scan = di.scan(run_with(lambda state: state[WEIGHT].zero_(), edited=(10,), last=10))
    assert scan["ok"].all() and scan["codes"].tolist() == [("values-wiped",)]


def test_measures_that_ranks_gathered_are_judged_without_files(states):
    """They have no optional fields, and the two steps are cut differently."""

    def measured(step, ranks, edit=lambda state: None):
        edit(state := pickle.loads(pickle.dumps(states[step])))
        tensors = {}
        for key, tensor in state.items():
            if torch.is_tensor(tensor) and tensor.ndim:
                shards, start = [], 0
                for rank, part in enumerate(tensor.chunk(ranks)):
                    box = (start, *[0] * (tensor.ndim - 1)), tuple(part.shape)
                    sizes = part.norm().item(), part.abs().max().item(), part.min().item()
                    shards.append(ShardMeasures(*box, rank, *sizes, 0, 0))
                    start += len(part)
                tensors[key] = TensorMeasures(tuple(tensor.shape), "float32", shards)
        measures = StepMeasures(f"step-{step}", step, {"": Measures(list(state), tensors)})
        return pickle.loads(pickle.dumps(measures))

    def verdict(edit):
        found = judge_step(measured(30, 2, edit), [measured(20, 4)]).errors
        return [(one.code, one.key, one.rank) for one in found]

    assert verdict(lambda state: None) == []
    assert verdict(grow) == [("values-jumped", WEIGHT, 1)]
    assert verdict(lambda state: state[WEIGHT][:8].zero_()) == [("values-wiped", WEIGHT, 0)]
    stale = verdict(lambda state: state.update({FIRST: states[20][FIRST]}))
    assert stale == [("optimizer-stale", FIRST, None)]


@pytest.mark.parametrize(
    ("before", "now", "codes"),
    [
        (0.3, 0.0, ["values-wiped"]),
        (0.3, 1e-6, ["values-jumped"]),
        (0.3, 0.2, []),
        (0.0, 0.0, []),
    ],
)
def test_one_ranks_copy_is_not_hidden_by_the_others(before, now, codes):
    def step(number, size_on_rank_1):
        copies = [
            ShardMeasures((0, 0), (8, 8), rank, 4 * size, size, -size, 0, 0)
            for rank, size in enumerate([0.3, size_on_rank_1, 0.3])
        ]
        tensors = {WEIGHT: TensorMeasures((8, 8), "float32", copies)}
        return StepMeasures(f"step-{number}", number, {"": Measures([WEIGHT], tensors)})

    found = judge_step(step(20, now), [step(10, before)]).errors
    assert [(one.code, one.key, one.rank) for one in found] == [(code, WEIGHT, 1) for code in codes]


@pytest.mark.parametrize(("at", "name"), list(enumerate(RECIPES)))
def test_a_quick_part_of_the_evaluation(tmp_path, at, name):
    """Each kind of run is accepted, and has one or two of the faults put into it."""
    with one_thread():
        snapshots = train(RECIPES[name], seed=0, saves=3, every=6)
    evaluation.save(folder := tmp_path / name, snapshots)
    faults = FAULTS[::-1][at :: len(RECIPES)]
    trials = [
        *evaluation.healthy_trials(folder),
        *evaluation.fault_trials(folder, snapshots, faults),
    ]
    assert [trial for trial in trials if not trial.is_right] == []
