"""The saved order of a model's keys shows when numbered optimizer state has shifted."""

import pytest
import torch
from torch import nn

import dcp_inspect as di
from dcp_inspect import testing
from tests.preflight.support import codes, load, saved


def job(layers, parameters=None, frozen=""):
    """Each layer's momentum is the number of its letter."""
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in layers})
    trainable = [name for name in parameters or layers if name not in frozen]
    optimizer = torch.optim.SGD([model[name].weight for name in trainable], momentum=0.5)
    for name in trainable:
        model[name].weight.grad = torch.full((2, 2), float(ord(name)))
    optimizer.step()
    return {"model": model, "optim": optimizer}


def as_dicts(target):
    return {key: value.state_dict() for key, value in target.items()}


def is_shifted_by_a_load(target, ckpt):
    assert load(target, ckpt) is None
    states = {name: target["optim"].state.get(one.weight) for name, one in target["model"].items()}
    return any(one and one["momentum_buffer"][0, 0] != ord(name) for name, one in states.items())


@pytest.mark.parametrize(
    ("new", "frozen", "live", "from_dicts"),
    [
        (("qkv",), "", None, None),
        (("vkq",), "", "error", "error"),
        (("vkq", "qkv"), "", None, "error"),  # the cure, which only the live optimizer shows
        (("kqv",), "k", None, "warning"),
        (("vkq",), "k", "error", "warning"),
    ],
)
def test_layers_of_one_shape_change_places(tmp_path, new, frozen, live, from_dicts):
    ckpt, target = saved(job("qkv", frozen=frozen), tmp_path), job(*new, frozen=frozen)
    reports = [
        (ckpt.preflight(target), live),
        (ckpt.preflight(as_dicts(target), made_from=list(target.values())), live),
        (ckpt.preflight(as_dicts(target)), from_dicts),
    ]
    for report, severity in reports:
        found = report.findings[["code", "severity"]].to_numpy().tolist()
        assert found == ([["parameter-group-mismatch", severity]] if severity else [])
    assert is_shifted_by_a_load(target, ckpt) == bool(live)


def test_an_order_that_the_save_or_a_copy_changed_is_no_evidence(tmp_path):
    state = as_dicts(job("qkvo"))
    scattered = di.open(testing.healthy(tmp_path / "ranks", state, ranks=3))
    scattered.export(tmp_path / "copy", format="dcp")
    flat = di.open(state).state_dict(flat=True)
    in_alphabet = saved(dict(sorted(flat.items())), tmp_path / "sorted")
    for ckpt in (scattered, di.open(tmp_path / "copy"), in_alphabet):
        assert ckpt.preflight(job("qkvo")).findings.empty
    assert codes(scattered.preflight(job("okvq"))) == {"parameter-group-mismatch"}

    state["model"] = dict(sorted(state["model"].items()))
    assert saved(state, tmp_path / "sorted model").preflight(job("qkvo")).ok
