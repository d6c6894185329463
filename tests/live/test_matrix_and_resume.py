import io

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_inspect as di
from dcp_inspect.live.trips import runner
from tests import versions
from tests.live.processes import errors

LAYOUTS = [(2, "Shard(0)"), (2, [Shard(1)]), ({"dp": 1, "tp": 2}, "R, S(0)"), (3, "Replicate()")]


def test_sixteen_pairs_take_two_launches_for_each_world_size(monkeypatch):
    sizes, run = [], runner.run_ranks
    monkeypatch.setattr(
        runner, "run_ranks", lambda fn, n, *rest: sizes.append(n) or run(fn, n, *rest)
    )
    matrix = di.roundtrip_matrix(LAYOUTS)
    assert sizes == [2, 3, 2, 3]
    assert matrix.ok and matrix.pairs.ok.tolist() == [True] * 16
    read = matrix.pairs.set_index(["save", "load"]).bytes_read["2 ranks [Shard(0)]"]
    assert read["2 ranks [Shard(1)]"] == 2 * read["2 ranks [Shard(0)]"]
    assert matrix.reports[4].checkpoint.shards.sizes.tolist() == [(50, 15)] * 2


@versions.needs_rank_local
def test_the_frame_and_the_heat_map_show_which_pairs_fail():
    matrix = di.roundtrip_matrix(LAYOUTS[:2], LAYOUTS[:3], use_collectives=False)
    assert not matrix.ok
    assert matrix.pairs.ok.tolist() == [True, False, True, False, True, False]
    assert matrix.pairs.codes[1] == ("not-restored",)
    assert "From 2 ranks [Shard(0)] to 2 ranks [Shard(1)]" in matrix.findings.message[0]
    for value in ("ok", "bytes_read", "load_seconds"):
        figure = matrix.plot(value)
        red = figure.axes[0].images[0].get_array().mask
        assert red.ravel().tolist() == (~matrix.pairs.ok).tolist()
    figure.savefig(io.BytesIO())


def test_a_matrix_of_ones_own_state_carries_on_after_a_failed_load():
    def build(mesh, placements=None):
        whole = torch.ones(4 + mesh.ndim)
        return {"weight": distribute_tensor(whole, mesh, placements or [Shard(0)] * mesh.ndim)}

    matrix = di.roundtrip_matrix([(1, 2), 2, (2, "Replicate()")], build=build)
    assert matrix.pairs.ok.tolist() == [True, False, False] + [False, True, True] * 2


@pytest.mark.parametrize(
    ("saves", "words"),
    [
        ([], "Give a list"),
        ((2, "Shard(0)"), "Give a list"),
        ([2], "needs build="),
        ([((2, 2), "Shard(0)")], "one placement for each"),
        ([(2, "Shard(5)")], "does not fit"),
    ],
)
def test_bad_layouts_are_refused_before_a_launch(saves, words):
    with pytest.raises(di.CheckpointError, match=words):
        di.roundtrip_matrix(saves)


def fresh(mesh):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def prepared(mesh):
    state = fresh(mesh)
    get_optimizer_state_dict(state["model"], state["optimizer"])
    return state


def step(state, mesh, number):
    batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(number))
    loss = (state["model"](batch) - 1).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss if mesh.get_rank() == mesh.size() - 1 else None


def test_a_whole_state_resumes_with_the_same_losses():
    report = di.check_resume(prepared, step, 2, 1, steps_before=2, steps_after=4)
    assert report.ok, report
    assert report.losses.step.tolist() == [2, 3, 4, 5]
    assert report.losses.resumed.tolist() == report.losses.uninterrupted.tolist()
    assert report.losses.resumed.nunique() == 4


def test_lost_optimizer_state_shows_from_the_second_loss():
    report = di.check_resume(fresh, step, 1)
    assert report.losses.close.tolist() == [True, False, False]
    assert {code for code, _ in errors(report)} == {"not-loaded", "loss-diverges"}
    assert "The first loss matched" in repr(report)


def test_state_that_was_never_saved_shows_only_in_the_losses():
    def noisy(state, mesh, number):
        return step(state, mesh, number) + torch.rand(())

    report = di.check_resume(prepared, noisy, 1)
    assert errors(report) == {("loss-diverges", None)}
    assert "state that build does not return" in report.findings.fix[0]


@pytest.mark.parametrize("loss", [None, float("nan"), float("inf")])
def test_a_run_without_usable_losses_is_no_pass(loss):
    report = di.check_resume(lambda mesh: {"step": 1}, lambda *_: loss, 1)
    assert errors(report) == {("no-loss", None)}


def averaged(mesh):
    average = torch.zeros(1, 3)
    return prepared(mesh) | {"average": average, "seen": 0, "log": {"losses": [0.5]}}


def test_state_that_never_reaches_the_loss_is_compared_at_the_end():
    updates = []  # each run has its own, and none saves it

    def warming_up(state, mesh, number):
        loss = step(state, mesh, number)
        updates.append(number)
        state["average"].lerp_(state["model"].weight.detach(), 1 / len(updates))
        state["seen"] += len(updates)
        state["log"]["losses"] = [0.5] * len(updates)
        return loss

    report = di.check_resume(averaged, warming_up, 2, 1)
    assert report.losses.close.all() and {code for code, _ in errors(report)} == {"state-diverges"}
    differing = set(report.final.query("status == 'differs'").key)
    assert differing == {"average", "seen", "log.losses"}
    ignoring = di.check_resume(averaged, warming_up, 1, ignore=["average", "seen", "log.*"])
    assert ignoring.ok and "'average'" in ignoring.not_checked[-1]


def test_rounding_on_another_mesh_is_no_divergence():
    def build(mesh):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        get_optimizer_state_dict(model, optimizer)
        return {"model": model, "optimizer": optimizer, "total": 0.0}

    def data_parallel(state, mesh, number):
        batch = torch.randn(12, 5, 8, generator=torch.Generator().manual_seed(number))
        mine = batch.chunk(mesh.size())[mesh.get_rank()]
        loss = (state["model"](mine) - mine.flip(1)).square().mean() / mesh.size()
        loss.backward()
        for tensor in (loss := loss.detach(), *(p.grad for p in state["model"].parameters())):
            torch.distributed.all_reduce(tensor)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["total"] += loss.item()
        return loss

    report = di.check_resume(build, data_parallel, 2, 3)
    assert report.ok, report
    # The bias of attention's keys has no gradient but noise.
    assert list(report.final.query("status != 'close'").key) == ["model.self_attn.in_proj_bias"]
    assert "rounding can explain" in report.not_checked[-1]


def test_one_later_step_is_too_few():
    with pytest.raises(di.CheckpointError, match="first resumed loss still matches"):
        di.check_resume(fresh, step, 1, steps_after=1)
