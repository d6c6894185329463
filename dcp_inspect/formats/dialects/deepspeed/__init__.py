"""DeepSpeed ZeRO 1 to 3. Flat partitions become tensors in their parameters' shapes.

Keys are those of `{"model": model_state, "optim": optimizer_state}` from torch's `get_state_dict`.
`read` finds the files of one save. `saved_files` parses each of them, `partitions` works out where
a parameter lies in them, and `assembly` adds the keys to the index.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import mode

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.dialect import Archives
from dcp_inspect.formats.dialects import torch_files
from dcp_inspect.formats.dialects.deepspeed.assembly import Assembly
from dcp_inspect.formats.dialects.deepspeed.saved_files import parse_model, parse_optimizer
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.names import natural_order
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import counted, some

ZERO = Archives("DeepSpeed ZeRO")
IS_FIRM = True

_ONLY_MODEL_FILE = "mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,6})_mp_rank_00_optim_states\.pt")
_MODEL = re.compile(r"(?:zero_pp_rank_([0-9]{1,6})_)?mp_rank_00_model_states\.pt")
_OTHER_PARALLELISM = {
    "pipeline layers": re.compile(r"layer_[0-9]+-(model_[0-9]+-)?model_states\.pt"),
    "experts": re.compile(
        r"(layer_[0-9]+_)?(expert|expp_rank)_[0-9]+_mp_rank_[0-9]+_\w+_states\.pt"
    ),
    "tensor or pipeline parallel ranks": re.compile(r"\w*mp_rank_0*[1-9][0-9]*_\w+_states\.pt"),
}


def owns(name: str) -> bool:
    return any(rule.fullmatch(name) for rule in (_OPTIMIZER, _MODEL, *_OTHER_PARALLELISM.values()))


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    _refuse_other_parallelism(store, listing)
    model_ranks = _ranks_of_files(listing, _MODEL)
    optimizer_ranks = _ranks_of_files(listing, _OPTIMIZER)
    if not optimizer_ranks and list(model_ranks) == [_ONLY_MODEL_FILE]:
        index = torch_files.read_one(store, listing, _ONLY_MODEL_FILE)
        if not any(key.startswith("param_shapes.") for key in index.keys):
            return replace(index, remarks=())  # DeepSpeed without ZeRO
        if chosen:
            remark = (
                "ZeRO's optimizer files are not here, so this is the model file alone, as it is."
            )
            return replace(index, remarks=(remark,))
    return _read_partitions(Collector(store, listing), model_ranks, optimizer_ranks)


def _refuse_other_parallelism(store: Store, listing: Mapping[str, FileInfo]) -> None:
    for what, rule in _OTHER_PARALLELISM.items():
        files = sorted(filter(rule.fullmatch, listing), key=natural_order)
        if files:
            raise UnsupportedError(
                f"{store.quoted()} is a DeepSpeed checkpoint with files for {what} "
                f"({some(files, 3)}). Each holds a part of the model, and how the parts join is "
                "not read here. DeepSpeed's ds_to_universal.py joins them."
            )


def _ranks_of_files(listing: Mapping[str, FileInfo], rule: re.Pattern[str]) -> dict[str, int]:
    ranks = {}
    for name in sorted(listing, key=natural_order):
        match = rule.fullmatch(name)
        if match:
            ranks[name] = int(match[1] or 0)
    return ranks


def _read_partitions(
    collector: Collector, model_ranks: dict[str, int], optimizer_ranks: dict[str, int]
) -> Index:
    models = collector.read(model_ranks or {_ONLY_MODEL_FILE: 0}, parse_model)
    if not models:
        error = next(iter(collector.failed.values()))
        error.args = (f"{error} Only it has the parameters' names and shapes.", error.code)
        raise error
    optimizers = collector.read(optimizer_ranks, parse_optimizer)
    world_size = mode(file.world_size for file in (optimizers or models).values())
    collector.require_few_absent(world_size - len(optimizer_ranks))

    # The files that a save by this many ranks has, in the order of their ranks.
    stems = [f"zero_pp_rank_{rank}_mp_rank_00" for rank in range(world_size)]
    prefix = "bf16_" if min(optimizer_ranks, default="").startswith("bf16_") else ""
    optimizer_names = [f"{prefix}{stem}_optim_states.pt" for stem in stems]
    model_names = [_ONLY_MODEL_FILE]
    if any(name != _ONLY_MODEL_FILE for name in model_ranks):
        model_names = [f"{stem}_model_states.pt" for stem in stems]
    _note_absent(collector, optimizer_names)
    _note_absent(collector, model_names)
    for name in {*models, *optimizers} - {*optimizer_names, *model_names}:
        collector.reject(name, f"the save has {counted(world_size, 'rank')}, and no such file")

    assembly = Assembly(collector, models, optimizers, model_names, optimizer_names)
    if optimizers and not assembly.optimizers:
        raise UnsupportedError(
            f"None of the ZeRO partitions in {collector.store.quoted()} fit the parameters that "
            "its model file lists. That file is from another run, or the optimizer was offloaded "
            "to NVMe."
        )
    if collector.failed and not assembly.is_stage_3:
        collector.remarks.append(
            "The model file has whole weights in training precision. It opens by itself in a "
            "folder without optimizer files."
        )
    assembly.add_all()
    stage = "3" if assembly.is_stage_3 else "1 or 2"
    sharding = f"ZeRO stage {stage}: flat partitions over {counted(world_size, 'rank')}"
    dialect = replace(ZERO, sharding=sharding)
    return collector.index(dialect, missing_weights=assembly.missing_weights)


def _note_absent(collector: Collector, names: list[str]) -> None:
    """Trying to read a file that is not there records it as lost."""
    absent = {name: rank for rank, name in enumerate(names) if name not in collector.ranks}
    collector.read(absent, parse_model)
