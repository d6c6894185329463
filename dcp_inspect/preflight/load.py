"""The two sides of a load, as plain records."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from dcp_inspect.errors import DamageError
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.index import Index, TensorEntry
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.keys.matching import Shape
from dcp_inspect.keys.optimizer_keys import Groups, members, parameter_groups
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.storage_reader import VerifyingReader

Status = Literal["ok", "missing", "unread", "shape", "dtype"]

EXPORT = 'Make an ordinary checkpoint of it with export(dest, format="dcp"), and load that.'
RESTORE = "Run check() to see what is lost, and restore it from where it was saved."


class Wanted(NamedTuple):
    """One entry of the flattened target: a tensor, or an object, which has no shape."""

    shape: Shape | None = None
    dtype: str | None = None
    boxes: tuple[Box, ...] = ()  # what this rank holds
    value: Any = None  # an object's present value
    defect: Finding | None = None  # what goes wrong if this entry is loaded
    odd_key: bool = False  # a dict key on the way to it is not a string
    memory: torch.Tensor | None = None  # the one dense tensor that this rank copies into
    is_meta: bool = False


class Contents(NamedTuple):
    """What a look into a stored object showed."""

    absent: Sequence[str] = ()  # the classes that cannot be imported
    devices: Sequence[str] = ()
    form: str = "archive"
    damage: DamageError | None = None


class Explained(NamedTuple):
    """A finding, and the keys that it accounts for."""

    finding: Finding
    keys: list[str]


def explained(
    code: str, message: str, fix: str, keys: list[str], severity: Severity | None = None
) -> Explained:
    return Explained(CODES.finding(code, message, fix, keys[0], severity=severity), keys)


class Parameter(NamedTuple):
    name: str | None
    trainable: bool


@dataclass(frozen=True)
class Target:
    """What was passed to `dcp.load`, seen from one rank."""

    entries: Mapping[str, Wanted]
    old_entries: Mapping[str, Wanted]  # as torch 2.3 flattened it
    idle_keys: frozenset[str] = frozenset()  # ShardedTensors that torch drops: no local shard
    empty_dicts: tuple[str, ...] = ()
    # For each live optimizer's prefix, its groups of parameters, by their numbers or names.
    optimizers: Mapping[str, Sequence[Mapping[str, Parameter]]] = field(default_factory=dict)
    ties: Sequence[Sequence[str]] = ()  # keys that share memory
    statefuls: tuple[str, ...] = ()  # those whose load_state_dict is not torch's own
    findings: tuple[Finding, ...] = ()
    rank: int = 0
    world_size: int | None = None  # None outside a process group
    partial: bool = False
    stock_planner: bool = True
    reads_zstd: bool = True  # the reader of torch 2.6 has no extensions

    def lacking(self, keys: Sequence[str]) -> Severity:
        """How bad it is that the checkpoint lacks keys. A meta tensor has no value to keep."""
        on_meta = any(key in self.entries and self.entries[key].is_meta for key in keys)
        return "warning" if self.partial and not on_meta else "error"

    @cached_property
    def tied_to(self) -> dict[str, Sequence[str]]:
        return {key: keys for keys in self.ties for key in keys}

    @cached_property
    def groups(self) -> dict[str, Groups]:
        return parameter_groups({key: entry.value for key, entry in self.entries.items()})

    def listed_parameters(self, prefix: str) -> list[Any]:
        """The numbers or names in an optimizer's groups, in order."""
        return [one for group in members(self.groups.get(prefix, {})).values() for one in group]

    def live_parameters(self, prefix: str) -> dict[str, Parameter]:
        return {key: one for group in self.optimizers.get(prefix, ()) for key, one in group.items()}

    def live_names(self, prefix: str) -> dict[str, str]:
        """What the target's modules call the parameters that an optimizer numbers."""
        live = self.live_parameters(prefix).items()
        return {number: one.name for number, one in live if one.name and number.isdecimal()}

    def flattened_for(self, saved: Collection[str]) -> Mapping[str, Wanted]:
        """torch flattens the old way if that gives a saved key which the new way does not."""
        for key in self.old_entries:
            if key in saved and (key not in self.entries or key in self.idle_keys):
                return self.old_entries
        return self.entries


@dataclass(frozen=True, eq=False)
class Load:
    """A target against an index. `source` maps the names that the planner sees to saved keys."""

    reader: Reader
    target: Target
    source: Mapping[str, str]
    everything: Index  # unlike `index`, with the keys of all ranks of a rank-local save
    translates: bool = False  # RenamingPlanner also changes the names inside param_groups
    own_reader: VerifyingReader | None = None  # if the load goes through this package's
    # By saved key: the values of the objects that are judged, and what all loaded ones need.
    objects: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, Contents] = field(default_factory=dict)

    @cached_property
    def index(self) -> Index:
        return self.reader.index

    @cached_property
    def groups(self) -> dict[str, Groups]:
        return parameter_groups(self.objects)

    @cached_property
    def planner_names(self) -> dict[str, str]:
        """The reverse of `source`."""
        return {saved: key for key, saved in self.source.items()}

    @cached_property
    def wanted(self) -> Mapping[str, Wanted]:
        return self.target.flattened_for(self.source)

    @cached_property
    def matched(self) -> list[str]:
        return [key for key in self.wanted if key in self.source]

    @cached_property
    def missing(self) -> list[str]:
        return [key for key in self.wanted if key not in self.source]

    @cached_property
    def unread(self) -> list[str]:
        return [key for key in self.source if key not in self.wanted]

    @property
    def partial_planner(self) -> str:
        """What to advise for a partial load. torch's own planner would lose the rename."""
        if self.translates:
            return "dcp_inspect.RenamingPlanner(report.rename, allow_partial_load=True)"
        return "DefaultLoadPlanner(allow_partial_load=True)"

    def tensor(self, key: str) -> TensorEntry | None:
        return self.index.tensors.get(self.source[key])

    def shape(self, key: str) -> Shape | None:
        tensor = self.tensor(key)
        return tensor.shape if tensor else None

    def nbytes(self, key: str) -> int:
        if tensor := self.tensor(key):
            return tensor.nbytes
        return max(0, self.index.file_length.item(self.index.objects[self.source[key]][0]))

    def after(self, rename: Mapping[str, str]) -> Load:
        if not rename:
            return self
        source = {rename.get(key, key): saved for key, saved in self.source.items()}
        return replace(self, source=source, translates=True)
