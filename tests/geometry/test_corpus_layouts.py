"""Layouts of real checkpoints, against the meshes and placements that saved them."""

import numpy as np
import pytest

import dcp_inspect as di
from dcp_inspect.geometry.placements import format_placements
from tests import corpus
from tests.geometry.oracle import torch_boxes
from tests.reading import dialects

# In these, no placements give the stored chunks: see the tests at the end.
UNRECOVERABLE = {"hf_consolidated", "local_shards_wrapper"}
ROOT_MESHES = {"fsdp2_tp_2x2": (2, 2), "lightning_fabric": (2, 2), "pipeline_stages": (2, 2)}


def dtensors(case):
    return {key: t for key, t in corpus.truth(case)["tensors"].items() if t.get("placements")}


def true_pair(tensor):
    return tuple(tensor["mesh_shape"]), format_placements(tensor["placements"])


def layouts(case, mesh=None):
    opened = [di.open(root, mesh=mesh) for root in corpus.roots(case)]
    return {key: ckpt.layout(key) for ckpt in opened for key in ckpt.tensors.key}


WITH_DTENSORS = [case for case in corpus.HEALTHY if dtensors(case) and case not in UNRECOVERABLE]


@pytest.mark.parametrize("case", [case for case in WITH_DTENSORS if case != "permuted_mesh"])
def test_the_truth_is_a_candidate_with_no_mesh_declared(case):
    found = layouts(case)
    for key, tensor in dtensors(case).items():
        assert true_pair(tensor) in found[key].candidates, key


@pytest.mark.parametrize("case", WITH_DTENSORS)
def test_the_truth_is_a_candidate_with_its_mesh_declared(case):
    found = {}
    for key, tensor in dtensors(case).items():
        mesh = ROOT_MESHES.get(case) or np.array(tensor["mesh_ranks"])
        if str(mesh) not in found:
            found[str(mesh)] = layouts(case, mesh)
        layout = found[str(mesh)][key]
        assert true_pair(tensor) in layout.candidates, key
        assert layout.evidence in ("declared", "unsharded"), key


@pytest.mark.parametrize(
    "case", ["fsdp2_adamw", "hsdp_2x2", "pipeline_stages", "dtensor_2x3", "mesh_3d"]
)
def test_pooling_puts_the_truth_first(case):
    found = layouts(case)
    for key, tensor in dtensors(case).items():
        assert found[key].candidates[0] == true_pair(tensor), key
        assert found[key].holders()["rank"].tolist() == np.ravel(tensor["mesh_ranks"]).tolist()


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_every_candidate_gives_the_stored_chunks(case):
    tensors = corpus.truth(case)["tensors"]
    for key, layout in layouts(case).items():
        stored = {(tuple(c["offsets"]), tuple(c["sizes"])) for c in tensors[key]["chunks"]}
        for candidate in () if "megatron" in case else layout.candidates:  # it joins chunks
            assert set(torch_boxes(tensors[key]["shape"], *candidate)) == stored, (key, candidate)
        holders = layout.holders()
        assert set(zip(holders.offsets, holders.sizes, strict=True)) == stored
        assert key in repr(layout) or not key.isprintable()


def test_a_rank_local_save_shows_who_held_a_replica():
    found = layouts("rank_local")
    assert found["replicated"].holders().wrote.tolist() == [True] * 3
    assert found["only_rank1"].holders()["rank"].tolist() == [1]


def test_replicas_are_told_from_writers():
    layout = layouts("mesh_3d")["s0_r_r"]
    holders = layout.holders()
    assert holders["rank"][holders.wrote].tolist() == [1, 5]
    assert holders.offsets.tolist() == [(0,)] * 4 + [(3,)] * 4
    assert "Only the writers are certain" in layout._repr_html_()
    with pytest.raises(di.CheckpointError, match="no candidate 99"):
        layout.holders(99)


@pytest.mark.parametrize(
    ("case", "key", "evidence", "words"),
    [
        ("permuted_mesh", "s0_s1", "irregular", "mesh=[[3, 1], [0, 2]]"),
        ("local_shards_wrapper", "interleaved", "irregular", "LocalShardsWrapper"),
        ("sharded_tensor_enumerable", "irregular", "irregular", "form no grid"),
        ("hf_consolidated", "rows", "unsharded", "no trace"),
    ],
)
def test_what_cannot_be_recovered_is_said(case, key, evidence, words):
    layout = layouts(case)[key]
    assert layout.evidence == evidence
    assert words in layout.note
    assert all(mesh_shape == (1,) for mesh_shape, _ in layout.candidates)


def test_other_kinds_of_checkpoint_are_described_as_what_they_are():
    zero = di.open(dialects.path("deepspeed_zero3"))
    irregular = zero.tensors.query("evidence == 'irregular'")["key"].iloc[0]
    assert "ZeRO stage 3" in zero.layout(irregular).note
    summary = di.open(di.sample().state_dict(lazy=True)).summary()
    assert summary.to_dict()["files"] == 0 and " files" not in repr(summary)
