"""What preflight can only suspect, and files that are not what they should be."""

import torch

import dcp_inspect as di
from dcp_inspect import testing
from tests.preflight.support import codes, keys_of, saved


def layers(*names):
    return {"model": {f"{name}.weight": torch.ones(2, 2) for name in names}}


def test_one_module_with_another_name_may_be_a_new_module(tmp_path):
    report = saved(layers("body", "pooler"), tmp_path).preflight(layers("body", "classifier"))
    assert keys_of(report, "rename-uncertain") == {"model.classifier.weight"}


def test_a_rule_that_several_modules_follow_is_no_guess(tmp_path):
    ckpt = saved(layers("body", "0.wq", "1.wq"), tmp_path)
    report = ckpt.preflight(layers("body", "0.q_proj", "1.q_proj"))
    assert len(report.rename) == 2 and "rename-uncertain" not in codes(report, "warning")


def test_pointers_and_files_of_another_save(tmp_path):
    state = {"notes": "x", "w": torch.ones(4)}
    good = testing.healthy(tmp_path / "good", state, ranks=1)
    grown = testing.healthy(tmp_path / "grown", state | {"notes": "x" * 999}, ranks=1)
    foreign = testing.take_file(good, tmp_path / "foreign", "__0_0.distcp", grown)
    pointers = testing.lfs_pointers(good, tmp_path / "pointers", ["__0_0.distcp"])
    assert codes(di.open(foreign).preflight(state)) == {"item-mismatch"}
    assert codes(di.open(pointers).preflight(state)) == {"lfs-pointer"}


def test_a_sealed_save_with_a_file_of_another_step(tmp_path):
    target = {"w": torch.zeros(4)}
    good = testing.healthy(tmp_path / "good", {"w": torch.ones(4)}, ranks=1)
    later = testing.healthy(tmp_path / "later", {"w": torch.full((4,), 2.0)}, ranks=1)
    di.open(good).seal()
    assert di.open(good).preflight(target).ok
    mixed = testing.take_file(good, tmp_path / "mixed", "__0_0.distcp", later)
    assert keys_of(di.open(mixed).preflight(target), "seal-mismatch") == {"w"}
