"""How `like=` finds a model among a checkpoint's keys, and what it refuses."""

import os
import sys

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.cli import main
from tests import corpus
from tests.export.hugging_face.models import assert_loads_as, build, config_in
from tests.export.reading import stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MODELS = ("llama", "llama_tied", "mixtral")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for kind in MODELS:
        build(kind, 0).bfloat16().save_pretrained(folder / kind)
        for name in ("tokenizer.json", "chat_template.jinja", "trainer_state.json", "README.md"):
            (folder / kind / name).write_text(f'"{name}"')
        (folder / kind / "additional_chat_templates").mkdir()
        (folder / kind / "additional_chat_templates" / "tools.jinja").write_text("tools")
    return folder


def saved(weights, folder, **others):
    """As a compiled job with activation checkpointing saves it."""
    wrapped = {
        f"_orig_mod.{key.replace('layers.1.', 'layers.1._checkpoint_wrapped_module.')}": value
        for key, value in weights.items()
    }
    optimizer = {"state": {key: {"exp_avg": value + 1} for key, value in weights.items()}}
    state = {"model": wrapped, "optim": optimizer, "step": 7, **others}
    return di.open(corpus.save({"app": state}, folder / "ckpt"))


@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_those_of_the_trained_model(kind, bases, tmp_path):
    model = build(kind, 1)
    ckpt = saved(model.state_dict(), tmp_path, ema=build(kind, 2).state_dict())
    report = ckpt.export(tmp_path / "hf", like=bases / kind)
    assert report.findings.empty and ("lm_head.weight" in set(report.keys.new_key)) == (
        kind != "llama_tied"
    )
    assert_loads_as(report.path, model)
    others = {name for name in os.listdir(report.path) if ".safetensors" not in name}
    assert others == {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "chat_template.jinja",
        "additional_chat_templates",
    }
    assert report.to_dict()["files"]["additional_chat_templates/tools.jinja"] == 5


def test_the_command_casts_and_configures_that(bases, tmp_path):
    model = build("llama", 1)
    arguments = ["--like", str(bases / "llama"), "--dtype", "float16"]
    assert (
        main(["export", saved(model.state_dict(), tmp_path).path, str(tmp_path / "hf"), *arguments])
        == 0
    )
    assert config_in(tmp_path / "hf")["dtype"] == "float16"
    found = stock_tensors(tmp_path / "hf", "folder")
    assert all(torch.equal(found[key], value.half()) for key, value in model.state_dict().items())


def test_the_names_in_the_bases_files_need_no_transformers(bases, tmp_path, monkeypatch):
    (model := build("mixtral", 1)).save_pretrained(tmp_path / "trained")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        path = di.open(tmp_path / "trained").export(tmp_path / "hf", like=bases / "mixtral").path
    assert_loads_as(path, model)


@pytest.mark.parametrize("kind", ["llama_tied", "mixtral", "llava", "bart", "bert", "mamba2"])
def test_a_base_with_only_its_configuration(kind, tmp_path):
    (model := build(kind, 1)).config.save_pretrained(tmp_path / "base")
    path = saved(model.state_dict(), tmp_path).export(tmp_path / "hf", like=tmp_path / "base").path
    assert_loads_as(path, model)


def test_a_further_part_of_a_layer_is_refused(bases, tmp_path):
    norm = {"model.layers.0.self_attn.q_norm.weight": torch.ones(8)}
    ckpt = saved(build("llama", 1).state_dict() | norm, tmp_path)
    with pytest.raises(di.CheckpointError, match="q_norm"):
        ckpt.export(tmp_path / "hf", like=bases / "llama")


@pytest.mark.parametrize("absent", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_tie_that_was_saved_under_one_name(absent, bases, tmp_path):
    model = build("llama_tied", 1)
    weights = model.state_dict()
    del weights[absent]
    assert_loads_as(
        saved(weights, tmp_path).export(tmp_path / "hf", like=bases / "llama_tied").path, model
    )


def test_another_head_is_named(bases, tmp_path):
    weights = build("llama", 1).state_dict() | {"value_head.weight": torch.ones(1, 16)}
    report = saved(weights, tmp_path).export(tmp_path / "hf", like=bases / "llama")
    (finding,) = report.findings.itertuples()
    assert finding.code == "weights-left-out" and "value_head" in finding.message


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, {"exclude": "*lm_head*"}, "'lm_head.weight'"),
        ({"intermediate_size": 48}, {}, "gate_proj.*48.*24"),
        ({"num_hidden_layers": 3}, {}, "layers.2"),
        ({"attention_bias": True}, {}, "q_proj.bias"),
        ({}, {"format": "dcp"}, "safetensors"),
        ({}, {"like": "org/name"}, "snapshot_download"),
    ],
)
def test_what_would_be_another_model_is_refused(changes, options, words, bases, tmp_path):
    ckpt = saved(build("llama", 1, **changes).state_dict(), tmp_path)
    with pytest.raises(di.CheckpointError, match=words):
        ckpt.export(tmp_path / "hf", **({"like": bases / "llama"} | options))
    assert os.listdir(tmp_path) == ["ckpt"]


def test_two_models_need_a_choice(bases, tmp_path):
    other = build("llama", 2)
    ckpt = saved(build("llama", 1).state_dict(), tmp_path, ref_model=other.state_dict())
    with pytest.raises(di.CheckpointError, match=r'keys="app.model.\*"'):
        ckpt.export(tmp_path / "hf", like=bases / "llama")
    path = ckpt.export(tmp_path / "hf", keys="app.ref_model.*", like=bases / "llama").path
    assert_loads_as(path, other)


def test_a_lost_file_is_damage_and_no_misfit(bases, tmp_path):
    build("llama", 1).save_pretrained(tmp_path / "trained", max_shard_size=5000)
    next((tmp_path / "trained").glob("model-00002-*")).unlink()
    with pytest.raises(di.CheckpointError) as raised:
        di.open(tmp_path / "trained").export(tmp_path / "hf", like=bases / "llama")
    assert raised.value.code == "file-missing"


def test_a_replaced_weight_is_split_like_a_stored_one(bases, tmp_path):
    weights = build("mixtral", 1).state_dict()
    model = build("mixtral", 2)
    report = di.open(weights).export(
        tmp_path / "hf", like=bases / "mixtral", replace=model.state_dict()
    )
    assert_loads_as(report.path, model)
