"""Use an installed dcp_inspect from an empty folder. scripts/check_install.sh runs this."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import torch
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_inspect as di

COMMAND = str(Path(sys.executable).with_name("dcp-inspect"))


def build(mesh):
    torch.manual_seed(0)
    return {"w": distribute_tensor(torch.randn(6, 4), mesh, [Shard(0)])}


def tour_from_lab() -> dict:
    """Start `dcp-inspect lab` on loopback, and ask its server for the tour."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--IdentityProvider.token=check"]
    options.append("--LabApp.extension_manager=readonly")
    environment = {**os.environ, "JUPYTER_RUNTIME_DIR": "runtime"}
    server = subprocess.Popen(
        [COMMAND, "lab", *options], env=environment, stderr=subprocess.DEVNULL
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for _ in range(240):
            with suppress(OSError):
                url = f"http://127.0.0.1:{port}/api/contents/01_tour.ipynb?token=check"
                return json.load(opener.open(url))
            time.sleep(0.5)
        raise TimeoutError("JupyterLab did not serve the tour")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    assert Path(di.__file__).is_relative_to(sys.prefix), di.__file__
    assert Path(di.__file__).with_name("py.typed").exists()
    assert torch.__version__.startswith("2.13.0"), "the install replaced torch"
    assert "4×2" in subprocess.check_output([COMMAND, "summary", "sample"], text=True)
    assert di.sample().check(deep=True).ok
    viewer = di.sample().explore()
    assert "render" in str(viewer._esm) and str(viewer._css)
    assert "<script" in di.sample().to_html("page.html").read_text("utf-8")
    assert tour_from_lab()["content"]["cells"]
    assert di.roundtrip(build, 2, 1).ok
    print("The installed package works.")
