"""What a lazy tensor shares with its views and its tied twins, as eager tensors share a storage.

`LazyTensor` reads and writes only through its `Memory`, so a write in place reaches every alias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch

from dcp_inspect.errors import UsageError
from dcp_inspect.values.in_memory.tensors import InMemory, source_of_values
from dcp_inspect.values.lazy.unreadable import stored_part
from dcp_inspect.values.lazy.views import View, can_write_through, viewed, written_through
from dcp_inspect.values.reader import Origin, read_tensors
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted

Views = tuple[View, ...]
"""The steps from a memory's values to those of one tensor."""


class RealAlias(NamedTuple):
    """A real tensor that `.data =` has joined to the part of a memory that `views` lead to."""

    views: Views
    tensor: torch.Tensor


@dataclass(eq=False)
class Memory:
    """Without a `source`, its values are still those of its one origin, as stored."""

    source: Source | None
    origins: tuple[Origin, ...]
    overlaps: str | None = None
    """A key that was saved as another view of the same storage, and which a write cannot reach."""
    real_aliases: list[RealAlias] = field(default_factory=list)

    @staticmethod
    def of_real(tensor: torch.Tensor) -> Memory:
        real = tensor.detach()
        source = source_of_values(real, "A tensor that is assigned to `.data`")
        return Memory(source, (), real_aliases=[RealAlias((), real)])

    @property
    def is_untouched(self) -> bool:
        return self.source is None and not self.real_aliases

    def values(self) -> Source:
        """As they are now. A later write, to it or to a real alias, does not reach the result."""
        values = self.source or stored_part(self.origins[0])
        for views, real in self.real_aliases:
            values = written_through(views, values, InMemory.of(real.clone()))
        return values

    def write(self, values: Source, origins: tuple[Origin, ...]) -> None:
        if self.overlaps:
            refuse(
                f"Changing {quoted(self.origins[0].key)} in place, which shares some of its "
                f"storage with {quoted(self.overlaps)},",
                "state[key] = state[key].clone(), and then change each of them",
            )
        for views, real in self.real_aliases:
            real.copy_(read_now(viewed(views, values), origins))
        self.source, self.origins = values, origins

    def copy(self) -> Memory:
        source = None if self.is_untouched else self.values()
        return Memory(source, self.origins, self.overlaps)

    def real_alias(self, views: Views, like: torch.Tensor) -> torch.Tensor:
        """Read a part into a real tensor with the strides of `like`, and stay joined to that."""
        for alias in self.real_aliases:
            if alias.views == views:
                return alias.tensor
        if not can_write_through(views) or self._meets_real_alias(views):
            refuse(
                "Giving `.data` a view that repeats, recasts or overlaps other values",
                "parameter.data = x.clone()",
            )
        real = torch.empty_like(like, device="cpu")
        real.copy_(read_now(viewed(views, self.values()), self.origins))
        if real.numel():
            self.real_aliases.append(RealAlias(views, real))
        return real

    def _meets_real_alias(self, views: Views) -> bool:
        if not self.real_aliases:
            return False
        taken = _marks(False, (self.source or stored_part(self.origins[0])).shape)
        for alias in self.real_aliases:
            taken = written_through(alias.views, taken, _marks(True, alias.tensor.shape))
        return bool(read_now(viewed(views, taken), ()).any())


def _marks(value: bool, shape: Sequence[int]) -> Source:
    return InMemory.of(torch.tensor(value, device="cpu").expand(shape))


def read_now(source: Source, origins: Sequence[Origin]) -> torch.Tensor:
    name = ", ".join(origin.key for origin in origins[:3])
    return read_tensors({name: source})[name]


def refuse(what: str, line: str) -> NoReturn:
    raise UsageError(f"{what} does not work on a lazy tensor. Write this instead: {line}")
