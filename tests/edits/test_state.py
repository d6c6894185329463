"""`di.open(state_dict)` gives a checkpoint like any other."""

import argparse
import copy
import gc
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus
from tests.reading.crafting import edited_metadata

Q, K = "model.layers.0.attn.wq.weight", "model.layers.0.attn.wk.weight"


@pytest.fixture
def copied(tmp_path):
    return di.open(testing.copy(di.sample(), tmp_path / "source"))


def fused(ckpt):
    state = ckpt.state_dict(lazy=True, flat=True)
    state["qk"] = torch.cat([state.pop(Q), state.pop(K)])
    return di.open(state)


def test_a_state_in_memory_is_flattened_as_dcp_does(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {
        "model": model,
        "optim": optimizer,
        "mixed": [torch.ones(2, 3).T, {3: "x"}],
        "l": [1, 2],
    }
    saved, live = di.open(corpus.save(state, tmp_path / "saved")), di.open(state)
    assert live.keys() == saved.keys()
    assert di.diff(saved, state).equal and di.diff(state, saved).equal
    assert repr(live.state_dict()) == repr(saved.state_dict())
    assert live.stats().norm.equals(saved.stats().norm)
    assert live.check(deep=True).ok and "state dict" in repr(live)
    assert live.preflight({"model": torch.nn.Linear(3, 2)}).ok
    assert not live.preflight({"model": torch.nn.Linear(4, 2)}).ok
    assert live.to_html(tmp_path / "page.html", values=True, against=state).exists()
    for kind in ("dcp", "safetensors"):
        exported = live.export(tmp_path / kind, kind).path
        assert di.diff(exported, saved, keys=list(saved.tensors.key)).equal
    assert torch.load(live.export(tmp_path / "one.pt", "torch").path)["mixed"][1] == {"3": "x"}


def test_what_has_no_values_or_no_one_key_is_named():
    on_meta = di.open({"w": torch.empty(2, 3, device="meta"), "sparse": torch.eye(2).to_sparse()})
    assert on_meta["w"].shape == (2, 3)
    for key, words in (("w", "meta device"), ("sparse", "sparse")):
        with pytest.raises(di.UnsupportedError, match=words):
            on_meta.read(key)
    with pytest.raises(di.CheckpointError, match=r"two values for 'a\.b'"):
        di.open({"a.b": 1, "a": {"b": 2}})
    with pytest.raises(di.CheckpointError, match="'f' cannot be pickled"):
        di.open({"f": lambda: 1})
    with pytest.raises(di.CheckpointError, match="no folder to seal"):
        di.open({"a": 1}).seal()


@pytest.mark.parametrize("case", ["fsdp2_tp_2x2", "megatron_0_16", "torch_2_0", "rank_local"])
def test_an_edit_that_changes_nothing_exports_the_same(case, tmp_path):
    ckpt = di.open(corpus.roots(case)[0])
    edit = di.open(ckpt.state_dict(lazy=True))
    plain, new = (
        di.open(c.export(tmp_path / n, "dcp").path) for c, n in ((ckpt, "a"), (edit, "b"))
    )
    assert sorted(new.keys()) == sorted(ckpt.keys()) and di.diff(new, ckpt).equal
    assert all(new.read(key, raw=True) == ckpt.read(key, raw=True) for key in ckpt.objects.key)
    columns = ["key", "offsets", "sizes", *["rank"] * (case != "rank_local")]
    assert {*new.shards[columns].itertuples(False)} == {*plain.shards[columns].itertuples(False)}


def test_new_tensors_are_sharded_and_the_rest_stay(tmp_path):
    ckpt = di.sample()
    state = ckpt.state_dict(lazy=True, flat=True)
    state["qk"], state[Q] = torch.cat([state[Q], state.pop(K)]), state[Q].half()
    new = di.open(di.open(state).export(tmp_path / "new", "dcp").path)
    shards = [c.shards.query("key == @Q")[["offsets", "rank"]].values.tolist() for c in (new, ckpt)]
    assert shards[0] == shards[1]
    assert new.shards.query("key == 'qk'")["rank"].tolist() == [*range(8)]
    target = {"qk": torch.empty(state["qk"].shape)}
    dcp.load(target, checkpoint_id=new.path)
    assert torch.equal(target["qk"], torch.cat([ckpt.read(Q), ckpt.read(K)]).float())


def test_recorded_layouts_follow_a_renamed_tensor(tmp_path):
    ckpt = di.open(Path(corpus.DATA, "formats", "recorded_v1"))
    edit = di.open({"renamed": ckpt.state_dict(lazy=True)["grid"]})
    new = di.open(edit.export(tmp_path / "new", "dcp").path)
    assert new.layout("renamed").evidence == "recorded"


def test_objects_keep_their_bytes_unless_they_were_changed(tmp_path):
    saved = {"w": torch.ones(1), "args": argparse.Namespace(lr=1), "groups": [0.1, 2]}
    ckpt = di.open(corpus.save(saved, tmp_path / "ckpt"))
    state = ckpt.state_dict(lazy=True)
    state["groups"][0] = 0.5
    edit = di.open({"moved": state["args"], "groups": state["groups"]})
    assert edit.read("moved", raw=True) == ckpt.read("args", raw=True)
    assert edit.read("groups") == [0.5, 2]
    state["args"].fields["lr"] = 2
    with pytest.raises(di.CheckpointError, match=r"placeholders for 'argparse\.Namespace'"):
        di.open(state)


def test_placeholders_survive_a_copy_and_their_checkpoint(tmp_path):
    path = corpus.save({"args": argparse.Namespace(layers={8, 0, 16, 24})}, tmp_path / "ckpt")
    state = copy.deepcopy(di.open(path).state_dict(lazy=True))
    gc.collect()
    assert di.open(state).read("args", raw=True) == di.open(path).read("args", raw=True)


def test_an_export_tells_of_the_side_files_of_its_source(tmp_path):
    ckpt = di.open(corpus.roots("megatron_0_16")[0])
    edit = di.open(ckpt.state_dict(lazy=True))
    assert "common.pt" in edit.export(tmp_path / "out", "dcp").left_out.key.tolist()
    assert edit.read("metadata.json") == ckpt.read("metadata.json")


def test_damage_raises_through_an_edit(tmp_path):
    edit = fused(di.open(testing.flip_bit(di.sample(), tmp_path / "bad", key=K)))
    for attempt in (lambda: edit.read("qk"), lambda: edit.export(tmp_path / "out", "dcp")):
        with pytest.raises(di.DamageError, match="CRC"):
            attempt()
    assert edit.stats("qk").status.tolist() == ["damaged"]
    assert set(edit.check(deep=True).casualties.key) == {"qk"}
    again = di.open({"twice": edit.state_dict(lazy=True)["qk"] * 2})
    assert set(again.check(deep=True).casualties.key) == {"twice"}
    assert edit.export(tmp_path / "rest", "dcp", salvage=True).left_out.key.tolist() == ["qk"]


def test_a_lost_part_can_be_taken_from_elsewhere(copied, tmp_path):
    key = "model.embed.weight"
    whole, last = copied.read(key), copied.shards.query("key == @key").iloc[-1]
    Path(copied.path, last.file).unlink()
    lazy = di.open(copied.path).state_dict(key, lazy=True, flat=True)[key]
    assert di.open({key: lazy}).check().casualties["offsets"].tolist() == [last.offsets]
    repaired = di.open({key: torch.cat([lazy[: last.offsets[0]], whole[last.offsets[0] :]])})
    assert repaired.check(deep=True).ok
    assert torch.equal(di.open(repaired.export(tmp_path / "new").path).read(key), whole)


def test_a_hole_counts_only_where_it_is_read(tmp_path):
    folder, whole = corpus.copy("thread_count_2", tmp_path), corpus.expected("thread_count_2")
    with edited_metadata(folder) as metadata:
        start = metadata.state_dict_metadata["rows"].chunks.pop().offsets[0]
    lazy = di.open(folder).state_dict(lazy=True)["rows"]
    state = {"through": lazy.T * 2, "zeros": torch.zeros_like(lazy), "filled": lazy}
    lazy[start:] = whole["rows"][start:]
    edit = di.open(state)
    assert set(edit.check().casualties.key) == {"through"}
    with pytest.raises(di.DamageError, match="no chunk covers"):
        edit.read("through")
    rest = di.open(edit.export(tmp_path / "rest", "dcp", salvage=True).path)
    assert di.diff(rest, {"filled": whole["rows"], "zeros": 0 * whole["rows"]}).equal


def test_the_seal_of_a_source_counts(copied, tmp_path):
    copied.seal()
    other = testing.set_values(copied, tmp_path / "other", Q, 0.0)
    for file in Path(other).glob("*.distcp"):
        Path(copied.path, file.name).write_bytes(file.read_bytes())
    with pytest.raises(di.DamageError, match="sealed"):
        fused(di.open(copied.path)).export(tmp_path / "out")


def test_a_source_that_was_saved_over_raises(tmp_path):
    state = di.open(corpus.save({"w": torch.ones(3)}, tmp_path / "ckpt")).state_dict(lazy=True)
    edit = di.open({"w": state["w"] + 1})
    with pytest.raises(di.CheckpointError, match="inside the checkpoint"):
        edit.export(tmp_path / "ckpt" / "inner")
    corpus.save({"w": torch.zeros(3)}, tmp_path / "ckpt")
    for attempt in (edit.stats, state["w"].tolist, lambda: edit.export(tmp_path / "out")):
        with pytest.raises(di.ChangedError):
            attempt()


def test_an_edit_runs_in_other_processes(tmp_path):
    state = di.sample().state_dict(lazy=True, flat=True)
    edit = di.open({"x": (state[Q].T @ state[K] + torch.ones(1)).half(), "y": state[Q].T * 2})
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        path = edit.export(tmp_path / "out", executor=pool).path
    assert di.diff(path, edit).equal
    assert json.dumps(edit.summary().to_dict())
