"""Runs a test module's function on several real ranks."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

from prime_megatron.support.imports import large_imports

ROOT = Path(__file__).parent.parent


def on_ranks(ranks, function, *arguments, timeout=400):
    """Call `function(*arguments)`, the arguments as strings, under torchrun on the CPU. Fails if any rank does."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command += ["-m", "tests.ranks", function.__code__.co_filename, function.__name__, *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=PIPE, stderr=PIPE, text=True) as launcher:
        try:
            output, errors = launcher.communicate(timeout=timeout)
        finally:
            launcher.terminate()  # torchrun then ends its ranks, which would outlive a SIGKILL
    assert launcher.returncode == 0, output[-2000:] + errors[-6000:]


if __name__ == "__main__":
    path, name, *rest = sys.argv[1:]
    spec = importlib.util.spec_from_file_location("under_test", path)
    module = importlib.util.module_from_spec(spec)
    with large_imports():
        spec.loader.exec_module(module)

    from prime_megatron.distributed import world

    world.join_world()
    getattr(module, name)(*rest)
    world.leave_world()
