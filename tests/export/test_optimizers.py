"""An optimizer follows a rename or a drop: the copy is really resumed, and really takes a step."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import dcp_inspect as di
from tests import corpus

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
OPTIMIZERS = {"adam": torch.optim.AdamW, "stateless": torch.optim.SGD}


class Job:
    """Weights and biases are in groups with their own rates, and one bias is frozen."""

    def __init__(self, name="layers", count=3, lr=0.125, kind="adam", flat=False, named=False):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({name: nn.ModuleList(nn.Linear(4, 4) for _ in range(count))})
        self.model[name][0].bias.requires_grad_(False)
        groups = [
            [(n, p) if named else p for n, p in self.model.named_parameters() if n.endswith(end)]
            for end in ("weight", "bias")
        ]
        self.optimizer = OPTIMIZERS[kind](
            [{"params": groups[0]}, {"params": groups[1], "lr": lr / 2}], lr
        )
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def step(self):
        sum(p.square().sum() for p in self.model.parameters()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [p.detach().clone() for p in self.model.parameters()]

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optimizer}

    def resume(self, path, **options):
        dcp.load(state := self.state(), checkpoint_id=path, **options)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, options=self.options, **parts)
        return self


def trained(folder, **options):
    job = Job(**options)
    job.step()
    return di.open(corpus.save(job.state(), folder / "ckpt")), job.step()


def assert_steps_alike(job, expected):
    found = job.step()
    assert all(map(torch.equal, found, expected)) and len(found) == len(expected)
    assert [group["lr"] for group in job.optimizer.param_groups] == [0.125, 0.0625]


VARIANTS = [{}, {"kind": "stateless"}, {"flat": True}, {"named": True}]
VARIANTS += [{"flat": True, "named": True}]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_renamed_copy_resumes(options, tmp_path):
    ckpt, expected = trained(tmp_path, **options)
    moved = (key for key in ckpt if "layers" in key and "param_groups" not in key)
    rename = {key: key.replace("layers", "blocks") for key in moved}
    report = ckpt.export(tmp_path / "new", "dcp", rename=rename)
    assert report.findings.empty and "layers" not in repr(di.open(report.path).state_dict())
    assert_steps_alike(Job("blocks", lr=9, **options).resume(report.path), expected)


def test_the_groups_of_a_torch_file_follow_too(tmp_path):
    ckpt, expected = trained(tmp_path)
    torch.save(ckpt.state_dict(), file := tmp_path / "state.pt")
    report = di.open(file).export(
        tmp_path / "new", "dcp", rename=lambda k: k.replace("layers", "h")
    )
    assert_steps_alike(Job("h", lr=9).resume(report.path), expected)


def test_preflights_rename_repairs_for_good(tmp_path):
    ckpt, expected = trained(tmp_path)
    rename = ckpt.preflight(Job("blocks").state()).rename
    path = ckpt.export(tmp_path / "new", "dcp", rename=rename).path
    assert di.open(path).preflight(Job("blocks").state()).findings.empty
    assert_steps_alike(Job("blocks", lr=9).resume(path), expected)


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_a_copy_without_a_layer_resumes(options, tmp_path):
    ckpt, expected = trained(tmp_path, **options)
    keys = [key for key in ckpt if "layers.2" not in key or "param_groups" in key]
    report = ckpt.export(tmp_path / "new", "dcp", keys)
    assert report.findings.empty and "layers.2" not in repr(di.open(report.path).state_dict())
    assert_steps_alike(Job(count=2, lr=9, **options).resume(report.path), expected[:4])


def test_a_reset_of_all_state_keeps_the_groups(tmp_path):
    ckpt, _ = trained(tmp_path)
    for number, glob in enumerate(["optim.state.*", "optim.state.*.weight.*"]):
        path = ckpt.export(tmp_path / str(number), "dcp", exclude=glob).path
        job = Job(lr=9).resume(path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        assert [group["lr"] for group in job.optimizer.param_groups] == [0.125, 0.0625]


def test_a_frozen_parameter_follows_a_model_that_moves_too(tmp_path):
    ckpt, _ = trained(tmp_path)
    rename = lambda key: key.removeprefix("model.").replace("layers", "net.blocks")  # noqa: E731
    state = torch.load(ckpt.export(tmp_path / "new.pt", "torch", rename=rename).path)
    assert state["optim"]["param_groups"][1]["params"] == [f"net.blocks.{n}.bias" for n in range(3)]


def test_groups_that_were_saved_as_one_object(tmp_path):
    """As up to torch 2.3."""
    state = Job().state()
    flat = {f"model.{key}": value for key, value in state["model"].items()}
    flat["optim.param_groups"] = groups = state["optim"]["param_groups"]
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    ckpt = di.open(corpus.save(flat, tmp_path / "ckpt", planner=planner))
    path = ckpt.export(tmp_path / "new", "dcp", rename=lambda key: key.replace("layers", "h")).path
    assert repr(di.open(path).read("optim.param_groups")) == repr(groups).replace("layers", "h")


def test_numbered_state_is_dropped_from_its_group(tmp_path):
    job = Job(named=True)
    job.step()
    state = {"model": job.model.state_dict(), "optim": job.optimizer.state_dict()}
    ckpt = di.open(corpus.save(state, tmp_path / "ckpt"))
    gone = ["model.layers.2.*", "optim.state.2.*", "optim.state.5.*"]
    groups = torch.load(ckpt.export(tmp_path / "new.pt", "torch", exclude=gone).path)["optim"][
        "param_groups"
    ]
    assert [group["params"] for group in groups] == [[0, 1], [3, 4]]
    assert groups[1]["param_names"] == ["layers.0.bias", "layers.1.bias"]


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"rename": {"model.layers.1.bias": "model.b"}}, "optimizer-misfit", "'layers.1.bias'"),
        ({"exclude": "model.layers.2.*"}, "optimizer-misfit", "'layers.2.weight'"),
        ({"exclude": "*.bias*"}, "param-group-emptied", "group 1"),
        ({"keys": "optim.*"}, None, ""),
        ({"keys": "model.*"}, None, ""),
    ],
)
def test_state_without_its_weight_is_pointed_out(options, code, words, tmp_path):
    findings = trained(tmp_path)[0].export(tmp_path / "new", "dcp", **options).findings
    assert list(findings.code) == [code] * bool(code) and words in "".join(findings.message)


def test_numbered_state_of_a_dropped_layer_is_pointed_out(tmp_path):
    job = Job()
    job.step()
    state = {"model": job.model.state_dict(), "optim": job.optimizer.state_dict()}
    ckpt = di.open(corpus.save(state, tmp_path / "ckpt"))
    assert ckpt.export(tmp_path / "all", "dcp").findings.empty
    report = ckpt.export(tmp_path / "new", "dcp", exclude="*layers.1.*")
    assert list(report.findings.code) == ["optimizer-misfit"]


def test_an_edit_that_fuses_only_the_weights_is_pointed_out(tmp_path):
    state = trained(tmp_path)[0].state_dict(lazy=True)
    state["model"]["fused"] = torch.cat([state["model"].pop(f"layers.{n}.weight") for n in (1, 2)])
    (finding,) = di.open(state).export(tmp_path / "new", "dcp").findings.itertuples()
    assert finding.code == "optimizer-misfit" and "'layers.2.weight'" in finding.message


@pytest.mark.parametrize("numbered", [False, True])
def test_state_of_another_shape_is_pointed_out(numbered, tmp_path):
    job = Job(count=1)
    job.step()
    state = job.state() | ({"optim": job.optimizer.state_dict()} if numbered else {})
    state["model"]["layers.0.weight"] = torch.ones(6, 4)
    ckpt = di.open(corpus.save(state, tmp_path / "ckpt"))
    (finding,) = ckpt.export(tmp_path / "new", "dcp").findings.itertuples()
    assert finding.code == "optimizer-misfit" and finding.key.endswith("exp_avg")


@pytest.mark.parametrize("to_numbers", [True, False])
def test_names_and_numbers_are_exchanged_in_the_groups_too(to_numbers, tmp_path):
    def state(job, numbered):
        plain = {"model": job.model.state_dict(), "optim": job.optimizer.state_dict()}
        return plain if numbered else job.state()

    source, target = Job(), Job()
    for job in (source, target, target):
        job.model["layers"][0].bias.requires_grad_(True)
        job.step()
    names = [name for group in source.state()["optim"]["param_groups"] for name in group["params"]]
    pairs = [(f"optim.state.{name}.", f"optim.state.{n}.") for n, name in enumerate(names)]
    moves = dict(pair if to_numbers else pair[::-1] for pair in pairs)
    ckpt = di.open(corpus.save(state(source, not to_numbers), tmp_path / "ckpt"))
    rename = {
        key: key.replace(old, new) for key in ckpt for old, new in moves.items() if old in key
    }
    path = ckpt.export(tmp_path / "new", "dcp", rename=rename).path
    if to_numbers:
        dcp.load(loaded := state(target, True), checkpoint_id=path)
        target.optimizer.load_state_dict(loaded["optim"])
    else:
        target.resume(path)
    assert_steps_alike(target, source.step())
