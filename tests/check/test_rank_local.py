"""Saves in which each rank describes only its own part, and accidents among real ranks."""

import os
import shutil

import pytest
import torch

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus, versions
from tests.check.reports import check, codes, lost, the, where

SOURCE = corpus.path("rank_local")


def test_a_rank_local_save_is_a_warning_with_its_cure():
    finding = the(check(SOURCE), "rank-local-save")
    assert finding["severity"] == "warning"
    assert 'export(dest, format="dcp")' in finding["fix"]


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_ranks_metadata_is_absent(new, rank):
    name = f"__{rank}.metadata"
    report = check(testing.delete_file(SOURCE, new(), name))
    assert where(the(report, "rank-metadata-missing")) == ("error", None, name, rank)
    assert "unreferenced-files" not in codes(report)


def test_the_last_rank_left_nothing(new):
    report = check(testing.keep_ranks(SOURCE, new(), [0, 1]))
    assert "a rank's files are probably absent" in report.findings.fix[0]
    assert set(report.casualties.code) == {"chunk-gap"}


def test_a_ranks_metadata_is_truncated(new):
    report = check(testing.truncate_file(SOURCE, new(), "__1.metadata"))
    assert where(the(report, "metadata-truncated")) == ("error", None, "__1.metadata", 1)


def test_a_replica_makes_good_a_damaged_copy(new):
    source = testing.healthy(new(), step=3, rank_local=True)
    report = check(testing.flip_bit(source, new(), "optim.state.head.weight.step"), deep=True)
    assert "checksum-mismatch" in codes(report)
    assert not report.ok
    assert lost(report) == set()


def test_stale_metadata_is_told_from_stale_rank_files(step10, new):
    local = testing.healthy(new(), step=11, rank_local=True)
    path = testing.overwrite(step10, new(), local)
    for _ in range(2):
        assert the(check(path), "metadata-stale")["severity"] == "error"
        assert "metadata-stale" in codes(check(path / "__0.metadata"))
        os.utime(path / ".metadata", (4e9, 4e9))  # a copy may put it last

    path = testing.overwrite(local, new(), step10)
    for _ in range(2):
        assert codes(check(path)) == ["unreferenced-files"]
        os.utime(path / ".metadata", (1e9, 1e9))


def test_safetensors_files_that_contradict_the_index_or_each_other(new):
    from safetensors.torch import save_file

    source = corpus.path("hf_consolidated")
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    path = testing.copy(source, new())
    shutil.copyfile(path / first, path / second)
    report = check(path)
    assert the(report, "item-mismatch")["file"] == second
    assert set(report.casualties.key) == set(di.open(source).shards.query("file == @second").key)

    (path := new()).mkdir()
    for name, size in (("a", 2), ("b", 3)):
        save_file({"w": torch.ones(size)}, path / f"{name}.safetensors")
    assert where(the(check(path), "key-conflict"))[:2] == ("error", "w")


def accidents(folder):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    sharded = distribute_tensor(torch.ones(8, 2), mesh, [Shard(0)])
    torch.manual_seed(rank)
    dcp.save({"w": sharded, "rng": torch.get_rng_state()}, checkpoint_id=folder / "rng")
    if rank == 0:
        versions.save_alone({"w": sharded}, folder / "no_dist")
    if versions.RANK_LOCAL:
        own = {"w": sharded, "cursor": torch.tensor(rank), "buffer": torch.ones(rank + 1)}
        dcp.save(own, checkpoint_id=folder / "local", use_collectives=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    di.launch(accidents, 2, args=(folder,), device="cpu")
    return folder


def test_real_rng_state_under_one_key(saved):
    assert where(the(check(saved / "rng"), "rank-state-stored-once"))[:2] == ("warning", "rng")


def test_a_real_dtensor_saved_with_no_dist(saved):
    report = check(saved / "no_dist")
    assert lost(report) == {("w", (4, 0), (4, 2))}
    assert "no_dist=True" in the(report, "chunk-gap")["fix"]


@versions.needs_rank_local
def test_real_ranks_whose_copies_differ(saved, new):
    path = saved / "local"
    report = check(path, deep=True)
    assert report.ok
    assert sorted(codes(report)) == ["copies-differ", "key-conflict", "rank-local-save"]
    assert where(the(report, "copies-differ")) == ("warning", "cursor", "__1_0.distcp", 1)

    # The index leaves out rank 1's `buffer`, which is the last item of its file.
    size = (path / "__1_0.distcp").stat().st_size
    for damaged, deep in (
        (testing.truncate_file(path, new(), "__1_0.distcp", size - 1), False),
        (testing.zero_bytes(path, new(), "__1_0.distcp", size - 200, 50), True),
    ):
        assert lost(check(damaged, deep)) == {("buffer", (0,), (2,))}


@pytest.mark.parametrize("same_values", [True, False])
def test_copies_are_judged_by_their_values_and_not_their_bytes(new, same_values):
    rows = torch.arange(4.0).reshape(2, 2)
    other = rows.t().contiguous().t() if same_values else rows.t()
    path = testing.healthy(new(), {"w": rows, "step": 1}, ranks=1, rank_local=True)
    second = testing.healthy(new(), {"w": other, "step": 1}, ranks=1, rank_local=True)
    shutil.copyfile(second / "__0_0.distcp", path / "__1_0.distcp")
    metadata = (second / "__0.metadata").read_bytes()
    (path / "__1.metadata").write_bytes(metadata.replace(b"__0_0.distcp", b"__1_0.distcp"))
    assert (path / "__0_0.distcp").read_bytes() != (path / "__1_0.distcp").read_bytes()
    report = check(path, deep=True)
    assert ("copies-differ" in codes(report)) != same_values
    assert report.intact_keys == ["w"] * same_values + ["step"]
    assert [*di.open(path).state_dict(report.intact_keys)] == report.intact_keys
