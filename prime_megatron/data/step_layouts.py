"""The raw rows of Math-Shepherd, RLHFlow and PRMBench, each as a question, its steps and their labels."""

import re
from typing import Any

from prime_megatron.data.rows import Row
from prime_megatron.data.values import BadRow, preview

Labelled = tuple[str, list[str], list[bool]]
STEP_TAG = "ки"
# Where a question ends and its first step begins, from the surest sign to the weakest. The last match counts.
_FIRST_STEP = (r"(?<=\?)\s+", r"\n\s*\n", r"(?<=[.!$\]])\s+(?=\S)", r"\s+")


def math_shepherd_steps(text: Any, labelled: Any) -> Labelled:
    """Read a Math-Shepherd row: `text` has a tag after each step, and `labelled` has + or - in each tag's place."""
    if not isinstance(text, str) or not isinstance(labelled, str):
        raise BadRow("Math-Shepherd's input and label must both be text")
    *parts, _ = text.replace("\r\n", "\n").split(STEP_TAG)
    labelled, steps, labels, pending = labelled.replace("\r\n", "\n"), [], [], ""
    at = 0
    for part in parts:
        if not labelled.startswith(part, at):
            raise BadRow(f"label must be input with + or - for each {STEP_TAG}, and differs in {preview(part)}")
        at += len(part)
        if labelled.startswith(STEP_TAG, at):  # the letters of a word, and no tag
            pending += part + STEP_TAG
            at += len(STEP_TAG)
            continue
        if labelled[at : at + 1] not in ("+", "-"):
            raise BadRow(f"label has no + or - after {preview(part)}")
        steps.append((pending + part).strip())
        labels.append(labelled[at] == "+")
        pending, at = "", at + 1
    if not steps:
        raise BadRow(f"no step of input ends in {STEP_TAG}")
    question, steps[0] = _split_question(steps[0])
    return question, steps, labels


def is_rlhflow(messages: Any) -> bool:
    """Whether this is a conversation in which the assistant says only + or -."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return False
    replies = [message.get("content") for message in messages if message.get("role") == "assistant"]
    return bool(replies) and all(isinstance(reply, str) and reply.strip() in ("+", "-") for reply in replies)


def rlhflow_steps(messages: list[Any]) -> Labelled:
    """Read an RLHFlow row: each user's turn is a step, and the first one starts with the question."""
    if not is_rlhflow(messages):
        raise BadRow("in RLHFlow's conversations every assistant message must be + or -")
    turns = [message for message in messages if message.get("role") != "system"]
    steps = [message.get("content") for message in turns[::2]]
    in_turns = [message.get("role") for message in turns] == ["user", "assistant"] * (len(turns) // 2)
    if not in_turns or not all(isinstance(step, str) for step in steps):
        raise BadRow("in RLHFlow's conversations each user message must be text, and be followed by its label")
    question, steps[0] = _split_question(steps[0].strip())
    return question, steps, [message["content"].strip() == "+" for message in turns[1::2]]


def prmbench_labels(error_steps: list[Any], step_count: int) -> list[bool]:
    """Label each step of a PRMBench row. `error_steps` count from 1, and may not all lie past the last step."""
    is_valid = all(isinstance(number, int) and not isinstance(number, bool) and number > 0 for number in error_steps)
    if not step_count or not is_valid or min(error_steps, default=1) > step_count:
        raise BadRow(f"error_steps must count from 1 to the {step_count} steps, and is {preview(error_steps)}")
    return [number not in error_steps for number in range(1, step_count + 1)]


def is_math_shepherd(row: Row) -> bool:
    return isinstance(row.get("input"), str) and STEP_TAG in row["input"] and "label" in row


def _split_question(text: str) -> tuple[str, str]:
    """Guess where a question ends and its first step begins. A PRM reads both, so a wrong guess loses no text."""
    numbered = [match for match in re.finditer(r"\s*(?=[Ss]tep 1:)", text) if text[: match.start()].strip()]
    for matches in (numbered[:1], *(list(re.finditer(pattern, text)) for pattern in _FIRST_STEP)):
        if matches:
            return text[: matches[-1].start()], text[matches[-1].end() :]
    raise BadRow(f"the first step must follow the question, and this is only {preview(text)}")
