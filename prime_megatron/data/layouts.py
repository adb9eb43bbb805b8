"""Which columns of a row mean what. Each row is judged by its own columns, so one file can mix layouts."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prime_megatron.data import answers
from prime_megatron.data import code_columns as code_columns
from prime_megatron.data.chat.messages import Messages, as_list, read_messages, read_tools
from prime_megatron.data.chat.prefill import read_prefill
from prime_megatron.data.code_tests import Tests, read_tests
from prime_megatron.data.questions import (
    PLACEHOLDER,
    cell_text,
    is_missing_from,
    question_like,
    read_history,
    read_question,
)
from prime_megatron.data.reprs import parse_nested
from prime_megatron.data.rows import Row, column_name
from prime_megatron.data.sources import UNREAD_COLUMNS
from prime_megatron.data.values import BadRow, preview
from prime_megatron.settings.data import Columns

Field = tuple[str, ...]  # a column, then keys inside it

CONVERSATIONS = ("messages", "conversations", "conversation")
_QUESTIONS = ("question", "problem", "prompt", "query", "messages", "description", *CONVERSATIONS[1:], "instruction")
_ANSWERS = ("final_answer", "answer", "ground_truth", "expected_answer", "gt", "target")
_CONTEST_TESTS = ("public_tests", "private_tests", "generated_tests")
_CODE_COLUMN = re.compile(r"(\w+_)?(tests|test_?cases?)|test_\w+|starter_code|entry_point|canonical_solution|fn_name")
_ABILITIES = {"math": "math", "maths": "math", "code": "code", "coding": "code"}


class Problem(NamedTuple):
    question: str
    messages: Messages | None = None  # a prompt that its file has already worded: it gets no instruction
    ground_truth: Any = None
    ability: str | None = None
    data_source: str | None = None
    interface: str = ""  # how the tests call a program
    system: str = ""  # from a column of its own
    tools: Sequence[dict[str, Any]] = ()  # JSON schemas, for the chat template
    left_out: Sequence[str] = ()  # columns that look like part of the question
    prefill: str = ""  # the start of the assistant's answer, which follows the messages

    @property
    def preamble(self) -> str:
        """The system text, the tools and the prefill as one text, for hashing. Empty if there are none."""
        if not (self.system or self.tools):
            return self.prefill
        return json.dumps([self.system, self.tools], sort_keys=True, default=str) + self.prefill


@dataclass(frozen=True)
class DatasetLayout:
    name: str
    question: Field
    answer: tuple[Field, ...]  # the arguments of `truth`
    truth: Callable[..., Any]
    is_code: bool
    explains_script: bool  # the question may not say what a test script calls
    has_code_columns: bool
    data_source: Field
    ability: Field
    starter_code: Field
    extra_info: Field
    wording: tuple[str | Field, ...]  # text and columns, if the question is made of several
    is_alpaca: bool  # an instruction as the model is to get it, which needs none of ours
    history: Field
    system: Field
    tools: Field
    question_like: tuple[str, ...]  # unread columns that may hold a part of the question

    @property
    def is_one_column(self) -> bool:
        """Whether the question's column says all there is to know about a row's prompt."""
        return not (self.wording or self.is_alpaca or self.system or self.tools or self.question_like)

    def asked(self, row: Row) -> Any:
        """Return the question as the file has it: text, or messages that are not checked yet."""
        asked = as_list(value_at(row, self.question))
        if self.wording:
            asked = "".join(part if isinstance(part, str) else cell_text(value_at(row, part)) for part in self.wording)
        if self.is_alpaca and isinstance(asked, str):
            return [*read_history(value_at(row, self.history)), {"role": "user", "content": read_question(asked)[0]}]
        return asked

    def read(self, row: Row, asked: Any = None) -> Problem:
        """Read a row as a problem. If `asked` is given, it replaces the row's question."""
        asked, last = self.asked(row) if asked is None else asked, None
        if isinstance(asked, list):
            asked = read_messages(asked)
            last = asked.pop() if asked and asked[-1]["role"] == "assistant" else None
        question, messages = read_question(asked)
        truth, tests = self.read_answer(*[value_at(row, field) for field in self.answer])
        ability = read_ability(value_at(row, self.ability))
        if self.is_code or tests is not None:
            ability = ability or "code"
        elif messages is None and isinstance(truth, str):
            ability = ability or "math"
        interface = _interface(tests, value_at(row, self.starter_code), question, self.explains_script) if tests else ""
        problem = Problem(question, messages, truth, ability, read_source(value_at(row, self.data_source)), interface)
        if last:
            is_conversation = column_name(self.question[-1]) in CONVERSATIONS
            problem = problem._replace(prefill=read_prefill(last, truth, is_conversation))
        return problem if self.is_one_column else self._with_other_columns(problem, row)

    def _with_other_columns(self, problem: Problem, row: Row) -> Problem:
        system, tools = value_at(row, self.system), read_tools(value_at(row, self.tools))
        prompt = "\n".join(message["content"] for message in problem.messages or ()) or problem.question
        left_out = [column for column in self.question_like if is_missing_from(prompt, row[column])]
        if tools is None and is_missing_from(prompt, value_at(row, self.tools)):
            left_out.append(self.tools[0])
        if not isinstance(system, str) and is_missing_from(prompt, system):
            left_out.append(self.system[0])
        system = system.replace("\r\n", "\n") if isinstance(system, str) and system.strip() else ""
        return problem._replace(system=system, tools=tools or (), left_out=left_out)

    def read_answer(self, *values: Any) -> tuple[Any, Tests | None]:
        """Return the ground truth, and a code problem's tests. Those are empty if it should have some and has none."""
        truth = self.truth(*values) if values else None
        tests = read_tests(truth)
        return None if tests == {} else truth, tests

    def read_extra_info(self, row: Row) -> dict[str, Any]:
        """Return the `extra_info` column, or else the columns that have no other use."""
        if not self.extra_info:
            fields = (self.question, *self.answer, self.data_source, self.ability)
            used = {field[0] for field in fields if len(field) == 1}.union(UNREAD_COLUMNS)
            return {key: value for key, value in row.items() if key not in used}
        extra = value_at(row, self.extra_info)
        if isinstance(extra, str) and extra.startswith("{"):
            try:
                return parse_nested(extra)
            except BadRow:
                pass  # Training does not read it, so it is handed on as the text that it is.
        return extra if isinstance(extra, dict) else {} if extra is None else {"extra_info": extra}


def known_columns(columns: Columns) -> set[str]:
    named = [name for name in columns.model_dump().values() if name]
    configured = [column_name(column) for name in named for column in PLACEHOLDER.findall(name) or [name]]
    return {
        *_QUESTIONS,
        *_ANSWERS,
        "solution",
        "input_output",
        "test_list",
        "question_content",
        "test_code",
        "reward_model",
        "data_source",
        *configured,
    }


def layout_finder(columns: Columns) -> Callable[[tuple[str, ...]], DatasetLayout]:
    """Return a cached function from a row's column names to its layout."""
    return functools.lru_cache(1024)(functools.partial(_recognise, columns))


def _recognise(columns: Columns, headers: tuple[str, ...]) -> DatasetLayout:
    names = {column_name(header): header for header in reversed(headers)}
    if is_stepwise(headers) and not columns.question:
        raise BadRow("these are step-labelled solutions, which `train-prm` reads, and not prompts")

    find = functools.partial(_find, headers)
    wanted = {key: name for key, name in columns.model_dump(exclude={"response"}).items() if name}
    configured = {key: field for key, name in wanted.items() if (field := find(name))}
    wording = () if "question" in configured else _wording(columns.question or "", find)
    if wording:
        configured["question"] = next(part for part in wording if not isinstance(part, str))
    # One config serves files of several layouts, so an absent column is said, and is not an error by itself.
    absent = "".join(f"; there is no {wanted[key]!r} (data.columns.{key})" for key in wanted if key not in configured)

    name, questions, answer, truth = _by_columns(find)
    if "answer" in configured:
        name, answer, truth = "configured", (configured["answer"],), answers.final_answer
    question = configured.get("question") or find(*questions)
    if not question and (answer or find("output", "response", "completion")):
        question = find("input")
    if not question:
        raise BadRow(
            f"no question among the columns {', '.join(headers[:30]) or '(none)'}{absent}. "
            f"Name one of them {' or '.join(_QUESTIONS[:3])}, or set data.columns.question"
        )
    is_code, is_instruction = truth.__module__ == code_columns.__name__, question == find("instruction") and not wording
    is_alpaca = is_instruction and not answer and "output" in names
    if is_instruction and find("input") not in ((), *answer) and not is_code:
        wording = (question, "\n\n", find("input"))
    parts = [part for part in wording if not isinstance(part, str)] or [question]
    history = find("history") if is_alpaca else ()
    used = {field[0] for field in (*parts, *answer, history, find(columns.response or "")) if field}
    if is_alpaca or find(*CONVERSATIONS[1:]) == question:
        name = "Alpaca" if is_alpaca else "ShareGPT"
    answer_columns = ", ".join(".".join(field) for field in answer if field)
    return DatasetLayout(
        name=f"{name} ({' + '.join(map('.'.join, parts))} -> {answer_columns or 'no answer'}{absent})",
        question=question,
        answer=answer,
        truth=truth,
        is_code=is_code,
        explains_script=name in ("MBPP", "KodCode", "DeepCoder"),
        has_code_columns=any(_CODE_COLUMN.fullmatch(column) for column in names),
        data_source=configured.get("source") or find("data_source"),
        ability=configured.get("ability") or find("ability"),
        starter_code=find("starter_code"),
        extra_info=find("extra_info"),
        wording=wording,
        is_alpaca=is_alpaca,
        history=history,
        system=find("system", "system_prompt"),
        tools=find("tools"),
        question_like=tuple(
            names[each] for each in question_like(map(column_name, headers)) if names[each] not in used
        ),
    )


@functools.lru_cache(4096)
def _find(headers: tuple[str, ...], *candidates: str) -> Field:
    """Return the first of the candidates that is a column, or a key inside one."""
    names = {column_name(header): header for header in reversed(headers) if header}
    for candidate in candidates:
        if candidate and candidate in headers:
            return (candidate,)
        if column_name(candidate) in names:
            return (names[column_name(candidate)],)
        column, *keys = candidate.split(".")
        if keys and column_name(column) in names:
            return (names[column_name(column)], *keys)
    return ()


def _wording(text: str, find: Callable[..., Field]) -> tuple[str | Field, ...]:
    """Split text such as "{Body} {Question}" into its parts. Empty unless the file has all of its columns."""
    parts = [find(part) if at % 2 else part for at, part in enumerate(PLACEHOLDER.split(text))]
    return tuple(parts) if len(parts) > 1 and () not in parts else ()


def _by_columns(find: Callable[..., Field]) -> tuple[str, tuple[str, ...], tuple[Field, ...], Callable[..., Any]]:
    """Return the layout's name, the columns that may hold its question, its answer's fields, and their reader."""
    if truth := find("reward_model.ground_truth"):
        return "verl", ("prompt", *_QUESTIONS), (truth,), answers.as_given
    if find("test") and find("entry_point"):
        script = (find("test"), find("entry_point"), find("prompt"))
        return "LeetCode", ("query", "problem_description", *_QUESTIONS), script, code_columns.script_tests
    if groups := tuple(filter(None, map(find, _CONTEST_TESTS))):
        return "CodeContests", ("description", *_QUESTIONS), groups, code_columns.contest_tests
    if tests := find("input_output"):
        return "APPS or TACO", _QUESTIONS, (tests,), code_columns.paired_tests
    if tests := find("public_test_cases"):
        fields = (tests, find("private_test_cases"), find("metadata"))
        return "LiveCodeBench", ("question_content", *_QUESTIONS), fields, code_columns.livecodebench_tests
    if tests := find("test_list"):
        fields = (tests, find("test_imports"), find("test_setup_code"))
        return "MBPP", (*_QUESTIONS[:-1], "text"), fields, code_columns.listed_asserts
    if answer := find("final_answer"):
        return "OlympiadBench", _QUESTIONS, (answer,), answers.listed_answer
    if answer := find(*_ANSWERS):
        return "question and answer", _QUESTIONS, (answer,), answers.final_answer
    if tests := find("test_code", "test"):
        return "KodCode", _QUESTIONS, (tests,), code_columns.script_tests
    if tests := find("tests"):
        return "DeepCoder", _QUESTIONS, (tests, find("metadata")), code_columns.any_tests
    if solution := find("solution"):
        return "MATH", _QUESTIONS, (solution,), answers.solution_answer
    return "questions only", _QUESTIONS, (), answers.as_given


def is_stepwise(headers: tuple[str, ...]) -> bool:
    names = set(map(column_name, headers))
    return any(
        marks <= names for marks in ({"completions", "labels"}, {"labeler", "label"}, {"next_response", "rating"})
    )


def value_at(row: Row, field: Field) -> Any:
    if not field:
        return None
    value = row[field[0]]
    for key in field[1:]:
        if isinstance(value, str):  # an object in a CSV cell
            value = parse_nested(value)
        if value is None:
            return None
        if not isinstance(value, dict):
            raise BadRow(f"{field[0]!r} must be an object with {key!r}, and is {preview(value)}")
        value = value[key] if key in value else {column_name(k): v for k, v in value.items()}.get(column_name(key))
    return value


def column_value(row: Row, name: str) -> Any:
    """Return the value of a column, in any letter case, or None if there is none. A dot reaches into an object."""
    return value_at(row, _find(tuple(row), name))


def read_ability(value: Any) -> str | None:
    return _ABILITIES.get(value.strip().lower()) if isinstance(value, str) else None


def read_source(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _interface(tests: Tests, starter_code: Any, question: str, explains_script: bool) -> str:
    """Tell the model how the tests call its program, which APPS' questions leave unsaid."""
    if isinstance(starter_code, str) and starter_code.strip():
        starter_code = starter_code.strip()
        return "" if starter_code in question else f"Start from this code:\n```python\n{starter_code}\n```"
    if tests.get("fn_name"):
        return f"Write a function named `{tests['fn_name']}`."
    if tests.get("test"):
        return code_columns.script_interface(tests["test"], question) if explains_script else ""
    return "Read from standard input and write to standard output."
