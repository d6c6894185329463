"""S3 servers on loopback, and a relay in front of them that counts requests and can fail."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, SECRET = "dummy-access-key", "dummy-secret-value"


def options_for(port, key=KEY, secret=SECRET):
    return {
        "key": key,
        "secret": secret,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


@contextmanager
def running(command, port, folder):
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        for _ in range(1200):
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()


def moto(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    return running(command, port, folder)


def seaweedfs(folder, volume_mb=64):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{grpc}"
        for part in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    options = [
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.peers=none",
        f"-master.volumeSizeLimitMB={volume_mb}",
        "-volume.minFreeSpace=0",
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-filer.localSocket=filer.sock",
        "-s3.localSocket=s3.sock",
    ]
    options += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    return running(["weed", "server", *options], ports[0], folder)


class Relay(ThreadingHTTPServer):
    """`fault` is None, "error", "short" or "hang up", and applies to reads of data files."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.fault, self.requests = upstream, None, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def data_reads(self):
        return [size for path, size in self.requests if ".distcp" in path]


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        fault = self.server.fault if ".distcp" in self.path and self.command == "GET" else None
        if fault == "hang up":
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        status, content = (500, b"") if fault == "error" else (answer.status, answer.read())
        upstream.close()
        content = content[: len(content) // 2] if fault == "short" else content
        self.server.requests.append((self.path, len(content)))
        self.send_response_only(status)
        headers = {name.lower(): value for name, value in answer.getheaders()}
        if self.command != "HEAD":
            headers["content-length"] = str(len(content))
        for name, value in headers.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
