"""The progress bar of long work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any

_QUIET_SECONDS = 2.0


@contextmanager
def progress(label: str, total: int, unit: str = "B") -> Iterator[Callable[[int], None]]:
    """Yield a function that counts work done. Quick work shows no bar and imports no widget."""
    started, done = monotonic(), 0
    bar: Any = None

    def advance(amount: int) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and monotonic() - started > _QUIET_SECONDS:
            from tqdm.auto import tqdm

            bar = stack.enter_context(
                tqdm(desc=label, total=total, unit=unit, unit_scale=True, leave=False, disable=None)
            )
        if bar is not None:
            bar.update(done - bar.n)

    with ExitStack() as stack:
        yield advance
