"""Faults that the metadata and the listing show."""

import shutil
import subprocess
import sys

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus
from tests.check.reports import check, codes, edit_storage, lost, stored_in, the, where

KEY, FILE = "model.embed.weight", "__1_0.distcp"
NOTES = {"rank_local": ["rank-local-save"], "overwritten_by_fewer_ranks": ["unreferenced-files"]}


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_a_healthy_case_raises_no_alarm(case, new):
    for root in corpus.roots(case):
        copy = shutil.copytree(root, new(), copy_function=shutil.copyfile)
        for report in (
            check(root),
            check(copy, deep=True),
            di.open(copy).seal(),
            check(copy, True),
        ):
            # Megatron's pickles name its own classes, which a deep check notes.
            noted = {"load-imports"} if case.startswith("megatron") else set()
            if case == "single_process_zoo":  # it holds a NaN, in a key that is no weight
                noted = {"nan-values"}
            assert report.ok
            assert [code for code in codes(report) if code not in noted] == NOTES.get(case, [])
            assert report.intact_keys == di.open(root).keys()


def test_check_imports_neither_torch_nor_matplotlib():
    code = (
        "import sys, dcp_inspect as di; report = di.sample().check(deep=True); repr(report);"
        "assert report.ok and not {'torch', 'matplotlib', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_lost_file_is_one_finding_with_its_casualties(step10, new):
    checkpoint = di.open(testing.delete_file(step10, new(), FILE))
    for report in (checkpoint.check(), checkpoint.check(deep=True)):
        assert codes(report) == ["file-missing"]
        finding = the(report, "file-missing")
        assert where(finding) == ("error", None, FILE, 1)
        assert f"{(step10 / FILE).stat().st_size:,} bytes" in finding["message"]
        assert f"'{KEY}' [16:32, 0:32]" in finding["message"]
        assert lost(report) == stored_in(step10, FILE)
        assert f"{len(report.intact_keys)} of 23" in finding["message"]
    assert all(key in repr(report) for key in report.casualties.key)
    assert str(report.casualties["rank"].dtype) == "Int64"
    assert checkpoint.state_dict(report.intact_keys, flat=True).keys() == {*report.intact_keys}
    for key in set(checkpoint.keys()) - {*report.intact_keys}:
        with pytest.raises(di.CheckpointError):
            checkpoint.read(key)


def test_truncation_costs_only_what_follows_the_cut(step10, new):
    whole = (step10 / FILE).stat().st_size
    boundary = int(di.open(step10).shards.query("file == @FILE").file_offset.max())
    for size in (0, 1, 130, whole // 2, boundary, whole - 1):
        report = check(testing.truncate_file(step10, new(), FILE, size))
        assert codes(report) == ["file-truncated"]
        message = the(report, "file-truncated")["message"]
        assert f"{whole - size:,}" in message and f"{whole:,}" in message
        assert lost(report) == stored_in(step10, FILE, after=size)


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("zstd", FILE),
        ("torch_1_13", FILE),
        ("safetensors_format", FILE),
        ("rank_local", FILE),
        ("hf_sharded", "shard-00002-model-00001-of-00001.safetensors"),
        ("hf_consolidated", "model-00002-of-00002.safetensors"),
    ],
)
def test_every_dialect_shows_a_cut_or_a_pointer(case, file, new):
    source = corpus.path(case)
    whole = (source / file).stat().st_size
    for size in (0, 20, whole // 2, whole - 1):
        path = testing.truncate_file(source, new(), file, size)
        for report in (check(path), check(path, deep=True)):
            assert the(report, "file-truncated")["file"] == file
            assert_intact_keys_read(path, report, corpus.expected(case))
    pointer = the(check(testing.lfs_pointers(source, new(), [file])), "lfs-pointer")
    assert pointer["file"] == file
    assert "git lfs pull" in pointer["fix"]
    assert not check(testing.delete_file(source, new(), file)).ok


def assert_intact_keys_read(path, report, expected):
    checkpoint = di.open(path)
    assert len(report.casualties)
    for key in set(report.intact_keys) & set(expected):
        assert corpus.same_bits(checkpoint.read(key), expected[key])


def test_absent_ranks_are_named(step10, new):
    report = check(testing.keep_ranks(step10, new(), [0, 1]))
    assert "ranks-absent" in codes(report)
    assert report.findings["rank"].dropna().tolist() == [2, 3]


def test_many_lost_files_are_one_finding(new):
    large = testing.healthy(new(), {"w": torch.ones(40, 2)}, ranks=40)
    report = check(testing.keep_ranks(large, new(), range(8)))
    assert codes(report) == ["ranks-absent"]
    assert "ranks 8-39" in the(report, "ranks-absent")["message"]
    assert lost(report) == {("w", (rank, 0), (1, 2)) for rank in range(8, 40)}
    report = check(testing.lfs_pointers(large, new()))
    assert codes(report) == ["lfs-pointer"]
    assert len(report.casualties) == 40


def test_swapped_files_of_different_layout(step10, new):
    report = check(testing.swap_files(step10, new(), "__0_0.distcp", "__2_0.distcp"))
    assert report.findings[["code", "rank"]].to_numpy().tolist() == [
        ["item-mismatch", 0],
        ["item-mismatch", 2],
    ]
    assert lost(report) == stored_in(step10, "__0_0.distcp") | stored_in(step10, "__2_0.distcp")


def test_swapped_files_of_which_one_begins_as_the_other(new):
    source = testing.healthy(new(), {"w": torch.arange(4.0), "n": torch.tensor(1)}, ranks=2)
    report = check(testing.swap_files(source, new(), "__0_0.distcp", FILE))
    assert codes(report) == ["item-mismatch"] * 2
    assert report.intact_keys == []


def test_a_file_from_a_step_whose_objects_grew_or_shrank(new):
    short, long = (
        testing.healthy(new(), {"log": "x" * n, "w": torch.ones(4)}, ranks=2) for n in (5, 500)
    )
    for source, other in ((short, long), (long, short)):
        report = check(testing.take_file(source, new(), "__0_0.distcp", other))
        assert codes(report) == ["item-mismatch"]
        assert lost(report) == {("log", None, None), ("w", (0,), (2,))}


def test_bytes_after_the_last_item_are_a_warning(step10, new):
    path = testing.copy(step10, new())
    with (path / FILE).open("ab") as file:
        file.write(b"junk")
    report = check(path)
    assert where(the(report, "file-too-long")) == ("warning", None, FILE, 1)
    assert report.ok


def test_items_that_share_bytes(step10, new):
    path = testing.copy(step10, new())
    other = di.open(path)._index.items("model.head.weight")[1]
    edit_storage(path, KEY, (16, 0), offset=other.file_offset)
    report = check(path, deep=True)
    assert codes(report) == ["byte-range-overlap"]
    assert lost(report) == {(key, (16, 0), (16, 32)) for key in (KEY, "model.head.weight")}


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"relative_path": "../step20/__1_0.distcp"}, "unsafe-path"),
        ({"offset": -1}, "metadata-corrupt"),
        ({"length": 2**50}, "byte-range-overlap"),
    ],
)
def test_a_storage_entry_that_leads_astray(step10, new, change, code):
    path = testing.copy(step10, new())
    edit_storage(path, KEY, (16, 0), **change)
    report = check(path, deep=True)
    assert code in codes(report)
    assert (KEY, (16, 0), (16, 32)) in lost(report)


def regions(report, code):
    casualties = report.casualties.query("code == @code")
    return list(zip(casualties.offsets, casualties.sizes, strict=True))


def test_gap_overlap_and_bounds_give_the_exact_region(step10, new):
    report = check(testing.drop_chunk(step10, new(), KEY, shard=2))
    assert codes(report) == ["chunk-gap"]
    assert the(report, "chunk-gap")["key"] == KEY
    assert regions(report, "chunk-gap") == [((32, 0), (16, 32))]

    # The volumes still add up.
    report = check(testing.change_chunk(step10, new(), KEY, shard=1, offsets=(12, 0)))
    assert regions(report, "chunk-gap") == [((28, 0), (4, 32))]
    assert regions(report, "chunk-overlap") == [((12, 0), (4, 32))]

    report = check(testing.change_chunk(step10, new(), KEY, shard=1, offsets=(0, 0)))
    assert codes(report) == ["chunk-gap", "chunk-overlap"]

    report = check(testing.change_chunk(step10, new(), KEY, shard=3, offsets=(48, 8)))
    assert where(the(report, "chunk-out-of-bounds")) == ("error", KEY, "__3_0.distcp", 3)
    assert regions(report, "chunk-out-of-bounds") == [((48, 8), (16, 32))]
    assert regions(report, "chunk-gap") == [((48, 0), (16, 8))]


@pytest.mark.parametrize(("key", "box"), [(KEY, ((0, 0), (16, 32))), ("step", (None, None))])
def test_no_storage_entry(step10, new, key, box):
    report = check(testing.drop_storage_entry(step10, new(), key), deep=True)
    assert codes(report) == ["no-storage-entry"]
    assert lost(report) == {(key, *box)}


def test_damage_after_open_is_seen(step10, step20, new):
    path = testing.copy(step10, new())
    checkpoint = di.open(path)
    (path / ".metadata").touch()
    assert codes(checkpoint.check()) == []
    shutil.copy(step20 / ".metadata", path)
    assert the(checkpoint.check(), "index-stale")["severity"] == "warning"
    (path / FILE).unlink()
    assert "file-missing" in codes(checkpoint.check())
    shutil.copytree(corpus.path("torch_2_6"), path, dirs_exist_ok=True)
    assert the(checkpoint.check(), "index-stale")["severity"] == "error"
    (path / ".metadata").unlink()
    assert "metadata-missing" in codes(checkpoint.check())
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError, match=path.name):
        checkpoint.check()


def test_object_storage_is_only_listed_and_its_failure_is_no_damage(step10, new, monkeypatch):
    url = f"memory://{new().name}-{id(new)}"
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe({f"{url}/{file.name}": file.read_bytes() for file in step10.iterdir()})
    checkpoint = di.open(url)
    assert checkpoint.seal().ok
    read, cat_file = [], MemoryFileSystem.cat_file

    def counting(self, path, *args, **kwargs):
        read.append(path.rpartition("/")[2])
        return cat_file(self, path, *args, **kwargs)

    def failing(self, path, *args, **kwargs):
        raise ConnectionResetError

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counting)
    assert codes(checkpoint.check()) == []
    assert read == ["dcp_inspect.seal.json", ".metadata"]
    monkeypatch.setattr(MemoryFileSystem, "cat_file", failing)
    with pytest.raises(OSError, match="says nothing about the checkpoint"):
        checkpoint.check(deep=True)
    filesystem.rm(url, recursive=True)
