"""What lies beside the shards: a trainer's own files, and what a download left."""

import os
import re
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus
from tests.check.reports import check, codes, the

FILE = "__1_0.distcp"
VERIFIED = ("optimizer.pt", "rng_0.pkl", "args.bin", "state.json", "adapter.safetensors")


@pytest.fixture(scope="module")
def trainer(step10):
    path = testing.copy(step10, step10.with_name("trainer"))
    for name in VERIFIED[:3]:
        torch.save({"exp_avg": torch.ones(9999)}, path / name)
    (path / "state.json").write_text('{"loss": NaN, "log": [1, 2, 3]}', "utf-8-sig")
    save_file({"a": torch.ones(99)}, path / "adapter.safetensors")
    return path


@pytest.mark.parametrize("name", VERIFIED)
@pytest.mark.parametrize("size", [0, 20, None])
def test_a_cut_side_file_is_an_error(trainer, new, name, size):
    report = check(testing.truncate_file(trainer, new(), name, size), deep=True)
    assert not report.ok
    assert the(report, "side-file-damaged")["file"] == name


@pytest.mark.parametrize(
    ("name", "start"),
    [("optimizer.pt", 9000), ("args.bin", 0), ("state.json", 5), ("adapter.safetensors", 9)],
)
def test_a_lost_block_of_a_side_file_is_not_sealed(trainer, new, name, start):
    path = testing.zero_bytes(trainer, new(), name, start)
    with pytest.raises(di.CheckpointError, match=f"not sealed.*{name}"):
        di.open(path).seal()


@pytest.mark.parametrize("text", ["", "Forbidden", "Entry not found.", "<html>\n</html>\n"])
def test_what_a_failed_download_leaves_is_no_note(step10, new, text):
    (path := testing.copy(step10, new()) / "model_complete.pth").write_text(text)
    assert the(check(path.parent, deep=True), "side-file-damaged")["file"] == path.name


def test_other_files_are_listed_and_are_no_faults(trainer, new):
    path = testing.copy(trainer, new())
    (path / "log.json").write_text('{"step": 1}\n{"step": 2}\n')
    others = {
        "notes.txt": b"",
        "done.pt": b"",
        "paths.pth": b"# for the job\n/opt/code\n../lib\nimport hooks\n",
        "tokens.bin": bytes(5000),
        "optimizer.pt.part": (path / "optimizer.pt").read_bytes()[:999],
    }
    for name, data in others.items():
        (path / name).write_bytes(data)
    torch.save([1], path / "old.pt", _use_new_zipfile_serialization=False)
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), path / "aot.pt2")
    (path / "aot.pt2").rename(path / "aot.pt")
    with open(path / "array.pt", "wb") as file:
        np.save(file, np.ones(3))
    with (
        zipfile.ZipFile(path / "optimizer.pt") as old,
        zipfile.ZipFile(path / "zipped.pt", "w", zipfile.ZIP_DEFLATED) as zipped,
    ):
        for name in old.namelist():
            zipped.writestr(name, old.read(name))
    assert torch.load(path / "zipped.pt")["exp_avg"].all()
    with zipfile.ZipFile(path / "script.pt", "w", zipfile.ZIP_DEFLATED) as script:
        script.writestr("script/data.pkl", b"")
        script.writestr("script/constants.pkl", b"")
    report = check(path, deep=True)
    assert codes(report) == ["unreferenced-files"]
    checked, unchecked = (
        {name for text in texts if "side file" in text for name in re.findall("'(.+?)'", text)}
        for texts in (report.checked, report.not_checked)
    )
    assert checked == {*VERIFIED, "log.json"}
    assert unchecked == {*others, "old.pt", "script.pt", "aot.pt", "array.pt", "zipped.pt"}


@pytest.mark.parametrize("part", ["run/final/optimizer_0", "run/step_9/model", "home/model"])
def test_the_files_of_a_step_lie_above_its_parts(part, step10, tmp_path):
    (step := (tmp_path / part).parent).mkdir(parents=True)
    path, is_step = testing.copy(step10, tmp_path / part), part.startswith("run")
    torch.save({"last_epoch": torch.ones(999)}, step / "scheduler.bin")
    report = check(path, deep=True)
    assert report.ok
    assert "scheduler.bin" in "".join(report.checked if is_step else report.not_checked)
    os.truncate(step / "scheduler.bin", 999)
    assert codes(check(path, deep=True)) == ["side-file-damaged"] * is_step
    # In a folder that is given as a run, each subfolder is a save, whatever it is called.
    assert di.scan(step.parent, deep=True).newest_sound is None


def split(file, suffixes):
    data = file.read_bytes()
    each = -(-len(data) // len(suffixes))
    for number, suffix in enumerate(suffixes):
        file.with_name(file.name + suffix).write_bytes(data[number * each :][:each])
    file.unlink()


@pytest.mark.parametrize(
    "suffixes", [[".partaa", ".partab"], [f".part{n}" for n in range(1, 12)], ["00", "01"]]
)
def test_following_the_fix_joins_a_files_pieces(step10, new, suffixes):
    path = testing.copy(step10, new())
    for name in (FILE, "__2_0.distcp"):
        split(path / name, suffixes)
    report = check(path)
    assert codes(report) == ["file-missing"] * 2
    for fix in report.findings.fix:
        subprocess.run(re.search("`(cat .*?)`", fix)[1], shell=True, cwd=path, check=True)
    assert set(codes(check(path, deep=True))) <= {"overwrite-suspected"}  # they are newer now


def test_pieces_of_a_safetensors_shard_and_of_the_metadata(step10, new):
    path = testing.copy(corpus.path("hf_consolidated"), new())
    split(path / "model-00002-of-00002.safetensors", [".001", ".002"])
    assert "its pieces" in the(check(path), "file-missing")["message"]
    split((path := testing.copy(step10, new())) / ".metadata", [".aa", ".ab"])
    with pytest.raises(di.CheckpointError, match=r"cat -- \.metadata\.aa \.metadata\.ab"):
        di.open(path)


@pytest.mark.parametrize(
    ("name", "size", "told"),
    [
        (f"{FILE}.crdownload", 99, "has not ended"),
        (f"{FILE}.0aF3b9c1", 99, "has not ended"),
        (f".{FILE}.Xy3kQz", 99, "has not ended"),
        (f"{FILE}_.gstmp", 99, "has not ended"),
        (f"{FILE}.gz", 99, "compressed"),
        (f"{FILE}.part0", 99, "not all pieces"),
        ("__1_0 (1).distcp", None, "just the right size"),
        ("__1_01.distcp", None, None),
    ],
)
def test_what_lies_beside_a_missing_file(step10, new, name, size, told):
    path = testing.copy(step10, new())
    (path / FILE).rename(path / name)
    os.truncate(path / name, size or (path / name).stat().st_size)
    report = check(path, deep=True)
    message = the(report, "file-missing")["message"]
    assert (name in message) == bool(told)
    assert codes(report) == ["file-missing", *["unreferenced-files"] * (not told)]
    assert not told or told in message
