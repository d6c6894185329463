"""Small phrases that messages and views share."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby, islice


def printable(text: object, limit: int | None = None) -> str:
    """Spell out control characters, so that a checkpoint's text cannot drive a terminal."""
    whole = str(text)
    if limit is not None and len(whole) > limit:
        whole = f"{whole[: limit // 2]}…{whole[len(whole) - (limit - 1) // 2 :]}"
    if whole.isprintable():
        return whole
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def quoted(text: object) -> str:
    return f"'{printable(text, 300)}'"


def byte_size(count: float) -> str:
    """Decimal units, as storage is sold and billed."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} PB"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {plural or noun + 's'}"


def some(names: Collection[object], limit: int = 5) -> str:
    """The first few names, quoted, and how many more there are."""
    shown = ", ".join(quoted(name) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def number_runs(numbers: Iterable[int], limit: int = 8) -> str:
    """'0, 1, 4-7', with at most `limit` parts."""
    parts: list[str] = []
    # Within a run of consecutive numbers, a number minus its position is constant.
    for _, group in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        if len(run) > 2:
            parts.append(f"{run[0]}-{run[-1]}")
        else:
            parts += map(str, run)
    if len(parts) > limit:
        parts = [*parts[: limit - 1], "…", parts[-1]]
    return ", ".join(parts)


def rank_list(ranks: Iterable[int]) -> str:
    """'rank 2', or 'ranks 0, 1, 4-7'."""
    distinct = {int(rank) for rank in ranks}
    return f"rank{'' if len(distinct) == 1 else 's'} {number_runs(distinct)}"


def region(offsets: Iterable[int], sizes: Iterable[int]) -> str:
    """A box as it is typed in a slice: '[0:4, 8:16]'."""
    return "[" + ", ".join(f"{o}:{o + n}" for o, n in zip(offsets, sizes, strict=True)) + "]"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def near_names(wanted: str, names: Collection[str], limit: int = 3) -> list[str]:
    """Names that contain `wanted` or, failing that, are spelled like it."""
    needle = wanted.strip().strip("*").lower()
    containing = sorted((name for name in names if needle in name.lower()), key=len)
    if containing:
        return containing[:limit]
    # difflib is slow, so it only sees the names that share the most parts with the wanted one.
    parts = set(wanted.split("."))
    likeliest = sorted(names, key=lambda name: len(parts ^ set(name.split("."))))[:500]
    return difflib.get_close_matches(wanted[:300], [n for n in likeliest if len(n) < 1000], limit)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
