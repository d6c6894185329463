import dataclasses
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh

import dcp_inspect as di
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import recorded
from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.live.trips.tensors import counting, distributed
from dcp_inspect.training import recording
from tests import versions

VERSION_1 = Path(__file__).parents[1] / "data" / "formats" / "recorded_v1"


def layout(ranks, names, *placements):
    return RecordedLayout(np.array(ranks), names, placements)


EXPECTED = {
    "grid": {layout([[0, 1], [2, 3]], ("dp", "tp"), "Shard(0)", "Shard(1)")},
    "strided": {layout([[0, 1], [2, 3]], ("dp", "tp"), "StridedShard(0, 2)", "Shard(0)")},
    "replicated": {layout([[0, 1], [2, 3]], ("dp", "tp"), "Replicate()", "Replicate()")},
    "column": {layout([0, 1], ("tp",), "Shard(1)"), layout([2, 3], ("tp",), "Shard(1)")},
    "stage0": {layout([0, 1], ("tp",), "Shard(0)")},
    "stage1": {layout([2, 3], ("tp",), "Shard(0)")},
}


def state(names=("dp", "tp")):
    mesh, whole = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=names), counting((8, 4))
    return {
        "grid": distributed(whole, mesh, "S(0), S(1)"),
        "strided": distributed(whole, mesh, "StridedShard(0, 2), S(0)"),
        "replicated": distributed(whole, mesh, "R, R"),
        "column": distributed(whole, mesh[names[1]], "S(1)"),
        f"stage{dist.get_rank() // 2}": distributed(whole, mesh[names[1]], "S(0)"),
        "plain": whole,
        "step": 3,
    }


def save_in_every_way(folder):
    class CopiesMetadata(dcp.FileSystemWriter):
        """As the writers of torch 2.9 and 2.10 do."""

        def finish(self, metadata, results):
            super().finish(dataclasses.replace(metadata), results)

    def save(name, values=None, *, how=dcp.save, **options):
        return how(
            values or state(), checkpoint_id=folder / name, planner=di.RecordingPlanner(**options)
        )

    dcp.save(state(), checkpoint_id=folder / "stock")
    save("plain")
    save("async", how=dcp.async_save).result()
    save("unflattened", flatten_state_dict=False)
    if versions.RANK_LOCAL:
        save("rank-local", how=partial(dcp.save, use_collectives=False))
    if not versions.TORCH_2_6:
        save("cache filled", state(("old", "names")), enable_plan_caching=True)
        save("cached", enable_plan_caching=True)
    recording._ALL_REPORT_UP_TO = 0
    save("large mesh")
    recording._WRITER_DROPS_ATTRIBUTES = True
    dcp.save(
        state(), storage_writer=CopiesMetadata(folder / "copied"), planner=di.RecordingPlanner()
    )


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    di.launch(save_in_every_way, 4, args=(folder,), device="cpu")
    return folder


def assert_recorded(path):
    checkpoint = di.open(path)
    evidence = checkpoint.tensors.set_index("key").evidence.to_dict()
    assert evidence == dict.fromkeys(EXPECTED, "recorded") | {"plain": "unsharded"}
    assert list(checkpoint.layout("strided").candidates) == [
        ((2, 2), ("StridedShard(0, 2)", "Shard(0)"))
    ]


@pytest.mark.parametrize("name", ["plain", "async", "unflattened", "cached", "large mesh"])
def test_every_mesh_and_placement_is_stored(saves, name):
    if name == "cached":
        versions.skip_on_torch_2_6("does not cache plans")
    text = di.open(saves / name)._index.recorded
    assert {key: set(held) for key, held in recorded.decode(text).items()} == EXPECTED
    assert len(json.loads(text)["meshes"]) == 3


@pytest.mark.parametrize(
    "name", ["plain", pytest.param("rank-local", marks=versions.needs_rank_local), "copied"]
)
def test_open_reports_recorded(saves, name):
    assert_recorded(saves / name)


def test_version_1_still_opens():
    assert_recorded(VERSION_1)


def test_the_data_files_are_those_of_the_stock_planner(saves):
    files = [
        {f.name: f.read_bytes() for f in (saves / n).glob("*.distcp")} for n in ("stock", "plain")
    ]
    assert len(files[0]) == 4 and files[0] == files[1]


def test_stock_torch_loads_it_without_this_package(saves):
    script = """
import sys; sys.modules["dcp_inspect"] = None
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
for name in ("plain", "copied"):
    dcp_to_torch_save(name, name + ".pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=saves, check=True, capture_output=True)
    for name in ("plain", "copied"):
        loaded = torch.load(saves / f"{name}.pt")
        assert loaded.keys() == {*EXPECTED, "plain", "step"}
        assert all(torch.equal(loaded[key], counting((8, 4))) for key in EXPECTED)


def document(**changes):
    mesh = {"shape": [2], "ranks": [0, 1], "names": None}
    group = {"layouts": [[0, ["Shard(0)"]]], "keys": ["weight"]}
    mesh, group = (
        {key: changes.get(key, value) for key, value in d.items()} for d in (mesh, group)
    )
    return json.dumps({"version": changes.get("version", 1), "meshes": [mesh], "groups": [group]})


def test_a_newer_version_asks_for_an_upgrade():
    assert recorded.decode(document()) == {"weight": (layout([0, 1], None, "Shard(0)"),)}
    with pytest.raises(UnsupportedError, match="Upgrade"):
        recorded.decode(document(version=2))


MALFORMED = [
    {"version": "1"},
    {"shape": [3]},
    {"shape": [-1, -2]},
    {"ranks": [0, 0]},
    {"ranks": [0, 2**70]},
    {"ranks": [0, 1.5]},
    {"names": ["dp", "tp"]},
    {"layouts": []},
    {"layouts": [[1, ["Shard(0)"]]]},
    {"layouts": [[0, []]]},
    {"layouts": [[0]]},
    {"keys": [[]]},
]


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", "[" * 3000, *(document(**c) for c in MALFORMED)], ids=lambda _: ""
)
def test_malformed_text_is_damage(text):
    with pytest.raises(DamageError, match="malformed"):
        recorded.decode(text)
