"""torchrun, which lets the training ranks save when a rollout rank dies: `python -m prime_megatron.cli.torchrun`.

By itself it kills a node's other ranks 30 s after any has died, whatever its options say, and then ends the job.
"""

from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SubprocessContext

from prime_megatron.distributed.failure import FAILURE_KEY, attempt_prefix, is_survivable

_CONNECT_TIMEOUT = timedelta(seconds=5)
_poll = SubprocessContext._poll


def main(arguments: list[str] | None = None) -> None:
    SubprocessContext._poll = _poll_patiently  # type: ignore[method-assign, assignment]
    run.run(run.parse_args(arguments))


def _poll_patiently(ranks: SubprocessContext) -> Any:
    """Poll the ranks, but report them as running (None) while the training ranks save after a rollout rank's death."""
    failed = [rank for rank, handler in ranks.subprocess_handlers.items() if handler.proc.poll()]
    if failed and all(is_survivable(ranks.error_files[rank]) for rank in failed):
        variables = ranks.envs[failed[0]]
        if not _has_ended(variables["MASTER_ADDR"], variables["MASTER_PORT"], variables["TORCHELASTIC_RESTART_COUNT"]):
            return None
    return _poll(ranks)


def _has_ended(host: str, port: str, restarts: str) -> bool:
    """Whether the job's failure is published, which the training ranks do once they have saved."""
    try:
        return dist.PrefixStore(attempt_prefix(restarts), _store(host, port)).check([FAILURE_KEY])
    except RuntimeError:  # the first node, which keeps the store, has ended
        return True


@cache
def _store(host: str, port: str) -> dist.Store:
    return dist.TCPStore(host, int(port), timeout=_CONNECT_TIMEOUT)


if __name__ == "__main__":
    main()
