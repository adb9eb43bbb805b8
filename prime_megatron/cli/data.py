"""The `data` command: how files are understood."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from prime_megatron.cli.data_sft import describe_demonstrations
from prime_megatron.config import load_config
from prime_megatron.data import answers
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.data.layouts import is_stepwise, known_columns
from prime_megatron.data.rows import as_row, unpack
from prime_megatron.data.sources import find_sources
from prime_megatron.data.stepwise import STEP_COLUMNS, holds_steps, load_stepwise
from prime_megatron.data.stream import PromptStream, messages_for, overlong_note, render
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.values import BadRow
from prime_megatron.errors import UserError
from prime_megatron.models.hub import fetch_model
from prime_megatron.settings.data import DataConfig
from prime_megatron.support.text import printable

_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 400
_SHOWN_SFT_CHARACTERS = 2000

Summary = dict[str, Any]


def main(arguments: Namespace) -> None:
    if arguments.sft and not arguments.config:
        raise UserError("--sft needs --config CONFIG, whose model has the chat template and the tokenizer.")
    if not arguments.config:
        describe(arguments.files, DataConfig(), arguments.json)
        return
    config = load_config(arguments.config)
    tokenizer = Tokenizer(fetch_model(config.model.path, weights=False))
    if arguments.sft:
        _print(*describe_demonstrations(arguments.files, config.prompting, config.rollout, tokenizer), arguments.json)
    else:
        describe(
            arguments.files, config.prompting, arguments.json, tokenizer, environment_traits(config.rollout).grades
        )


def describe(
    files: Sequence[str],
    config: DataConfig,
    as_json: bool,
    tokenizer: Tokenizer | None = None,
    environment_grades: bool = False,
) -> None:
    """Print how files are understood. Over-long prompts are counted only with a `tokenizer`."""
    stepwise = not config.columns.question and _holds_steps(files, config)
    _print(*(_solutions(files) if stepwise else _prompts(files, config, tokenizer, environment_grades)), as_json)


def _print(summary: Summary, notes: list[str], as_json: bool) -> None:
    if as_json:
        summary = summary | {"notes": notes}
        print(json.dumps(from_json(to_json(summary, inf_nan_mode="null", bytes_mode="hex")), indent=2))  # in ASCII
        return
    rows = ["\n".join(_fields(row)) for row in summary["first_rows"]]
    encoding = sys.stdout.encoding or "utf-8"
    print("\n\n".join(["\n".join(notes), *rows]).encode(encoding, "backslashreplace").decode(encoding))


def _fields(row: dict[str, Any]) -> Iterator[str]:
    limit = _SHOWN_SFT_CHARACTERS if "trained" in row else _SHOWN_CHARACTERS
    for key, value in row.items():
        for each in value if key == "trained" else [value]:
            text = each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, default=str)
            if len(text) > limit:
                half = limit // 2
                text = f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
            yield f"{key:<14}" + printable(text).replace("\n", "\n" + " " * 14)


def _holds_steps(files: Sequence[str], config: DataConfig) -> bool:
    block = next(find_sources(files[:1])[0].read({*known_columns(config.columns), *STEP_COLUMNS}), None)
    try:
        row = as_row(unpack(block.rows[:1])[0]) if block else {}
        return is_stepwise(tuple(row)) or holds_steps(row)
    except BadRow:
        return False  # loading the prompts names the row


def _prompts(
    files: Sequence[str], config: DataConfig, tokenizer: Tokenizer | None, environment_grades: bool
) -> tuple[Summary, list[str]]:
    dataset = Dataset.load(files, config)
    others = [name for name in config.val_files if name not in files]
    validation = Dataset.load(others, config) if others else None
    notes = dataset.notes(environment_grades)
    as_training = config.model_copy(update={"train_files": list(files)})
    if held_out := int(dataset.also_in_validation(as_training, validation).sum()):
        notes.append(f"Rows that are also in data.val_files, and that training leaves out: {held_out:,}.")
    summary: Summary = {
        "rows": len(dataset),
        "distinct_prompts": dataset.distinct_prompts,
        "duplicates": len(dataset) - dataset.distinct_prompts,
        "conflicting_prompts": dataset.conflicting_prompts,
        "missing_answers": dataset.missing_answers,
        "code_rows": dataset.code_rows,
        "dropped": dataset.dropped,
        "shared_with_validation": None if validation is None else dataset.shared_prompts(validation),
        "held_out": held_out,
        "overlong_prompts": None,
        "sources": dataset.rows_by_source,
        "files": dataset.files(),
        "fingerprint": dataset.fingerprint,
    }
    if tokenizer is None:
        notes.append("Over-long prompts are counted with --config CONFIG, which names the tokenizer and the limit.")
    else:
        stream = PromptStream(dataset, tokenizer, config, None)
        overlong, seen = stream.count_overlong()
        summary["overlong_prompts"] = round(overlong / seen * len(dataset))
        summary["overlong_is_estimate"] = seen < len(dataset)
        notes += [overlong_note(overlong, seen, len(dataset), config), *stream.unseen_notes()]
    summary["first_rows"] = [_shown(dataset, index, config, tokenizer) for index in range(len(dataset))[:_SHOWN_ROWS]]
    return summary, notes


def _shown(dataset: Dataset, index: int, config: DataConfig, tokenizer: Tokenizer | None) -> dict[str, Any]:
    problem, _ = dataset.problem(index)
    truth = problem.ground_truth
    if tokenizer is None:
        prompt = "\n\n".join(message["content"] for message in messages_for(problem, config))
    else:
        prompt = render(problem, tokenizer, config)
    return {
        "data_source": problem.data_source,
        "ability": problem.ability,
        "question": problem.question,
        "prompt": prompt,
        **({"prefill": problem.prefill} if problem.prefill else {}),
        "ground_truth": answers.number_text(truth) if answers.is_number(truth) else truth,
    }


def _solutions(files: Sequence[str]) -> tuple[Summary, list[str]]:
    solutions = load_stepwise(files)
    summary: Summary = {
        "rows": solutions.rows,
        "distinct_prompts": solutions.distinct_prompts,
        "solutions": len(solutions),
        "first_rows": [
            {key: getattr(each, key) for key in ("prompt", "steps", "labels")} for each in solutions[:_SHOWN_ROWS]
        ],
    }
    counts = (
        f"{solutions.rows:,} rows give {len(solutions):,} solutions to {solutions.distinct_prompts:,} distinct prompts"
    )
    return summary, [f"Step-labelled solutions, for train-prm: {counts}."]
