"""Nothing in a checkpoint runs, nothing leads out of it, and bad bytes give CheckpointError."""

import contextlib
import json
import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
import zstandard

import dcp_inspect as di
from dcp_inspect import limits
from fuzz.mutations import mutated
from tests import corpus
from tests.reading.crafting import archive, edited_metadata, with_item


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_from_metadata_objects_tensors_or_side_files(tmp_path):
    trap = MakesFolder(tmp_path / "ran")
    folder = corpus.save({"trap": trap, "w": torch.ones(2)}, tmp_path / "ckpt")
    torch.save(trap, folder / "common.pt")
    with edited_metadata(folder) as metadata:
        metadata.extra = trap
    as_tensor = with_item(tmp_path / "t", archive(pickle.dumps(trap)), value=torch.ones(2))

    ckpt = di.open(folder)
    for value in (ckpt.read("trap"), ckpt.read("common.pt"), ckpt.state_dict()["trap"]):
        assert isinstance(value, di.Placeholder)
        assert (value.class_name, value.call_args) == ("posix.mkdir", (trap.path,))
    with pytest.raises(di.CheckpointError, match=r"posix\.mkdir, and no tensor"):
        di.open(as_tensor).read("item")
    assert not (tmp_path / "ran").exists()


def test_a_named_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "importable_trap.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = b"\x80\x02cimportable_trap\nConfig\n)\x81}X\x02\x00\x00\x00lrK\x03sb."
    value = di.open(with_item(tmp_path / "ckpt", archive(pickled))).read("item")
    assert repr(value) == "<placeholder importable_trap.Config(lr=3)>"
    assert (value.lr, value.fields) == (3, {"lr": 3})
    assert "importable_trap" not in sys.modules


@pytest.mark.parametrize(
    "name", ["../outside", "sub/../../outside", "ABSOLUTE", "file://x", "a\0b"]
)
def test_a_file_name_cannot_lead_out(tmp_path, name):
    folder = corpus.save({"w": torch.ones(2)}, tmp_path / "ckpt")
    (folder / "sub").mkdir()
    (folder / "__0_0.distcp").rename(tmp_path / "outside")
    with edited_metadata(folder) as metadata:
        for info in metadata.storage_data.values():
            info.relative_path = str(tmp_path / "outside") if name == "ABSOLUTE" else name
    with pytest.raises(di.CheckpointError, match="not inside the checkpoint"):
        di.open(folder).read("w")


def test_a_pipe_in_place_of_a_data_file_does_not_block(tmp_path):
    folder = corpus.save({"w": torch.ones(2)}, tmp_path)
    (folder / "__0_0.distcp").unlink()
    os.mkfifo(folder / "__0_0.distcp")
    with pytest.raises(FileNotFoundError, match="is missing"):
        di.open(folder).read("w")


BOMBS = {
    "deep list": (b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested past"),
    "deep tuple as a key": (b"\x80\x04})" + b"\x85" * 200_000 + b"Ns.", "key is past"),
    "shared tuple as a key": (b"\x80\x04})" + b"2\x86" * 80 + b"Ns.", "key is past"),
    "shared tuple": (b"\x80\x04)" + b"2\x86" * 80 + b".", "expands past"),
    "shared tuple in a set": (b"\x80\x02cbuiltins\nset\n])" + b"2\x86" * 20 + b"a\x85R.", "past"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", "impossible place"),
    "huge string": (b"\x80\x04\x8e" + b"\xff" * 7 + b"\x0f.", "ends too early"),
    "huge integer": (b"\x80\x04\x8b\x00\x10\x00\x00" + b"\x01" * 4096 + b".", "integer is past"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_pickle_bombs_are_refused(tmp_path, bomb):
    pickled, words = BOMBS[bomb]
    folder = with_item(tmp_path, archive(pickled))
    with pytest.raises(di.CheckpointError, match=words):
        di.open(folder).read("item")
    (folder / ".metadata").write_bytes(pickled)
    with pytest.raises(di.CheckpointError, match=r"\.metadata"):
        di.open(folder)


def test_a_known_constructor_is_not_made_to_allocate(tmp_path):
    pickled = b"\x80\x02cbuiltins\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R."
    assert isinstance(di.open(with_item(tmp_path, archive(pickled))).read("item"), di.Placeholder)


@pytest.mark.parametrize("value", [0, torch.ones(2)])
def test_decompression_is_limited(tmp_path, monkeypatch, value):
    monkeypatch.setattr(limits, "DECOMPRESSED_BYTES", 2**20)
    folder = with_item(tmp_path, zstandard.compress(bytes(2**24)), ["stream.zstd/1"], value)
    with pytest.raises(di.CheckpointError, match="decompresses past its limit"):
        di.open(folder).read("item")


@pytest.mark.parametrize(
    ("shape", "words"), [((2**22, 2**22), "of memory"), ((2**40, 2**40), "past the limit")]
)
def test_an_absurd_size_is_refused_before_allocation(tmp_path, shape, words):
    folder = corpus.save({"w": torch.ones(2, 2)}, tmp_path)
    with edited_metadata(folder) as metadata:
        entry = metadata.state_dict_metadata["w"]
        entry.size = entry.chunks[0].sizes = torch.Size(shape)
    with pytest.raises(di.CheckpointError, match=words):
        di.open(folder).read("w")


def test_a_far_list_position_is_refused(tmp_path):
    folder = corpus.save({"w": torch.ones(2)}, tmp_path)
    with edited_metadata(folder) as metadata:
        metadata.planner_data["w"] = ("w", 10**12)
    with pytest.raises(di.CheckpointError, match="flat=True"):
        di.open(folder).state_dict()


def test_text_stays_text(tmp_path):
    key = "<img src=x onerror=alert(1)>\x1b[2J$x$"
    ckpt = di.open(corpus.save({key: torch.ones(2)}, tmp_path / "<script>\x1b"))
    for shown in (ckpt, ckpt.layout(key)):
        assert "<img" not in shown._repr_html_() and "<script" not in shown._repr_html_()
        assert "&lt;img" in shown._repr_html_()
        assert "\x1b" not in repr(shown)


@pytest.mark.parametrize(
    "case",
    ["zstd", "rank_local", "safetensors_format", "hf_consolidated", "hf_sharded", "megatron_0_12"],
)
def test_bad_bytes_give_a_result_or_a_checkpoint_error(tmp_path, case):
    folder, rng, refusals = corpus.copy(case, tmp_path), random.Random(1), 0
    files = sorted(file for file in folder.iterdir() if file.is_file())
    files += [file for file in files if "metadata" in file.name] * 4
    for _ in range(120):
        file = rng.choice(files)
        original = file.read_bytes()
        file.write_bytes(mutated(original, rng))
        try:
            ckpt = di.open(folder)
            repr(ckpt), ckpt.tensors, ckpt.shards, ckpt.files, ckpt.ranks
            for name in ckpt.side_files:
                ckpt.read(name)
            ckpt.state_dict()
        except di.CheckpointError:
            refusals += 1
        file.write_bytes(original)
    assert refusals > 30


def test_no_flipped_byte_of_an_item_gives_wrong_values(tmp_path):
    state = {"a": torch.randn(4, 5), "twin": torch.randn(4, 5)}
    file = corpus.save(state, tmp_path) / "__0_0.distcp"
    original, ckpt = file.read_bytes(), di.open(tmp_path)
    for at in range(len(original)):
        file.write_bytes(original[:at] + bytes([original[at] ^ 1 << at % 8]) + original[at + 1 :])
        with contextlib.suppress(di.CheckpointError):
            assert all(torch.equal(value, state[key]) for key, value in ckpt.state_dict().items())


def test_opening_frames_and_check_import_neither_torch_nor_matplotlib():
    program = """
import sys
import dcp_inspect as di
from dcp_inspect.cli import main
main(["summary", "sample"])
assert "pandas" not in sys.modules
ckpt = di.sample()
ckpt.tensors, ckpt.shards, ckpt.objects, ckpt.files, ckpt.ranks, ckpt._repr_html_()
assert ckpt.check(deep=True).ok
assert not {"torch", "matplotlib"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_place_past_the_largest_possible_file_is_damage(tmp_path):
    entry = {"dtype": "F32", "shape": [2**20], "data_offsets": [2**55, 2**55 + 2**22]}
    header = json.dumps({"w": entry}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(di.DamageError, match="the file is truncated"):
        di.open(tmp_path).read("w")


def test_a_url_that_leads_through_a_file_is_not_found(tmp_path):
    (tmp_path / "file").write_bytes(b"text")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        di.open(f"local://{tmp_path}/file/step")


def test_calls_that_share_their_arguments_are_not_spelled_out_without_end(tmp_path):
    """This pickle of 300 kB would be written anew as 4 GB."""
    first = b"\x80\x02ca\nb\nq\x00(" + b"N" * 200_000 + b"tq\x01\x86"
    pickled = first + b"(" + b"h\x00h\x01R" * 20_000 + b"t\x86."
    (tmp_path / "model.pt").write_bytes(archive(pickled))
    with pytest.raises(di.UnsupportedError, match="its pickle expands past the limit"):
        di.open(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("shared", "use", "refusal"),
    [
        (b"ca\nb\nq\x00(" + b"N" * 999 + b"tq\x01}NNsq\x02", b"h\x00h\x01h\x02\x92", "keywords"),
        (b"X\xe8\x03\x00\x00" + b"a" * 1000 + b"q\x00", b"h\x00h\x00\x93", "limit of 512"),
    ],
    ids=["arguments", "names"],
)
def test_a_large_part_is_not_copied_for_each_use(tmp_path, shared, use, refusal):
    folder = with_item(tmp_path, archive(b"\x80\x02(" + shared + use * 1000 + b"t."))
    with pytest.raises(di.CheckpointError, match=refusal):
        di.open(folder).read("item")
