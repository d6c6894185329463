"""What the facts of a rank's holdings mean for a load into it. `describe.py` calls these.

Only faults that are silent, or that have a better cure than torch's error gives, have a rule here.
The rehearsal finds the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner

from dcp_inspect.findings import Finding
from dcp_inspect.holdings.leaves import Leaf
from dcp_inspect.holdings.memory import own_memory
from dcp_inspect.holdings.record import DefectCode, Holding
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.wording import counted, quoted, some

# What follows from each defect that stops a tensor from loading, and the cure.
_TENSOR_DEFECTS: dict[DefectCode, tuple[str, str]] = {
    "partial-placement": (
        ", and torch loads into no Partial placement",
        "Redistribute it to Replicate() or Shard().",
    ),
    "strided-shard": (
        ", a strided shard into which torch silently loads the wrong elements",
        "Load it as Shard() or Replicate(), and redistribute it afterwards.",
    ),
    "local-shape": ("", "Give from_local the true shape and stride."),
    "lazy-tensor": ("", "Run a batch through its module first."),
    "nested-tensor": (", which has no one shape", "Use its values and offsets."),
    "sparse-tensor": (", and torch copies only into dense tensors", "Use to_dense()."),
    "expanded-tensor": (" and cannot be filled", "Use clone()."),
    "unreadable-value": ("", "Repair its class."),
}


def invalid(message: str, fix: str, key: str | None = None) -> Finding:
    return CODES.finding("target-invalid", message, fix, key)


def holds_tensor(value: Any, containers: Any = Mapping | list) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    if not isinstance(value, containers):
        return False
    children = value.values() if isinstance(value, Mapping) else value
    return any(holds_tensor(child, containers) for child in children)


def review_entries(entries: Mapping[str, Holding]) -> Iterator[Finding]:
    """What holds whichever keys the checkpoint has."""
    duplicates = [key for key, entry in entries.items() if entry.defect("duplicate-key")]
    if duplicates:
        message = f"Several entries of the target flatten to {some(duplicates)}."
        yield invalid(message, "Rename one of each.", duplicates[0])
    for key, entry in entries.items():
        if entry.defect("nested-stateful"):
            yield CODES.finding(
                "nested-stateful",
                f"{quoted(key)} is a {entry.form} below the top level, where torch calls neither "
                "state_dict nor load_state_dict. It takes it for one pickled object, and never "
                "fills this one.",
                "Move it to the top level of the target, or put its state_dict() there.",
                key,
            )
    on_meta = [key for key, entry in entries.items() if entry.is_meta]
    if on_meta:
        yield CODES.finding(
            "meta-target",
            f"The target has {counted(len(on_meta), 'tensor')} on the meta device, judged as if "
            "allocated.",
            "Before the real load, call to_empty(device=...). torch puts new tensors in the dict "
            "in place of meta ones, and a module that is still on meta silently stays there.",
        )


def review_mappings(state: Mapping[Any, Any], planned: Iterable[Leaf]) -> Iterator[Finding]:
    """Where torch's planner has put None in the place of a mapping that is no dict."""
    for leaf in planned:
        if leaf.value is not None:
            continue
        original: Any = state
        for part in leaf.path:
            if isinstance(original, list):
                original = original[part]
            elif isinstance(original, Mapping):
                original = original.get(part)
        if isinstance(original, Mapping) and original:
            message = (
                f"{quoted(leaf.key)} is a {type(original).__name__} and no dict, so torch drops it "
                "from the target and fills none of its entries."
            )
            yield invalid(message, "Use a dict.", leaf.key)


def by_key(
    entries: Mapping[str, Holding], values: Mapping[str, Any], planner: DefaultLoadPlanner
) -> dict[str, Finding]:
    """What goes wrong with a key only if it is loaded."""
    found = {}
    for key, entry in entries.items():
        defect = entry.defect(*_TENSOR_DEFECTS) if entry.defects else None
        if defect:
            consequence, fix = _TENSOR_DEFECTS[defect.code]
            fix = entry.fsdp_cure or fix
            found[key] = invalid(f"{quoted(key)} {defect.detail}{consequence}.", fix, key)
        elif entry.kind != "object":
            continue
        elif planner.flatten_sharded_tensors and not planner.flatten_state_dict:
            message = (
                f"This planner loads {quoted(key)} into a copy of the target, where it is lost."
            )
            fix = "With flatten_state_dict=False, pass flatten_sharded_tensors=False too."
            found[key] = invalid(message, fix, key)
        elif entry.value is None and holds_tensor(values[key], Mapping | list | tuple):
            message = (
                f"{quoted(key)} is loaded as one object, which replaces it. The tensors that are "
                "in it now are not filled."
            )
            fix = "Take the values from the dict after the load."
            found[key] = CODES.finding("object-replaced", message, fix, key)
    return found


def review_inference_mode(top: Mapping[Any, Any]) -> Iterator[Finding]:
    """dcp.load itself fills inference tensors, but the load_state_dict that it calls may not."""
    if torch.is_inference_mode_enabled():
        return
    for key, module in top.items():
        if not isinstance(module, torch.nn.Module):
            continue
        memories = map(own_memory, module.parameters())
        if any(memory is not None and memory.is_inference() for memory in memories):
            message = f"{quoted(key)} was built in inference mode, so its load_state_dict raises."
            yield invalid(message, "Build it outside inference mode, or load inside.", str(key))
