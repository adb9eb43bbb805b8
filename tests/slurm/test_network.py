"""Two real network namespaces, in which each host's own name resolves to loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from prime_megatron.support.resources import resource_folder
from tests.toy import make_toy

pytestmark = pytest.mark.slurm


def test_gloo_takes_the_link_between_the_nodes(tmp_path):
    hosts = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    hosts += ["bash", Path(__file__).with_name("two_hosts.sh")]
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    environment |= {"NNODES": "2", "MASTER_ADDR": "host0", "GPUS_PER_NODE": "1", "PYTHON": sys.executable}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    command = [*hosts, resource_folder("launch") / "torchrun.sh", "doctor", make_toy(tmp_path), "parallel.pipeline=2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 node(s); gloo on link0, link1" in done.stdout
    assert "2 steps, a pause on 2 × CPU (tensor 1, pipeline 2, data 1)" in done.stdout
