"""What stock torch would import or call is named, and nothing of it is run.

The pickles here are only ever followed by the package. None is given to `pickle` or torch, except
one that makes a folder inside the test's own.
"""

import argparse
import collections
import enum
import functools
import io
import operator
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect.cli import main
from dcp_inspect.formats.pickle.imports import imports_of
from tests import corpus
from tests.check.reports import check, codes, the

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Call:
    """Is pickled as a call of `function`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced

    def __call__(self):  # so that it can be the function of another
        raise AssertionError


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Inner:
        pass


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def stack_global(module, name):
    texts = b"".join(b"\x8c%c%b" % (len(text), text) for text in (module, name))
    return b"\x80\x04" + texts + b"\x93"


MKDIR = Call(os.mkdir, "marker")
MKDIR_NAME = f"{os.mkdir.__module__}.mkdir"


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (MKDIR, MKDIR_NAME),
        (Call(eval, "1"), "builtins.eval"),
        (Call(functools.partial(os.mkdir, "marker")), MKDIR_NAME),
        (Call(list, Call(map, os.mkdir, ["marker"])), MKDIR_NAME),
        (Call(Call(getattr, pathlib.Path("marker"), "touch")), "Path.touch"),
        (Call(dict, Call(getattr, Colour, "__dict__")), "__dict__"),
        (Call(getattr, Colour, Call(str, "RED")), "builtins.getattr"),
        (Call(operator.attrgetter("real"), 1), "attrgetter"),
        (Call(pickle.loads, pickle.dumps(MKDIR)), MKDIR_NAME),
        (Call(pickle.loads, Call(bytes, 3)), "pickle.loads"),
        (Call(torch.storage._load_from_bytes, saved(MKDIR)), MKDIR_NAME),
        (
            Call(
                torch.storage._load_from_bytes, saved(MKDIR, _use_new_zipfile_serialization=False)
            ),
            MKDIR_NAME,
        ),
        (Call(torch.load, "other.pt"), "torch.serialization.load"),
    ],
)
def test_a_call_is_seen_however_it_is_reached(value, name, protocol):
    (called,) = imports_of(pickle.dumps(value, protocol)).hazards_called
    assert called.endswith(name)


@pytest.mark.parametrize(
    ("pickled", "name"),
    [
        (b"cnt\nmkdir\n(Vmarker\ntR.", "nt.mkdir"),
        (b"(Vmarker\nios\nmkdir\n.", "os.mkdir"),
        (b"(cos\nmkdir\nVmarker\no.", "os.mkdir"),
        (stack_global(b"logging", b"os.mkdir") + b"\x8c\x01m\x85R.", "logging.os.mkdir"),
        (b"\x80\x02cos\nmkdir\n)R0K\x01.", "os.mkdir"),
        (b"\x80\x02cos\nmkdir\n)R\xff", "os.mkdir"),
        (b"\x80\x02cargparse\nNamespace\n)R}V__setstate__\ncos\nmkdir\nsbVmarker\nb.", "os.mkdir"),
        (b"\x80\x02]q\x00\x85q\x01h\x00cos\nmkdir\na0cmy\nf\nh\x01R.", "os.mkdir"),
    ],
    ids=["alias", "INST", "OBJ", "dotted", "discarded", "broken", "__setstate__", "memo"],
)
def test_a_call_is_seen_however_it_is_spelled(pickled, name):
    assert imports_of(pickled).hazards_called == {name}


@pytest.mark.parametrize("protocol", [2, 5])
def test_ordinary_values_are_no_hazard(protocol):
    values = [
        argparse.Namespace(path=pathlib.Path("data"), join=os.path.join, act=torch.relu),
        (Colour.RED, Outer.Inner, np.ones(3), np.random.default_rng(0), os.stat(".")),
        (torch.ones(2), torch.nn.Linear(1, 1).eval, functools.partial(max, 1), len),
        collections.defaultdict(list, text=["cos\nsystem\n", b"cos\nsystem\n)R."]),
    ]
    found = imports_of(pickle.dumps(values, protocol))
    assert not (found.hazards_called or found.hazards_held or found.is_partial)
    assert "argparse.Namespace" in found.foreign


def folder_with(tmp_path, value):
    return corpus.save({"w": torch.ones(2), "config": value}, tmp_path / "ckpt")


def test_torch_runs_what_the_check_says_it_would(tmp_path):
    path = folder_with(tmp_path, Call(os.mkdir, str(tmp_path / "marker")))
    report = check(path, deep=True)
    finding = the(report, "load-runs-code")
    assert (finding["severity"], finding["key"]) == ("error", "config")
    assert MKDIR_NAME in finding["message"] and set(report.intact_keys) == {"w", "config"}
    assert not (tmp_path / "marker").exists()
    dcp.load({"config": 0}, checkpoint_id=path)
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (argparse.Namespace(lr=1), [("load-imports", "info")]),
        (
            functools.partial(os.mkdir, "marker"),
            [("load-runs-code", "warning"), ("load-imports", "info")],
        ),
        ((1, {2}, b"3", torch.Size([4]), torch.ones(5)), []),
    ],
    ids=["a class", "a function that is only named", "plain values"],
)
def test_a_check_and_an_export_say_the_same(value, expected, tmp_path):
    ckpt = di.open(folder_with(tmp_path, value))
    for report in (ckpt.check(deep=True), ckpt.export(tmp_path / "copy", format="dcp")):
        assert list(zip(report.findings.code, report.findings.severity, strict=True)) == expected


def test_a_quick_check_sees_the_metadata_and_an_export_cures_it(tmp_path):
    path = folder_with(tmp_path, 1)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.storage_meta.modules = [MKDIR]
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert the(check(path), "load-runs-code")["severity"] == "error"
    assert not codes(di.open(path).export(tmp_path / "copy", format="dcp", salvage=True))
    assert not codes(check(tmp_path / "copy", deep=True))


@pytest.mark.parametrize("form", ["attribute", "instead"])
def test_tensor_items_are_looked_into(form, tmp_path):
    class Hazardous(torch.Tensor):
        def __reduce_ex__(self, protocol):
            function, arguments = torch.ones(2).__reduce_ex__(protocol)
            return (function, (*arguments[:5], [MKDIR])) if form == "attribute" else MKDIR.reduced

    state = {f"w{n}": torch.ones(2).as_subclass(Hazardous) for n in range(6)}
    findings = check(corpus.save(state, tmp_path / "ckpt"), deep=True).findings
    assert set(findings.key[findings.code == "load-runs-code"]) == set(state)


def zipped_again(data):
    old, buffer = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return buffer.getvalue()


def test_side_files_are_looked_into(tmp_path):
    path = corpus.save({"w": torch.ones(2)}, tmp_path / "step_1" / "model")
    files = {
        "common.pt": saved(MKDIR),
        "old.pth": saved(MKDIR, _use_new_zipfile_serialization=False),
        "zipped.pt": zipped_again(saved(MKDIR)),
        "text.pkl": pickle.dumps(MKDIR, 0),
        "random_states_0.pkl": pickle.dumps(MKDIR),
    }
    for name, data in (files | {"tokens.bin": b"cat\nand\ndog"}).items():
        (path / name).write_bytes(data)
    findings = check(path, deep=True).findings
    assert set(findings.file[findings.code == "load-runs-code"]) == set(files)
    assert "load-imports" not in set(findings.code)


def test_a_torch_file_is_looked_into(tmp_path):
    torch.save({"w": torch.ones(2), "config": MKDIR}, tmp_path / "model.pt")
    assert the(check(tmp_path / "model.pt", deep=True), "load-runs-code")["file"] == "model.pt"


@pytest.mark.parametrize("options", [{"format": "dcp"}, {"format": "torch", "weights_only": False}])
def test_an_export_refuses_to_carry_a_call_unless_told(options, tmp_path):
    ckpt = di.open(folder_with(tmp_path, MKDIR))
    with pytest.raises(di.CheckpointError, match=r"mkdir.*allow_code=True"):
        ckpt.export(tmp_path / "copy", salvage=True, **options)
    assert not (tmp_path / "copy").exists()
    assert "load-runs-code" in codes(ckpt.export(tmp_path / "copy", allow_code=True, **options))
    assert not codes(ckpt.export(tmp_path / "clean", exclude="config", **options))


def test_a_plain_torch_export_carries_a_call_as_bytes(tmp_path):
    di.open(folder_with(tmp_path, MKDIR)).export(tmp_path / "copy.pt")
    assert check(tmp_path / "copy.pt", deep=True).ok


def test_the_flag(tmp_path):
    command = ["export", str(folder_with(tmp_path, MKDIR)), str(tmp_path / "copy"), "--format=dcp"]
    assert main(command) == 2
    assert main([*command, "--allow-code"]) == 0
