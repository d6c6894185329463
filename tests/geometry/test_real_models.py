"""Real architectures with Adam's state under each parallel style, cut and deduplicated by torch."""

import re
from functools import cache
from math import prod

import numpy as np
import pytest
import torch

from dcp_inspect.catalog.layouts import Layouts
from dcp_inspect.catalog.parallelism import describe_parallelism
from dcp_inspect.catalog.training import layer_counts
from dcp_inspect.keys.roles import tensor_roles
from tests.geometry.oracle import row_major, saved

transformers = pytest.importorskip("transformers")

R, S0, S1 = "Replicate()", "Shard(0)", "Shard(1)"
SIZES = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 8, "vocab_size": 512}
CONFIGS = {
    "llama": ("llama", {**SIZES, "num_key_value_heads": 4}),
    # Its embedding outweighs all layers, so deduplication gives whole layers to one replica.
    "qwen2": ("qwen2", {**SIZES, "num_key_value_heads": 4, "vocab_size": 48_000}),
    "bert": ("bert", {**SIZES, "is_decoder": True}),
    "mixtral": ("mixtral", {**SIZES, "num_key_value_heads": 4, "num_local_experts": 8}),
}
COLUMNS = re.compile(r"\.([qkv]_proj|gate_proj|up_proj|query|key|value|intermediate\.dense)\.")
ROWS = re.compile(r"\.(o_proj|down_proj|output\.dense)\.weight")


@cache
def parameters(model):
    kind, sizes = CONFIGS[model]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4, **sizes)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config)
    return {name: tuple(value.shape) for name, value in module.named_parameters()}


def placements(name, axes):
    """As FSDP2 on top of tensor parallelism gives them."""
    by_tp = S0 if COLUMNS.search(name) else S1 if ROWS.search(name) else R
    by_fsdp = f"StridedShard(0, {axes['tp']})" if "tp" in axes and by_tp == S0 else S0
    return tuple({"rep": R, "fsdp": by_fsdp, "tp": by_tp}[axis] for axis in axes if axis != "pp")


def job(model, axes, stage_of=lambda layer, stages: layer * stages // 4):
    """Each parameter's (shape, ranks, placements)."""
    ranks, found = row_major(*axes.values()), {}
    layer = 0
    for name, shape in parameters(model).items():
        layer = int(at[1]) if (at := re.search(r"layers?\.(\d+)", name)) else layer
        own = ranks
        if "pp" in axes:
            own = ranks.take(stage_of(layer, axes["pp"]), list(axes).index("pp"))
        found[name] = (shape, np.atleast_1d(own), placements(name, axes) or (R,))
    return found


def save(found, world, optimizer=True, lowest=False):
    tensors = {f"model.{name}": entry for name, entry in found.items()}
    for name, (shape, ranks, spread) in found.items() if optimizer else ():
        tensors[f"optim.state.{name}.step"] = ((), ranks, (R,) * ranks.ndim)
        for slot in ("exp_avg", "exp_avg_sq"):
            tensors[f"optim.state.{name}.{slot}"] = (shape, ranks, spread)
    index = saved(tensors, world, lowest)
    layouts = Layouts(index)
    return index, layouts, describe_parallelism(layouts, tensor_roles(index), world)


STYLES = [
    ({"rep": 2}, "DDP-style (whole tensors) over 2 ranks"),
    ({"fsdp": 3}, "FSDP-style over 3 ranks"),
    ({"fsdp": 8}, "FSDP-style over 8 ranks"),
    ({"tp": 4}, "tensor parallel (TP) over 4 ranks"),
    ({"rep": 2, "fsdp": 2}, "HSDP-style over 4 ranks (2 replicas × 2 FSDP shards)"),
    ({"rep": 4, "fsdp": 3}, "HSDP-style over 12 ranks (4 replicas × 3 FSDP shards)"),
    ({"fsdp": 4, "tp": 2}, "FSDP + TP over 8 ranks (4 FSDP shards × 2 TP shards)"),
    ({"rep": 2, "tp": 2}, "data parallel + TP over 4 ranks"),
    ({"rep": 2, "fsdp": 2, "tp": 2}, "HSDP + TP over 8 ranks"),
    ({"pp": 4}, "4 pipeline stages of one rank"),
    ({"pp": 2, "fsdp": 4}, "2 pipeline stages, each FSDP-style over 4 ranks"),
    ({"fsdp": 3, "pp": 2}, "2 pipeline stages, each FSDP-style over 3 ranks"),
    ({"pp": 2, "rep": 2, "fsdp": 2}, "2 pipeline stages, each HSDP-style over 4 ranks"),
    ({"pp": 2, "fsdp": 2, "tp": 2}, "2 pipeline stages, each FSDP + TP over 4 ranks"),
]


@pytest.mark.parametrize(("axes", "style"), STYLES, ids=[str(axes) for axes, _ in STYLES])
@pytest.mark.parametrize("model", ["llama", "qwen2", "bert"])
def test_the_style_and_the_first_candidates_are_the_truth(model, axes, style):
    found = job(model, axes)
    for options in ({}, {"optimizer": False}, {"lowest": True}):
        index, layouts, said = save(found, prod(axes.values()), **options)
        assert said.startswith(style) and ", with" not in said, options
        for name, (_, ranks, spread) in found.items():
            likeliest = layouts[f"model.{name}"].likeliest
            assert likeliest.mesh.ranks.tolist() == ranks.tolist() or axes == {"pp": 4}, name
            assert likeliest.pair[1] == spread, name
    assert list(layer_counts(index, tensor_roles(index)).values()) == [4]
    if not {"rep", "pp"} & set(axes):
        assert not layouts.ambiguity_matters


def test_stages_may_take_turns():
    found = job("llama", {"pp": 2, "fsdp": 2}, lambda layer, stages: layer % stages)
    assert save(found, 4)[2].startswith("2 pipeline stages")


@pytest.mark.parametrize("stacked", [True, False])
def test_expert_parallelism(stacked):
    found = job("llama", {"fsdp": 8})
    experts = row_major(2, 4)
    for layer in range(4):
        name = f"model.layers.{layer}.mlp.experts"
        if stacked:
            found[f"{name}.w"] = ((8, 16, 96), experts, ("StridedShard(0, 4)", S0))
        for number in () if stacked else range(8):
            found[f"{name}.{number}.w"] = ((16, 96), experts[:, number // 2], (S0,))
    _, layouts, said = save(found, 8)
    assert said == "FSDP-style over 8 ranks, with expert parallelism"
    for name, (_, ranks, _) in found.items():
        assert layouts[f"model.{name}"].held_boxes().ranks.tolist() == sorted(ranks.flat), name


@pytest.mark.parametrize("axes", [{"fsdp": 4}, {"rep": 2, "fsdp": 2}, {"rep": 4}])
def test_experts_that_are_sharded_like_all_else_are_no_expert_parallelism(axes):
    assert "expert" not in save(job("mixtral", axes), 4)[2]


@pytest.mark.parametrize("axes", [{"fsdp": 6}, {"rep": 2, "fsdp": 4}, {"fsdp": 4, "tp": 2}])
def test_one_permutation_of_the_ranks_is_offered(axes):
    order = np.random.default_rng(0).permutation(prod(axes.values()))
    found = {name: (s, order[ranks], p) for name, (s, ranks, p) in job("llama", axes).items()}
    index, layouts, _ = save(found, len(order))
    offer = layouts.suggested_mesh().ranks.tolist()
    assert f"pass mesh={offer}" in layouts.describe()
    declared = Layouts(index, offer)
    assert {layout.evidence for layout in declared.values()} == {"declared", "unsharded"}
    key = "model.model.layers.0.mlp.down_proj.weight"
    truth = Layouts(index, order.reshape(tuple(axes.values())))
    assert declared[key].likeliest.holder_signature() == truth[key].likeliest.holder_signature()
    assert save(job("llama", axes), len(order))[1].suggested_mesh() is None
