"""Megatron's stacked layers: real saves, and larger jobs laid out by its rules."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import dcp_inspect as di
from dcp_inspect.catalog.layouts import Layouts
from dcp_inspect.storage.store import FileInfo
from tests import corpus
from tests.geometry.oracle import index_of

FC1, FC2 = "decoder.layers.mlp.linear_fc1.weight", "decoder.layers.mlp.linear_fc2.weight"
NORM = "decoder.layers.input_layernorm.weight"


@pytest.mark.parametrize("case", ["megatron_0_12", "megatron_0_16"])
def test_a_real_save(case):
    checkpoint = di.open(corpus.path(case))
    assert checkpoint.layout(FC1).candidates == [((2, 2), ("Shard(0)", "Shard(1)"))]
    assert checkpoint.tensors.set_index("key").evidence[FC2] == "inferred"
    assert "common.pt records tp" in checkpoint.layout(FC1).note
    holders = checkpoint.layout(NORM).holders().query("rank == 3")
    assert holders.offsets.tolist() == [(2, 0), (3, 0)] and not holders.wrote.any()
    assert "2 pipeline stages, each tensor parallel (TP) over 2 ranks" in repr(checkpoint)


@pytest.mark.parametrize(("tp", "evidence"), [(2, "recorded"), (1, "inferred"), (4, "inferred")])
def test_saved_arguments_count_where_they_fit(tmp_path, tp, evidence):
    folder = corpus.copy("megatron_0_16", tmp_path)
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": 2}
    torch.save({"args": sizes}, folder / "common.pt")
    checkpoint = di.open(folder)
    assert checkpoint.layout(FC1).evidence == evidence
    assert checkpoint.summary().to_dict()["mesh_description"].startswith("pp=2 × tp=2")
    assert ("do not fit" in repr(checkpoint)) == (tp != 2)
    (folder / "common.pt").write_bytes(b"PK")
    assert di.open(folder).layout(FC1).evidence == "inferred"


def simulated(pp, dp, tp, rounds=1, traces=True):
    """Eight gated layers. Data-parallel ranks take turns to write. Also gives the true holders."""
    ranks, turns = np.arange(pp * dp * tp).reshape(pp, dp, tp), np.random.default_rng(0)
    tensors = {FC1: ((8, 32, 8), []), FC2: ((8, 8, 16), []), NORM: ((8, 8), [])}
    held = {key: set() for key in tensors}

    def add(key, offsets, sizes, holders):
        tensors[key][1].append((offsets, sizes, holders[turns.integers(dp), 0]))
        held[key] |= {(rank, offsets) for rank in holders.flat}

    for layer, part in product(range(8), range(tp)):
        stage, n = ranks[layer // (8 // pp // rounds) % pp], 16 // tp
        for half in (0, 16):
            add(FC1, (layer, half + part * n, 0), (1, n, 8), stage[:, [part]])
        add(FC2, (layer, 0, part * n), (1, 8, n), stage[:, [part]])
        if not part:
            add(NORM, (layer, 0), (1, 8), stage)
    index = index_of(tensors, ranks.size)
    side_files = dict.fromkeys(["common.pt", "metadata.json"] * traces, FileInfo(1, None))
    return replace(index, listing={**index.listing, **side_files}), held


@pytest.mark.parametrize("sizes", [(1, 4, 1), (1, 2, 4), (4, 1, 2), (2, 8, 2), (2, 2, 2, 2)])
def test_dealt_gated_and_interleaved_layers(sizes):
    index, held = simulated(*sizes)
    named = {name: n for name, n in zip(("pp", "dp", "tp"), sizes, strict=False) if n > 1}
    for layouts in (Layouts(index), Layouts(index, named)):
        assert dict(zip(layouts.mesh.names, layouts.mesh.shape, strict=True)) == named
        for key, truth in held.items():
            ranks, boxes, _, wrote = layouts[key].held_boxes()
            assert {(rank, box[0]) for rank, box in zip(ranks, boxes, strict=True)} == truth
            assert wrote.sum() == len(index.tensors[key].chunks)


def test_with_no_trace_of_megatron_only_adjacent_chunks_are_joined():
    layouts = Layouts(simulated(2, 1, 4, traces=False)[0])
    assert layouts[FC2].candidates[0] == ((2, 4), ("Shard(0)", "Shard(2)"))
    assert layouts[FC1].evidence == "irregular"
