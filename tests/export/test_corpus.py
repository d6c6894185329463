"""Every dialect, in every format, read back by stock readers and compared with the truth."""

import io
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from tests import corpus, versions
from tests.export.reading import DESTINATIONS, assert_same, digests, export, leaves, stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_tensors_equal_the_truth(case, tmp_path):
    expected = corpus.expected(case)
    for kind in DESTINATIONS:
        found = {}
        for number, root in enumerate(corpus.roots(case)):
            ckpt = di.open(root)
            report = export(ckpt, tmp_path / f"{kind}{number}", kind)
            assert report.ok and report.complete
            inside_objects = tuple(f"{key}." for key in ckpt.objects.key) + tuple(ckpt.objects.key)
            tensors = stock_tensors(report.path, kind).items()
            found |= {k: v for k, v in tensors if k in ckpt or not k.startswith(inside_objects)}
        assert_same(found, expected)


@pytest.mark.parametrize("case", corpus.HEALTHY)
def test_dcp_keeps_objects_nesting_and_chunks(case, tmp_path):
    source = di.open(corpus.roots(case)[-1])
    report = export(source, tmp_path, "dcp")
    assert "optimizer-misfit" not in set(report.findings.code)
    copy = di.open(path := report.path)
    assert copy.check(deep=True).ok
    assert copy.keys() == source.keys() and copy.world_size == (source.world_size or 1)
    for key in source.objects.key:
        assert copy.read(key, raw=True) == source.read(key, raw=True)
    assert dict(leaves(copy.state_dict())).keys() == dict(leaves(source.state_dict())).keys()
    columns = ["key", "offsets", "sizes"] + ["rank"] * (source._index.dialect == "dcp")
    chunks = [set(ckpt.shards[columns].itertuples(index=False)) for ckpt in (copy, source)]
    assert chunks[0] == chunks[1]
    metadata = dcp.FileSystemReader(path).read_metadata()
    for place in metadata.storage_data.values():
        data = (path / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    assert str(tmp_path.parent).encode() not in (path / ".metadata").read_bytes()


@pytest.mark.parametrize(
    "case", ["fsdp2_adamw", "single_process_zoo", "torchtitan", "unflattened", "torch_2_0", "zstd"]
)
def test_torch_format_equals_what_torch_converts(case, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    if case in ("unflattened", "zstd"):
        versions.skip_on_torch_2_6(f"cannot convert the {case} checkpoint")
    dcp_to_torch_save(corpus.path(case), tmp_path / "theirs.pt")
    path = export(di.open(corpus.path(case)), tmp_path, "torch", weights_only=False).path
    assert zipfile.ZipFile(path).testzip() is None
    ours, theirs = (
        dict(leaves(torch.load(file, weights_only=False)))
        for file in (path, tmp_path / "theirs.pt")
    )
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        assert type(ours[key]) is type(value), key
        if isinstance(value, torch.Tensor):
            assert corpus.same_bits(ours[key], value), key
        elif isinstance(value, io.BytesIO):
            assert ours[key].getvalue() == value.getvalue()
        elif not isinstance(value, dict | list):
            assert repr(ours[key]) == repr(value), key


def test_source_is_untouched(tmp_path):
    folder = corpus.copy("fsdp2_adamw", tmp_path)
    before = digests(folder), folder.stat().st_mtime_ns
    for kind in DESTINATIONS:
        export(di.open(folder), tmp_path / kind, kind, dtype="bfloat16")
    assert (digests(folder), folder.stat().st_mtime_ns) == before


def test_objects_and_side_files_that_stay_behind_are_named(tmp_path):
    ckpt = di.open(corpus.path("megatron_0_16"))
    report = export(ckpt, tmp_path, "file")
    rows = report.left_out
    assert list(rows.key[rows.kind == "object"]) == list(ckpt.objects.key)
    assert list(rows.key[rows.kind == "file"]) == ["common.pt", "metadata.json"]
    assert set(report.findings.code) == {"objects-left-out", "side-files-left-out"}
    assert all(key in repr(report) and key in report._repr_html_() for key in rows.key)
    older = export(di.open(corpus.path("megatron_0_12")), tmp_path, "dcp")
    assert "framework-metadata-left-out" in set(older.findings.code)


def test_sources_without_checksums_are_not_called_verified(tmp_path):
    plain = export(di.open(corpus.path("hf_sharded")), tmp_path, "file")
    assert any("without a checksum" in phrase for phrase in plain.not_checked)
    usual = export(di.open(corpus.path("zstd")), tmp_path, "dcp")
    assert not any("without a checksum" in phrase for phrase in usual.not_checked)
