"""Records as the JSON data that the browser code draws. All text is made printable here."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dcp_inspect.catalog.shard_map import ShardMap
from dcp_inspect.display import colors
from dcp_inspect.display.report import outcome_page
from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Box, Boxes, Ints
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import parse_placement
from dcp_inspect.keys.folding import Fold
from dcp_inspect.viewer.faults import DamagedBox, Faults
from dcp_inspect.viewer.measures import Heat, Measure
from dcp_inspect.wording import printable, prose, shape_text

Data = dict[str, Any]

MOST_DRAWN = 65_536
"""Shards of one tensor, and ranks of one mesh."""
_MOST_FINDINGS = 5

PALETTE = {
    "ranks": colors.RANK_COLORS,
    "unknown": colors.UNKNOWN_COLOR,
    "damage": colors.DAMAGE_COLOR,
}


def is_drawable(shard_map: ShardMap) -> bool:
    return (
        max(len(shard_map.boxes), len(shard_map.holders.ranks), shard_map.mesh.cells.size)
        <= MOST_DRAWN
    )


def geometry(shard_map: ShardMap) -> Data:
    """What is the same under every candidate."""
    return {
        "shape": shard_map.shape,
        "dims": shard_map.dims,
        "boxes": _boxes(shard_map.boxes),
        "writers": shard_map.writers.tolist(),
        "gaps": _boxes(shard_map.gaps[:MOST_DRAWN]),
        "overlaps": _boxes(shard_map.overlaps[:MOST_DRAWN]),
    }


def layout(shard_map: ShardMap) -> Data:
    drawn, holders = shard_map.mesh, shard_map.holders
    sizes = drawn.mesh.shape if drawn.mesh else ()
    axes = [
        {"name": name, "size": size, "placement": text, "dim": text and parse_placement(text).dim}
        for name, size, text in zip(drawn.axis_names, sizes, shard_map.placements, strict=True)
    ]
    mesh = {
        "axes": axes,
        "ranks": drawn.mesh.ranks.ravel().tolist() if drawn.mesh else [],
        "cells": drawn.cells.ravel().tolist(),
        "grid": drawn.cells.shape,
        "facets": drawn.facet_labels,
        "rowAxis": drawn.row_axis,
        "columnAxis": drawn.column_axis,
    }
    held = {name: column.astype(np.int64).tolist() for name, column in holders._asdict().items()}
    note = prose(shard_map.note, 2000)
    return {"evidence": shard_map.evidence, "note": note, "mesh": mesh, "holders": held}


def candidates(
    pairs: Sequence[tuple[Sequence[int], Sequence[str]]], offered: Sequence[int]
) -> Data:
    labels = [(n, f"[{', '.join(pairs[n][1])}] on {shape_text(pairs[n][0])}") for n in offered]
    return {"count": len(pairs), "labels": labels}


def files(index: Index, rows: Ints) -> Data:
    """`file` is a position in `names`, or -1."""
    used, inverse = np.unique(np.append(index.file[rows], -1), return_inverse=True)
    names = [printable(index.file_names[file], 300) for file in used[1:].tolist()]
    return {"names": names, "file": (inverse[:-1] - 1).tolist()}


def byte_ranges(index: Index, rows: Ints) -> Data:
    return {"offset": index.file_offset[rows].tolist(), "length": index.file_length[rows].tolist()}


def fold(folded: Fold) -> Data:
    pieces = [printable(piece) for piece in folded.pieces]
    return {"pieces": pieces, "members": folded.members, "numbers": folded.numbers}


def findings(found: Sequence[Finding]) -> list[Data]:
    shown = [_finding(f.severity, f.code, f.message, f.fix) for f in found[:_MOST_FINDINGS]]
    if more := len(found) - len(shown):
        shown.append(_finding("info", f"{more:,} more", "are not shown here."))
    return shown


def _finding(severity: str, code: str, message: str, fix: str = "") -> Data:
    texts = {"message": prose(message, 2000), "fix": prose(fix, 2000)}
    return {"severity": severity, "code": code, **texts}


def damage(damaged: Mapping[Box, DamagedBox], boxes: Boxes) -> dict[int, Data]:
    def told(code: str, ranks: list[int], is_lost: bool) -> Data:
        lost = _finding("error", code, "These values are lost, or cannot be trusted.")
        kept = _finding("warning", code, "No values are lost: it is empty or has a sound copy.")
        return (lost if is_lost else kept) | {"ranks": ranks}

    return {number: told(*damaged[box]) for number, box in enumerate(boxes) if box in damaged}


def verdict(faults: Faults) -> Data:
    """`text` is short enough for a badge."""
    tone, sentence, badge = faults.headline()
    return outcome(faults.outcome()) | {"tone": tone, "headline": sentence, "text": badge}


def outcome(result: Outcome) -> Data:
    page = outcome_page(result)
    details = [f"{name}: {value}" for name, value in result.facts]
    details += [f"Checked: {phrase}" for phrase in result.checked]
    details += [f"Not checked: {phrase}" for phrase in result.not_checked]
    return {
        "tone": page.tone,
        "headline": printable(page.headline),
        "details": [prose(line, 2000) for line in details],
        "findings": findings(result.worst_first()),
    }


def measure(measured: Measure, boxes: Boxes) -> Data:
    """`worst` is the position of the box to look at."""
    worst = next((number for number, box in enumerate(boxes) if box == measured.worst), None)
    problem = measured.problem and prose(measured.problem, 2000)
    return {"values": list(map(measured.of, boxes)), "worst": worst, "problem": problem}


def values(heat: Heat) -> Data:
    tally, cells = heat.tally, heat.cells
    moments = zip(("min", "max", "mean", "std", "norm"), tally.moments.summary(), strict=True)
    counts = (("NaN", tally.nan), ("infinite", tally.inf), ("zeros", tally.zeros))
    stats = [(name, "-" if math.isnan(x) else f"{x:.4g}") for name, x in moments]
    stats += [(name, f"{count:,}") for name, count in counts]
    pooled = "Each cell shows the largest of its values, by magnitude."
    grid = {
        "rows": cells.shape[0],
        "columns": cells.shape[1],
        "cells": [None if math.isnan(cell) else cell for cell in cells.ravel().tolist()],
        "note": pooled if tally.numel > cells.size else "Each cell is one value.",
    }
    return {"stats": stats, "heat": grid}


def mesh_text(mesh: Mesh) -> str:
    """As it can be typed."""
    if not mesh.is_row_major:
        return str(mesh.ranks.tolist())
    return str(mesh).replace(" × ", ",").replace("×", "x")


def _boxes(boxes: Boxes) -> Data:
    offsets, sizes = boxes.offsets.ravel().tolist(), boxes.sizes.ravel().tolist()
    return {"count": len(boxes), "offsets": offsets, "sizes": sizes}
