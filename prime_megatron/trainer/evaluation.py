"""`eval`: samples and grades `data.val_files` with the model in `model.path`."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron import __version__
from prime_megatron.config import Config, dump_config
from prime_megatron.config.commands import evaluation_warnings
from prime_megatron.config.loading import CONFIG_HEADER
from prime_megatron.data.dataset import Dataset
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import choose_dtype, first_ranks_first, gather, join_world
from prime_megatron.errors import writing
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import WeightReader
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.rewards.failures import FailureWarnings
from prime_megatron.rewards.statistics import ALL, SourceSummary, print_summary, summarise
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.groups import Group, check_groups, grades_of, turn_metrics
from prime_megatron.rollout.sampling import closing_environment, environment_notes, sample_validation, start_sampler
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.runs.checkpoints import Damaged, is_checkpoint_model
from prime_megatron.runs.integrity import find_damage
from prime_megatron.runs.weights import read_weights
from prime_megatron.support.text import printable
from prime_megatron.trainer.dumps import turn_columns
from prime_megatron.trainer.inputs.rl import EvalInputs, open_grader

PROGRESS_SECONDS = 5


def evaluate(config: Config, supervision: Supervision) -> Path:
    """Sample and grade the validation rows on every rank, and return the folder of the results."""
    inputs = first_ranks_first(lambda: EvalInputs.load(config))
    source, tokenizer = inputs.folder, inputs.tokenizer
    folder = overridden_folder(source, config.model.config_overrides)
    device, leads = join_world(), dist.get_rank() == 0
    dtype = choose_dtype(config.model.dtype, device)
    architecture, weights = _read_model(source, folder, dtype)
    shown = time.monotonic()

    def show_progress(graded: int, total: int) -> None:
        nonlocal shown
        if leads and (graded == total or time.monotonic() > shown + PROGRESS_SECONDS):
            shown = time.monotonic()
            print(
                f"Graded {graded:,} of {total:,} prompts.",
                end="\r" if graded < total and sys.stdout.isatty() else "\n",
                flush=True,
            )

    with open_grader(config, inputs.has_code) as grader:
        notes = [f"Evaluating {config.model.path}.", *inputs.notes, f"Grading: {grader.describe()}."]
        if (
            (trained := config.run.dir / "model").is_dir()
            and trained.resolve() != Path(config.model.path).expanduser().resolve()
            and not is_checkpoint_model(source)
        ):
            notes.append(f"For the model that this run trained, pass model.path={trained}.")
        unused = evaluation_warnings(config, choose_engine(config.rollout.engine, device), inputs.has_code)
        if leads:
            print(printable("\n".join([*notes, *(f"Warning: {warning}" for warning in unused)])))
        sections = RolloutSections.of(config)
        sampler = start_sampler(sections, folder, architecture, tokenizer, grader, supervision.heartbeat, lambda: False)
        if leads and (notes := environment_notes(sampler.engine)):
            print(printable(notes[0]))
        with closing_environment(sampler.engine):
            sampler.engine.wake((name, tensor.to(device, dtype)) for name, tensor in weights)
            supervision.heartbeat.beat("eval")
            groups = sample_validation(sampler, sections, inputs.prompts, True, show_progress)
            check_groups(groups)
            sampler.engine.close()
    return gather(_write(config, groups, inputs) if leads else folder)[0]


def _read_model(
    folder: Path, overridden: Path, dtype: torch.dtype
) -> tuple[Architecture, Iterator[tuple[str, Tensor]]]:
    if not is_checkpoint_model(folder):
        reader = WeightReader(overridden, dtype=dtype)
        return reader.architecture, ((spec.name, reader.read(spec.name, (slice(None),))) for spec in reader.specs)
    checkpoint, architecture = folder.parent.parent, Architecture.from_folder(overridden)
    if problem := find_damage(checkpoint, [folder.parent / "weights"]):
        raise Damaged(checkpoint, problem)
    return architecture, read_weights(folder.parent, tensor_specs(architecture), dtype)


def _skipped_prompts(config: Config, inputs: EvalInputs, groups: list[Group]) -> Counter[str]:
    """How many of each source's prompts are over-long."""
    stream = inputs.prompts
    if len(groups) == len(stream) or (len(groups) == config.eval.max_prompts and not stream.count_overlong()[0]):
        return Counter()
    usable = Counter(prompt.data_source for _, prompt in stream.sample(None))
    return Counter(Dataset.load(config.data.val_files, config.data).rows_by_source) - usable


def _print_figures(
    config: Config, groups: list[Group], summary: dict[str, SourceSummary], skipped: Counter[str], prompts: int
) -> None:
    """Print the table, and under it what the figures leave out and how the responses were sampled."""
    settings, grades = config.eval, grades_of(groups)
    if warning := FailureWarnings().warning(grades):
        print(printable(f"Warning: {warning}"))
    is_sample = len(groups) + skipped.total() < prompts
    print_summary(summary, {} if is_sample else skipped)
    if skipped:
        line = f"Warning: {skipped.total():,} of the {prompts:,} prompts are longer than data.max_prompt_length "
        line += f"({config.data.max_prompt_length:,} tokens). They were skipped, and the figures leave them out."
        if summary and (accuracy := summary[ALL].accuracy):
            graded = prompts - skipped.total() if is_sample else summary[ALL].prompts
            share = accuracy.value * graded / (graded + skipped.total())
            line += f" With them counted as wrong, avg@{settings.n} is {100 * share:.1f}."
        print(line)
    if summary and (ungraded := len(groups) - summary[ALL].prompts):
        print(f"Warning: {ungraded:,} prompts have no ground truth, and the figures leave them out.")
    is_greedy = settings.temperature == 0 or settings.top_k == 1
    how = "greedy" if is_greedy else f"sampled at temperature {settings.temperature:g}"
    cut = sum(truncated for group in groups for truncated in group.truncated)
    print(f"Responses are {how}; {cut:,} of {len(grades):,} were cut off at data.max_response_length.")
    if is_sample:
        print(f"The figures are of a sample of {len(groups):,} of the {prompts:,} prompts (eval.max_prompts).")
    if is_greedy and settings.n > 1:
        print("Warning: a prompt's greedy responses are all alike, so pass@k tells nothing. Set eval.temperature=1.")
    if config.rollout.has_environment:
        turns = turn_metrics("val", groups)
        earned = f", whose rewards add up to {turns['val/turn_reward']:.4g}" if "val/turn_reward" in turns else ""
        print(f"A response has {turns['val/turns']:.2f} turns on average{earned}.")


def _new_folder(parent: Path) -> Path:
    """Create a folder that is named by the time. Evaluations that end in the same second each get their own."""
    name = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        with suppress(FileExistsError):
            (folder := parent / (name if number == 1 else f"{name}-{number}")).mkdir()
            break
    return folder


def _write(config: Config, groups: list[Group], inputs: EvalInputs) -> Path:
    summary = summarise([(group.prompt.data_source, group.grades) for group in groups])
    tokenizer, skipped = inputs.tokenizer, _skipped_prompts(config, inputs, groups)
    _print_figures(config, groups, summary, skipped, len(inputs.prompts))
    with writing(parent := config.run.dir / "eval"):
        parent.mkdir(parents=True, exist_ok=True)
        out = _new_folder(parent)
    with writing(out):
        (out / "config.yaml").write_text(CONFIG_HEADER + dump_config(config), encoding="utf-8")
        settings = config.eval.model_dump() | {"seed": config.run.seed, "stop": config.rollout.stop}
        settings["max_response_length"] = config.data.max_response_length
        if config.rollout.has_environment:
            settings |= {"environment": config.rollout.environment, "max_turns": config.rollout.max_turns}
        sources = {source: asdict(figures) for source, figures in summary.items()}
        figures = {"settings": settings, "sources": sources, "skipped_prompts": skipped}
        (out / "summary.json").write_text(
            json.dumps({"model": config.model.path, "version": __version__, **figures}, indent=2)
        )
        with (out / "responses.jsonl").open("w") as file:
            for group in groups:
                prompt = group.prompt
                for response, grade in zip(group.responses(), group.grades, strict=True):
                    row = {
                        "data_source": prompt.data_source,
                        "row": prompt.row,
                        "prompt": prompt.text,
                        "question": prompt.question,
                        "ground_truth": None if prompt.ability == "code" else prompt.ground_truth,
                        "extra_info": prompt.extra_info,
                        "response": tokenizer.decode(response.token_ids),
                        "truncated": response.truncated,
                    }
                    file.write(
                        json.dumps(
                            row | turn_columns(response, tokenizer, config.rollout.has_environment) | asdict(grade),
                            default=str,
                        )
                        + "\n"
                    )
    print(printable(f"Graded responses: {out / 'responses.jsonl'}"))
    return out
