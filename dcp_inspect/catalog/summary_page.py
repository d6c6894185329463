"""The page that a checkpoint shows of itself, and the table of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dcp_inspect.catalog.summary import Overview
from dcp_inspect.display.page import Note, Page, Table, Tone
from dcp_inspect.wording import byte_size, counted, shape_text, some

_TENSOR_COLUMNS = ("key", "shape", "dtype", "size", "shards", "mesh", "placements", "evidence")


def summary_page(overview: Overview, tables: Sequence[Table] = ()) -> Page:
    o = overview
    contents = (
        counted(o.tensors, "tensor"),
        counted(o.shards, "shard"),
        counted(o.objects, "object"),
    )
    roles = [
        f"{role} {byte_size(share.nbytes)}" for role, share in o.roles.items() if share.tensors
    ]
    dtypes = [f"{dtype} {byte_size(share.nbytes)}" for dtype, share in o.dtypes.items()]
    facts = [
        ("size", f"{byte_size(o.size)} in {counted(o.files, 'file')}"),
        ("contents", "{} in {}, {}".format(*contents) + f"; {byte_size(o.nbytes)} of values"),
        ("parameters", _parameters(o)),
        ("roles", ", ".join(roles) + " (told from key names)" if roles else ""),
        ("dtypes", ", ".join(dtypes)),
        ("ranks", f"{o.world_size:,}" if o.world_size else "unknown: the file names hold none"),
        ("mesh", o.mesh_description),
        ("layouts", ", ".join(f"{count:,} {word}" for word, count in o.evidence.items())),
        ("format", o.format),
        ("producer", o.producer),
        ("side files", some(o.side_files, 8)),
        ("health", "not checked: only the metadata was read"),
    ]
    notes = [Note("Caution", caution, "warning") for caution in o.cautions]
    tone: Tone = "warning" if notes else "plain"
    return Page(f"Checkpoint {o.path}", tone, [f for f in facts if f[1]], [*notes, *tables])


def _parameters(overview: Overview) -> str:
    count = overview.parameters
    if not overview.roles["model"].tensors:
        numel = sum(share.numel for share in overview.roles.values())
        return f"no key is named like a model's; {counted(numel, 'element')} in all"
    scales = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
    short = next((f" ({count / size:.3g}{unit})" for size, unit in scales if count >= size), "")
    return f"{count:,}{short}, counting buffers and each copy of a tied weight"


def tensor_table(
    title: str, rows: Sequence[tuple[Any, ...]], omitted: int = 0, folded: bool = False
) -> Table:
    """`rows` are those of the `tensors` frame."""
    shown = [
        (
            key,
            shape_text(shape),
            dtype,
            byte_size(nbytes),
            shards,
            shape_text(mesh) if mesh else None,
            ", ".join(placements) if placements else None,
            evidence,
        )
        for key, shape, dtype, _, nbytes, shards, _, mesh, placements, evidence, _ in rows
    ]
    return Table(title, _TENSOR_COLUMNS, shown, omitted, folded)
