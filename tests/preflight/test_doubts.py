"""What preflight can only suspect, and files that are not what they should be."""

import torch

import dcp_inspect as di
from dcp_inspect import testing
from tests.preflight.support import codes, message, saved


def layers(*names):
    return {"model": {f"{name}.weight": torch.ones(2, 2) for name in names}}


def test_one_module_with_another_name_may_be_a_new_module(tmp_path):
    report = saved(layers("body", "pooler"), tmp_path).preflight(layers("body", "classifier"))
    assert "'model.pooler.weight'" in message(report, "rename-uncertain")


def test_a_rule_that_several_modules_follow_is_no_guess(tmp_path):
    ckpt = saved(layers("body", "0.wq", "1.wq"), tmp_path)
    report = ckpt.preflight(layers("body", "0.q_proj", "1.q_proj"))
    assert len(report.rename) == 2 and "rename-uncertain" not in codes(report)


def test_pointers_and_files_of_another_save(tmp_path):
    state = {"notes": "x", "w": torch.ones(4)}
    good = testing.healthy(tmp_path / "good", state, ranks=1)
    grown = testing.healthy(tmp_path / "grown", state | {"notes": "x" * 999}, ranks=1)
    foreign = testing.take_file(good, tmp_path / "foreign", "__0_0.distcp", grown)
    pointers = testing.lfs_pointers(good, tmp_path / "pointers", ["__0_0.distcp"])
    assert codes(di.open(foreign).preflight(state)) == {"item-mismatch"}
    assert codes(di.open(pointers).preflight(state)) == {"lfs-pointer"}
