"""Runs a command on several ranks of one stack: the CPU, or the pretend device with or without TransformerEngine."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore

from tests.ranks import ROOT

COMMAND_LINE = "prime_megatron.cli:main"


@dataclass(frozen=True)
class Finished:
    statuses: list[int]
    output: str
    waits: set[str]
    """The lines at which the host waited for the device inside a pack, on any rank."""
    overlapped: set[str]
    """The kinds of collective that were in flight while a rank computed."""

    @property
    def text(self):
        """The output without regard to where its lines were wrapped."""
        return " ".join(self.output.split())


class Machine:
    """`stack` is "cpu", "local" (the pretend device without TransformerEngine) or "te" (with it, and with Apex)."""

    def __init__(self, stack):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "TRANSFORMERS_VERBOSITY": "error"}
        environment["CUDA_VISIBLE_DEVICES"] = "" if stack == "cpu" else "0"
        command = [sys.executable, "-W", "ignore:This process", "-m", "tests.gpu_paths.server", stack]
        self._server = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def run(self, folder, *arguments, ranks=1, patches=(), entry=COMMAND_LINE, fails=False):
        """Call `entry` with the list of arguments on each rank, in `folder`. `patches` name functions of patches.py."""
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())  # as torchrun's agent
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        with tempfile.TemporaryDirectory() as scratch:
            job = {"folder": str(folder), "scratch": scratch, "entry": entry, "arguments": list(map(str, arguments))}
            job["patches"] = [[patch] if isinstance(patch, str) else patch for patch in patches]
            job["environments"] = environments if ranks > 1 else [{}]
            print(json.dumps(job), file=self._server.stdin)
            statuses = json.loads(self._server.stdout.readline())
            output = (Path(scratch) / "output").read_text()
            seen = [json.loads(file.read_text()) for file in Path(scratch).glob("*.json")]
        assert any(statuses) == fails, f"exit statuses {statuses}\n{output[-8000:]}"
        waits, overlapped = ({item for rank in seen for item in rank[key]} for key in ("waits", "overlapped"))
        return Finished(statuses, output, waits, overlapped)

    def close(self):
        self._server.communicate()
