"""Joins the verdicts of the judged ranks into one for the job."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.holdings.job import JobHoldings
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.job.failing_ranks import FailingRanks, misplaced_shards, union
from dcp_inspect.preflight.key_rows import KeyRow
from dcp_inspect.preflight.verdict import LoadVerdict
from dcp_inspect.wording import rank_list


def merge(
    job: JobHoldings,
    hangs: Iterable[Finding],
    index: Index,
    verdicts: Mapping[int, LoadVerdict],
    stands_for: Mapping[int, Ints],
) -> LoadVerdict:
    rows = _merged_rows(verdicts.values())
    fitting = [key for key, row in rows.items() if row.status in ("ok", "dtype")]
    findings, failing = [], []
    for hang in hangs:  # no rank can see these alone, and they stop all
        findings.append(CODES.finding("target-invalid", hang.message, hang.fix, hang.key))
        failing.append(np.arange(job.world_size))
    misplaced_keys: set[str] = set()
    for finding, keys in misplaced_shards(job, [key for key in fitting if key in job.keys]):
        findings.append(finding)
        failing.append(job.keys[keys[0]].misplaced_ranks)
        misplaced_keys.update(keys)
    for key in misplaced_keys:
        rows[key] = rows[key]._replace(loads=False)

    reporters: dict[Finding, list[Ints]] = {}
    for rank, verdict in verdicts.items():
        for finding in verdict.findings:
            if finding.code == "target-invalid" and finding.key in misplaced_keys:
                continue
            if finding.file is None:  # with a file, the rank is that of its writer
                finding = replace(finding, rank=None)
            reporters.setdefault(finding, []).append(stands_for[rank])
    failing_ranks = FailingRanks(job, index, rows)
    for finding, groups in reporters.items():
        ranks = failing_ranks.of(finding, union(groups))
        if finding.severity == "error":
            failing.append(ranks)
        findings.append(_naming(finding, ranks) if len(ranks) < job.world_size else finding)

    not_checked = [aspect for verdict in verdicts.values() for aspect in verdict.not_checked]
    if job.not_run:
        not_checked.insert(0, Aspect("ranks-not-run", job.not_run))
    rename: dict[str, str] = {}
    for verdict in verdicts.values():
        rename.update(verdict.rename)
    first = next(iter(verdicts.values()))
    if any(verdict.edit != first.edit for verdict in verdicts.values()):
        first = replace(first, edit="", assumptions=())
        text = "an edit, since ranks need different ones: preflight the whole model for it"
        not_checked.append(Aspect("edit", text))
    return replace(
        first,
        findings=findings,
        not_checked=list(dict.fromkeys(not_checked)),
        rows=list(rows.values()),
        rename=rename,
        failing_ranks=tuple(union(failing).tolist()),
    )


def _merged_rows(verdicts: Iterable[LoadVerdict]) -> dict[str, KeyRow]:
    """For each key, the row of a rank on which it fails, if there is one. Unread keys come last."""
    rows: dict[str, KeyRow] = {}
    for verdict in verdicts:
        for row in verdict.rows:
            known = rows.get(row.key)
            is_wanted = row.status != "unread"
            if known is None or (is_wanted and (known.loads or known.status == "unread")):
                rows[row.key] = row
    return dict(sorted(rows.items(), key=lambda item: item[1].status == "unread"))


def _naming(finding: Finding, ranks: Ints) -> Finding:
    rank = int(np.min(ranks)) if finding.rank is None else finding.rank
    return replace(finding, message=f"{finding.message} This is on {rank_list(ranks)}.", rank=rank)
