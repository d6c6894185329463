"""The box algebra against painting every element."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcp_inspect.geometry.boxes import Boxes, clip, coverage, intersect, slabs

SIDE = 9


def box_in(ndim):
    return st.tuples(*[st.tuples(*[st.integers(0, limit)] * ndim) for limit in (4, 5)])


@st.composite
def scenes(draw):
    ndim = draw(st.integers(0, 3))
    return Boxes.of(draw(st.lists(box_in(ndim), max_size=7)), ndim), draw(box_in(ndim))


def painted(boxes, ndim, side=SIDE):
    canvas = np.zeros([side] * ndim, int)
    for offsets, sizes in boxes:
        canvas[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))] += 1
    return canvas


def scattered(seed, count, ndim, side, longest):
    random = np.random.default_rng(seed)
    return Boxes(
        random.integers(0, side - longest, (count, ndim)),
        random.integers(0, longest + 1, (count, ndim)),
    )


def assert_coverage(boxes, window, side=SIDE):
    counts, inside = painted(boxes, boxes.ndim, side), painted([window], boxes.ndim, side)
    gaps, overlaps = coverage(boxes, *window)
    assert np.array_equal(painted(gaps, boxes.ndim, side), inside * (counts == 0))
    assert np.array_equal(painted(overlaps, boxes.ndim, side), inside * (counts > 1))


@given(scenes())
def test_coverage_tells_each_bare_and_doubled_element_once(scene):
    assert_coverage(*scene)


@pytest.mark.parametrize(("ndim", "side"), [(2, 400), (3, 60)])
def test_coverage_of_boxes_too_irregular_for_one_grid(ndim, side):
    boxes = scattered(ndim, 120, ndim, side, side // 4)
    assert_coverage(boxes, ([3] * ndim, [side - 5] * ndim), side)


@given(scenes())
def test_clip_keeps_the_shared_elements(scene):
    boxes, window = scene
    shared = [painted([box], boxes.ndim) * painted([window], boxes.ndim) for box in boxes]
    rows, parts = clip(boxes, *window)
    assert rows.tolist() == [row for row, mask in enumerate(shared) if mask.any()]
    for row, part in zip(rows, parts, strict=True):
        assert np.array_equal(painted([part], boxes.ndim), shared[row])


@given(st.integers(0, 10**6), st.integers(0, 3), st.sampled_from([0, 3, 150]), st.integers(1, 30))
def test_intersect_finds_each_pair_once(seed, ndim, count, longest):
    first, second = scattered(seed, count, ndim, 60, longest), scattered(seed + 1, 90, ndim, 60, 9)
    low = np.maximum(first.offsets[:, None], second.offsets)
    high = np.minimum(first.ends[:, None], second.ends)
    pairs = np.nonzero((low < high).all(axis=2))
    left, right, parts = intersect(first, second)
    assert np.array_equal([left, right], pairs)
    assert np.array_equal(parts.offsets, low[pairs])
    assert np.array_equal(parts.ends, high[pairs])


@given(scenes())
def test_distinct_keeps_first_occurrences(scene):
    boxes = list(scene[0]) * 2
    distinct = Boxes.of(boxes, scene[0].ndim).distinct()
    assert distinct.tolist() == [boxes.index(box) for box in dict.fromkeys(boxes)]


@given(scenes(), st.integers(1, 40))
def test_slabs_walk_a_box_in_row_major_order(scene, max_numel):
    def elements(offsets, sizes):
        return list(itertools.product(*map(range, offsets, np.add(offsets, sizes).astype(int))))

    parts = [elements(*slab) for slab in slabs(*scene[1], max_numel)]
    assert all(len(part) <= max_numel for part in parts)
    assert list(itertools.chain(*parts)) == elements(*scene[1])
