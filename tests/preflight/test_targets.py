"""Shapes, dtypes, and the containers and tensors that torch treats in its own way."""

from collections import UserDict
from types import MappingProxyType

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

import dcp_inspect as di
from tests import versions
from tests.preflight.support import codes, keys_of, load, message, network, saved, statuses, trained

SHAPES = {
    "proj": ((3, 5), (5, 3), "transposed"),
    "embed.weight": ((50, 4), (64, 4), "padded or extended vocabulary"),
    "param": ((4, 6), (12,), "flat shard"),
    "kept": ((12,), (4, 6), "flat shard"),
    "rows": ((8, 6), (4, 6), "local shard"),
    "scale": ((), (1,), "size 1"),
    "heads": ((2, 3, 4), (6, 4), "reshaped"),
    "experts": ((3, 4, 5), (4, 5), "stacked"),
    "wide": ((4, 4), (6, 6), "another size"),
}


def test_every_shape_is_named_with_a_reason(tmp_path):
    ckpt = saved({key: torch.ones(row[0]) for key, row in SHAPES.items()}, tmp_path)
    target = {key: torch.ones(row[1]) for key, row in SHAPES.items()}
    report = ckpt.preflight(target)
    assert statuses(report) == dict.fromkeys(SHAPES, "shape")
    messages = dict(zip(report.findings.key, report.findings.message, strict=True))
    assert [key for key, row in SHAPES.items() if row[2] not in messages[key]] == []
    assert "6 shape-mismatch" in repr(report) and "9 errors" in repr(report)
    assert "Size mismatch" in load(target, ckpt)


def test_a_cast_warns_exactly_when_torch_can_lose_a_value(tmp_path):
    samples = {
        torch.bool: [True],
        **{
            d: [torch.iinfo(d).min, torch.iinfo(d).max]
            for d in (torch.uint8, torch.int8, torch.int16, torch.int32)
        },
        **{
            d: [torch.finfo(d).min, 1 + torch.finfo(d).eps]
            for d in (
                torch.float8_e4m3fn,
                torch.float8_e5m2,
                torch.float16,
                torch.bfloat16,
                torch.float32,
                torch.float64,
            )
        },
    }
    values = {
        dtype: torch.tensor(row, dtype=torch.float64).to(dtype) for dtype, row in samples.items()
    }
    pairs = {f"{old} to {new}": (old, new) for old in samples for new in samples if old != new}
    ckpt = saved({key: values[old] for key, (old, _) in pairs.items()}, tmp_path)
    target = {key: torch.zeros(len(values[old]), dtype=new) for key, (old, new) in pairs.items()}
    report = ckpt.preflight(target)
    assert report.ok and set(report.keys.status) == {"dtype"}
    assert load(target, ckpt) is None
    changed = {
        key
        for key, (old, _) in pairs.items()
        if not torch.equal(values[old].double(), target[key].double())
    }
    assert set(report.findings.key[report.findings.severity == "warning"]) == changed
    assert "beyond ±65504 become inf" in message(report, "dtype-narrower")


def test_a_tensor_against_an_object(tmp_path):
    ckpt = saved({"step": 5, "count": torch.tensor(5)}, tmp_path)
    step = torch.tensor(0)
    assert codes(ckpt.preflight({"step": step})) == {"kind-mismatch"}
    assert load({"step": step}, ckpt) is None and step == 0
    assert codes(ckpt.preflight({"count": 0})) == {"kind-mismatch"}
    assert "Invalid checkpoint metadata" in load({"count": 0}, ckpt)


def test_only_top_level_statefuls_are_called(tmp_path):
    ckpt = saved({"app": {"model": network().state_dict()}}, tmp_path)
    target = {"app": {"model": network()}}
    assert "nested-stateful" in codes(ckpt.preflight(target))
    assert "Missing key" in load(target, ckpt)


def test_meta_tensors_stay_meta_and_nothing_changes(tmp_path):
    ckpt = saved({"model": network(), "more": {"list": [torch.ones(2)], "n": 1}}, tmp_path)
    with torch.device("meta"):
        model, ghost, huge = network(), torch.empty(2), torch.empty(2**50)
    inner = [ghost]
    target = {"model": model, "more": {"list": inner, "n": 0}}
    report = ckpt.preflight(target)
    assert report.findings.code.tolist() == ["meta-target"] and report.ok
    assert target["more"]["list"] is inner and inner[0] is ghost and target["more"]["n"] == 0
    assert all(parameter.is_meta for parameter in model.parameters())
    assert ckpt.preflight({"huge": huge}).keys.nbytes[0] == 2**52


def test_an_object_under_a_number_is_not_restored(tmp_path):
    ckpt = saved({"cursors": {0: 17, 1: 0}}, tmp_path)
    target = {"cursors": {0: 0, 1: 0}}
    findings = ckpt.preflight(target).findings
    assert findings[["severity", "key"]].to_numpy().tolist() == [
        ["error", "cursors.0"],
        ["info", "cursors.1"],
    ]
    assert load(target, ckpt) is None and target["cursors"][0] == 0


def test_a_scheduler_with_numbered_milestones_is_fine(tmp_path):
    target = {"lr": torch.optim.lr_scheduler.MultiStepLR(trained(network()), [3, 5])}
    assert saved(target, tmp_path).preflight(target).ok


@pytest.mark.parametrize(
    "target",
    [
        {"a": {"w": torch.ones(1).expand(2)}},
        {"a": {"w": torch.ones(2).to_sparse()}},
        {"a": {"w": torch.nn.UninitializedParameter()}},
        {"a": {"w": torch.ones(2)}, "a.w": torch.ones(2)},
        {"a": MappingProxyType({"n": 0})},
        {"a": UserDict(w=torch.ones(2))},
        MappingProxyType({"a": {"n": 0}}),
        {"a": {"n": 0}, 3: torch.ones(2)},
    ],
)
def test_targets_that_torch_refuses(tmp_path, target):
    ckpt = saved({"a": {"w": torch.ones(2), "n": 1}, "3": torch.ones(2)}, tmp_path)
    if versions.TORCH_2_6 and 3 in target:  # it sorts the keys only inside a process group
        assert ckpt.preflight(target).ok and load(target, ckpt) is None
        return
    assert "target-invalid" in codes(ckpt.preflight(target))
    assert load(target, ckpt)


def test_what_is_no_target(tmp_path):
    ckpt = saved({"w": torch.ones(2)}, tmp_path)
    loop = {}
    loop["again"] = loop
    for target, cause in (([torch.ones(2)], "given list"), (None, "NoneType"), (loop, "itself")):
        with pytest.raises(di.CheckpointError, match=cause):
            ckpt.preflight(target)
    with pytest.raises(di.CheckpointError, match="DefaultLoadPlanner"):
        ckpt.preflight({}, planner="partial")
    assert codes(ckpt.preflight({})) == {"nothing-matches"}


def test_unread_keys_warn_only_beside_loaded_ones(tmp_path):
    ckpt = saved({"model": network(), "ema": network(), "loader": {"seen": 3}}, tmp_path)
    assert not codes(ckpt.preflight({"model": network()}), "warning")
    assert keys_of(ckpt.preflight({"model": network()[:2]}), "keys-unread") == {"model.2.weight"}
    report = ckpt.preflight({"model": network(), "loader": {}})
    assert report.ok and keys_of(report, "keys-unread") == {"loader.seen"}


def test_an_unflattened_save(tmp_path):
    state = {"w": torch.ones(2), "nested": {"t": torch.ones(2)}}
    flags = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    ckpt = saved(state, tmp_path, planner=DefaultSavePlanner(**flags))
    assert keys_of(ckpt.preflight(state), "key-missing") == {"nested.t"}
    assert "Missing key" in load(state, ckpt)
    for planner, works in (
        (DefaultLoadPlanner(**flags), True),
        (DefaultLoadPlanner(flatten_state_dict=False), False),
    ):
        target = {"w": torch.zeros(2), "nested": {"t": torch.zeros(2)}}
        assert ckpt.preflight(target, planner=planner).ok == works
        assert load(target, ckpt, planner=planner) is None
        assert bool(target["nested"]["t"].all()) == works


def test_one_object_can_turn_torch_to_the_old_flattening(tmp_path):
    ckpt = saved({"extra": None, "config": {"a": 1}}, tmp_path)
    target = {"extra": {"x": 0}, "config": {"a": 0}}
    assert codes(ckpt.preflight(target)) == {"flattening-fallback", "key-missing"}
    assert "Missing key in checkpoint state_dict: config." in load(target, ckpt)


def test_an_empty_frame_keeps_its_dtypes(tmp_path):
    full = saved({"w": torch.ones(2)}, tmp_path / "full").preflight({"w": torch.ones(2)})
    empty = saved({}, tmp_path / "empty").preflight({})
    assert empty.keys.empty and empty.keys.dtypes.equals(full.keys.dtypes)


def test_a_module_that_was_built_in_inference_mode(tmp_path):
    ckpt = saved({"model": torch.nn.Linear(2, 2)}, tmp_path)
    with torch.inference_mode():
        target = {"model": torch.nn.Linear(2, 2)}
        assert ckpt.preflight(target).ok and load(target, ckpt) is None
    assert codes(ckpt.preflight(target)) == {"target-invalid"} and load(target, ckpt)


def test_a_nested_tensor_is_refused_by_name(tmp_path):
    ckpt = saved({"w": torch.ones(2, 2)}, tmp_path)
    target = {"w": torch.nested.nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged)}
    assert keys_of(ckpt.preflight(target), "target-invalid") == {"w"}
    assert load(target, ckpt)
