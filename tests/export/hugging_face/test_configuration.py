"""The config.json of a `like=` export makes transformers compute what the trained model does."""

import json
import sys

import pytest
import safetensors.torch
import torch

import dcp_inspect as di
from tests import corpus
from tests.export.hugging_face.models import (
    IS_RELEASE_5,
    assert_equals_folder,
    assert_loads_as,
    build,
    config_in,
    edit_config,
    tensors_in,
)
from tests.export.reading import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SCALING = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def export(base, tmp_path):
    return lambda weights, **options: di.open(weights).export(tmp_path / "hf", like=base, **options)


def with_own_head(model):
    """As a job leaves it whose sharding or initialisation broke the tie."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
    return model


@pytest.mark.parametrize("architecture", ["llama_tied", "gpt_neox", "bert", "gemma3", "bart"])
def test_a_head_that_training_untied_is_kept(architecture, base, export):
    build(architecture, 0).save_pretrained(base)
    model = with_own_head(build(architecture, 1))
    report = export(model.state_dict())
    assert list(report.findings.code) == ["weights-untied"]
    assert config_in(report.path)["tie_word_embeddings"] is False
    assert_loads_as(report.path, model)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tie_that_only_the_models_class_knows(is_tied, base, export, monkeypatch):
    build("bert", 0).save_pretrained(base)
    model = build("bert", 1) if is_tied else with_own_head(build("bert", 1))
    weights = model.state_dict()
    del weights["cls.predictions.decoder.bias"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        if not is_tied:
            with pytest.raises(ValueError, match=r"decoder\.weight"):
                export(weights)
            return
        report = export(weights)
    assert report.findings.empty
    assert_loads_as(report.path, model)


def test_untying_does_not_change_how_t5_scales_its_output(base, export):
    build("t5", 0).save_pretrained(base)
    edit_config(base, scale_decoder_outputs=None)
    model = with_own_head(build("t5", 1))
    if not IS_RELEASE_5:
        with pytest.raises(ValueError, match="transformers 5"):
            export(model.state_dict())
        return
    report = export(model.state_dict())
    assert list(report.findings.code) == ["weights-untied"]
    assert_loads_as(report.path, model)


def test_flan_t5_is_untied_already(base, export):
    with_own_head(build("t5", 0, tie_word_embeddings=False)).save_pretrained(base)
    edit_config(base, tie_word_embeddings=False, scale_decoder_outputs=None)
    model = with_own_head(build("t5", 1, tie_word_embeddings=False))
    report = export(model.state_dict())
    assert report.findings.empty and config_in(report.path) == config_in(base)
    assert_loads_as(report.path, model)


@pytest.mark.parametrize("architecture", ["llama", "llama_tied", "llava", "bart", "bert"])
def test_the_configuration_follows_a_grown_vocabulary(architecture, base, export):
    build(architecture, 0).save_pretrained(base)
    model = build(architecture, 1)
    model.resize_token_embeddings(48, mean_resizing=False)
    report = export(model.state_dict())
    assert list(report.findings.code) == ["vocabulary-resized"]
    assert_loads_as(report.path, model)


@pytest.mark.parametrize(("tokens", "fits"), [(36, True), (37, False), (None, False)])
def test_a_vocabulary_may_shrink_to_what_the_tokenizer_uses(tokens, fits, base, export):
    build("llama", 0).save_pretrained(base)
    if tokens:
        tokenizer = {"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": tokens - 1}]}
        (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    model = build("llama", 1, vocab_size=36)
    if fits:
        assert_loads_as(export(model.state_dict()).path, model)
    else:
        with pytest.raises(ValueError, match="lm_head"):
            export(model.state_dict())


def test_an_old_configuration_keeps_its_spelling(base, export):
    model = build("llama", 1, rope_theta=50.0, rope_scaling=SCALING)
    model.save_pretrained(base)
    old = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    edit_config(base, rope_parameters=None, dtype=None, torch_dtype="bfloat16", **old)
    path = export(model.state_dict()).path
    assert config_in(path) == config_in(base) | {"dtype": "float32", "torch_dtype": "float32"}
    assert_loads_as(path, model)


@pytest.mark.parametrize(("theta", "codes"), [(50.0, []), (500.0, ["settings-differ"])])
def test_a_checkpoints_own_configuration_is_compared(theta, codes, base, tmp_path):
    build("llama", 0, rope_theta=50.0).save_pretrained(base)
    edit_config(base, rope_parameters=None, rope_theta=50.0)
    model = build("llama", 1, rope_theta=theta, use_cache=False, attention_dropout=0.1)
    model.config.save_pretrained(corpus.save(model.state_dict(), tmp_path / "ckpt"))
    report = di.open(tmp_path / "ckpt").export(tmp_path / "hf", like=base)
    assert list(report.findings.code) == codes


@pytest.mark.parametrize(("theta", "codes"), [(50.0, []), (500.0, ["settings-differ"])])
def test_stored_rotary_frequencies_are_compared(theta, codes, base, export):
    build("llama", 0, rope_theta=50.0).save_pretrained(base)
    model = build("llama", 1, rope_theta=theta)
    stored = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": model.model.rotary_emb.inv_freq.half()
    }
    assert list(export(model.state_dict() | stored).findings.code) == codes


def quantized(weights):
    weights = dict(weights)
    for name in [name for name in weights if name.endswith("q_proj.weight")]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full((1, 1), 1.0001)
    return weights


def quantize_folder(folder):
    safetensors.torch.save_file(quantized(tensors_in(folder)), folder / "model.safetensors")
    config = config_in(folder)
    if "text_config" in config:
        edit_config(folder, text_config=config["text_config"] | {"quantization_config": FP8})
    edit_config(folder, quantization_config=FP8)
    (folder / "hf_quant_config.json").write_text("{}")


@pytest.mark.parametrize("architecture", ["mixtral", "llava"])
def test_plain_weights_carry_no_marks_of_a_quantized_base(architecture, base, export, tmp_path):
    model = build(architecture, 1)
    model.save_pretrained(tmp_path / "truth")
    model.save_pretrained(base)
    quantize_folder(base)
    assert_equals_folder(export(model.state_dict()).path, tmp_path / "truth")


def test_quantized_weights_keep_their_marks_and_are_not_cast(base, export):
    build("llama", 0).bfloat16().save_pretrained(base)
    quantize_folder(base)
    weights = quantized(build("llama", 1).bfloat16().state_dict())
    report = export(weights, dtype="bfloat16")
    assert report.findings.empty and (report.path / "hf_quant_config.json").exists()
    assert config_in(report.path)["quantization_config"] == FP8
    assert_same(tensors_in(report.path), weights)


@pytest.mark.parametrize("fault", ["no scales", "widened"])
def test_half_quantized_weights_are_refused(fault, base, export):
    build("llama", 0).save_pretrained(base)
    quantize_folder(base)
    weights = quantized(build("llama", 1).state_dict())
    if fault == "no scales":
        weights = {name: weight for name, weight in weights.items() if "scale" not in name}
    else:
        weights = {name: weight.float() for name, weight in weights.items()}
    with pytest.raises(ValueError, match="q_proj"):
        export(weights)


def test_the_bases_own_code_is_copied_and_never_run(base, export, tmp_path):
    model = build("llama", 1)
    model.save_pretrained(base)
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(base, model_type="own", architectures=["Model"], auto_map=classes)
    report = export(model.state_dict(), dtype="bfloat16")
    assert (report.path / "own.py").exists() and not (tmp_path / "ran").exists()
    assert list(report.findings.code) == ["float32-weights-unknown"]
    assert any("transformers" in text for text in report.to_dict()["not_checked"])


@pytest.mark.skipif(not IS_RELEASE_5, reason="earlier releases do not stack experts")
def test_stacked_experts_need_transformers(base, export, monkeypatch):
    model = build("mixtral", 1)
    model.save_pretrained(base)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="transformers is not installed"):
        export(model.state_dict())


def test_a_base_whose_files_do_not_fit_its_configuration_proves_nothing(base, export):
    model = build("llama", 1)
    model.save_pretrained(base)
    edit_config(base, num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"layers\.2"):
        export(model.state_dict())


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"num_hidden_layers": 1000000000}', '{"a":' * 400 + "1" + "}" * 400],
    ids=["empty", "list", "huge", "deep"],
)
def test_a_configuration_that_no_model_has_is_refused(text, base, export):
    base.mkdir()
    (base / "config.json").write_text(text)
    with pytest.raises(di.CheckpointError, match=r"config\.json"):
        export({"weight": torch.ones(1)})
