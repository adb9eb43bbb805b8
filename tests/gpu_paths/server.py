"""Starts each job's ranks as forks of one process that has done the imports, which are most of a tiny run's cost.

`python -m tests.gpu_paths.server STACK` reads one job a line, and answers with its ranks' exit statuses.
"""

import gc
import json
import os
import signal
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from tests.gpu_paths import patches

PATIENCE_SECONDS = 900  # a rank that hangs is ended by its alarm


def serve(stack):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if stack != "cpu":
        import_module("tests.gpu_paths.pretend").install(with_transformer_engine=stack == "te")
    for name in ("trainer.rl", "trainer.prm", "trainer.sft", "rollout.engines.embedded", "cli"):
        import_module(f"prime_megatron.{name}")
    for name in ("transformers.models.auto.tokenization_auto", "torch.distributed.checkpoint", "torch._dynamo"):
        import_module(name)
    gc.freeze()  # or each fork's first collection copies every page
    for line in sys.stdin:
        job = json.loads(line)
        ranks = [_fork(stack, job, environment) for environment in job["environments"]]
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks]), file=answers)


def _fork(stack, job, environment):
    if pid := os.fork():
        return pid
    status = 70
    try:
        status = _run_rank(stack, job, environment)
    finally:
        if sys.exc_info()[0]:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(status)


def _run_rank(stack, job, environment):
    from tests.gpu_paths import pretend

    os.environ.update(environment)
    os.chdir(job["folder"])
    signal.alarm(PATIENCE_SECONDS)
    scratch = Path(job["scratch"])
    with (scratch / "output").open("ab") as output, open(os.devnull) as nothing:
        for source, descriptor in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), descriptor)
    for name, *arguments in job["patches"]:
        getattr(patches, name)(*arguments)
    module, function = job["entry"].split(":")
    with nullcontext() if stack == "cpu" else pretend.device():
        status = getattr(import_module(module), function)(job["arguments"])
    seen = {"waits": list(pretend.waits.inside_packs), "overlapped": list(pretend.nccl.overlapped)}
    (scratch / f"{os.getpid()}.json").write_text(json.dumps(seen))
    return status or 0


if __name__ == "__main__":
    serve(sys.argv[1])
