"""torch vetoes what no rule foresees. Each verdict is compared with a real load."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_map_only

import dcp_inspect as di
from dcp_inspect.preflight.target.describe import describe_target
from tests.preflight.support import codes, keys_of, load, network, saved, trained


def has_unrehearsed(report):
    return any("takes" in text or "of its own" in text for text in report.not_checked)


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Mirrored(dict):
    """It keeps its entries a second time, as configuration classes do."""

    def __init__(self, **entries):
        super().__init__(entries)
        self.mirror = entries

    def __setitem__(self, key, value):
        self.mirror[key] = value
        super().__setitem__(key, value)


@pytest.mark.parametrize("container", [Frozen, Mirrored])
def test_a_dict_of_the_users_own_class(tmp_path, container):
    ckpt = saved({"a": {"w": torch.ones(2), "seen": [1]}}, tmp_path)
    seen = [0]
    target = {"a": container(w=torch.zeros(2), seen=seen)}
    report = ckpt.preflight(target)
    assert (
        target["a"]["seen"] is seen
        and getattr(target["a"], "mirror", {"seen": seen})["seen"] is seen
    )
    assert codes(report) == ({"target-invalid"} if load(target, ckpt) else set())
    assert report.ok == (container is Mirrored)


class Wrapper(torch.Tensor):
    """Such as a quantized weight. `copying` says how it takes `copy_`."""

    def __new__(cls, inner, copying):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner, copying):
        self.inner, self.copying = inner, copying

    def __tensor_flatten__(self):
        return ["inner"], self.copying

    @staticmethod
    def __tensor_unflatten__(tensors, copying, size, stride):
        return Wrapper(tensors["inner"], copying)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        copying = args[0].copying
        if func is torch.ops.aten.copy_.default:
            if copying == "refuses":
                raise NotImplementedError("no copy_")
            if copying == "reads values":
                args[1].abs().max().item()
        result = func(*tree_map_only(Wrapper, lambda one: one.inner, args), **(kwargs or {}))
        return args[0] if func is torch.ops.aten.copy_.default else Wrapper(result, copying)


@pytest.mark.parametrize("copying", ["works", "refuses", "reads values"])
def test_a_tensor_subclass(tmp_path, copying):
    ckpt = saved({"a": torch.ones(2), "b": torch.ones(3), "c": torch.ones(2)}, tmp_path)
    target = {key: Wrapper(torch.zeros(n), copying) for key, n in (("a", 2), ("b", 3))}
    target["c"] = torch.zeros(2)
    report = ckpt.preflight(target)
    assert not target["a"].inner.any() and target["a"].inner._version == target["c"]._version == 0
    assert has_unrehearsed(report) == (copying == "reads values")
    raised = load(target, ckpt)
    assert report.ok == (raised is None) == (copying != "refuses")
    assert report.keys.loads.tolist() == [report.ok, report.ok, True]


def test_a_planner_that_raises_leaves_torch_as_it_was(tmp_path):
    ckpt = saved({"w": torch.ones(2), "other": 1}, tmp_path)
    target = {"w": torch.zeros(2), "a": {"b": {"x": 0}, "t": torch.ones(1)}, "a.b": {"y": 0}}
    report = ckpt.preflight(target, planner=DefaultLoadPlanner(allow_partial_load=True))
    assert "target-invalid" in codes(report)  # 'a.b' twice, in the flattening of torch 2.3
    assert list(flatten_state_dict({"config": {"x": 0}})[0]) == ["config.x"]


class Keeping(torch.optim.Optimizer):
    """Its state is whatever `make` gives for a parameter."""

    def __init__(self, parameters, make):
        super().__init__(parameters, {"lr": 0.1})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["kept"] = make(parameter.detach())


class Restoring(Keeping):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter]["kept"] = state_dict["state"][number]["kept"]


def job(dtype, make, optimizer=Keeping):
    model = network().to(dtype)
    return {"model": model, "optim": optimizer(model.parameters(), make)}


def kept(target):
    value = target["optim"].state[target["model"][0].weight]["kept"]
    value = value["inner"] if isinstance(value, dict) else value
    return getattr(value, "dtype", value)


@pytest.mark.parametrize(
    ("dtype", "make", "severity"),
    [
        (torch.float32, lambda p: p.clone(), None),
        (torch.bfloat16, lambda p: p.float(), "error"),
        (torch.bfloat16, lambda p: {"inner": p.float()}, "error"),
        (torch.bfloat16, lambda p: torch.ones(()), "warning"),
        (torch.float32, lambda p: p.to(torch.int8), "warning"),
        (torch.float32, lambda p: "adam", "error"),
    ],
)
def test_state_that_load_state_dict_changes(tmp_path, dtype, make, severity):
    ckpt, target = saved(job(dtype, make), tmp_path), job(dtype, make)
    before, report = kept(target), ckpt.preflight(target)
    assert kept(target) == before
    found = report.findings.query("severity != 'info'")[["code", "severity"]].to_numpy().tolist()
    assert found == ([["optimizer-state-changed", severity]] if severity else [])
    assert load(target, ckpt) is None and (kept(target) == before) == (severity is None)

    cured = job(dtype, make, Restoring)
    report = ckpt.preflight(cured)
    assert report.ok and not codes(report, "warning") and has_unrehearsed(report)
    assert load(cured, ckpt) is None and kept(cured) == before


def test_a_cast_is_foreseen_from_state_dicts_alone(tmp_path):
    for optimizer in (Keeping, Restoring):
        live = job(torch.bfloat16, lambda p: p.float(), optimizer)
        state = {key: value.state_dict() for key, value in live.items()}
        ckpt = saved(state, tmp_path / optimizer.__name__)
        assert codes(ckpt.preflight(state), "warning") == {"optimizer-state-changed"}
        report = ckpt.preflight(state, made_from=live["optim"])
        assert report.ok and report.findings.empty == (optimizer is Restoring)
    with pytest.raises(di.CheckpointError, match="made_from"):
        ckpt.preflight(state, made_from=["model"])


def test_state_that_load_state_dict_cannot_take(tmp_path):
    model, optimizer = job(torch.float32, lambda p: np.ones(2)).values()
    target = {"optim": get_optimizer_state_dict(model, optimizer)}
    ckpt = saved(target, tmp_path)
    report = ckpt.preflight(target, made_from=optimizer)
    assert keys_of(report, "optimizer-load-raises") == {"optim.state.0.weight.kept"}
    assert load(target, ckpt) is None
    with pytest.raises(TypeError):
        set_optimizer_state_dict(model, optimizer, target["optim"])


def test_code_that_needs_the_real_optimizer_is_not_checked(tmp_path):
    class Needy(Keeping):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.loads += 1

    target, calls = job(torch.float32, lambda p: p.clone(), Needy), []
    target["optim"].loads = 0
    ckpt = saved(target, tmp_path)
    hooked = job(torch.float32, lambda p: p.clone())
    hooked["optim"].register_load_state_dict_post_hook(calls.append)
    for one in (target, hooked):
        report = ckpt.preflight(one)
        assert report.findings.empty and has_unrehearsed(report)
    assert target["optim"].loads == 0 and not calls


@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "LBFGS"],
)
def test_no_false_alarm_for_torchs_optimizers(tmp_path, name):
    model = network()
    optimizer = getattr(torch.optim, name)(model.parameters())

    def loss():
        optimizer.zero_grad()
        value = model(torch.ones(3)).square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    target = {"model": model, "optim": optimizer}
    ckpt, before = saved(target, tmp_path), copy.deepcopy(optimizer.state_dict())
    report = ckpt.preflight(target)
    assert report.ok and not codes(report, "warning")
    assert repr(optimizer.state_dict()) == repr(before)


def test_the_analysis_needs_no_live_object():
    model = network()
    model[2].weight = model[1].weight
    target, _ = describe_target({"model": model, "optim": trained(model)}, DefaultLoadPlanner())
    pickled = pickle.dumps(target)
    assert b"torch" not in pickled and pickle.loads(pickled).ties == target.ties
