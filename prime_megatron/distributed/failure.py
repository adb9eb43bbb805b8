"""What a failed command says, and how that reaches whoever launched it."""

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.distributed.heartbeat import START_UP
from prime_megatron.errors import RunError, UserError, writing
from prime_megatron.support.files import replacing
from prime_megatron.support.text import printable

LAUNCHER_PID = "PRIME_MEGATRON_LAUNCHER_PID"
FAILURE_FILE = "PRIME_MEGATRON_FAILURE_FILE"
"""The variable that names a file for the job's first failure: its exit status, and below that its message."""
CRASH = "The run failed"
"""The opening words of the report of an exception that nothing explains."""
DIED = "Error: a rollout rank has died"
"""The opening words of the training ranks' report of a dead rollout rank, whose signal they cannot know."""
FAILURE_KEY = "failure"
"""The key under which the job's store has its first failure. Every rank exits when that appears."""

_SMALLER_PACKS = "lower actor.max_tokens_per_micro_batch, set model.recompute_activations, raise parallel.tensor"
_SMALLER_ENGINE = "lower rollout.max_sequences or rollout.gpu_memory_utilization, raise rollout.tensor_parallel"
_MEMORY_ADVICE = {
    "sync": _SMALLER_ENGINE,
    "rollout": _SMALLER_ENGINE,
    "eval": _SMALLER_ENGINE,
    "scoring": "lower actor.max_tokens_per_micro_batch or reward_model.max_tokens_per_micro_batch",
    "reward_update": _SMALLER_PACKS,
    "policy_update": _SMALLER_PACKS,
}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str

    @classmethod
    def explain(cls, error: BaseException, rank: str | None = None, phase: str = START_UP) -> "Failure":
        if isinstance(error, OtherRankFailed):
            return error.failure
        if isinstance(error, UserError | RunError):
            return cls(2 if isinstance(error, UserError) else 1, f"Error: {printable(str(error))}")
        where = f"during the {phase} phase" + (f" on rank {rank}" if rank else "")
        if _is_out_of_memory(error):
            advice = _MEMORY_ADVICE.get(phase, "raise parallel.tensor or parallel.pipeline")
            return cls(
                1,
                f"{printable(str(error))}\nError: out of memory {where}. Try to {advice}, or turn on more of the "
                "`offload` keys. `prime-megatron plan` shows what fits.",
            )
        return cls(1, f"{CRASH} {where}:\n" + printable("".join(traceback.format_exception(error)).rstrip()))


class OtherRankFailed(RunError):
    """Ends the job with the failure of a rank that left time to save first."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message.removeprefix("Error: "))
        self.failure = failure


def attempt_prefix(restarts: str) -> str:
    """Return the prefix of this attempt's keys in the store, which torchrun keeps when it restarts the ranks."""
    return f"attempt-{restarts}"


@contextmanager
def survivable() -> Iterator[None]:
    """Tell our torchrun that if this rank dies inside, the others will notice, save, and end by themselves."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        yield
        return
    with writing(marker := _marker(error_file)):
        marker.touch()
    try:
        yield
    finally:
        marker.unlink(missing_ok=True)


def is_survivable(error_file: str) -> bool:
    """Whether the rank that torchrun gave this error file is, or died, inside `survivable`."""
    return bool(error_file) and _marker(error_file).exists()


def _marker(error_file: str) -> Path:
    return Path(error_file).with_name("survivable")


def tell_launcher(failure: Failure) -> bool:
    """Hand the failure to torchrun. Returns whether that is our `--nproc`, which prints the message itself."""
    if path := os.environ.get(FAILURE_FILE):  # torchrun exits 1 for every failure, so a job script reads this
        with suppress(OSError), open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{failure.status}\n{failure.message}")
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return False
    details = {"py_callstack": failure.message, "timestamp": str(int(time.time()))}
    try:
        with replacing(Path(path)) as partial:  # torchrun crashes on half a file
            partial.write_text(json.dumps({"message": {"message": failure.message, "extraInfo": details}}))
    except OSError:  # the temporary folder is on the disk that is full
        return False
    return LAUNCHER_PID in os.environ


def _is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))
