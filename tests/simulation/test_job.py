"""What a simulated job of 1,024 ranks answers, and which builds can be simulated."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import dcp_inspect as di
from tests import versions
from tests.plots.scenery import label_faults


def build(mesh):
    return {
        "step": 5,
        f"rank_{dist.get_rank()}": torch.zeros(1),
        "w": distribute_tensor(torch.ones(2048, 8), mesh, [Shard(0), Shard(1)]),
        "norm": distribute_tensor(torch.ones(128), mesh, [Shard(0), Replicate()]),
    }


@pytest.fixture(scope="module")
def job():
    return di.simulate(build, {"dp": 128, "tp": 8})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """What the job wants, but for its last rank's key, with `w` in four files by rows."""
    state = {"w": torch.ones(2048, 8), "norm": torch.ones(128), "step": 5}
    state |= {f"rank_{rank}": torch.zeros(1) for rank in range(1023)}
    folder = tmp_path_factory.mktemp("saved") / "ckpt"
    di.open(state).export(folder, format="dcp", mesh=4, placements={"w": "Shard(0)"}, sync=False)
    return folder


def test_ranks_and_nodes_have_coordinates_and_bytes(job):
    row = job.ranks.set_index("rank").loc[1001]
    assert (row.node, row.dp, row.tp, row.bytes_held) == (125, 125, 1, 4 * (16 + 1 + 1))
    assert job.ranks.bytes_written.sum() == job.checkpoint.tensors.nbytes.sum()
    assert job.nodes.bytes_held.tolist() == [8 * 72] * 128
    assert job.ok and list(job.findings.code) == ["keys-differ"]
    assert job.to_dict()["files"] == 1025
    assert len(job.to_dict()["ranks_run"]) == job.ranks.was_run.sum() < 20


def test_its_checkpoint_has_layouts_and_no_values(job, tmp_path):
    ckpt = job.checkpoint
    assert ckpt.layout("w").evidence == "recorded" and "dp=128 × tp=8" in repr(ckpt.layout("w"))
    assert ckpt.shards.query("key == 'rank_517'")["rank"].tolist() == [517]
    assert ckpt.check().ok and ckpt.to_html(tmp_path / "page.html").exists()
    assert ckpt.explore("w") is not None
    for ask in (
        lambda: ckpt.read("w"),
        lambda: ckpt.read("step"),
        lambda: ckpt["w"][0],
        lambda: ckpt.state_dict(),
        lambda: ckpt.stats(),
        lambda: ckpt.export(tmp_path / "copy.safetensors"),
        lambda: ckpt.storage_reader(),
        lambda: di.diff(ckpt, ckpt),
        lambda: ckpt.seal(),
    ):
        with pytest.raises(di.CheckpointError, match="simulated"):
            ask()


def test_its_pictures_have_room_for_their_labels(job, saved):
    plan = di.open(saved).plan_load(job)
    for figure in (job.plot(), job.checkpoint.plot("w"), job.checkpoint.plot(), plan.plot()):
        assert label_faults(figure) == []


def test_preflight_names_the_failing_ranks_though_they_were_not_run(job, saved, tmp_path):
    report = di.open(saved).preflight(job)
    assert report.failing_ranks == (1023,) and any("derived" in text for text in report.not_checked)
    assert report.keys.query("not loads").key.tolist() == ["rank_1023"]

    di.open(saved).export(tmp_path / "w", format="dcp", keys="w", sync=False)
    (tmp_path / "w" / "__2_0.distcp").unlink()
    findings = di.open(tmp_path / "w").preflight(job).findings.set_index("code")
    assert findings.severity["file-missing"] == "error"
    assert "ranks 512-767" in findings.message["file-missing"]


def test_an_unsharded_target_says_that_no_mesh_was_judged(saved):
    report = di.open(saved).preflight({"w": torch.empty(2048, 8, device="meta")})
    assert any("mesh" in text for text in report.not_checked)


def test_a_load_plan_needs_no_placements_and_its_advice_works(job, saved, tmp_path):
    ckpt = di.open(saved)
    plan = ckpt.plan_load(job, keys=["w", "norm"])
    by_hand = {"w": "Shard(0), Shard(1)", "norm": "Shard(0), Replicate()"}
    assert plan.equals(ckpt.plan_load({"dp": 128, "tp": 8}, by_hand, keys=["w", "norm"]))
    assert ckpt.plan_load(job).query("key == 'rank_7'")["rank"].tolist() == [7]
    assert "rank_1023" in ckpt.plan_load(job).summary().warnings[0]
    assert "export" in plan.summary().advice

    ckpt.export(tmp_path / "cut", format="dcp", mesh=job, keys=["w", "norm"], sync=False)
    after = di.open(tmp_path / "cut").plan_load(job, keys=["w", "norm"])
    assert after.chunk_bytes.equals(after.bytes_needed) and after.summary().advice is None
    with pytest.raises(di.CheckpointError, match="'norm'"):
        ckpt.plan_load({"dp": 128, "tp": 8}, {"w": by_hand["w"]})


def test_a_trillion_parameters_on_named_gpus_take_no_memory():
    versions.skip_on_torch_2_6("does not run FSDP2 on the CPU")

    def huge(mesh):
        torch.cuda.set_device(dist.get_rank() % 8)
        with torch.device("cuda"):
            model = nn.Sequential(nn.Linear(2**20, 2**20, bias=False), nn.LayerNorm(2**20))
        nn.init.trunc_normal_(model[0].weight)
        fully_shard(model.to(0).bfloat16().cuda(), mesh=init_device_mesh("cuda", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(1, 2**20, device="cuda:0", dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        copies = nn.parallel.DistributedDataParallel(nn.Linear(4096, 4096))
        copies(torch.ones(1, 4096)).sum().backward()
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    roles = di.simulate(huge, 2).checkpoint.summary().to_dict()["roles"]
    assert roles["model"]["nbytes"] == 2 * (2**40 + 2**21)
    assert roles["optimizer"]["numel"] == 2 * roles["model"]["numel"] + 3


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        (lambda: torch.ones(4096, 4096).sum().item(), "values of a tensor"),
        (lambda: torch.ones(4096, 4096)[0, :2].tolist(), "values of a tensor"),
        (lambda: dist.all_gather_object([None] * 2, "name"), "collective"),
    ],
)
def test_a_build_that_needs_values_is_told_so_with_its_line(needs, words):
    with pytest.raises(di.UnsupportedError, match=f"(?s){words}.*lambda"):
        di.simulate(lambda mesh: {"value": needs()}, 2)


def test_it_finds_what_check_state_finds_without_values():
    class Gathers:
        def __init__(self, mesh):
            self.weight = distribute_tensor(torch.ones(4), mesh, [Shard(0)])

        def state_dict(self):
            return {"weight": self.weight.full_tensor()}

        def load_state_dict(self, state):
            pass

    def faulty(mesh):
        rank = dist.get_rank()
        state = {
            "sum": DTensor.from_local(torch.ones(2), mesh, [Partial()]),
            "meta": torch.ones(2, device="meta"),
            "uneven": torch.ones(rank + 1),
            "position": rank,
            "nested": {"net": nn.ReLU()},
            "half": distribute_tensor(torch.ones(4), mesh, [Shard(0)]),
            "gathers": Gathers(mesh),
        }
        return {
            key: one for key, one in state.items() if rank == 0 or key not in ("half", "gathers")
        }

    def check():
        return di.check_state(faulty(init_device_mesh("cpu", (2,)))).findings

    real, job = di.launch(check, 2, device="cpu")[0], di.simulate(faulty, 2)
    columns = ["severity", "code", "key", "rank"]
    assert job.findings[columns].equals(real[columns]) and len(real) == 8
    assert job.checkpoint.summary().to_dict()["cautions"]
    errors = job.checkpoint.preflight(job).findings.query("code == 'target-invalid'")
    assert list(errors.key) == ["gathers"]  # which no rank could see alone


@pytest.mark.parametrize(
    "arguments",
    [({"w": 1}, 2), (build, [[0, 2]]), (build, 2**18), (build, "no mesh")],
    ids=["no function", "ranks left out", "past the limit", "no mesh"],
)
def test_arguments_that_make_no_sense_are_refused(arguments):
    with pytest.raises(di.CheckpointError):
        di.simulate(*arguments)
