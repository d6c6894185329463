"""Storage that is as slow as a bucket: each request waits, and each connection is narrow.

`SlowFileSystem` serves local files as slow:// URLs. `python -m benchmarks.slow_storage PORT
UPSTREAM` slows a real server on loopback in the same way.
"""

import asyncio
import sys
import time

from fsspec import register_implementation
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem

LATENCY_SECONDS = 0.03
CONNECTION_BYTES_PER_SECOND = 50e6

_RELAYED_BYTES = 2**20


class SlowFileSystem(AsyncFileSystem):
    protocol = "slow"
    root_marker = "/"
    requests = 0

    async def _wait(self, nbytes: int = 0) -> None:
        SlowFileSystem.requests += 1
        await asyncio.sleep(LATENCY_SECONDS + nbytes / CONNECTION_BYTES_PER_SECOND)

    async def _ls(self, path, detail=True, **options):
        await self._wait()
        return LocalFileSystem().ls(self._strip_protocol(path), detail=detail)

    async def _info(self, path, **options):
        await self._wait()
        return LocalFileSystem().info(self._strip_protocol(path))

    async def _cat_file(self, path, start=None, end=None, **options):
        data = LocalFileSystem().cat_file(self._strip_protocol(path), start, end)
        await self._wait(len(data))
        return data


register_implementation("slow", SlowFileSystem, clobber=True)


async def _relay(port: int, upstream_port: int) -> None:
    async def connected(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(
            "127.0.0.1", upstream_port, limit=_RELAYED_BYTES
        )
        free_at = 0.0  # when this connection may send its next byte to the client

        async def forward_requests():
            nonlocal free_at
            while data := await from_client.read(_RELAYED_BYTES):
                free_at = time.monotonic() + LATENCY_SECONDS
                to_server.write(data)
                await to_server.drain()
            to_server.close()

        async def forward_answers():
            nonlocal free_at
            while data := await from_server.read(_RELAYED_BYTES):
                free_at += len(data) / CONNECTION_BYTES_PER_SECOND
                await asyncio.sleep(max(0.0, free_at - time.monotonic()))
                to_client.write(data)
                await to_client.drain()
            to_client.close()

        await asyncio.gather(forward_requests(), forward_answers(), return_exceptions=True)

    async with await asyncio.start_server(connected, "127.0.0.1", port) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_relay(int(sys.argv[1]), int(sys.argv[2])))
