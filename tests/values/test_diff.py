import argparse
import io
import itertools
import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.formats import item_bytes
from tests import corpus
from tests.values.tiling import cut, grid, noise, rank_local, tiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")


def compared(folder, a, b, *args, parts=((2,), (3,)), **options):
    pair = (tiled(folder / n, {"w": t}, p) for n, t, p in zip("ab", (a, b), parts, strict=True))
    return di.diff(*pair, *args, **options).keys.iloc[0]


def statuses(result):
    return dict(zip(result.keys["key"], result.keys["status"], strict=True))


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_each_corpus_case_equals_its_truth_in_another_layout(tmp_path, case):
    expected = corpus.expected(case)
    for number, root in enumerate(corpus.roots(case)):
        ckpt = di.open(root)
        assert di.diff(ckpt, root).equal is True
        if keys := list(ckpt.tensors["key"]):
            truth = tiled(tmp_path / str(number), {key: expected[key] for key in keys}, (1, 2))
            result = di.diff(ckpt, truth, keys=keys)
            assert result.equal is True and result.shards.empty
            assert (result.keys["max_abs"] == 0).all()


LAYOUT = st.fixed_dictionaries(
    {
        "parts": st.tuples(*[st.integers(1, 3)] * 3),
        "transposed": st.booleans(),
        "zstd": st.booleans(),
    }
)


@settings(max_examples=40)
@given(st.lists(st.integers(3, 9), max_size=3), LAYOUT, LAYOUT, st.sampled_from([0.02, 0.3, 1]))
def test_any_two_layouts_against_torch(tmp_path_factory, tiny_blocks, shape, one, other, share):
    a = noise(*shape)
    b = torch.where(noise(*shape, seed=1).erf().abs() <= share, noise(*shape, seed=2), a)
    folder = tmp_path_factory.mktemp("layouts")
    result = di.diff(tiled(folder / "a", {"w": a}, **one), tiled(folder / "b", {"w": b}, **other))
    row, differs, x, y = result.keys.iloc[0], a != b, a.double().flatten(), b.double().flatten()
    sizes = (x - y).abs().max(), (x - y).norm() / x.norm(), x.dot(y) / x.norm() / y.norm()
    assert row[["max_abs", "rel_l2", "cosine"]].tolist() == pytest.approx(
        [*map(float, sizes)], 1e-9
    )
    assert row["differing"] == differs.sum() == result.shards["differing"].sum()
    assert row["first_index"] == min(map(tuple, differs.nonzero().tolist()), default=None)
    assert result.equal == (not differs.any())
    for shard in result.shards.itertuples():
        assert shard.differing == cut(differs, shard.offsets, shard.sizes).sum()
        assert grid(shape, one["parts"])[shard.rank_a][0] == shard.offsets_a
        assert grid(shape, other["parts"])[shard.rank_b][0] == shard.offsets_b


def test_large_float32_blocks_are_within_a_millionth_at_any_scale(tmp_path):
    x, y = noise(2**15), noise(2**15, seed=1)
    changes = {"drift": x + y / 1e4, "new": x + 3 * y, "shrunk": x / 1e5, "grown": (x + y) * 1e5}
    scales = (1, 1e-30, 1e-14, 1e17, 1e32)
    a = {f"{name} {scale}": x * scale for name in changes for scale in scales}
    b = {f"{name} {scale}": value * scale for name, value in changes.items() for scale in scales}
    for row in di.diff(tiled(tmp_path / "a", a), tiled(tmp_path / "b", b)).keys.itertuples():
        x, y = a[row.key].double(), b[row.key].double()
        sizes = (x - y).abs().max(), (x - y).norm() / x.norm(), x.dot(y) / x.norm() / y.norm()
        expected = pytest.approx([*map(float, sizes)], rel=1e-6, abs=0)
        assert [row.max_abs, row.rel_l2, row.cosine] == expected, row.key
        assert row.differing == (x != y).sum()


def test_large_shards_of_the_same_bytes_are_verified_and_count_in_the_norm(tmp_path):
    a = noise(3, 300_000)
    b = torch.cat([a[:2], a[2:] * 2])
    one, other = (tiled(tmp_path / n, {"w": t}, (3,)) for n, t in zip("ab", (a, b), strict=True))
    assert di.diff(one, one).equal
    expected = float(a[2].double().norm() / a.double().norm())
    assert di.diff(one, other).keys["rel_l2"].item() == pytest.approx(expected, rel=1e-6)
    flipped = testing.flip_bit(one, tmp_path / "flipped", "w")
    for pair in ((one, flipped), (flipped, one), (flipped, flipped)):
        assert statuses(di.diff(*pair)) == {"w": "unreadable"}


def test_a_large_tensor_with_two_rows_swapped(tmp_path):
    a = noise(64, 4096)
    row = compared(tmp_path, a, a[[1, 0, *range(2, 64)]])
    assert (row["status"], row["block_order"]) == ("reordered", (1, 0, 2))


def test_a_large_object_is_not_held_many_times(tmp_path):
    array = np.ones(64 * 2**20, np.uint8)
    ckpt = di.open(corpus.save({"buffer": array}, tmp_path))
    tracemalloc.start()
    try:
        assert di.diff(ckpt, ckpt).equal
        assert tracemalloc.get_traced_memory()[1] < array.nbytes
    finally:
        tracemalloc.stop()


def test_a_tiling_that_is_no_grid(tmp_path, tiny_blocks):
    pinwheel = [((0, 0), (3, 6)), ((0, 6), (6, 3)), ((6, 3), (3, 6)), ((3, 0), (6, 3))]
    a, b = noise(9, 9), noise(9, 9)
    b[4, 4] += 1
    one = tiled(tmp_path / "a", {"w": a}, boxes=[*pinwheel, ((3, 3), (3, 3))])
    result = di.diff(one, tiled(tmp_path / "b", {"w": b}, (1, 2)))
    assert result.shards[["rank_a", "rank_b", "first_index"]].values.tolist() == [[4, 1, (4, 4)]]
    assert result.keys["layout_changed"].item()


def test_many_rows_against_many_columns(tmp_path):
    a = {"same": noise(16, 16), "other": noise(16, 16)}
    b = {key: tensor.clone() for key, tensor in a.items()}
    b["other"][5, 14] = 0
    result = di.diff(tiled(tmp_path / "a", a, (8,)), tiled(tmp_path / "b", b, (1, 4)))
    assert statuses(result) == {"same": "equal", "other": "different"}
    assert result.shards[["rank_a", "rank_b", "offsets"]].values.tolist() == [[2, 3, (4, 12)]]


def test_each_compressed_item_is_decompressed_once(tmp_path, tiny_blocks):
    rows = tiled(tmp_path / "a", {"w": noise(24, 24)}, (2,), zstd=True)
    columns = tiled(tmp_path / "b", {"w": noise(24, 24)}, (1, 3), zstd=True)
    with mock.patch.object(item_bytes, "_decompress", wraps=item_bytes._decompress) as spy:
        assert di.diff(rows, columns).equal
    assert spy.call_count == 5


@pytest.mark.parametrize("layout", [{"parts": (1, 2)}, {"transposed": True}], ids=str)
def test_a_large_tensor_is_never_assembled(tmp_path, layout):
    state = {"w": torch.arange(2**25, dtype=torch.int32).view(2**13, -1)}
    a, b = tiled(tmp_path / "a", state), tiled(tmp_path / "b", state, **layout)
    tracemalloc.start()
    try:
        assert di.diff(a, b).equal
        assert tracemalloc.get_traced_memory()[1] < state["w"].nbytes * 0.6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "layout", [{"parts": (1, 3)}, {"parts": (2,), "transposed": True}], ids=str
)
def test_a_flipped_bit_is_damage_in_any_layout(tmp_path, tiny_blocks, layout):
    state = {"w": noise(12, 12), "v": noise(12, 12)}
    a = tiled(tmp_path / "a", state, (4,))
    b = testing.flip_bit(tiled(tmp_path / "sound", state, **layout), tmp_path / "b", "w", shard=1)
    for result in (di.diff(a, b), di.diff(b, a), di.diff(b, b)):
        assert statuses(result) == {"w": "unreadable", "v": "equal"}
        assert result.equal is False and repr(result).startswith("DAMAGED")
        assert "CRC" in result.keys["detail"][0] and math.isnan(result.keys["max_abs"][0])


def test_a_gap_is_not_equal_to_itself(tmp_path):
    holed = testing.drop_chunk(tiled(tmp_path / "a", {"w": noise(8)}, (4,)), tmp_path / "b", "w")
    assert statuses(di.diff(holed, holed)) == {"w": "unreadable"}


def test_keys_of_a_lost_metadata_file_are_not_called_removed(tmp_path):
    whole = rank_local(tmp_path / "a", [{"x": noise(2)}, {"y": noise(2)}])
    broken = testing.truncate_file(whole, tmp_path / "b", "__1.metadata")
    assert statuses(di.diff(whole, broken)) == {"x": "equal", "y": "unreadable"}
    assert di.diff(broken, broken).equal is None


def test_nans_infinities_and_zeros(tmp_path):
    odd = torch.tensor([math.nan, math.inf, 0.0, 3.0, 4.0, -math.inf])
    twin = torch.tensor([-math.nan, math.inf, -0.0, 3.0, 4.0, -math.inf])
    assert compared(tmp_path / "1", odd, twin)["status"] == "equal"
    twin[4] = 5
    row = compared(tmp_path / "2", odd, twin)
    assert (row["differing"], row["max_abs"], row["rel_l2"]) == (1, 1, pytest.approx(0.2))
    for number, value in enumerate([math.nan, -math.inf, 1.0]):
        twin[1] = value
        row = compared(tmp_path / f"3-{number}", odd, twin, 1, 1e30)
        assert (row["differing"], row["first_index"], row["max_abs"]) == (1, (1,), math.inf)


@pytest.mark.parametrize(("rtol", "atol"), [(0, 0.01), (0.02, 0), (0.01, 0.005), (0, 1)])
def test_tolerances_are_those_of_isclose(tmp_path, rtol, atol):
    a = noise(300).double()
    b = a + noise(300, seed=1) / 100
    row = compared(tmp_path, a, b, rtol, atol)
    assert row["differing"] == (~torch.isclose(a, b, rtol, atol)).sum()
    assert (row["status"] == "equal") == torch.allclose(a, b, rtol, atol)
    assert row["max_abs"] == (a - b).abs().max()


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_sizes_neither_overflow_nor_vanish(tmp_path, scale):
    a = noise(30).double() * scale
    row = compared(tmp_path, a, -3 * a)
    assert (row["rel_l2"], row["cosine"]) == pytest.approx((4, -1))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.float64])
def test_the_last_bit_of_a_long_integer(tmp_path, dtype):
    row = compared(tmp_path, torch.tensor([2**62 + 1] * 3), torch.tensor([2**62] * 3).to(dtype))
    assert (row["status"], row["differing"], row["max_abs"]) == ("different", 3, 1)


def test_complex_and_opaque_values(tmp_path):
    row = compared(tmp_path / "1", torch.tensor([1j, 2, 3]), torch.tensor([1j, 5 + 4j, 3]))
    assert (row["max_abs"], row["first_index"]) == (5, (1,))
    a, b = (torch.tensor([1, n, 3], dtype=torch.uint8).view(torch.bits8) for n in (1, 2))
    row = compared(tmp_path / "2", a, b, parts=((), ()))
    assert (row["status"], row["first_index"]) == ("different", (1,))


def test_another_dtype_still_compares_values(tmp_path):
    a = noise(30)
    assert compared(tmp_path / "1", a, a.double())["status"] == "dtype"
    assert compared(tmp_path / "2", a, a.double(), check_dtype=False)["status"] == "equal"
    row = compared(tmp_path / "3", a, a.bfloat16())
    assert (row["status"], row["max_abs"]) == ("different", (a - a.bfloat16()).abs().max())
    assert row["detail"] == "float32 → bfloat16."


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_cast_is_told_from_a_change(tmp_path, dtype):
    values = torch.cat(
        [noise(300), torch.tensor([0, -1e-30, math.nan, 1e9 * (dtype.itemsize > 1)])]
    )
    nudged, negated = values.clone(), values.clone()
    nudged[200] *= 1 + 2 * torch.finfo(dtype).eps
    negated[200] *= -1
    a = {"w": values, "step": 1}
    for pair in ((a, a | {"w": values.to(dtype)}), (a | {"w": values.to(dtype)}, a)):
        assert repr(di.diff(*pair)).startswith("DIFFERENT only by a cast")
    for other in (nudged, negated):
        assert not di.diff(a, a | {"w": other.to(dtype)}).keys["cast"].any()
    assert "only by" not in repr(di.diff(a, {"w": values.to(dtype), "step": 2}))


def test_a_suggested_rename_makes_them_equal():
    a = {f"net._orig_mod.layers.{n}.w": noise(4, seed=n) for n in range(3)} | {"x": noise(2)}
    b = {f"model.layers.{n}.w": noise(4, seed=n) for n in range(3)} | {"y": noise(2)}
    result = di.diff(a, b, rename={"x": "y"})
    assert repr(result).startswith("DIFFERENT in names") and "_orig_mod." in repr(result)
    assert di.diff(a, b, rename=result.suggested_rename).equal
    assert di.diff({"a.w": noise(2)}, {"b.w": noise(3)}).suggested_rename is None


def test_the_largest_change_of_each_role_is_printed():
    def state(weight, moment):
        model = {f"layers.{n}.weight": torch.full((4,), weight) for n in range(20)}
        return {"model": model, "optim": {"state": {"w": {"exp_avg_sq": torch.full((4,), moment)}}}}

    assert "exp_avg_sq" in repr(di.diff(state(1.0, 1e-6), state(1.01, 1.0)))


def test_keys_shapes_renames_and_metadata_only(tmp_path):
    one = {"module.w": noise(4), "old": 1, "wide": noise(4), "kind": 2}
    other = {"w": noise(4) + 1, "new": noise(2), "wide": noise(5), "kind": noise(1)}
    a, b = corpus.save(one, tmp_path / "a"), corpus.save(other, tmp_path / "b")
    rest = {"old": "removed", "wide": "shape", "kind": "different", "new": "added"}
    assert statuses(di.diff(a, b)) == {"module.w": "removed", "w": "added", **rest}
    assert statuses(di.diff(a, b, rename={"module.w": "w"})) == {"w": "different", **rest}
    options = {"rename": lambda key: key.removeprefix("module."), "metadata_only": True}
    (a / "__0_0.distcp").unlink()
    assert statuses(di.diff(a, b, **options)) == {"w": "unchecked", **rest}
    for keys in ("w", "module.*"):
        result = di.diff(a, b, keys=keys, **options)
        assert statuses(result) == {"w": "unchecked"} and result.equal is None
    with pytest.raises(di.CheckpointError, match="No key matches"):
        di.diff(a, b, keys="nothing")
    with pytest.raises(di.CheckpointError, match="rtol"):
        di.diff(a, b, math.nan)
    with pytest.raises(TypeError, match=r"\.equal"):
        bool(result)


def test_replicas_are_compared_rank_by_rank(tmp_path):
    states = [{"rng": noise(4, seed=rank), "cursor": rank} for rank in range(3)]
    a = rank_local(tmp_path / "a", states)
    assert di.diff(a, a).equal
    result = di.diff(a, rank_local(tmp_path / "b", [*states[:2], states[0]]))
    assert statuses(result) == {"rng": "different", "cursor": "different"}
    assert result.shards[["rank_a", "rank_b"]].values.tolist() == [[2, 2]]
    assert "rank 2: 2 → 0" in result.keys["detail"][1]


def cycle(value):
    loop = [value]
    loop.append(loop)
    return loop


OBJECTS = [
    ({"x": 1, "y": math.nan}, {"y": math.nan, "x": 1}, None),
    (cycle(1), cycle(2), "[0]: 1 → 2"),
    (argparse.Namespace(lr=0.1), argparse.Namespace(lr=0.2), "['lr']: 0.1 → 0.2"),
    (argparse.Namespace(a=1, b=2), argparse.Namespace(b=2, a=1), None),
    (noise(3, 3).t().contiguous().t(), noise(3, 3), None),
    (torch.tensor([1, 2]).bfloat16(), torch.tensor([1, 4]).bfloat16(), "1 of 2 values changed"),
    (torch.tensor(1.0), torch.tensor(2.0), "by up to 1"),
    (noise(2), noise(3), "float32 2 → float32 3"),
    (np.arange(4), np.arange(4) * 2, "3 of 4 values changed"),
    (np.array(["a"]), np.array(["b"]), "1 of 1 value changed"),
    (io.BytesIO(b"a"), io.BytesIO(b"b"), "b'a' → b'b'"),
    ([1], [1, 2], "a list of 1 → a list of 2"),
    ({"x": None}, {}, "None → nothing"),
    (True, 1, "True → 1"),
    ("\x1b[2J", "", r"\x1b"),
]


@pytest.mark.parametrize(("a", "b", "told"), OBJECTS)
def test_objects_are_compared_by_structure(tmp_path, a, b, told):
    folders = (corpus.save({"o": (v,)}, tmp_path / n) for n, v in zip("ab", (a, b), strict=True))
    (row,) = di.diff(*folders).keys.to_dict("records")
    assert row["status"] == ("different" if told else "equal")
    assert told is None or told in row["detail"]


def interleaved(parts, ranks, dim):
    """What `Shard(dim)` makes of a fused tensor, if each rank holds its slice of every part."""
    return torch.cat([p.chunk(ranks, dim)[r] for r in range(ranks) for p in parts], dim)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("heights", "sizes", "order"),
    [
        ((8, 8), (4, 4, 4, 4), (0, 2, 1, 3)),
        ((8, 8, 8), (4,) * 6, (0, 2, 4, 1, 3, 5)),
        ((16, 4, 4), (8, 8, 2, 2, 2, 2), (0, 2, 4, 1, 3, 5)),
    ],
)
def test_fused_blocks(tmp_path, tiny_blocks, heights, sizes, order, dim):
    parts = [noise(height, 6, seed=seed).movedim(0, dim) for seed, height in enumerate(heights)]
    a, b = torch.cat(parts, dim), interleaved(parts, 2, dim).double()
    row = compared(tmp_path, a, b, parts=((3,), (2, 2)))
    assert (row["status"], row["block_dim"]) == ("reordered", dim)
    assert (row["block_sizes"], row["block_order"]) == (sizes, order)
    assert "Same values, blocks reordered" in row["detail"]


def test_a_reported_order_rebuilds_b_even_with_equal_rows(tmp_path):
    a = torch.tensor([0.0, 0, 1, 1, 0, 0, 2, 3])
    for number, order in enumerate(itertools.permutations(range(4))):
        b = torch.cat([a.chunk(4)[block] for block in order])
        row = compared(tmp_path / str(number), a, b, parts=((), ()))
        assert row["status"] == ("equal" if a.equal(b) else "reordered")
        if not a.equal(b):
            assert torch.cat([a.split(row["block_sizes"])[i] for i in row["block_order"]]).equal(b)


def test_other_changes_that_keep_the_norm_are_no_reordering(tmp_path):
    a = noise(6, 6)
    for number, b in enumerate([-a, a.t(), a.flatten().roll(1).view(6, 6)]):
        assert compared(tmp_path / str(number), a, b)["status"] == "different"


def test_too_many_blocks_to_list(tmp_path):
    row = compared(tmp_path, noise(5000), noise(5000).flip(0))
    assert (row["status"], row["block_order"]) == ("reordered", None)


def test_stale_weights_are_pointed_out(tmp_path):
    first, later = (testing.healthy(tmp_path / str(step), step=step) for step in (1, 2))
    assert di.diff(first, later).unchanged_weights == []
    result = di.diff(first, testing.take_values(later, tmp_path / "stale", "model.*", first))
    assert result.unchanged_weights == di.open(first).keys("model.*")
    assert "weights did not change" in repr(result)


def test_keys_stay_text_in_both_reprs(tmp_path):
    a, b = (corpus.save({"<b>\x1b": noise(2, seed=n)}, tmp_path / str(n)) for n in (0, 1))
    result = di.diff(a, b)
    assert repr(result).startswith("DIFFERENT") and "\x1b" not in repr(result)
    assert "&lt;b&gt;" in result._repr_html_()
