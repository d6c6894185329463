import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from benchmarks.plan_load import fake_rank
from dcp_inspect.errors import MissingKeyError, UsageError
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import (
    format_placements,
    is_scattered,
    parse_placements,
    resolve_placements,
    shard_boxes,
)
from tests import versions
from tests.geometry.oracle import torch_boxes, torch_placement


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(0, 26), min_size=1, max_size=3))
    mesh_shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    dims = st.integers(0, len(shape) - 1)
    placement = st.one_of(
        st.just("Replicate()"),
        dims.map("Shard({})".format),
        st.builds("StridedShard({}, {})".format, dims, st.integers(2, 4)),
    )
    return shape, mesh_shape, [draw(placement) for _ in mesh_shape]


@settings(max_examples=250)
@given(layouts())
def test_boxes_equal_torchs_own(layout):
    assert list(shard_boxes(*layout)) == torch_boxes(*layout)


@given(layouts())
def test_scattered_means_that_torch_hands_some_rank_a_broken_run(layout):
    versions.skip_on_torch_2_6("cannot cut uneven strided shards")
    (length, *_), mesh_shape, placements = layout
    placements = [re.sub(r"\(\d", "(0", placement) for placement in placements]
    pieces = [torch.arange(length)]
    for count, placement in zip(mesh_shape, map(torch_placement, placements), strict=True):
        if not placement.is_replicate():
            splits = (placement._split_tensor(p, count, with_padding=False)[0] for p in pieces)
            pieces = list(itertools.chain(*splits))
    broken = any((piece.diff() != 1).any() for piece in pieces)
    assert is_scattered([length], mesh_shape, placements) == broken


def test_every_spelling_gives_the_same_placements():
    objects = [Replicate(), Shard(1), _StridedShard(0, split_factor=2)]
    ours = ("Replicate()", "Shard(1)", "StridedShard(0, 2)")
    spellings = [objects, ours, [*map(repr, objects)], [*map(str, objects)], repr(objects)]
    for spec in [*spellings, str(ours), ", ".join(ours), repr(tuple(objects))]:
        assert format_placements(parse_placements(spec)) == ours


@pytest.mark.parametrize(
    ("spec", "cause"),
    [([Partial()], "partial"), ("Shard", "Shard"), ([0], "'0'"), ("StridedShard(0, 0)", "0, 0")],
)
def test_bad_placements_are_named(spec, cause):
    with pytest.raises(UsageError, match=cause):
        parse_placements(spec)


SHAPES = {"a.weight": (4, 4), "a.bias": (4,), "a.step": (), "b[0]": (2, 2)}
MESH = Mesh.parse({"dp": 2, "tp": 2})


def resolved(spec):
    found = resolve_placements(spec, SHAPES, MESH)
    return [" ".join(format_placements(placements)) for placements in found.values()]


def test_one_list_serves_all_tensors_that_have_the_dimension():
    assert resolved([Shard(0), Shard(1)]) == [
        "Shard(0) Shard(1)",
        "Shard(0) Replicate()",
        "Replicate() Replicate()",
        "Shard(0) Shard(1)",
    ]


def test_placements_may_be_given_by_mesh_dimension():
    assert resolved({"tp": Shard(1)}) == resolved("R, S(1)")


def test_exact_keys_win_and_the_catch_all_comes_last():
    spec = {
        "*": "S(0), S(0)",
        re.compile("weight|bias"): {"tp": Shard(-1)},
        "a.bias": "S(0), R",
        "b[0]": "R, R",
    }
    assert resolved(spec)[:2] == ["Replicate() Shard(1)", "Shard(0) Replicate()"]
    assert resolved(spec)[3] == resolved({"a.*": "S(0), R"})[3] == "Replicate() Replicate()"


@pytest.mark.parametrize(
    ("spec", "error", "cause"),
    [
        ({"a.wieght": "R, R"}, MissingKeyError, "Did you mean 'a.weight'"),
        ({"a.bias": "R, S(1)"}, UsageError, r"Shard\(1\) does not fit 'a.bias'"),
        ("S(2), R", UsageError, r"Shard\(2\) does not fit"),
        ({"a.*": [Shard(0)]}, UsageError, "1 placement, but the mesh 2×2 has 2"),
        ({"a.*": {"cp": Shard(0)}}, UsageError, "no dimension named 'cp'"),
        ({3: "R, R"}, UsageError, "not int"),
    ],
)
def test_rules_that_cannot_apply_are_refused(spec, error, cause):
    with pytest.raises(error, match=cause):
        resolved(spec)


@pytest.mark.parametrize(
    "spec",
    [
        (2, 4),
        [2, 4],
        "2x4",
        " 2 × 4 ",
        "2,4",
        "(2, 4)",
        "[2, 4]",
        "[[0,1,2,3],[4,5,6,7]]",
        torch.Size([2, 4]),
        torch.arange(8).view(2, 4),
        np.arange(8).reshape(2, 4).tolist(),
    ],
    ids=repr,
)
def test_unnamed_mesh_spellings(spec):
    assert Mesh.parse(spec) == Mesh.row_major((2, 4))


@pytest.mark.parametrize(
    "spec",
    [
        {"dp": 2, "x": np.int64(4)},
        "dp=2,x=4",
        "dp=2 x=4",
        "dp=2 × x=4",
        '{"dp": 2, "x": 4}',
        ((2, 4), ("dp", "x")),
        (np.arange(8).reshape(2, 4), ["dp", "x"]),
    ],
    ids=repr,
)
def test_named_mesh_spellings(spec):
    assert Mesh.parse(spec) == Mesh.row_major((2, 4), ("dp", "x"))


def test_a_device_mesh_gives_its_ranks_and_names():
    with fake_rank(3, 4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        assert Mesh.parse(mesh) == MESH
        assert Mesh.parse(mesh["dp"]) == Mesh(np.array([1, 3]), ("dp",))


def test_flat_ranks_are_told_from_sizes():
    assert Mesh.parse([2, 3]).shape == (2, 3)
    assert Mesh.parse(8).shape == Mesh.parse("8").shape == (8,)
    for ranks in ([1, 0, 2], (1, 0, 2), [0, 2], range(2, 4), torch.tensor([2, 3])):
        assert Mesh.parse(ranks).ranks.tolist() == list(ranks)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"dp": -1}, "1 or more"),
        ((0, 4), "1 or more"),
        ((2.0, 4), "whole number"),
        (True, "whole number"),
        ({}, "no dimensions"),
        ("dp=2,4", "name for every dimension"),
        ("dp=2,dp=2", "different name"),
        ("two", "name=size"),
        ([[0, 1], [2]], "differ in length"),
        ([[0, 1], [1, 2]], "rank 1 is in it more than once"),
        ((10**6, 10**6), "limits"),
        (range(10**12), "limits"),
        (None, "NoneType"),
    ],
)
def test_bad_meshes_are_named(spec, cause):
    with pytest.raises(UsageError, match=cause):
        Mesh.parse(spec)
