"""The result of a launch."""

from collections.abc import Iterable
from typing import TypeVar

_T = TypeVar("_T")


class RankValues(list[_T]):
    """What each rank returned, by rank. `device` and `backend` say what the ranks ran on."""

    def __init__(self, values: Iterable[_T], device: str, backend: str) -> None:
        super().__init__(values)
        self.device, self.backend = device, backend

    def __repr__(self) -> str:
        return f"RankValues({super().__repr__()}, device={self.device!r}, backend={self.backend!r})"
