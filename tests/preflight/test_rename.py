import json
import pickle
import re
import sys
from collections.abc import Mapping

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import DefaultLoadPlanner

import dcp_inspect as di
from dcp_inspect.keys import matching
from dcp_inspect.keys.selecting import unwrapped
from tests import corpus
from tests.preflight.support import codes, keys_of, load, message, network, saved, statuses


def names(keys):
    """Keys are given alone, or with a length after a colon."""
    pairs = (key.partition(":")[::2] for key in keys)
    return {key: matching.Name(key, unwrapped(key), "tensor", (size,)) for key, size in pairs}


def found(old, new):
    return matching.match(names(old), names(new))


def layers(pattern, count=40):
    return [pattern.format(i, part) for i in range(count) for part in "qkv"]


@pytest.mark.parametrize("count", [1, 2, 40])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("module.layers.{}.{}.weight", "layers.{}.{}.weight"),
        ("model.layers.{}.{}.weight", "model._orig_mod.layers.{}._fsdp_wrapped_module.{}.weight"),
        ("m.layers.{}._checkpoint_wrapped_module.{}.weight", "m.module.layers.{}.{}.weight"),
        ("state_dict.layers.{}.{}.weight", "app.model.layers.{}.{}.weight"),
        ("model.layers.{}.{}.weight", "model.model.layers.{}.{}.weight"),
        ("model.layers.{}.attn.{}.weight", "net.blocks.{}.attention.{}.weight"),
        ("model.layers.{}.{}.weight", "base_model.model.model.layers.{}.{}.base_layer.weight"),
        ("models.0.layers.{}.{}.weight", "model.layers.{}.{}.weight"),
        ("tables.t_{}.{}.inner.weight", "sparse.t_{}.{}.weight"),
    ],
)
def test_other_nestings_in_both_directions(old, new, count):
    old, new = layers(old, count), layers(new, count)
    assert found(old, new[::-1]).rename == dict(zip(old, new, strict=True))
    assert found(new, old).rename == dict(zip(new, old, strict=True))


@pytest.mark.parametrize("count", [1, 40])
def test_model_against_ema_is_never_guessed(count):
    model, ema, bare = (layers(p + "layers.{}.{}.weight", count) for p in ("model.", "ema.", ""))
    for old, new in ((model + ema, bare), (bare, model + ema)):
        matches = found(old, new)
        assert not matches.rename
        assert set(matches.ties) == set(new)
    nested = [f"app.{key}" for key in model]
    assert found(model + ema, nested).rename == dict(zip(model, nested, strict=True))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["layers.3.weight"], ["layers.4.weight"]),
        (["block_3.weight"], ["block_4.weight"]),
        (["m.conv1.bias", "m.bn1.bias"], ["m.conv2.bias", "m.bn2.bias"]),
        (["m.a.x_1.w", "m.b.y_1.w"], ["m.a.x_2.w", "m.b.y_2.w"]),
        (["m.fc.weight:2"], ["fc.weight:3"]),
        (["m.a.weight", "m.b.weight"], ["m.c.weight", "m.d.weight"]),
        (["module.w", "_orig_mod.w"], ["w"]),
        (["m.fc.weight:2", "m.fc.bias"], ["m.conv.weight:3", "m.conv.bias"]),
        (["m.body.w", "ema.body.w", "ema.head.w"], ["m.body.w", "m.head.w"]),
        (
            ["m.x.w", "m.only_m.w:2", "ema.x.w", "ema.only_ema.w:3"],
            ["x.w", "only_m.w:2", "only_ema.w:3"],
        ),
        (["m.layers.5.norm.w", "m.layers.5.a.w:2", "m.layers.5.b.w:2"], ["m.norm.w"]),
        (["m.head.w:3", "m.other.w:2"], ["head.w:2"]),
        (["m.norm.w", "m.a.w:2", "m.b.w:3"], ["m.ln.w", "m.c.w:4", "m.d.w:5"]),
    ],
)
def test_coincidences_are_no_rename(old, new):
    assert not found(old, new).rename


def test_the_edit_that_explains_the_rest_breaks_a_tie():
    old = ["m.norm.w", "m.vision.norm.w", "m.embed.w:2"]
    assert found(old, ["norm.w", "embed.w:2"]).rename == {
        "m.norm.w": "norm.w",
        "m.embed.w": "embed.w",
    }


def count_lines(call):
    """How many lines of Python a call runs, which does not depend on the machine's load."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "pattern", ["{}.layers.{{}}.{{}}.weight", "{}.t_{{}}.{{}}.weight", "{0}.{{}}.{{}}.{0}.weight"]
)
def test_matching_grows_linearly(pattern):
    def cost(count):
        old, new = (layers(pattern.format(side), count) for side in ("old", "new"))
        assert len(found(old, new).rename) == 3 * count
        return count_lines(lambda: found(old, new))

    assert cost(400) < 9 * cost(50)


@pytest.mark.parametrize("pattern", ["bags.t_{}.weight", "new.{}.output.weight"])
def test_a_report_grows_linearly_with_unmatched_siblings(pattern):
    def cost(count):
        names = ["".join(chr(97 + int(digit)) for digit in f"{n:03}") for n in range(count)]
        ckpt = di.open({f"bags.{name}.weight": torch.zeros(2, 2) for name in names})
        tied = torch.zeros(2, 3)
        target = {pattern.format(name): tied for name in names[::2]}
        target |= {pattern.format(name): torch.zeros(2, 3) for name in names[1::2]}
        return count_lines(lambda: ckpt.preflight(target))

    cost(2)  # for the imports
    assert cost(300) < 10.5 * cost(30)


def test_real_wrappers(tmp_path):
    old = network()
    wrapped = torch.nn.DataParallel(torch.compile(old))
    ckpt = saved({"model": wrapped}, tmp_path)
    model = network(1)
    model[1] = checkpoint_wrapper(model[1])
    target = {"model": model}
    report = ckpt.preflight(target)
    assert codes(report) == {"rename-needed", "nothing-matches", "key-missing"}
    assert report.keys.status.value_counts().to_dict() == {"missing": 6, "unread": 6}
    assert report.rename.rules == ("remove 'module.'", "remove '_orig_mod.'")
    assert "Missing key" in load(target, ckpt)

    lenient = DefaultLoadPlanner(allow_partial_load=True)
    assert "nothing-matches" in codes(ckpt.preflight(target, planner=lenient))
    assert load(target, ckpt, planner=lenient) is None
    assert not torch.equal(model[0].weight, old[0].weight)

    planner = di.RenamingPlanner(report.rename)
    repaired = ckpt.preflight(target, planner=planner)
    assert repaired.findings.empty and repaired.rename == report.rename
    assert load(target, ckpt, planner=planner) is None
    torch.testing.assert_close(model.state_dict(), old.state_dict(), rtol=0, atol=0)


def test_a_hugging_face_architecture(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=3, **sizes)
    old = LlamaForCausalLM(config).eval()
    state = {f"_orig_mod.{key}": value for key, value in old.state_dict().items()}
    ckpt = saved({"state_dict": state}, tmp_path)
    with torch.device("meta"):
        ghost = LlamaForCausalLM(config)
        padded = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=3, **sizes))

    rename = ckpt.preflight({"model": ghost}).rename
    assert len(rename) == len(state) and len(rename.rules) == 2
    assert len(repr(rename).splitlines()) < 8
    assert all(parameter.is_meta for parameter in ghost.parameters())
    model = LlamaForCausalLM(config).eval()
    assert load({"model": model}, ckpt, planner=di.RenamingPlanner(rename)) is None
    tokens = torch.arange(5)[None]
    assert torch.equal(model(tokens).logits, old(tokens).logits)

    report = ckpt.preflight({"model": padded})
    assert len(report.rename) == len(state) - 2
    resized = {"model.lm_head.weight", "model.model.embed_tokens.weight"}
    assert keys_of(report, "shape-mismatch") == resized and "torch.zeros((14, 16)" in report.edit


def test_an_ambiguous_report_offers_the_choice(tmp_path):
    ckpt = saved({"model": network(), "ema": network(1)}, tmp_path)
    target = {"net": network(2)}
    report = ckpt.preflight(target)
    assert not report.rename
    assert "'ema.0." in message(report, "rename-ambiguous")

    def choice(key):
        return key.replace("ema.", "net.")

    assert ckpt.preflight(target, rename=choice).ok
    assert load(target, ckpt, planner=di.RenamingPlanner(choice)) is None
    assert torch.equal(target["net"][0].weight, network(1)[0].weight)


def test_a_rename_of_an_old_checkpoint_keeps_its_flattening():
    ckpt = di.open(corpus.path("torch_2_3"))
    state = ckpt.state_dict(["model.*", "optim.*", "config"])
    target = {"app": state}
    rename = ckpt.preflight(target).rename
    assert rename["optim.param_groups"] == "app.optim.param_groups"
    assert ckpt.preflight(target, rename=rename).ok
    state["model"]["position"].zero_()
    assert load(target, ckpt, planner=di.RenamingPlanner(rename)) is None
    assert torch.equal(state["model"]["position"], ckpt.read("model.position"))


def test_the_rename_is_a_plain_mapping_to_its_users(tmp_path):
    ckpt = saved({"module": {"<b>\x1b": torch.ones(2)}}, tmp_path)
    report = ckpt.preflight({"<b>\x1b": torch.ones(2)})
    assert isinstance(report.rename, Mapping)
    assert (
        report.rename == {"module.<b>\x1b": "<b>\x1b"} == pickle.loads(pickle.dumps(report.rename))
    )
    assert json.loads(json.dumps(report.to_dict()))["rename"] == report.rename
    for shown in (report, report.rename):
        assert "\x1b" not in repr(shown) and "<b>\\x1b" not in shown._repr_html_()


def test_keys_can_trade_places(tmp_path):
    ckpt = saved({"a": torch.zeros(2), "b": torch.ones(3), "n": 7}, tmp_path)
    target, swap = (
        {"a": torch.empty(3), "b": torch.empty(2), "m": 0},
        {"a": "b", "b": "a", "n": "m"},
    )
    assert set(statuses(ckpt.preflight(target, rename=swap)).values()) == {"ok"}
    assert load(target, ckpt, planner=di.RenamingPlanner(swap)) is None
    assert (target["a"].tolist(), target["b"].tolist(), target["m"]) == ([1, 1, 1], [0, 0], 7)


def test_a_bad_rename_is_refused(tmp_path):
    target = {"a": torch.zeros(2), "b": torch.ones(2)}
    ckpt = saved(target, tmp_path)
    for rename, cause in (({"a": "b"}, "collide"), ({"module.": ""}, "whole keys")):
        with pytest.raises(di.CheckpointError, match=cause):
            ckpt.preflight(target, rename=rename)
        assert cause in load(target, ckpt, planner=di.RenamingPlanner(rename))
    with pytest.raises(di.CheckpointError, match="mapping or a function"):
        di.RenamingPlanner("module.")
    with pytest.raises(di.CheckpointError, match="not both"):
        ckpt.preflight(target, rename={}, planner=di.RenamingPlanner({}))


def test_the_fix_for_a_tie_favours_no_match(tmp_path):
    ckpt = saved({f"{name}.weight": torch.ones(2) for name in "qk"}, tmp_path)
    findings = ckpt.preflight({f"{name}_proj.weight": torch.ones(2) for name in "qk"}).findings
    (fix,) = findings.fix[findings.code == "rename-ambiguous"]
    assert "'q.' into 'k_proj.'" in fix and "'k.' into 'k_proj.'" in fix


@pytest.mark.parametrize("tied", [True, False])
def test_an_advised_partial_load_keeps_the_rename(tmp_path, tied):
    ckpt = saved({"module.embed.weight": torch.ones(2, 3)}, tmp_path)
    target = {"embed.weight": torch.zeros(2, 3)}
    target["new.weight"] = target["embed.weight"] if tied else torch.zeros(5)
    report = ckpt.preflight(target)
    (fix,) = report.findings.fix[report.findings.key == "new.weight"]
    planner = eval(re.search(r"\S+Planner\(.*?\)", fix)[0], {"dcp_inspect": di, "report": report})
    assert load(target, ckpt, planner=planner) is None and target["embed.weight"].all()
