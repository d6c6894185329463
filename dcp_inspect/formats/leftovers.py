"""What a download, an unfinished copy or `split` leaves beside a file that is not there whole."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from dcp_inspect import mention
from dcp_inspect.formats.names import natural_order
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.wording import printable, quoted, some

_PACKED = (".gz", ".zst", ".xz", ".bz2", ".lz4", ".zip")
_PIECE = re.compile(
    r"[-_.]?(?:(?:part|chunk|split)?[-_.]?(?:[0-9]{1,6}(?:-?of-?[0-9]+)?|[a-z]{2}))"
)
_UNFINISHED = re.compile(
    r"\.(?:part|partial|filepart|crdownload|download|incomplete|aria2|tmp|temp|gstmp|lock)$"
    r"|^\.azDownload-|\.[0-9a-f]{8}$|^\..+\.[0-9a-z]{6}$",  # azcopy; the AWS client; rsync
    re.IGNORECASE,
)
_LISTED_PIECES = 16


class Leftovers(NamedTuple):
    files: list[str]
    what: str
    fix: str


def leftovers(name: str, size: int | None, strays: Mapping[str, FileInfo]) -> Leftovers | None:
    """Those of `strays` that are named after the file `name`, which should have `size` bytes."""
    stem, dot, extension = name.rpartition(".")
    # The addition may also stand before the extension, as in "__0_0 (1).distcp".
    inside = rf"{re.escape(stem)}([-_. ][^/]+){re.escape(dot + extension)}|" if stem else "(?!)()|"
    related = re.compile(rf"{inside}(?:\.|\.azDownload-.+-)?{re.escape(name)}([^/]+)?")
    found = {}  # each related name, with what it adds to `name`
    for other in sorted(strays, key=natural_order):
        match = related.fullmatch(other)
        if match and other != name:
            found[other] = match[1] or match[2] or ""
    packed = [other for other in found if other.endswith(_PACKED)]
    pieces = [other for other in found if other not in packed and _PIECE.fullmatch(found[other])]
    held = sum(strays[piece].size for piece in pieces)
    if len(pieces) > 1 and size in (None, held):
        what = f"{some(pieces, 3)} lie beside it, and seem to be its pieces."
        return Leftovers(pieces, what, _joining(name, pieces))
    unfinished = [other for other in found if _UNFINISHED.search(other)]
    if unfinished:
        what = (
            f"{some(unfinished, 3)} beside it is left by a download or a copy that has not ended."
        )
        return Leftovers(unfinished, what, "Let that finish, or start it again.")
    if packed:
        what = f"{quoted(packed[0])} beside it seems to be the file, compressed."
        return Leftovers(packed, what, f"Unpack it, and run {mention.call('check', deep=True)}.")
    whole = [other for other in found if strays[other].size == size]
    if whole:
        what = f"{quoted(whole[0])} beside it has just the right size."
        fix = (
            f"If it is from this save, rename it to {quoted(name)}, and run "
            f"{mention.call('check', deep=True)}."
        )
        return Leftovers(whole, what, fix)
    if pieces:
        total = f", with {held:,} of its {size:,} bytes" if size else ""
        what = f"Beside it lies {some(pieces, 3)}{total}: it was split, but not all pieces fit."
        return Leftovers(
            pieces, what, "Fetch every piece again, and join them in order with `cat`."
        )
    return None


def _joining(name: str, pieces: list[str]) -> str:
    if len(pieces) > _LISTED_PIECES:
        return (
            f"Join all {len(pieces):,} in order with `cat`, and run "
            f"{mention.call('check', deep=True)}."
        )
    command = f"cat -- {shlex.join(pieces)} > {shlex.quote(name)}"
    return (
        f"In that folder, run `{printable(command)}`, and then {mention.call('check', deep=True)}."
    )
