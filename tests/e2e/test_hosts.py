"""Two torchrun hosts, each in a network namespace whose only link leads to the other."""

import os
import shutil
import subprocess
import sys
import uuid

import pytest

from fine_tuning import EXAMPLES, matches_ddp, run_together
from ranks import run_ranks

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for documentation, so they are nobody's.


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"elixir-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_train_to_ddps_result(hosts, tmp_path):
    def command(rank):
        settings = ["GLOO_SOCKET_IFNAME=wire", "NCCL_SOCKET_IFNAME=wire", f"NCCL_HOSTID={hosts[rank]}"]
        launch = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr {ADDRESSES[0]}".split()
        script = [EXAMPLES / "distributed.py", tmp_path / "weights.pt"]
        return ["ip", "netns", "exec", hosts[rank], "env", *settings, sys.executable, *launch, *script]

    outputs = run_together(command(0), command(1))
    assert "rank 0 on" in outputs[0] and "rank 1 on" in outputs[1]
    sent = subprocess.check_output(["ip", "netns", "exec", hosts[1], "cat", "/sys/class/net/wire/statistics/tx_bytes"])
    assert int(sent) > 10 * 6 * 128 * 128 * 4 // 2  # At least half of each step's gradients crossed the link.
    run_ranks(2, matches_ddp, tmp_path / "weights.pt")
