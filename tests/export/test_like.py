"""`like=`, judged by the logits of what `from_pretrained` makes of the export."""

import json
import os
import sys

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.cli import main
from tests import corpus
from tests.export.reading import stock_tensors

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "dense": ("llama", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "experts": ("mixtral", {"num_local_experts": 3}),
}


def build(kind, seed, **changes):
    torch.manual_seed(seed)
    name, settings = MODELS[kind]
    config = transformers.AutoConfig.for_model(name, **(SMALL | settings | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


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


def assert_loads_as(path, model):
    loaded, info = type(model).from_pretrained(path, dtype="auto", output_loading_info=True)
    assert not any(info.values()) and loaded.dtype == model.dtype
    tokens = torch.tensor([[1, 5, 9, 33]])
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_those_of_the_trained_model(kind, bases, tmp_path):
    model = build(kind, 1)
    ckpt = saved(model.state_dict(), tmp_path, ema=build(kind, 2).state_dict())
    report = ckpt.export(tmp_path / "hf", like=bases / kind)
    assert report.findings.empty and ("lm_head.weight" in set(report.keys.new_key)) == (
        kind != "tied"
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
    model = build("dense", 1)
    arguments = ["--like", str(bases / "dense"), "--dtype", "float16"]
    assert (
        main(["export", saved(model.state_dict(), tmp_path).path, str(tmp_path / "hf"), *arguments])
        == 0
    )
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["dtype"] == "float16"
    found = stock_tensors(tmp_path / "hf", "folder")
    assert all(torch.equal(found[key], value.half()) for key, value in model.state_dict().items())


def test_the_names_in_the_bases_files_need_no_transformers(bases, tmp_path, monkeypatch):
    (model := build("experts", 1)).save_pretrained(tmp_path / "trained")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        path = di.open(tmp_path / "trained").export(tmp_path / "hf", like=bases / "experts").path
    assert_loads_as(path, model)


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_a_base_with_only_its_configuration(kind, tmp_path):
    (model := build(kind, 1)).config.save_pretrained(tmp_path / "base")
    path = (
        saved(dict(model.named_parameters()), tmp_path)
        .export(tmp_path / "hf", like=tmp_path / "base")
        .path
    )
    assert_loads_as(path, model)


def test_a_head_that_training_untied_is_kept(bases, tmp_path):
    model = build("dense", 1)
    report = saved(model.state_dict(), tmp_path).export(tmp_path / "hf", like=bases / "tied")
    assert list(report.findings.code) == ["weights-untied"]
    assert_loads_as(report.path, model)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPTNeoXForCausalLM"])
def test_ties_that_the_bases_files_do_not_show(name, tied, tmp_path):
    cls = getattr(transformers, name)
    cls(cls.config_class(**SMALL, tie_word_embeddings=True)).save_pretrained(tmp_path / "base")
    model = cls(cls.config_class(**SMALL, tie_word_embeddings=tied)).eval()
    report = saved(model.state_dict(), tmp_path).export(tmp_path / "hf", like=tmp_path / "base")
    assert list(report.findings.code) == ["weights-untied"] * (not tied)
    assert_loads_as(report.path, model)


def test_a_further_part_of_a_layer_is_refused(bases, tmp_path):
    norm = {"model.layers.0.self_attn.q_norm.weight": torch.ones(8)}
    ckpt = saved(build("dense", 1).state_dict() | norm, tmp_path)
    with pytest.raises(di.CheckpointError, match=r"no place in it: .*q_norm"):
        ckpt.export(tmp_path / "hf", like=bases / "dense")


def test_a_tie_that_was_saved_only_as_the_head(bases, tmp_path):
    weights = (model := build("tied", 1)).state_dict()
    del weights["model.embed_tokens.weight"]
    assert_loads_as(
        saved(weights, tmp_path).export(tmp_path / "hf", like=bases / "tied").path, model
    )


def test_a_model_in_memory(bases, tmp_path):
    model = build("tied", 1)
    assert_loads_as(
        di.open(model.state_dict()).export(tmp_path / "hf", like=bases / "tied").path, model
    )


def test_another_head_is_named(bases, tmp_path):
    weights = build("dense", 1).state_dict() | {"value_head.weight": torch.ones(1, 16)}
    report = saved(weights, tmp_path).export(tmp_path / "hf", like=bases / "dense")
    (finding,) = report.findings.itertuples()
    assert finding.code == "weights-left-out" and "value_head" in finding.message


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, {"exclude": "*lm_head*"}, "1 weight missing: 'lm_head.weight'"),
        ({"vocab_size": 48}, {}, "2 weights of another shape: .*lm_head.*48.*embed_tokens"),
        ({"num_hidden_layers": 3}, {}, "9 weights with no place in it: .*layers.2"),
        ({"attention_bias": True}, {}, "no place in it: .*q_proj.bias"),
        ({}, {"format": "dcp"}, 'is for format="safetensors"'),
        ({}, {"like": "org/name"}, "snapshot_download"),
    ],
)
def test_what_would_be_another_model_is_refused(changes, options, words, bases, tmp_path):
    ckpt = saved(build("dense", 1, **changes).state_dict(), tmp_path)
    with pytest.raises(di.CheckpointError, match=words):
        ckpt.export(tmp_path / "hf", **({"like": bases / "dense"} | options))
    assert os.listdir(tmp_path) == ["ckpt"]


def test_two_models_need_a_choice(bases, tmp_path):
    other = build("dense", 2)
    ckpt = saved(build("dense", 1).state_dict(), tmp_path, ref_model=other.state_dict())
    with pytest.raises(di.CheckpointError, match=r"more than once.*keys='app.model.\*'"):
        ckpt.export(tmp_path / "hf", like=bases / "dense")
    path = ckpt.export(tmp_path / "hf", keys="app.ref_model.*", like=bases / "dense").path
    assert_loads_as(path, other)
