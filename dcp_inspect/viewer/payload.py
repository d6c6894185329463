"""Records as the JSON data that the browser code draws. All text is made printable here."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from dcp_inspect.catalog.shard_map import ShardMap
from dcp_inspect.check.diagnosis import Diagnosis
from dcp_inspect.display import colors
from dcp_inspect.display.report import outcome_page
from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Box, Boxes
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import parse_placement
from dcp_inspect.keys.folding import Fold
from dcp_inspect.viewer.faults import DamagedBox
from dcp_inspect.viewer.headline import Headline
from dcp_inspect.viewer.measures import Measure
from dcp_inspect.viewer.shard_heat import Heat
from dcp_inspect.wording import printable, region, shape_text

Data = dict[str, Any]
KeyNumbers = Mapping[str | None, int]
"""The position by which the browser knows each key."""

MOST_DRAWN = 65_536
"""Shards of one tensor, and ranks of one mesh."""
_FINDINGS_OF_A_KEY = 5
_FINDINGS_OF_A_REPORT = 200
_MOST_CASUALTIES = 2000

PALETTE = {
    "ranks": colors.RANK_COLORS,
    "unknown": colors.UNKNOWN_COLOR,
    "damage": colors.DAMAGE_COLOR,
}


def is_drawable(shard_map: ShardMap) -> bool:
    counts = len(shard_map.boxes), len(shard_map.holders.ranks), shard_map.mesh.cells.size
    return max(counts) <= MOST_DRAWN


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
    axes = []
    for name, size, placement in zip(drawn.axis_names, sizes, shard_map.placements, strict=True):
        dim = parse_placement(placement).dim if placement else None
        axes.append({"name": name, "size": size, "placement": placement, "dim": dim})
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
    note = printable(shard_map.note, 2000)
    return {"evidence": shard_map.evidence, "note": note, "mesh": mesh, "holders": held}


def candidates(
    pairs: Sequence[tuple[Sequence[int], Sequence[str]]], offered: Sequence[int]
) -> Data:
    labels = []
    for number in offered:
        mesh, placements = pairs[number]
        labels.append((number, f"[{', '.join(placements)}] on {shape_text(mesh)}"))
    return {"count": len(pairs), "labels": labels}


def places(index: Index, key: str, like: ShardMap) -> tuple[Data, Data]:
    """Where a tensor's items are stored: their files, which tensors often share, and their bytes.

    The tensor has the boxes of `like`. First comes an item for each box, then any further copies.
    `file` is a position in `names`, or -1.
    """
    tensor = index.tensors[key]
    chunks = like.rows - index.tensors[like.key].first_row
    files: Data = {}
    if len(tensor.chunks) > len(chunks):
        copies = np.setdiff1d(np.arange(len(tensor.chunks)), chunks)
        chunks = np.concatenate([chunks, copies])
        number_of_box = {box: number for number, box in enumerate(like.boxes)}
        files["shard"] = [number_of_box[box] for box in tensor.chunks[chunks]]
        files["rank"] = index.rank[tensor.first_row + chunks].tolist()
    rows = tensor.first_row + chunks
    used, positions = np.unique(np.append(index.file[rows], -1), return_inverse=True)
    files["names"] = [printable(index.file_names[file], 300) for file in used[1:].tolist()]
    files["file"] = (positions[:-1] - 1).tolist()
    ranges = {
        "offset": index.file_offset[rows].tolist(),
        "length": index.file_length[rows].tolist(),
    }
    return files, ranges


def fold(folded: Fold) -> Data:
    pieces = [printable(piece) for piece in folded.pieces]
    return {"pieces": pieces, "members": folded.members, "numbers": folded.numbers}


def key_findings(found: Sequence[Finding]) -> list[Data]:
    return _findings(found, _FINDINGS_OF_A_KEY, "are in the list that the badge opens.", {})


def _findings(found: Sequence[Finding], most: int, rest: str, numbers: KeyNumbers) -> list[Data]:
    """`rest` says where those past the first `most` are. `numbers` makes their keys links."""
    shown = []
    for finding in found[:most]:
        data = _finding(finding.severity, finding.code, finding.message, finding.fix)
        if finding.key in numbers:
            data["key"] = numbers[finding.key]
        shown.append(data)
    if len(found) > most:
        shown.append(_finding("info", f"{len(found) - most:,} more", rest))
    return shown


def _finding(severity: str, code: str, message: str, fix: str = "") -> Data:
    texts = {"message": printable(message, 2000), "fix": printable(fix, 2000)}
    return {"severity": severity, "code": code, **texts}


def damage(damaged: Mapping[Box, DamagedBox], boxes: Boxes) -> dict[int, Data]:
    """By the position of each damaged box."""
    found = {}
    for number, box in enumerate(boxes if damaged else ()):
        if box not in damaged:
            continue
        code, ranks, is_lost = damaged[box]
        if is_lost:
            finding = _finding("error", code, "These values are lost, or cannot be trusted.")
        else:
            message = "No values are lost: it is empty or has a sound copy."
            finding = _finding("warning", code, message)
        found[number] = finding | {"ranks": ranks}
    return found


def box_findings(found: Mapping[Box, Sequence[Finding]], boxes: Boxes) -> dict[int, list[Data]]:
    """By the position of each box. The messages are among the findings of the key."""
    by_number = {}
    for number, box in enumerate(boxes if found else ()):
        if box in found:
            kinds = dict.fromkeys((finding.severity, finding.code) for finding in found[box])
            by_number[number] = [{"severity": severity, "code": code} for severity, code in kinds]
    return by_number


def casualties(diagnosis: Diagnosis, numbers: KeyNumbers) -> Data:
    """Each row has a key's number if the browser has one, the key, the region and the file."""
    count = diagnosis.casualty_count()
    rows = []
    for lost in islice(diagnosis.casualties(), min(count, _MOST_CASUALTIES)):
        where = region(lost.offsets, lost.sizes) if lost.offsets and lost.sizes else None
        file = lost.file if diagnosis.reader.provenance == "written" else None
        name = printable(lost.key, 300)
        rows.append((numbers.get(lost.key), name, where, file and printable(file, 300)))
    return {"count": count, "rows": rows}


def verdict(result: Outcome, headline: Headline, numbers: KeyNumbers) -> Data:
    """`text` is short enough for a badge."""
    words = {"tone": headline.tone, "headline": headline.sentence, "text": headline.badge}
    return outcome(result, numbers) | words


def outcome(result: Outcome, numbers: KeyNumbers) -> Data:
    page = outcome_page(result)
    details = [f"{name}: {value}" for name, value in result.facts]
    details += [f"Checked: {phrase}" for phrase in result.checked]
    details += [f"Not checked: {phrase}" for phrase in result.not_checked]
    rest = "are shown with their keys, which the tree marks."
    return {
        "tone": page.tone,
        "headline": printable(page.headline),
        "details": [printable(line, 2000) for line in details],
        "findings": _findings(result.worst_first(), _FINDINGS_OF_A_REPORT, rest, numbers),
    }


def measure(measured: Measure, boxes: Boxes) -> Data:
    """`worst` is the position of the box to look at."""
    listed, worst = list(boxes), measured.worst
    return {
        "values": [measured.of(box) for box in listed],
        "worst": listed.index(worst) if worst in listed else None,
        "problem": measured.problem and printable(measured.problem, 2000),
    }


def values(heat: Heat) -> Data:
    tally, cells = heat.tally, heat.cells
    stats = []
    names = ("min", "max", "mean", "std", "norm")
    for name, value in zip(names, tally.moments.summary(), strict=True):
        stats.append((name, "-" if math.isnan(value) else f"{value:.4g}"))
    for name, count in (("NaN", tally.nan), ("infinite", tally.inf), ("zeros", tally.zeros)):
        stats.append((name, f"{count:,}"))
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
