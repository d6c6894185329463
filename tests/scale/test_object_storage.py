"""Through s3fs, against moto's server and, where it is installed, SeaweedFS."""

import os
import pickle
import shutil
import subprocess
import sys
import urllib.request
import uuid

import pytest
import s3fs
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect.writing import folders
from tests import corpus
from tests.scale import servers
from tests.scale.servers import options_for


@pytest.fixture(scope="module", params=["moto", "seaweedfs"])
def server(request, tmp_path_factory):
    if request.param == "seaweedfs" and not shutil.which("weed"):
        if os.environ.get("CI"):
            pytest.fail("CI must install SeaweedFS")
        pytest.skip("SeaweedFS (`weed`) is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        with getattr(servers, request.param)(tmp_path_factory.mktemp(request.param)) as port:
            filesystem = s3fs.S3FileSystem(**options_for(port))
            filesystem.mkdir("runs")
            yield request.param, port, filesystem


class Bucket:
    def __init__(self, port, filesystem):
        self.filesystem, self.relay = filesystem, servers.Relay(port)
        self.options = options_for(self.relay.server_port)
        self.prefix = f"runs/{uuid.uuid4().hex}"

    def upload(self, folder, name="ckpt"):
        for file in folder.iterdir():
            if file.is_file():
                self.filesystem.pipe_file(f"{self.prefix}/{name}/{file.name}", file.read_bytes())
        return f"s3://{self.prefix}/{name}"

    def open(self, folder):
        return di.open(self.upload(folder), storage_options=self.options)


@pytest.fixture
def bucket(server):
    made = Bucket(*server[1:])
    yield made
    made.relay.shutdown()
    made.relay.server_close()


@pytest.mark.parametrize("case", ["rank_local", "zstd", "safetensors_format", "hf_sharded"])
def test_read_check_diff_and_export(bucket, tmp_path, case):
    remote, local = bucket.open(corpus.path(case)), di.open(corpus.path(case))
    assert remote.shards.equals(local.shards)
    values = remote.state_dict(flat=True)
    assert all(corpus.same_bits(values[key], v) for key, v in corpus.expected(case).items())
    assert (
        remote.check(deep=True).findings.code.tolist() == local.check(True).findings.code.tolist()
    )
    assert di.diff(remote, local).equal
    assert remote.stats().equals(local.stats())
    remote.export(tmp_path / "remote.safetensors")
    local.export(tmp_path / "local.safetensors")
    assert len({file.read_bytes() for file in tmp_path.glob("*.safetensors")}) == 1


def test_open_and_check_need_a_listing_and_the_metadata(bucket):
    ckpt = bucket.open(corpus.path("torch_1_13"))
    assert ckpt.check().ok
    assert len(ckpt.files) > 40
    assert len(bucket.relay.requests) <= 4, bucket.relay.requests


def test_small_items_are_fetched_with_one_request_for_each_file(bucket):
    ckpt = bucket.open(corpus.path("fsdp2_adamw"))
    for job in (lambda: ckpt.state_dict(list(ckpt.tensors.key)), ckpt.stats):
        bucket.relay.requests.clear()
        job()
        assert 4 <= len(bucket.relay.data_reads()) <= 8


def test_an_unverified_slice_fetches_little_more_than_its_bytes(bucket, tmp_path):
    weights = torch.randn(1000, 1000)
    ckpt = bucket.open(corpus.save({"w": weights}, tmp_path))
    assert torch.equal(ckpt.get_slice("w", verify=False)[500:510], weights[500:510])
    assert 40_000 <= sum(bucket.relay.data_reads()) < 43_000
    # The two ends of the archive, the rows, and a look at whether the file has changed.
    assert sorted(bucket.relay.data_reads()) == [0, 1024, 1024, 40_000]
    assert torch.equal(ckpt.read("w"), weights)


def test_scan_and_parent_folders(bucket):
    for step in (10, 9):
        bucket.upload(corpus.path("zstd"), f"step_{step}")
    run = di.scan(f"s3://{bucket.prefix}", storage_options=bucket.options)
    assert (run.step.tolist(), run.ok.tolist()) == ([9, 10], [True, True])
    ckpt = di.open(f"s3://{bucket.prefix}/step_9/.metadata", storage_options=bucket.options)
    assert ckpt.read("step") == 7


def test_real_damage_in_a_bucket_is_damage(bucket):
    ckpt = bucket.open(corpus.path("thread_count_2"))
    bucket.filesystem.pipe_file(f"{bucket.prefix}/ckpt/__1_1.distcp", b"cut")
    bucket.filesystem.rm_file(f"{bucket.prefix}/ckpt/__0_0.distcp")
    assert {"file-truncated", "file-missing"} <= set(ckpt.check().findings.code)
    key = ckpt.shards.query("file == '__1_1.distcp' and file_offset > 3").key.iloc[-1]
    with pytest.raises(di.CheckpointError, match=r"truncated|missing"):
        ckpt.read(key)


@pytest.mark.parametrize("fault", ["error", "short", "hang up"])
def test_a_network_fault_is_never_corruption(bucket, tmp_path, fault):
    ckpt = bucket.open(corpus.path("thread_count_2"))
    bucket.relay.fault = fault
    jobs = (
        lambda: ckpt.read("rows"),
        lambda: ckpt.check(deep=True),
        ckpt.stats,
        lambda: di.diff(ckpt, corpus.path("zstd")),
        lambda: ckpt.export(tmp_path / "out", "dcp", salvage=True),
    )
    for job in jobs:
        with pytest.raises(di.CheckpointError, match="storage failed to deliver"):
            job()
    assert not list(tmp_path.iterdir())


def test_a_missing_bucket_and_a_missing_path_differ(bucket):
    for url in ("s3://absent", "s3://absent/run/step_1"):
        with pytest.raises(FileNotFoundError, match="the bucket 'absent' does not exist"):
            di.open(url, storage_options=bucket.options)
    with pytest.raises(FileNotFoundError, match="'s3://runs/absent/step_1' does not exist"):
        di.open("s3://runs/absent/step_1", storage_options=bucket.options)


def test_wrong_credentials(server, bucket):
    name, port, _ = server
    url = bucket.upload(corpus.path("zstd"))

    def let_through(requests):
        if name == "moto":  # it checks no signature until it is told to
            reset = f"http://127.0.0.1:{port}/moto-api/reset-auth"
            request = urllib.request.Request(reset, requests, {"Content-Type": "text/plain"})
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    let_through(b"0")
    try:
        with pytest.raises(di.CheckpointError, match=r"was refused.*credentials") as caught:
            di.open(url, storage_options=options_for(port, "wrong-key", "wrong-secret"))
    finally:
        let_through(b"inf")
    assert "wrong-" not in str(caught.value)


def test_credentials_show_nowhere(bucket, tmp_path):
    ckpt = bucket.open(corpus.path("zstd"))
    ckpt.to_html(tmp_path / "page.html")
    results = (ckpt, ckpt.check(deep=True), di.diff(ckpt, ckpt))
    shown = [text for result in results for text in (repr(result), result._repr_html_())]
    shown += [repr(ckpt._store), ckpt.path, (tmp_path / "page.html").read_text()]
    assert not [text for text in shown if servers.KEY in text or servers.SECRET in text]


def test_credentials_in_a_url_are_left_out_of_errors():
    (port,) = servers.free_ports(1)
    with pytest.raises(di.CheckpointError, match="storage failed") as caught:
        di.open(f"http://me:hunter22@127.0.0.1:{port}/run?token=hunter22")
    assert "hunter22" not in str(caught.value)


def test_a_missing_extra_names_the_package():
    program = """
import sys
sys.modules["s3fs"] = None
from dcp_inspect.cli import main
options = '{"key": "dummy", "secret": "dummy", "endpoint_url": "http://127.0.0.1:1"}'
sys.exit(main(["summary", "s3://runs/x", "--storage-options", options]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install s3fs" in done.stderr


@pytest.fixture
def direct(bucket, server):
    """Without the relay, which does not answer an upload's `Expect: 100-continue`."""
    bucket.options = options_for(server[1])
    return bucket


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_sealing_writer_saves_and_replaces(direct, monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "_LEAST_PART_BYTES", 5 * 2**20)
    url, options = f"s3://{direct.prefix}/step [1]", direct.options
    writer = pickle.loads(pickle.dumps(di.SealingWriter(url, storage_options=options)))

    def state(step):
        return {"w": torch.full((1_500_000,), float(step)), "last": torch.ones(1), "step": step}

    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            if write_item.index.fqn == "last":  # after a part has been uploaded
                raise MemoryError
            return super().resolve_data(write_item)

    for step in (1, 2):
        dcp.save(state(step), storage_writer=writer)
        assert writer.verdict().ok
    with pytest.raises(dcp.CheckpointException, match="MemoryError"):
        dcp.save(state(3), storage_writer=writer, planner=Failing())
    assert not writer.verdict().ok
    assert not direct.filesystem.call_s3("list_multipart_uploads", Bucket="runs").get("Uploads")
    direct.filesystem.invalidate_cache()
    files = direct.filesystem.ls(url)
    assert len(files) == 3
    for file in files:
        (tmp_path / file.rpartition("/")[2]).write_bytes(direct.filesystem.cat_file(file))
    assert servers.SECRET.encode() not in (tmp_path / ".metadata").read_bytes()
    assert "every byte against the seal" in di.open(tmp_path).check(deep=True).checked
    loaded = state(0)
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert loaded["step"] == 2 and loaded["w"].eq(2).all()
    direct.filesystem.rm_file(f"{url}/.metadata")
    assert di.diff(di.recover(url, storage_options=options), tmp_path).equal


@pytest.mark.parametrize(
    ("name", "format"), [("out", "dcp"), ("out", "safetensors"), ("out.pt", "torch")]
)
def test_an_export_is_uploaded(direct, tmp_path, monkeypatch, name, format):
    # Should the source's options get lost, the client must still stay on loopback.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    source, url = direct.open(corpus.path("rank_local")), f"s3://{direct.prefix}/{name}"
    report = source.export(url, format)  # to the source's endpoint
    assert report.path == url
    local = source.export(tmp_path / name, format)
    assert report.to_dict()["files"] == local.to_dict()["files"]
    uploaded = di.open(url, storage_options=direct.options)
    assert uploaded.check(deep=True).ok and di.diff(uploaded, local.path).equal
    with pytest.raises(FileExistsError):
        di.open(local.path).export(url, format, storage_options=direct.options)
    with pytest.raises(di.CheckpointError, match="inside the checkpoint"):
        source.export(f"s3://{direct.prefix}/ckpt/{name}", format)


def test_an_export_to_a_missing_bucket_is_refused(direct):
    with pytest.raises(FileNotFoundError):
        di.sample().export("s3://no-such-bucket/out", storage_options=direct.options)


def resumed_on_a_rank(run, options):
    state = {"w": torch.zeros(50_000)}
    return di.resume(state, run, storage_options=options).step, state["w"][0].item()


def test_resume_asks_once_for_all_ranks_and_takes_no_failure_for_a_first_launch(server, bucket):
    run, options = f"s3://{bucket.prefix}/run", bucket.options
    assert resumed_on_a_rank(run, options) == (None, 0)
    with pytest.raises(di.CheckpointError, match="bucket"):
        resumed_on_a_rank("s3://rusn/run", options)
    for step in (1, 2):
        writer = di.SealingWriter(f"{run}/step-{step}", storage_options=options_for(server[1]))
        dcp.save({"w": torch.full((50_000,), float(step))}, storage_writer=writer)

    def bytes_of_descriptions(ranks):
        bucket.relay.requests.clear()
        found = di.launch(resumed_on_a_rank, ranks, (run, options), device="cpu", timeout=300)
        assert list(found) == [(2, 2)] * ranks
        return sum(size for path, size in bucket.relay.requests if ".distcp" not in path)

    assert bytes_of_descriptions(3) == bytes_of_descriptions(1)
    bucket.relay.fault = "error"
    with pytest.raises(di.StorageError):
        resumed_on_a_rank(run, options)
