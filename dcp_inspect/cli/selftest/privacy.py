"""Takes this machine's paths and names out of what `selftest` prints, so that it can be shared."""

from __future__ import annotations

import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import dcp_inspect
from dcp_inspect.wording import printable

# The folders of an absolute path. Only in quotes can their names be told to have spaces.
_QUOTED_FOLDERS = re.compile(r"""(?<=['"])(?:<home>|<tmp>)?/[^'"\n]*/""")
_FOLDERS = re.compile(r"""(?<![\w.>/…])(?:<home>|<tmp>)?/(?:[^\s/'"]+/)+""")


def shareable(text: str) -> str:
    """A module keeps its path from its package on, and any other file only its name."""
    package_root = str(Path(dcp_inspect.__file__).parents[1])
    labels = {os.path.expanduser("~"): "<home>", tempfile.gettempdir(): "<tmp>"}
    for folder in [*sys.path, package_root]:
        labels[folder] = "<python>"
    # Known folders go first, since they may have spaces, and the longest first of all.
    for folder in sorted(labels, key=len, reverse=True):
        if os.path.isabs(folder) and folder != os.sep:
            text = re.sub(rf"(?<![\w.>]){re.escape(folder)}(?![\w-])", labels[folder], text)
    text = _QUOTED_FOLDERS.sub("…/", text)
    text = _FOLDERS.sub("…/", text)
    text = text.replace("<python>/", "")

    # NCCL and gloo put the host's name into their messages.
    host = socket.gethostname()
    for name in (host, host.partition(".")[0]):
        if name:
            text = re.sub(rf"(?<![\w/]){re.escape(name)}(?![\w/])", "<host>", text)
    return "\n".join(map(printable, text.splitlines()))
