"""Tensors that tell DCP their chunks, instead of being cut as their placements say."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import dcp_inspect as di
from tests import versions
from tests.live.processes import errors

WHOLE = torch.arange(16.0).view(8, 2)
CUTS = {2: (0, 7, 8), 3: (0, 0, 3, 8)}


def uneven(mesh, hooks=("load", "save"), on_dtensor=False):
    """As Megatron-FSDP does it: two hooks on the local tensor, and no `__get_tensor_shard__`."""
    start, end = CUTS[mesh.size()][mesh.get_rank() :][:2]
    local = WHOLE[start:end].clone()
    tensor = DTensor.from_local(local, mesh, [Shard(0)], shape=WHOLE.shape, stride=WHOLE.stride())
    chunk = dcp.ChunkStorageMetadata(torch.Size((start, 0)), local.shape)
    data = TensorWriteData(chunk, TensorProperties(local.dtype), WHOLE.shape)

    def items(key, _):
        item = WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        return [item] * (end > start)

    owner = tensor if on_dtensor else tensor._local_tensor
    if "load" in hooks:
        owner.__create_chunk_list__ = lambda: [chunk]
    if "save" in hooks:
        owner.__create_write_items__ = items
    return {"w": tensor}


def test_uneven_shards_with_two_hooks_are_scrambled_and_compared():
    report = di.roundtrip(uneven, 2, 3)
    assert report.ok and report.findings.empty and report.keys.proven.all(), report
    assert torch.equal(report.checkpoint.read("w"), WHOLE)


def test_check_state_goes_by_the_hooks_that_the_save_will_use(tmp_path):
    def fn():
        mesh = init_device_mesh("cpu", (2,))
        variants = {
            "both": uneven(mesh),
            "on the DTensor": uneven(mesh, on_dtensor=True),
            "save": uneven(mesh, ["save"]),
            "load": uneven(mesh, ["load"]),
        }
        for name, state in variants.items():
            dcp.save(state, checkpoint_id=tmp_path / name, planner=di.RecordingPlanner())
        return {name: list(di.check_state(s).findings.code) for name, s in variants.items()}

    found = di.launch(fn, 2, device="cpu")[0]
    assert found == {"both": [], "on the DTensor": [], "save": [], "load": ["bad-chunks"]}
    for name, codes in found.items():  # what torch wrote agrees
        assert di.open(tmp_path / name).check(deep=True).ok == (not codes)
    assert di.open(tmp_path / "on the DTensor").layout("w").evidence != "recorded"


def checkpointable(mesh=None, shift=0):
    """Two blocks of rows in one padded buffer."""
    size, rank = dist.get_world_size(), dist.get_rank()
    rows = 4 // size
    starts = (rank * rows, 4 + rank * rows)
    tensor = torch.cat([torch.full((1, 2), float(rank)), *(WHOLE[s : s + rows] for s in starts)])
    tensor.global_shape, tensor.local_sizes = (8, 2), ((rows, 2),) * 2
    tensor.global_offsets = tuple((start + shift, 0) for start in starts)
    tensor.local_offsets = ((1, 0), (1 + rows, 0))
    return {"w": tensor}


@versions.needs_checkpointable_tensor
def test_a_checkpointable_tensor_is_its_shards():
    report = di.roundtrip(checkpointable, 2, 4)
    assert report.ok and report.findings.empty and report.keys.proven.all(), report
    assert report.keys["shape"][0] == (8, 2) and torch.equal(report.checkpoint.read("w"), WHOLE)

    def fn(path):
        return di.open(path).preflight(checkpointable()).ok

    assert di.launch(fn, 2, args=(report.checkpoint.path,)) == [True, True]


@versions.needs_checkpointable_tensor
def test_a_checkpointable_tensor_that_torch_refuses_is_an_error():
    report = di.roundtrip(partial(checkpointable, shift=1), 2)
    assert errors(report) == {("bad-chunks", "w"), ("save-failed", None)}
