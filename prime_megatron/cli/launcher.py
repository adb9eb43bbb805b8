"""`--nproc`: torchrun on this machine, in this process."""

import logging
import os
import signal
import sys
from types import FrameType
from typing import TYPE_CHECKING

import psutil

from prime_megatron.distributed import stopping
from prime_megatron.distributed.failure import CRASH, DIED, LAUNCHER_PID
from prime_megatron.errors import UserError
from prime_megatron.rewards.pool import available_cores
from prime_megatron.support.imports import large_imports

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

_passed_on: set[int] = set()


def ranks_of(nproc: int | None) -> tuple[int, bool]:
    """Return the number of ranks in the job, and whether this process has to start them."""
    if nproc and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("--nproc starts torchrun, and this process runs under torchrun already")
    return nproc or int(os.environ.get("WORLD_SIZE", 1)), (nproc or 1) > 1


def launch(ranks: int, arguments: list[str]) -> int:
    """Run `python -m prime_megatron ARGUMENTS` on so many ranks. Returns the exit status."""
    for number in stopping.SIGNALS:
        signal.signal(number, _pass_on)
    os.environ[LAUNCHER_PID] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // ranks)))

    with large_imports():
        from prime_megatron.cli import torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    options = [
        *("--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--rdzv-id", str(os.getpid())),
        # On SIGINT and SIGTERM torchrun would kill the ranks after a short while, in the middle of their last step.
        *("--signals-to-handle", "SIGHUP,SIGQUIT", "--shutdown-timeout", "3"),
    ]
    arguments = [each.replace("$", "$$") for each in arguments]  # torchrun expands $$ and ${local_rank}
    try:
        torchrun.main([*options, "-m", "prime_megatron", *arguments])
    except ChildFailedError as error:
        status, message = _cause(error.failures)
        if message:
            print(message, file=sys.stderr)
        return status
    except SignalException as error:
        return 128 + error.sigval
    return 0


def _cause(failures: "dict[int, ProcessFailure]") -> tuple[int, str | None]:
    """Find the job's exit status and message. When a rank dies, the others crash on their connections to it."""
    written = [each for each in failures.values() if isinstance(each.message, dict)]
    reports = [(each.exitcode, each.error_file_data["message"]["message"]) for each in written]
    if explained := [report for report in reports if not report[1].startswith((CRASH, DIED))]:
        return max(explained[0][0], 1), explained[0][1]
    for number in stopping.SIGNALS:
        if number in _passed_on and any(each.exitcode in (-number, 128 + number) for each in failures.values()):
            return 128 + number, None
    for rank, failure in failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # that one is torchrun's, to the survivors
            hint = ", as when the machine is out of memory" if failure.exitcode == -signal.SIGKILL else ""
            lines = [message for _, message in reports[:1] if not message.startswith(DIED)]
            lines.append(f"Error: rank {rank} was killed by {failure.signal_name()}{hint}.")
            return 128 - failure.exitcode, "\n".join(lines)
    if reports:
        return 1, reports[0][1]
    status = next(iter(failures.values())).exitcode  # it left no report, and has spoken for itself
    return status if status > 0 else 128 - status, None


def _pass_on(number: int, frame: FrameType | None) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        stopping.exit_now(128 + number)
    _passed_on.add(number)
    for rank in ranks:
        os.kill(rank.pid, number)
