"""The handle that users hold. It only delegates.

Most imports are inside the methods, so that opening a checkpoint loads neither torch nor matplotlib.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dcp_inspect.analysis.inventory import Inventory
from dcp_inspect.format.index import Index
from dcp_inspect.format.keys import Keys, nest, select
from dcp_inspect.format.reader import Reader
from dcp_inspect.format.store import Store
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.results.layout import Layout
from dcp_inspect.results.stored_tensor import StoredTensor
from dcp_inspect.results.summary import Summary

if TYPE_CHECKING:
    import pandas as pd


class Checkpoint:
    """An open checkpoint; get one from `open`. Properties use only the metadata."""

    def __init__(self, store: Store, index: Index, mesh: MeshSpec | None = None) -> None:
        self._store, self._index = store, index
        self._reader = Reader(store, index)
        self._inventory = Inventory(index, mesh)
        if mesh is not None:
            self._inventory.layouts  # noqa: B018 - a mesh that does not fit is refused at once

    @property
    def path(self) -> str:
        """The checkpoint's folder: an absolute path, or a URL without credentials."""
        return self._store.location

    @property
    def world_size(self) -> int | None:
        """How many ranks saved, going by the file names. None if those hold no ranks."""
        return self._index.world_size

    @property
    def tensors(self) -> pd.DataFrame:
        """A row for each tensor, with its likeliest mesh and placements and their evidence."""
        return self._inventory.tensors()

    @property
    def shards(self) -> pd.DataFrame:
        """A row for each stored chunk: its writing rank, its box and where its bytes are."""
        return self._inventory.shards()

    @property
    def objects(self) -> pd.DataFrame:
        """A row for each stored item that is not a tensor."""
        return self._inventory.objects()

    @property
    def files(self) -> pd.DataFrame:
        """A row for each file that is in the folder, or should be."""
        return self._inventory.files()

    @property
    def ranks(self) -> pd.DataFrame:
        """A row for each rank, with the items and bytes that it wrote."""
        return self._inventory.ranks()

    @property
    def side_files(self) -> tuple[str, ...]:
        """The other files in the folder, such as `common.pt`. `read` decodes them."""
        return self._reader.side_files()

    def keys(self, keys: Keys = None) -> list[str]:
        """The flat keys of tensors and objects in saved order, or those that `keys` selects."""
        return select(self._index.keys, keys)

    def summary(self) -> Summary:
        return Summary(self._reader, self._inventory)

    def layout(self, key: str) -> Layout:
        """The meshes and placements that explain a tensor's chunks, and who holds which box."""
        return Layout(self._inventory.layouts[key])

    def read(self, key: str, *, rank: int | None = None, raw: bool = False) -> Any:
        """A whole tensor, a decoded object, or a side file. Checksums are verified.

        In a rank-local save, `rank` picks that rank's copy where the ranks' copies differ.
        `raw` gives an object's or a side file's bytes undecoded.
        """
        if key not in self and key in self.side_files:
            return self._reader.side_file(key, raw)
        return self._reader.stored_bytes(key, rank) if raw else self._reader.read([key], rank)[key]

    def state_dict(
        self, keys: Keys = None, *, flat: bool = False, rank: int | None = None
    ) -> dict[str, Any]:
        """Read whole tensors and objects, nested as they were saved or, with `flat`, by flat key."""
        chosen = select([*self._index.keys, *self._index.lost_keys], keys)
        values = self._reader.read(chosen, rank)
        return values if flat else nest(values, self._index.paths)

    def __getitem__(self, key: str) -> Any:
        """A tensor to slice, as in `ckpt[key][10:20]`, or else what `read` gives."""
        is_tensor = key in self and key in self._index.tensors
        return StoredTensor(self._reader, key) if is_tensor else self.read(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and (key in self._index.tensors or key in self._index.objects)

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.keys)

    def _ipython_key_completions_(self) -> list[str]:
        return self.keys()

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
