"""Exports against real ranks: stock `dcp.load` on other meshes, and a real transformers model."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dcp_inspect as di
from tests import corpus

MODEL = "distilbert/distilgpt2"


def load_on_mesh(jobs):
    """Load each export into DTensors. Returns the keys that differ from the truth."""
    meshes = [init_device_mesh("cpu", shape) for shape in [(4,), (2, 2)]]
    wrong = []
    for folder, expected in jobs:
        for mesh in meshes:
            state = {}
            for key, value in expected.items():
                dims = [value.ndim - 1, 0][: mesh.ndim]
                placements = [Shard(dim) if value.ndim else Replicate() for dim in dims]
                state[key] = distribute_tensor(torch.full_like(value, 77), mesh, placements)
            dcp.load(state, checkpoint_id=folder)
            wrong += [k for k, v in state.items() if not torch.equal(v.full_tensor(), expected[k])]
    return wrong


def test_stock_load_reshards_dialects_that_it_cannot_read_itself(tmp_path):
    jobs = []
    for case in ("rank_local", "safetensors_format", "hf_sharded", "megatron_0_12"):
        options = {"mesh": 3, "placements": "Shard(0)"} if case == "hf_sharded" else {}
        di.open(corpus.path(case)).export(tmp_path / case, "dcp", **options)
        jobs.append((str(tmp_path / case), corpus.expected(case)))
    assert di.launch(load_on_mesh, 4, (jobs,), device="cpu") == [[]] * 4


@pytest.mark.parametrize(
    "case", ["dtensor_2x3", "mesh_3d", "permuted_mesh", "uneven_and_empty", "fsdp2_tp_2x2"]
)
def test_presharding_gives_the_chunks_that_torch_wrote(case, tmp_path):
    """Merge a real save into whole tensors, and shard those for the mesh that it came from."""
    source, tensors = di.open(corpus.path(case)), corpus.truth(case)["tensors"]
    widest = max(tensors.values(), key=lambda entry: len(entry["mesh_shape"] or ()))
    same = {k: e for k, e in tensors.items() if e["mesh_ranks"] == widest["mesh_ranks"]}
    whole = source.export(tmp_path / "whole", "dcp", list(same), mesh=1, placements="Replicate()")
    assert len(di.open(whole.path).shards) == len(same)
    mesh = torch.tensor(widest["mesh_ranks"]).reshape(widest["mesh_shape"])
    placements = {key: entry["placements"] for key, entry in same.items()}
    again = di.open(whole.path).export(tmp_path / "again", "dcp", mesh=mesh, placements=placements)
    copy = di.open(again.path)
    assert di.diff(di.open(whole.path), copy).equal and copy.check(deep=True).ok
    assert set(copy.tensors.evidence) == {"recorded"} and copy.world_size == source.world_size
    for key, entry in same.items():
        replicated = any("Replicate" in placement for placement in entry["placements"])
        columns = ["offsets", "sizes"] + ["rank"] * (not replicated)
        ours, theirs = (
            set(rows[(rows.key == key) & (rows.numel > 0)][columns].itertuples(index=False))
            for rows in (copy.shards, source.shards)
        )
        assert ours == theirs, key


def test_recorded_layouts_follow_a_rename(tmp_path):
    options = {"mesh": {"dp": 2, "tp": 2}, "placements": ["Shard(0)", "Replicate()"]}
    first = di.open(corpus.path("zstd")).export(tmp_path / "first", "dcp", **options)
    second = di.open(first.path).export(tmp_path / "second", "dcp", rename=str.upper)
    before, after = (di.open(r.path).tensors.drop(columns=["key", "role"]) for r in (first, second))
    assert after.equals(before) and set(after.evidence) == {"recorded"}


def save_with_fsdp2(pretrained, folder):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(pretrained)
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    dcp.save({"model": get_model_state_dict(model), "step": 7}, storage_writer=writer)


def test_from_pretrained_gives_the_same_logits(tmp_path):
    from transformers import AutoModelForCausalLM

    pretrained = corpus.hub_model(MODEL)
    di.launch(save_with_fsdp2, 2, (pretrained, str(tmp_path / "ckpt")), timeout=600, device="cpu")
    ckpt = di.open(tmp_path / "ckpt")
    assert set(ckpt.tensors.shards) == {2}
    report = ckpt.export(
        tmp_path / "hf", rename=lambda key: key.removeprefix("model."), max_shard_size="200MB"
    )
    assert list(report.left_out.key) == ["step"]
    assert len(list(report.path.glob("*.safetensors"))) > 1
    shutil.copy(f"{pretrained}/config.json", report.path)

    loaded, info = AutoModelForCausalLM.from_pretrained(report.path, output_loading_info=True)
    assert not any(info.values())
    assert loaded.lm_head.weight.data_ptr() == loaded.transformer.wte.weight.data_ptr()
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]])
    with torch.no_grad():
        original = AutoModelForCausalLM.from_pretrained(pretrained)
        assert torch.equal(loaded(tokens).logits, original(tokens).logits)
    shutil.rmtree(tmp_path)
