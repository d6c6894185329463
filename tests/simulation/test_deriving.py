"""Ranks that are not run: they come out as if they were, or else they are run."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dcp_inspect as di
from tests.simulation import jobs


def staged(mesh):
    """Stages of unequal length, uneven shards, experts on a mesh of their own, numbered keys."""
    stage, rank = mesh.get_local_rank("pp"), dist.get_rank()
    own = DeviceMesh("cpu", mesh.mesh.reshape(2, 3, 6), mesh_dim_names=("pp", "ep", "edp"))
    state = {f"rng{rank:02}": torch.zeros(2), "step": 3}
    for layer in range(stage + 1):
        weight = distribute_tensor(torch.ones(13, 2), mesh["dp", "tp"], [Shard(0), Replicate()])
        state[f"stage{stage}.{layer}"] = weight
    state["experts"] = distribute_tensor(torch.ones(6, 2), own["ep"], [Shard(0)])
    return state


def test_derived_ranks_are_as_if_they_had_been_run():
    mesh = {"pp": 2, "dp": 9, "tp": 2}
    derived, run = di.simulate(staged, mesh), di.simulate(staged, mesh, every_rank=True)
    assert not derived.ranks.was_run.all() and run.ranks.was_run.all()
    assert jobs.differences(derived.checkpoint, run.checkpoint) == []
    assert derived.ranks.drop(columns="was_run").equals(run.ranks.drop(columns="was_run"))
    assert derived.findings.equals(run.findings)
    assert len(derived.not_checked) == len(run.not_checked) + 1
    assert derived.checkpoint.summary().to_dict()["mesh"] == (2, 9, 2)


def test_a_branch_on_one_rank_of_a_thousand_is_found():
    def build(mesh):
        is_odd_one = dist.get_rank() // 2 == 258 and mesh.get_coordinate()[1] % 2
        return {"table": torch.zeros(3 if is_odd_one else 2)}

    job = di.simulate(build, {"dp": 512, "tp": 2})
    assert job.findings[["code", "rank"]].to_numpy().tolist() == [["shapes-differ", 517]]
    assert job.ranks.was_run.sum() < 40


def test_what_cannot_be_derived_is_run_on_every_rank():
    def build(mesh):
        return {f"file{int(os.environ['RANK']) ** 2}": 1}

    job = di.simulate(build, 18)
    assert job.ranks.was_run.all()
    assert set(job.checkpoint.keys()) == {f"file{rank**2}" for rank in range(18)}


def test_a_stage_that_is_read_from_the_environment_is_derived():
    def build(mesh):
        return {f"layer{n}": torch.zeros(1) for n in range(int(os.environ["RANK"]) // 64 + 1)}

    job = di.simulate(build, {"pp": 2, "dp": 64})
    assert job.ranks.bytes_held.tolist() == [4] * 64 + [8] * 64
    assert job.ranks.was_run.sum() < 20


@pytest.mark.parametrize("lowest", [False, True])
def test_writers_are_those_of_torchs_planner_on_a_large_mesh(lowest):
    """Torch breaks ties in the order of a set, which is that of the ranks only on a small mesh."""
    from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
    from torch.distributed.checkpoint import metadata as md
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

    def build(mesh):
        placements = [Replicate(), Shard(0)]
        return {
            f"w{n}": distribute_tensor(torch.ones(8 * n), mesh, placements) for n in range(1, 30)
        }

    job = di.simulate(build, (12, 8), dedup_save_to_lowest_rank=lowest)
    plans = []
    for rank in range(96):
        items = []
        for n in range(1, 30):
            chunk = md.ChunkStorageMetadata(torch.Size([rank % 8 * n]), torch.Size([n]))
            data = TensorWriteData(chunk, md.TensorProperties(torch.float32), torch.Size([8 * n]))
            index = md.MetadataIndex(f"w{n}", chunk.offsets)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        plans.append(SavePlan(items, planner_data={}))
    planned, _ = DefaultSavePlanner(dedup_save_to_lowest_rank=lowest).create_global_plan(plans)
    expected = {
        (item.index.fqn, tuple(item.index.offset), rank)
        for rank, plan in enumerate(planned)
        for item in plan.items
    }
    shards = job.checkpoint.shards[["key", "offsets", "rank"]]
    assert set(shards.itertuples(index=False, name=None)) == expected
    assert np.count_nonzero(job.ranks.bytes_written) == (8 if lowest else 96)
