"""Inference on simulated saves, whose boxes and writers come from torch."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dcp_inspect.catalog.layout import Layout
from dcp_inspect.catalog.layouts import Layouts
from dcp_inspect.catalog.parallelism import describe_parallelism
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.recorded import RecordedLayout, encode
from dcp_inspect.geometry.placements import is_scattered, shard_boxes
from tests.geometry.oracle import assert_reproduces, index_of, row_major, saved

R, S0, S1 = "Replicate()", "Shard(0)", "Shard(1)"


@st.composite
def jobs(draw, sizes, max_dims, max_ranks):
    """A mesh shape and some tensors on it, with the mesh dimensions cutting in any order."""
    mesh_shape = tuple(draw(st.lists(st.sampled_from(sizes), min_size=1, max_size=max_dims)))
    assume(np.prod(mesh_shape) <= max_ranks)
    tensors = {}
    for number in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 10, 12, 23, 48]), max_size=2))
        dims = [draw(st.sampled_from([*range(len(shape)), None])) for _ in mesh_shape]
        order = draw(st.permutations(range(len(mesh_shape))))
        placements = []
        for axis, dim in enumerate(dims):
            earlier = [a for a in order[: order.index(axis)] if a > axis and dims[a] == dim]
            factor = int(np.prod([mesh_shape[a] for a in earlier]))
            shard = f"StridedShard({dim}, {factor})" if factor > 1 else f"Shard({dim})"
            placements.append(R if dim is None else shard)
        assume(not is_scattered(shape, mesh_shape, placements))
        tensors[f"t{number}"] = (tuple(shape), row_major(*mesh_shape), tuple(placements))
    return mesh_shape, tensors


@settings(max_examples=150)
@given(jobs([2, 3, 4], 3, 16), st.booleans())
def test_the_truth_is_among_candidates_that_all_reproduce_the_save(job, lowest):
    mesh_shape, tensors = job
    index = saved(tensors, int(np.prod(mesh_shape)), lowest)
    layouts = Layouts(index)
    for key, (_, _, placements) in tensors.items():
        layout = layouts[key]
        assert (mesh_shape, placements) in layout.candidates
        assert layout.candidates[0] == layout.pair
        assert_reproduces(index, key, layout)
        several = "ambiguous" if len(layout.candidates) > 1 else "inferred"
        assert layout.evidence == (several if len(index.tensors[key].chunks) > 1 else "unsharded")
    if layouts.evidence != "unsharded":
        best = [job.shape for job in layouts._search.best_meshes()]
        assert mesh_shape in best
        assert (layouts.evidence == "inferred") == (len(best) == 1)


@settings(max_examples=60)
@given(jobs([2, 1, 3], 3, 12), st.booleans(), st.randoms())
def test_a_declared_mesh_may_be_permuted_and_have_dimensions_of_size_one(job, lowest, random):
    mesh_shape, tensors = job
    world = int(np.prod(mesh_shape))
    ranks = np.reshape(random.sample(range(world), world), mesh_shape)
    index = saved({key: (s, ranks, p) for key, (s, _, p) in tensors.items()}, world, lowest)
    layouts = Layouts(index, ranks)
    for key, (_, _, placements) in tensors.items():
        assert (mesh_shape, placements) in layouts[key].candidates
        assert layouts[key].evidence in ("declared", "unsharded")
        assert_reproduces(index, key, layouts[key])


def transformer(stage_meshes, column, row, norm, layers=2):
    """Weights and Adam state, with each stage's layers on its own mesh."""
    tensors = {}
    for prefix, suffix in (("model", ""), ("optim.state", ".exp_avg"), ("optim.state", ".sq")):
        for (stage, ranks), layer in itertools.product(enumerate(stage_meshes), range(layers)):
            name = f"{prefix}.layers.{stage * layers + layer}"
            tensors[f"{name}.up.weight{suffix}"] = ((64, 16), ranks, column)
            tensors[f"{name}.down.weight{suffix}"] = ((16, 64), ranks, row)
            tensors[f"{name}.norm.weight{suffix}"] = ((16,), ranks, norm)
    return tensors


def with_tp(size, *outer):
    return (*outer, f"StridedShard(0, {size})", S0), (*outer, S0, S1), (*outer, S0, R)


ORDINARY_JOBS = {
    "fsdp": ((8,), transformer([row_major(8)], *[(S0,)] * 3)),
    "hsdp": ((2, 4), transformer([row_major(2, 4)], *[(R, S0)] * 3)),
    "wide hsdp": ((4, 2), transformer([row_major(4, 2)], *[(R, S0)] * 3)),
    "fsdp x tp": ((2, 4), transformer([row_major(2, 4)], *with_tp(4))),
    "hsdp x tp": ((2, 2, 2), transformer([row_major(2, 2, 2)], *with_tp(2, R))),
    "pp x fsdp": ((4, 2), transformer(row_major(4, 2), *[(S0,)] * 3)),
    "pp x hsdp": ((2, 2, 2), transformer(row_major(2, 2, 2), *[(R, S0)] * 3)),
    "pp x fsdp x tp": ((2, 2, 2), transformer(row_major(2, 2, 2), *with_tp(2))),
    "pp x hsdp x tp": ((2, 2, 2, 2), transformer(row_major(2, 2, 2, 2), *with_tp(2, R))),
}


@pytest.mark.parametrize("lowest", [False, True])
@pytest.mark.parametrize("name", ORDINARY_JOBS)
def test_the_first_candidate_is_the_truth_in_ordinary_jobs(name, lowest):
    mesh_shape, tensors = ORDINARY_JOBS[name]
    index = saved(tensors, int(np.prod(mesh_shape)), lowest)
    for layouts in (Layouts(index), Layouts(index, mesh_shape)):
        assert layouts.mesh.shape == mesh_shape
        assert ("pipeline stages" in layouts.describe()) == name.startswith("pp")
        for key, (_, ranks, placements) in tensors.items():
            assert layouts[key].likeliest.mesh.ranks.tolist() == ranks.tolist(), key
            assert layouts[key].pair[1] == placements, key


def test_experts_on_a_mesh_of_their_own_do_not_reshape_the_dense_mesh():
    tensors = transformer([row_major(8)], *[(S0,)] * 3)
    placements = ("StridedShard(0, 4)", S0)
    tensors["model.layers.0.moe.experts.w1"] = ((8, 4, 4), row_major(2, 4), placements)
    layouts = Layouts(saved(tensors, 8))
    for key, (_, ranks, placements) in tensors.items():
        assert layouts[key].candidates[0] == (ranks.shape, placements)
    assert layouts.describe().endswith("1 tensor on other meshes")


def test_one_huge_tensor_does_not_make_replicas_look_like_stages():
    tensors = {"model.embed.weight": ((40000, 16), row_major(2, 2), (R, S0))}
    tensors |= transformer([row_major(2, 2)], *[(R, S0)] * 3)
    layouts = Layouts(saved(tensors, 4))
    assert {layout.pair[1] for layout in layouts.values()} == {(R, S0)}


def test_a_stage_mesh_may_be_declared_without_its_pipeline_dimension():
    layouts = Layouts(saved(ORDINARY_JOBS["pp x fsdp"][1], 8), {"dp": 2})
    last = layouts["model.layers.7.up.weight"]
    assert last.candidates == [((2,), (S0,))]
    assert (last.evidence, last.likeliest.mesh.ranks.tolist(), last.likeliest.mesh.names) == (
        "declared",
        [6, 7],
        ("dp",),
    )


def test_torchtitans_five_dimensions_with_flattening_and_experts():
    dense, sparse = row_major(2, 4, 2), row_major(2, 2, 4)
    tensors = transformer(dense, *with_tp(2))
    tensors["model.layers.3.experts.w1"] = ((8, 4, 4), sparse[1], ("StridedShard(0, 4)", S0))
    tensors["model.layers.3.experts.w2"] = ((4, 4, 4), sparse[1], (S1, S0))
    index = saved(tensors, 16)
    layouts = Layouts(index, {"pp": 2, "dp_replicate": 1, "dp_shard": 2, "cp": 2, "tp": 2})
    for key in list(tensors)[-5:]:
        _, ranks, placements = tensors[key]
        number = layouts[key].candidates.index((ranks.shape, placements))
        assert layouts[key].candidate(number).mesh.ranks.tolist() == ranks.tolist()
        assert layouts[key].evidence == "declared"
    assert_reproduces(index, "model.layers.3.experts.w2", layouts["model.layers.3.experts.w2"])


def test_a_key_that_the_declared_mesh_does_not_fit_keeps_its_own_evidence():
    tensors = transformer([row_major(2, 3)], *[(R, S0)] * 3)
    tensors["odd"] = ((6, 6), row_major(3, 2), (S0, S1))
    layouts = Layouts(saved(tensors, 6), (2, 3))
    odd = layouts["odd"]
    assert (odd.evidence, odd.candidates) == ("inferred", [((3, 2), (S0, S1))])
    assert "declared mesh does not fit" in odd.note
    assert layouts.describe() == "2×3 (declared); 1 tensor on other meshes"


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ((3, 2), r"For 'w'.*rank \d wrote \[.*would hold \[.*finds 2×3"),
        (6, "For 'w', its chunks form a 2×3 grid"),
        ({"dp": 2}, "has 2 ranks, but the files show that 6"),
        ((2, 2, 3), "has 12 ranks, but the files show that 6"),
        (range(1, 7), "lacks rank 0"),
    ],
)
def test_a_declared_mesh_that_does_not_fit_says_why(mesh, cause):
    with pytest.raises(UsageError, match=cause):
        Layouts(saved({"w": ((6, 6), row_major(2, 3), (S0, S1))}, 6), mesh)


def test_a_larger_mesh_is_accepted_if_idle_ranks_left_no_files():
    tensors = {key: ((), row_major(2, 2), (R, R)) for key in ("step", "scale")}
    tensors["w"] = ((4,), row_major(2, 2), (R, S0))
    index = replace(saved(tensors, 4, lowest=True), listing={}, world_size=2)
    layouts = Layouts(index, (2, 2))
    assert layouts["w"].pair[1] == (R, S0)
    assert "only 2 ranks left files" in layouts.describe()


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([], "no chunks"),
        ([((0,), (2,), 0)], "gaps"),
        ([((0,), (3,), 0), ((2,), (2,), 1)], "overlap"),
        ([((0,), (2,), 0), ((2,), (3,), 1)], "bounds"),
        ([((-2,), (4,), 0), ((2,), (2,), 1)], "bounds"),
        ([((0,), (4,), 0), ((0,), (4,), 1)], "overlap"),
        ([((0,), (1,), 0), ((1,), (3,), 1)], "DTensor does not cut"),
        ([((0,), (1,), 0), ((1,), (2,), 1), ((3,), (1,), 0)], "rank 0 wrote 2 of them"),
        ([((0,), (2,), 1), ((2,), (2,), 0)], r"mesh=\[1, 0\]"),
    ],
)
def test_chunks_that_no_mesh_explains_are_irregular(chunks, cause):
    layouts = Layouts(index_of({"w": ((4,), chunks)}, 2))
    layout = Layout("w", layouts["w"])
    assert (layout.evidence, layout.candidates, layouts.mesh) == ("irregular", [], None)
    assert layout.holders()["rank"].tolist() == sorted(chunk[2] for chunk in chunks)
    assert re.search(cause, layout.note)


NUMBERS = st.tuples(st.integers(-1, 4), st.integers(-1, 4))


@settings(max_examples=200)
@given(NUMBERS, st.lists(st.tuples(NUMBERS, NUMBERS, st.integers(0, 3)), max_size=4), st.booleans())
def test_arbitrary_chunks_never_crash_or_get_a_false_candidate(shape, chunks, known):
    shape = tuple(map(abs, shape))
    layouts = Layouts(index_of({"w": (shape, chunks)}, 4 if known else None))
    assert layouts["w"].evidence in repr(Layout("w", layouts["w"]))
    assert layouts.describe()
    for candidate in layouts["w"].candidates:
        boxes = {box for box in shard_boxes(shape, *candidate) if all(box[1])}
        assert boxes == {chunk[:2] for chunk in chunks if all(chunk[1])}


def test_empty_shards_may_start_where_older_releases_put_them():
    chunks = [((0,), (2,), 0), ((2,), (2,), 1), ((4,), (1,), 2), ((6,), (0,), 3)]
    layout = Layouts(index_of({"w": ((5,), chunks)}, 4))["w"]
    assert layout.candidates[0] == ((4,), (S0,))
    assert layout.held_boxes().chunks.tolist() == [0, 1, 2, 3]


def test_fsdp1_records_no_empty_shards():
    def rows(*sizes):
        starts = itertools.accumulate(sizes, initial=0)
        return (sum(sizes),), [((o,), (n,), r) for r, (o, n) in enumerate(zip(starts, sizes))]  # noqa: B905

    tensors = {key: rows(2, 2, 2, 2) for key in "abc"} | {"d": rows(2, 2, 1), "e": rows(1, 1)}
    for mesh in (None, 4):
        layouts = Layouts(index_of(tensors, 4), mesh)
        assert {layout.candidates[0] for layout in layouts.values()} == {((4,), (S0,))}


def test_unknown_writers_leave_the_order_of_ranks_open():
    index = saved({"w": ((4, 6), row_major(2, 3), (S0, S1))}, 6)
    layouts = Layouts(replace(index, file_ranks=np.full(6, -1), world_size=None))
    assert set(layouts["w"].candidates) == {((2, 3), (S0, S1)), ((3, 2), (S1, S0))}
    assert "is a guess" in layouts["w"].note
    assert "ranks are unknown" in layouts.describe()


def record(**layouts):
    return encode(
        {
            key: [RecordedLayout(np.array(ranks), names, placements) for ranks in meshes]
            for key, (meshes, names, placements) in layouts.items()
        }
    )


def test_a_record_counts_only_where_it_reproduces_the_chunks():
    ranks, names = np.array([[3, 1], [0, 2]]), ("dp", "tp")
    tensors = dict.fromkeys(("full", "sliced", "false", "partial"), ((4, 4), ranks, (S0, R)))
    text = record(
        full=([ranks], names, (S0, R)),
        sliced=(ranks.T, names[:1], (S0,)),
        false=([ranks], names, (S1, R)),
        partial=([ranks], names, (S0, "Partial(sum)")),
    )
    index = saved(tensors, 4, recorded=text)
    layouts = Layouts(index)
    assert [layout.evidence == "recorded" for layout in layouts.values()] == [1, 1, 0, 0]
    assert layouts["sliced"].candidates == [((2,), (S0,))]
    assert layouts["sliced"].held_boxes().ranks.tolist() == [0, 1, 2, 3]
    assert layouts["false"].pair[1] == (S0, R)
    assert (layouts.mesh.ranks.tolist(), layouts.mesh.names) == (ranks.tolist(), names)
    assert "does not give the chunks of 2 tensors" in layouts.describe()
    for key in tensors:
        assert_reproduces(index, key, layouts[key])


def test_a_mesh_recorded_whole_beats_one_stitched_from_sub_meshes():
    ranks, names = row_major(2, 2), ("dp", "tp")
    tensors = {"embed": ((4,), ranks, (S0, R)), "w": ((4, 4), ranks, (S0, S1))}
    text = record(embed=(ranks.T, names[:1], (S0,)), w=([ranks], names, (S0, S1)))
    assert Layouts(saved(tensors, 4, recorded=text)).describe() == "dp=2 × tp=2 (recorded)"


def test_recorded_stages_add_up_to_the_jobs_mesh():
    tensors = {"a": ((4,), [0, 1], (S0,)), "b": ((4,), [2, 3], (S0,))}
    text = record(a=([[0, 1]], ("dp",), (S0,)), b=([[2, 3]], ("dp",), (S0,)))
    assert (
        Layouts(saved(tensors, 4, recorded=text)).describe()
        == "dp=2 (recorded), on each of 2 groups of ranks"
    )


@pytest.mark.parametrize("text", ["", "{]", '{"version": 99}', '{"version": 1, "meshes": 3}'])
def test_a_damaged_record_falls_back_to_inference(text):
    layouts = Layouts(saved({"w": ((4,), [0, 1], (S0,))}, 2, recorded=text))
    assert layouts["w"].evidence == "inferred"
    assert "could not be read" in layouts.describe()


def test_memory_grows_no_faster_than_the_ranks():
    def kept(ranks):
        boxes = shard_boxes((2 * ranks - 1, 4), (ranks,), [S0])
        chunks = [(*box, rank) for rank, box in enumerate(boxes)]
        layout = Layouts(index_of({"w": ((2 * ranks - 1, 4), chunks)}, ranks))["w"]
        assert layout.candidates[0] == ((ranks,), (S0,))
        return sum(
            len(t) for t in layout.observation.grid.cuts[0]._tables.values() if t is not None
        )

    assert kept(1024) < 80 * 1024  # a table for each way to cut would be far more


def test_the_style_follows_the_names_of_recorded_sub_meshes():
    ranks, names, strided = row_major(2, 2), ("a", "b"), ("StridedShard(0, 2)", S0)
    tensors = {
        "model.norm.weight": ((4,), ranks, (S0, R)),
        "model.up.weight": ((4, 4), ranks, strided),
        "model.down.weight": ((4, 4), ranks, (S0, S1)),
    }
    records = {key: ([ranks], names, placements) for key, (_, _, placements) in tensors.items()}
    records["model.norm.weight"] = (ranks.T, names[:1], (S0,))
    layouts = Layouts(saved(tensors, 4, recorded=record(**records)))
    said = describe_parallelism(layouts, dict.fromkeys(tensors, "model"), 4)
    assert said == "FSDP + TP over 4 ranks (2 FSDP shards × 2 TP shards)"
