"""`open`, `check_state` and `RecordingPlanner` see one live state dict alike."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

import dcp_inspect as di
from dcp_inspect.live.trips.tensors import counting, distributed

LAYOUT = ["key", "shape", "shards", "mesh", "placements", "evidence"]


def described(ckpt):
    boxes = ckpt.shards[["key", "offsets", "sizes"]]
    return ckpt.tensors[LAYOUT].sort_values("key").to_dict("records"), set(
        boxes.itertuples(False, None)
    )


def look(folder):
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), counting((7, 4))
    state = {
        "grid": distributed(whole, mesh, "S(0), S(1)"),
        "copies": distributed(whole, mesh, "R, R"),
        "column": distributed(whole, mesh["tp"], "S(1)"),
        "plain": torch.zeros(1024, 1024),
    }
    dcp.save(state, checkpoint_id=folder, planner=di.RecordingPlanner())
    live = di.open(state)
    assert torch.equal(live.read("copies"), whole)
    with pytest.raises(di.UnsupportedError):
        live.read("grid")
    odd = {"sum": DTensor.from_local(whole, mesh, [Partial()] * 2), "in": {"net": torch.nn.ReLU()}}
    cautions = " ".join(di.open(odd).summary().to_dict()["cautions"])
    codes = set(di.check_state(odd).findings.code)
    assert codes == {"partial-placement", "nested-stateful"}
    assert all(code in cautions for code in codes)
    return described(live), live.world_size


def test_live_dtensors_have_the_layout_that_a_save_records(tmp_path):
    seen = di.launch(look, 4, args=(tmp_path,), device="cpu")
    assert seen == [(described(di.open(tmp_path)), 4)] * 4


def test_weights_are_tied_if_they_share_memory_whatever_their_values():
    shared, values = torch.zeros(8, 4), torch.randn(6, 4)
    model = {"embed.weight": shared, "head.weight": shared, "a.weight": values}
    state = {"model": model | {"b.weight": values.clone(), "row.weight": shared[0]}}
    assert di.open(state).summary().to_dict()["tied"] == {"model.head.weight": "model.embed.weight"}
