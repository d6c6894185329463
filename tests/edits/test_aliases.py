"""Lazy tensors alias as those of `torch.load` do, or raise."""

import copy

import pytest
import torch

import dcp_inspect as di


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    weight, flat, grid = torch.randn(4, 2), torch.randn(8), torch.randn(3, 3)
    state = {"embed": weight, "head": weight.detach(), "other": weight.clone()}
    state |= {"left": flat[:4], "right": flat[4:], "grid": grid, "row": grid[1], "turned": grid.T}
    file = tmp_path_factory.mktemp("aliases") / "tied.pt"
    torch.save(state, file)
    return file


def through_a_tie(state):
    state["embed"][0] = 7
    state["head"].mul_(2)


def into_a_neighbour(state):
    state["left"].zero_()


def after_a_clone(state):
    state["embed"], state["row"] = state["embed"].clone(), state["row"].clone()
    state["embed"].zero_()
    state["row"].zero_()


def in_a_deep_copy(state):
    state["view"] = state["other"][1:].T
    copied = copy.deepcopy(state)
    copied["embed"].add_(1)
    copied["view"].zero_()
    state |= {f"copied {key}": value for key, value in copied.items()}


def with_real_data(state):
    state["real"] = torch.ones(3)
    state["other"].data = state["real"]
    state["before"] = state["other"] + 0
    state["real"][0] = 5
    state["other"][1:].mul_(3)


def with_lazy_data(state):
    state["other"].data = state["left"]
    state["other"].add_(1)


def as_data_of_real_tensors(state):
    state["a"], state["b"] = torch.zeros(4, 2), torch.zeros(4, 2)
    state["a"].data, state["b"].data = state["embed"], state["head"]
    state["a"][0] = 5
    state["head"][1] = 6


def as_data_in_parts(state):
    state["a"], state["b"] = torch.zeros(1), torch.zeros(1)
    state["a"].data, state["b"].data = state["other"].T.chunk(2)
    state["a"].add_(1)
    state["other"].mul_(2)


@pytest.mark.parametrize(
    "edit",
    [
        through_a_tie,
        into_a_neighbour,
        after_a_clone,
        in_a_deep_copy,
        with_real_data,
        with_lazy_data,
        as_data_of_real_tensors,
        as_data_in_parts,
    ],
)
def test_a_write_reaches_the_same_tensors(saved, edit):
    eager, lazy = torch.load(saved), di.open(saved).state_dict(lazy=True)
    edit(eager)
    edit(lazy)
    torch.testing.assert_close(di.open(lazy).state_dict(), eager, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["grid", "row", "turned"])
def test_a_write_into_partly_shared_storage_raises(saved, key):
    lazy = di.open(saved).state_dict(lazy=True)
    with pytest.raises(di.CheckpointError):
        lazy[key].zero_()
    assert torch.equal(lazy[key], torch.load(saved)[key])


def test_real_tensors_cannot_take_overlapping_views(saved):
    weight = di.open(saved).state_dict(lazy=True)["other"]
    first, second = torch.zeros(1), torch.zeros(1)
    first.data = weight[:3]
    with pytest.raises(di.CheckpointError):
        second.data = weight[2:]
