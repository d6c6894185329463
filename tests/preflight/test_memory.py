"""Tied and meta tensors, which a load does not treat as one expects."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests import versions
from tests.preflight.support import codes, keys_of, load, saved
from tests.preflight.training import Job, Net, Variant

PARTIAL = dcp.DefaultLoadPlanner(allow_partial_load=True)
VIEWS = {
    "the same": lambda w: {"a": w, "b": w},
    "transposed": lambda w: {"a": w, "b": w.T},
    "a slice": lambda w: {"a": w, "b": w[1:3]},
    "overlapping columns": lambda w: {"a": w[:, :3], "b": w[:, 2:]},
    "other columns": lambda w: {"a": w[:, :2], "b": w[:, 2:]},
    "other rows": lambda w: {"a": w[:2], "b": w[2:]},
}


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_shared_memory_is_an_error_exactly_when_a_value_is_overwritten(tmp_path, views, equal):
    state = {key: view.clone() for key, view in views(torch.rand(4, 4)).items()}
    state["b"] = state["b"].double() + (not equal)  # so that checksums cannot tell
    ckpt, target = saved(state, tmp_path), views(torch.zeros(4, 4))
    reports = [ckpt.preflight(t) for t in (target, views(torch.empty(4, 4, device="meta")))]
    assert load(target, ckpt) is None
    right = all(target[key].equal(state[key].float()) for key in state)
    assert [codes(report) for report in reports] == [set() if right else {"tied-conflict"}] * 2


def test_a_tied_key_that_is_not_saved_is_filled_through_its_tie(tmp_path):
    old, new = Net(Variant(tied=True)), Net(Variant(tied=True))
    ckpt = saved({k: v for k, v in old.state_dict().items() if k != "head.weight"}, tmp_path)
    report = ckpt.preflight(new.state_dict(), planner=PARTIAL)
    assert report.ok and keys_of(report, "key-missing") == {"head.weight"}
    assert load(new.state_dict(), ckpt, planner=PARTIAL) is None
    assert new.head.weight.equal(old.head.weight)


@pytest.mark.parametrize("form", ["module", "dict", "wrapper"])
def test_a_meta_tensor_outside_the_state_dict(tmp_path, form):
    if form == "wrapper":
        versions.skip_on_torch_2_6("cannot call get_state_dict on the meta device")

    def target(job):
        state = {"module": job.model, "dict": job.model.state_dict()}.get(form)
        return {"job": job} if state is None else {"model": state}

    ckpt = saved(target(Job(Variant(stepped=True, optimizer="sgd"))), tmp_path)
    job = Job(Variant(meta=True, table=True, optimizer="sgd"), allocated=False)
    job.model.first.cache = torch.empty(2, device="meta")
    if form == "dict":
        assert "made_from" in str(ckpt.preflight(target(job)).not_checked)
    report = ckpt.preflight(target(job), made_from=job.model if form == "dict" else ())
    assert keys_of(report, "meta-unfilled") == {"table", "first.cache"}
    job.model.table, job.model.first.cache = torch.arange(3.0), torch.ones(2)
    assert ckpt.preflight(target(job), made_from=job.model).ok


def test_a_meta_model_that_is_not_loaded_does_not_matter(tmp_path):
    ckpt = saved({"model": nn.Linear(2, 2, bias=False)}, tmp_path)
    with torch.device("meta"):
        model = Net(Variant(table=True))
    assert ckpt.preflight({"model": model.first.state_dict()}).ok


def test_a_partial_load_leaves_a_meta_tensor_without_a_value(tmp_path):
    ckpt = saved({"a": torch.ones(2)}, tmp_path)
    for device, ok in (("cpu", True), ("meta", False)):
        target = {"a": torch.ones(2, device=device), "new": torch.ones(3, device=device)}
        report = ckpt.preflight(target, planner=PARTIAL)
        assert report.ok == ok and keys_of(report, "key-missing") == {"new"}
