import math
import statistics
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus
from tests.values.tiling import cut, noise, rank_local, tiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
NUMBERS = ["min", "max", "mean", "std", "norm"]
COUNTS = ["nan", "inf", "zeros", "denormals"]
NARROW = [
    getattr(torch, name)
    for name in dir(torch)
    if name.startswith("float8_") or name in ("float16", "bfloat16")
]


def assert_agrees_with_torch(row, tensor):
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).flatten()
    finite = wide[wide.isfinite()].abs() if wide.is_complex() else wide[wide.isfinite()]
    expected = [math.nan] * 5
    if len(finite):
        expected = [float(getattr(finite, name)()) for name in NUMBERS]
    scale = float(finite.abs().max()) if len(finite) else 0
    assert [row[name] for name in NUMBERS] == pytest.approx(
        expected, rel=1e-11 if tensor.numel() < 2**14 else 1e-6, abs=1e-14 * scale, nan_ok=True
    )
    masks = wide.isnan(), wide.isinf() & ~wide.isnan(), wide == 0
    assert [row[name] for name in COUNTS[:3]] == [int(mask.sum()) for mask in masks]
    if tensor.is_floating_point():
        small = (wide != 0) & (wide.abs() < torch.finfo(tensor.dtype).smallest_normal)
        assert row["denormals"] == small.sum()


def only_row(folder, tensor, *args, **options):
    return tiled(folder / "ckpt", {"w": tensor}, *args, **options).stats().iloc[0]


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_the_corpus_by_tensor_and_by_shard(case):
    expected, seen = corpus.expected(case), set()
    for root in corpus.roots(case):
        ckpt = di.open(root)
        for row in ckpt.stats().to_dict("records"):
            assert_agrees_with_torch(row, expected[row["key"]])
            seen.add(row["key"])
        shards, columns = ckpt.stats(by="shard"), ["key", "rank", "offsets", "sizes", "file"]
        pd.testing.assert_frame_equal(shards[columns], ckpt.shards[columns])
        for row in shards.to_dict("records"):
            assert_agrees_with_torch(row, cut(expected[row["key"]], row["offsets"], row["sizes"]))
    assert seen == set(corpus.truth(case)["tensors"])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_bit_pattern_of_the_narrow_floats(tmp_path, dtype):
    codes = torch.arange(256**dtype.itemsize).to((torch.uint8, torch.int16)[dtype.itemsize - 1])
    values = codes.view(dtype)
    assert_agrees_with_torch(only_row(tmp_path, values, (3,)), values)
    singles = values[:: len(values) // 64 + 1]
    shards = tiled(tmp_path / "singles", {"w": singles}, (len(singles),)).stats(by="shard")
    expected = singles.double().nan_to_num(math.nan, math.nan, math.nan).tolist()
    assert shards["mean"].tolist() == pytest.approx(expected, rel=0, abs=0, nan_ok=True)


EXTREMES = {
    "large mean": 1e15 + noise(500).double(),
    "large mean in float32": 1e6 + noise(500),
    "constant": torch.full((500,), 0.1),
    "huge float32": noise(500) * 5e37,
    "huge float64": noise(500).double() * 1e306,
    "tiny float64": noise(500).double() * 1e-300,
    "denormal float64": noise(500).double() * 1e-310,
    "mixed sizes": torch.tensor([1e-300] * 40 + [1e300] * 40, dtype=torch.float64),
    "top of int64": 2**63 - 1 - torch.arange(500) % 7,
    "all of int64": torch.tensor([-(2**63), 2**63 - 1, 2**62, 1] * 20),
    "top of uint64": torch.tensor([2**64 - 1 - i % 5 for i in range(99)], dtype=torch.uint64),
    "int8": torch.tensor([-128, 127, -128] * 30, dtype=torch.int8),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_extremes_against_exact_arithmetic(tmp_path, tiny_blocks, name):
    values = EXTREMES[name].tolist()
    exact = min(values), max(values), statistics.mean(values), statistics.stdev(values)
    row = only_row(tmp_path, EXTREMES[name], (3,))
    assert row[NUMBERS].tolist() == pytest.approx([*exact, math.hypot(*values)], rel=1e-12, abs=0)


LARGE = {
    "ordinary": noise(2**15),
    "positive": noise(2**15).abs() + 1,
    "large mean": 1e6 + noise(2**15),
    "constant": torch.full((2**15,), 0.1),
    "two values": noise(2**15).sign() * 0.1,
    "one outlier": torch.cat([torch.tensor([4e3]), torch.ones(2**15)]),
    "cancelling": torch.cat([noise(2**14) * 1e6, torch.ones(1), noise(2**14) * -1e6]),
    **{f"times {scale}": noise(2**15) * scale for scale in (1e-42, 1e-22, 1e-16, 1e15, 1e19, 5e37)},
}


def test_large_float32_blocks_are_within_a_millionth_at_any_scale(tmp_path):
    found = tiled(tmp_path / "ckpt", LARGE).stats().set_index("key")
    for key, values in LARGE.items():
        expected = [float(getattr(values.double(), name)()) for name in NUMBERS]
        assert found.loc[key, NUMBERS].tolist() == pytest.approx(expected, rel=1e-6, abs=0), key


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
def test_complex_numbers_count_by_magnitude(tmp_path, dtype):
    denormal = torch.finfo(dtype).smallest_normal / 2
    values = [3 + 4j, 0j, complex(math.inf, 1), complex(math.inf, math.nan), denormal * 1j]
    row = only_row(tmp_path, torch.tensor(values, dtype=torch.complex128).to(dtype))
    assert (row["min"], row["max"], row["first_bad"]) == (0, 5, (2,))
    assert row[COUNTS].tolist() == [1, 1, 1, 1]


def test_a_tensor_of_many_pieces(tmp_path):
    values = noise(700, 1001).bfloat16()
    assert_agrees_with_torch(only_row(tmp_path, values), values)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("parts", [(), (2, 3), (1, 4)])
def test_the_first_bad_value_is_first_in_row_major_order(tmp_path, tiny_blocks, parts, transposed):
    values = noise(12, 24)
    values[3, 23], values[4, 0], values[5, 17] = math.nan, math.nan, -math.inf
    ckpt = tiled(tmp_path / "ckpt", {"w": values}, parts, transposed=transposed)
    row = ckpt.stats().iloc[0]
    rank = parts[1] - 1 if parts else 0
    assert (row["status"], row["first_bad"], row["rank"]) == ("nan", (3, 23), rank)
    assert row["file"] == f"__{rank}_0.distcp"
    assert cut(values, row["offsets"], row["sizes"]).isnan().any()
    assert_agrees_with_torch(row, values)


def test_dead_shards_are_traced_but_zero_tensors_are_ordinary(tmp_path):
    state = {"dead": noise(8, 4), "faint": noise(8, 4), "bias": -torch.zeros(8), "fine": noise(8)}
    state["dead"][4:6], state["faint"][6:], state["faint"][6, 0] = 0, 1e-41, 0
    state["fine"][0] = 1e-41
    ckpt = tiled(tmp_path / "ckpt", state, (4,))
    found = ckpt.stats()
    assert found["status"].tolist() == ["zero-shard", "denormal", "zero", "ok"]
    assert found["first_bad"].tolist() == [(4, 0), (6, 1), None, None]
    assert found["rank"].tolist() == [2, 3, pd.NA, pd.NA]
    assert ckpt.stats("dead", "shard")["status"].tolist() == ["ok", "ok", "zero-shard", "ok"]


def test_replicas_count_once_and_hide_no_nan(tmp_path):
    states = [{"same": torch.ones(4), "own": noise(4, seed=r), "bad": noise(4)} for r in range(3)]
    states[2]["bad"][1] = math.nan
    ckpt = rank_local(tmp_path / "ckpt", states)
    found = ckpt.stats().set_index("key")
    assert found["status"].to_dict() == {"same": "ok", "own": "copies-differ", "bad": "nan"}
    assert (found.loc["same", "norm"], found.loc["bad", "nan"], found.loc["bad", "rank"]) == (
        2,
        1,
        2,
    )
    assert ckpt.stats("same", by="shard")["replica"].tolist() == [False, True, True]


DAMAGE = {
    "checksum": lambda source, dest: testing.flip_bit(source, dest, "a", shard=1),
    "gap": lambda source, dest: testing.drop_chunk(source, dest, "a", shard=1),
    "no storage": lambda source, dest: testing.drop_storage_entry(source, dest, "a", shard=1),
    "overlap": lambda source, dest: testing.change_chunk(
        source, dest, "a", shard=1, offsets=(1, 0)
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_gives_no_numbers_and_stops_nothing(tmp_path, damage):
    sound = tiled(tmp_path / "sound", {"a": noise(8, 4), "b": noise(8, 4)}, (4,))
    ckpt = di.open(DAMAGE[damage](sound, tmp_path / "broken"))
    broken, other = (row for _, row in ckpt.stats().iterrows())
    assert broken["status"] == "damaged" and "'a'" in broken["detail"]
    assert broken[NUMBERS + COUNTS].isna().all()
    assert other["norm"] == sound.stats("b")["norm"].item()
    assert ckpt.stats("a", by="shard")["norm"].notna().sum() >= 3


def test_packed_dtypes_are_unsupported_and_not_damaged(tmp_path):
    row = only_row(tmp_path, torch.ones(4, dtype=torch.uint8).view(torch.bits8))
    assert row["status"] == "unsupported" and row[NUMBERS].isna().all()


def test_any_executor_gives_the_same_frame():
    with ThreadPoolExecutor(1) as pool:
        pd.testing.assert_frame_equal(di.sample().stats(executor=pool), di.sample().stats())


def test_no_tensors_gives_an_empty_frame_with_the_same_dtypes(tmp_path):
    empty = di.open(corpus.save({"step": 1}, tmp_path))
    for by in ("tensor", "shard"):
        assert empty.stats(by=by).empty
        assert empty.stats(by=by).dtypes.equals(di.sample().stats("*embed.weight", by).dtypes)
    with pytest.raises(di.CheckpointError, match="only objects"):
        empty.stats("step")
    with pytest.raises(di.CheckpointError, match="'tensor' or 'shard'"):
        empty.stats(by="rank")
