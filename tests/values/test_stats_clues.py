"""Values that look wrong and are not, and the other way round."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.formats.padding import Padding
from dcp_inspect.geometry.boxes import Boxes
from tests import corpus

MEGATRON = corpus.DATA / "formats" / "megatron_buckets"
BUCKET = (
    "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"
    ".bucket_idx_0.param"
)


def test_the_padding_of_megatrons_buckets_is_not_counted():
    checkpoint = di.open(MEGATRON)
    values = checkpoint.read(BUCKET)
    assert values.isnan().sum() == 152
    stats = checkpoint.stats().set_index("key")
    assert set(stats.status) <= {"ok", "zero"}
    assert stats.norm[BUCKET] == pytest.approx(values[~values.isnan()].norm().item())
    shards = checkpoint.stats([BUCKET], by="shard")
    assert shards.offsets[shards.status == "padding"].tolist() == [(132,), (204,), (364,), (492,)]


@pytest.mark.parametrize("position", [0, 131, 192, 363, 523])
def test_a_nan_in_a_parameter_of_a_bucket_is_a_fault(tmp_path, position):
    path = testing.set_values(MEGATRON, tmp_path / "bad", BUCKET, float("nan"), position)
    (row,) = di.open(path).stats([BUCKET]).itertuples()
    assert (row.status, row.nan, row.first_bad) == ("nan", 1, (position,))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 16])
def test_no_piece_of_a_parameter_is_taken_for_padding(ranks):
    random, missed, gaps = np.random.default_rng(ranks), 0, 0
    for _ in range(100):
        sizes = random.integers(1, 60, 12) * 8
        starts = np.cumsum([0, *(-(-sizes // 64) * 64)])[:-1]
        total = starts[-1] + sizes[-1]
        part = -(-total // 128) * 128 // ranks
        cuts = np.unique([*starts, *(starts + sizes), *range(0, total, part)])
        owner = starts.searchsorted(cuts[:-1], "right") - 1
        truth = set(np.flatnonzero(cuts[:-1] >= (starts + sizes)[owner]).tolist())
        chunks = Boxes(cuts[:-1, None], np.diff(cuts)[:, None])
        bucket = TensorEntry(BUCKET, (total,), "float32", chunks, 0)
        model = {f"w{n}": SimpleNamespace(chunks=Boxes.whole((n,))) for n in sizes.tolist()}
        found = Padding(SimpleNamespace(tensors=model, rank=cuts[:-1] // part)).chunks(bucket)
        assert found <= truth
        missed, gaps = missed + len(truth - found), gaps + len(truth)
    assert missed <= gaps * (0.01 if ranks > 2 else 0)


def test_a_dense_tensor_that_ends_in_zeros(tmp_path):
    dense = torch.rand(1200, 1000, generator=torch.Generator().manual_seed(0)) + 1
    cut, padded, sparse = dense.clone(), dense.clone(), dense * (dense > 1.5)
    cut.view(-1)[700_123:] = padded[-2:] = sparse[700:] = 0
    state = {"cut": cut, "padded": padded, "sparse": sparse, "ids": cut.long()}
    state |= {"mask": torch.ones(99, 99).triu(), "small": cut[700, :150]}
    stats = di.open(testing.healthy(tmp_path / "saved", state, ranks=1)).stats().set_index("key")
    assert stats.status[stats.status != "ok"].to_dict() == {"cut": "zero-tail"}
    assert stats.first_bad["cut"] == (700, 123)
    assert "last 499,877 of 1,200,000" in stats.detail["cut"]
