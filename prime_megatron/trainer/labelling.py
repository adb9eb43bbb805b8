"""`label`: samples responses from `model.path`, and labels each step by whether completions from it are right."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch.distributed as dist

from prime_megatron.config import Config
from prime_megatron.config.commands import evaluation_warnings
from prime_megatron.credit.step_function import is_blank
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.step_search import StepSearch
from prime_megatron.data.steps import Steps, transcript_steps
from prime_megatron.data.transcript import Transcript
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import choose_dtype, first_ranks_first, gather, join_world
from prime_megatron.errors import RunError, StopRequested, UserError
from prime_megatron.models.files import WeightReader
from prime_megatron.models.stored import WHOLE
from prime_megatron.rewards.failures import FailureWarnings
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.groups import Group, check_groups, grades_of
from prime_megatron.rollout.prefixes import Prefix
from prime_megatron.rollout.sampler import SampleOptions, Sampler
from prime_megatron.rollout.sampling import (
    closing_environment,
    environment_notes,
    sample_completions,
    start_sampler,
    training_sampling,
)
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.window import Window
from prime_megatron.runs.folder import RunFolder
from prime_megatron.runs.labels import LabelProgress
from prime_megatron.support.text import printable
from prime_megatron.trainer.inputs.label import LabelInputs
from prime_megatron.trainer.inputs.rl import open_grader

PROGRESS_SECONDS = 5
_NO_ACCURACY = (
    "`label` needs to know whether a response is right, and a grade has a score without an `acc`. "
    'Return {"score": ..., "acc": ...} with an acc in [0, 1]'
)


@dataclass(frozen=True)
class _Solution:
    """A sampled response whose steps are being labelled."""

    group: Group
    sample: int
    transcript: Transcript
    steps: Steps
    search: StepSearch

    def prefix(self, step: int) -> Prefix:
        """Return the response up to the end of a step. Its seeds follow from the prompt, the sample and the step."""
        address = self.group.position << 34 | self.sample << 24 | step
        return Prefix(self.group.prompt, self.transcript, self.steps.ends[step] + 1, address)

    def row(self) -> dict[str, Any]:
        """Return the labelled steps in TRL's stepwise layout. A step starts with any reply before it."""
        labels, prompt = self.search.labels(), self.group.prompt
        return {
            "prompt": prompt.question,
            "completions": [self.steps.replies.get(step, "") + self.steps.texts[step] for step in range(len(labels))],
            "labels": labels,
            "data_source": prompt.data_source,
            "row": prompt.row,
            "sample": self.sample,
            "response_acc": self.group.grades[self.sample].acc,
        }


class Labeller:
    """Labels the responses to a few prompts at a time. Every rank makes the same calls, and gets the same rows."""

    def __init__(self, config: Config, sampler: Sampler, show_progress: Callable[[str], None]) -> None:
        self._settings, self._sections = config.label, RolloutSections.of(config)
        self.sampler, self._show_progress, self._failures = sampler, show_progress, FailureWarnings()

    def label_round(self, prompts: Sequence[tuple[int, Prompt]], progress: LabelProgress) -> list[dict[str, Any]]:
        """Return the rows for these prompts, given with their positions, and add the round to `progress`."""
        groups = self._sample(prompts)
        by_group = [list(self._solutions(group)) for group in groups]
        progress.tokens += sum(sum(group.lengths) - group.reply_tokens for group in groups)
        progress.tokens += self._search([solution for solutions in by_group for solution in solutions])
        # Where nothing was ever right, the labels would only say that the question is too hard.
        solved = [solutions for solutions in by_group if any(each.search.found_reward for each in solutions)]
        rows = [row for solutions in solved for each in solutions if (row := each.row())["labels"]]
        progress.position = prompts[-1][0] + 1
        progress.prompts += len(groups)
        progress.unsolved_prompts += len(groups) - len(solved)
        progress.solutions += len(rows)
        progress.steps += sum(len(row["labels"]) for row in rows)
        progress.wrong_steps += sum(not label for row in rows for label in row["labels"])
        return rows

    def _sample(self, prompts: Sequence[tuple[int, Prompt]]) -> list[Group]:
        options = SampleOptions(
            prompts=iter(prompts),
            n=self._sections.rollout.n,
            sampling=training_sampling(self._sections, self.sampler.tokenizer),
            seed=f"{self._sections.seed}/label",
            progress=lambda graded: self._show_progress(f"{graded:,} of {len(prompts):,} prompts sampled"),
        )
        groups = self.sampler.sample(Window(len(prompts), len(prompts)), options)
        check_groups(groups)
        if warning := self._failures.warning(grades_of(groups)):
            _say(f"Warning: {warning}")
        return groups

    def _solutions(self, group: Group) -> Iterator[_Solution]:
        """Yield a group's responses, except for those that are blank or could not be graded."""
        for sample, (response, grade) in enumerate(zip(group.responses(), group.grades, strict=True)):
            steps = transcript_steps(response.transcript, self.sampler.tokenizer)
            if is_blank(steps.texts) or grade.error or grade.status == "no_ground_truth":
                continue
            if grade.acc is None:
                raise UserError(_NO_ACCURACY)
            search = StepSearch(len(steps.ends), None if response.truncated else grade.acc, self._settings)
            yield _Solution(group, sample, response.transcript, steps, search)

    def _search(self, solutions: Sequence[_Solution]) -> int:
        """Sample completions until every solution has its labels, and return how many tokens that took."""
        tokens = 0
        while wanted := [(solution, step) for solution in solutions for step in solution.search.wanted()]:
            done = sample_completions(
                self.sampler,
                self._sections,
                [solution.prefix(step) for solution, step in wanted],
                self._settings.completions,
                "label",
                may_stop=True,
                progress=lambda graded: self._show_progress(f"{graded:,} of {len(wanted):,} steps completed"),
            )
            if done.acc.isnan().any():
                raise UserError(_NO_ACCURACY)
            for (solution, step), accuracies in zip(wanted, done.acc.tolist(), strict=True):
                solution.search.record(step, accuracies)
            tokens += done.tokens
        return tokens


def label(config: Config, supervision: Supervision) -> Path:
    """Label on every rank, from where an earlier attempt ended. Rank 0 writes the file, whose path is returned."""
    inputs = first_ranks_first(lambda: LabelInputs.load(config))
    join_world()
    out, leads, folder = inputs.out, dist.get_rank() == 0, RunFolder(config.run.dir)

    def stop_requested() -> bool:
        return leads and folder.has_stop_file(supervision.stop.since)

    with ExitStack() as stack:
        if leads:
            stack.enter_context(RunFolder(out.path).lock(_say))
        progress = gather(out.read_progress(inputs.identity) if leads else LabelProgress({}))[0]
        total = min(config.label.max_prompts or len(inputs.prompts), len(inputs.prompts))
        positions = range(progress.position, len(inputs.prompts))
        usable = ((position, prompt) for position in positions if (prompt := inputs.prompts.at(position)))
        remaining = islice(usable, max(total - progress.prompts, 0))
        _say(f"Labelling the responses of {config.model.path} to up to {total:,} prompts.", *inputs.notes)
        if progress.prompts:
            _say(f"Continuing after {progress.prompts:,} prompts.")
        if leads:
            out.begin(progress)
        shown = time.monotonic()

        def show_progress(detail: str) -> None:
            nonlocal shown
            if time.monotonic() > shown + PROGRESS_SECONDS:
                shown = time.monotonic()
                _say(f"Labelled {progress.prompts:,} of {total:,} prompts. In this round: {detail}.")

        labeller, is_finished = None, True  # a finished run starts no engine
        try:
            while prompts := list(islice(remaining, config.data.prompts_per_step)):
                if labeller is None:
                    sampler = _start(config, inputs, supervision, stack, stop_requested)
                    labeller = Labeller(config, sampler, show_progress)
                rows = labeller.label_round(prompts, progress)
                if leads:
                    out.append(rows, progress)
        except StopRequested:
            is_finished = False
        if labeller:
            labeller.sampler.engine.close()
        if leads and is_finished:
            out.finish()
    if is_finished:
        _conclude(progress, out.steps_file)
    else:
        _say(f"Stopped after {progress.prompts:,} prompts. The same command continues the labelling.")
    return out.steps_file


def _start(
    config: Config, inputs: LabelInputs, supervision: Supervision, stack: ExitStack, stop_requested: Callable[[], bool]
) -> Sampler:
    """Start an engine with the model's weights, and a grader that `stack` closes."""
    grader, device = stack.enter_context(open_grader(config, inputs.has_code)), join_world()
    dtype, heartbeat = choose_dtype(config.model.dtype, device), supervision.heartbeat
    reader, sections = WeightReader(inputs.folder, dtype=dtype), RolloutSections.of(config)
    sampler = start_sampler(
        sections, inputs.folder, reader.architecture, inputs.tokenizer, grader, heartbeat, stop_requested
    )
    stack.enter_context(closing_environment(sampler.engine))
    unused = evaluation_warnings(config, choose_engine(config.rollout.engine, device), inputs.has_code, "label")
    _say(
        *(f"Warning: {warning}" for warning in unused),
        f"Grading: {grader.describe()}.",
        *environment_notes(sampler.engine),
    )
    sampler.engine.wake((spec.name, reader.read(spec.name, WHOLE).to(device, dtype)) for spec in reader.specs)
    heartbeat.beat("label")
    return sampler


def _conclude(progress: LabelProgress, file: Path) -> None:
    if not progress.solutions:
        raise RunError(
            f"No response or completion was right for any of {progress.prompts:,} prompts, so there are no labels. "
            "Use easier prompts or a stronger model, raise data.max_response_length, and check the answers with `eval`."
        )
    _say(
        f"{progress.prompts:,} prompts gave {progress.solutions:,} solutions with {progress.steps:,} labelled steps, "
        f"for {progress.tokens:,} generated tokens. {progress.wrong_steps / progress.steps:.1%} of the steps had no "
        "right completion."
    )
    if progress.unsolved_prompts:
        _say(f"{progress.unsolved_prompts:,} of those prompts are left out: no response or completion was right.")
    _say(f"Labelled steps, for data.train_files of `train-prm`: {file}")


def _say(*lines: str) -> None:
    if dist.get_rank() == 0:
        print(printable("\n".join(lines)), flush=True)
