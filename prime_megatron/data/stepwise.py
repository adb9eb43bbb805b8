"""Solutions in steps: TRL's stepwise layout, the raw rows of public datasets, and what `eval` writes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
import pyarrow as pa

from prime_megatron.data.checking import text_key
from prime_megatron.data.layouts import read_question, read_source
from prime_megatron.data.rows import Row, as_row, column_name, unpack
from prime_megatron.data.sources import Source, find_sources
from prime_megatron.data.step_layouts import (
    is_math_shepherd,
    is_rlhflow,
    math_shepherd_steps,
    prmbench_labels,
    rlhflow_steps,
)
from prime_megatron.data.steps import find_steps
from prime_megatron.data.store import StoredTable, locate, stored_table
from prime_megatron.data.values import BadRow, parse_json, preview
from prime_megatron.errors import UserError

STEP_COLUMNS: tuple[str, ...] = ("prompt", "completions", "labels", "problem", "steps", "label", "question", "response")
STEP_COLUMNS += ("input", "conversations", "modified_question", "modified_process", "error_steps")
_name = functools.lru_cache(1024)(column_name)


@dataclass(frozen=True)
class LabelledSolution:
    prompt: str
    steps: list[str]
    labels: list[Any]
    """True, false, or a soft label's probability, for the first steps: ProcessBench labels none after the first wrong
    one, and `eval` none at all."""
    source: str = field(default="", compare=False)
    row: Row = field(default_factory=dict, compare=False, repr=False)

    @property
    def right_steps(self) -> list[bool]:
        """The labels as true or false. A soft one is true from 0.5."""
        return [label >= 0.5 for label in self.labels]

    @property
    def first_error(self) -> int:
        """The index of the first wrong step, or -1 if there is none."""
        return next((index for index, label in enumerate(self.right_steps) if not label), -1)


def load_stepwise(files: Sequence[str], needs_labels: bool = True) -> "LabelledSolutions":
    sources = find_sources(files)
    tables = [stored_table(each, f"steps {needs_labels}", _checked_batches(each, needs_labels)) for each in sources]
    solutions = LabelledSolutions(tables, [source.label for source in sources])
    if not solutions:
        raise UserError(f"{sources[0].name} has no labelled steps.")
    return solutions


class LabelledSolutions(Sequence[LabelledSolution]):
    """The solutions of some files, each read when it is asked for. A row of raw PRM800K holds several."""

    def __init__(self, tables: list[StoredTable], names: list[str]) -> None:
        def numbers(column: str) -> np.ndarray:
            return np.concatenate([table.numbers(column) for table in tables])

        self._tables, self._names = tables, names
        self._table_starts = np.cumsum([0, *map(len, tables)])
        self._row_starts = np.concatenate([[0], numbers("solutions").cumsum()])
        self._false_steps = set(numbers("false_step").tolist())
        self.rows = int(self._table_starts[-1])
        self.distinct_prompts = len(np.unique(numbers("prompt_key")))

    def __len__(self) -> int:
        return int(self._row_starts[-1])

    @overload
    def __getitem__(self, index: int) -> LabelledSolution: ...
    @overload
    def __getitem__(self, index: slice) -> list[LabelledSolution]: ...
    def __getitem__(self, index: int | slice) -> LabelledSolution | list[LabelledSolution]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        position, which = locate(self._row_starts, range(len(self))[index])
        part, offset = locate(self._table_starts, position)
        row = _named(self._tables[part].row(offset))
        solution = _solutions(row)[1][which]
        if "next_response" in row:  # a flattened row rates only its last step; other rows rate the ones before
            for step in range(len(solution.steps) - 1):
                solution.labels[step] = _path_key(solution.prompt, solution.steps[: step + 1]) not in self._false_steps
        return replace(solution, source=read_source(row.get("data_source")) or self._names[part], row=row)


def _checked_batches(source: Source, needs_labels: bool) -> Iterator[pa.RecordBatch]:
    for block in source.read(STEP_COLUMNS):
        counts, keys, false_steps = [], [], []
        for number, stored in zip(block.numbers, unpack(block.rows), strict=True):
            try:
                row = _named(as_row(stored))
                prompt, solutions = _solutions(row)
                if needs_labels and not all(solution.labels for solution in solutions):
                    raise BadRow("no step labels, only a solution, which `score` reads")
            except BadRow as fault:
                raise UserError(f"{source.place(number, block.is_table)}: {fault}.") from fault
            counts.append(len(solutions))
            keys.append(text_key(prompt))
            rated_false = "next_response" in row and solutions and not solutions[0].labels[-1]
            false_steps.append(_path_key(prompt, solutions[0].steps) if rated_false else None)
        yield pa.record_batch(
            {
                "solutions": pa.array(counts, pa.int64()),
                "prompt_key": pa.array(keys, pa.uint64()),
                "false_step": pa.array(false_steps, pa.uint64()),
                "row": block.rows,
            }
        )


def _named(row: Row) -> Row:
    return {_name(key): value for key, value in row.items()}


def _path_key(prompt: str, steps: list[str]) -> int:
    return text_key("\x1e".join([prompt, *steps]))


def _solutions(row: Row) -> tuple[str, list[LabelledSolution]]:
    labels: list[Any]
    if "completions" in row and "labels" in row:
        prompt = read_question(row.get("prompt"))[0]
        steps, labels = _steps(row["completions"]), [_label(label) for label in _list(row["labels"], "labels")]
        if len(steps) != len(labels) or not steps:
            raise BadRow(
                f"{len(steps)} steps and {len(labels)} labels; it needs at least one step, and a label for each"
            )
        return prompt, [LabelledSolution(prompt, steps, labels)]
    if isinstance(row.get("question"), dict) and isinstance(row.get("label"), dict):
        prompt = read_question(row["question"].get("problem"))[0]
        return prompt, list(_rated_paths(prompt, _list(row["label"].get("steps"), "label.steps")))
    if "next_response" in row and "rating" in row:
        prompt = read_question(row.get("instruction"))[0]
        label = True if row.get("is_human_response") else _rating(row["rating"])
        steps = _steps([*_list(row.get("responses"), "responses"), row["next_response"]])
        return prompt, [] if label is None else [LabelledSolution(prompt, steps, [True] * (len(steps) - 1) + [label])]
    if "modified_process" in row and "error_steps" in row:
        prompt = read_question(row.get("modified_question") or row.get("question"))[0]
        steps = _steps(_list(row["modified_process"], "modified_process"))
        labels = prmbench_labels(_list(row["error_steps"], "error_steps"), len(steps))
        return prompt, [LabelledSolution(prompt, steps, labels)]
    if is_math_shepherd(row):
        question, steps, labels = math_shepherd_steps(row["input"], row["label"])
        return question, [LabelledSolution(question, steps, labels)]
    if "steps" not in row and "response" not in row and (column := _conversation_column(row)):
        question, steps, labels = rlhflow_steps(_list(row[column], column))
        return question, [LabelledSolution(question, steps, labels)]
    if "steps" in row or "response" in row:
        prompt = read_question(row.get("problem") or row.get("question") or row.get("prompt"))[0]
        accuracy_of(row)
        if "steps" not in row:
            (response,) = _steps([row["response"]])
            return prompt, [LabelledSolution(prompt, find_steps(response).texts or [""], [])]
        steps = _steps(row["steps"])
        return prompt, [LabelledSolution(prompt, steps, _up_to_error(row.get("label"), len(steps)))]
    raise BadRow(
        f"no step labels among the columns {', '.join(list(row)[:30])}. "
        "It needs prompt, completions and labels; PRM800K's question and label; ProcessBench's problem, steps and "
        "label; Math-Shepherd's input and label; RLHFlow's conversations; or PRMBench's modified_process and "
        "error_steps"
    )


def holds_steps(row: Row) -> bool:
    """Whether this is a row of ProcessBench, PRMBench, Math-Shepherd or RLHFlow."""
    row = _named(row)
    if {"problem", "steps", "label"} <= row.keys() or {"modified_process", "error_steps"} <= row.keys():
        return True
    column = _conversation_column(row)
    return is_math_shepherd(row) or bool(column and is_rlhflow(row[column]))


def _conversation_column(row: Row) -> str | None:
    return next((column for column in ("conversations", "messages") if row.get(column) is not None), None)


def accuracy_of(row: Row) -> float | None:
    """Return the accuracy of a solution's final answer, if its row gives one."""
    value = row.get("acc", row.get("final_answer_correct"))
    if isinstance(value, str):  # a CSV cell
        value = parse_json(value.lower())
    if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
        raise BadRow(f"acc must be between 0 and 1, and is {preview(value)}")
    return None if value is None or row.get("status") == "no_ground_truth" else float(value)


def _up_to_error(label: Any, steps: int) -> list[bool]:
    label = parse_json(label) if isinstance(label, str) else label
    if not steps or (label is not None and (isinstance(label, bool) or label not in range(-1, steps))):
        raise BadRow(
            f"it needs steps, and as its label the first wrong one's index or -1; {steps} have {preview(label)}"
        )
    return [] if label is None else [True] * steps if label == -1 else [True] * int(label) + [False]


def _rated_paths(prompt: str, rated_steps: list[Any]) -> Iterator[LabelledSolution]:
    """Yield a PRM800K row's solutions: each rejected candidate after the steps before it, then the chosen path."""
    steps: list[str] = []
    labels: list[bool] = []
    covered = 0  # how much of the chosen path the solutions so far hold
    for step in rated_steps:
        if not isinstance(step, dict):
            raise BadRow(f"a step must be an object, and this is {preview(step)}")
        candidates = [_candidate(entry) for entry in _list(step.get("completions") or [], "completions")]
        chosen, human = step.get("chosen_completion"), step.get("human_completion")
        if chosen is not None and (not isinstance(chosen, int) or not 0 <= chosen < len(candidates)):
            raise BadRow(f"chosen_completion is {preview(chosen)}, among {len(candidates)} completions")
        for index, (text, label) in enumerate(candidates):
            if index != chosen and label is not None:
                covered = len(steps)
                yield LabelledSolution(prompt, [*steps, text], [*labels, label])
        if chosen is not None:
            text, label = candidates[chosen]
        elif human is not None:  # the rater wrote the step that the model should have
            text, label = human if isinstance(human, str) else _candidate(human)[0], True
        else:
            break
        if label is None:
            break
        steps.append(text)
        labels.append(label)
    if len(steps) > covered:
        yield LabelledSolution(prompt, steps, labels)


def _candidate(entry: Any) -> tuple[str, bool | None]:
    if not isinstance(entry, dict) or not isinstance(entry.get("text"), str):
        raise BadRow(f"a completion needs `text`, and this is {preview(entry)}")
    return entry["text"], _rating(entry.get("rating"))


def _rating(rating: Any) -> bool | None:
    if rating not in (-1, 0, 1, None):
        raise BadRow(f"a rating must be -1, 0, 1 or null, and this is {preview(rating)}")
    return None if rating is None else rating == 1


def _label(label: Any) -> bool | float:
    if label in ("+", "-"):
        return label == "+"
    if not isinstance(label, int | float) or not 0 <= label <= 1:
        raise BadRow(f"a label must be true or false, + or -, or a probability, and this is {preview(label)}")
    return bool(label) if label in (0, 1) else label


def _list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV cell
        value = parse_json(value)
    if not isinstance(value, list):
        raise BadRow(f"{column} must be a list, and is {preview(value)}")
    return value


def _steps(value: Any) -> list[str]:
    steps = _list(value, "completions")
    if not all(isinstance(step, str) for step in steps):
        raise BadRow(f"every step must be text, and these are {preview(steps)}")
    return steps
