"""The code of docs/recipes.md, run as it stands."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import dcp_inspect as di
from tests import corpus

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 3, "pad_token_id": 0, "eos_token_id": 1, "rms_norm_eps": 1e-6}
TOKENS = torch.tensor([[3, 9, 4, 17]])


def llama(**changes):
    return LlamaForCausalLM(LlamaConfig(**SIZES | {"tie_word_embeddings": True} | changes))


def step(model, optimizer):
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.fixture
def trained(tmp_path):
    torch.manual_seed(0)
    model = llama()
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    return model, optimizer, di.open(corpus.save(state, tmp_path / "ckpt"))


def follow(title, ckpt, tmp_path, **given):
    """The export of the edit, which must be what the same lines make of real tensors."""
    states = [ckpt.state_dict(lazy=True), ckpt.state_dict()]
    for state in states:
        names = {"state": state, "model": state["model"], "optim": state.get("optim")}
        exec(RECIPES[title], {"torch": torch, "re": re, "di": di, **names, **given})
    report = di.open(states[0]).export(tmp_path / "edited", format="dcp")
    assert di.diff(report.path, states[1], atol=1e-7).equal
    return report


def resumed(report, model):
    optimizer = torch.optim.AdamW(model.parameters())
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=report.path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    assert "warning" not in {*report.findings.severity}
    return optimizer


def test_fuse(trained, tmp_path):
    model, optimizer, ckpt = trained
    fused = llama()
    for layer in fused.model.layers:
        attention = layer.self_attn
        attention.qkv_proj = torch.nn.Linear(16, 48, bias=False)
        for n, part in enumerate("qkv"):
            delattr(attention, f"{part}_proj")
            setattr(
                attention, f"{part}_proj", lambda x, a=attention, n=n: a.qkv_proj(x).chunk(3, -1)[n]
            )
    step(fused, resumed(follow("Fuse q, k and v", ckpt, tmp_path), fused))
    step(model, optimizer)
    torch.testing.assert_close(fused(TOKENS).logits, model(TOKENS).logits)


def test_grow_the_vocabulary(trained, tmp_path):
    model, _, ckpt = trained
    optimizer = resumed(
        follow("Grow the vocabulary", ckpt, tmp_path), grown := llama(vocab_size=40)
    )
    torch.testing.assert_close(grown(TOKENS).logits[..., :32], model(TOKENS).logits)
    step(grown, optimizer)


def test_change_the_learning_rate(trained, tmp_path):
    optimizer = resumed(follow("Change the learning rate", trained[2], tmp_path), llama())
    assert optimizer.param_groups[0]["lr"] == 1e-5


def test_reset_the_moments(trained, tmp_path):
    model, _, ckpt = trained
    again = llama()
    step(again, resumed(follow("Reset the moments", ckpt, tmp_path), again))
    step(model, torch.optim.AdamW(model.parameters()))
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


def loaded_weights(report, model):
    dcp.load({"model": model.state_dict()}, checkpoint_id=report.path)
    return model


def test_untie_the_head(trained, tmp_path):
    model, _, ckpt = trained
    headless = di.open(ckpt.export(tmp_path / "headless", "dcp", "model.model.*").path)
    report = follow("Untie the head", headless, tmp_path)
    untied = loaded_weights(report, llama(tie_word_embeddings=False))
    assert torch.equal(untied(TOKENS).logits, model(TOKENS).logits)


def test_drop_layers(trained, tmp_path):
    model, _, ckpt = trained
    report = follow("Drop layers", ckpt, tmp_path)
    short = loaded_weights(report, llama(num_hidden_layers=2))
    del model.model.layers[1]
    assert torch.equal(*(m(TOKENS, use_cache=False).logits for m in (short, model)))
    assert "warning" in {*report.findings.severity}  # of the optimizer's state


def edited_weights(title, weights, tmp_path, **given):
    ckpt = di.open(corpus.save({"model": weights}, tmp_path / "ckpt"))
    return di.open(follow(title, ckpt, tmp_path, **given).path).state_dict()["model"]


def test_average_steps(tmp_path):
    steps = [{"w": torch.full((2,), n * 1.0).half(), "count": torch.tensor(n)} for n in (1, 2, 6)]
    paths = [corpus.save({"model": one}, tmp_path / str(n)) for n, one in enumerate(steps)]
    mean = edited_weights("Average steps", steps[-1], tmp_path, paths=paths)
    assert (mean["w"].tolist(), mean["w"].dtype, mean["count"]) == ([3, 3], torch.float16, 6)


def test_stack_experts(tmp_path):
    experts = torch.randn(4, 3, 2)
    weights = {f"mlp.experts.{n}.up.weight": expert.clone() for n, expert in enumerate(experts)}
    (name, stacked), *rest = edited_weights("Stack experts", weights, tmp_path).items()
    assert name == "mlp.experts.up.weight" and torch.equal(stacked, experts) and not rest


def test_merge_lora(tmp_path):
    base, a, b, x = torch.randn(5, 4), torch.randn(2, 4), torch.randn(5, 2), torch.randn(4)
    names = ("base_layer", "lora_A.default", "lora_B.default")
    weights = {f"up.{name}.weight": w for name, w in zip(names, (base, a, b), strict=True)}
    merged = edited_weights("Merge LoRA", weights, tmp_path)
    assert list(merged) == ["up.weight"]
    torch.testing.assert_close(merged["up.weight"] @ x, base @ x + 2 * b @ (a @ x))


def test_dequantise(tmp_path):
    small, scales = torch.randn(200, 130).to(torch.float8_e4m3fn), torch.rand(2, 2)
    weights = {"up.weight": small, "up.weight_scale_inv": scales}
    (weight,) = edited_weights("Dequantise block-scaled float8", weights, tmp_path).values()
    assert torch.equal(weight[128:, :128], (small[128:, :128].float() * scales[1, 0]).bfloat16())


def trainer_logits(weights, config):
    """A Llama as torchtitan has it, which rotates neighbouring pairs."""
    w = {name.removesuffix(".weight"): weight.float() for name, weight in weights.items()}
    theta = (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]
    angles = torch.outer(torch.arange(TOKENS.shape[1]), theta ** -(torch.arange(0, 64, 2) / 64))
    turns, x = torch.polar(torch.ones_like(angles), angles), w["tok_embeddings"][TOKENS[0]]

    def normed(name):
        return F.rms_norm(x, x.shape[1:], w[name], config.rms_norm_eps)

    def rotated(heads):
        pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2)

    for layer in (f"layers.{n}" for n in range(config.num_hidden_layers)):
        h = normed(f"{layer}.attention_norm")
        q, k, v = (h @ w[f"{layer}.attention.w{part}"].T for part in "qkv")
        q, k, v = (part.unflatten(1, (-1, 64)).transpose(0, 1) for part in (q, k, v))
        h = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + h.transpose(0, 1).flatten(1) @ w[f"{layer}.attention.wo"].T
        gate, down, up = (w[f"{layer}.feed_forward.w{n}"] for n in (1, 2, 3))
        h = normed(f"{layer}.ffn_norm")
        x = x + (F.silu(h @ gate.T) * (h @ up.T)) @ down.T
    return normed("norm") @ w["tok_embeddings"].T


def test_seed_a_trainer_and_go_back(tmp_path, monkeypatch):
    base = corpus.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    code = [text for title, text in RECIPES.items() if title.startswith(("Permute", "Seed"))]
    exec("\n".join(code), {"re": re, "di": di, "base": base})
    with torch.no_grad():
        models = [AutoModelForCausalLM.from_pretrained(path).float() for path in (base, "hf")]
        expected, back = (model(TOKENS).logits[0] for model in models)
        seeded = trainer_logits(di.open("seed").state_dict()["model"], models[0].config)
    assert torch.equal(back, expected)
    torch.testing.assert_close(seeded, expected, atol=0.05, rtol=0)
