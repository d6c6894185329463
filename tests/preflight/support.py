"""Small models, and real `dcp.load` as the oracle."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException

import dcp_inspect as di
from tests.corpus import save


def saved(state, folder, **options):
    return di.open(save(state, folder, **options))


def load(target, ckpt, **options):
    """Stock torch's load. Returns what it raised, as text, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            dcp.load(target, checkpoint_id=ckpt.path, **options)
        except (CheckpointException, Exception) as error:
            return str(error)
    return None


def codes(report, severity="error"):
    findings = report.findings
    return set(findings.code[findings.severity == severity])


def message(report, code):
    findings = report.findings
    return " ".join(findings.message[findings.code == code])


def keys_of(report, code):
    findings = report.findings
    return set(findings.key[findings.code == code])


def statuses(report):
    return dict(zip(report.keys.key, report.keys.status, strict=True))


def network(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, width))


def trained(model, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.25)
    for _ in range(steps):
        model(torch.ones(2, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def assert_same_training_state(first, second):
    left, right = first.state_dict(), second.state_dict()
    torch.testing.assert_close(left["state"], right["state"], rtol=0, atol=0)
    assert [g["lr"] for g in left["param_groups"]] == [g["lr"] for g in right["param_groups"]]


def edited(ckpt, report, dest, **names):
    """Run the report's edit, and open the copy that it writes."""
    known = {"torch": torch, "di": di, "ckpt": ckpt, "report": report, "dest": dest}
    exec(report.edit, known | names)
    return di.open(dest)
