"""Parts of a tensor that no stored chunk covers, which torch leaves unfilled. For `matched.py`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.geometry.boxes import Box, coverage
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, Load
from dcp_inspect.wording import quoted, region

_REGIONS_SHOWN = 5


def review_coverage(load: Load, keys: Iterable[str]) -> Iterator[Finding]:
    """A hole in this rank's part is an error. One elsewhere is for the rank that holds it."""
    known: dict[Hashable, list[Box]] = {}  # most tensors are cut as some other one is

    def holes_in(tensor: TensorEntry, boxes: tuple[Box, ...]) -> list[Box]:
        chunks = tensor.chunks
        question = (chunks.offsets.tobytes(), chunks.sizes.tobytes(), len(chunks), boxes)
        if question not in known:
            known[question] = []
            for box in boxes:
                known[question] += coverage(chunks, *box)[0]
        return known[question]

    is_rank_local = load.index.dialect.rank_metadata(load.target.rank) is not None
    for key in keys:
        tensor = load.tensor(key)
        if tensor is None:
            continue
        severity: Severity = "error"
        holes = holes_in(tensor, load.wanted[key].chunks)
        if not holes and not is_rank_local:
            whole = ((0,) * len(tensor.shape), tensor.shape)
            holes, severity = holes_in(tensor, (whole,)), "warning"
        if holes:
            yield _unfilled(load, key, holes, severity, is_rank_local)


def _unfilled(
    load: Load, key: str, holes: Sequence[Box], severity: Severity, is_rank_local: bool
) -> Finding:
    regions = ", ".join(region(*hole) for hole in holes[:_REGIONS_SHOWN])
    if len(holes) > _REGIONS_SHOWN:
        regions += f" and {len(holes) - _REGIONS_SHOWN:,} more regions"
    rank = None
    if severity == "error":
        effect = "torch will silently leave that part of the target unfilled"
        rank = load.target.rank if load.target.world_size else None
    else:
        effect = (
            "This rank's part is whole, but a rank that holds that part is silently left without"
        )
    if is_rank_local:
        subject, fix = "No stored chunk of this rank", EXPORT
    else:
        subject = "No stored chunk"
        fix = "The save left it out, as no_dist=True does with a DTensor. Save again."
    message = f"{subject} covers {regions} of {quoted(key)}. {effect}."
    return CODES.finding("region-unfilled", message, fix, key, rank=rank, severity=severity)
