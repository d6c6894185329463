"""Values against torch's own, for what the corpus lacks."""

import collections
import datetime
import io
import pickle
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_inspect as di
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.pickle.unpickle import loads
from dcp_inspect.storage.store import LocalStore
from dcp_inspect.values import scanning
from tests import corpus
from tests.reading.crafting import archive, edited_metadata, with_item

# DCP cannot save the others.
PLAIN_DTYPES = sorted(
    name
    for name in dtypes.NAMES
    if hasattr(torch, name) and not re.match(r"q|bits|u?int\d$(?<!8)", name)
)


@pytest.fixture
def requested(monkeypatch):
    """Every (start, length) that is asked of a local file."""
    ranges, read_ranges, read_into = [], LocalStore.read_ranges, LocalStore.read_into

    def spy_ranges(self, name, wanted):
        ranges.extend(wanted)
        return read_ranges(self, name, wanted)

    def spy_into(self, name, start, buffer):
        ranges.append((start, len(buffer)))
        return read_into(self, name, start, buffer)

    monkeypatch.setattr(LocalStore, "read_ranges", spy_ranges)
    monkeypatch.setattr(LocalStore, "read_into", spy_into)
    return ranges


def saved_item(folder, tensor):
    """Store `tensor` just as torch.save does, with its strides, offset and flags."""
    stream = io.BytesIO()
    torch.save(tensor, stream)
    blank = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return di.open(with_item(folder, stream.getvalue(), value=blank))


@pytest.mark.parametrize("name", PLAIN_DTYPES)
def test_every_dtype_is_bit_exact(tmp_path, name):
    dtype = getattr(torch, name)
    assert dtypes.item_size(name) == dtype.itemsize
    raw = torch.randint(2 if name == "bool" else 256, (6, 4 * dtype.itemsize), dtype=torch.uint8)
    ckpt = di.open(corpus.save({"w": raw.view(dtype)}, tmp_path))
    assert ckpt.read("w").dtype == dtype
    assert torch.equal(ckpt.read("w").view(torch.uint8), raw)
    assert torch.equal(ckpt["w"][1::2, :2].view(torch.uint8), raw[1::2, : 2 * dtype.itemsize])


@settings(max_examples=60)
@given(st.data())
def test_any_strides_and_any_slice(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), max_size=3))
    strides = [data.draw(st.sampled_from([0, 1, 2, 9, 81, 1500])) for _ in shape]
    tensor = torch.randn(40_000).as_strided(shape, strides, data.draw(st.integers(0, 5)))
    if data.draw(st.booleans()):
        order = data.draw(st.permutations(range(len(shape))))
        tensor = tensor.clone(memory_format=torch.contiguous_format).permute(order)
    ckpt = saved_item(tmp_path_factory.mktemp("strides"), tensor)
    steps = st.integers(1, 3)
    index = tuple(slice(data.draw(st.integers(0, n)), None, data.draw(steps)) for n in tensor.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "block_bytes", data.draw(st.sampled_from([16, 100, 2**20])))
        assert corpus.same_bits(ckpt.read("item"), tensor)
        assert corpus.same_bits(ckpt["item"][index], tensor[index])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_lazy_conjugate_and_negative_flags(tmp_path, dtype):
    conjugate = torch.randn(3, 4, dtype=dtype).conj()
    for number, tensor in enumerate((conjugate, conjugate.imag, conjugate.t())):
        ckpt = saved_item(tmp_path / str(number), tensor)
        assert torch.equal(ckpt.read("item"), tensor)
        assert torch.equal(ckpt["item"][1:, 1], tensor[1:, 1])


def test_an_archive_from_a_big_endian_machine(tmp_path):
    weights, stream = torch.randn(5), io.BytesIO()
    torch.save(weights, stream)
    pickled = zipfile.ZipFile(stream).read("archive/data.pkl")
    records = {"byteorder": "big", "data/0": weights.numpy().byteswap().tobytes()}
    folder = with_item(tmp_path, archive(pickled, **records), value=weights)
    assert torch.equal(di.open(folder).read("item"), weights)


def test_items_saved_without_checksums_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        corpus.save({"w": torch.arange(5), "step": 3}, tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    state = di.open(tmp_path).state_dict()
    assert (state["w"].tolist(), state["step"]) == ([0, 1, 2, 3, 4], 3)


def test_reads_stay_inside_the_item_and_an_unverified_row_reads_kilobytes(tmp_path, requested):
    state = {"before": torch.ones(3), "w": torch.randn(2000, 500), "after": torch.ones(3)}
    ckpt = di.open(corpus.save(state, tmp_path))
    item = ckpt.shards.set_index("key").loc["w"]
    requested.clear()
    assert torch.equal(ckpt.get_slice("w", verify=False)[1234], state["w"][1234])
    assert sum(length for _, length in requested) < 5000
    assert torch.equal(ckpt.read("w"), state["w"])
    end = item.file_offset + item.file_length
    assert all(item.file_offset <= start and start + n <= end for start, n in requested)


def test_neighbouring_small_items_are_read_together(tmp_path, requested):
    state = {f"w{n}": torch.randn(7) for n in range(100)}
    ckpt = di.open(corpus.save(state, tmp_path))
    requested.clear()
    assert all(torch.equal(value, state[key]) for key, value in ckpt.state_dict().items())
    assert len(requested) == 1


def test_large_reads_on_threads_give_the_same(monkeypatch):
    monkeypatch.setattr(scanning, "BATCH_BYTES", 64)
    values = di.open(corpus.path("fsdp2_tp_2x2")).state_dict(flat=True)
    assert all(corpus.same_bits(values[k], v) for k, v in corpus.expected("fsdp2_tp_2x2").items())


def test_an_item_declared_shorter_than_it_is_raises(tmp_path):
    folder = corpus.save({"w": torch.randn(1000)}, tmp_path)
    with edited_metadata(folder) as metadata:
        next(iter(metadata.storage_data.values())).length -= 100
    with pytest.raises(di.CheckpointError, match="does not end where the metadata says"):
        di.open(folder).read("w")


def test_a_hole_is_an_error_and_the_rest_still_reads(tmp_path):
    folder = corpus.copy("thread_count_2", tmp_path)
    with edited_metadata(folder) as metadata:
        entry = metadata.state_dict_metadata["rows"]
        entry.chunks = [chunk for chunk in entry.chunks if chunk.offsets[0] == 0]
    ckpt = di.open(folder)
    with pytest.raises(di.CheckpointError, match=r"no chunk covers \[5:10, 0:4\]"):
        ckpt.read("rows")
    with pytest.raises(di.CheckpointError, match=r"no chunk covers \[6:9, 1:2\]"):
        ckpt["rows"][::2, 1]
    assert torch.equal(ckpt["rows"][:5], corpus.expected("thread_count_2")["rows"][:5])


def test_a_damaged_safetensors_shard_does_not_shrink_a_tensor(tmp_path):
    folder = corpus.copy("hf_sharded", tmp_path)
    (folder / "shard-00003-model-00001-of-00001.safetensors").write_bytes(b"")
    ckpt = di.open(folder)
    with pytest.raises(di.CheckpointError, match="may be larger"):
        ckpt.read("rows")
    assert torch.equal(ckpt["rows"][:8], corpus.expected("hf_sharded")["rows"][:8])
    assert "cannot be read" in repr(ckpt)


def test_a_key_whose_safetensors_file_is_gone_is_lost_not_unknown(tmp_path):
    folder = corpus.copy("hf_consolidated", tmp_path)
    (folder / "model-00002-of-00002.safetensors").unlink()
    ckpt = di.open(folder)
    assert torch.equal(ckpt.read("rows"), corpus.expected("hf_consolidated")["rows"])
    for attempt in (lambda: ckpt.read("cols"), ckpt.state_dict):
        with pytest.raises(di.CheckpointError, match=r"is lost: .*00002.* is missing"):
            attempt()


def test_rank_local_copies_that_differ_need_a_rank(tmp_path):
    for rank in range(2):
        state = {"seed": rank, "rng": torch.full((3,), rank), "own": torch.ones(rank + 1), "n": 5}
        part = corpus.save(state, tmp_path / str(rank))
        with edited_metadata(part) as metadata:
            for info in metadata.storage_data.values():
                info.relative_path = f"__{rank}_0.distcp"
        (part / ".metadata").rename(tmp_path / f"__{rank}.metadata")
        (part / "__0_0.distcp").rename(tmp_path / f"__{rank}_0.distcp")
    ckpt = di.open(tmp_path)
    assert ckpt.read("n") == 5
    for key in ("seed", "rng", "own"):
        with pytest.raises(di.CheckpointError, match="rank="):
            ckpt.read(key)
    state = ckpt.state_dict(rank=1)
    assert (state["seed"], state["rng"].tolist(), state["own"].tolist()) == (1, [1, 1, 1], [1, 1])


def test_well_known_values_come_back_as_themselves(tmp_path):
    values = (
        {1, 2},
        frozenset("a"),
        b"",
        bytearray(b"\xff"),
        1 + 2j,
        2**100,
        range(3),
        slice(1, None),
        collections.Counter("aab"),
        collections.OrderedDict(a=1),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], 5),
        datetime.datetime(2024, 5, 6, tzinfo=datetime.UTC),
        datetime.timedelta(seconds=5),
        Path("a/b"),
        torch.Size([2, 3]),
        torch.device("cuda", 1),
        {torch.float16: (1, None)},
        np.float32(1.5),
        random.Random(0).getstate(),
    )
    arrays = (np.random.RandomState(0).get_state()[1], np.asfortranarray(np.eye(2, 3)))
    ckpt = di.open(corpus.save({"values": values, "arrays": arrays}, tmp_path))
    assert [(type(v), v) for v in ckpt.read("values")] == [(type(v), v) for v in values]
    for read, saved in zip(ckpt.read("arrays"), arrays, strict=True):
        np.testing.assert_array_equal(read, saved, strict=True)


def test_a_value_that_contains_itself(tmp_path):
    loop = [1]
    loop.append(loop)
    (read,) = di.open(corpus.save({"loop": (loop,)}, tmp_path)).read("loop")
    assert read[0] == 1 and read[1] is read


def test_a_bare_pickle_and_raw_bytes(tmp_path):
    assert di.open(with_item(tmp_path / "a", pickle.dumps({"a": 1}))).read("item") == {"a": 1}
    ckpt = di.open(with_item(tmp_path / "b", b"a planner's own bytes"))
    assert ckpt.read("item", raw=True) == b"a planner's own bytes"


def test_an_unknown_transform_is_named(tmp_path):
    ckpt = di.open(with_item(tmp_path, b"secret", ["stream.aes/1"]))
    with pytest.raises(di.CheckpointError, match=r"stream\.aes/1"):
        ckpt.read("item")


_ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.recursive(
        _ATOMS,
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_ATOMS, inner),
        max_leaves=12,
    ),
    st.integers(2, 5),
)
def test_the_interpreter_agrees_with_pickle(value, protocol):
    assert loads(pickle.dumps([value, value], protocol)) == [value, value]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (10, "outside dimension 0"),
        ((0, 0, 0), "2 dimensions"),
        (slice(None, None, -1), "positive"),
        ([0, 1], "only integers"),
        (True, "only integers"),
    ],
)
def test_a_bad_index_says_why(index, words):
    with pytest.raises(IndexError, match=words) as caught:
        di.open(corpus.path("zstd"))["rows"][index]
    assert isinstance(caught.value, di.CheckpointError)


def test_read_equals_dcp_load_on_the_sample():
    ckpt = di.sample()
    read = ckpt.state_dict(list(ckpt.tensors.key), flat=True)
    target = {key: torch.zeros_like(value) for key, value in read.items()}
    dcp.load(target, checkpoint_id=ckpt.path)
    assert all(torch.equal(read[key], target[key]) for key in read)
    assert sum(ckpt.files["size"]) < 1_000_000
