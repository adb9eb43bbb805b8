"""`eval`: samples and grades `data.val_files` with the model in `model.path`."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from prime_megatron import __version__
from prime_megatron.config import Config, dump_config
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import choose_dtype, first_ranks_first, gather, join_world
from prime_megatron.errors import writing
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import WeightReader
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.rewards.failures import FailureWarnings
from prime_megatron.rewards.statistics import print_summary, summarise
from prime_megatron.rollout.engines import start_engine
from prime_megatron.rollout.groups import Group, graded_groups, turn_metrics
from prime_megatron.rollout.sampler import Sampler
from prime_megatron.runs.checkpoints import Damaged, is_checkpoint_model
from prime_megatron.runs.integrity import find_damage
from prime_megatron.runs.weights import read_weights
from prime_megatron.support.text import printable
from prime_megatron.trainer.dumps import turn_columns
from prime_megatron.trainer.inputs.rl import EvalInputs, open_grader
from prime_megatron.trainer.sampling import environment_notes, sample_validation, with_environment

PROGRESS_SECONDS = 5


def evaluate(config: Config, supervision: Supervision) -> Path:
    """Returns the folder of the results."""
    inputs = first_ranks_first(lambda: EvalInputs.load(config))
    source, tokenizer = inputs.folder, inputs.tokenizer
    folder = overridden_folder(source, config.model.config_overrides)
    device, leads = join_world(), dist.get_rank() == 0
    dtype, (architecture, weights) = choose_dtype(config.model.dtype, device), _read_model(source, folder)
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
        if leads:
            print(printable("\n".join(notes)))
        engine = start_engine(
            config.rollout, config.kernels, folder, architecture, device, dtype, config.max_length, config.run.seed
        )
        engine = with_environment(engine, config, tokenizer)
        if leads and (notes := environment_notes(engine)):
            print(printable(notes[0]))
        engine.wake((name, tensor.to(device, dtype)) for name, tensor in weights)
        supervision.heartbeat.beat("eval")
        sampler = Sampler(engine, grader, tokenizer, supervision.heartbeat, lambda: False)
        groups = graded_groups(sample_validation(sampler, config, inputs.prompts, True, show_progress))
        engine.close()
    return gather(_write(config, groups, tokenizer) if leads else folder)[0]


def _read_model(folder: Path, overridden: Path) -> tuple[Architecture, Iterator[tuple[str, Tensor]]]:
    if not is_checkpoint_model(folder):
        reader = WeightReader(overridden)
        return reader.architecture, ((spec.name, reader.read(spec.name, (slice(None),))) for spec in reader.specs)
    checkpoint, architecture = folder.parent.parent, Architecture.from_folder(overridden)
    if problem := find_damage(checkpoint, [folder.parent / "weights"]):
        raise Damaged(checkpoint, problem)
    return architecture, read_weights(folder.parent, tensor_specs(architecture))


def _write(config: Config, groups: list[Group], tokenizer: Tokenizer) -> Path:
    summary = summarise([(group.prompt.data_source, group.outcome.grades) for group in groups])
    if warning := FailureWarnings().warning([grade for group in groups for grade in group.outcome.grades]):
        print(printable(f"Warning: {warning}"))
    print_summary(summary)
    if config.rollout.has_environment:
        print(f"A response has {turn_metrics('val', groups)['val/turns']:.2f} turns on average.")
    out = config.run.dir / "eval" / time.strftime("%Y%m%d-%H%M%S")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        (out / "config.yaml").write_text(dump_config(config), encoding="utf-8")
        settings = config.eval.model_dump() | {"seed": config.run.seed, "stop": config.rollout.stop}
        settings["max_response_length"] = config.data.max_response_length
        if config.rollout.has_environment:
            settings |= {"environment": config.rollout.environment, "max_turns": config.rollout.max_turns}
        sources = {source: asdict(figures) for source, figures in summary.items()}
        (out / "summary.json").write_text(
            json.dumps(
                {"model": config.model.path, "version": __version__, "settings": settings, "sources": sources}, indent=2
            )
        )
        with (out / "responses.jsonl").open("w") as file:
            for group in groups:
                prompt = group.prompt
                for response, grade in zip(group.responses(), group.outcome.grades, strict=True):
                    row = {
                        "data_source": prompt.data_source,
                        "row": prompt.row,
                        "prompt": prompt.text,
                        "question": prompt.question,
                        "ground_truth": None if prompt.ability == "code" else prompt.ground_truth,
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
