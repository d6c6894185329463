"""Load plans against the plans that torch makes, and the bytes that it reads."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

import dcp_inspect as di
from benchmarks.plan_load import fake_rank, torch_plan
from dcp_inspect.catalog.load_plan.report import plan_load
from dcp_inspect.display.figure import new_figure
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.reads import transfers
from tests import corpus, versions
from tests.geometry.oracle import index_of, row_major, saved, torch_boxes, torch_placement
from tests.plots.scenery import label_faults

R, S0, S1 = "Replicate()", "Shard(0)", "Shard(1)"


@pytest.mark.parametrize(
    ("case", "ranks", "placements"),
    [
        ("fsdp2_tp_2x2", row_major(3), (S0,)),
        ("lightning_fabric", row_major(3, 2), ("StridedShard(0, 2)", S0)),
        ("uneven_and_empty", row_major(2, 3), (S1, S0)),
        ("dtensor_2x3", np.array([[3, 1], [0, 2]]), (R, S1)),
        ("megatron_0_16", row_major(2, 2), (S1, S1)),
        ("sharded_tensor_enumerable", row_major(5), (S1,)),
        ("zstd", row_major(3), (S0,)),
    ],
)
def test_the_plan_equals_torchs_on_the_fake_process_group(case, ranks, placements):
    if "Strided" in placements[0]:
        versions.skip_on_torch_2_6("cannot cut uneven strided shards")
    ckpt = di.open(corpus.path(case))
    keys = [key for key, shape in ckpt.tensors[["key", "shape"]].to_numpy() if len(shape) > 1]
    objects = [torch_placement(placement) for placement in placements]
    plan = ckpt.plan_load(ranks, objects, keys=keys)
    metadata = torch_metadata(case)
    rows, traffic = [], Counter()
    for rank in range(ranks.size):
        with fake_rank(rank, ranks.size):
            items = torch_plan(metadata, keys, ranks, objects).items
        for key in keys:
            own = [item for item in items if item.dest_index.fqn == key]
            stored = [metadata.storage_data[item.storage_index] for item in own]
            width = metadata.state_dict_metadata[key].properties.dtype.itemsize
            needed = sum(item.lengths.numel() for item in own) * width
            files = {info.relative_path for info in stored}
            rows.append((rank, key, needed, sum(info.length for info in stored), len(own), files))
            for info in stored:
                traffic[int(info.relative_path.split("_")[2]), rank] += info.length
    ours = plan.assign(files=plan.files.map(set)).drop(columns="chunk_bytes")
    assert list(ours.itertuples(index=False, name=None)) == rows
    assert {(saving, loading): n for saving, loading, n in plan.traffic().to_numpy()} == traffic
    assert not dist.is_initialized()


def torch_metadata(case):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("megatron"):
                return md.Metadata
            return super().find_class(module, name)

    with (corpus.path(case) / ".metadata").open("rb") as stream:
        return Unpickler(stream).load()


PAIRS = st.tuples(st.integers(0, 7), st.integers(0, 7))
PLACEMENTS = st.sampled_from([R, S0, S1, "StridedShard(0, 2)", "StridedShard(1, 3)"])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(PAIRS, PAIRS), max_size=6, unique_by=lambda box: box[0]),
    st.lists(st.tuples(st.integers(1, 3), PLACEMENTS), min_size=1, max_size=3),
)
def test_any_chunks_are_read_as_torch_would(boxes, axes):
    shape, (mesh_shape, placements) = (14, 15), zip(*axes, strict=True)
    index = index_of({"w": (shape, [(*box, rank) for rank, box in enumerate(boxes)])}, 6)
    chunks = [md.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
    stored = md.TensorStorageMetadata(md.TensorProperties(torch.float32), shape, chunks)
    plan = plan_load(index, mesh_shape, placements)
    for row, box in zip(plan.itertuples(), torch_boxes(shape, mesh_shape, placements), strict=True):
        local = [md.ChunkStorageMetadata(*map(torch.Size, box))]
        read = [i.storage_index.index for i in create_read_items_for_chunk_list("w", stored, local)]
        assert row.files == tuple(f"__{rank}_0.distcp" for rank in sorted(read))
        assert row.reads == len(read)
        assert row.chunk_bytes == sum(4 * chunks[number].sizes.numel() for number in read)


def test_tensors_that_are_cut_alike_keep_their_own_sizes_and_files():
    tensors = {f"w{n}": ((4 * n, 6), row_major(2, 2), (R, S0)) for n in (1, 2, 3)}
    index = saved(tensors | {"again": tensors["w3"]}, 4)
    whole = plan_load(index, 3, S1)
    for key in index.tensors:
        alone = plan_load(index, 3, S1, keys=key)
        assert whole[whole.key == key].to_numpy().tolist() == alone.to_numpy().tolist()
    assert whole.files.nunique() > 1
    assert whole.traffic().bytes_read.sum() == whole.bytes_read.sum()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_real_load_decodes_a_whole_chunk_for_each_read(monkeypatch):
    folder, decoded, load = corpus.path("dtensor_2x3"), [], torch.load

    def counting_load(stream, **options):
        decoded.append(stream.len)
        return load(stream, **options)

    monkeypatch.setattr(torch, "load", counting_load)
    dcp.load(corpus.expected("dtensor_2x3"), checkpoint_id=folder)
    summary = di.open(folder).plan_load(1, R).summary()
    assert (summary.reads, summary.bytes_read) == (len(decoded), sum(decoded))


def test_the_summary_gives_amplification_and_imbalance():
    index = saved({"w": ((400, 300), row_major(4), (S0,))}, 4)
    chunk = 100 * 300 * 4 + 1000
    across = plan_load(index, 3, S1).summary()
    assert (across.amplification, across.imbalance) == (12 * chunk / 480_000, 1)
    uneven = plan_load(index, 5, S0).summary()
    assert (uneven.reads, uneven.imbalance) == (8, 2 / (8 / 5))
    assert "1.25× the mean (rank 1" in repr(uneven)
    assert uneven.warnings == ()


def test_hugging_face_files_are_read_in_part():
    plan = di.open(corpus.path("hf_sharded")).plan_load(2, {"rows": S1}, keys="rows")
    assert plan.bytes_read.tolist() == plan.bytes_needed.tolist()
    assert plan.chunk_bytes.sum() > plan.bytes_read.sum() == plan.traffic().bytes_read.sum()


def test_loads_that_would_go_wrong_are_warned_of(tmp_path):
    def warnings(plan):
        return " ".join(plan.summary().warnings)

    holed = index_of({"w": ((8,), [((0,), (4,), 0)])}, 1)
    assert "No chunk covers parts of 'w'" in warnings(plan_load(holed, 2, S0))
    assert "silently loads wrong" in warnings(plan_load(holed, 2, "StridedShard(0, 2)"))
    for case, words in (("rank_local", "rank-local"), ("safetensors_format", "cannot read")):
        assert words in warnings(di.open(corpus.path(case)).plan_load(2, S0))
    folder = corpus.copy("dtensor_2x3", tmp_path)
    (folder / "__4_0.distcp").unlink()
    assert "is missing" in repr(di.open(folder).plan_load(2, S0))


def test_the_plan_behaves_as_a_dataframe():
    plan = di.open(corpus.path("fsdp2_adamw")).plan_load({"dp": 2}, {"model.*": S0, "*": R})
    assert isinstance(plan, pd.DataFrame)
    assert list(plan.columns[:5]) == ["rank", "key", "bytes_needed", "bytes_read", "reads"]
    assert [str(dtype) for dtype in plan.dtypes[:3]] == ["Int64", "object", "int64"]
    total = plan.summary().bytes_read
    assert plan.groupby("rank").bytes_read.sum().sum() == total
    for derived in (plan[plan["rank"] == 0], plan.copy(), pickle.loads(pickle.dumps(plan))):
        assert type(derived) is pd.DataFrame
    plan.loc[:, "bytes_read"] = 0
    assert plan.summary().bytes_read == total


def test_a_checkpoint_without_tensors_has_an_empty_plan():
    plan = plan_load(index_of({}, 1), 4, S0)
    assert (len(plan), len(plan.traffic()), str(plan.reads.dtype)) == (0, 0, "int64")
    assert "0 tensors" in repr(plan)


def test_a_plan_past_the_limit_is_refused():
    index = index_of({f"w{n}": ((), [((), (), 0)]) for n in range(200)}, 1)
    with pytest.raises(di.CheckpointError, match="keys="):
        plan_load(index, 2**20, R)


def texts(figure):
    assert label_faults(figure) == []
    return [text.get_text() for ax in figure.axes for text in ax.texts]


def test_the_layout_plot_names_writers_and_loaders():
    plan = plan_load(saved({"$w$": ((8, 6), row_major(4), (S0,))}, 4), (2, 2), (R, S1))
    shown = texts(plan.plot_layout("$w$"))
    assert {"$w$", "rank 0", "rank 3", "ranks 0, 2", "ranks 1, 3"} <= set(shown)
    assert any("16 reads" in text for text in shown)


def test_the_layout_plot_takes_every_shape_and_refuses_other_keys():
    shapes = {"scalar": (), "empty": (0, 3), "vector": (3,), "conv": (4, 2, 3, 3)}
    index = saved({key: (shape, [0, 1], (S0 if shape else R,)) for key, shape in shapes.items()}, 2)
    plan = plan_load(index, 4, S0)
    for key, label in zip(shapes, ("ranks 0-3", "no elements", "rank 2", "rank 3"), strict=True):
        assert label in texts(plan.plot_layout(key))
    with pytest.raises(di.CheckpointError, match="not in this plan"):
        plan_load(index, 4, S0, keys="conv").plot_layout("vector")


def test_the_traffic_plot_labels_its_cells_and_fits_given_axes():
    plan = plan_load(saved({"w": ((1200, 2), row_major(4), (S0,))}, 4), 3, S0)
    figure = new_figure((6, 5))
    assert plan.plot_traffic(ax=figure.add_subplot()) is figure
    for drawn in (figure, plan.plot_traffic()):
        assert texts(drawn).count("3.4 kB") == len(plan.traffic())


def test_the_traffic_plot_sums_the_ranks_of_a_large_job():
    plan = plan_load(saved({"w": ((1200, 2), row_major(4), (S0,))}, 4), 600, S0)
    shown = " ".join(texts(plan.plot_traffic()))
    assert "2.04 MB are read" in shown
    assert "1 saving by 5 loading ranks" in shown


def test_transfers_fill_each_loading_box_from_its_writers():
    index = saved({"w": ((10,), np.array([2, 0, 1]), (S0,))}, 3)
    tensor = index.tensors["w"]
    moved = transfers(tensor.shape, tensor.chunks, index.rank, Mesh.parse([1, 0]), S0)
    found = zip(moved.saving_ranks, moved.loading_ranks, moved.parts.numel, strict=True)
    assert list(found) == [(2, 1, 4), (0, 1, 1), (0, 0, 3), (1, 0, 2)]
