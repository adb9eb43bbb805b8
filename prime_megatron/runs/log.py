"""The one object through which a run reports: to its folder, the terminal and the trackers."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from prime_megatron.errors import RunError, writing
from prime_megatron.runs import samples
from prime_megatron.runs.best_model import better_models, collapse_notice
from prime_megatron.runs.history import NEW_MEASURE, History
from prime_megatron.runs.metrics import CHANGES_FILE, METRICS_FILE, OUTCOME_FILE, WARNINGS_FILE, Journal, to_record
from prime_megatron.runs.progress import Display, format_duration
from prime_megatron.runs.report import write_report
from prime_megatron.runs.rollouts import ROLLOUTS_FOLDER, drop_rollouts_after
from prime_megatron.runs.trackers import TrackedRun, Trackers, require_trackers


class SilentLog:
    """The log of every rank but the first, and of checks and benchmarks."""

    step = 0
    """At which this process began."""
    collapsed = False
    """Whether this process has warned of a collapse."""
    reserved_bytes = 0
    """The room that the next checkpoint needs, which dumps must leave free."""

    def __init__(self) -> None:
        self.history = History()

    def say(self, *lines: str) -> None:
        pass

    def warn(self, step: int, message: str, since: int | None = None) -> None:
        """Print a warning, and keep it for the report. `since` is the step at which its cause began."""

    def changed(self, lines: Sequence[str], new_measure_from: int | None = None) -> None:
        """List what differs from the checkpoint. Figures from `new_measure_from` on are not compared with others."""

    def phase(self, name: str) -> None:
        """Name the work in hand, for the progress bar."""

    def record(self, step: int, metrics: Mapping[str, float], total_steps: int | None = None) -> None:
        """Log a step (0: the evaluation before training) before it is saved. A run by epochs revises its length."""

    def wants_samples(self, step: int) -> int:
        """How many groups to save at this step."""
        return 0

    def save_samples(self, step: int, groups: Sequence[samples.SampledGroup]) -> None:
        pass

    def save_dump(self, step: int, write: Callable[[], None]) -> None:
        """Call `write`, which adds a file to `rollouts/`, unless the disk is too full. No failure ends the run."""

    def close(self, outcome: str, reason: str | None = None) -> None:
        """Print the closing summary, which opens with `outcome`, and write the report, which adds the `reason`."""


class RunLog(SilentLog):
    """Rank 0's log. Opening it drops the folder's records from after `resume_step`, or all of them in a new run."""

    def __init__(self, run: TrackedRun, total_steps: int) -> None:
        require_trackers(run.tracking)
        self._folder, self._tracking, resume_step = run.folder, run.tracking, run.resume_step
        self.step = resume_step or 0
        self._total_steps = total_steps
        self._failing: set[str] = set()
        self._metrics = Journal(self._folder / METRICS_FILE)
        self._warnings = Journal(self._folder / WARNINGS_FILE)

        last_kept = -1 if resume_step is None else resume_step
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / OUTCOME_FILE).unlink(missing_ok=True)
        self._metrics.drop_after(last_kept)
        self._warnings.drop_after(last_kept)
        self._changes = Journal(self._folder / CHANGES_FILE)
        self._changes.drop_after(last_kept - 1)
        samples.drop_samples_after(self._folder, last_kept)
        drop_rollouts_after(self._folder, last_kept)

        self.history = History.read(self._folder)
        self._started = time.monotonic() - self.history.summary.seconds

        self._display = Display(resume_step or 0, total_steps)
        self._trackers = Trackers(run, self.warn)

    def say(self, *lines: str) -> None:
        for line in lines:
            self._display.say(line)

    def warn(self, step: int, message: str, since: int | None = None) -> None:
        self._display.say(f"Warning at step {step}: {message}", style="yellow")
        with suppress(RunError):  # it has been printed, and is written with the next one or at the end
            self._warnings.append({"step": step, "message": message} | ({} if since is None else {"since": since}))

    def changed(self, lines: Sequence[str], new_measure_from: int | None = None) -> None:
        if not lines:
            return
        self.say(*(f"Changed {line}" for line in lines))
        record = {"step": self.step, "message": "; ".join(lines)}
        if new_measure_from is None or self.history.last_step < 0:  # a branch has no earlier figures
            self._changes.append(record)
            return
        self.say("That changes what is measured, so accuracies from here on are not compared with the earlier ones.")
        self._changes.append(record | {NEW_MEASURE: new_measure_from})
        self.history = History.read(self._folder)

    def phase(self, name: str) -> None:
        self._display.phase(name)

    def record(self, step: int, metrics: Mapping[str, float], total_steps: int | None = None) -> None:
        self._total_steps = self._display.total_steps = total_steps or self._total_steps
        record = to_record(step, metrics)
        if step <= self.history.last_step:  # A run that resumes at step 0 evaluates again.
            self._metrics.drop_after(step - 1)
            self.history = History.read(self._folder)
        with self._side_record(step, "Its lines are written once there is room."):
            self._metrics.append(record)
        self._display.show_step(record)
        self._trackers.log(record)
        for message, since in self.history.add(record):
            self.warn(step, message, since)
            self.collapsed = True

    def wants_samples(self, step: int) -> int:
        due = step in (1, self._total_steps) or step % self._tracking.samples_every_steps == 0
        return self._tracking.sample_groups if due else 0

    def save_samples(self, step: int, groups: Sequence[samples.SampledGroup]) -> None:
        if groups:
            with self._side_record(step, "Samples are left out until there is room."):
                samples.save_samples(self._folder, step, groups)

    def save_dump(self, step: int, write: Callable[[], None]) -> None:
        with self._side_record(step, "Dumps are left out until there is room."):
            with writing(self._folder):
                free = shutil.disk_usage(self._folder).free
            if free < self.reserved_bytes:
                raise RunError(f"The disk of {self._folder / ROLLOUTS_FOLDER} has too little room for a checkpoint.")
            write()

    @contextmanager
    def _side_record(self, step: int, consequence: str) -> Iterator[None]:
        """Turn a failed write into a warning, which is not repeated until a write of that kind has succeeded."""
        try:
            yield
        except RunError as error:
            if consequence not in self._failing:
                self._failing.add(consequence)
                self.warn(step, f"{error} Training goes on. {consequence} Make room before the next checkpoint.")
        else:
            self._failing.discard(consequence)

    def close(self, outcome: str, reason: str | None = None) -> None:
        self._display.close()
        elapsed = format_duration(time.monotonic() - self._started)
        self.say(outcome)
        self.say(f"Trained {self.history.summary.step} of {self._total_steps} steps in {elapsed}.")
        self.say(*self.history.summary.held_out_lines())
        for notice in collapse_notice(self._folder, self.history, outcome):
            self._display.say(f"Warning: {notice}", style="yellow")
        self.say(*better_models(self._folder, self.history))
        self._trackers.close()
        for journal in (self._metrics, self._warnings):
            try:
                journal.flush()
            except RunError as error:
                self._display.say(f"Warning: its last lines are lost. {error}", style="yellow")

        report, outcome = self._folder / "report.html", f"{outcome} {reason}" if reason else outcome
        try:
            (self._folder / OUTCOME_FILE).write_text(outcome + "\n", encoding="utf-8", errors="backslashreplace")
            write_report([self._folder], report)
        except Exception as error:  # noqa: BLE001 - the model is saved, and a page about it must not fail the job
            self._display.say(f"Warning: no report was written. {type(error).__name__}: {error}", style="yellow")
        else:
            self.say(f"Report: {report}")
