"""Every real checkpoint against its ground truth."""

import io
import json
import random
from pathlib import Path

import pytest
import torch

import dcp_inspect as di
from tests import corpus


def as_truth(value):
    """How truth.json spells an object: its JSON value if it has one, or else its repr."""
    if isinstance(value, io.BytesIO):
        return f"BytesIO({value.getvalue()!r})"
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        return repr(value)


def leaves(value, path=()):
    yield ".".join(map(str, path)), value
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, (*path, key))


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_chunks_values_and_objects_equal_the_truth(case):
    truth, expected = corpus.truth(case), corpus.expected(case)
    tensors, objects = {}, {}
    for root in truth["roots"]:
        ckpt = di.open(corpus.path(case) / root)
        shards, nested = ckpt.shards, dict(leaves(ckpt.state_dict()))
        for row in ckpt.tensors.itertuples():
            mine = shards[shards.key == row.key]
            files = [str(Path(root) / file) for file in mine.file]
            chunks = sorted(zip(mine.offsets, mine.sizes, files, strict=True))
            tensors[row.key] = (row.shape, row.dtype, chunks)
            assert corpus.same_bits(ckpt.read(row.key), expected[row.key]), row.key
            assert corpus.same_bits(nested[row.key], expected[row.key]), row.key
        objects |= {key: as_truth(ckpt.read(key)) for key in ckpt.objects.key}
    assert tensors == {
        key: (
            tuple(entry["shape"]),
            entry["dtype"],
            sorted((tuple(c["offsets"]), tuple(c["sizes"]), c["file"]) for c in entry["chunks"]),
        )
        for key, entry in truth["tensors"].items()
    }
    assert objects == truth["objects"]


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_random_slices_equal_torch_indexing(case):
    expected, rng = corpus.expected(case), random.Random(0)

    def part(size):
        if size and rng.random() < 0.25:
            return rng.randrange(-size, size)
        bound = lambda: rng.choice([None, rng.randint(-size - 1, size + 1)])  # noqa: E731
        return slice(bound(), bound(), rng.choice([None, 1, 2, 3]))

    for root in corpus.roots(case):
        ckpt = di.open(root)
        for key in ckpt.tensors.key:
            for _ in range(4):
                index = [part(size) for size in ckpt[key].shape][: rng.randint(0, 4)]
                index.insert(rng.randint(0, len(index)), None)
                assert corpus.same_bits(ckpt[key][tuple(index)], expected[key][tuple(index)])


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_world_size_and_totals(case):
    special = {"overwritten_by_fewer_ranks": 2, "hf_consolidated": None}
    for root in corpus.roots(case):
        ckpt = di.open(root)
        assert ckpt.world_size == special.get(case, corpus.truth(case)["world_size"])
        for frame in (ckpt.files, ckpt.ranks):
            assert frame["nbytes"].sum() == ckpt.shards.nbytes.sum()
            assert frame["items"].sum() == len(ckpt.shards) + len(ckpt.objects)
        assert ckpt.files["size"].sum() == sum(
            f.stat().st_size for f in root.iterdir() if f.is_file()
        )
        assert "parameters" in repr(ckpt) and "<table>" in ckpt._repr_html_()


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("megatron_0_12", "Megatron"),
        ("megatron_0_16", "Megatron"),
        ("lightning_fabric", "probably Lightning"),
        ("accelerate_fsdp2", "probably Accelerate"),
        ("torchtitan", "probably torchtitan"),
        ("torchrec", "probably TorchRec"),
        ("hf_sharded", "Hugging Face"),
        ("torch_1_13", "torch 1.13"),
        ("torch_2_0", "torch 2.0 to 2.3"),
        ("torch_2_3", "torch 2.0 to 2.3"),
        ("torch_2_6", "torch 2.4 to 2.7"),
        ("torch_2_9", "torch 2.9 or newer"),
    ],
)
def test_producer(case, words):
    assert words in di.open(corpus.roots(case)[0]).summary().to_dict()["producer"]


@pytest.mark.parametrize(
    ("case", "key", "role"),
    [
        ("fsdp2_adamw", "model.position", "model"),
        ("fsdp2_adamw", "optim.state.embed.weight.step", "optimizer"),
        ("fsdp2_adamw", "rng_rank0", "other"),
        ("fsdp2_adamw", "progress.tokens_seen", "other"),
        ("torchtitan", "position", "model"),
        ("torchtitan", "layers.0.up.bias", "model"),
        ("torchtitan", "train_state.tokens_seen", "other"),
        ("megatron_0_12", "decoder.layers.mlp.linear_fc1.weight", "model"),
        ("megatron_0_12", "optimizer.state.exp_avg.embedding.word_embeddings.weight", "optimizer"),
        ("torchrec", "model.sparse.embedding_bags.item.weight", "model"),
    ],
)
def test_roles(case, key, role):
    assert di.open(corpus.path(case)).tensors.set_index("key").role[key] == role


def test_side_files_are_listed_and_read():
    megatron = di.open(corpus.path("megatron_0_16"))
    assert megatron.side_files == ("common.pt", "metadata.json")
    assert set(megatron.files.query("kind == 'side'").file) == set(megatron.side_files)
    assert megatron.read("metadata.json")["sharded_backend"] == "torch_dist"
    assert megatron.read("metadata.json", raw=True).startswith(b"{")
    common = megatron.read("common.pt")
    assert common["iteration"] == 10
    assert common["args"].tensor_model_parallel_size == 2
    assert di.open(corpus.path("lightning_fabric")).read("meta.pt") == {"step": 2}


def test_state_dict_is_nested_as_saved():
    ckpt = di.open(corpus.path("single_process_zoo"))
    state = ckpt.state_dict()
    assert state["mixed_list"][1]["n"] == 1 and state["mixed_list"][3] == [1, 2]
    assert list(state["dotted.outer"]) == ["dotted.inner"]
    assert state["objects"]["dtype"] is torch.bfloat16
    assert ckpt.state_dict("mixed_list.2") == {"mixed_list": [None, None, "text"]}
    assert list(ckpt.state_dict("权重.a/b[0]", flat=True)) == ["权重.a/b[0]"]
