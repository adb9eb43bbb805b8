"""Saving, restoring and exporting a run's learners. Every rank calls these; rank 0 alone writes more than tensors."""

import math
import operator
import shutil
import time
from pathlib import Path

from prime_megatron import __version__
from prime_megatron.backend.checkpointing import load_learner, save_learner
from prime_megatron.config.residency import ModelName
from prime_megatron.distributed.world import gather
from prime_megatron.errors import RunError, writing
from prime_megatron.models.files import copy_small_files
from prime_megatron.runs.checkpoints import CARRIED, Checkpoints, LearnerState, Manifest
from prime_megatron.runs.folder import BEST_FOLDER
from prime_megatron.runs.metrics import Journal
from prime_megatron.trainer.context import Context, Trainer
from prime_megatron.trainer.inputs.identity import Identity
from prime_megatron.trainer.progress import Progress

_BETTER = {"val/acc": operator.gt, "val/f1": operator.gt, "val/loss": operator.lt}


class Checkpointer:
    def __init__(self, context: Context, identity: Identity, trainer: Trainer) -> None:
        self._context, self._identity, self._trainer, self._learners = context, identity, trainer, trainer.learners
        self._checkpoints, self._mesh = Checkpoints(context.config.run.dir), context.runtime.mesh
        self._saved_step, self._saved_at = 0, time.monotonic()

    def is_due(self, step: int) -> bool:
        """As this rank sees it."""
        config = self._context.config.checkpoint
        by_time = config.every_minutes and time.monotonic() - self._saved_at > 60 * config.every_minutes
        return bool(by_time) or any(
            every and step % every == 0 for every in (config.every_steps, config.keep_every_steps)
        )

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

    def keep_if_best(self, step: int, metrics: dict[str, float]) -> None:
        """The first of the learners, if its held-out figure beats that of the model which is kept."""
        metric = next((name for name in _BETTER if math.isfinite(metrics.get(name, math.nan))), None)
        if not self._context.config.checkpoint.keep_best or metric is None:
            return
        folder = self._context.config.run.dir / BEST_FOLDER
        kept = next(iter(Journal(folder / "best.json")), {}) if step else {}
        better = metric not in kept or _BETTER[metric](metrics[metric], kept[metric])
        if gather(better)[0]:
            self.export(next(iter(self._learners)), folder)
            if self._mesh.rank == 0:
                Journal(folder / "best.json").append({"step": step, metric: metrics[metric]})

    def save(self, progress: Progress) -> None:
        if progress.step == self._saved_step:
            return
        partial = self._checkpoints.partial
        try:
            for name, learner in self._learners.items():
                with self._context.offloader.phase("checkpoint", name):
                    save_learner(learner, partial / name)
                if self._mesh.rank == 0:
                    model = learner.model
                    copy_small_files(
                        model.folder, partial / name / "files", model.head, model.runtime.dtype, model.config_changes
                    )
            if self._mesh.rank == 0:
                if carried := self._trainer.carried():
                    (partial / CARRIED).write_bytes(carried)
                config = self._context.config.checkpoint
                self._checkpoints.commit(self._manifest(progress), config.keep, config.keep_every_steps)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            kept = f"The checkpoint of step {self._saved_step} is whole. " if self._saved_step else ""
            raise RunError(
                f"Cannot save step {progress.step} in {partial.parent}: {error.strerror or error}. {kept}"
                "Make room, then run the same command again."
            ) from error
        self._mesh.barrier()
        self._saved_step, self._saved_at = progress.step, time.monotonic()

    def export(self, name: ModelName, target: Path) -> None:
        with self._context.offloader.phase("sync", name), writing(target):
            self._learners[name].model.export(target)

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
