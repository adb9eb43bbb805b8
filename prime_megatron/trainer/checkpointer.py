"""Saving, restoring and exporting a run's learners. Every rank calls these; rank 0 alone writes more than tensors.

A save in the background copies the tensors to host memory on the main thread, which alone uses the GPU and its
collectives. One further thread then writes them, one checkpoint at a time, and exports the best model.
"""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch.distributed as dist

from prime_megatron import __version__
from prime_megatron.backend.checkpointing import (
    STATES,
    Blocks,
    StagingBuffer,
    background_group,
    collect_blocks,
    load_learner,
    write_blocks,
)
from prime_megatron.distributed.world import gather
from prime_megatron.errors import RunError, UserError, writing
from prime_megatron.models.files import copy_small_files, copy_untrained_tensors, write_model
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.runs.best_model import BestModel
from prime_megatron.runs.checkpoints import CARRIED, Checkpoints, LearnerState, Manifest, read_manifest
from prime_megatron.runs.exporting import write_export
from prime_megatron.runs.history import Evaluation
from prime_megatron.trainer.context import Context, Trainer
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.progress import Progress

BYTES_PER_PARAMETER = 4 * len(STATES)


class Checkpointer:
    def __init__(self, context: Context, identity: Identity, trainer: Trainer) -> None:
        self._context, self._identity, self._trainer, self._learners = context, identity, trainer, trainer.learners
        self._config, self._mesh = context.config.checkpoint, context.runtime.mesh
        self._checkpoints, self._best_model = Checkpoints(context.config.run.dir), BestModel(context.config.run.dir)
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._group = background_group(dist.group.WORLD) if self._config.in_background else self._mesh.host
        self._staging: dict[Path, StagingBuffer] = defaultdict(StagingBuffer)
        self._writing: Future[None] | None = None
        self._exporting: Future[list[str]] | None = None
        self._candidates = {step for step in (*self._checkpoints.steps(), self._best_model.step()) if step is not None}
        """The steps whose models can be the best one: those that have been saved or exported."""
        parameters = sum(spec.size for learner in self._learners.values() for spec in learner.model.specs)
        context.log.reserved_bytes = self._checkpoint_bytes = BYTES_PER_PARAMETER * parameters

    def is_due(self, step: int) -> bool:
        """Return whether this rank wants a save. After a failed write it does, so that the error is raised."""
        config = self._config
        if self._writing and self._writing.done() and self._writing.exception():
            return True
        if config.every_minutes and time.monotonic() - self._saved_at > 60 * config.every_minutes:
            return True
        by_steps = any(every and step % every == 0 for every in (config.every_steps, config.keep_every_steps))
        return by_steps or self._is_best(step)

    def restore(self, manifest: Manifest, checkpoint: Path) -> None:
        for name, learner in self._learners.items():
            if name not in manifest.learners:  # in a branch under another algorithm, or with another reward model
                if not (checkpoint / name).exists():
                    message = f"{checkpoint} has no {name}, which starts from its first weights."
                    self._context.log.warn(manifest.step, message)
                continue
            with self._context.offloader.phase("checkpoint", name):
                load_learner(learner, checkpoint / name)
            learner.set_updates(manifest.learners[name].updates)
            learner.skipped_in_a_row = manifest.learners[name].skipped_in_a_row
        self._saved_step = manifest.step

    def save(self, progress: Progress) -> None:
        """Return once this step's checkpoint is whole on the disk, and `best_model/` is up to date."""
        self._wait()
        if progress.step != self._saved_step:
            self._write(self._tensors(copy=False), progress.step, self._committer(progress), self._saved_step)
            self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._start_best_export()
        self._wait()
        self._mesh.barrier()

    def start_saving(self, progress: Progress) -> None:
        """Return as soon as training may go on. That takes longer if the last checkpoint is still being written."""
        if not self._config.in_background:
            self.save(progress)
            return
        self._wait()
        tensors, commit = list(self._tensors(copy=True)), self._committer(progress)
        future = self._thread.submit(self._write, tensors, progress.step, commit, self._saved_step)
        self._mesh.barrier()  # from here on the write can end, whatever happens to any rank's main thread
        self._writing, self._saved_step, self._saved_at = future, progress.step, time.monotonic()
        self._start_best_export()

    def finish_writing(self) -> None:
        """Let the checkpoint under way reach the disk before a failure ends the job. Raises nothing of its own."""
        if self._writing:
            wait([self._writing])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def export(self, name: str, target: Path) -> None:
        with self._context.offloader.phase("sync", name), writing(target):
            self._learners[name].model.export(target)

    def begin(self, step: int) -> None:
        """Before the first step, export the untrained model, or a best model that a kill has left unexported."""
        if step:
            self._start_best_export()
        elif gather(self._is_best(0))[0]:
            self._export_untrained()

    def _export_untrained(self) -> None:
        """Export the model of step 0 from memory, since that step has no checkpoint."""
        (name, learner), log = next(iter(self._learners.items())), self._context.log
        model, best = learner.model, log.history.best_evaluation([0])
        with self._context.offloader.phase("sync", name):
            tensors = model.tensors()
            try:
                if best:
                    with self._best_model.replacing(best, log.history, log.say) as target:
                        dtype = model.runtime.dtype
                        specs = tensor_specs(model.architecture, model.head)
                        write_model(target, model.folder, model.head, specs, tensors, dtype, model.config_changes)
                    self._candidates.add(0)
            except RunError as error:
                log.warn(0, f"{error} Training goes on.")
            for _ in tensors:  # gathering them takes every rank
                pass

    def _is_best(self, step: int) -> bool:
        """Return whether this step's evaluation is the best so far. Only rank 0 can know, and the others say no."""
        best = self._context.log.history.best_evaluation(self._candidates | {step})
        return self._config.keep_best and best is not None and best.step == step

    def _start_best_export(self) -> None:
        """Have the thread export `best_model/` from its checkpoint, so that it is never ahead of the saved run."""
        if self._config.keep_best and (best := self._context.log.history.best_evaluation(self._candidates)):
            self._exporting = self._thread.submit(self._export_best, best)

    def _export_best(self, best: Evaluation) -> list[str]:
        """Return the warnings, for the main thread to log. The checkpoint stays, so a later save tries again."""
        checkpoint, warnings = self._checkpoints.path(best.step), list[str]()
        if best.step != self._best_model.step() and checkpoint.exists():
            try:
                with self._best_model.replacing(best, self._context.log.history, warnings.append) as target:
                    name, beat = next(iter(self._learners)), self._context.heartbeat.beat
                    write_export(checkpoint, read_manifest(checkpoint), name, target, beat)
            except (RunError, UserError) as error:
                warnings.append(f"{error} The best model is in {checkpoint}, from which `export` writes it.")
        return warnings

    def _wait(self) -> None:
        """Wait for the thread to end its work, and raise the error of a write that failed."""
        writing, exporting, self._writing, self._exporting = self._writing, self._exporting, None, None
        self._context.heartbeat.phase = "checkpoint"
        if writing:
            writing.result()
        for warning in exporting.result() if exporting else ():
            self._context.log.warn(self._saved_step, warning)

    def _tensors(self, copy: bool) -> Iterator[tuple[Path, Blocks]]:
        """Each tensor folder of a checkpoint, with this rank's blocks for it."""
        for name, learner in self._learners.items():
            with self._context.offloader.phase("checkpoint", name):
                for state in STATES:
                    folder = self._checkpoints.partial / name / state
                    yield folder, collect_blocks(learner, state, self._staging[folder] if copy else None)
                    self._context.heartbeat.beat()

    def _committer(self, progress: Progress) -> Callable[[], None]:
        """Return the function with which rank 0 completes the checkpoint. It uses no value that later steps change."""
        if self._mesh.rank > 0:
            return lambda: None
        config, partial = self._config, self._checkpoints.partial
        manifest, carried = self._manifest(progress), self._trainer.rollout_state()
        steps = [progress.step, *self._checkpoints.steps()]
        best = self._context.log.history.best_checkpoints(steps) if config.keep_best else []
        self._candidates.add(progress.step)

        def commit() -> None:
            for name, learner in self._learners.items():
                model = learner.model
                files = partial / name / "files"
                copy_small_files(model.folder, files, model.head, model.runtime.dtype, model.config_changes)
                if not model.adapter:  # an adapter's export reads its base anyway
                    copy_untrained_tensors(model.folder, files)
            if carried:
                (partial / CARRIED).write_bytes(carried)
            self._checkpoints.commit(manifest, config.keep, config.keep_every_steps, best)

        return commit

    def _write(
        self, tensors: Iterable[tuple[Path, Blocks]], step: int, commit: Callable[[], None], last_whole_step: int
    ) -> None:
        """Write and commit a checkpoint. On every rank this returns, or raises, only when rank 0 has done so."""
        partial, problem = self._checkpoints.partial, None
        self._context.log.reserved_bytes = 0  # it is taking its room now
        try:
            for folder, blocks in tensors:
                write_blocks(blocks, folder, self._group)
                self._context.heartbeat.beat()
            commit()
        except OSError as error:
            problem = error.strerror or str(error)
            if self._mesh.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
        self._context.log.reserved_bytes = self._checkpoint_bytes
        problems = [problem] * self._mesh.size
        dist.all_gather_object(problems, problem, group=self._group)
        if problem := next(filter(None, problems), None):
            kept = f"The checkpoint of step {last_whole_step} is whole. " if last_whole_step else ""
            raise RunError(
                f"Cannot save step {step} in {partial.parent}: {problem}. {kept}"
                "Make room, then run the same command again."
            )

    def _manifest(self, progress: Progress) -> Manifest:
        return Manifest(
            command=self._identity.command,
            step=progress.step,
            position=progress.position,
            unrecorded_metrics=progress.unrecorded_metrics,
            learners={
                name: LearnerState(learner.updates, learner.skipped_in_a_row, learner.model.head, learner.model.adapter)
                for name, learner in self._learners.items()
            },
            identity=self._identity.fingerprints,
            config=self._context.config.model_dump(mode="json"),
            version=__version__,
            responses=progress.responses,
            data_start_step=progress.data_start_step,
            contents=self._identity.contents,
        )
