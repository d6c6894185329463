"""Every state is checked in one launch, which also shows that a fault leaves the group usable."""

import random
import threading
import time
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import dcp_inspect as di
from dcp_inspect.holdings.torch_private import StridedShard
from dcp_inspect.live.state.digests import object_digest
from tests.live.processes import errors


def states(rank):
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    whole = torch.arange(24.0).reshape(8, 3)
    rows = distribute_tensor(whole, line, [Shard(0)])
    stage_rows = distribute_tensor(whole, grid["dp"], [Shard(0)])

    class Calls:
        def __init__(self, call=int):
            self.call = call

        def state_dict(self):
            self.call()
            return {"step": 1}

        def load_state_dict(self, state):
            pass

    def reduce(group=None):
        dist.all_reduce(torch.ones(1), group=group)

    def swallow():
        try:  # noqa: SIM105
            reduce()
        except Exception:
            pass

    def ring():
        sent = dist.isend(torch.ones(1), (rank + 1) % 4)
        dist.recv(torch.ones(1), (rank - 1) % 4)
        sent.wait()

    def local(tensor, *placements):
        return DTensor.from_local(tensor, line, placements, shape=(8, 3), stride=(3, 1))

    def without(absent, value):
        return {} if rank == absent else {"x": value}

    def moment(parameter, tensor, name="w"):
        return {"model": {"w": parameter}, "optim": {"state": {name: {"exp_avg": tensor}}}}

    uneven = distribute_tensor(whole[:7], line, [Shard(0)])
    cured = DTensor.from_local(
        uneven.to_local().flatten().view_as(uneven.to_local()),
        uneven.device_mesh,
        uneven.placements,
        shape=uneven.shape,
        stride=uneven.stride(),
    )

    def flipped(state):
        return dict(reversed(state.items())) if rank == 2 else state

    return {
        "healthy": {
            "rows": rows,
            "b": whole,
            "n": {"lr": [0.1], "s": {"a", "b"}},
            "x": Calls(reduce),
        },
        "uneven shards": {"x": distribute_tensor(whole[:3], line, [Shard(0)])},
        "nan everywhere": {"x": torch.tensor(float("nan")), "y": float("nan")},
        "plain keys differ": {f"rng{rank}": rank, "b": whole},
        "plain keys reordered": flipped({"a": Calls(), "b": Calls(), "c": Calls(reduce), "d": 1}),
        "quiet stateful missing": without(1, Calls()),
        "stages": {f"stage{rank // 2}": Calls(stage_rows.full_tensor)},
        "ring": {"x": Calls(ring)},
        "cured moment": moment(uneven, cured),
        "factored moment": moment(rows, torch.ones(6)),
        "local moment": moment(rows, rows.to_local()),
        "uneven flat moment": moment(uneven, uneven.to_local().flatten()),
        "numbered moment": moment(rows, rows.to_local(), 0),
        "zero moment": moment(whole, whole.flatten().chunk(4)[rank]),
        "fresh moment": moment(rows, torch.zeros(2, 3)),
        "local average": {"w": rows, "x": rows.to_local()},
        "cursor": {"loader": {"cursor": 7 if rank == 3 else 5}},
        "rng": {"x": torch.manual_seed(rank).get_state()},
        "python rng": {"x": random.Random(rank % 2).getstate()},
        "replicas": {"x": local(whole + (rank == 1), Replicate())},
        "stage shards": {"x": stage_rows + rank // 2},
        "shapes": {"x": torch.ones(rank + 1)},
        "all_reduce missing": without(2, Calls(reduce)),
        "barrier missing": without(0, Calls(dist.barrier)),
        "objects missing": without(2, Calls(lambda: dist.all_gather_object([0] * 4, rank))),
        "full_tensor missing": without(2, Calls(rows.full_tensor)),
        "subgroup missing": without(3, Calls(lambda: reduce(grid.get_group("dp")))),
        "swallowed missing": without(2, Calls(swallow)),
        "reordered": flipped({"a": Calls(reduce), "b": Calls(reduce)}),
        "one rank reduces": {"x": Calls(reduce if rank == 1 else int)},
        "other collective": {"x": Calls(dist.barrier if rank == 1 else reduce)},
        "raises": {"x": Calls((lambda: 1 / 0) if rank == 1 else reduce)},
        "partial": {"x": local(whole, Partial())},
        "strided": {"x": local(whole[:2], StridedShard(0, split_factor=2))},
        "short": {"x": local(whole[: 1 if rank == 2 else 2], Shard(0))},
        "shard missing": without(2, rows),
        "two layouts": {"x": whole if rank == 0 else rows},
        "meta": {"x": whole.to("meta")},
        "lock": {"x": threading.Lock()},
        "duplicate": {"a": {"b": 1}, "a.b": 1},
        "hidden traps": {"nested": {"x": torch.nn.Identity()}, "milestones": {30: 1}},
    }


HEALTHY = [
    "healthy",
    "uneven shards",
    "nan everywhere",
    "plain keys differ",
    "plain keys reordered",
    "quiet stateful missing",
    "stages",
    "ring",
    "cured moment",
    "factored moment",
]
SHARD = "is a plain tensor, but has the size of each rank's shard of 'model.w'"
FAULTS = {
    "local moment": ("values-differ", "optim.state.w.exp_avg", SHARD),
    "uneven flat moment": ("shapes-differ", "optim.state.w.exp_avg", SHARD),
    "numbered moment": ("values-differ", "optim.state.0.exp_avg", SHARD),
    "zero moment": ("values-differ", "optim.state.w.exp_avg", SHARD),
    "local average": ("values-differ", "x", "the size of each rank's shard of 'w'"),
    "cursor": ("values-differ", "loader.cursor", "5 on ranks 0-2; 7 on rank 3"),
    "rng": ("values-differ", "x", "4 different values"),
    "python rng": ("values-differ", "x", "on ranks 1, 3"),
    "replicas": ("values-differ", "x", "one on ranks 0, 2, 3; one on rank 1"),
    "stage shards": ("values-differ", "x", "in [0:4, 0:3]"),
    "shapes": ("shapes-differ", "x", "float32 2 on rank 1"),
    "all_reduce missing": ("stateful-missing", "x", "missing on rank 2"),
    "barrier missing": ("stateful-missing", "x", "missing on rank 0"),
    "objects missing": ("stateful-missing", "x", "missing on rank 2"),
    "full_tensor missing": ("stateful-missing", "x", "missing on rank 2"),
    "subgroup missing": ("stateful-missing", "x", "missing on rank 3"),
    "swallowed missing": ("stateful-missing", "x", "missing on rank 2"),
    "reordered": ("stateful-order", "a", "'b', 'a' on rank 2"),
    "one rank reduces": ("collective-mismatch", "x", "no match on ranks 0, 2, 3"),
    "other collective": ("collective-mismatch", "x", "no match"),
    "raises": ("state-dict-failed", "x", "on rank 1: ZeroDivisionError"),
    "partial": ("partial-placement", "x", "Partial"),
    "strided": ("strided-shard", "x", "StridedShard(0, 2)"),
    "short": ("local-shape", "x", "1×3 where its layout declares 2×3 on rank 2"),
    "shard missing": ("shards-missing", "x", "[4:6, 0:3]"),
    "two layouts": ("shards-overlap", "x", "[2:8, 0:3]"),
    "meta": ("meta-tensor", "x", "meta device"),
    "lock": ("unpicklable-value", "x", "cannot pickle"),
    "duplicate": ("duplicate-key", "a.b", "two values"),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")

    def fn():
        found = {}
        for name, state in states(dist.get_rank()).items():
            found[name] = di.check_state(state).to_dict()
            if name in HEALTHY:  # torch agrees
                dcp.save(state, checkpoint_id=folder / name)
        return found

    per_rank = di.launch(fn, 4, timeout=100, device="cpu")
    assert all(other == per_rank[0] for other in per_rank)
    return per_rank[0]


@pytest.mark.parametrize("name", HEALTHY)
def test_what_torch_saves_well_raises_no_alarm(reports, name):
    assert [found for found in reports[name]["findings"] if found["severity"] != "info"] == []


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(reports, name):
    code, key, words = FAULTS[name]
    assert errors(reports[name]) == {(code, key)}
    assert words in reports[name]["findings"][0]["message"]
    assert reports[name]["findings"][0]["fix"]


def test_what_loads_in_a_surprising_way_is_a_warning(reports):
    found = {(f["severity"], f["code"], f["key"]) for f in reports["hidden traps"]["findings"]}
    assert found == {
        ("warning", "nested-stateful", "nested.x"),
        ("warning", "non-string-key", "milestones.30"),
    }


def test_a_local_shard_is_recognised_before_its_values_differ(reports):
    (found,) = reports["fresh moment"]["findings"]
    assert (found["severity"], found["code"]) == ("warning", "local-shard")
    assert "DTensor.from_local" in found["fix"]


def test_a_fresh_optimizer_takes_no_step():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    class Trainer:
        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

        def load_state_dict(self, state):
            pass

    report = di.check_state({"trainer": Trainer()})
    assert report.ok and not optimizer.state and optimizer.param_groups[0]["lr"] == 0.1
    assert model.weight.grad is None


def test_a_rank_that_never_calls_is_reported_and_later_calls_work():
    def fn():
        alone = di.check_state({}, timeout=0.3) if dist.get_rank() == 0 else None
        dist.barrier()
        time.sleep(0.05 * dist.get_rank())
        return alone, di.check_state({"step": 1}).ok

    (alone, first), *others = di.launch(fn, 3)
    assert errors(alone) == {("rank-absent", None)}
    assert "ranks 1, 2" in alone.findings.message[0]
    assert first and all(ok for _, ok in others)


def test_a_subgroup_and_a_rank_local_save_are_judged_as_such():
    def fn():
        rank = dist.get_rank()
        group, _ = dist.new_subgroups(2)
        state = {"cursor": rank // 2}
        ways = ({}, {"process_group": group}, {"use_collectives": False})
        return [di.check_state(state, **way).ok for way in ways]

    assert di.launch(fn, 4) == [[False, True, True]] * 4


def test_without_a_process_group_it_says_so_and_changes_nothing():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    report = di.check_state({"model": model, "optimizer": optimizer})
    assert report.ok and "no process group" in report.not_checked[-1]
    assert not optimizer.state
    with pytest.raises(di.CheckpointError, match="Put modules and optimizers in a dict"):
        di.check_state(model)


def test_an_iterator_in_the_state_is_not_consumed():
    order = iter([3, 1, 2])
    assert di.check_state({"order": order}).ok
    assert list(order) == [3, 1, 2]


def test_digests_follow_values_and_not_their_pickles():
    text, cycle = "a" * 30, []
    cycle.append(cycle)
    equal = [
        ([text, text], [text, "".join(["a"] * 30)]),
        ({0, 8}, {8, 0}),
        ((torch.arange(6)[:2],), (torch.arange(2),)),
        (np.random.default_rng(1), np.random.default_rng(1)),
        (random.Random(1), random.Random(1)),
        (cycle, cycle),
    ]
    different = [
        (1, 1.0),
        ([1], (1,)),
        (np.zeros(2), np.zeros((2, 1))),
        (np.random.default_rng(1), np.random.default_rng(2)),
        (random.Random(1), random.Random(2)),
        (range(1), range(2)),
        (deque([1]), deque([2])),
    ]
    assert all(object_digest(one) == object_digest(other) for one, other in equal)
    assert all(object_digest(one) != object_digest(other) for one, other in different)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged),
        lambda: torch.nn.LazyLinear(2).weight,
    ],
)
def test_a_tensor_that_dcp_cannot_write(tmp_path, make):
    assert errors(di.check_state({"x": make()})) == {("unpicklable-value", "x")}
    with pytest.raises(dcp.CheckpointException):
        dcp.save({"x": make()}, checkpoint_id=tmp_path)
