"""`score`: a reward model over a file of solutions. `eval` ends with the same when it has a reward model."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from prime_megatron.backend.packing import Budget
from prime_megatron.config import Config, dump_config
from prime_megatron.config.command_roles import scorer_role
from prime_megatron.credit.roles import REFERENCE
from prime_megatron.data.stepwise import LabelledSolution, accuracy_of
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import first_ranks_first, gather, join_world
from prime_megatron.errors import RunError, UserError, writing
from prime_megatron.rewards.step_statistics import ScoredSolution, summarise_scores
from prime_megatron.runs.report.scores import MAX_SHOWN, write_score_report
from prime_megatron.runs.report.terminal import print_scores
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.support.files import replacing
from prime_megatron.support.text import printable
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.prm import ScoreInputs
from prime_megatron.workers.step_model import StepModelWorker
from prime_megatron.workers.step_scorers import FunctionScorer, ImplicitScorer, PrmScorer

SOLUTIONS_AT_A_TIME = 1024
PROGRESS_SECONDS = 5

Scorer = PrmScorer | ImplicitScorer | FunctionScorer


def score(config: Config, supervision: Supervision, out: Path | None = None) -> dict[str, dict[str, Any]]:
    """Score `data.val_files` on all ranks. Rank 0 writes `out`, by default the run's `score/`, and has the summary."""
    inputs = first_ranks_first(lambda: ScoreInputs.load(config))
    out, threshold, scored = out or config.run.dir / "score", config.score.threshold, []
    results = _scored(inputs, _scorer(inputs, supervision))
    if dist.get_rank() > 0:
        for _ in results:
            pass
        return {}

    kind = f"an implicit reward model against {inputs.reference}" if inputs.reference else "a step PRM"
    scorer = f"{config.reward_model.path}, {kind}" if inputs.folder else f"the function {config.reward_model.function}"
    title = f"{scorer}, on {len(inputs.solutions):,} solutions."
    print(printable("\n".join([f"Scoring with {title}", *(f"Warning: {each}" for each in inputs.warnings)])))
    with writing(out), ExitStack() as stack:
        out.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(stack.enter_context(replacing(out / "solutions.jsonl")).open("w", encoding="ascii"))
        shown, unscored = time.monotonic(), 0
        for solution, result in results:
            scored.append(result)
            unscored += result.scores.count(None)
            file.write(json.dumps(_row(solution, result, threshold), default=str) + "\n")
            if time.monotonic() > shown + PROGRESS_SECONDS:
                shown = time.monotonic()
                print(f"Scored {len(scored):,} of {len(inputs.solutions):,} solutions.", flush=True)
        summary = summarise_scores(scored, threshold)
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
        (out / "config.yaml").write_text(dump_config(inputs.config), encoding="utf-8")
        missed = sorted(range(len(scored)), key=lambda index: -scored[index].miss(threshold))[:MAX_SHOWN]
        rows = [_row(inputs.solutions[at], scored[at], threshold) for at in missed if scored[at].miss(threshold) > 0]
        write_score_report(out / "report.html", title, summary, rows, threshold)
    if unscored:
        print(
            f"Warning: {unscored:,} steps have no score, and take no part: each is too long for the model's context or "
            "reward_model.max_length, even alone with its question."
        )
    print_scores(summary)
    if not any(each.first_error is not None or each.acc is not None for each in scored):
        print("There is no F1 and no best-of-N: those need step labels, or an `acc` for each solution.")
    print(printable(f"Step scores: {out / 'solutions.jsonl'}\nReport: {out / 'report.html'}"))
    return summary


def add_best_of_n(config: Config, supervision: Supervision, results: Path) -> None:
    """Score what `eval` has written to `results`. It runs on any number of ranks, so the layout may not apply."""
    layout = scorer_role(config).layout
    layout = layout if layout.fits(dist.get_world_size()) else ParallelConfig()
    data = config.data.model_copy(update={"val_files": [str(results / "responses.jsonl")]})
    settings = config.reward_model.model_copy(update={"parallel": layout})
    config = config.model_copy(update={"data": data, "reward_model": settings})

    def problem() -> str | None:
        try:
            ScoreInputs.load(config)
        except UserError as error:  # a training config may name a reward model that `eval` can do without
            return str(error)
        return None

    found = next(filter(None, gather(first_ranks_first(problem))), None)
    figures = None
    if not found:
        try:
            figures = score(config, supervision, results / "score")
        except UserError as error:  # a function that is written for training may need more than `eval` writes down
            if not settings.function:
                raise
            found = str(error)
    if found and dist.get_rank() == 0:
        print(printable(f"Warning: there is no best-of-N. {found}"))
    if figures:
        with writing(results), replacing(results / "summary.json") as partial:
            partial.write_text(
                json.dumps(json.loads((results / "summary.json").read_text()) | {"best_of_n": figures}, indent=2)
            )


def _scorer(inputs: ScoreInputs, supervision: Supervision) -> Scorer:
    config, settings = inputs.config, inputs.config.reward_model
    if inputs.folder is None:
        join_world()
        return FunctionScorer(str(settings.function), settings.function_concurrency, supervision.heartbeat.beat)
    role = scorer_role(config)
    context = Context(config.model_copy(update={"parallel": role.layout}), supervision.heartbeat)
    runtime, offloader = context.runtime, context.offloader
    max_tokens = settings.max_tokens_per_micro_batch or config.actor.max_tokens_per_micro_batch
    if not inputs.reference:
        return PrmScorer(StepModelWorker(role, inputs.folder, runtime, offloader, max_tokens), config.data)
    role = replace(role, head="language", reading=None)
    reference = replace(role, name=REFERENCE, path=str(inputs.reference), offload_key="reference")
    models, temperature = [(role, inputs.folder), (reference, inputs.reference)], config.rollout.temperature
    return ImplicitScorer(models, runtime, offloader, Budget(max_tokens), temperature, settings, config.data)


def _scored(inputs: ScoreInputs, scorer: Scorer) -> Iterator[tuple[LabelledSolution, ScoredSolution]]:
    for start in range(0, len(inputs.solutions), SOLUTIONS_AT_A_TIME):
        part = inputs.solutions[start : start + SOLUTIONS_AT_A_TIME]
        for each, scores in zip(part, scorer.read_steps(part), strict=True):
            present = [score for score in scores if score is not None]
            if not all(map(math.isfinite, present)):
                raise RunError(f"{inputs.folder} gives scores that are not finite: its weights are damaged")
            answer = each.row.get("answer") if "acc" in each.row else None
            result = ScoredSolution(
                source=each.source,
                problem=hash(each.prompt),
                scores=scores,
                chances=[scorer.chance(score) for score in present],
                first_error=each.first_error if each.labels else None,
                acc=accuracy_of(each.row),
                answer=None if answer is None else str(answer),
            )
            yield each, result


def _row(solution: LabelledSolution, result: ScoredSolution, threshold: float) -> dict[str, Any]:
    kept = {key: solution.row[key] for key in ("id", "row") if key in solution.row}
    return kept | {
        "data_source": solution.source,
        "question": solution.prompt,
        "steps": solution.steps,
        "step_scores": result.scores,
        "label": result.first_error,
        "prediction": result.predicted_error(threshold),
        "acc": result.acc,
        "answer": result.answer,
    }
