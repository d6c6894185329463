"""Sharded targets, on real ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import dcp_inspect as di
from tests import versions
from tests.preflight.support import codes, keys_of, message, saved


def job(root):
    from dcp_inspect.holdings import torch_private as private

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    whole = torch.arange(20.0).reshape(5, 4)

    def blank(placement=None, mesh=mesh):
        return distribute_tensor(torch.full((5, 4), torch.nan), mesh, [placement or Shard(0)])

    def on_rank_0():
        box = private.ShardMetadata([0, 0], [5, 4], "rank:0/cpu")
        own = [] if rank else [private.LocalShard(torch.full((5, 4), torch.nan), box)]
        return private.sharded_tensor(own, [box], (5, 4), torch.float32)

    def attempt(folder, target, **options):
        report = di.open(f"{root}/{folder}").preflight(target, **options)
        try:
            dcp.load(target, checkpoint_id=f"{root}/{folder}", **options)
        except CheckpointException:
            return report, "raised"
        w = target.get("w", whole)
        parts = [s.tensor for s in w.local_shards()] if hasattr(w, "local_shards") else [w]
        parts = [part.to_local() if isinstance(part, DTensor) else part for part in parts]
        return report, "holes" if any(part.isnan().any() for part in parts) else "filled"

    sharded = distribute_tensor(whole, mesh, [Shard(0)])
    state = {"w": sharded, "config": {"a": 1}, "loader": {f"rank_{rank}": 1}}
    state |= {f"cursor_{rank}": 1, f"stage.layers.{rank}.weight": whole}
    dcp.save(state, checkpoint_id=f"{root}/good")
    if rank == 0:
        versions.save_alone({"w": sharded}, f"{root}/half")
        for count in (1, 3):
            numbered = {"loader": {f"rank_{n}": 1 for n in range(count)}}
            versions.save_alone(numbered, f"{root}/of_{count}")
    dist.barrier()
    own = {"loader": {f"rank_{rank}": 0}}
    blank_shard = DTensor.from_local(torch.zeros(5, 2), mesh, [Shard(1)])
    ghost = DTensor.from_local(
        sharded.to_local().to("meta"), mesh, [Shard(0)], shape=whole.shape, stride=(4, 1)
    )
    strided = DTensor.from_local(torch.zeros(5, 2), mesh, [private.StridedShard(1, split_factor=2)])
    # A collective on rank 0 alone would pair with a later one of rank 1, or hang.
    alone = None if rank else di.open(f"{root}/good").preflight({"w": blank_shard, **own})
    return {
        "alone": (alone, None),
        "columns": attempt("good", {"w": blank(Shard(1)), **own}),
        "renamed": attempt("good", {"v": blank(Shard(1))}, planner=di.RenamingPlanner({"w": "v"})),
        "sub-mesh": attempt("half", {"w": blank(mesh=DeviceMesh("cpu", [0]))}),
        "half": attempt("half", {"w": blank()}),
        "half, ShardedTensor": attempt("half", {"w": on_rank_0()}),
        "ShardedTensor": attempt("good", {"w": on_rank_0()}),
        "no local shard": attempt("good", {"w": on_rank_0(), "config": {"a": 0}}),
        "partial": attempt("good", {"w": DTensor.from_local(whole.clone(), mesh, [Partial()])}),
        "strided": (di.open(f"{root}/good").preflight({"w": strided}), None),
        "meta": (di.open(f"{root}/good").preflight({"w": ghost}), ghost.to_local().is_meta),
        "folder": (f"{root}/good", None),
        "grown": attempt("of_1", own),
        "shrunk": attempt("of_3", own),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    ranks = di.launch(job, 2, args=(str(tmp_path_factory.mktemp("ranks")),), device="cpu")
    return {case: [rank[case] for rank in ranks] for case in ranks[0]}


@pytest.mark.parametrize("case", ["columns", "renamed", "ShardedTensor"])
def test_clean_loads(outcomes, case):
    for report, outcome in outcomes[case]:
        assert outcome == "filled"
        assert report.ok and codes(report, "warning") == {"keys-unread"}
        assert "2 saved keys" in message(report, "keys-unread")  # the stages' weights


@pytest.mark.parametrize(
    ("case", "holed", "region"),
    [
        ("half", 1, "[3:5, 0:4]"),
        ("half, ShardedTensor", 0, "[3:5, 0:4]"),
        ("sub-mesh", 0, "[3:5, 0:4]"),
    ],
)
def test_a_hole_is_an_error_on_the_rank_that_holds_it(outcomes, case, holed, region):
    for rank, (report, outcome) in enumerate(outcomes[case]):
        assert outcome == ("holes" if rank == holed else "filled")
        assert report.ok == (rank != holed)
        assert region in message(report, "region-unfilled")


def test_a_rank_without_a_shard_falls_back_to_the_old_flattening(outcomes):
    (first, _), (second, outcome) = outcomes["no local shard"]
    assert outcome == "raised" and first.ok
    assert "flattening-fallback" in codes(second)


def test_placements_that_cannot_be_loaded(outcomes):
    for case in ("partial", "strided"):
        for report, _ in outcomes[case]:
            assert not report.ok and keys_of(report, "target-invalid") == {"w"}


def test_one_rank_can_ask_alone(outcomes):
    report, _ = outcomes["alone"][0]
    assert report.ok and report.keys.query("key == 'w'").loads.all()


def test_a_meta_dtensor_stays_meta(outcomes):
    assert [(report.ok, is_meta) for report, is_meta in outcomes["meta"]] == [(True, True)] * 2


def test_the_world_size_changed(outcomes):
    for report, outcome in outcomes["grown"]:
        assert outcome == "raised" and codes(report) >= {"world-size-changed"}
        assert "was 1 and is now 2" in message(report, "world-size-changed")
    for report, outcome in outcomes["shrunk"]:
        assert outcome == "filled" and codes(report, "warning") == {"world-size-changed"}
        assert "was 3 and is now 2" in message(report, "world-size-changed")


@pytest.mark.parametrize(
    "pattern", ["rank{}.rng", "loader.dp_rank_{}", "rng.rank.{}", "rng_rank-{}"]
)
def test_rank_numbers_without_a_process_group(tmp_path, pattern):
    def state(ranks):
        return {pattern.format(rank): torch.ones(2) for rank in ranks}

    ckpt = saved(state(range(4)), tmp_path)
    assert ckpt.preflight(state(range(4))).findings.empty
    assert not codes(ckpt.preflight(state([2])), "warning")
    for count, ok in ((2, True), (8, False)):
        report = ckpt.preflight(state(range(count)))
        assert report.ok == ok and not report.rename
        assert f"was 4 and is now {count}" in message(report, "world-size-changed")
    assert "at least 7" in message(ckpt.preflight(state([6])), "world-size-changed")


def test_a_bare_number_is_a_rank_if_that_rank_wrote_it(outcomes, tmp_path):
    ckpt = di.open(outcomes["folder"][0][0])
    cursors = {f"cursor_{rank}": 0 for rank in range(3)}
    assert "was 2 and is now 3" in message(ckpt.preflight(cursors), "world-size-changed")
    layer = {"stage.layers.2.weight": torch.ones(5, 4)}
    assert "world-size-changed" not in codes(ckpt.preflight(layer))
    alone = saved({"cursor_0": 1, "cursor_1": 1}, tmp_path)
    assert codes(alone.preflight(cursors)) == {"key-missing"}
