"""The summary says what a checkpoint is, from real saves."""

import os

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import dcp_inspect as di
from tests import corpus

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def facts(path):
    return di.open(path).summary().to_dict()


@pytest.mark.parametrize(
    ("case", "phrases"),
    [
        ("fsdp2_adamw", ["FSDP-style over 4 ranks", "step 2 (from progress.step)", "0.009045"]),
        ("fsdp2_adamw", ["AdamW", "2 in model.layers", "rng_rank{0-3}", "model, optim, "]),
        ("fsdp2_tp_2x2", ["FSDP + TP over 4 ranks"]),
        ("hsdp_2x2", ["HSDP-style over 4 ranks", "ambiguous"]),
        ("pipeline_stages", ["2 pipeline stages, each FSDP-style over 2 ranks", "step 3"]),
        ("lightning_fabric", ["step 2 (from meta.pt"]),
        ("torchtitan", ["train_state.step", "learning rate 0.01", "dataloader.dp_rank_{0, 1}"]),
        ("torch_2_3", ["Adam or AdamW", "learning rate 0.01"]),
        ("megatron_0_16", ["step 10", "4 in decoder.layers"]),
        ("permuted_mesh", ["pass mesh=[[3, 1], [0, 2]]"]),
    ],
)
def test_the_answers(case, phrases):
    text = " ".join(repr(di.open(corpus.path(case))).split())
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_an_ambiguity_that_only_regroups_the_ranks_has_the_same_word_everywhere():
    checkpoint, key = di.open(corpus.path("fsdp2_adamw")), "model.embed.weight"
    layout = checkpoint.layout(key)
    assert (layout.evidence, layout.ambiguity_matters) == ("ambiguous", False)
    drawn = [text.get_text() for ax in checkpoint.plot(key).axes for text in ax.texts]
    for shown in (repr(checkpoint), " ".join(drawn)):
        assert "ambiguous" in shown and "inferred" not in shown
    hsdp = di.open(corpus.path("hsdp_2x2"))
    layouts = [hsdp.layout(key) for key in hsdp.tensors.query("evidence == 'ambiguous'").key]
    for layout in layouts:
        holders = {layout.holders(n).to_csv() for n in range(len(layout.candidates))}
        assert layout.ambiguity_matters == (len(holders) > 1)
    assert any(layout.ambiguity_matters for layout in layouts)


def trained(tmp_path, make_optimizer, tie=False, copy=False):
    model = torch.nn.ModuleDict(
        {"embed": torch.nn.Embedding(20, 8), "head": torch.nn.Linear(8, 20, bias=False)}
    )
    if tie:
        model.head.weight = model.embed.weight
    elif copy:
        model.head.weight.data.copy_(model.embed.weight)
    optimizer = make_optimizer(model.parameters()) if make_optimizer else []
    weights, state = get_state_dict(model, optimizer)
    return model, facts(corpus.save({"model": weights, "optim": state}, tmp_path))


@pytest.mark.parametrize(
    "name", ["SGD", "RMSprop", "Adagrad", "Adamax", "Adadelta", "NAdam", "RAdam", "Adafactor"]
)
def test_the_optimizers_kind(tmp_path, name):
    _, found = trained(tmp_path, lambda weights: getattr(torch.optim, name)(weights, lr=0.25))
    assert (found["optimizers"], found["learning_rates"]) == ([name], [0.25])


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (None, {}),
        (None, {"tie": True}),
        (torch.optim.Adam, {"tie": True}),
        (torch.optim.Adam, {"copy": True}),
    ],
)
def test_tied_weights_count_once(tmp_path, optimizer, options):
    model, found = trained(tmp_path, optimizer, **options)
    assert found["parameters"] == sum(weight.numel() for weight in model.parameters())


def test_other_counters_are_not_the_step(tmp_path):
    state = {"dataloader": {"step": 9}, "config": {"steps": 1000}, "step": "last"}
    assert facts(corpus.save(state, tmp_path / "a"))["step"] is None
    state["trainer"] = {"global_step": torch.tensor(12)}
    assert facts(corpus.save(state, tmp_path / "b"))["step"] == 12


@pytest.mark.parametrize("harm", [os.remove, lambda file: file.write_bytes(b"\xff" * 99_999)])
def test_damage_only_leaves_facts_out(tmp_path, harm):
    folder = corpus.copy("fsdp2_adamw", tmp_path)
    opened_before = di.open(folder)
    for file in folder.glob("*.distcp"):
        harm(file)
    for checkpoint in (opened_before, di.open(folder)):
        found = checkpoint.summary().to_dict()
        assert (found["step"], found["learning_rates"]) == (None, [])
        assert "FSDP-style" in repr(checkpoint)


def test_a_state_dict_in_memory_is_summed_up_alike():
    weight = torch.randn(9, 4)
    found = facts(
        {"model": {"embed.weight": weight, "head.weight": weight}, "step": torch.tensor(3)}
    )
    assert (found["parameters"], found["step"]) == (36, 3)


def test_a_bundle_that_holds_itself_ends(tmp_path):
    folder, loop = corpus.copy("lightning_fabric", tmp_path), []
    loop += [loop] * 50
    torch.save({"step": 4, "loop": loop}, folder / "meta.pt")
    assert facts(folder)["step"] == 4
