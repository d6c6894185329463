"""What a rank says about its state. These need no torch, so the caller can read them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_inspect.geometry.boxes import Box
from dcp_inspect.wording import shape_text


class Defect(NamedTuple):
    """Something wrong with one value, which a rank can see alone."""

    code: str
    detail: str


class Holding(NamedTuple):
    """One rank's part of one key. An object has no shape or dtype, and the one box `((), ())`."""

    shape: tuple[int, ...] | None
    dtype: str | None
    layout: str  # for an object, the start of its repr
    boxes: tuple[Box, ...] = ()
    digests: tuple[str | None, ...] = ()  # None where no other rank can hold the same box
    defect: Defect | None = None

    @property
    def kind(self) -> str:
        return "an object" if self.shape is None else f"{self.dtype} {shape_text(self.shape)}"


class Stop(NamedTuple):
    """A collective that was held back, because `absent` would never have joined it."""

    operation: str
    absent: tuple[int, ...]


@dataclass
class Inventory:
    statefuls: list[str] = field(default_factory=list)  # in the order that `save` calls them
    communicating: set[str] = field(default_factory=set)
    stopped: dict[str, Stop] = field(default_factory=dict)
    raised: dict[str, str] = field(default_factory=dict)
    holdings: dict[str, Holding] = field(default_factory=dict)
