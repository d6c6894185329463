import json
import os
import subprocess
import sys
from pathlib import Path

from tests import versions
from tests.live.processes import errors


def test_the_checks_run_inside_the_group_of_two_agents(tmp_path):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"),
        # torchrun's TCP rendezvous would listen on every address.
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=rendezvous"),
        *("--local-addr=127.0.0.1", Path(__file__).with_name("torchrun_job.py")),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = dict(os.environ, GLOO_SOCKET_IFNAME=loopback, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    agents = [subprocess.Popen(command, cwd=tmp_path, env=env) for _ in range(2)]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()

    found, *others = (json.loads((tmp_path / f"found-{n}.json").read_text()) for n in range(4))
    assert others == [found] * 3
    assert errors(found["state"]) == {("values-differ", "cursor")}
    assert found["right"]["ok"] and len(found["right"]["ranks"]) == 7 and found["shards"] == 4
    assert not (tmp_path / "right" / ".truth").exists()
    if versions.RANK_LOCAL:
        assert errors(found["wrong"]) == {("not-restored", "weight")}
    assert [pair["ok"] for pair in found["matrix"]["pairs"]] == [True] * 4
    assert found["resume"]["ok"] and len(found["resume"]["losses"]) == 3
    assert "needs 8 ranks" in found["too many"] and "is not empty" in found["occupied"]
    assert "not visible to ranks 2, 3" in found["not shared"]
