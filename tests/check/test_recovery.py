"""A save without its metadata gives each key its own values, or none."""

import io
import itertools
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import dcp_inspect as di
from dcp_inspect.check.recovery import evidence
from dcp_inspect.check.recovery.closeness import placing
from dcp_inspect.cli import main
from tests import corpus, versions
from tests.check import changed_jobs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STEPS = (10, 11, 60)


def train(folder):
    """FSDP2 on two ranks, with two files for each, and objects that grow."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    blocks = [(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*itertools.chain(*blocks), nn.Linear(32, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for step in range(1, STEPS[-1] + 1):
        batch = torch.randn(16, 32)
        (loss := (model(batch) - batch[:, :3]).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step in STEPS:
            torch.save(torch.ones(step), nested := io.BytesIO())
            state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
            state |= {"step": step, "losses": tuple(losses), "nested": nested}
            writer = dcp.FileSystemWriter(f"{folder}/step_{step}", sync_files=False, thread_count=2)
            dcp.save(state, storage_writer=writer)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    versions.skip_on_torch_2_6("cannot train with FSDP2 on the CPU")
    folder = tmp_path_factory.mktemp("trained")
    di.launch(train, 2, (str(folder),), device="cpu")
    return folder


@pytest.fixture
def run(trained, tmp_path):
    """Step 11 has lost its metadata."""
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "step_11" / ".metadata").unlink()
    return folder


def codes(report):
    return set(report.findings.code)


def assert_never_wrong(ckpt, truth):
    """Returns the keys that read."""
    truth = truth if isinstance(truth, di.Checkpoint) else di.open(truth)
    intact = ckpt.check().intact_keys
    assert di.diff(ckpt, truth, keys=intact).equal
    for key in set(ckpt) - set(intact):
        with pytest.raises(di.DamageError):
            ckpt.read(key)
    return set(intact)


@pytest.mark.parametrize("step", [11, 60])
def test_every_key_comes_back(step, run, trained):
    (run / f"step_{step}" / ".metadata").unlink(missing_ok=True)
    before = sorted(run.rglob("*"))
    ckpt = di.recover(run / f"step_{step}", keep_unproven=True)
    assert di.diff(ckpt, trained / f"step_{step}").equal and ckpt.read("step") == step
    report = ckpt.check(deep=True)
    assert report.ok and codes(report) <= {"recovered", "key-unproven"}
    assert "step_10" in repr(ckpt) and "step_10" in repr(report)
    assert not {f"model.{layer}.weight" for layer in (0, 3, 6, 9)} & set(ckpt.unproven_keys)
    assert sorted(run.rglob("*")) == before


def test_unproven_keys_are_withheld_and_the_error_says_how_to_get_them(run, trained):
    (run / "step_60" / ".metadata").unlink()
    ckpt = di.recover(run / "step_60")
    unproven = ckpt.unproven_keys
    assert assert_never_wrong(ckpt, trained / "step_60") == set(ckpt) - set(unproven)
    assert codes(ckpt.check()) == {"recovered", "key-withheld"}
    advice = r"keep_unproven=True.*safe if the code did not change"
    with pytest.raises(di.DamageError, match=advice):
        ckpt.read(unproven[0])
    with pytest.raises(di.DamageError, match=advice):
        ckpt.export(run / "copy", format="dcp")


def test_first_moments_counters_and_settings_are_proven_by_their_neighbours(run):
    (run / "step_60" / ".metadata").unlink()
    unproven = di.recover(run / "step_60").unproven_keys
    assert "optim.state.3.weight.exp_avg" not in unproven
    assert not [key for key in unproven if key.endswith("step") or "param_groups" in key]


def test_seeded_runs_with_changed_state_dicts_give_no_wrong_value(tmp_path):
    counts, wrong = changed_jobs.survey([2, 1042, 1094, 2001, 3034, 3041], tmp_path, changes=4)
    assert wrong == []
    assert counts["changed keys proven"] > 100
    assert counts["unchanged keys proven"] > 0.8 * counts["unchanged keys"]


def recovered_keys(folder, before, now, kept_share=1):
    """The keys that read, all with their own values."""
    corpus.save(before, folder / "step_1")
    path = corpus.save(now, folder / "step_2")
    (path / ".metadata").unlink()
    file = path / "__0_0.distcp"
    os.truncate(file, int(file.stat().st_size * kept_share))
    right, wrong = changed_jobs.right_and_wrong(di.recover(path), now)
    assert wrong == []
    return set(right)


def test_tied_weights_that_moved_to_the_front_of_a_cut_file_are_not_proven(tmp_path):
    q, k, tied = (torch.randn(64, 64) for _ in range(3))
    before = {"q": q, "k": k, "embed": tied, "head": tied}
    now = {key: before[key] + 0.01 for key in ("embed", "head", "q", "k")}
    assert recovered_keys(tmp_path, before, now, 0.6) == set()


@pytest.mark.parametrize("shape", [(8, 16), (7, 9)], ids=["the last one left", "the only one"])
def test_a_replaced_tensor_is_not_proven_by_elimination(shape, tmp_path):
    torch.manual_seed(7)
    before = drifted(1) | {"old": torch.randn(shape)}
    now = drifted(2) | {"new": torch.randn(shape)}
    assert recovered_keys(tmp_path, before, now) >= set("abcd")


def test_a_moving_average_in_the_place_of_its_lost_weights_is_not_proven(tmp_path):
    weights, drift = torch.randn(64, 64), 0.01 * torch.randn(64, 64)
    before = {"weights": weights, "average": weights - drift}
    now = {"average": weights, "weights": weights + drift}
    assert recovered_keys(tmp_path, before, now, 0.7) == set()


def test_first_moments_that_alone_changed_places_are_not_proven(tmp_path):
    torch.manual_seed(0)
    scales = {name: torch.randn(32, 32).exp() for name in "abc"}

    def adam():
        state = {}
        for name, scale in scales.items():
            state[f"state.{name}.exp_avg"] = scale * torch.randn(32, 32)
            state[f"state.{name}.exp_avg_sq"] = scale**2
        return state

    now = list(adam().items())
    now[0], now[2] = now[2], now[0]
    assert "state.c.exp_avg" in recovered_keys(tmp_path, adam(), dict(now))


@pytest.mark.parametrize("seed", range(4))
def test_cut_and_absent_files_lose_only_their_own(seed, run, trained):
    rng, truth = random.Random(seed), di.open(trained / "step_11")
    gone, *cut = rng.sample(sorted(set(truth.shards.file)), 3)
    for folder in (run / "step_11", shutil.copytree(truth.path, run.parent / "described")):
        (folder / gone).unlink()
        ends = truth.shards.query("file == @cut[0]").file_offset.tolist()
        os.truncate(folder / cut[0], random.Random(seed).choice(ends))
        os.truncate(folder / cut[1], (folder / cut[1]).stat().st_size * (seed + 1) // 5)
    ckpt = di.recover(run / "step_11", keep_unproven=True)
    described = di.open(run.parent / "described")
    assert ckpt.check().casualties.equals(described.check().casualties)
    assert assert_never_wrong(ckpt, truth)


def test_a_save_that_was_killed_over_an_older_one_is_refused(trained, tmp_path):
    older, newer = trained / "step_10", trained / "step_11"
    mixed = di.testing.overwrite(older, tmp_path / "mixed", newer, killed_after=[0])
    with pytest.raises(di.DamageError) as raised:
        di.recover(mixed, keep_unproven=True)
    assert raised.value.code == "overwrite-suspected"
    finished = di.testing.overwrite(older, tmp_path / "finished", newer)
    assert di.diff(di.recover(finished), newer).equal


def test_a_complete_temporary_file_needs_no_other_step(trained, tmp_path):
    folder = di.testing.unfinished_metadata(trained / "step_11", tmp_path / "alone")
    shutil.copy(trained / "step_11" / ".metadata", folder / ".metadata.tmp")
    ckpt = di.recover(folder)
    assert di.diff(ckpt, trained / "step_11").equal and codes(ckpt.check(deep=True)) == {
        "recovered"
    }
    os.truncate(folder / ".metadata.tmp", 500)
    with pytest.raises(FileNotFoundError, match="`like`"):
        di.recover(folder)
    assert di.diff(di.recover(folder, di.open(trained / "step_10")), trained / "step_11").equal


def test_a_damaged_neighbour_is_passed_over(run):
    (run / "step_10" / "__0_0.distcp").unlink()
    assert "step_60" in repr(di.recover(run / "step_11"))


def test_parts_of_steps_at_a_url(run, trained):
    memory = fsspec.filesystem("memory")
    for step in STEPS:
        memory.put(str(run / f"step_{step}"), f"/recovery/step_{step}/actor", recursive=True)
    try:
        assert di.diff(di.recover("memory://recovery/step_11/actor"), trained / "step_11").equal
    finally:
        memory.rm("/recovery", recursive=True)


def test_the_command_and_the_findings_that_lead_to_it(run, trained, tmp_path, capsys):
    assert main(["check", str(run / "step_11")]) == 1
    assert "recover" in capsys.readouterr().out and "recover" in repr(di.scan(run))
    assert main(["recover", str(run / "step_11"), str(tmp_path / "new")]) == 0
    assert "Recovered" in (told := capsys.readouterr().out) and "only as a copy" not in told
    assert di.diff(tmp_path / "new", trained / "step_11").equal
    os.truncate(run / "step_11" / "__1_1.distcp", 9000)
    assert main(["recover", str(run / "step_11"), str(tmp_path / "part")]) == 1


def drifted(step, shape=(8, 16)):
    generator = torch.Generator().manual_seed(0)
    state = {key: torch.randn(shape, generator=generator) for key in "abcd"}
    generator.manual_seed(step)
    state = {key: w + 0.02 * torch.randn(shape, generator=generator) for key, w in state.items()}
    return state | {"e": torch.full((3,), step), "tokens": 5000 * step, "epoch": step, "name": "x"}


def killed(folder, state, **options):
    """Step 1 as usual, and `state` as step 2 without its metadata."""
    for step, saved in ((1, drifted(1, state["a"].shape)), (2, state)):
        writer = dcp.FileSystemWriter(folder / f"step_{step}", sync_files=False, **options)
        corpus.save(saved, folder, storage_writer=writer)
    (folder / "step_2" / ".metadata").unlink()
    return folder / "step_2"


@pytest.mark.parametrize(
    ("order", "moved", "shape"),
    [
        ("b a c d e tokens epoch name", "a b", (8, 16)),
        ("a c d b e tokens epoch name", "b c d", (8, 16)),
        ("a b d c e tokens epoch name", "c d", (5,)),
        ("a b c d e epoch tokens name", "tokens epoch", (8, 16)),
        ("a b c d e tokens name epoch", "epoch name", (8, 16)),
    ],
)
def test_items_that_changed_places_are_withheld(order, moved, shape, tmp_path):
    state = {key: drifted(2, shape)[key] for key in order.split()}
    ckpt = di.recover(killed(tmp_path, state), keep_unproven=True)
    findings = ckpt.check().findings
    assert set(findings.key[findings.code == "key-withheld"]) == set(moved.split())
    assert (
        assert_never_wrong(ckpt, corpus.save(state, tmp_path / "truth"))
        == state.keys() - moved.split()
    )
    with pytest.raises(di.DamageError) as raised:
        ckpt.read(moved.split()[0])
    assert raised.value.code == "key-withheld"


def test_small_tensors_that_moved_put_the_order_in_doubt(tmp_path):
    torch.manual_seed(0)
    steady = {key: torch.randn(8) for key in "ab"}
    for step, order in ((1, "abxy"), (2, "bayx")):
        values = steady | {key: torch.randn(9) for key in "xy"}
        path = corpus.save({key: values[key] for key in order}, tmp_path / f"step_{step}")
    (path / ".metadata").unlink()
    report = di.recover(path).check()
    assert not report.intact_keys


def recovered_numbers(folder, wrap, before, now):
    """The values of the keys that are proven."""
    for step, numbers in enumerate((before, now)):
        path = corpus.save({key: wrap(n) for key, n in numbers.items()}, folder / f"step_{step}")
    (path / ".metadata").unlink()
    ckpt = di.recover(path)
    return {key: ckpt.read(key) for key in ckpt.check().intact_keys}


ADAM_STEPS = [f"optim.state.{number}.step" for number in range(9)]


@pytest.mark.parametrize(
    "wrap", [lambda n: n, lambda n: [n], torch.tensor, lambda n: torch.full((99,), n)]
)
@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"step": 100, "samples": 200}, {"samples": 400, "step": 200}),
        ({"loss": 2.0, "val": 3.0}, {"val": 2.1, "loss": 2.9}),
        ({"last": 2.5, "best": 2.5, "previous": 2.7}, {"previous": 2.5, "best": 2.5, "last": 2.69}),
        (
            dict.fromkeys(ADAM_STEPS, 100) | {"samples": 200},
            {"samples": 400} | dict.fromkeys(ADAM_STEPS[::-1], 200),
        ),
    ],
    ids=["counters", "losses", "copies", "among steps"],
)
def test_a_swapped_number_that_lands_near_another_is_not_proven(wrap, before, now, tmp_path):
    proven = recovered_numbers(tmp_path, wrap, before, now)
    torch.testing.assert_close(proven, {key: wrap(now[key]) for key in proven}, rtol=0, atol=0)


def test_numbers_that_cannot_be_confused_are_proven(tmp_path):
    def numbers(step):
        steps = dict.fromkeys(ADAM_STEPS, torch.tensor(float(step)))
        steps["optim.state.0.exp_avg"] = torch.zeros(2)
        return steps | {"tokens": torch.tensor(5e3 * step), "step": step, "lr": 1e-3, "eps": 1e-8}

    proven = recovered_numbers(tmp_path, lambda n: n, numbers(10), numbers(11))
    torch.testing.assert_close(proven, numbers(11), rtol=0, atol=0)


def test_no_permutation_of_a_real_run_is_called_proven(trained):
    rng = random.Random(0)
    states = [di.open(trained / f"step_{step}").state_dict(flat=True) for step in STEPS]
    for new, shape in itertools.product(states[1:], [(32,), (32, 32), (3,)]):
        keys = [key for key, value in new.items() if getattr(value, "shape", None) == shape]
        old, found = (torch.stack([s[k].ravel() for k in keys]).double() for s in (states[0], new))
        for _ in range(30):
            order, moved = np.arange(len(keys)), rng.sample(range(len(keys)), rng.choice([2, 3]))
            order[moved] = moved[1:] + moved[:1]
            proven = placing(found[order].numpy(), old.numpy(), order, None).recognised
            assert not proven[moved].any() and (proven.any() or len(keys) == 3)


@pytest.mark.parametrize("width", [4, 16, 32])
def test_short_noise_is_not_proven_by_chance(width):
    rng = np.random.default_rng(0)
    for _ in range(500):
        found, before = rng.normal(size=(2, 2, width))
        assert not placing(found, before, np.arange(2), None).recognised.any()


def test_crowds_are_compared_by_rank_and_by_key(run, trained, monkeypatch):
    monkeypatch.setattr(evidence, "_CROWD", 3)
    assert di.diff(di.recover(run / "step_11"), trained / "step_11").equal
    swap = {key: drifted(2)[key] for key in [*"bacde", "tokens", "epoch", "name"]}
    assert {*"cd"} == {*"abcd"} & {*di.recover(killed(run.parent, swap)).check().intact_keys}


def test_a_rank_local_save_that_one_rank_did_not_finish(tmp_path):
    for step in (1, 2):
        di.testing.healthy(tmp_path / f"step_{step}", drifted(step), ranks=2, rank_local=True)
    truth = shutil.copytree(tmp_path / "step_2", tmp_path / ".truth")
    (own := tmp_path / "step_2" / "__1.metadata").rename(f"{own}.tmp")
    for _ in ("complete", "cut"):
        ckpt = di.recover(tmp_path / "step_2")
        assert di.diff(ckpt, truth).equal and ckpt.check(deep=True).ok
        os.truncate(f"{own}.tmp", 99)


def test_a_cut_file_with_a_new_first_key_gives_no_shifted_values(tmp_path):
    folder = killed(tmp_path, {"new": torch.randn(8, 16)} | drifted(2))
    os.truncate(folder / "__0_0.distcp", di.open(tmp_path / "step_1").shards.file_offset.max())
    assert not set("abcd") & set(di.recover(folder).check().intact_keys)


def test_an_unrelated_run_proves_nothing(tmp_path):
    folder = killed(tmp_path, drifted(2) | {key: torch.randn(8, 16) for key in "abcd"})
    assert not set("abcd") & set(di.recover(folder).check().intact_keys)


@pytest.mark.parametrize(
    "changes",
    [{"b": torch.ones(16, 8)}, {"b": torch.ones(8, 16).int()}, {"z": torch.ones(99)}, {"z": 1}],
    ids=["shape", "dtype", "another tensor", "another object"],
)
def test_files_that_do_not_line_up_are_refused(changes, tmp_path):
    with pytest.raises(ValueError, match="`like`"):
        di.recover(killed(tmp_path, drifted(2) | changes))


def test_files_of_swapped_ranks_are_noticed(run, trained):
    for number in "01":
        first, second = (run / "step_11" / f"__{rank}_{number}.distcp" for rank in "01")
        first.rename(run / "aside"), second.rename(first), (run / "aside").rename(second)
    with pytest.raises(ValueError, match="`like`"):
        di.recover(run / "step_11")


@pytest.mark.parametrize("form", ["zstd", "safetensors"])
def test_other_ways_to_store_items(form, tmp_path):
    versions.skip_on_torch_2_6(f"cannot write {form}")
    from torch.distributed.checkpoint import _extension, filesystem

    if form == "zstd":
        options = {"_extensions": [_extension.ZStandard()]}
    elif hasattr(filesystem, "SerializationFormat"):
        options = {"serialization_format": filesystem.SerializationFormat.SAFETENSORS}
    else:
        pytest.skip("this torch has no SerializationFormat")
    state = drifted(2, (300, 300)) | {"name": "a longer one" * 3}
    folder, truth = killed(tmp_path, state, **options), corpus.save(state, tmp_path / "truth")
    assert di.diff(di.recover(folder), truth).equal and di.recover(folder).check(deep=True).ok
    os.truncate(folder / "__0_0.distcp", (folder / "__0_0.distcp").stat().st_size // 2)
    assert {"tokens"} < assert_never_wrong(di.recover(folder), truth) < state.keys()


def test_a_flipped_bit_costs_only_its_item(run, trained):
    key = "model.3.weight"
    folder = di.testing.flip_bit(trained / "step_11", run / "step_12", key)
    (folder / ".metadata").unlink()
    assert set(di.recover(folder).check(deep=True).casualties.key) == {key}


def test_objects_without_a_visible_end_are_refused(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value if torch.is_tensor(value) else io.BytesIO(pickle.dumps(value))

    for step in (1, 2):
        corpus.save(drifted(step), tmp_path / f"step_{step}", planner=Planner())
    (tmp_path / "step_2" / ".metadata").unlink()
    with pytest.raises(di.UnsupportedError, match=r"neither a torch\.save archive"):
        di.recover(tmp_path / "step_2")


KILLED_AT_EACH_LIMIT = """
import os, pathlib, pickle, resource, signal, sys, torch, torch.distributed.checkpoint as dcp
state = torch.load(sys.argv[1])
dcp.save(state, checkpoint_id=sys.argv[2] + "/whole")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
for point in sys.argv[3:]:
    if not os.fork():
        if point.isdigit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(point), int(point)))
        else:
            setattr(pickle if point == "dump" else pathlib.Path, point, die)
        dcp.save(state, checkpoint_id=f"{sys.argv[2]}/{point}")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_real_save_killed_at_each_point(tmp_path):
    """The system ends the writer when its file reaches a limit, or it dies in its last steps."""
    versions.skip_on_torch_2_6("writes shorter items than these limits are chosen for")
    like = corpus.save(drifted(1), tmp_path / "like")
    torch.save(drifted(2), tmp_path / "state.pt")
    points = [
        *map(str, range(2000, (like / "__0_0.distcp").stat().st_size, 1300)),
        "dump",
        "rename",
    ]
    command = [sys.executable, "-c", KILLED_AT_EACH_LIMIT, tmp_path / "state.pt", tmp_path, *points]
    statuses = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert set(map(int, statuses)) == {-signal.SIGXFSZ, -signal.SIGKILL}
    counts = [
        len(
            assert_never_wrong(
                di.recover(tmp_path / point, like, keep_unproven=True), tmp_path / "whole"
            )
        )
        for point in points
    ]
    assert counts == sorted(counts) and set(counts) == set(range(1, len(drifted(2)) + 1))
