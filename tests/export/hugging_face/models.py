"""Tiny transformers models, and the two judges of an export: `save_pretrained` and the logits."""

import json
from copy import deepcopy

import pytest
import torch

from tests.export.reading import assert_same, load_file

transformers = pytest.importorskip("transformers")
IS_RELEASE_5 = int(transformers.__version__.partition(".")[0]) >= 5

LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 40, "num_key_value_heads": 1, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
EXPERTS = TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED = TEXT | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "num_key_value_heads": 2}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
T5 = {"vocab_size": 40, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 40, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
SPEECH = {"num_mel_bins": 4, "max_source_positions": 4, "bos_token_id": 1, "eos_token_id": 2}
STATE_SPACE = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 4}
STATE_SPACE |= {"num_heads": 2, "head_dim": 8, "n_groups": 1, "chunk_size": 4}
QWEN_VL = {
    "text_config": TEXT | {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
    "vision_config": {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2},
    "vision_start_token_id": 38,
}

ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", TEXT | UNTIED),
    "llama_tied": ("LlamaForCausalLM", TEXT | TIED),
    "gemma2": ("Gemma2ForCausalLM", TEXT | {"head_dim": 8}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT | TIED),
    "phi3": ("Phi3ForCausalLM", TEXT),
    "mamba2": ("Mamba2ForCausalLM", STATE_SPACE),
    "bert": ("BertForMaskedLM", TEXT),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 3}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", EXPERTS | {"shared_expert_intermediate_size": 8}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | TIED),
    "deepseek_v3": ("DeepseekV3ForCausalLM", ROUTED | LATENT),
    "glm4_moe": ("Glm4MoeForCausalLM", ROUTED),
    "granite_moe": ("GraniteMoeForCausalLM", TEXT | {"num_local_experts": 3}),
    "gpt_oss": ("GptOssForCausalLM", TEXT | {"num_local_experts": 4, "head_dim": 8}),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "image_token_index": 39},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT | {"head_dim": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "qwen2_vl": ("Qwen2VLForConditionalGeneration", QWEN_VL),
    "t5": ("T5ForConditionalGeneration", T5),
    "bart": ("BartForConditionalGeneration", BART),
    "marian": ("MarianMTModel", BART),
    "whisper": ("WhisperForConditionalGeneration", BART | SPEECH),
    "vit": ("ViTForImageClassification", VISION),
}


def build(architecture, seed, **changes):
    """No two of its weights are alike, so that one in another's place would show."""
    name, settings = ARCHITECTURES[architecture]
    model_class = getattr(transformers, name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**deepcopy(settings | changes))).eval()
    for key, weight in model.state_dict().items():
        if weight.is_floating_point() and key not in (model._keys_to_ignore_on_save or ()):
            weight += torch.randn_like(weight) / 20
    return model


def logits(model):
    tokens = torch.tensor([[1, 5, 9, 33]])
    pixels = torch.linspace(-1, 1, 192, dtype=model.dtype).reshape(1, 3, 8, 8)
    inputs = {"input_ids": tokens}
    if model.config.model_type == "vit":
        inputs = {"pixel_values": pixels}
    elif model.config.model_type == "llava":
        inputs = {"input_ids": torch.tensor([[1, 39, 39, 39, 39, 5]]), "pixel_values": pixels}
    elif model.config.model_type == "whisper":
        inputs = {"input_features": pixels.reshape(1, 24, 8)[:, :4]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        return model(**inputs).logits


def assert_loads_as(path, model):
    loaded, info = type(model).from_pretrained(path, dtype="auto", output_loading_info=True)
    assert not any(info.values()) and loaded.dtype == model.dtype
    torch.testing.assert_close(logits(loaded), logits(model), rtol=0, atol=1e-6)


def tensors_in(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    """A value of None deletes the field."""
    config = config_in(folder) | changes
    for field, value in changes.items():
        if value is None:
            del config[field]
    (folder / "config.json").write_text(json.dumps(config))


def assert_equals_folder(path, expected):
    """An export has an index even for one file, and is otherwise the same."""
    assert_same(tensors_in(path), tensors_in(expected))
    assert config_in(path) == config_in(expected)
    names = {file.name for file in expected.iterdir()} | {"model.safetensors.index.json"}
    assert {file.name for file in path.iterdir()} == names
