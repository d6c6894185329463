"""CRC-32s of stretches of files, and of samples that tell files apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

from dcp_inspect.check.examination import Examination
from dcp_inspect.progress import progress
from dcp_inspect.storage.checksums import Span, sample_crc, span_crcs
from dcp_inspect.storage.store import Store
from dcp_inspect.tasks import run_tasks


def summed(store: Store, spans: Sequence[Span], label: str, executor: Executor | None) -> list[int]:
    with progress(label, sum(span.length for span in spans)) as advance:
        return span_crcs(store, spans, executor, advance)


def sample_crcs(exam: Examination, files: Iterable[str]) -> dict[str, int]:
    def sample(name: str) -> int:
        return sample_crc(exam.store, name, exam.listing[name].size)

    names = list(files)
    return dict(zip(names, run_tasks(sample, names, lambda _: 0), strict=True))
