"""`dcp.load` through `Checkpoint.storage_reader`."""

import argparse
import io
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.values import scanning
from tests import corpus
from tests.reading.crafting import edited_metadata

KEY = "model.embed.weight"


def loaded(ckpt, target, planner=None, **options):
    dcp.load(target, storage_reader=ckpt.storage_reader(**options), planner=planner)
    return target


def failure(ckpt, target, **options):
    with pytest.raises(CheckpointException) as caught:
        loaded(ckpt, target, **options)
    return caught.value.failures[0][0]


@pytest.mark.parametrize(
    "case", ["fsdp2_tp_2x2", "rank_local", "zstd", "safetensors_format", "hf_sharded", "torch_1_13"]
)
def test_any_kind_of_checkpoint_loads(case):
    expected = corpus.expected(case)
    target = {key: torch.zeros_like(value) for key, value in expected.items()}
    loaded(di.open(corpus.path(case)), target)
    assert all(corpus.same_bits(target[key], value) for key, value in expected.items())


class OneAtATime(dcp.DefaultLoadPlanner):
    """As Megatron's, it has one buffer for the item under way."""

    buffer = None

    def resolve_tensor(self, item):
        assert self.buffer is None
        self.buffer = torch.empty_like(super().resolve_tensor(item))
        return self.buffer

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).detach().copy_(tensor)
        self.buffer = None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, OneAtATime])
def test_odd_targets_get_what_torch_gives_them(planner, device, tmp_path):
    saved = {key: torch.randn(4, 6) for key in "abcd"} | {"n": [1, torch.Size([2])]}
    corpus.save(saved | {"extra": io.BytesIO(b"xy"), "empty": torch.ones(0, 2)}, tmp_path)

    def target():
        tied, narrow = torch.zeros(4, 6, device=device), torch.zeros(4, 6, device=device).half()
        strided = torch.nn.Parameter(torch.zeros(6, 4, device=device).T)
        others = {"n": [], "extra": io.BytesIO(), "empty": torch.ones(0, 2)}
        return {"a": tied, "b": tied, "c": narrow, "d": strided, **others}

    ours, stock = loaded(di.open(tmp_path), target(), planner()), target()
    dcp.load(stock, checkpoint_id=tmp_path)
    assert all(torch.equal(ours[key], stock[key]) for key in "abcd")
    assert (ours["n"], ours["extra"].getvalue()) == (saved["n"], b"xy")


def load_into(reader, target, **options):
    dcp.load({"a": target}, storage_reader=reader, **options)
    return target.tolist()


def in_inference_mode(reader, dtype, made_inside=True):
    before = torch.zeros(4, 6, dtype=dtype)
    with torch.inference_mode():
        values = load_into(reader, before.clone() if made_inside else before)
    return values, before._version > 0


def into_an_inference_tensor(reader):
    with torch.inference_mode():
        target = torch.zeros(4, 6)
    return load_into(reader, target)


def with_a_wrong_buffer(reader):
    class Planner(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.zeros(2, 4, 6)

    return load_into(reader, torch.zeros(4, 6), planner=Planner())


def with_a_hook(reader, owner):
    planner, seen = dcp.DefaultLoadPlanner(), []
    with pytest.MonkeyPatch.context() as patch:
        owner = planner if owner == "instance" else dcp.DefaultLoadPlanner
        patch.setattr(owner, "commit_tensor", lambda *args: seen.append(args[-1].tolist()))
        load_into(reader, torch.zeros(4, 6), planner=planner)
    return seen


def between_forward_and_backward(reader, dtype):
    weight = torch.nn.Parameter(torch.ones(4, 6, dtype=dtype))
    loss = (weight * weight).sum()
    load_into(reader, weight)
    loss.backward()


def into_overlapping_views(reader):
    memory = torch.zeros(6, 6)
    dcp.load({"a": memory[2:], "b": memory[:4]}, storage_reader=reader)
    return memory.tolist()


def by_id(reader, checkpoint_id):
    values = load_into(reader, torch.zeros(4, 6), checkpoint_id=checkpoint_id)
    return values, os.path.abspath(reader.checkpoint_id)


def about_the_save(reader):
    about = reader.read_metadata().storage_meta
    return about.save_id, about.load_id == reader.load_id


TRIALS = {
    "inference mode": partial(in_inference_mode, dtype=torch.float32),
    "inference mode, cast": partial(in_inference_mode, dtype=torch.half),
    "inference mode, older": partial(in_inference_mode, dtype=torch.float32, made_inside=False),
    "inference tensor": into_an_inference_tensor,
    "wrong buffer": with_a_wrong_buffer,
    "instance hook": partial(with_a_hook, owner="instance"),
    "class hook": partial(with_a_hook, owner="class"),
    "stale graph": partial(between_forward_and_backward, dtype=torch.float32),
    "stale graph, cast": partial(between_forward_and_backward, dtype=torch.float64),
    "expanded target": lambda reader: load_into(reader, torch.zeros(6).expand(4, 6)),
    "overlapping targets": into_overlapping_views,
    "own id": partial(by_id, checkpoint_id="first/"),
    "other id": partial(by_id, checkpoint_id=Path("second")),
    "storage_meta": about_the_save,
}


def outcome(trial, reader):
    try:
        return trial(reader)
    except CheckpointException as error:
        return type(error.failures[0][0])
    except RuntimeError:
        return RuntimeError


@pytest.mark.parametrize("trial", TRIALS)
def test_a_caller_cannot_tell_it_from_torch_s_reader(trial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scanning, "BATCH_BYTES", 16)  # so that it reads on threads
    for folder in ("first", "second"):
        corpus.save({"a": torch.randn(4, 6), "b": torch.randn(4, 6)}, folder)
    expected = outcome(TRIALS[trial], dcp.FileSystemReader("first"))
    assert outcome(TRIALS[trial], di.open("first").storage_reader()) == expected


def test_a_checkpoint_id_does_not_drop_an_edit(tmp_path):
    lazy = di.open(corpus.save({"a": torch.ones(2)}, tmp_path)).state_dict(lazy=True)
    with pytest.raises(di.CheckpointError):
        by_id(di.open({"a": lazy["a"] * 2}).storage_reader(), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, OneAtATime])
def test_its_copies_have_ended_when_it_returns(planner, tmp_path):
    saved = torch.randn(4096, 4096)
    ckpt, stream = di.open(corpus.save({"a": saved}, tmp_path)), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        target = torch.zeros(4096, 4096, dtype=torch.half, device="cuda")
        loaded(ckpt, {"a": target}, planner())
        assert stream.query() and torch.cuda.default_stream().query()
        assert torch.equal(target.cpu(), saved.half())


def test_a_state_can_be_loaded_into_its_own_tensors():
    target = {"a": torch.ones(4), "b": torch.zeros(4)}
    loaded(di.open({"a": target["b"], "b": target["a"]}), target)
    assert (target["a"].sum(), target["b"].sum()) == (0, 4)


def test_a_renaming_planner_works_with_it():
    ckpt = di.sample()
    target = loaded(ckpt, {"x": torch.zeros(ckpt[KEY].shape)}, di.RenamingPlanner({KEY: "x"}))
    assert torch.equal(target["x"], ckpt.read(KEY).float())


def test_a_foreign_class_needs_trust(tmp_path):
    ckpt = di.open(corpus.save({"args": argparse.Namespace(lr=3), "w": torch.ones(1)}, tmp_path))
    target = {"args": None, "w": torch.zeros(1)}
    assert "'args' needs 'argparse.Namespace'" in str(failure(ckpt, target))
    assert target["w"].item() == 0
    assert loaded(ckpt, target, trust=True)["args"] == argparse.Namespace(lr=3)


def test_a_hole_raises(tmp_path):
    folder = corpus.copy("thread_count_2", tmp_path)
    with edited_metadata(folder) as metadata:
        metadata.state_dict_metadata["rows"].chunks.pop()
    assert failure(di.open(folder), {"rows": torch.zeros(10, 4)}).code == "chunk-gap"


def on_ranks(edit, damaged, large):
    import psutil

    def sharded(like, mesh, *placements):
        return distribute_tensor(torch.zeros(like.shape), mesh, placements)

    mesh = init_device_mesh("cpu", (3, 1))
    target = loaded(edit, {"fused": sharded(edit["fused"], mesh, Shard(1), Replicate())})
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(3)])
    old_style = loaded(edit, {"fused": sharded_tensor.zeros(spec, edit["fused"].shape)})["fused"]
    for shard in old_style.local_shards():
        first = shard.metadata.shard_offsets[0]
        assert torch.equal(shard.tensor, edit["fused"][first : first + len(shard.tensor)].float())
    with pytest.raises(CheckpointException) as caught:
        loaded(damaged, {KEY: sharded(damaged[KEY], mesh, Shard(0), Replicate())})
    rows, counters = sharded(large["w"], mesh, Shard(0), Replicate()), psutil.Process().io_counters
    before = counters().read_chars
    loaded(large, {"w": rows}, verify=False)
    read = counters().read_chars - before
    return target["fused"].full_tensor(), str(caught.value), read, rows.to_local().sum().item()


def test_on_real_ranks(tmp_path):
    ckpt = di.sample()
    lazy, whole = ckpt.state_dict(KEY, flat=True, lazy=True)[KEY], ckpt.read(KEY)
    edit = di.open({"fused": torch.cat([lazy, 2 * lazy]).T})
    damaged = di.open(testing.flip_bit(ckpt, tmp_path / "bad", key=KEY))
    (file,) = damaged.check(deep=True).findings.file.dropna()
    large = di.open(corpus.save({"w": torch.ones(3000, 1000)}, tmp_path / "large"))
    for fused, error, read, total in di.launch(on_ranks, 3, (edit, damaged, large), device="cpu"):
        assert torch.equal(fused, torch.cat([whole, 2 * whole]).T.float())
        assert KEY in error and file in error
        assert total == 10**6 and 4e6 <= read < 4.4e6


def test_ranks_can_take_their_own_copies(tmp_path):
    for rank in range(2):
        part = corpus.save({"rng": torch.full((3,), rank + 1)}, tmp_path / str(rank))
        with edited_metadata(part) as metadata:
            next(iter(metadata.storage_data.values())).relative_path = f"__{rank}_0.distcp"
        (part / ".metadata").rename(tmp_path / f"__{rank}.metadata")
        (part / "__0_0.distcp").rename(tmp_path / f"__{rank}_0.distcp")
    ckpt, target = di.open(tmp_path), {"rng": torch.zeros(3, dtype=torch.int64)}
    assert "own_copies=True" in str(failure(ckpt, target))
    assert ckpt.preflight(target, storage_reader=True).findings.code.tolist() == ["key-conflict"]
    assert ckpt.preflight(target, storage_reader=ckpt.storage_reader(own_copies=True)).ok
    assert loaded(ckpt, target, own_copies=True)["rng"].tolist() == [1, 1, 1]


def test_preflight_agrees_with_a_load_through_the_reader(tmp_path):
    state = {"w": torch.ones(3), "args": argparse.Namespace(lr=3)}
    foreign = di.open(corpus.save(state, tmp_path / "foreign"))
    gone = testing.copy(di.sample(), tmp_path / "gone")
    (gone / di.sample().shards.query("key == @KEY").file.iloc[-1]).unlink()
    lazy = di.open(gone).state_dict(KEY, lazy=True, flat=True)[KEY]
    old, embedding = di.open(corpus.path("torch_1_13")), di.sample().read(KEY)
    cases = [
        (foreign, state, {}, False),
        (foreign, state, {"trust": True}, True),
        (old, corpus.expected("torch_1_13"), {}, True),
        (di.open(corpus.path("rank_local")), corpus.expected("rank_local"), {}, True),
        (di.open(gone), {KEY: embedding}, {}, False),
        (di.open({"x": lazy * 2}), {"x": embedding}, {}, False),
        (di.open({"x": lazy[:1] * 2}), {"x": embedding[:1].clone()}, {}, True),
    ]
    for ckpt, target, options, loads in cases:
        assert ckpt.preflight(target, storage_reader=ckpt.storage_reader(**options)).ok == loads
        assert loaded(ckpt, target, **options) if loads else failure(ckpt, target, **options)
    assert not old.preflight(corpus.expected("torch_1_13")).ok
    assert not di.open({"x": lazy * 2}).preflight({"x": embedding}).ok
