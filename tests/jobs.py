"""The command line in real processes, to signal, kill and start again."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import psutil

from tests import faults as faults_module
from tests.ranks import ROOT

PATIENCE_SECONDS = 400
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
TORCHRUN += ["--local-addr", "127.0.0.1", "--nproc-per-node"]


def wait_until(condition, seconds=PATIENCE_SECONDS, poll_seconds=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(poll_seconds)


class Job:
    """Has `output`, stdout and stderr in one, and after `wait` the `statuses` of the processes that it started."""

    def __init__(self, faults):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name) / "log"
        self._log.touch()
        self._environment = ON_CPU | {faults_module.VARIABLE: json.dumps(faults)}
        self._family = set()
        self.pids = []

    @property
    def output(self):
        return self._log.read_text()

    @property
    def text(self):
        """The output without regard to where its lines were wrapped."""
        return " ".join(self.output.split())

    def running(self):
        for pid, status in zip(self.pids, self.statuses, strict=True):
            with suppress(psutil.NoSuchProcess):
                if status is None:
                    self._family |= {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}
        return None in self.statuses

    def wait_for(self, path):
        wait_until(lambda: path.exists() or not self.running(), poll_seconds=0.2)
        assert self.running(), self.output

    def wait(self, status=0):
        """Until it has ended with this status (None: any), and every process that was seen in it is gone."""
        try:
            wait_until(lambda: not self.running(), poll_seconds=0.2)
            wait_until(lambda: not self._survivors(), seconds=30)
        finally:
            for process in self._survivors():
                process.kill()
        assert status is None or set(self.statuses) == {status}, f"{self.statuses}\n{self.output}"
        return self

    def _survivors(self):
        alive = []
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


class Started(Job):
    """`python ARGUMENTS`, as a shell would start it: in a process group of its own."""

    def __init__(self, *arguments, faults=(), wrapper=()):
        super().__init__(faults)
        (Path(self._scratch.name) / "sitecustomize.py").write_text("import tests.faults\ntests.faults.install()\n")
        environment = os.environ | self._environment | {"PYTHONPATH": f"{self._scratch.name}{os.pathsep}{ROOT}"}
        with self._log.open("ab") as log:
            command = [*wrapper, sys.executable, *map(str, arguments)]
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        self.pids = [self._process.pid]

    @property
    def statuses(self):
        return [self._process.poll()]


class Forked(Job):
    """`prime-megatron ARGUMENTS` in forks of a process that has done the imports, which are most of a tiny run's cost.

    Several ranks meet in a store that this process keeps, as torchrun's agent does. Nothing ends them from outside.
    """

    def __init__(self, *arguments, ranks=1, faults=(), variables=()):
        super().__init__(faults)
        self._environment |= dict(variables)  # a fork does not see this process's later changes
        if ranks > 1:
            from torch.distributed import TCPStore

            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            self._store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
            self._environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
            self._environment |= {"LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_USE_AGENT_STORE": True}
        self._processes = []
        for rank in range(ranks):
            environment = self._environment | ({"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {})
            process = _forks().Process(target=_main, args=(list(map(str, arguments)), environment, self._log))
            process.daemon = True
            process.start()
            self._processes.append(process)
            self.pids.append(process.pid)

    @property
    def statuses(self):
        return [process.exitcode for process in self._processes]


def train(config, run_dir, *overrides, **options):
    return Forked("train", config, f"run.dir={run_dir}", *overrides, **options)


@cache
def _forks():
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    heavy = ["prime_megatron.trainer.rl", "prime_megatron.trainer.prm", "prime_megatron.rollout.engines.embedded"]
    heavy += ["transformers.models.auto.tokenization_auto", "torch.distributed.checkpoint", "torch._dynamo"]
    context.set_forkserver_preload(heavy)
    with patch.dict(os.environ, ON_CPU | {"TRANSFORMERS_VERBOSITY": "error"}):
        forkserver.ensure_running()
    return context


def _main(arguments, environment, log):
    import gc

    from prime_megatron import cli

    gc.freeze()  # or the first collection copies every page of the imports
    os.environ.update({name: str(value) for name, value in environment.items()})
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faults_module.install()
    sys.exit(cli.main(arguments))
