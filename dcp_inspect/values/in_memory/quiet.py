"""Two notices that torch repeats on every rank, and that would bury a report."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def _is_news(record: logging.LogRecord) -> bool:
    # Every load of a rank-local checkpoint logs this, with a traceback.
    return not str(record.msg).startswith("Global metadata is not found")


@contextmanager
def without_routine_notices() -> Iterator[None]:
    loader = logging.getLogger()
    loader.addFilter(_is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Please use DTensor"
            )  # at each use of a ShardedTensor
            yield
    finally:
        loader.removeFilter(_is_news)
