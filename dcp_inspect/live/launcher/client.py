"""The caller's handle on its server.

multiprocessing's own forkserver will not do: a process has only one, which another library may
have started without torch, and its children import the caller's script a second time.
"""

from __future__ import annotations

import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection

from dcp_inspect.errors import LaunchError

_MAIN = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from dcp_inspect.live.launcher.server import serve; serve(*map(int, sys.argv[2:]))"
)
_READ_AT_IMPORT = ("TORCH_", "PYTORCH_", "FSSPEC_", "LD_")
_IMPORT_SECONDS = 600


class _Server:
    def __init__(self) -> None:
        self.owner, self.settings = os.getpid(), _import_settings()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_IMPORT_SECONDS)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._ready = False
        arguments = [json.dumps(search_path()), str(theirs.fileno()), str(self.owner)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # With this, an import that asks for CUDA does not spoil it for forked ranks.
                env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    @property
    def usable(self) -> bool:
        mine = self.owner == os.getpid()
        return mine and self.process.poll() is None and self.settings == _import_settings()

    def connect(self) -> socket.socket:
        if not self._ready and not self._control.recv(1):
            raise ConnectionError("it ended")
        self._ready = True
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()[-4000:].decode(errors="replace")

    def retire(self) -> None:
        """The server ends once its launches have."""
        self._control.close()
        self._log.close()


_servers: list[_Server] = []  # the last one is current
_lock = threading.Lock()


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _import_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


def connect() -> Connection[object, object]:
    """A line to a new supervisor. The first call waits for the server to import torch."""
    with _lock:
        if not _servers or not _servers[-1].usable:
            for old in _servers:
                old.retire()
            _servers[:] = [old for old in _servers if old.process.poll() is None] + [_Server()]
        try:
            line = _servers[-1].connect()
        except OSError as error:
            _servers[-1].process.kill()
            _servers[-1].process.wait()
            raise LaunchError(
                f"The process that imports torch for the ranks failed ({error}). Check that "
                f"`{sys.executable} -c 'import torch.distributed.checkpoint'` works. "
                f"Its output:\n{_servers[-1].log()}"
            ) from error
    line.setblocking(True)
    return Connection(line.detach())


@atexit.register
def _stop() -> None:
    for server in _servers:
        server.retire()
        if server.owner == os.getpid():
            server.process.kill()
            server.process.wait()
