"""Starts the server that imports torch, and connects the caller to it. `launch.py` calls this.

multiprocessing's own forkserver will not do: a process has only one, which another library may have
started without torch, and its children import the caller's script a second time.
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
# Prefixes of the variables that are read at import. If one changes, a new server is needed.
_READ_AT_IMPORT = ("TORCH_", "PYTORCH_", "FSSPEC_", "LD_")
_IMPORT_SECONDS = 600


class _Server:
    """A server process, and the socket through which the caller asks it for supervisors."""

    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self.settings = _import_settings()
        self._control, server_end = socket.socketpair()
        self._control.settimeout(_IMPORT_SECONDS)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._ready = False
        arguments = [json.dumps(search_path()), str(server_end.fileno()), str(self.owner_pid)]
        with server_end:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[server_end.fileno()],
                # With this, an import that asks for CUDA does not spoil it for forked ranks.
                env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )

    @property
    def usable(self) -> bool:
        if self.owner_pid != os.getpid():  # this process is a fork of the one that started it
            return False
        return self.process.poll() is None and self.settings == _import_settings()

    def connect(self) -> socket.socket:
        """Send the server one end of a new socket, which it hands to a new supervisor."""
        if not self._ready and not self._control.recv(1):
            raise ConnectionError("it ended")
        self._ready = True
        caller_end, server_end = socket.socketpair()
        with server_end:
            socket.send_fds(self._control, [b"."], [server_end.fileno()])
        return caller_end

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()[-4000:].decode(errors="replace")

    def retire(self) -> None:
        """Close the control socket. The server then ends when its launches have ended."""
        self._control.close()
        self._log.close()


_servers: list[_Server] = []  # the last one is current
_lock = threading.Lock()


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _import_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


def connect() -> Connection[object, object]:
    """A connection to a new supervisor. The first call waits for the server to import torch."""
    with _lock:
        server = _current_server()
        try:
            connected = server.connect()
        except OSError as error:
            server.process.kill()
            server.process.wait()
            raise LaunchError(
                f"The process that imports torch for the ranks failed ({error}). Check that "
                f"`{sys.executable} -c 'import torch.distributed.checkpoint'` works. "
                f"Its output:\n{server.log()}"
            ) from error
    connected.setblocking(True)
    return Connection(connected.detach())


def _current_server() -> _Server:
    """The last server, or a new one if that cannot be used."""
    if not _servers or not _servers[-1].usable:
        for server in _servers:
            server.retire()
        still_running = [server for server in _servers if server.process.poll() is None]
        _servers[:] = [*still_running, _Server()]
    return _servers[-1]


@atexit.register
def _stop() -> None:
    for server in _servers:
        server.retire()
        if server.owner_pid == os.getpid():
            server.process.kill()
            server.process.wait()
