"""The target of a load as a plain record, which `describe.py` makes and every review reads.

It adds to a rank's `Holdings` what matters only for a load. It refers to no live object.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from dcp_inspect.findings import Aspect, Finding, Severity
from dcp_inspect.holdings.record import Holding
from dcp_inspect.keys.optimizer_keys import Groups, group_prefix, members, parameter_groups


class Parameter(NamedTuple):
    """What a live optimizer shows of a parameter, and its state dict does not."""

    name: str | None  # inside its module, if that was seen
    key: str | None  # the target's key for its values
    trainable: bool


class View(NamedTuple):
    """Where a tied tensor's elements lie in memory."""

    start: int  # in bytes, as `end` and `strides` are
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Target:
    """What was passed to `dcp.load`, seen from one rank."""

    entries: Mapping[str, Holding]
    old_entries: Mapping[str, Holding]  # as torch 2.3 flattened it
    idle_keys: frozenset[str] = frozenset()  # ShardedTensors that torch drops: no local shard
    empty_dicts: tuple[str, ...] = ()
    # For each live optimizer's prefix, its groups of parameters, by their numbers or names.
    optimizers: Mapping[str, Sequence[Mapping[str, Parameter]]] = field(default_factory=dict)
    ties: Sequence[Sequence[str]] = ()  # keys that share memory
    views: Mapping[str, View] = field(default_factory=dict)  # of the tied keys
    defects: Mapping[str, Finding] = field(default_factory=dict)  # if that key is loaded
    findings: tuple[Finding, ...] = ()  # whatever is loaded
    not_seen: tuple[Aspect, ...] = ()
    rank: int = 0
    world_size: int | None = None  # None outside a process group
    job_keys: frozenset[str] | None = None  # of all ranks, if this one is simulated
    partial: bool = False
    stock_planner: bool = True
    reads_zstd: bool = True  # the reader of torch 2.6 has no extensions

    def lacking(self, keys: Sequence[str]) -> Severity:
        """How bad it is that the checkpoint lacks keys. A meta tensor has no value to keep."""
        on_meta = any(key in self.entries and self.entries[key].is_meta for key in keys)
        return "warning" if self.partial and not on_meta else "error"

    @cached_property
    def tie_of(self) -> dict[str, int]:
        """Each tied key's position in `ties`."""
        positions = {}
        for position, keys in enumerate(self.ties):
            positions.update(dict.fromkeys(keys, position))
        return positions

    @cached_property
    def groups(self) -> dict[str, Groups]:
        """Each optimizer's lists of parameters, unless its options are flattened."""
        objects = {key: entry.value for key, entry in self.entries.items() if entry.shape is None}
        return parameter_groups(objects)

    @cached_property
    def parameters(self) -> dict[str, list[Any]]:
        """Each optimizer's parameters in the order of its groups, as numbers or names."""
        listed: dict[str, list[Any]] = {}
        for prefix, groups in self.groups.items():
            listed[prefix] = []
            for group in members(groups).values():
                listed[prefix] += group
        # flatten_optimizer_state_dict has no lists, but keeps their order in its keys.
        flattened: dict[str, dict[str, None]] = defaultdict(dict)
        for key in self.entries:
            owner = group_prefix(key)
            if owner is not None and owner not in listed:
                name = key.removeprefix(f"{owner}param_groups.").rpartition(".")[0]
                flattened[owner][name] = None
        return listed | {prefix: list(names) for prefix, names in flattened.items()}

    def live_parameters(self, prefix: str) -> dict[str, Parameter]:
        parameters: dict[str, Parameter] = {}
        for group in self.optimizers.get(prefix, ()):
            parameters.update(group)
        return parameters

    def live_names(self, prefix: str) -> dict[str, str]:
        """What the target's modules call the parameters that an optimizer numbers."""
        names = {}
        for number, parameter in self.live_parameters(prefix).items():
            if parameter.name and number.isdecimal():
                names[number] = parameter.name
        return names

    def flattened_for(self, saved: Collection[str]) -> Mapping[str, Holding]:
        """torch flattens the old way if that gives a saved key which the new way does not."""
        for key in self.old_entries:
            if key in saved and (key not in self.entries or key in self.idle_keys):
                return self.old_entries
        return self.entries
