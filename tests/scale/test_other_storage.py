"""HTTP, Azure, Google Cloud Storage, the Hub and archives, through their real clients."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from time import sleep
from urllib.parse import parse_qs, urlparse

import pytest
import torch
from distributed import Client
from fsspec.implementations.local import LocalFileSystem

import dcp_inspect as di
from dcp_inspect.storage import throttle
from tests import corpus
from tests.reading.crafting import edited_metadata

FILES = {file.name: file.read_bytes() for file in corpus.path("thread_count_2").iterdir()}
EXPECTED = corpus.expected("thread_count_2")["rows"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        status, body, headers = self.server.answer(self)
        if status is None:
            self.close_connection = True
            return
        wanted = re.match(
            r"bytes=(\d+)-(\d+)", self.headers["Range"] or self.headers["x-ms-range"] or ""
        )
        if status == 200 and wanted and self.server.serves_ranges:
            first, whole = int(wanted[1]), len(body)
            body = body[first : int(wanted[2]) + 1]
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{whole}"
            status = 206 if body else 416
        self.send_response(status)
        for header in {"Content-Length": len(body), "Content-Type": "text/html", **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    made = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.url, made.sent, made.daemon_threads = f"http://127.0.0.1:{made.server_port}", 0, True
    made.serves_ranges = True
    threading.Thread(target=made.serve_forever, args=(0.02,), daemon=True).start()
    yield made
    made.shutdown()
    made.server_close()


@pytest.fixture
def web(server):
    """Its index is Apache's: no dot files, and links that sort. `fault` hits one data file."""

    def answer(request):
        name = request.path.removeprefix("/ckpt").strip("/")
        if not name:
            links = ["?C=N;O=D", *(name for name in server.files if name[0] != ".")]
            return 200, "".join(f'<a href="{link}">x</a>' for link in links).encode(), {}
        if name == "__1_0.distcp" and server.fault(request) != 200:
            return server.fault(request), b"", {}
        found = name in server.files
        return 200 if found else 404, server.files.get(name, b""), {"ETag": server.tag}

    server.answer, server.files, server.fault, server.tag = answer, dict(FILES), lambda _: 200, "1"
    return server


def test_a_listing_that_hides_the_metadata(web):
    ckpt = di.open(f"{web.url}/ckpt")
    assert torch.equal(ckpt.read("rows"), EXPECTED)
    assert ckpt.check(deep=True).ok and not ckpt.side_files
    web.tag = "2"
    with pytest.raises(di.ChangedError):
        ckpt.read("rows")


def test_a_file_on_the_web_is_no_empty_folder(server, tmp_path):
    torch.save({"rows": EXPECTED}, tmp_path / "model.pt")
    files = {f"/ckpt/{name}": body for name, body in FILES.items()}
    files["/one/model.pt"] = files["/unlisted/model.pt"] = (tmp_path / "model.pt").read_bytes()
    folders = {"/ckpt": FILES, "/one": ["model.pt"], "/empty": []}

    def answer(request):
        if (path := request.path.rstrip("/")) in folders:
            links = "".join(f'<a href="{name}">x</a>' for name in folders[path])
            return 200, f"<html>{links}</html>".encode(), {}
        status = 200 if path in files else 404
        return status, files.get(path, b""), {"Content-Type": "application/octet-stream"}

    server.answer = answer
    for path in ("one/model.pt", "ckpt/.metadata", "ckpt/__0_0.distcp"):
        assert torch.equal(di.open(f"{server.url}/{path}").read("rows"), EXPECTED)
    for path, cause in {"empty": "empty folder", "unlisted/model.pt": "no index page"}.items():
        with pytest.raises(FileNotFoundError, match=cause):
            di.open(f"{server.url}/{path}")


@pytest.mark.parametrize("status", [503, 429, 403, None])
@pytest.mark.parametrize("only_ranges", [False, True])
def test_no_status_is_damage(status, only_ranges, web, tmp_path, monkeypatch):
    monkeypatch.setattr(throttle, "PATIENCE_SECONDS", 0)
    ckpt = di.open(f"{web.url}/ckpt")
    web.fault = lambda request: status if request.headers["Range"] or not only_ranges else 200
    jobs = [ckpt.state_dict, ckpt.stats, lambda: ckpt.check(deep=True)]
    jobs += [lambda: ckpt.export(tmp_path / "out", "dcp", salvage=True)]
    for job in jobs + [lambda: di.open(ckpt.path)] * (not only_ranges):
        with pytest.raises(di.StorageError, match="refused" if status == 403 else "failed"):
            job()


def test_a_file_that_is_really_gone_or_cut_is_damage(web):
    web.fault = lambda _: 404
    web.files["__0_0.distcp"] = FILES["__0_0.distcp"][:100]
    ckpt = di.open(f"{web.url}/ckpt")
    assert {"file-missing", "file-truncated"} <= {*ckpt.check(deep=True).findings.code}
    assert "damaged" in {*ckpt.stats().status}


@pytest.mark.parametrize("status", [503, 429])
def test_a_busy_server_is_asked_again(status, web):
    asked = Counter()

    def busy_four_times(request):
        asked[request.command, request.headers["Range"]] += 1
        return status if asked[request.command, request.headers["Range"]] <= 4 else 200

    web.fault = busy_four_times
    ckpt = di.open(f"{web.url}/ckpt")
    assert ckpt.check(deep=True).ok
    assert torch.equal(ckpt.read("rows"), EXPECTED)


def test_a_server_without_ranges_is_named_and_its_cure_works(web):
    web.files["__0_0.distcp"] += bytes(2**20)
    web.serves_ranges = False
    with pytest.raises(di.StorageError, match=r"does not serve byte ranges.*simplecache::"):
        di.open(f"{web.url}/ckpt").read("rows")
    assert web.sent < 2**20
    assert torch.equal(di.open(f"simplecache::{web.url}/ckpt").read("rows"), EXPECTED)


def test_on_dask_an_error_is_ours_and_a_retry_runs_again(web):
    ckpt = di.open(f"{web.url}/ckpt")
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, processes=False, silence_logs=60, **options) as client:
        web.fault = lambda request: 500 if request.headers["Range"] else 200
        with pytest.raises(di.StorageError) as kept:
            ckpt.stats(executor=client.get_executor())
        web.fault = lambda _: 200
        assert ckpt.stats(executor=client.get_executor()).equals(ckpt.stats())
        assert type(kept.value) is di.StorageError


def test_a_range_on_the_hub_costs_its_size(server, tmp_path):
    weights = torch.randn(16, 2**17)
    blob = di.open({"w": weights}).export(tmp_path / "model.safetensors").path.read_bytes()

    def answer(request):
        entry = {"type": "file", "path": "model.safetensors", "size": len(blob), "oid": "0"}
        lists = "/tree/" in request.path or "paths-info" in request.path
        facts = json.dumps([entry] if lists else {"id": "me/m", "sha": "0" * 40}).encode()
        return 200, blob if "/resolve/" in request.path else facts, {}

    server.answer = answer
    # The client fixes its endpoint when it is imported, so it gets a process of its own.
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    program = (
        "import dcp_inspect as di; "
        "print(di.open('hf://me/m').get_slice('w', verify=False)[::4, :4].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings)
    assert json.loads(printed) == weights[::4, :4].tolist()
    assert server.sent < 20_000


def test_azure_urls_open_again_and_its_times_and_later_saves_are_seen(server):
    pytest.importorskip("adlfs")
    tag = "0x1"

    def time(name):
        return f"Tue, 0{1 + name.startswith('__1')} Dec 2026 10:00:0{int(name[0] == '.')} GMT"

    def answer(request):
        url = urlparse(request.path)
        if "comp=list" not in url.query:
            name = url.path.removeprefix("/acct/models/run/step_1/")
            if name not in FILES:
                return 404, b"", {"x-ms-error-code": "BlobNotFound"}
            kind = {"x-ms-blob-type": "BlockBlob", "ETag": f'"{tag}"', "Last-Modified": time(name)}
            return 200, FILES[name], kind
        blobs = "".join(
            f"<Blob><Name>run/step_1/{name}</Name><Properties><Last-Modified>{time(name)}"
            f"</Last-Modified><Etag>{tag}</Etag><Content-Length>{len(data)}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name, data in FILES.items()
        )
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        folder = "run/step_1/" if prefix.startswith("run/") else "run/"
        below = f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" * folder.startswith(prefix)
        found = blobs if prefix == "run/step_1/" else below
        page = (
            '<?xml version="1.0" encoding="utf-8"?><EnumerationResults ServiceEndpoint="x" '
            f'ContainerName="models"><Blobs>{found}</Blobs><NextMarker/></EnumerationResults>'
        )
        return 200, page.encode(), {"Content-Type": "application/xml"}

    server.answer = answer
    account = "DefaultEndpointsProtocol=http;AccountName=acct;AccountKey=ZHVtbXk="
    options = {"connection_string": f"{account};BlobEndpoint={server.url}/acct;"}
    run = "abfss://models@acct.dfs.core.windows.net/run"
    ckpt = di.open(di.scan(run, storage_options=options).path[0], storage_options=options)
    assert ckpt.path == f"{run}/step_1"
    assert torch.equal(ckpt.read("rows"), EXPECTED)
    assert ckpt.check().findings.code.tolist() == ["overwrite-suspected"]
    tag = "0x2"
    with pytest.raises(di.ChangedError):
        ckpt.read("step")


def test_a_refusal_by_google_is_told_as_one(server, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    pytest.importorskip("gcsfs")
    server.answer = lambda _: (403, b'{"error": {"code": 403, "message": "no"}}', {})
    options = {"token": "anon", "endpoint_url": server.url, "project": "dummy"}
    with pytest.raises(di.StorageError, match="was refused"):
        di.open("gs://runs/step_1", storage_options=options)


@pytest.mark.parametrize("url", ["zip://::{}", "zip://run::{}", "zip://run/step_1/.metadata::{}"])
def test_a_path_in_an_archive_opens_again(url, tmp_path):
    shutil.copytree(corpus.path("thread_count_2"), tmp_path / "all" / "run" / "step_1")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all")
    path = di.open(url.format(archive)).path
    assert path == f"zip://run/step_1::{archive}"
    assert torch.equal(di.open(path).read("rows"), EXPECTED)


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
def test_reading_through_a_cache(cache):
    ckpt = di.open(f"{cache}::file://{corpus.path('thread_count_2')}")
    assert torch.equal(ckpt.read("rows"), EXPECTED) and ckpt.check(deep=True).ok


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
@pytest.mark.parametrize("same_names", [False, True])
def test_a_cache_keeps_files_until_they_are_saved_over(cache, same_names, web, tmp_path):
    def opened_after_saving(value):
        folder = corpus.save({"w": torch.full((4096,), value)}, tmp_path / f"save_{value}")
        web.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        web.tag = str(value)
        return di.open(f"{cache}::{web.url}/ckpt", storage_options=options)

    options = {cache: {"cache_storage": str(tmp_path / "cache"), "same_names": same_names}}
    first = opened_after_saving(1.0)
    assert first.read("w").unique().tolist() == [1.0]
    second = opened_after_saving(2.0)
    assert second.read("w").unique().tolist() == [2.0]
    with pytest.raises(di.ChangedError):
        first.read("w")
    # The copy is still used: it is read although the server now has other bytes of that version.
    web.files = {name: bytes(len(data)) for name, data in web.files.items()}
    again = di.open(f"{cache}::{web.url}/ckpt", storage_options=options)
    assert again.read("w").unique().tolist() == [2.0]
    assert len([*(tmp_path / "cache").glob("dcp_inspect/*/*")]) == len(web.files)


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_a_save_over_an_archive_is_noticed(kind, cache, tmp_path):
    def opened_after_saving(value):
        corpus.save({"w": torch.full((4,), value)}, tmp_path / str(value) / "step")
        archive = shutil.make_archive(tmp_path / "all", kind, tmp_path / str(value), "step")
        return di.open(f"{kind}://step::{cache}file://{archive}")

    first = opened_after_saving(1.0)
    assert first.read("w").tolist() == [1.0] * 4
    assert opened_after_saving(2.0).read("w").tolist() == [2.0] * 4
    with pytest.raises(di.ChangedError):
        first.read("w")


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_threads_never_read_a_half_filled_cache(cache, tmp_path, monkeypatch):
    def slow_download(_, source, dest, **options):
        Path(dest).write_bytes(b"")
        sleep(0.05)
        shutil.copyfile(source, dest)

    def read(turn):
        sleep(0.01 * turn)
        return ckpt.read("rows")

    monkeypatch.setattr(LocalFileSystem, "get_file", slow_download)
    options = {cache: {"cache_storage": str(tmp_path)}}
    ckpt = di.open(f"{cache}::file://{corpus.path('thread_count_2')}", storage_options=options)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(rows, EXPECTED) for rows in pool.map(read, range(4)))


def test_data_files_under_prefixes_belong_to_their_checkpoint(tmp_path):
    folder = Path(shutil.copytree(corpus.path("thread_count_2"), tmp_path / "run" / "step_1"))
    moved = {name: f"0{name[2]}/epoch_5/optimizer{name}" for name in FILES if name[0] == "_"}
    for name, place in moved.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(folder / place)
    with edited_metadata(folder) as metadata:
        for info in metadata.storage_data.values():
            info.relative_path = moved[info.relative_path]
    assert di.scan(tmp_path / "run").ok.tolist() == [True]
    assert (
        di.open(folder).shards["rank"].equals(di.open(corpus.path("thread_count_2")).shards["rank"])
    )
