"""A fix that shows lines is followed by running them, and must end in the right state."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import dcp_inspect as di
from tests.preflight.support import codes, edited, keys_of, load, message, saved

PARTIAL = dcp.DefaultLoadPlanner(allow_partial_load=True)


def blank(state):
    return {key: torch.full_like(tensor, torch.nan) for key, tensor in state.items()}


def assert_cured(ckpt, truth, code, folder, tolerance=0, **names):
    target = blank(truth)
    report = ckpt.preflight(target)
    assert code in codes(report) and code in codes(ckpt.preflight(target, planner=PARTIAL))
    assert not report.findings.fix.str.contains("allow_partial_load").any()
    assert all(line in repr(report) for line in report.edit.splitlines())
    assert repr(report).count("state_dict(lazy=True, flat=True)") == 1
    copy = edited(ckpt, report, folder, **names)
    assert copy.preflight(target).ok and load(target, copy) is None
    torch.testing.assert_close(target, truth, rtol=tolerance, atol=tolerance)
    return report


def layers(state, prefix="model.layers", numbers=range(3)):
    """`state` is called for each layer, and gives both sides."""
    sides = ({}, {})
    for number in numbers:
        for side, own in zip(sides, state(), strict=True):
            side.update({f"{prefix}.{number}.{key}": value for key, value in own.items()})
    return sides


def fused(parts, whole, dim=0, sizes=(4, 2, 2)):
    def state():
        pieces = [torch.rand(n, 6).movedim(0, dim) for n in sizes]
        beside = {"attn.o.weight": torch.rand(6, 4)}
        return dict(zip(parts, pieces, strict=True)) | beside, {
            whole: torch.cat(pieces, dim)
        } | beside

    return state


def experts(names, whole, transposed=False):
    def state():
        rows = [[torch.rand(3, 2) for _ in names] for _ in range(11)]
        parts = {
            name.format(e): w
            for e, row in enumerate(rows)
            for name, w in zip(names, row, strict=True)
        }
        stack = torch.stack([torch.cat(row) for row in rows])
        return parts, {whole: stack.mT.contiguous() if transposed else stack}

    return state


JOINS = {
    "qkv": fused([f"attn.{p}_proj.weight" for p in "qkv"], "attn.qkv_proj.weight"),
    "wqkv": fused([f"attn.w{p}.weight" for p in "qkv"], "attn.wqkv.weight"),
    "in_proj": fused(
        [f"attn.{p}.weight" for p in ("query", "key", "value")], "attn.in_proj_weight"
    ),
    "columns": fused([f"attn.w{p}" for p in "qkv"], "attn.wqkv", dim=1),
    "up_gate": fused(
        ["mlp.up_proj.weight", "mlp.gate_proj.weight"], "mlp.up_gate_proj.weight", sizes=(3, 3)
    ),
    "w13": fused(["mlp.w1.weight", "mlp.w3.weight"], "mlp.w13.weight", sizes=(3, 3)),
    "experts": experts(["moe.experts.{}.w1.weight"], "moe.experts.w1"),
    "experts, transposed": experts(["moe.expert_{}.w1.weight"], "moe.w1", transposed=True),
    "experts, fused": experts(["moe.{}.w1.weight", "moe.{}.w3.weight"], "moe.gate_up_proj"),
}


@pytest.mark.parametrize("joining", [True, False])
@pytest.mark.parametrize("kind", JOINS)
def test_fused_split_and_stacked_weights(tmp_path, kind, joining):
    old, new = layers(JOINS[kind])[:: 1 if joining else -1]
    code = "weights-stacked" if "experts" in kind else "weights-fused"
    report = assert_cured(saved(old, tmp_path / "old"), new, code, tmp_path / "new")
    assert len(report.edit.splitlines()) <= 8
    assert codes(report) - {"nothing-matches"} == {code}
    assert report.keys.query("status == 'missing'").saved_key.notna().all()


def test_stacked_layers_for_one_stage(tmp_path):
    stack = torch.rand(6, 2, 3)
    stage = {f"layers.{n}.fc.weight": stack[n] for n in (2, 3, 5)}
    ckpt = saved({"layers.fc.weight": stack}, tmp_path / "old")
    assert_cured(ckpt, stage, "weights-stacked", tmp_path / "new")


def test_a_join_under_other_names_is_cured_at_once(tmp_path):
    old, new = layers(JOINS["qkv"], numbers=(0, 2, 5))
    ckpt = saved(
        {f"state_dict._orig_mod.{key}": value for key, value in old.items()}, tmp_path / "old"
    )
    assert_cured(ckpt, new, "weights-fused", tmp_path / "new")
    report = ckpt.preflight(new, rename=lambda key: key.removeprefix("state_dict._orig_mod."))
    assert di.diff(edited(ckpt, report, tmp_path / "given"), di.open(tmp_path / "new")).equal


@pytest.mark.parametrize(
    "state",
    [
        fused([f"attn.{p}.weight" for p in "qkv"], "attn.query_key_value.weight"),
        fused([f"attn.{p}.weight" for p in "qkv"], "attn.c_attn.weight", dim=1, sizes=(6, 6, 6)),
        fused(["mlp.a.weight", "mlp.b.weight"], "mlp.both.weight", sizes=(3, 3)),
    ],
)
def test_an_unknown_arrangement_is_linked_but_not_guessed(tmp_path, state):
    old, new = layers(state)
    report = saved(old, tmp_path).preflight(new, planner=PARTIAL)
    assert not report.edit and next(iter(old)) in message(report, "weights-fused")
    assert not report.ok and not report.findings.fix.str.contains("allow_partial_load").any()


def test_a_key_is_only_ever_a_string_in_the_lines(tmp_path):
    old, new = layers(JOINS["qkv"], prefix="'] + {1/0}\"\\\n\x1b\0 1/0 \0")
    report = assert_cured(saved(old, tmp_path / "old"), new, "weights-fused", tmp_path / "new")
    assert "\x1b" not in report.edit


def adapted(base, down, up):
    def state():
        weight, a, b, bias = torch.rand(4, 6), torch.rand(2, 6), torch.rand(4, 2), torch.rand(4)
        old = {f"q.{base}weight": weight, f"q.{base}bias": bias, f"q.{down}": a, f"q.{up}": b}
        beside = {"norm.weight": torch.rand(5)}
        return old | beside, {"q.weight": weight + 8 * b @ a, "q.bias": bias} | beside

    return layers(state)


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("base_model.model.", ("base_layer.", "lora_A.default.weight", "lora_B.default.weight")),
        ("", ("", "lora_a.weight", "lora_b.weight")),
    ],
)
def test_unmerged_adapters(tmp_path, prefix, names, configured):
    old, new = adapted(*names)
    saved({prefix + key: value for key, value in old.items()}, tmp_path / "old")
    if configured:
        (tmp_path / "old" / "adapter_config.json").write_text(json.dumps({"lora_alpha": 16}))
    given = {} if configured else {"lora_alpha": 16}
    report = assert_cured(
        di.open(tmp_path / "old"), new, "lora-unmerged", tmp_path / "new", 1e-5, **given
    )
    assert not any(key.endswith("q.weight") for key in report.rename.values())


def merged_with(tmp_path, config, saved_alpha=None, **names):
    """By how much the edit multiplies a product of rank 4, or None if there is no edit."""
    state = {"q.weight": torch.zeros(1, 1), "q.lora_A.weight": torch.ones(4, 1)}
    state["q.lora_B.weight"] = torch.full((1, 4), 0.25)
    if saved_alpha is not None:
        state["q.alpha"] = saved_alpha
    saved(state, tmp_path / "old")
    (tmp_path / "old" / "adapter_config.json").write_text(json.dumps(config))
    ckpt = di.open(tmp_path / "old")
    report = ckpt.preflight({"q.weight": torch.zeros(1, 1)})
    assert keys_of(report, "lora-unmerged") == {"q.weight"}
    if not report.edit:
        return None
    return edited(ckpt, report, tmp_path / "new", **names).read("q.weight").item()


@pytest.mark.parametrize(
    ("config", "saved_alpha", "factor"),
    [
        ({"lora_alpha": 8, "r": 4, "peft_type": "LORA"}, None, 2),
        ({"lora_alpha": 8, "use_rslora": True}, None, 4),
        ({"lora_alpha": 8, "r": 16, "rank_pattern": {"q": 4}}, None, 2),
        ({"lora_alpha": 0}, torch.tensor(12.0), 3),
        ({"lora_alpha": 8, "alpha_pattern": {"q": 0}}, None, None),
        ({"lora_alpha": 8, "use_rslora": "false"}, None, None),
        ({"lora_alpha": 8, "peft_type": "ADALORA"}, None, None),
    ],
)
def test_the_factor_of_a_merge(tmp_path, config, saved_alpha, factor):
    assert merged_with(tmp_path, config, saved_alpha) == factor


@pytest.mark.parametrize(
    ("config", "saved_alpha"),
    [
        *(({"lora_alpha": bad}, None) for bad in (0, -8, True, "8", None, torch.nan, 10**400)),
        ({"lora_alpha": 0, "use_rslora": True}, None),
        ({"lora_alpha": 8, "r": 0}, None),
        *(({}, torch.tensor(bad)) for bad in (0.0, -1, torch.inf, [8.0, 8.0])),
        ({}, 0),
    ],
)
def test_an_alpha_that_no_fine_tune_had_is_asked_for(tmp_path, config, saved_alpha):
    assert merged_with(tmp_path, config, saved_alpha, lora_alpha=28) == 7


def test_adapters_of_rank_zero_get_no_lines(tmp_path):
    base = {"q.weight": torch.ones(2, 2)}
    adapters = {"q.lora_A.weight": torch.ones(0, 2), "q.lora_B.weight": torch.ones(2, 0)}
    report = saved(base | adapters, tmp_path).preflight(base)
    assert codes(report) == {"lora-unmerged"} and not report.edit


@pytest.mark.parametrize("scale", [[0.0, 0.0], [1.0, torch.nan], [torch.finfo().min] * 2])
def test_a_scale_that_would_wipe_the_weight_gets_no_lines(tmp_path, scale):
    state = {"fc.weight": torch.ones(2, 3, dtype=torch.int8), "fc.scale": torch.tensor(scale)}
    report = saved(state, tmp_path).preflight({"fc.weight": torch.ones(2, 3)})
    assert codes(report) == {"scale-needed"} and not report.edit


def test_adapters_that_the_target_has_too_are_no_fault(tmp_path):
    old, new = adapted("base_layer.", "lora_A.default.weight", "lora_B.default.weight")
    assert saved(old, tmp_path / "all").preflight(old).findings.empty
    alone = saved({key: value for key, value in old.items() if "lora" in key}, tmp_path / "alone")
    assert "no weights" in message(alone.preflight(new), "lora-unmerged")
    dora = saved(
        old | {"model.layers.0.q.lora_magnitude_vector.default.weight": torch.ones(4)},
        tmp_path / "dora",
    )
    assert "layers.0" not in dora.preflight(new).edit


@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("weight_scale", (), (192, 130)),
        ("scale", (192,), (1, 130)),
        ("weight_scale_inv", (2, 2), (128, 128)),
    ],
)
def test_scaled_float8(tmp_path, name, shape, block):
    weight, scale = torch.randn(192, 130).to(torch.float8_e4m3fn), torch.rand(shape)
    spread = torch.kron(scale.reshape(len(scale) if shape else 1, -1), torch.ones(block))
    truth = {"fc.weight": (weight.float() * spread[:192, :130]).bfloat16()}
    (folder := tmp_path / "old").mkdir()
    save_file(state := {"fc.weight": weight, f"fc.{name}": scale}, folder / "model.safetensors")
    weights = dict.fromkeys(state, "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weights}))
    report = assert_cured(ckpt := di.open(folder), truth, "scale-needed", tmp_path / "new")
    assert "dtype-wider" not in codes(report, "info") and ckpt.preflight(state).ok
    assert ("QuantizedHuggingFace" in report.findings.fix[0]) == (block == (128, 128))
    if block == (128, 128) and hasattr(dcp, "QuantizedHuggingFaceStorageReader"):
        load(
            target := blank(truth),
            ckpt,
            storage_reader=dcp.QuantizedHuggingFaceStorageReader(str(folder)),
        )
        torch.testing.assert_close(target, truth)


def test_shapes_that_an_edit_cures(tmp_path):
    shapes = {
        "embed.weight": (5, 2),
        "lm_head.weight": (5, 2),
        "fc": (2, 3),
        "conv": (2, 3, 1),
        "heads": (2, 3, 4),
    }
    old = {key: torch.rand(shape) for key, shape in shapes.items()}
    new = {
        "embed.weight": torch.cat([old["embed.weight"], torch.zeros(3, 2)]),
        "lm_head.weight": old["lm_head.weight"][:4],
        "fc": old["fc"].T,
        "conv": old["conv"][..., 0],
        "heads": old["heads"].flatten(0, 1),
    }
    assert_cured(saved(old, tmp_path / "old"), new, "shape-mismatch", tmp_path / "new")


def test_a_head_that_was_saved_as_its_embedding(tmp_path):
    old = {"model.embed_tokens.weight": torch.rand(5, 2)}
    new = old | {"lm_head.weight": old["model.embed_tokens.weight"]}
    assert_cured(saved(old, tmp_path / "old"), new, "weights-tied", tmp_path / "new")


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("x_embedder.proj.1.weight", (16, 68), (16, 72)),
        ("embed_tokens.weight", (50, 4), (50, 6)),
        ("pos_embed.weight", (50, 4), (64, 4)),
        ("head.weight", (10, 4), (16, 4)),
        ("attention.output.weight", (10, 4), (16, 4)),
        ("fc.weight", (4, 6), (3, 8)),
    ],
)
def test_no_cause_is_guessed_without_evidence(tmp_path, key, old, new):
    report = saved({key: torch.ones(old)}, tmp_path).preflight({key: torch.ones(new)})
    text = message(report, "shape-mismatch")
    assert key in text and "vocabulary" not in text and "Likely" not in text and not report.edit


def test_real_architectures_give_the_same_logits(tmp_path):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 50, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    llama, phi = (
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)),
        hf.Phi3ForCausalLM(hf.Phi3Config(**sizes)),
    )
    # transformers 5 stacks and fuses these experts in memory, and saves them one by one.
    mixtrals = [hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=3, **sizes)) for _ in "ab"]
    for name, (old, new) in {"dense": (llama, phi), "sparse": mixtrals}.items():
        old.save_pretrained(tmp_path / name)
        ckpt, target = di.open(tmp_path / name), new.state_dict()
        if (report := ckpt.preflight(target)).ok:
            pytest.skip("this transformers keeps the experts apart")
        assert load(target, edited(ckpt, report, tmp_path / f"{name}-edited")) is None
        tokens = torch.arange(1, 6)[None]
        torch.testing.assert_close(new.eval()(tokens).logits, old.eval()(tokens).logits)


def test_a_partial_load_is_not_advised_beside_unread_weights(tmp_path):
    ckpt = saved({"layers.0.a.x.weight": torch.ones(2, 7), "norm.weight": torch.ones(2)}, tmp_path)
    for layer, advised in ((0, False), (1, True)):
        target = {f"layers.{layer}.b.y.weight": torch.ones(3), "norm.weight": torch.ones(2)}
        assert ("allow_partial_load" in ckpt.preflight(target).findings.fix[0]) == advised


def test_a_quantized_target_needs_a_saved_scale(tmp_path):
    ckpt = saved({"fc.weight": torch.rand(2, 2)}, tmp_path)
    target = {
        "fc.weight": torch.zeros(2, 2).to(torch.float8_e4m3fn),
        "fc.weight_scale": torch.ones(()),
    }
    assert codes(ckpt.preflight(target, planner=PARTIAL)) == {"scale-needed"}
    assert not ckpt.preflight(target).findings.fix.str.contains("allow_partial_load").any()


def test_a_partial_load_is_not_advised_for_a_weight_that_is_now_parametrized(tmp_path):
    ckpt = saved({"model": torch.nn.Sequential(torch.nn.Linear(2, 3))}, tmp_path)
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 4))
    report = ckpt.preflight({"model": torch.nn.Sequential(normed)})
    assert "'model.0.weight' beside it" in message(report, "key-missing")
    assert not report.findings.fix.str.contains("allow_partial_load").any()


@pytest.mark.parametrize("beside", [["SCB"], ["scale", "zero_point"], ["scales", "zeros"]])
def test_a_scale_that_is_no_plain_factor_gets_no_lines(tmp_path, beside):
    state = {f"fc.{name}": torch.ones(2) for name in beside}
    ckpt = saved(state | {"fc.weight": torch.ones(2, 3, dtype=torch.int8)}, tmp_path)
    report = ckpt.preflight({"fc.weight": torch.ones(2, 3)})
    assert codes(report) == {"scale-needed"} and not report.edit


def test_no_merge_leaves_out_an_adapters_bias(tmp_path):
    old, new = adapted("base_layer.", "lora_A.default.weight", "lora_B.default.weight")
    old |= {f"model.layers.{n}.q.lora_B.default.bias": torch.ones(4) for n in range(3)}
    report = saved(old, tmp_path).preflight(new)
    assert "lora-unmerged" in codes(report) and not report.edit
