"""CRC-32s of stretches of files, and of samples that tell files apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

from dcp_inspect.check.examination import Examination
from dcp_inspect.progress import progress
from dcp_inspect.storage.checksums import Span, crc32, span_crcs
from dcp_inspect.storage.store import Store
from dcp_inspect.tasks import run_tasks

_WINDOWS, _WINDOW_BYTES = 16, 1024


def summed(store: Store, spans: Sequence[Span], label: str, executor: Executor | None) -> list[int]:
    with progress(label, sum(span.length for span in spans)) as advance:
        return span_crcs(store, spans, executor, advance)


def sample_crcs(exam: Examination, files: Iterable[str]) -> dict[str, int]:
    """For each file, the CRC-32 of windows spread evenly over it, or of all of a small one."""
    tasks = [(exam.store, name, exam.listing[name].size) for name in files]
    answers = run_tasks(_sample_crc, tasks, lambda _: 0)
    return {name: crc for (_, name, _), crc in zip(tasks, answers, strict=True)}


def _sample_crc(task: tuple[Store, str, int]) -> int:
    store, name, size = task
    if size <= _WINDOWS * _WINDOW_BYTES:
        return crc32(store.read(name, 0, size))
    starts = ((size - _WINDOW_BYTES) * window // (_WINDOWS - 1) for window in range(_WINDOWS))
    return crc32(b"".join(store.read_ranges(name, [(at, _WINDOW_BYTES) for at in starts])))
