"""A checkpoint's summary."""

from __future__ import annotations

from dataclasses import fields
from itertools import islice
from typing import Any

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.summary import summarize
from dcp_inspect.catalog.summary_page import summary_page, tensor_table
from dcp_inspect.display.page import MAX_ROWS, Page, Paged
from dcp_inspect.values.reader import Reader


class Summary(Paged):
    """Size, parameter count, dtypes, roles, ranks, mesh and producer, from the metadata alone."""

    def __init__(self, reader: Reader, inventory: Inventory) -> None:
        self._inventory = inventory
        self._overview = summarize(reader, inventory)

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain data, ready for JSON."""
        overview = self._overview
        facts = {field.name: getattr(overview, field.name) for field in fields(overview)}
        for name in ("roles", "dtypes"):
            facts[name] = {label: share._asdict() for label, share in facts[name].items()}
        return facts | {"evidence": dict(overview.evidence)}

    def _page(self) -> Page:
        return summary_page(self._overview)

    def _repr_html_(self) -> str:
        rows = self._inventory.tensor_rows(islice(self._inventory.index.tensors, MAX_ROWS))
        table = tensor_table("Tensors", rows, self._overview.tensors - len(rows), folded=True)
        return summary_page(self._overview, [table]).html()
