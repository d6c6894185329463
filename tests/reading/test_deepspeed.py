"""ZeRO saves whose optimizer state, client state or frozen weights are not the usual ones."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import dcp_inspect as di
from tests.corpus import DATA

MUON = DATA / "muon"
WEIGHT = torch.arange(12.0).view(4, 3)


def save_zero(folder, states=({}, {}), stage=2, **entries):
    """The weight `w` on two ranks. `entries` go into the model file."""
    model = {"module": {"w": WEIGHT}, "param_shapes": [{"w": WEIGHT.shape}], "dp_world_size": 2}
    for rank, state in enumerate(states):
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        weights, base = [WEIGHT.flatten().chunk(2)[rank].clone()], {"state": {0: state}}
        zero = {"single_partition_of_fp32_groups": weights, "base_optimizer_state": base}
        if stage == 3:
            zero = {"fp32_flat_groups": weights, "optimizer_state_dict": base}
        zero["partition_count"] = 2
        torch.save({"optimizer_state_dict": zero}, folder / f"{stem}_optim_states.pt")
        name = f"{stem if stage == 3 else 'mp_rank_00'}_model_states.pt"
        torch.save(model | entries, folder / name)
    return di.open(folder)


def test_muon_momentum_is_what_deepspeed_computed():
    ckpt = di.open(MUON / "ckpt")
    for name, momentum in load_file(MUON / "momentum.safetensors").items():
        torch.testing.assert_close(ckpt.read(f"optim.state.{name}.momentum_buffer"), momentum)
    assert ckpt.check(deep=True).ok


@pytest.mark.parametrize("rank", range(3))
def test_muon_momentum_is_right_or_lost_when_a_rank_is(rank, tmp_path):
    folder = shutil.copytree(MUON / "ckpt", tmp_path / "ckpt")
    next(folder.rglob(f"zero_pp_rank_{rank}_*")).unlink()
    ckpt = di.open(folder)
    truth = load_file(MUON / "momentum.safetensors")
    whole = {0: ["0.weight", "2.weight"], 1: ["2.weight"], 2: ["1.weight"]}[rank]
    for name, momentum in truth.items():
        key = f"optim.state.{name}.momentum_buffer"
        if name in whole:
            torch.testing.assert_close(ckpt.read(key), momentum)
        else:
            with pytest.raises(di.DamageError):
                ckpt.read(key)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "odd",
    [torch.ones(2), torch.ones(9), torch.ones(400), torch.ones(2, 3), [torch.ones(6)]],
    ids=["shorter", "longer", "far longer", "matrix", "list"],
)
def test_state_of_another_size_is_refused_by_name_and_costs_nothing_else(odd, stage, tmp_path):
    states = [{"odd": odd, "exp_avg": -part} for part in WEIGHT.flatten().chunk(2)]
    ckpt = save_zero(tmp_path, states, stage)
    assert torch.equal(ckpt.read("model.w"), WEIGHT)
    assert torch.equal(ckpt.read("optim.state.w.exp_avg"), -WEIGHT)
    with pytest.raises(di.UnsupportedError, match=r"optim\.state\.w\.odd"):
        ckpt.read("optim.state.w.odd")
    assert ckpt.check(deep=True).ok


@pytest.mark.parametrize("value", ["llama", {"w": "llama"}])
def test_client_state_never_mixes_with_the_weights(value, tmp_path):
    state = save_zero(tmp_path, model=value, optim=3, epoch=7).state_dict()
    assert list(state["model"]) == ["w"] and torch.equal(state["model"]["w"], WEIGHT)
    assert state["client_state"] == {"model": value, "optim": 3} and state["epoch"] == 7


@pytest.mark.parametrize("listed", [{}, {"frozen": (2, 2)}])
def test_a_frozen_weight_that_stage_3_lacks_is_damage(listed, tmp_path_factory):
    module = {"w": torch.empty(0), "frozen": torch.empty(0), "unused": torch.empty(0)}
    entries = {"module": module, "buffer_names": ["unused"], "frozen_param_shapes": listed}
    ckpt = save_zero(tmp_path_factory.mktemp("zero"), stage=3, **entries)
    report = ckpt.check()
    assert list(report.findings.code) == ["weights-without-values"]
    assert list(report.casualties.key) == ["model.frozen"]
    with pytest.raises(di.DamageError) as caught:
        ckpt.export(tmp_path_factory.mktemp("out") / "model.safetensors")
    assert caught.value.code == "weights-without-values"


def test_the_alias_of_a_weight_that_was_excluded_on_purpose_is_no_damage(tmp_path):
    module = {"w": torch.empty(0), "head": torch.empty(0)}
    entries = {"module": module, "shared_params": {"head": "embed"}, "frozen_param_shapes": None}
    ckpt = save_zero(tmp_path, stage=3, **entries)
    assert ckpt.check().ok and list(ckpt.tensors.key) == ["model.w"]
