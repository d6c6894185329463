import gc
import json
import random
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import dcp_inspect as di
from dcp_inspect.holdings.pieces import local_part
from dcp_inspect.holdings.torch_private import StridedShard
from dcp_inspect.live.trips.tensors import counting, distributed, torch_placements
from tests import versions
from tests.live.processes import errors

WHOLE = torch.arange(35.0).reshape(7, 5)


def rows(mesh, whole=WHOLE):
    return {"weight": distribute_tensor(whole, mesh, [Shard(0)] * mesh.ndim), "step": 3}


def trained(mesh, steps=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    for _ in range(steps):
        model(torch.arange(4)).sum().backward()
        optimizer.step()
        schedule.step()
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


class LoadsNothing(dcp.DefaultLoadPlanner):
    def create_local_plan(self):
        return dcp.LoadPlan([])


def statuses(report):
    return dict(zip(report.keys.key, report.keys.status, strict=True))


def test_a_resharded_round_trip_and_all_that_it_reports():
    report = di.roundtrip(rows, {"dp": 2, "tp": 2}, 3)
    assert report.ok and report.findings.empty and not report.not_checked
    assert statuses(report) == {"weight": "equal", "step": "equal"}
    weight = report.keys.iloc[0]
    assert (weight.saved_as, weight.loaded_as) == (
        "[Shard(0), Shard(0)] on mesh 2×2",
        "[Shard(0)] on mesh 3",
    )
    assert report.keys.proven.all()
    save, load = (report.ranks.query(f"phase == '{phase}'") for phase in ("save", "load"))
    assert save.nbytes.tolist() == [40, 40, 40, 20] and load.nbytes.tolist() == [60, 60, 20]
    assert (report.ranks.seconds > 0).all()
    assert save.file_bytes.sum() == sum(
        frame.file_length.sum() for frame in (report.checkpoint.shards, report.checkpoint.objects)
    )
    assert (load.file_bytes > load.nbytes).all()
    assert torch.equal(report.checkpoint.read("weight"), WHOLE)
    assert json.loads(json.dumps(report.to_dict()))["keys"][0]["key"] == "weight"
    assert "weight" in repr(report) and "weight" in report._repr_html_()


def test_modules_optimizers_and_schedulers_come_back():
    report = di.roundtrip(trained, 2, 1)
    assert report.ok, report
    proven = set(report.keys.key[report.keys.proven])
    assert {"model.1.num_batches_tracked", "optimizer.state.0.step", "schedule.last_epoch"} < proven
    assert "optimizer.param_groups.0.amsgrad" not in proven
    assert "came from the checkpoint" in report.not_checked[0]


@pytest.mark.parametrize("build", [rows, trained])
def test_a_load_that_does_nothing_fails_for_every_tensor(build):
    report = di.roundtrip(build, 2, load_planner=LoadsNothing)
    tensors = report.keys.dropna(subset="dtype").key
    assert len(tensors) and {("not-restored", key) for key in tensors} < errors(report)


def test_every_dtype_and_stride_is_scrambled_and_compared():
    def build(mesh):
        names = "bool uint8 int64 uint16 float16 bfloat16 float8_e4m3fn complex128".split()  # noqa: SIM905
        state = {name: WHOLE.to(getattr(torch, name)) for name in names}
        odd = torch.tensor([float("nan"), float("inf"), -0.0])
        return state | {
            "odd": odd,
            "scalar": torch.tensor(1),
            "turned": WHOLE.clone().T,
            "none": None,
        }

    def with_empty(mesh):
        return build(mesh) | {"empty": torch.ones(0, 3)}

    assert set(di.roundtrip(with_empty, 2).keys.status) == {"equal"}
    assert set(di.roundtrip(build, 1, load_planner=LoadsNothing).keys.status) == {"differs"}


def test_the_truth_is_memory_so_a_planner_that_corrupts_is_caught():
    class Corrupts(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            data = super().resolve_data(item)
            if item.index.offset == (4, 0):
                data = data.clone()
                data[1, 2] += 0.5
            return data

    report = di.roundtrip(rows, 2, 3, planner=Corrupts())
    assert errors(report) == {("wrong-values", "weight")}
    weight = report.keys.iloc[0]
    assert (weight.wrong, weight.max_abs, weight.wrong_ranks) == (1, 0.5, (1,))
    assert "first at [5, 2]" in report.findings.message[0]


def test_build_may_return_statefuls_without_a_dict():
    report = di.roundtrip(lambda mesh: tuple(trained(mesh).values()), 1)
    assert report.ok and {key.split(".")[0] for key in report.keys.key} == {
        "model",
        "optimizer",
        "state",
    }


def test_a_fresh_optimizer_loses_its_state():
    report = di.roundtrip(trained, 1, load_build=lambda mesh: trained(mesh, steps=0))
    assert errors(report) == {("not-loaded", "optimizer.state.0.step")}
    assert list(report.keys.status).count("not-loaded") == 12
    assert "get_state_dict" in report.findings.fix[0]


def test_a_stateful_that_forgets_to_load_is_caught():
    class Progress:
        def __init__(self, restores):
            self.epoch, self._seen, self.restores = 2, 640, restores

        def state_dict(self):
            return {"format": 1, "epoch": self.epoch, "seen": self._seen}

        def load_state_dict(self, state):
            if self.restores:
                self.epoch = state["epoch"]

    report = di.roundtrip(lambda mesh: {"half": Progress(True), "deaf": Progress(False)}, 2)
    lost = {"half.seen", "deaf.format", "deaf.epoch", "deaf.seen"}
    assert errors(report) == {("load-ignored", key) for key in lost}


def test_a_stateful_that_refuses_scrambled_values_is_still_checked():
    class Generators:
        def state_dict(self):
            return {"torch": torch.get_rng_state(), "python": random.getstate(), "world": 2}

        def load_state_dict(self, state):
            assert state["world"] == 2
            torch.set_rng_state(state["torch"])
            random.setstate(state["python"])

    def build(mesh):
        torch.manual_seed(dist.get_rank())
        random.seed(dist.get_rank())
        return {f"rng{dist.get_rank()}": Generators()}

    report = di.roundtrip(build, 2)
    assert report.ok, report
    assert set(report.keys.key[~report.keys.proven]) == {"rng0.world", "rng1.world"}


def test_values_that_differ_between_ranks_survive_only_a_rank_local_save():
    def build(mesh):
        return {"cursor": dist.get_rank(), "noise": torch.full((2,), dist.get_rank())}

    faults = {
        (code, key) for code in ("values-differ", "wrong-values") for key in ("cursor", "noise")
    }
    assert errors(di.roundtrip(build, 2)) == faults
    if versions.RANK_LOCAL:
        assert di.roundtrip(build, 2, use_collectives=False).ok
    else:
        with pytest.raises(di.LaunchError, match=r"needs torch 2\.9"):
            di.roundtrip(build, 2, use_collectives=False)


def test_a_destination_that_does_not_fit_is_explained_key_by_key():
    def other(mesh):
        return rows(mesh, WHOLE.T.contiguous()) | {"extra": 1}

    report = di.roundtrip(rows, 2, load_build=other)
    assert errors(report) == {
        ("load-failed", None),
        ("shape-changed", "weight"),
        ("not-saved", "extra"),
    }
    assert statuses(report)["step"] == "not-compared"


def test_a_value_under_an_integer_key_is_not_restored():
    report = di.roundtrip(
        lambda mesh: {"seen": {0: 5}}, 1, load_build=lambda mesh: {"seen": {0: 6}}
    )
    assert list(report.findings.code) == ["wrong-values", "non-string-key"]
    assert "saved 5, loaded 6" in report.findings.message[0]


def test_a_dtensor_may_live_on_some_of_the_ranks():
    report = di.roundtrip(lambda mesh: rows(dist.device_mesh.DeviceMesh("cpu", [0, 2])), 3, 4)
    assert report.ok and report.keys.proven.all()


def test_a_narrower_dtype_is_a_warning():
    report = di.roundtrip(
        lambda mesh: rows(mesh, WHOLE / 3), 2, load_build=lambda mesh: rows(mesh, WHOLE.half())
    )
    assert report.ok and list(report.findings.code) == ["values-cast"]


def test_a_lone_strided_shard_is_an_error_on_either_side():
    def strided(mesh):
        placements = [StridedShard(0, split_factor=2)]
        return {"weight": DTensor.from_local(torch.ones(4, 5), mesh, placements), "step": 3}

    def plain(mesh):
        return rows(mesh, torch.ones(8, 5))

    for save, load in ((strided, plain), (plain, strided)):
        report = di.roundtrip(save, 2, load_build=load)
        assert ("strided-shard", "weight") in errors(report)
        assert statuses(report)["weight"] == "faulty"


def test_async_save_with_another_writer_into_a_kept_folder(tmp_path):
    def writer(path):
        return dcp.FileSystemWriter(path, single_file_per_rank=False)

    report = di.roundtrip(trained, 2, 1, writer=writer, async_save=True, path=tmp_path / "kept")
    assert report.ok, report
    assert len(list((tmp_path / "kept").iterdir())) == len(report.keys) + 1


def test_meshes_may_permute_ranks_and_leave_some_out():
    if versions.TORCH_2_6:
        with pytest.raises(di.LaunchError, match="leaves out rank 0"):
            di.roundtrip(rows, 2, range(1, 3))
        assert di.roundtrip(rows, [[3, 1], [0, 2]], 2).ok
        return
    report = di.roundtrip(rows, [[3, 1], [0, 2]], range(1, 3))
    assert report.ok, report
    assert report.ranks.query("phase == 'load'")["rank"].tolist() == [1, 2]


def test_a_failed_assertion_names_its_rank():
    def verify(state):
        assert dist.get_rank() != 1, "moved"

    report = di.roundtrip(rows, 2, 1, verify=verify)
    assert errors(report) == {("verify-failed", None)} and report.findings["rank"][0] == 1


def test_an_empty_state_is_no_pass():
    assert errors(di.roundtrip(lambda mesh: {}, 1)) == {("nothing-saved", None)}


def test_the_temporary_folder_lives_as_long_as_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    checkpoint = di.roundtrip(rows, 1).checkpoint
    gc.collect()
    assert checkpoint.read("step") == 3
    del checkpoint
    with pytest.raises(di.LaunchError, match="build must return a dict"):
        di.roundtrip(lambda mesh: None, 1)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / ".metadata").write_text("precious")
    with pytest.raises(di.CheckpointError, match="is not empty"):
        di.roundtrip(rows, 1, path=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"build": {"step": 1}}, "build must be a function"),
        ({"save_mesh": (2, 0)}, "as a mesh"),
        ({"writer": dcp.FileSystemWriter("unused")}, "functions of the path"),
        ({"path": "memory://bucket/key"}, "local or mounted"),
        ({"in_group": True}, "needs a process group"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(di.CheckpointError, match=words):
        di.roundtrip(**{"build": rows, "save_mesh": 2} | options)


def test_our_idea_of_a_ranks_part_is_torchs():
    versions.skip_on_torch_2_6("cannot cut uneven strided shards")

    def fn():
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
        for spec in ("S(0),S(0)", "S(1),S(0)", "R,S(1)", "StridedShard(0,2),S(0)"):
            for whole in (counting((7, 5)), counting((1, 8))):
                ours = distributed(whole, mesh, spec)
                assert torch.equal(ours.redistribute(mesh, [Replicate()] * 2).to_local(), whole)
                theirs = distribute_tensor(whole, mesh, torch_placements(spec), src_data_rank=None)
                pieces = local_part("key", theirs).pieces
                assert len(pieces) == bool(theirs.to_local().numel())
                for (row, column), part in pieces:
                    assert torch.equal(whole[row:, column:][: len(part), : part.shape[1]], part)
        return True

    assert di.launch(fn, 4, device="cpu") == [True] * 4


@pytest.mark.gpu
def test_a_round_trip_on_gpus():
    report = di.roundtrip(rows, 2, 3, device="cuda")
    assert report.ok and set(report.ranks.device) == {"cuda"}
