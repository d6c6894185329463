"""Per-rank safetensors shards record no shapes, so only config.json shows a lost last rank."""

import json

import pytest
import torch
from safetensors.torch import save_file

import dcp_inspect as di

CONFIG = {
    "vocab_size": 48,
    "hidden_size": 12,
    "intermediate_size": 24,
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
}
TENSOR_PARALLEL = {"q_proj": 0, "o_proj": 1, "up_proj": 0, "lm_head": 0}


def shapes(vocabulary=48, hidden=12, units=(24, 24), queries=12):
    found = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden)}
    for layer, width in enumerate(units):
        found[f"model.layers.{layer}.input_layernorm"] = (hidden,)
        found[f"model.layers.{layer}.self_attn.q_proj"] = (queries, hidden)
        found[f"model.layers.{layer}.self_attn.o_proj"] = (hidden, queries)
        found[f"model.layers.{layer}.mlp.up_proj"] = (width, hidden)
    return found


def save(folder, modules, ranks, cuts=None, config=CONFIG, writer=lambda name, rank: rank):
    """As torch's Hugging Face writer does. Without `cuts`, every first dimension is cut."""
    files = {}
    for name, shape in modules.items():
        dim = 0 if cuts is None else cuts.get(name.rpartition(".")[2])
        pieces = [torch.ones(shape)] if dim is None else torch.ones(shape).chunk(ranks, dim)
        for rank, piece in enumerate(pieces):
            offsets = [rank * pieces[0].shape[d] if d == dim else 0 for d in range(len(shape))]
            tensors, info = files.setdefault(writer(name, rank), ({}, {}))
            tensors[f"{name}.weight"] = piece.contiguous().clone()
            info[f"{name}.weight"] = {"saved_offsets": offsets}
    paths = []
    for rank, (tensors, info) in sorted(files.items()):
        paths.append(folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors")
        save_file(tensors, paths[-1], {"DCP_SHARDING_INFO": json.dumps(info)})
    (folder / "config.json").write_text(json.dumps(config))
    return paths


def replicas_share_the_writing(name, rank):
    return rank + (2 if ".1." in name else 0)


@pytest.mark.parametrize(
    ("ranks", "model", "options"),
    [
        (2, {}, {}),
        (3, {}, {}),
        (3, {"hidden": 14}, {"config": CONFIG | {"hidden_size": 14}}),
        (2, {"vocabulary": 50}, {}),
        (2, {}, {"cuts": TENSOR_PARALLEL}),
        (3, {}, {"config": {"text_config": CONFIG}}),
        (2, {}, {"writer": replicas_share_the_writing}),
    ],
    ids=["two", "three", "uneven", "resized", "tensor parallel", "nested", "replicas"],
)
def test_a_lost_last_rank_fails_checks_reads_and_exports(ranks, model, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    last = save(folder, shapes(**model), ranks, **options)[-1]
    assert di.open(folder).check().ok
    contents = last.read_bytes()
    last.unlink()
    ckpt = di.open(folder)
    findings = ckpt.check().findings
    assert list(zip(findings.code, findings.file, strict=True)) == [("file-missing", last.name)]
    with pytest.raises(di.DamageError):
        ckpt.read("model.layers.1.mlp.up_proj.weight")
    with pytest.raises(di.DamageError):
        ckpt.export(tmp_path_factory.mktemp("out") / "model.safetensors")
    last.write_bytes(contents)
    assert di.open(folder).check().ok


@pytest.mark.parametrize("cuts", [None, TENSOR_PARALLEL, {}], ids=["rows", "columns", "whole"])
@pytest.mark.parametrize(
    "model",
    [
        {"vocabulary": 24},
        {"vocabulary": 64},
        {"units": (12, 12)},
        {"units": (24, 12)},
        {"units": (12, 12), "queries": 6},
        {"units": (12, 12), "vocabulary": 24},
        {"units": (24,)},
        {"hidden": 6},
        {"hidden": 6, "queries": 6, "units": (12, 12)},
    ],
    ids=str,
)
def test_a_resized_or_pruned_model_is_no_damage(model, cuts, tmp_path):
    save(tmp_path, shapes(**model), 2, cuts)
    assert di.open(tmp_path).check().ok


def test_a_configuration_that_fits_settles_the_doubt_about_last_ranks(tmp_path):
    save(tmp_path, shapes(), 2)
    settled = di.open(tmp_path).check().not_checked
    (tmp_path / "config.json").write_text("[not json")
    report = di.open(tmp_path).check()
    assert report.ok and len(report.not_checked) == len(settled) + 1
