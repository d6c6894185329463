"""Labels never overlap or get cut, judged from the extents that matplotlib renders."""

import io
from math import prod

import matplotlib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import dcp_inspect as di
from tests.plots.scenery import imagined, label_faults, one_tensor, opened, pieces, sharded, words

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KINDS = ("mesh", "ranks", "modules", "file")
HOSTILE = "$\\frac{a}{$ 模型🙂\x1b[31m\n_%#&e" + "\u0301" * 30 + "W" * 500


def test_the_check_sees_covered_and_cut_labels():
    figure = Figure()
    FigureCanvasAgg(figure)
    figure.text(0.5, 0.5, "first")
    figure.text(0.52, 0.51, "second")
    figure.text(0.97, 0.1, "third")
    assert label_faults(figure) == ["'first' covers 'second'", "'third' is cut"]


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("mesh_3d", "s2_s0_s1"),
        ("uneven_and_empty", "grid_one_element"),
        ("uneven_and_empty", "rows_0"),
        ("megatron_0_16", "decoder.layers.mlp.linear_fc1.weight"),
        ("sharded_tensor_enumerable", "irregular"),
        ("rank_local", "scalar"),
        ("hf_consolidated", "replicated"),
        ("single_process_zoo", "layout.channels_last"),
    ],
)
def test_odd_tensors_of_the_corpus(case, key):
    assert label_faults(opened(case).plot(key)) == []


@pytest.mark.parametrize("case", ["hf_consolidated", "safetensors_format", "torchtitan"])
def test_whole_checkpoints(case):
    checkpoint = opened(case)
    assert [label_faults(checkpoint.plot(kind=kind)) for kind in KINDS] == [[]] * len(KINDS)


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ({"dp": 1}, ["S(0)"]),
        ({"dp": 4096}, ["S(0)"]),
        ({"dp": 512, "tp": 8}, ["S(0)", "S(1)"]),
        ({"a": 8, "b": 8, "c": 8, "d": 8}, ["R", "S(0)", "S(0)", "S(1)"]),
    ],
    ids=str,
)
def test_a_tall_tensor_on_up_to_4096_ranks(mesh, placements):
    checkpoint = one_tensor((128_000, 8), mesh, placements)
    figure = checkpoint.plot("w")
    assert "rank 0" in words(figure) and "128000" in words(figure)
    assert label_faults(figure) == []
    assert label_faults(checkpoint.plot()) == []
    assert label_faults(checkpoint.plot(kind="ranks")) == []


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.sampled_from([1, 3, 64, 128_000]), min_size=1, max_size=3))
    sizes = st.lists(st.sampled_from([1, 2, 3, 5, 16]), min_size=1, max_size=4)
    mesh = draw(sizes.filter(lambda sizes: prod(sizes) <= 64))
    choices = st.sampled_from(["R", *(f"S({dim})" for dim in range(len(shape)))])
    return shape, mesh, [draw(choices) for _ in mesh]


@settings(max_examples=8)
@given(layouts())
def test_random_layouts(layout):
    checkpoint = imagined({"w": sharded(*layout)}, prod(layout[1]), tuple(layout[1]))
    assert label_faults(checkpoint.plot("w")) == []


def test_overlapping_shards_do_not_share_a_place_for_their_labels():
    tensor = pieces((8, 8), ((0, 0), (8, 8), 0), ((0, 0), (8, 7), 1))
    figure = imagined({"w": tensor}, 2).plot("w")
    assert label_faults(figure) == []
    assert "without a label" in words(figure)


@pytest.mark.parametrize(("scale", "dpi"), [(1, 72), (0.6, 120), (1.3, 150)])
def test_after_a_change_of_size_or_resolution(scale, dpi):
    figure = di.sample().plot("model.layers.0.attn.wo.weight")
    figure.canvas.draw()
    figure.set_size_inches(figure.get_size_inches() * (scale, 1))
    figure.set_dpi(dpi)
    assert label_faults(figure) == []


def test_in_the_users_axes():
    figure = Figure(figsize=(18, 8), layout="constrained")
    FigureCanvasAgg(figure)
    first, *others = figure.subplots(2, 3).flat
    checkpoint = di.sample()
    assert checkpoint.plot("model.embed.weight", ax=first) is figure
    for ax, kind in zip(others, (*KINDS, "stats"), strict=True):
        assert checkpoint.plot(kind=kind, ax=ax) is figure
    assert len(figure.axes) == 6 and all(ax.has_data() for ax in figure.axes)
    assert label_faults(figure) == []


def test_hostile_text_stays_text_whatever_the_users_settings():
    mesh = {HOSTILE: 2, "$x$": 2, "$": 2}
    tensor = sharded((4, 4), (2, 2, 2), ["R", "S(0)", "S(1)"])
    checkpoint = imagined({HOSTILE: tensor}, 8, mesh)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "font.family": "serif"}):
        figures = [checkpoint.plot(HOSTILE), *(checkpoint.plot(kind=kind) for kind in KINDS)]
        assert [label_faults(figure) for figure in figures] == [[]] * len(figures)
        for format in ("svg", "pdf"):
            figures[0].savefig(io.BytesIO(), format=format)
    shown = words(figures[0])
    assert "$\\frac{a}{$\\u6a21\\u578b\\U0001f642\\x1b[31m\\n_%#&é\\u0301" in shown.replace(" ", "")
    assert shown.isprintable()
