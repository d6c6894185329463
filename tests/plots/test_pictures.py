"""What the plots say, read back from their pixels and their text."""

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import dcp_inspect as di
from dcp_inspect.catalog.plots.charts import layer_series, module_bytes
from dcp_inspect.catalog.plots.file_map import file_map
from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.display.colors import DAMAGE_COLOR, ROLE_COLORS, rank_color, tint
from dcp_inspect.formats.index import UNKNOWN
from dcp_inspect.wording import byte_size, region
from tests import corpus
from tests.plots.scenery import (
    colors_behind,
    imagined,
    label_faults,
    labels,
    one_tensor,
    opened,
    pieces,
    pixel_count,
    words,
)

KEY = "model.layers.0.attn.wo.weight"


def test_shards_and_mesh_match_in_colour_and_give_offsets():
    checkpoint = di.sample()
    figure = checkpoint.plot(KEY)
    for shard in checkpoint.shards.query("key == @KEY").itertuples():
        expected = [rank_color(shard.rank)] * 2
        assert colors_behind(figure, f"rank {shard.rank}") == expected
        assert colors_behind(figure, region(shard.offsets, shard.sizes)) == expected
    assert "Layout: ambiguous" in words(figure)


def test_a_presumed_replica_is_a_tint_of_its_writer():
    figure = one_tensor((4, 4), {"dp": 2, "tp": 2}, ["R", "S(1)"]).plot("w")
    assert colors_behind(figure, "rank 3") == [tint(rank_color(1))]
    for phrase in ("presumably also 3", "Replicate() copies", "Shard(1) cuts dim 1"):
        assert phrase in words(figure)


@pytest.mark.parametrize(
    ("case", "key", "said", "unsaid"),
    [
        ("rank_local", "replicated", "wrote its own copy", "presumably"),
        ("hf_consolidated", "rows", "rank unknown", "rank 0"),
        ("uneven_and_empty", "rows_9", "1 empty shard, written by rank 3", "missing"),
        ("pipeline_stages", "model.embed.weight", "no sign that it held any", "presumably"),
        ("local_shards_wrapper", "interleaved", "No mesh explains", "Device mesh"),
        ("ddp_replicated", None, "none can be told", "mesh dim"),
    ],
)
def test_no_more_is_claimed_than_is_known(case, key, said, unsaid):
    shown = words(opened(case).plot(key))
    assert said in shown and unsaid not in shown


def test_one_missing_row_of_128000_can_be_seen():
    def damage_drawn(second_start):
        rest = ((second_start, 0), (128_000 - second_start, 8), 1)
        figure = imagined({"w": pieces((128_000, 8), ((0, 0), (500, 8), 0), rest)}, 2).plot("w")
        return pixel_count(figure.axes[0], DAMAGE_COLOR), "[500:501, 0:8]" in words(figure)

    assert damage_drawn(500) == (0, False)
    pixels, named = damage_drawn(501)
    assert pixels > 300 and named


def test_the_mesh_gives_each_ranks_bytes_in_its_colour():
    checkpoint = di.sample()
    figure = checkpoint.plot()
    for row in checkpoint.ranks.itertuples():
        assert rank_color(row.rank) in colors_behind(figure, byte_size(row.nbytes))


def test_bars_are_on_ordinary_axes_of_bytes():
    checkpoint = di.sample()
    ranks, ax = checkpoint.ranks, checkpoint.plot(kind="ranks").axes[0]
    bars = {bars.get_label(): bars for bars in ax.containers}
    assert [bar.get_center()[0] for bar in bars["model"]] == pytest.approx(range(8))
    assert bars["optimizer"].datavalues.tolist() == ranks.optimizer_nbytes.tolist()
    assert bars["objects"].datavalues.sum() == checkpoint.objects.file_length.sum()
    before = pixel_count(ax, ROLE_COLORS["optimizer"])
    ax.set_ylim(0, 4 * ax.get_ylim()[1])
    assert pixel_count(ax, ROLE_COLORS["optimizer"]) == pytest.approx(before / 4, rel=0.1)
    model, optimizer = checkpoint.plot(kind="modules").axes[0].containers
    assert model.datavalues.sum() == ranks.model_nbytes.sum()
    assert [bar.get_x() for bar in optimizer] == model.datavalues.tolist()


def test_one_overloaded_rank_among_thousands_is_not_averaged_away():
    chunks = [((rank,), (1,), rank) for rank in range(2000)]
    tensors = {"even": pieces((2000,), *chunks), "big": pieces((250,), ((0,), (250,), 1234))}
    figure = imagined(tensors, 2000).plot(kind="ranks")
    assert "most 1 kB (rank 1234)" in words(figure)
    assert figure.axes[0].containers[0].datavalues.max() == 1004


def test_modules_fold_layers_and_take_their_optimizer_state():
    checkpoint = di.sample()
    inventory, tensors = checkpoint._inventory, checkpoint.tensors
    modules = module_bytes(inventory, tensors.key, None)
    up = tensors[tensors.key.str.contains(".up.", regex=False)].groupby("role").nbytes.sum()
    assert modules["model.layers.{0,1}.up"].tolist() == [up["model"], up["optimizer"], 0]
    assert sum(map(sum, modules.values())) == tensors.nbytes.sum()
    assert "model.layers" in dict(module_bytes(inventory, tensors.key, 2))


def test_modules_that_do_not_fit_are_summed():
    tensors = {f"m{n}.weight": pieces((25,), ((0,), (25,), 0)) for n in range(100)}
    shown = words(imagined(tensors, 1).plot(kind="modules"))
    assert "(77 smaller modules)" in shown and "7.7 kB (77%)" in shown


def test_a_byte_map_follows_the_frames():
    checkpoint = di.sample()
    found = file_map(checkpoint._inventory, "__5_0.distcp")
    expected = [
        (row.file_offset, row.file_length, row.key)
        for frame in (checkpoint.shards, checkpoint.objects)
        for row in frame[frame.file == found.name].itertuples()
    ]
    drawn = zip(found.spans.offsets[:, 0], found.spans.sizes[:, 0], found.keys, strict=True)
    assert list(drawn) == sorted(expected)
    assert len(found.unused) == len(found.overlaps) == 0
    assert f"Outlined: 1 item of '{KEY}'" in words(checkpoint.plot(KEY, file=found.name))


def test_a_short_file_shows_in_every_plot_that_it_concerns(tmp_path):
    folder = corpus.copy("fsdp2_tp_2x2", tmp_path)
    file = folder / "__1_0.distcp"
    os.truncate(file, file.stat().st_size - 100)
    checkpoint = di.open(folder)
    last = checkpoint.shards.query("file == @file.name").nlargest(1, "file_offset").key.item()
    for options, phrase in [
        ({"file": file.name}, "100 bytes short, which cuts off 1 item"),
        ({"key": last}, "A missing or short file loses"),
        ({}, "items of rank 1 are in missing or short files"),
        ({"kind": "ranks"}, "items of rank 1 are in missing or short files"),
    ]:
        figure = checkpoint.plot(**options)
        assert phrase in words(figure) and label_faults(figure) == []
        assert pixel_count(figure.axes[0], DAMAGE_COLOR) > 20


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_statistics_by_layer(tmp_path):
    import torch

    state = {f"layers.{n}.w.weight": torch.full((2,), n - 3.0) for n in range(12)}
    state["layers.7.w.weight"][0] = torch.nan
    state |= {f"layers.0.experts.{n}.weight": torch.full((2,), v) for n, v in enumerate([1.0, -5])}
    state["embed.weight"] = torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64)
    checkpoint = di.open(corpus.save(state, tmp_path / "ckpt"))
    frame = checkpoint.stats()
    series = {one.name: one for one in layer_series(frame, "max")}
    layers = series["layers.{0..11}.w.weight"].by_layer
    assert [layers[n] for n in range(12)] == list(range(-3, 9))
    assert series["layers.0.experts.{0,1}.weight"].by_layer[0] == -5
    figure = checkpoint.plot(stat="max")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[n, n - 3] for n in range(12)]
    assert "-3 to 8" in words(figure) and "'layers.7.w.weight'" in words(figure)
    assert pixel_count(figure.axes[0], DAMAGE_COLOR) > 20 and label_faults(figure) == []
    (tmp_path / "ckpt" / "__0_0.distcp").unlink()
    assert words(checkpoint.plot(stat="max", stats=frame)) == words(figure)
    assert "experts" not in words(checkpoint.plot("*.w.*", stats=frame))


def test_a_checkpoint_with_nothing_in_it_can_be_drawn():
    checkpoint = imagined({}, 1)
    for kind in ("mesh", "ranks", "modules", "file"):
        assert label_faults(checkpoint.plot(kind=kind)) == []


def test_a_figure_survives_pickling():
    figure = di.sample().plot()
    copy = pickle.loads(pickle.dumps(figure))
    assert isinstance(copy, Figure) and len(labels(copy)) == len(labels(figure))
    assert copy._repr_png_() == figure._repr_png_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "model.embed.wieght"}, "Did you mean 'model.embed.weight'"),
        ({"key": "optimizer.param_groups.0.lr"}, "is an object"),
        ({"key": "*.lr", "kind": "modules"}, "only objects"),
        ({"kind": "pie"}, "one of 'layout', 'mesh'"),
        ({"kind": "ranks", "key": KEY}, "but not `key`"),
        ({"kind": "layout"}, "Give its key"),
        ({"key": KEY, "dims": (0, 2)}, "has 2 dimensions"),
        ({"key": KEY, "dims": (1, -1)}, "different dimensions"),
        ({"key": KEY, "candidate": 99}, "no candidate 99"),
        ({"key": KEY, "candidate": "S(0)"}, "is a position"),
        ({"file": "__9_0.distcp"}, "places no item in a file named"),
        ({"depth": 0}, "from 1"),
        ({"stat": "median"}, "'norm'"),
        ({"stats": [1]}, r"frame that stats\(\) returns"),
        ({"ax": [1, 2]}, "one matplotlib Axes"),
    ],
)
def test_wrong_arguments_are_explained(options, message):
    with pytest.raises(di.CheckpointError, match=message):
        di.sample().plot(**options)


def test_a_chunk_that_the_metadata_places_in_no_file():
    checkpoint = one_tensor((4, 4), {"dp": 4}, ["S(0)"])
    index = replace(checkpoint._index, file=np.array([0, 1, UNKNOWN, 3]))
    checkpoint = Checkpoint(None, index)
    shown = words(checkpoint.plot("w"))
    assert "rank 2?" in shown and "loses [2:3, 0:4]" in shown
    for kind in ("mesh", "ranks"):
        figure = checkpoint.plot(kind=kind)
        assert "16 B more from ranks that are unknown" in words(figure)
        assert label_faults(figure) == []
