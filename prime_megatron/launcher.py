"""`--nproc`: torchrun on this machine, in this process."""

import logging
import os
import signal
import socket
import sys
from types import FrameType

import psutil

from prime_megatron import stopping
from prime_megatron.rewards.pool import available_cores
from prime_megatron.supervisor import LAUNCHER_PID


def launch(ranks: int, arguments: list[str]) -> int:
    """Run `python -m prime_megatron ARGUMENTS` on so many ranks. Returns the exit status."""
    for number in stopping.SIGNALS:
        signal.signal(number, _pass_on)
    os.environ[LAUNCHER_PID] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // ranks)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))

    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    options = [
        *("--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--rdzv-id", str(os.getpid())),
        # On SIGINT and SIGTERM torchrun would kill the ranks after a short while, in the middle of their last step.
        *("--signals-to-handle", "SIGHUP,SIGQUIT", "--shutdown-timeout", "3"),
    ]
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "prime_megatron", *arguments]))
    except ChildFailedError as error:
        # A rank that left no report was killed, and the others' reports may be only of the loss of it.
        failures = sorted(error.failures.items(), key=lambda item: isinstance(item[1].message, dict))
        for rank, failure in failures:
            if failure.exitcode < 0:
                print(f"Rank {rank} was killed by {failure.signal_name()}.", file=sys.stderr)
        _, last = failures[-1]
        if isinstance(last.message, dict):
            print(last.message["message"], file=sys.stderr)
        return last.exitcode if last.exitcode > 0 else 128 - last.exitcode
    return 0


def _pass_on(number: int, frame: FrameType | None) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        stopping.exit_now(128 + number)
    for rank in ranks:
        os.kill(rank.pid, number)
