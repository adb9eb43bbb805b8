"""The one loop around any trainer: resuming, stepping, evaluating, recording, saving and stopping."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path

from prime_megatron.config import Config, dump_config
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import gather, require_agreement
from prime_megatron.errors import RunError, StopRequested, UserError
from prime_megatron.models.files import dtype_name
from prime_megatron.runs.best_model import EXPORTED
from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.runs.folder import RunFolder
from prime_megatron.runs.log import RunLog
from prime_megatron.runs.trackers import TrackedRun
from prime_megatron.support.text import printable
from prime_megatron.trainer.changes import changes_the_measure
from prime_megatron.trainer.checkpointer import Checkpointer
from prime_megatron.trainer.context import Context, Trainer
from prime_megatron.trainer.inputs.identity import Identity, with_contents
from prime_megatron.trainer.progress import Progress
from prime_megatron.trainer.resuming import (
    branch_point,
    carried_groups,
    check_continues,
    model_paths,
    newest_checkpoint,
)

OpenTrainer = Callable[[Context], AbstractContextManager[Trainer]]


def run(
    config: Config, identity: Identity, progress: Progress, open_trainer: OpenTrainer, supervision: Supervision
) -> None:
    """Train to the end, or to a stop. Every rank calls this; rank 0 alone holds the folder's lock and the log."""
    supervision.heartbeat.beat()
    context, folder = Context(config, supervision.heartbeat), RunFolder(config.run.dir)
    leads = context.runtime.mesh.rank == 0
    context.stop_requested = lambda: supervision.stop.signalled or (leads and folder.stop_file.exists())
    for key, fingerprint in identity.fingerprints.items():
        require_agreement(f"contents of {key}", fingerprint)
    contents = with_contents(identity, config).contents if leads else {}
    identity = replace(identity, contents=gather(contents)[0])

    with ExitStack() as held:
        notices: list[str] = []
        if leads:
            folder.check_nothing_is_lost(model_paths(config, identity.command))
            held.enter_context(folder.lock(notices.append))
        manifest = newest_checkpoint(folder.checkpoints, notices.append, supervision.heartbeat)
        checkpoint, changes, carried, new_measure_from = None, [], b"", None
        if manifest:
            checkpoint = folder.checkpoints.path(manifest.step)
            # A checkpoint is not written again once the evaluation that a stop put off has been made.
            if manifest.unrecorded_metrics is not None and gather(leads and folder.has_recorded(manifest.step))[0]:
                manifest = replace(manifest, unrecorded_metrics=None)
            changes = check_continues(manifest, config, identity)
            if changes_the_measure(manifest, config, identity):  # also for an evaluation that a stop has put off
                new_measure_from = manifest.step + (manifest.unrecorded_metrics is None)
        elif config.run.start_from:
            manifest, checkpoint, changes = branch_point(config, identity, supervision.heartbeat)
        if manifest and checkpoint:
            manifest, carried = carried_groups(manifest, checkpoint, config, identity, notices.append)
            progress.restore(manifest)
        if manifest and progress.done and gather(leads and _has_finished(folder, manifest, checkpoint))[0]:
            return
        if leads:
            _begin(context, folder, progress, notices, supervision.stop.since)
            context.log.changed(changes, new_measure_from)
        try:
            with open_trainer(context) as trainer, closing(Checkpointer(context, identity, trainer)) as checkpointer:
                if manifest and checkpoint:
                    checkpointer.restore(manifest, checkpoint)
                if carried:
                    trainer.load_rollout_state(carried)
                with supervision.stop.gracefully():
                    try:
                        outcome = _train(context, folder, progress, trainer, checkpointer)
                    finally:
                        checkpointer.finish_writing()
        except BaseException as error:
            if progress.step or not isinstance(error, UserError):
                context.log.close(f"The run failed after step {progress.step}.")
            raise
        reason = None if progress.done else trainer.stop_reason
        context.log.close(outcome, reason)
        if reason:
            context.runtime.mesh.barrier()  # the first rank to fail ends the others, and rank 0 writes the report
            raise RunError(f"Stopped after step {progress.step}, and saved. {reason}")


def _has_finished(folder: RunFolder, manifest: Manifest, checkpoint: Path | None) -> bool:
    if not folder.checkpoints.steps():
        raise UserError(
            f"run.start_from: {checkpoint} is at step {manifest.step}, where this run would end. Its steps count on "
            "from there, so raise run.total_steps or run.total_epochs"
        )
    if finished := folder.is_exported(manifest):
        message = f"The run in {folder.path} has finished its {manifest.step} steps."
        print(printable(f"{message} Raise run.total_steps to extend it."))
    return finished


def _begin(context: Context, folder: RunFolder, progress: Progress, notices: list[str], started_at: float) -> None:
    """Rank 0 readies the folder and opens the log."""
    config, runtime = context.config, context.runtime
    folder.begin(progress.step, dump_config(config), started_at, notices.append)
    if progress.step > (config.run.total_steps or math.inf):
        notices.append(f"The checkpoint is past run.total_steps, so the run ends with its {progress.step} steps.")
    tracked = TrackedRun(folder.path, config.tracking, config.model_dump(mode="json"), progress.step or None)
    log = context.log = RunLog(tracked, math.ceil(progress.total_steps))
    for notice in notices:
        log.warn(progress.step, notice)
    if progress.step:
        whose = "" if folder.checkpoints.steps() else f" of {config.run.start_from}"
        log.say(f"Continuing from the checkpoint of step {progress.step}{whose}.")
    kernels = runtime.kernels.describe(with_delta_rule=runtime.mesh.device.type == "cuda")  # a CPU has no choice
    log.say(f"On {runtime.mesh.describe()}, in {dtype_name(runtime.dtype)}. Kernels: {kernels}.")
    if (key := config.needs_local_layers) and config.kernels.layers == "auto":
        log.say(f"The layers are the local ones, which {key} needs.")


def _train(
    context: Context, folder: RunFolder, progress: Progress, trainer: Trainer, checkpointer: Checkpointer
) -> str:
    """Take the remaining steps, and return a sentence on how the run ended."""
    leads = context.runtime.mesh.rank == 0
    try:
        if progress.step == 0 or progress.unrecorded_metrics is not None:
            _record(context, progress, trainer)
        checkpointer.begin(progress.step)
        while not progress.done:
            started = time.perf_counter()
            context.offloader.take_times()
            progress.position, metrics = trainer.step(progress.step + 1, progress.position, progress.total_steps)
            progress.step += 1
            metrics |= context.offloader.take_times() | {"time/step": time.perf_counter() - started}
            if "rollout/responses" in metrics:
                metrics["rollout/total_responses"] = progress.responses = progress.responses + int(
                    metrics["rollout/responses"]
                )
            progress.unrecorded_metrics = metrics
            _record(context, progress, trainer)

            context.heartbeat.beat("between steps")
            if progress.done or trainer.stop_reason:
                break
            collapsed = context.log.collapsed and context.config.run.stop_on_collapse
            own = collapsed or context.stop_requested(), checkpointer.is_due(progress.step)
            stops, saves = zip(*gather(own), strict=True)
            if any(stops):
                raise StopRequested
            if any(saves):
                checkpointer.start_saving(progress)
    except StopRequested:
        checkpointer.save(progress)
        if leads:
            folder.end(finished=False)
        on_collapse = context.log.collapsed and context.config.run.stop_on_collapse
        why = " on a collapse warning" if on_collapse else ""
        return f"Stopped after step {progress.step}{why}. The same command continues the run."
    checkpointer.save(progress)
    for name in trainer.learners:
        checkpointer.export(name, folder.export_of(name))
    if leads:
        folder.end(finished=progress.done)
    ending = "Finished." if progress.done else f"Stopped after step {progress.step}."
    return f"{ending} {EXPORTED} {folder.export_of(next(iter(trainer.learners)))}."


def _record(context: Context, progress: Progress, trainer: Trainer) -> None:
    """Evaluate if that is due, and log the step. After a stop in the evaluation, the resumed run repeats this."""
    metrics, every = progress.unrecorded_metrics or {}, context.config.run.eval_every_steps
    due = progress.done or trainer.stop_reason or (every and progress.step % every == 0)
    if due if progress.step else context.config.run.eval_before_training:
        started = time.perf_counter()
        if evaluation := trainer.evaluate(progress.step):
            metrics = metrics | evaluation | {"time/eval": time.perf_counter() - started}
    if metrics:
        context.log.record(progress.step, metrics, math.ceil(progress.total_steps))
    progress.unrecorded_metrics = None
