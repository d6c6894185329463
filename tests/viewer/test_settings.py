"""The widgets from Python, with no browser."""

import base64
import hashlib
import json
import math
import re

import numpy as np
import pytest
import torch

import dcp_inspect as di
from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.viewer import explorer as viewer_module
from dcp_inspect.viewer import payload
from dcp_inspect.viewer.shard_heat import MOST_CELLS, shard_heat
from tests import corpus
from tests.viewer.cases import HOSTILE_KEYS, KEY, MARKUP, case, holed, hostile, sent


def test_layers_fold_and_names_do_not():
    keys = [f"layers.{n}.w{w}" for n in range(32) for w in (1, 2)]
    keys += ["expert_3.a", "expert_5.a", "step.007", "head.0", "7"]
    folds = fold_keys(keys)
    labels = ["layers.{0..31}.w1", "layers.{0..31}.w2", "expert_{3,5}.a", "step.007", "head.0", "7"]
    assert [fold.label for fold in folds] == labels
    for fold in folds:
        for member, numbers in zip(fold.members, fold.numbers, strict=True):
            assert "{}".join(fold.pieces).format(*numbers) == keys[member]


def test_a_new_key_resets_what_belonged_to_the_old_one():
    viewer = di.sample().explore(KEY, rank=np.int64(5), shard=3, candidate=1, dims=(-1, 0))
    assert (viewer.rank, viewer.shard, viewer.candidate, viewer.dims) == (5, 3, 1, (1, 0))
    assert viewer.region == (slice(4, 8), slice(8, 16))
    seen = []
    viewer.observe(lambda change: seen.append((change.new, viewer.shard)), "key")
    viewer.key = "model.norm.weight"
    assert seen == [("model.norm.weight", None)]
    assert (viewer.rank, viewer.candidate, viewer.dims, viewer.region) == (5, 0, None, None)
    assert sent(viewer)["geometry"]["shape"] == [16]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": "model.norm.wieght"}, "Did you mean 'model.norm.weight'"),
        ({"key": None}, "no key"),
        ({"rank": 8}, "no rank 8: this checkpoint has ranks 0-7"),
        ({"rank": "3"}, "no rank '3'"),
        ({"shard": -1}, "has 8 shards"),
        ({"candidate": 99}, "no candidate 99"),
        ({"dims": (0, 0)}, "two different dimensions"),
        ({"color": "tp"}, "a dimension of the mesh 4×2"),
        ({"color": "diff"}, "pass against="),
        ({"mesh": "dp=3"}, "8 ranks saved"),
        ({"search": 3}, "is text"),
        ({"colour": "rank"}, "no setting 'colour'"),
        ({"key": "model.norm.weight", "shard": 4}, "has 4 shards"),
    ],
)
def test_a_refused_change_names_its_cause_and_changes_nothing(changes, message):
    viewer = di.sample().explore(KEY, shard=2)
    before = viewer.get_state()
    with pytest.raises(di.CheckpointError, match=message):
        viewer.select(**changes)
    assert (viewer.key, viewer.shard) == (KEY, 2)
    assert viewer.get_state() == before


def test_a_mesh_can_be_declared_and_taken_back_without_changing_the_checkpoint():
    checkpoint = di.sample()
    viewer = checkpoint.explore(KEY)
    viewer.select(mesh={"dp": 4, "tp": 2}, color="tp")
    assert (viewer.mesh, sent(viewer)["layout"]["evidence"]) == ("dp=4,tp=2", "declared")
    assert viewer.get_state()["_selection"]["color"] == 1
    assert checkpoint.layout(KEY).evidence == "ambiguous"
    viewer.mesh = None
    assert (viewer.color, sent(viewer)["layout"]["evidence"]) == ("rank", "ambiguous")


@pytest.mark.parametrize("name", [name for name in corpus.CASES if name != "failed_save"])
def test_every_stored_shard_is_sent_with_its_writer_and_file(name):
    checkpoint = case(name)
    viewer, shards = checkpoint.explore(), checkpoint.shards
    for key, rows in list(shards.groupby("key", sort=False))[:12]:
        viewer.key = key
        data, rows = sent(viewer), rows.drop_duplicates(["offsets", "sizes"])
        boxes, places = data["geometry"]["boxes"], data["places"]
        assert boxes["offsets"] == [n for offsets in rows["offsets"] for n in offsets]
        assert boxes["sizes"] == [n for sizes in rows["sizes"] for n in sizes]
        if corpus.truth(name)["healthy"]:
            assert data["geometry"]["writers"] == rows["rank"].fillna(-1).tolist()
            files = [places["names"][n] for n in places["file"]]
            assert files[: len(rows)] == rows["file"].tolist()
            assert places["offset"][: len(rows)] == rows["file_offset"].tolist()
            assert sorted(files) == sorted(shards["file"][shards["key"] == key])


def test_a_damaged_checkpoint_opens_on_its_damage(tmp_path):
    viewer = di.open(holed(tmp_path)).explore()
    assert sent(viewer)["damage"]
    viewer.key = KEY
    data = sent(viewer)
    assert data["geometry"]["gaps"] == {"count": 1, "offsets": [12, 0], "sizes": [4, 8]}
    assert {n: one["code"] for n, one in data["damage"].items()} == {"3": "file-missing"}
    assert [finding["code"] for finding in data["findings"]] == ["chunk-gap", "file-missing"]


def test_a_flipped_bit_needs_deep_and_the_verdict_says_so(tmp_path):
    flipped = di.open(di.testing.flip_bit(di.sample().path, tmp_path / "flipped", KEY, shard=5))
    shallow, deep = flipped.explore(KEY), flipped.explore(deep=True)
    assert "data not read" in sent(shallow, "_faults")["verdict"]["text"]
    assert (deep.key, list(sent(deep)["damage"])) == (KEY, ["5"])
    shallow.color = "nan"
    assert sent(shallow)["measures"]["nan"]["values"] == [0, 0, 0, 0, 0, None, 0, 0]


def test_a_lost_copy_with_a_sound_replica_is_only_a_warning(tmp_path):
    folder = corpus.copy("rank_local", tmp_path)
    (folder / "__0_0.distcp").unlink()
    checkpoint = di.open(folder)
    severities = {
        key: [one["severity"] for one in sent(checkpoint.explore(key))["damage"].values()]
        for key in ("replicated", "rows")
    }
    assert severities == {"replicated": ["warning"], "rows": ["error"]}


def test_nan_and_differences_colour_the_shard_that_has_them(tmp_path):
    state = {"w": torch.zeros(8, 2), "new": torch.zeros(4)}
    other = di.testing.healthy(tmp_path / "other", {"w": state["w"]}, ranks=2)
    state["w"][2, 0], state["w"][7] = 0.5, math.nan
    viewer = di.open(di.testing.healthy(tmp_path / "this", state)).explore("w", against=other)
    assert sent(viewer)["measures"]["diff"]["values"] == [0, 0.5, 0, "nan"]
    viewer.color = "nan"
    assert sent(viewer)["measures"]["nan"]["values"] == [0, 0, 0, 2]
    viewer.select(key="new", color="diff")
    diff = sent(viewer)["measures"]["diff"]
    assert (diff["values"], diff["problem"]) == (
        [None] * 4,
        f"It is not in {di.open(other)._store.quoted()}.",
    )


def heat_of(tensor, folder, dims):
    checkpoint = di.open(corpus.save({"w": tensor}, folder))
    return shard_heat(checkpoint._reader.shards("w")[0], "w", dims)


def test_a_heat_map_keeps_each_cells_outlier(tmp_path):
    tensor = torch.randn(3, 4 * MOST_CELLS, 2 * MOST_CELLS, generator=torch.manual_seed(0))
    tensor[2, 9, 5] = math.inf
    cells = tensor.reshape(3, MOST_CELLS, 4, MOST_CELLS, 2).permute(3, 1, 0, 2, 4).flatten(2)
    expected = cells.gather(2, cells.abs().argmax(2, keepdim=True))[..., 0]
    heat = heat_of(tensor, tmp_path, (2, 1))
    np.testing.assert_array_equal(heat.cells, expected.nan_to_num(posinf=math.nan))
    assert heat.tally.inf == 1


@pytest.mark.parametrize(
    ("tensor", "dims", "expected"),
    [
        (torch.tensor(-2.5, dtype=torch.bfloat16), (), [[-2.5]]),
        (torch.tensor([True, False]), (0,), [[1, 0]]),
        (torch.tensor([[3 + 4j], [1j]]), (0, 1), [[5], [1]]),
        (torch.arange(6).reshape(2, 3).T, (0, 1), [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_a_small_heat_map_is_the_values(tmp_path, tensor, dims, expected):
    assert heat_of(tensor, tmp_path, dims).cells.tolist() == expected


def test_where_widgets_cannot_run_there_is_a_picture_and_a_table():
    bundle, _ = di.sample().explore()._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    picture = re.search(r'src="data:image/png;base64,([^"]+)"', bundle["text/html"])
    assert base64.b64decode(picture[1]).startswith(b"\x89PNG")
    assert all(
        "model.layers.{0,1}.attn.wq.weight" in bundle[f"text/{t}"] for t in ("html", "plain")
    )


def test_hostile_keys_can_be_selected_and_stay_text_in_the_static_view(tmp_path):
    viewer = di.open(hostile(tmp_path)).explore()
    for key in HOSTILE_KEYS:
        viewer.key = key
        assert sent(viewer)["name"].isprintable()
        json.dumps(viewer.get_state()["_selection"], ensure_ascii=False).encode()
    html = viewer._repr_mimebundle_()[0]["text/html"]
    assert MARKUP not in html and "&lt;img src=x" in html


def test_what_is_too_large_to_send_is_said_to_be_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer_module, "_CATALOG_BYTES", 3000)
    monkeypatch.setattr(payload, "MOST_DRAWN", 3)
    state = {hashlib.sha256(bytes(n)).hexdigest(): torch.zeros(4) for n in range(100)}
    viewer = di.open(di.testing.healthy(tmp_path / "many", state)).explore(list(state)[-1])
    catalog = sent(viewer, "_catalog")
    assert len(viewer.get_state()["_catalog"]) < 3000
    assert 0 < catalog["omitted"] == 100 - len(catalog["kind"])
    assert (sent(viewer)["name"], "at most 3 shards" in sent(viewer)["notice"]) == (
        viewer.key,
        True,
    )


def test_a_checkpoint_with_no_tensors_shows_its_object(tmp_path):
    viewer = di.open(corpus.save({"step": 7}, tmp_path)).explore()
    assert (viewer.key, sent(viewer)["value"]) == ("step", "7")
    assert "<img" not in viewer._repr_mimebundle_()[0]["text/html"]


def test_the_playgrounds_traffic_is_what_each_loader_needs():
    playground = di.playground("8x6", 2, "[[2, 0, 1]]", load_placements="R, S(1)")
    assert playground.shape == (8, 6)
    assert playground.load_placements == ("Replicate()", "Shard(1)")
    # Each loader needs 4×2 float32 values of each saver's 4×6.
    flows = [[saver, loader, 32, 96] for saver in (0, 1) for loader in (0, 1, 2)]
    assert sent(playground, "_trip")["flows"] == flows
    assert "3× as much" in repr(playground)
    assert playground._repr_mimebundle_()[0]["text/html"].count("<img") == 2


def test_the_playground_keeps_the_placements_that_still_fit():
    playground = di.playground((4, 4, 4), (2, 2), 2, save_placements=["Shard(2)", "Shard(0)"])
    playground.save_mesh = (2, 2, 2)
    assert playground.save_placements == ("Shard(2)", "Shard(0)", "Shard(2)")
    playground.shape = 5
    assert playground.save_placements == ("Replicate()", "Shard(0)", "Replicate()")
    playground.select(shape=(4, 4, 4), save_mesh=2)
    playground.save_mesh = (2, 2)
    assert playground.save_placements == ("Shard(2)", "Shard(0)")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": "4, x"}, "as a shape"),
        ({"shape": (4, 0)}, "as a shape"),
        ({"save_mesh": 1000}, "at most 256 ranks"),
        ({"load_mesh": "three"}, "as a mesh"),
        ({"load_placements": "Shard(2)"}, "does not fit"),
        ({"save_placements": "Shard(0)"}, "one placement for each"),
    ],
)
def test_the_playground_refuses_what_does_not_fit(changes, message):
    playground = di.playground()
    before = playground.get_state()
    with pytest.raises(di.CheckpointError, match=message):
        playground.select(**changes)
    assert playground.get_state() == before


def test_the_playground_launches_nothing_huge():
    with pytest.raises(di.CheckpointError, match="at most 16 ranks"):
        di.playground(save_mesh=64).run()
    with pytest.raises(di.CheckpointError, match="smaller shape"):
        di.playground((128_000, 4096)).run()
