import itertools
import os

import numpy as np
import pytest

import dcp_inspect as di
from dcp_inspect.catalog.shard_map import NO_RANK, job_grid, rank_grid, shard_map
from dcp_inspect.display.colors import RANK_COLORS, UNKNOWN_COLOR, rank_color, text_color
from dcp_inspect.geometry.boxes import clip
from dcp_inspect.geometry.mesh import Mesh
from tests import corpus
from tests.plots.scenery import imagined, opened, pieces


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_scenes_agree_with_the_shards_frame(case):
    checkpoint = opened(case)
    shards = checkpoint.shards
    stored = {}
    for key, rank, *box in zip(
        shards.key, shards["rank"].fillna(-1), shards.offsets, shards.sizes, strict=True
    ):
        stored.setdefault(key, set()).add((rank, tuple(box)))
    for key, written in stored.items():
        scene = shard_map(checkpoint._inventory, key)
        ranks, numbers, wrote = scene.holders
        facts = zip(ranks[wrote], numbers[wrote], strict=True)
        assert {(rank, scene.boxes.box(number)) for rank, number in facts} == written
        assert set(ranks[ranks >= 0]) <= set(scene.mesh.ranks)
        assert len(scene.gaps) == len(scene.overlaps) == scene.lost.sum() == 0
        slabs = list(scene.slabs())
        shown = sum(clip(scene.boxes, slab.offsets, slab.sizes)[1].numel.sum() for slab in slabs)
        assert (len(slabs), shown) == (scene.slab_count, np.prod(scene.shape))


def test_outer_mesh_dimensions_become_facets():
    scene = rank_grid(Mesh.parse({"pp": 2, "cp": 1, "dp": 3, "tp": 4}))
    assert scene.facet_labels == ("pp=0", "pp=1")
    assert (scene.row_axis, scene.column_axis) == (2, 3)
    assert scene.cells[1, 2].tolist() == [20, 21, 22, 23]


def test_with_no_mesh_the_ranks_wrap_in_order():
    scene = rank_grid(None, 11)
    assert scene.cells.tolist() == [[list(range(8)), [8, 9, 10, *[NO_RANK] * 5]]]
    assert job_grid(opened("ddp_replicated")._inventory).mesh is None
    assert job_grid(opened("hf_consolidated")._inventory).cells.size == 0


def test_a_pipeline_stage_is_shown_within_the_whole_job():
    checkpoint = opened("pipeline_stages", mesh={"pp": 2, "dp": 2})
    scene = shard_map(checkpoint._inventory, "model.embed.weight")
    assert scene.placements == (None, "Shard(0)")
    assert (scene.holders.ranks.tolist(), scene.mesh.ranks.tolist()) == ([0, 1], [0, 1, 2, 3])


def test_every_candidate_has_its_own_scene():
    checkpoint = opened("mesh_3d")
    for number, (shape, placements) in enumerate(checkpoint.layout("s0_r_r").candidates):
        scene = shard_map(checkpoint._inventory, "s0_r_r", number)
        used = [(n, p) for n, p in zip(scene.mesh.mesh.shape, scene.placements, strict=True) if p]
        assert used == list(zip(shape, placements, strict=True))


def test_the_cut_dimensions_are_displayed_unless_others_are_chosen():
    inventory = opened("megatron_0_16")._inventory
    key = "decoder.layers.mlp.linear_fc1.weight"
    assert shard_map(inventory, key).dims == (0, 1)
    chosen = shard_map(inventory, key, dims=(-1, 1))
    assert chosen.dims == (2, 1)
    assert [slab.label for slab in chosen.slabs()] == [f"[{n}:{n + 1}, :, :]" for n in range(4)]


def test_holes_overlaps_and_lost_boxes():
    tensor = pieces((9,), ((0,), (4,), 0), ((3,), (2,), 1), ((7,), (2,), 2))
    scene = shard_map(imagined({"w": tensor}, 3, missing=[2])._inventory, "w")
    assert (list(scene.gaps), list(scene.overlaps)) == ([((5,), (2,))], [((3,), (1,))])
    assert scene.lost.tolist() == [False, False, True]


def test_a_rank_local_box_is_not_lost_while_a_copy_is_left(tmp_path):
    folder = corpus.copy("rank_local", tmp_path)
    os.truncate(folder / "__0_0.distcp", 10)
    inventory = di.open(folder)._inventory
    replicated = shard_map(inventory, "replicated")
    assert (replicated.lost.tolist(), replicated.writers.tolist()) == ([False], [1])
    assert shard_map(inventory, "rows").lost.tolist() == [True, False, False]


def test_neighbouring_ranks_differ_in_colour():
    for stride in (3, 6, 12, 24, *(2**n for n in range(13))):
        assert all(rank_color(rank) != rank_color(rank + stride) for rank in range(20))
    assert rank_color(None) == rank_color(-1) == UNKNOWN_COLOR not in RANK_COLORS


def linear_rgb(color):
    channels = np.array(list(bytes.fromhex(color[1:]))) / 255
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)


def closest_pair(colors, red_share):
    """In CIELAB, for an eye that sees red and green as one mixture (Viénot's dichromats)."""
    to_xyz = np.array([[0.434, 0.376, 0.19], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])

    def lab(color):
        red, green, blue = linear_rgb(color)
        mixed = red_share * red + (1 - red_share) * green
        x, y, z = np.cbrt(to_xyz @ [mixed, mixed, blue])
        return np.array([116 * y, 500 * (x - y), 200 * (y - z)])

    return min(np.linalg.norm(lab(a) - lab(b)) for a, b in itertools.combinations(colors, 2))


@pytest.mark.parametrize("red_share", [0.112, 0.293], ids=["protanopia", "deuteranopia"])
def test_rank_colours_stay_apart_for_the_colour_blind(red_share):
    from matplotlib.colors import TABLEAU_COLORS

    assert closest_pair(TABLEAU_COLORS.values(), red_share) < 10
    assert closest_pair(RANK_COLORS, red_share) > 10


def test_text_is_readable_on_every_rank_colour():
    for color in RANK_COLORS:
        weights = [0.2126, 0.7152, 0.0722]
        dark, light = sorted(linear_rgb(c) @ weights + 0.05 for c in (color, text_color(color)))
        assert light / dark >= 4.5
