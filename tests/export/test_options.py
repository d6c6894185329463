"""keys, rename, dtype, shard sizes, and what becomes of objects."""

import collections
import io
import json
import os
import pickle
import re
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect.export.selection.nesting import new_paths
from tests import corpus
from tests.export.reading import DESTINATIONS, assert_same, export, stock_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CASE = "fsdp2_adamw"


@pytest.fixture(scope="module")
def ckpt():
    return di.open(corpus.path(CASE))


def saved(state, folder, **options):
    return di.open(corpus.save(state, folder / "ckpt", **options))


@pytest.mark.parametrize("kind", DESTINATIONS)
def test_keys_rename_and_dtype_together(kind, ckpt, tmp_path):
    report = export(
        ckpt,
        tmp_path,
        kind,
        keys=[re.compile("^model"), "rng_rank0"],
        exclude="*.bias",
        rename=lambda key: key.removeprefix("model."),
        dtype=torch.bfloat16,
    )
    expected = {
        key.removeprefix("model."): value.bfloat16() if value.is_floating_point() else value
        for key, value in corpus.expected(CASE).items()
        if key.startswith(("model", "rng_rank0")) and not key.endswith(".bias")
    }
    assert_same(stock_tensors(report.path, kind), expected)
    assert set(report.keys.new_key) == set(expected) and report.left_out.empty


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rename": lambda key: "same"}, "'same'"),
        ({"rename": {"model.position": "model.embed.weight"}}, "'model.embed.weight'"),
        ({"rename": {"model.position": "optim"}, "format": "torch"}, "'optim'"),
        ({"rename": {"model.positoin": "x"}}, "'model.position'"),
        ({"rename": {"model.position": "__metadata__"}}, "__metadata__"),
        ({"keys": "modle.*"}, "modle"),
        ({"keys": "model.*", "exclude": "*"}, "`exclude`"),
        ({"keys": "optim.param_groups.*"}, 'format="torch"'),
        ({"dtype": torch.int8}, "int8"),
        ({"format": "onnx"}, "onnx"),
        ({"mesh": 2, "placements": "Shard(0)"}, "`mesh`"),
        ({"format": "dcp", "mesh": 2}, "placements="),
        ({"format": "dcp", "mesh": (2, 2), "placements": ["Shard(0)"]}, "placement"),
        ({"format": "dcp", "mesh": 2, "placements": ["StridedShard(0, 2)"]}, "StridedShard"),
        ({"max_shard_size": "lots"}, "`max_shard_size`"),
        ({"max_shard_size": 0}, "`max_shard_size`"),
        ({"executor": 4}, "concurrent.futures.Executor"),
    ],
)
def test_refusals_write_nothing(options, named, ckpt, tmp_path):
    """The error names the key, the argument or the value that is at fault."""
    with pytest.raises(di.CheckpointError, match=named):
        ckpt.export(tmp_path / "new" / "out", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        (("model", "_orig_mod.a.w"), "model.a.w", ("model", "a.w")),
        (("model", "a.w"), "a.w", ("a.w",)),
        (("model", "a.w"), "net.a.w", ("net", "a.w")),
        (("model", "a.w"), "model.module.a.w", ("model", "module.a.w")),
        (("app", "model", "a.w"), "model.a.w", ("model", "a.w")),
        (("model", "a.w"), "app.model.a.w", ("app.model", "a.w")),
        (("opt", "state", "m.w", "step"), "opt.state.w.step", ("opt", "state", "w", "step")),
        (("opt", "groups", 0, "lr"), "optim.groups.0.lr", ("optim", "groups", 0, "lr")),
        (("a", "b", "m.w", "c"), "z.b.w.d", ("z", "b", "w.d")),
        (("model", "model.norm.w"), "model.norm.w", ("model.norm.w",)),
        (("model", "_orig_mod.model.norm.w"), "model.norm.w", ("model.norm.w",)),
        (("model", "_orig_mod.model.w"), "model.model.w", ("model", "model.w")),
        (("list", 0), "0", ("0",)),
        (("model", "w"), "model", ("model",)),
        (("w",), "x.y.z", ("x.y.z",)),
    ],
)
def test_a_renamed_key_keeps_its_nesting(path, name, expected):
    key = ".".join(map(str, path))
    assert new_paths({key: name}, {key: path}) == {name: expected}


def test_torchs_converter_nests_a_renamed_dcp_export(ckpt, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    rename = lambda key: key.replace("optim.", "adam.").replace("embed", "tokens")  # noqa: E731
    dcp_to_torch_save(export(ckpt, tmp_path, "dcp", rename=rename).path, tmp_path / "state.pt")
    state, before = torch.load(tmp_path / "state.pt"), ckpt.state_dict()
    assert repr(state["adam"]["param_groups"]) == rename(repr(before["optim"]["param_groups"]))
    moment = state["adam"]["state"]["tokens.weight"]["exp_avg"]
    assert torch.equal(moment, before["optim"]["state"]["embed.weight"]["exp_avg"])
    assert torch.equal(state["model"]["tokens.weight"], before["model"]["embed.weight"])


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        ("float16", [65504.0, 65519.0, float("inf"), float("nan")], [65520.0, -1e9]),
        ("bf16", [3.38e38, float("-inf")], [3.4e38]),
        ("float8_e4m3fn", [448.0, -460.0, float("nan")], [470.0, -1e4, float("inf")]),
        (torch.float8_e5m2, [57344.0, float("inf")], [62000.0]),
        (np.float32, [1e38], [1e39, 1e300]),
    ],
)
def test_overflow_is_counted(dtype, fits, overflows, tmp_path):
    values = {"fits": fits, "overflows": fits + overflows}
    state = {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}
    ckpt = saved(state | {"ids": torch.tensor([10**6])}, tmp_path)
    with pytest.warns(RuntimeWarning, match="'overflows'") as caught:
        report = export(ckpt, tmp_path, "torch", dtype=dtype)
    assert caught[0].filename.endswith("reading.py")
    (finding,) = report.findings.itertuples()
    assert (finding.code, finding.key) == ("cast-overflow", "overflows")
    assert f" {len(overflows)} value" in finding.message
    loaded = torch.load(report.path)
    assert corpus.same_bits(loaded["overflows"], state["overflows"].to(loaded["fits"].dtype))
    assert loaded["ids"].tolist() == [10**6]


def test_a_cast_leaves_other_kinds_of_tensor_alone(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        report = export(di.open(corpus.path("single_process_zoo")), tmp_path, "dcp", dtype="half")
    expected = {
        key: value.half() if value.is_floating_point() else value
        for key, value in corpus.expected("single_process_zoo").items()
    }
    found = stock_tensors(report.path, "dcp")
    for key, value in expected.items():
        torch.testing.assert_close(found[key], value, rtol=0, atol=0, equal_nan=True)


def test_casting_step_counters_is_pointed_out(ckpt, tmp_path):
    codes = set(export(ckpt, tmp_path, "dcp", dtype="bfloat16").findings.code)
    assert codes == {"step-counter-cast"}


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({}, False),
        ({"dtype": "bfloat16"}, True),
        ({"exclude": "*_inv"}, True),
        ({"keys": "w"}, False),
    ],
)
def test_a_scaled_weight_needs_its_scale(options, warned, tmp_path):
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    state = {"a.weight": weight, "a.weight_scale_inv": torch.ones(1, 1), "w": weight.clone()}
    findings = export(saved(state, tmp_path), tmp_path, "file", **options).findings
    assert (
        findings[["code", "key"]].to_numpy().tolist()
        == [["scale-not-applied", "a.weight"]] * warned
    )


def test_a_dtype_that_safetensors_lacks(tmp_path):
    state = {"z": torch.tensor([1 + 2j], dtype=torch.complex128), "w": torch.ones(1)}
    ckpt = saved(state, tmp_path)
    with pytest.raises(di.CheckpointError, match=r"'z'.*complex128"):
        export(ckpt, tmp_path, "file")
    assert_same(stock_tensors(export(ckpt, tmp_path, "torch").path, "torch"), state)


def test_a_folder_is_cut_at_the_shard_size(ckpt, tmp_path):
    path = export(ckpt, tmp_path, "folder", max_shard_size="2kB").path
    index = json.loads((path / "model.safetensors.index.json").read_text())
    expected, sizes = corpus.expected(CASE), collections.defaultdict(list)
    for key, file in index["weight_map"].items():
        sizes[file].append(expected[key].nbytes)
    count = len(sizes)
    assert [*sizes] == [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    assert count > 2 and all(sum(file) <= 2000 or len(file) == 1 for file in sizes.values())
    assert index["metadata"]["total_size"] == sum(map(sum, sizes.values()))
    assert_same(stock_tensors(path, "folder"), expected)
    assert di.open(path).check(deep=True).ok


def test_a_name_of_another_format_is_pointed_out(ckpt, tmp_path):
    assert "misleading-name" in set(ckpt.export(tmp_path / "model.pt", "safetensors").findings.code)


@pytest.mark.parametrize("name", ["a.pt", "a.pth", "last.CKPT"])
def test_a_name_of_torch_gets_its_format(ckpt, tmp_path, name):
    report = ckpt.export(f"'{tmp_path / name}' ")
    assert torch.load(report.path).keys() == ckpt.state_dict().keys()
    assert "misleading-name" not in set(report.findings.code)


def test_replace_changes_the_values_of_exported_keys(tmp_path):
    source = di.open({"lr": 0.5, "w": torch.ones(2), "b": torch.ones(3)})
    report = source.export(tmp_path / "a.pt", replace={"lr": 2.0, "w": torch.zeros(2)})
    expected = {"lr": 2.0, "w": torch.zeros(2), "b": torch.ones(3)}
    assert repr(torch.load(report.path)) == repr(expected)
    for wrong in ({"w": torch.zeros(3)}, {"w": 0}, {"lr": object()}, {"b": torch.ones(3)}, ["w"]):
        with pytest.raises(ValueError):
            source.export(tmp_path / "b.pt", exclude="b", replace=wrong)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_objects_are_never_run_and_plain_torch_load_opens_the_file(tmp_path):
    sprung = tmp_path / "sprung"
    ckpt = saved({"trap": Trap(sprung), "array": np.arange(3), "lr": 0.1}, tmp_path)
    export(ckpt, tmp_path, "dcp", allow_code=True)
    plain = export(ckpt, tmp_path / "plain", "torch")
    trusting = export(ckpt, tmp_path / "trusting", "torch", weights_only=False, allow_code=True)
    for report, code in ((plain, "object-as-bytes"), (trusting, "object-needs-trust")):
        assert list(report.findings.key[report.findings.code == code]) == ["trap", "array"]
    state = torch.load(plain.path)
    assert state["lr"] == 0.1 and state["trap"] == ckpt.read("trap", raw=True)
    assert torch.load(io.BytesIO(state["array"]), weights_only=False).tolist() == [0, 1, 2]
    with pytest.raises(pickle.UnpicklingError):
        torch.load(trusting.path)
    assert not sprung.exists()
    assert torch.load(trusting.path, weights_only=False)["array"].tolist() == [0, 1, 2]
    assert sprung.exists()


def test_tensors_inside_objects_keep_their_own_storages(tmp_path):
    base, shared = torch.arange(6.0), [1, "x" * 50]
    first = ({"0": base[:2], "1": base[2:], "cpu": torch.ones(2).byte()}, "0", shared, shared)
    second = (torch.zeros(3), torch.nn.Linear(1, 1).state_dict(), {1, 2}, b"\xff", 2**80, 1j)
    ckpt = saved({"w": torch.full((2,), 7), "first": first, "second": second}, tmp_path)
    report = export(ckpt, tmp_path, "torch")
    state = torch.load(report.path)
    assert report.findings.empty and repr(state) == repr(
        {"w": torch.full((2,), 7), "first": first, "second": second}
    )
    parts = state["first"]
    assert parts[2] is parts[3] and parts[0]["0"].data_ptr() + 8 == parts[0]["1"].data_ptr()


def test_objects_that_a_planner_wrote_as_bare_pickles(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(pickle.dumps(value, 4))

    names = ["x" * 40]
    state = {"a": (names, names, "k", "k"), "b": ({"k": 1.5}, [names]), "c": (b"raw",)}
    ckpt = saved(state, tmp_path, planner=Planner())
    assert torch.load(export(ckpt, tmp_path, "torch").path)["b"] == state["b"]
    path = export(ckpt, tmp_path / "all", "torch", weights_only=False).path
    assert torch.load(path, weights_only=False) == state
