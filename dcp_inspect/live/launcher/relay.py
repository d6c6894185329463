"""Shows the ranks' output as it comes, a whole line at a time, labelled by rank."""

import re
import sys
import time
from collections import defaultdict, deque

_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)")
# Some releases of gloo announce every new group, on every rank.
_NOISE = re.compile(rb"\r|\[Gloo\] Rank \d+ is connected to \d+ peer ranks\..*\n")
_PATIENCE_SECONDS = 1.0


class Relay:
    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, str], tuple[bytes, float]] = {}
        self.last_errors: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=5))

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        held, since = self._unfinished.pop((rank, stream), (b"", time.monotonic()))
        data = held + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._show(rank, stream, _LINE.findall(data[:end]))
        if data[end:]:
            self._unfinished[rank, stream] = data[end:], time.monotonic() if end else since

    def flush(self, patience: float = _PATIENCE_SECONDS) -> None:
        """Show the lines that have waited too long for their end."""
        for (rank, stream), (held, since) in list(self._unfinished.items()):
            if time.monotonic() - since >= patience:
                del self._unfinished[rank, stream]
                self._show(rank, stream, [held + b"\n"])

    def _show(self, rank: int, stream: str, lines: list[bytes]) -> None:
        texts = [line.decode(errors="replace") for line in lines if not _NOISE.fullmatch(line)]
        if stream == "stderr":
            self.last_errors[rank].extend(text.rstrip() for text in texts)
        target = getattr(sys, stream)
        if texts and target is not None:
            labelled = "".join(f"[rank {rank}] {text}" for text in texts)
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(labelled.encode(encoding, "backslashreplace").decode(encoding))
            target.flush()
