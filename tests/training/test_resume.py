"""`di.resume` in one process: which step it takes, what it leaves in the state, when it raises."""

import math
import shutil
import warnings
from fractions import Fraction

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dcp_inspect as di
from dcp_inspect.storage.store import LocalStore
from dcp_inspect.training.resuming import target

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STEPS = (10, 20, 30)
WEIGHT = "model.0.weight"


def build(seed=0, width=64):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, width), nn.Tanh(), nn.Linear(width, 4))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "loop": {"step": 0}}


def train(state, until):
    model, optimizer = state["model"], state["optim"]
    for step in range(state["loop"]["step"] + 1, until + 1):
        batch = torch.randn(8, 128, generator=torch.Generator().manual_seed(step))
        model(batch.to(model[0].weight.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        state["loop"]["step"] = step
    return state


def save(state, path, sealed=False):
    writer = di.SealingWriter(path) if sealed else dcp.FileSystemWriter(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=writer)


def is_at(state, step):
    return di.diff(state, train(build(), step)).equal


def flip(path, key=WEIGHT):
    shards = di.open(path).shards
    shard = shards[shards["key"] == key].iloc[0]
    data = bytearray((path / shard["file"]).read_bytes())
    data[shard["file_offset"] + shard["file_length"] // 2] ^= 1
    (path / shard["file"]).write_bytes(data)


def with_nan(step):
    state = train(build(), step)
    state["model"][0].weight.data[3, 3] = math.nan
    return state


def resumed(state, run, **options):
    with pytest.warns(RuntimeWarning) as caught:
        found = di.resume(state, run, **options)
    return found, " ".join(str(one.message) for one in caught)


@pytest.fixture(params=["sealed", "stock"])
def sealed(request):
    return request.param == "sealed"


@pytest.fixture
def run(tmp_path, sealed):
    state = build()
    for step in STEPS:
        save(train(state, step), tmp_path / f"run/step-{step}", sealed)
    return tmp_path / "run"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fresh_job_goes_on_as_if_it_never_stopped(run):
    state = build(seed=1)
    loop = state["loop"]
    found = di.resume(state, run)
    assert (found.step, found.path, len(found.skipped)) == (30, str(run / "step-30"), 0)
    assert loop == {"step": 30}
    assert is_at(train(state, 33), 33)


def test_a_healthy_step_is_read_once(run, sealed, bytes_read):
    size = (run / "step-30/__0_0.distcp").stat().st_size
    di.resume(build(), run)
    steps_read = 1 if sealed else 2
    assert size * 0.9 < bytes_read["__0_0.distcp"] < size * (steps_read + 0.9)


FAULTS = {
    "flipped": ("damaged", lambda path, sealed: flip(path)),
    "cut": ("damaged", lambda path, sealed: (path / "__0_0.distcp").write_bytes(b"PK")),
    "killed": ("unfinished", lambda path, sealed: (path / ".metadata").unlink()),
    "nan": ("nan", lambda path, sealed: save(with_nan(30), path, sealed)),
    "no optimizer": (
        "incomplete",
        lambda path, sealed: save({"model": train(build(), 30)["model"]}, path, sealed),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_falls_back_to_the_step_that_scan_names(run, sealed, fault):
    status, spoil = FAULTS[fault]
    spoil(run / "step-30", sealed)
    state = build(seed=1)
    found, warning = resumed(state, run)
    assert found.path == di.scan(run).newest_sound
    assert found.skipped[["step", "status"]].values.tolist() == [[30, status]]
    assert "step-30" in warning and "10 training steps" in warning
    assert is_at(state, 20)


def test_a_part_that_the_last_two_steps_lack_is_missed(tmp_path):
    for step in STEPS:
        state = train(build(), step)
        save(state | ({"scheduler": {"epoch": 1}} if step == 10 else {}), tmp_path / f"step-{step}")
    assert resumed(build(), tmp_path)[0].step == 10


def test_a_garbled_key_is_damage_and_no_misfit(run):
    metadata = run / "step-30/.metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"model.0.weight", b"model.0.weighu", 1))
    assert resumed(build(), run)[0].step == 20


def test_a_rejected_step_counts_again_once_it_is_saved_over(run, sealed):
    flip(run / "step-20"), flip(run / "step-30")
    state = build(seed=1)
    assert resumed(state, run)[0].step == 10
    save(train(state, 20), run / "step-20", sealed)
    assert resumed(build(), run)[0].step == 20


def test_it_goes_back_only_as_far_as_it_is_told(run):
    flip(run / "step-20"), flip(run / "step-30")
    with pytest.raises(di.DamageError, match="max_back"):
        di.resume(build(), run, max_back=1)
    assert resumed(build(), run, max_back=None)[0].step == 10


class Recipe:
    """The Stateful of torch's tutorial."""

    def __init__(self, state):
        self.model, self.optimizer, self.loads = state["model"], state["optim"], 0

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, saved):
        self.loads += 1
        states = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
        set_state_dict(self.model, self.optimizer, **states)


def test_a_stateful_never_sees_a_rejected_step(tmp_path):
    for state in (train(build(), 10), with_nan(20)):
        save({"app": Recipe(state), "loop": state["loop"]}, tmp_path / f"{state['loop']['step']}")
    state = build(seed=1)
    app = Recipe(state)
    assert resumed({"app": app, "loop": state["loop"]}, tmp_path)[0].step == 10
    assert app.loads == 1 and is_at(state, 10)


def test_with_no_sound_step_it_raises_and_the_state_is_as_before(run):
    for step in STEPS:
        flip(run / f"step-{step}", "optim.state.0.exp_avg")
    state = build()
    with pytest.raises(di.DamageError):
        di.resume(state, run)
    assert not state["optim"].state and is_at(state, 0)


def test_a_state_too_large_to_keep_is_left_unusable(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "KEPT_BYTES", 0)
    save(train(build(), 10), tmp_path / "step-10")
    flip(tmp_path / "step-10")
    state = build()
    with pytest.raises(di.DamageError) as caught:
        di.resume(state, tmp_path)
    assert "NaN" in caught.value.__notes__[0]
    assert all(parameter.isnan().all() for parameter in state["model"].parameters())


def test_an_excluded_key_of_a_rejected_step_does_not_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "KEPT_BYTES", 0)
    save(train(build(), 10), tmp_path / "step-10")
    save(with_nan(20) | {"log": {"sum": torch.ones(2), "count": 7}}, tmp_path / "step-20")
    state = build() | {"log": {"sum": torch.zeros(2), "count": 0}}
    assert resumed(state, tmp_path, exclude="log")[0].step == 10
    assert (state["log"]["sum"].tolist(), state["log"]["count"]) == ([0, 0], 0)
    assert di.resume(state, tmp_path, exclude=["log", WEIGHT]).step == 20
    assert (state["log"]["sum"].tolist(), state["log"]["count"]) == ([1, 1], 7)


def test_values_that_the_job_does_not_load_count_as_for_scan(run, sealed):
    state = train(build(), 30)
    state["optim"].state[state["model"][0].weight]["exp_avg"][0, 0] = math.nan
    save(state, run / "step-30", sealed)
    assert resumed({"model": build()["model"]}, run)[0].step == 20
    assert di.resume({"model": build()["model"]}, run, exclude="optim").step == 30


def test_a_cast_that_overflows_is_no_fault_of_the_step(tmp_path):
    save({"model": {"weight": torch.full((4,), 1e5)}}, tmp_path / "step-1")
    assert di.resume({"model": {"weight": torch.zeros(4).half()}}, tmp_path).step == 1


def test_a_misfit_raises_with_preflights_explanation(run):
    state = build(width=32)
    with pytest.raises(di.CheckpointError, match="shape-mismatch"):
        di.resume(state, run)
    assert di.diff(state, build(width=32)).equal


def test_moments_are_never_dropped_in_silence(run):
    state = build()
    with pytest.raises(di.CheckpointError, match="optimizer-state-unread"):
        di.resume(state | {"optim": state["optim"].state_dict()}, run)


def test_weights_that_have_no_place_give_a_warning(run):
    _, warning = resumed({"model": build()["model"][:1]}, run)
    assert "model.2.weight" in warning


def test_a_parameter_that_never_had_a_gradient_keeps_having_no_state(tmp_path):
    def with_idle_parameter():
        state = build()
        state["optim"].add_param_group({"params": [nn.Parameter(torch.ones(2))]})
        return state

    save(train(with_idle_parameter(), 10), tmp_path / "step-10")
    state = with_idle_parameter()
    di.resume(state, tmp_path)
    assert di.diff(state, train(with_idle_parameter(), 10)).equal


def test_foreign_classes_need_trust(tmp_path):
    save({"w": torch.ones(2), "ratio": [Fraction(1, 3), Recipe]}, tmp_path / "step-1")
    state = {"w": torch.zeros(2), "ratio": None}
    with pytest.raises(di.UnsupportedError, match="trust=True"):
        di.resume(state, tmp_path)
    di.resume(state, tmp_path, trust=True)
    assert state["ratio"] == [Fraction(1, 3), Recipe]


def test_a_storage_error_is_no_reason_to_fall_back(run, monkeypatch):
    read_ranges = LocalStore.read_ranges

    def failing(store, name, ranges):
        if store.root.endswith("step-30") and name.endswith(".distcp"):
            raise di.StorageError("the mount went away")
        return read_ranges(store, name, ranges)

    monkeypatch.setattr(LocalStore, "read_ranges", failing)
    with pytest.raises(di.StorageError):
        di.resume(build(), run)


@pytest.mark.parametrize("layout", ["folders", "files", "one file"])
def test_steps_of_other_layouts(tmp_path, layout):
    for step in (10, 20, 30):
        state, folder = (
            with_nan(step) if step == 30 else train(build(), step),
            tmp_path / f"step_{step}",
        )
        plain = {key: state[key].state_dict() for key in ("model", "optim")}
        if layout == "folders":
            save(plain["model"], folder / "model")
            save({"optim": state["optim"], "loop": state["loop"]}, folder / "optimizer")
        elif layout == "files":
            save({"model": state["model"], "loop": state["loop"]}, folder)
            torch.save(plain["optim"], folder / "optimizer.pt")
        else:
            torch.save(plain | {"loop": state["loop"]}, folder.with_suffix(".pt"))
    state = build(seed=1)
    assert resumed(state, tmp_path)[0].step == 20
    assert is_at(state, 20)


def test_a_url(run):
    memory = fsspec.filesystem("memory")
    flip(run / "step-30")
    memory.put(str(run), "/resumed", recursive=True)
    state = build(seed=1)
    try:
        assert resumed(state, "memory://resumed")[0].path == "memory://resumed/step-20"
    finally:
        memory.rm("/resumed", recursive=True)
    assert is_at(state, 20)


@pytest.mark.parametrize("folders", [None, ".", "logs", "step-10", "step-10/model"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_first_launch_leaves_the_state_alone(tmp_path, folders):
    if folders:
        (tmp_path / "run" / folders).mkdir(parents=True)
    state = build()
    found = di.resume({"app": Recipe(state)}, tmp_path / "run")
    assert (found.step, found.path, len(found.skipped)) == (None, None, 0)
    assert not state["optim"].state


def test_after_a_killed_first_save_the_job_starts_and_saves_there_again(run, sealed):
    shutil.rmtree(run / "step-20"), shutil.rmtree(run / "step-30")
    for file in (run / "step-10").iterdir():
        if file.suffix != ".distcp":
            file.unlink()
    state = build()
    found, _ = resumed(state, run)
    assert (found.step, found.skipped["status"].tolist()) == (None, ["unfinished"])
    save(train(state, 10), run / "step-10", sealed)
    assert di.resume(build(), run).step == 10


def test_a_copy_without_dot_files_is_no_first_launch(run, sealed):
    for metadata in run.glob("*/.metadata"):
        metadata.unlink()
    with pytest.raises(di.DamageError):
        di.resume(build(), run)
    if sealed:  # even one step shows that it was finished
        shutil.rmtree(run / "step-10"), shutil.rmtree(run / "step-20")
        with pytest.raises(di.DamageError):
            di.resume(build(), run)


def test_several_saves_that_were_cut_short_are_a_first_launch(run):
    for file in run.glob("*/*"):
        file.write_bytes(file.read_bytes()[:5000]) if file.suffix == ".distcp" else file.unlink()
    assert resumed(build(), run, max_back=0)[0].step is None


@pytest.mark.parametrize("sign", ["tracker", "broken link", "set aside", "other format"])
def test_signs_of_lost_checkpoints_are_no_first_launch(tmp_path, sign):
    run = tmp_path / "run"
    if sign == "broken link":
        run.symlink_to(tmp_path / "unmounted")
    elif sign == "set aside":
        save(build(), run / "step-10.bad")
    else:
        (run / "step-10").mkdir(parents=True)
        (run / ("latest" if sign == "tracker" else "step-10/state.msgpack")).write_text("step-10")
    with pytest.raises(di.CheckpointError):
        di.resume(build(), run)


@pytest.mark.parametrize("arguments", [{"state": nn.Linear(1, 1)}, {"state": {}}, {"max_back": -1}])
def test_bad_arguments_are_refused_on_a_first_launch_too(tmp_path, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        di.resume(**{"state": build(), "run_dir": tmp_path} | arguments)
