"""`ckpt.summary()`: the facts that a checkpoint shows of itself, and their page.

`_facts` collects plain data, and `_lines` words it. The repr of a checkpoint shows the same page.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from dcp_inspect import mention
from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.megatron import megatron_trace
from dcp_inspect.catalog.parallelism import describe_parallelism
from dcp_inspect.catalog.training import (
    SavedNumbers,
    layer_counts,
    per_rank_state,
    tied_weights,
    top_level_keys,
)
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Paged, Table, Tone
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.keys.roles import ROLES
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted, printable, quoted, shape_text, some

_Share = dict[str, int]
"""How many tensors, elements and bytes a role or a dtype has."""

_TENSOR_COLUMNS = ("key", "shape", "dtype", "size", "shards", "mesh", "placements", "evidence")
_STANDARD_MODULES = ("torch", "pathlib", "collections", "builtins", "copyreg", "uuid", "numpy")


class Summary(Paged):
    """What a checkpoint is: its parallelism, step, optimizer, parameters, size, mesh and producer.

    Besides the metadata, a few small items are read. What is damaged is left out.

        ckpt.summary().to_dict()["step"]
    """

    def __init__(self, reader: Reader, inventory: Inventory) -> None:
        self._inventory, self._facts = inventory, _facts(reader, inventory)

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain data, ready for JSON."""
        return deepcopy(self._facts)

    def _page(self, tensor_rows: int = 0) -> Page:
        facts = self._facts
        lines = [line for line in _lines(facts).items() if line[1]]
        parts: list[Note | Table] = [Note("Caution", text, "warning") for text in facts["cautions"]]
        tone: Tone = "warning" if parts else "plain"
        if tensor_rows:
            rows = self._inventory.tensor_rows(
                islice(self._inventory.index.tensors, tensor_rows), shown=True
            )
            parts.append(tensor_table("Tensors", rows, facts["tensors"] - len(rows), folded=True))
        return Page(f"Checkpoint {facts['path']}", tone, lines, parts)

    def _repr_html_(self) -> str:
        return self._page(MAX_ROWS).html()


@collector_paused()
def _facts(reader: Reader, inventory: Inventory) -> dict[str, Any]:
    index, layouts = inventory.index, inventory.layouts
    roles, by_dtype = _shares(inventory)
    framework = _framework(index, reader.store.parent()[1])
    numbers = SavedNumbers(reader, inventory.roles)
    tied = tied_weights(reader, inventory.roles)
    step, step_source = numbers.step() or (None, None)
    suggested = layouts.suggested_mesh()
    has_files = reader.provenance in ("written", "simulated")
    files = index.listing if has_files else {}
    metadata_size = sum(files[name].size for name in index.metadata_files if name in files)
    return {
        "path": reader.label,
        "parallelism": index.dialect.sharding
        or describe_parallelism(layouts, inventory.roles, index.world_size),
        "step": step,
        "step_source": step_source,
        "learning_rates": numbers.learning_rates(),
        "optimizers": numbers.optimizers(),
        "layers": layer_counts(index, inventory.roles),
        "top_level_keys": dict(top_level_keys(index)),
        "per_rank_state": per_rank_state(index, inventory.roles, reader.side_files()),
        "tied": tied,
        "format": index.dialect.describe(index),
        "producer": "; ".join(filter(None, [framework, index.dialect.writer(index)])),
        "size": sum(info.size for info in files.values()),
        "files": len(files),
        "metadata_size": metadata_size,
        "imbalance": inventory.write_imbalance() if has_files else None,
        "simulated": reader.provenance == "simulated",
        "side_files": reader.side_files(),
        "tensors": len(index.tensors),
        "shards": index.chunk_count,
        "objects": len(index.objects),
        "nbytes": sum(share["nbytes"] for share in roles.values()),
        "parameters": roles["model"]["numel"] - sum(index.tensors[key].numel for key in tied),
        "roles": roles,
        "dtypes": by_dtype,
        "world_size": index.world_size,
        "mesh": layouts.mesh.shape if layouts.mesh else None,
        "mesh_evidence": layouts.evidence,
        "ambiguity_matters": layouts.ambiguity_matters,
        "suggested_mesh": suggested and suggested.ranks.tolist(),
        "mesh_description": layouts.describe(),
        "evidence": dict(Counter(layout.evidence for layout in layouts.values()).most_common()),
        "cautions": tuple(_cautions(index)),
    }


def _shares(inventory: Inventory) -> tuple[dict[str, _Share], dict[str, _Share]]:
    """The totals of each role, and of each dtype with the largest first."""
    by_role = {role: _empty_share() for role in ROLES}
    by_dtype: dict[str, _Share] = defaultdict(_empty_share)
    for key, tensor in inventory.index.tensors.items():
        numel, nbytes = tensor.numel, tensor.nbytes
        for share in (by_role[inventory.roles[key]], by_dtype[tensor.dtype]):
            share["tensors"] += 1
            share["numel"] += numel
            share["nbytes"] += nbytes
    largest_first = sorted(by_dtype.items(), key=lambda entry: -entry[1]["nbytes"])
    return by_role, dict(largest_first)


def _empty_share() -> _Share:
    return {"tensors": 0, "numel": 0, "nbytes": 0}


def _lines(facts: dict[str, Any]) -> dict[str, str]:
    """Each line of the page, by its label. An empty line is left out."""
    tensors = counted(facts["tensors"], "tensor")
    shards = counted(facts["shards"], "shard")
    objects = counted(facts["objects"], "object")
    roles = _sizes(facts["roles"])
    ranks = facts["world_size"]
    per_rank = _listed(facts["per_rank_state"], 4)
    layers = facts["layers"].items()
    evidence = Counter(facts["evidence"])
    size = f"{byte_size(facts['size'])} in {counted(facts['files'], 'file')}"
    top_level = [fold.label for fold in fold_keys(facts["top_level_keys"])]
    lines = {
        "saved as": facts["parallelism"],
        "training": _training(facts),
        "optimizer": _optimizer(facts),
        "parameters": _parameters(facts),
        "layers": _listed([f"{count:,} in {name or 'the top level'}" for name, count in layers], 3),
        "top level": _listed(top_level, 10),
        "per rank": per_rank and f"{per_rank}; such state ties it to the world size that saved it",
        "size": size if facts["files"] else "",
        "contents": f"{tensors} in {shards}, {objects}; {byte_size(facts['nbytes'])} of values",
        "roles": roles and f"{roles} (told from key names)",
        "dtypes": _sizes(facts["dtypes"]),
        "ranks": f"{ranks:,}" if ranks else "unknown: the file names hold none",
        "mesh": facts["mesh_description"],
        "layouts": ", ".join(f"{n:,} {word}" for word, n in evidence.most_common() if n),
        "format": facts["format"],
        "producer": facts["producer"],
        "side files": some(facts["side_files"], 8),
        "health": f"not checked: that takes {mention.call('check')}",
    }
    if facts["simulated"]:
        lines["size"] += (
            f", with about {byte_size(facts['metadata_size'])} of metadata; the busiest rank "
            f"writes {facts['imbalance']:,.2f}× the mean"
        )
        lines["producer"] = "none: it is what a save would write, and has no values"
        lines["health"] = "the simulated job's findings say what would go wrong in the save"
    return lines


def _sizes(shares: dict[str, _Share]) -> str:
    parts = []
    for name, share in shares.items():
        if share["tensors"]:
            parts.append(f"{name} {byte_size(share['nbytes'])}")
    return ", ".join(parts)


def _training(facts: dict[str, Any]) -> str:
    parts = []
    if facts["step"] is not None:
        parts.append(f"step {facts['step']:,} (from {printable(facts['step_source'], 60)})")
    rates = facts["learning_rates"]
    if rates:
        noun = "learning rate" if len(rates) == 1 else "learning rates include"
        parts.append(f"{noun} {', '.join(f'{rate:.4g}' for rate in rates)}")
    return ", ".join(parts)


def _optimizer(facts: dict[str, Any]) -> str:
    kinds = " and ".join(facts["optimizers"])
    if facts["roles"]["optimizer"]["tensors"]:
        return kinds or "of an unknown kind"
    return f"{kinds}, with no state tensors" if kinds else "none found"


def _listed(phrases: Sequence[str], most: int) -> str:
    more = f" and {len(phrases) - most:,} more" if len(phrases) > most else ""
    return ", ".join(printable(phrase, 60) for phrase in phrases[:most]) + more


def _parameters(facts: dict[str, Any]) -> str:
    count, roles = facts["parameters"], facts["roles"]
    if not roles["model"]["tensors"]:
        numel = sum(share["numel"] for share in roles.values())
        return f"no key is named like a model's; {counted(numel, 'element')} in all"
    text = f"{count:,}"
    for size, unit in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= size:
            text += f" ({count / size:.3g}{unit})"
            break
    text += ", buffers included"
    if facts["tied"]:
        tied = [f"{quoted(key)} repeats {quoted(other)}" for key, other in facts["tied"].items()]
        text += f", with tied weights counted once: {', '.join(tied)}"
    return text


def tensor_table(
    title: str, rows: Sequence[tuple[Any, ...]], omitted: int = 0, folded: bool = False
) -> Table:
    """`rows` are those of the `tensors` frame."""
    shown = []
    for key, shape, dtype, _, nbytes, shards, _, mesh, placements, evidence, _ in rows:
        layout = (shape_text(mesh), ", ".join(placements)) if mesh else (None, None)
        shown.append((key, shape_text(shape), dtype, byte_size(nbytes), shards, *layout, evidence))
    return Table(title, _TENSOR_COLUMNS, shown, omitted, folded)


def _cautions(index: Index) -> list[str]:
    """What makes the summary itself doubtful. Finding damage is the job of check()."""
    used_dtypes = {tensor.dtype for tensor in index.tensors.values()}
    lists = {
        "Missing data files": [name for name in index.file_names if name not in index.listing],
        "Damaged files": [name for name in index.damaged_files if name in index.listing],
        "Left out, because they cannot be read": index.unreadable_files,
        "Keys that files describe differently; the first description is shown": index.conflicts,
        "Unknown dtypes, counted as 0 bytes": used_dtypes - dtypes.NAMES,
    }
    cautions = [f"{label}: {some(sorted(found))}." for label, found in lists.items() if found]
    if index.recovery:
        cautions.append(index.recovery.evidence)
    return [*cautions, *index.dialect.cautions(index)]


def _framework(index: Index, folder: str) -> str | None:
    """The framework that probably saved this, with the evidence. No checkpoint names it."""
    packages = {name.partition(".")[0] for name in index.classes} | _names(index, "packages")
    megatron = megatron_trace(index)
    if megatron:
        return megatron
    if "meta.pt" in index.listing:
        return "probably Lightning (meta.pt)"
    if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_[0-9]+", folder):
        return f"probably Accelerate (the folder name {folder})"
    flat_groups = any(re.match(r"optimizer\.param_groups\.\D", key) for key in index.objects)
    if flat_groups and any(key.startswith("train_state.") for key in index.keys):
        return "probably torchtitan (train_state and per-parameter param_groups)"
    if "torchrec" in packages or any(".embedding_bags." in key for key in index.tensors):
        return "probably TorchRec (embedding_bags)"
    foreign = sorted(packages.difference(_STANDARD_MODULES))
    if foreign:
        return f"a writer with classes from {printable(', '.join(foreign), 100)}"
    return None


def _names(index: Index, attribute: str) -> frozenset[str]:
    found = index.attributes.get(attribute)
    return found if isinstance(found, frozenset) else frozenset()
