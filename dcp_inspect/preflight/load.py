"""A load: one rank's target against a checkpoint. `report.py` makes it for the reviews."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from dcp_inspect.errors import DamageError
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.index import Index, TensorEntry
from dcp_inspect.holdings.record import Holding
from dcp_inspect.keys.matching import Shape
from dcp_inspect.keys.optimizer_keys import Groups, parameter_groups
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.target.record import Target
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.storage_reader import VerifyingReader
from dcp_inspect.wording import quoted

Status = Literal["ok", "missing", "unread", "shape", "dtype"]

EXPORT = 'Make an ordinary checkpoint of it with export(dest, format="dcp"), and load that.'
RESTORE = "Run check() to see what is lost, and restore it from where it was saved."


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


def optimizer_label(prefix: str) -> str:
    return f"the optimizer {quoted(prefix[:-1])}" if prefix else "the optimizer"


@dataclass(frozen=True, eq=False)
class Load:
    """A target against an index. Its methods take keys as the planner sees them, after a rename."""

    reader: Reader
    target: Target
    source: Mapping[str, str]  # for each key that the planner sees, the key that it was saved under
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
    def wanted(self) -> Mapping[str, Holding]:
        return self.target.flattened_for(self.source)

    @cached_property
    def matched(self) -> list[str]:
        return [key for key in self.wanted if key in self.source]

    @cached_property
    def missing(self) -> list[str]:
        return [key for key in self.wanted if key not in self.source]

    @cached_property
    def unread(self) -> list[str]:
        read_by_others = self.target.job_keys or ()
        return [key for key in self.source if key not in self.wanted and key not in read_by_others]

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
        tensor = self.tensor(key)
        if tensor:
            return tensor.nbytes
        return max(0, self.index.file_length.item(self.index.objects[self.source[key]][0]))

    def after(self, rename: Mapping[str, str]) -> Load:
        """The same load with one more rename, by which a repair is tried before it is advised."""
        if not rename:
            return self
        source = {rename.get(key, key): saved for key, saved in self.source.items()}
        return replace(self, source=source, translates=True)
