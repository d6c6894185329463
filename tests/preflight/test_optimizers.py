import contextlib
import copy

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import dcp_inspect as di
from tests import versions
from tests.preflight.support import (
    assert_same_training_state,
    codes,
    keys_of,
    load,
    message,
    network,
    saved,
    statuses,
    trained,
)

PARTIAL = DefaultLoadPlanner(allow_partial_load=True)


def named(model, optimizer, **options):
    pair = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optim"), pair, strict=True))


class App:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return named(self.model, self.optimizer)

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )


def fresh(seed=1, **options):
    model = network(seed)
    return model, torch.optim.Adam(model.parameters(), **options)


@pytest.fixture
def numbered(tmp_path):
    model = network()
    return saved({"model": model, "optim": trained(model)}, tmp_path)


@pytest.fixture
def by_name(tmp_path):
    model = network()
    return saved(named(model, trained(model)), tmp_path)


def test_a_fresh_optimizer_restores_nothing(numbered):
    model, optimizer = fresh()
    report = numbered.preflight({"model": model, "optim": optimizer})
    assert codes(report) == {"optimizer-state-unread"}
    assert (report.keys.status == "unread").sum() == 18
    assert load({"model": model, "optim": optimizer}, numbered) is None
    assert not optimizer.state

    trained(model, optimizer, steps=1)
    assert numbered.preflight({"model": model, "optim": optimizer}).findings.empty


@pytest.mark.parametrize("flat", [False, True])
def test_gradients_stop_torch_from_creating_the_state(tmp_path, flat):
    model = network()
    ckpt = saved(named(model, trained(model), flatten_optimizer_state_dict=flat), tmp_path)
    model, optimizer = fresh()
    model(torch.ones(3)).sum().backward()
    target = named(model, optimizer, flatten_optimizer_state_dict=flat)
    report = ckpt.preflight(target)
    assert codes(report) == {"optimizer-state-unread"}
    assert "zero_grad" in report.findings.fix[0]
    assert load(target, ckpt) is None
    optimizer.zero_grad()
    assert ckpt.preflight(named(model, optimizer, flatten_optimizer_state_dict=flat)).ok


@pytest.mark.parametrize("hollow", [{}, {"state": {}}])
def test_an_empty_dict_is_no_destination(by_name, hollow):
    report = by_name.preflight({"model": network(), "optim": hollow})
    assert codes(report) == {"optimizer-state-unread"}


def test_a_fresh_optimizer_is_noticed_behind_a_wrong_name(numbered):
    model, optimizer = fresh()
    report = numbered.preflight({"model": model, "optimizer": optimizer})
    assert {"rename-needed", "optimizer-state-unread"} <= codes(report)


def test_loading_only_the_model_is_normal(by_name):
    report = by_name.preflight({"model": network()})
    assert report.findings.severity.tolist() == ["info"]
    assert "6 keys, 224 B" in repr(report)
    assert not report.rename


def test_an_optimizer_without_state_is_clean(tmp_path):
    model = network()
    optimizer = trained(model, torch.optim.SGD(model.parameters(), lr=0.1))
    target = {"model": model, "optim": optimizer}
    assert saved(target, tmp_path).preflight(target).findings.empty


def test_a_wrapper_that_creates_the_state_is_undone(tmp_path):
    model = network()
    ckpt = saved({"app": App(model, trained(model))}, tmp_path)
    model, optimizer = fresh(weight_decay=0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    attributes = set(vars(optimizer))
    assert ckpt.preflight({"app": App(model, optimizer)}).ok is False  # initial_lr was not saved
    assert optimizer.state_dict() == before[1]
    assert set(vars(optimizer)) == attributes
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())

    model, optimizer = fresh()
    assert ckpt.preflight({"app": App(model, optimizer)}).findings.empty
    assert not optimizer.state


def test_an_optimizer_behind_a_closure_is_undone_and_not_checked(tmp_path):
    model = network()
    ckpt = saved({"app": App(model, trained(model))}, tmp_path)
    app = App(*fresh())

    class Hiding:
        def state_dict(self):
            return app.state_dict()

        def load_state_dict(self, state):
            app.load_state_dict(state)

    report = ckpt.preflight({"app": Hiding()})
    assert report.ok and "made_from" in str(report.not_checked)
    assert not app.optimizer.state and app.optimizer.param_groups[0]["lr"] == 0.001
    assert "made_from" not in str(ckpt.preflight({"app": Hiding()}, made_from=app).not_checked)


def test_a_wrapper_on_the_meta_device(tmp_path):
    versions.skip_on_torch_2_6("raises in get_state_dict for a model on the meta device")
    model = network()
    ckpt = saved({"app": App(model, trained(model))}, tmp_path)
    with torch.device("meta"):
        model, optimizer = fresh()
    assert ckpt.preflight({"app": App(model, optimizer)}).findings.code.tolist() == ["meta-target"]
    assert not optimizer.state and model[0].weight.is_meta


def test_a_wrapper_that_fails_half_way_is_undone(by_name):
    class Failing(torch.optim.Adam):
        def step(self, closure=None):
            raise RuntimeError("no kernel")

    model = network()
    optimizer = Failing(model.parameters(), lr=0.5)
    report = by_name.preflight({"app": App(model, optimizer)})
    assert keys_of(report, "target-invalid") == {"app"}
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_parameter_that_never_had_a_gradient(tmp_path):
    model = network()
    model[1].bias.requires_grad_(False)
    ckpt = saved(named(model, trained(model)), tmp_path)
    target = named(*fresh())
    report = ckpt.preflight(target)
    assert report.findings.code.tolist() == ["parameter-state-missing"]
    assert keys_of(report, "parameter-state-missing") == {"optim.state.1.bias.step"}
    assert "Missing key" in load(target, ckpt)
    assert ckpt.preflight(target, planner=DefaultLoadPlanner(allow_partial_load=True)).ok


def test_a_parameter_that_is_now_frozen(by_name):
    model, optimizer = fresh()
    model[1].bias.requires_grad_(False)
    target = named(model, optimizer)
    report = by_name.preflight(target)
    assert report.findings.code.tolist() == ["parameter-state-unread"]
    assert report.ok and keys_of(report, "parameter-state-unread") == {"optim.state.1.bias.step"}
    assert load(target, by_name) is None


def test_a_trainable_parameter_without_state_is_an_error(numbered):
    model, optimizer = fresh()
    trained(model, optimizer)
    del optimizer.state[model[1].bias]
    report = numbered.preflight({"model": model, "optim": optimizer})
    assert codes(report) == {"parameter-state-unread"}
    assert "parameter 3 ('1.bias')" in message(report, "parameter-state-unread")


def test_partly_missing_state_is_told_apart(by_name):
    report = by_name.preflight(named(*fresh(amsgrad=True)))
    assert report.findings.code.tolist() == ["parameter-state-partial"] * 6
    assert report.findings.key[0] == "optim.state.0.weight.max_exp_avg_sq"


def test_a_group_of_another_size(numbered):
    model = network()
    target = {"optim": trained(model, torch.optim.Adam(model[:2].parameters()))}
    assert codes(numbered.preflight(target)) == {"parameter-group-mismatch"}
    assert "doesn't match the size" in load(target, numbered)


def test_parameters_in_another_order(tmp_path):
    model = network()
    parameters = list(model[1:].named_parameters())
    ckpt = saved({"optim": trained(model, torch.optim.Adam(parameters))}, tmp_path)
    swapped = trained(model, torch.optim.Adam(parameters[2:] + parameters[:2]))
    report = ckpt.preflight({"optim": swapped})
    assert keys_of(report, "parameter-group-mismatch") == {"optim.param_groups.0.params"}


def test_names_inside_optimizer_keys_and_groups_are_renamed(tmp_path):
    def grouped(model, rates):
        halves = (model[:1], model[1:])
        return torch.optim.Adam(
            [{"params": h.parameters(), "lr": lr} for h, lr in zip(halves, rates, strict=True)]
        )

    old = network()
    old[0].bias.requires_grad_(False)
    old_optimizer = trained(old, grouped(old, (0.5, 0.25)))
    outer = torch.nn.ModuleDict({"backbone": old})
    state = named(outer, old_optimizer)
    ckpt = saved({"model": state["model"], "optimizer": state["optim"]}, tmp_path)

    model = network(1)
    model[0].bias.requires_grad_(False)
    optimizer = grouped(model, (1e-3, 1e-3))
    target = {"app": App(model, optimizer)}
    report = ckpt.preflight(target)
    assert ckpt.preflight(target, rename=report.rename).findings.empty
    assert load(target, ckpt, planner=di.RenamingPlanner(report.rename)) is None
    assert_same_training_state(optimizer, old_optimizer)
    torch.testing.assert_close(model.state_dict(), old.state_dict(), rtol=0, atol=0)


def test_saved_names_reach_a_live_optimizer_in_any_order(tmp_path):
    old = network()
    old_optimizer = trained(old)
    ckpt = saved(named(old, old_optimizer), tmp_path)
    model = network(1)
    optimizer = trained(model, torch.optim.Adam([*model.parameters()][::-1]))
    target = {"model": model, "optim": optimizer}
    rename = ckpt.preflight(target).rename
    assert rename["optim.state.0.weight.step"] == "optim.state.5.step"
    assert rename.rules == ("number the parameters",)
    assert load(target, ckpt, planner=di.RenamingPlanner(rename)) is None
    for before, now in zip(old.parameters(), model.parameters(), strict=True):
        assert torch.equal(old_optimizer.state[before]["exp_avg"], optimizer.state[now]["exp_avg"])


def test_numbers_become_names_only_where_that_is_proven(numbered, tmp_path):
    report = numbered.preflight(named(*fresh()))
    # Only the first weight has a shape of its own.
    assert {key.split(".")[2] for key in report.rename} == {"0"}
    assert "optimizer-numbering" in codes(report)
    assert statuses(report)["optim.state.1.weight.step"] == "missing"

    old = network()
    old_optimizer = trained(old, torch.optim.Adam(old.named_parameters(), lr=0.25))
    ckpt = saved(
        {"app": {"model": old.state_dict(), "optim": old_optimizer.state_dict()}}, tmp_path / "n"
    )
    model, optimizer = fresh()
    target = {"app": App(model, optimizer)}
    rename = ckpt.preflight(target).rename
    assert len(rename) == 18
    assert load(target, ckpt, planner=di.RenamingPlanner(rename)) is None
    assert_same_training_state(optimizer, old_optimizer)


def test_a_bare_module_or_optimizer(tmp_path):
    model = network()
    assert saved(model.state_dict(), tmp_path / "m").preflight(network(1)).ok
    ckpt = saved(trained(model).state_dict(), tmp_path / "o")
    report = ckpt.preflight(fresh()[1])
    assert codes(report) == {"optimizer-state-unread"}
    assert codes(report, "info") == {"bare-target"}


def halves(*groups, **options):
    """An App whose groups hold these layers, each group with a learning rate of its own."""
    model = network()
    own = [
        {"params": [p for n in group for p in model[n].parameters()], "lr": 0.5**at}
        for at, group in enumerate(groups)
    ]
    return App(model, torch.optim.Adam(own, **options))


@pytest.mark.parametrize(
    ("old", "new", "severity"),
    [
        (([0, 1], [2]), ([0], [1, 2]), "error"),
        (([0], [1, 2]), ([0, 1], [2]), "warning"),
        (([0], [1, 2]), ([1, 2], [0]), None),
        (([0, 1, 2], []), ([0, 1, 2], []), None),
        (([0], [], [1, 2]), ([0], [], [1, 2]), "error"),
        (([0, 1, 2], [], []), ([0, 1, 2], [], []), "error"),
        (([0, 1], [2]), ([0, 1, 2], []), "error"),
    ],
)
def test_named_groups_that_changed(tmp_path, old, new, severity):
    ckpt, app = saved({"app": halves(*old)}, tmp_path), halves(*new)
    findings = ckpt.preflight({"app": app}).findings
    assert set(findings.code) <= {"parameter-group-mismatch"}
    if versions.TORCH_2_6 and [] in new:
        severity = "error"  # it cannot restore any empty group
    assert next(iter(findings.severity), None) == severity
    works = not load({"app": app}, ckpt) and all("lr" in g for g in app.optimizer.param_groups)
    assert works == (severity != "error")


def test_an_empty_group_in_the_flattened_form(tmp_path):
    app = halves([0, 1, 2], [])
    state = named(app.model, app.optimizer, flatten_optimizer_state_dict=True)
    ckpt = saved(state, tmp_path)
    report = ckpt.preflight(state, made_from=app)
    assert keys_of(report, "parameter-group-mismatch") == {"optim.param_groups"}
    with pytest.raises(IndexError):
        app.load_state_dict(state)
    app = halves([0, 1, 2])
    state = named(app.model, app.optimizer, flatten_optimizer_state_dict=True)
    assert ckpt.preflight(state).findings.empty and load(state, ckpt) is None
    app.load_state_dict(state)


def test_numbered_state_that_was_saved_for_other_parameters(tmp_path):
    def job(layer):
        model = network()
        own = [pair for pair in model.named_parameters() if pair[0].startswith(layer)]
        return {"model": model, "optim": trained(model, torch.optim.Adam(own))}

    report = saved(job("1"), tmp_path).preflight(job("2"))
    assert "'2.weight' gets the state of '1.weight'" in message(report, "parameter-group-mismatch")


def test_an_option_that_the_target_lacks_is_named(tmp_path):
    old, new = halves([0, 1, 2]), halves([0, 1, 2])
    torch.optim.lr_scheduler.StepLR(old.optimizer, 1)
    ckpt = saved({"app": old}, tmp_path)
    assert keys_of(ckpt.preflight({"app": new}), "keys-unread") == {
        "app.optim.param_groups.0.initial_lr"
    }
    assert not codes(ckpt.preflight({"app": {"model": new.model.state_dict()}}), "warning")
    torch.optim.lr_scheduler.StepLR(new.optimizer, 1)
    assert ckpt.preflight({"app": new}).findings.empty


def test_groups_that_still_list_the_names_from_before_a_rename(tmp_path):
    state = halves([0], [1, 2]).state_dict()
    for group in state["optim"]["param_groups"]:
        group["params"] = [f"old.{name}" for name in group["params"]]
    ckpt, app = saved({"app": state}, tmp_path), halves([0], [1, 2])
    report = ckpt.preflight({"app": app})
    assert codes(report) == {"parameter-group-mismatch"}
    assert "RenamingPlanner(report.rename)" in report.findings.fix[0]
    planner = di.RenamingPlanner(report.rename)
    assert ckpt.preflight({"app": app}, planner=planner).findings.empty
    assert load({"app": app}, ckpt, planner=planner) is None
    assert [group["lr"] for group in trained(app.model, app.optimizer).param_groups] == [1, 0.5]


@pytest.mark.parametrize("name", ["optim", "optimizer"])
@pytest.mark.parametrize("flat", [False, True])
def test_options_that_only_one_side_flattens(tmp_path, flat, name):
    def target(flatten):
        state = named(*fresh(), flatten_optimizer_state_dict=flatten)
        return {"model": state["model"], name: state["optim"]}

    ckpt = saved(named(*fresh(lr=0.5), flatten_optimizer_state_dict=flat), tmp_path)
    findings = ckpt.preflight(target(not flat), planner=PARTIAL).findings
    (fault,) = findings[findings.key.str.contains("param_groups", na=False)].itertuples()
    assert fault.severity == "error" and f"flatten_optimizer_state_dict={flat}" in fault.fix
    cured = target(flat)
    assert ckpt.preflight(cured, rename=ckpt.preflight(cured).rename).findings.empty


def test_a_partial_load_does_not_hide_an_optimizer_under_another_name(numbered):
    state = named(*fresh())
    target = {"model": state["model"], "optim0": state["optim"]}
    for planner in (None, PARTIAL):
        report = numbered.preflight(target, planner=planner)
        assert not report.ok and "the saved optimizer 'optim'" in message(report, "key-missing")
        assert not report.findings.fix.str.contains("allow_partial_load").any()


def test_numbered_state_in_groups_that_list_names(tmp_path):
    old = trained(network())
    state = old.state_dict()
    state["param_groups"][0]["params"] = list("abcdef")
    ckpt = saved({"optim": state}, tmp_path)
    for planner in (None, di.RenamingPlanner({})):
        optimizer = trained(network(1))
        report = ckpt.preflight({"optim": optimizer}, planner=planner)
        assert load({"optim": optimizer}, ckpt, planner=planner) is None
        restored = all(p in optimizer.state for p in optimizer.param_groups[0]["params"])
        assert report.ok == restored == bool(planner)
    assert_same_training_state(optimizer, old)


@pytest.mark.parametrize("multiplies", [False, True])
@pytest.mark.parametrize("layers", [[(0,), (1, 2)], [(1, 2), (0,)], [(0,), (1,), (2,)]])
def test_a_scheduler_that_was_saved_for_other_groups(tmp_path, layers, multiplies):
    def job(groups):
        model = network()
        optimizer = torch.optim.Adam(
            {"params": [p for n in own for p in model[n].parameters()], "lr": 0.5 if own[0] else 1}
            for own in groups
        )
        scheduler = (
            torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            if multiplies
            else torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        )
        return named(model, optimizer, flatten_optimizer_state_dict=True) | {"lr": scheduler}

    ckpt, target = saved(job([(0,), (1, 2)]), tmp_path), job(layers)
    report = ckpt.preflight(target)
    assert load(target, ckpt) is None
    with contextlib.suppress(ValueError):  # newer releases refuse lists of different lengths
        target["lr"].step()
    rates = [group["lr"] for group in target["lr"].optimizer.param_groups]
    assert report.ok == (rates == [0.25 if own[0] else 0.5 for own in layers])
    assert ("lr.base_lrs" in keys_of(report, "parameter-group-mismatch")) == (
        layers != [(0,), (1, 2)]
    )
