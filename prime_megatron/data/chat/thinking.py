"""Where a model's thinking starts and ends: one rule for the grader, tool calls and `sft`.

Thinking starts with `<think>`, in the turn or at the end of the text before it, and ends with the next `</think>`.
Outside thinking, a `</think>` also ends thinking whose start was not seen, and a tag that a program spells is text.

Grading processes import this module, so it needs only the standard library.
"""

import re

OPEN, CLOSE = "<think>", "</think>"
_PROGRAMS = (
    r"```[\w+#-]*[ \t]*\r?\n(?:(?!\n[ \t]*```|```\w*[ \t]*(?:\r?\n|\Z)).)*+\s*```(?!\w)",  # a closed fenced block
    r"`</?think>`",  # inline code
    r"<tool_call>\s*(?:\{|<function=)(?:(?![}>]\s*</tool_call>|<tool_call>\s*[{<]).)*+",  # Qwen's calls
    r'(?:<\|python_tag\|>|(?:\A|(?<=</think>))\s*\{\s*"(?:name|type)"\s*:).*',  # Llama's, which end the turn
)
_TAG_OR_PROGRAM = re.compile("|".join([OPEN, CLOSE, *_PROGRAMS]), re.DOTALL)


def opens_thinking(before: str) -> bool:
    """Whether the text before a turn opens its thinking, as the chat templates of QwQ and R1-Distill do."""
    return before.rstrip().endswith(OPEN)


def answer_start(turn: str, in_thinking: bool = False) -> int | None:
    """Return the index at which the turn's last thinking has ended: 0 if it has none, and None if it never ends."""
    start = position = 0
    while True:
        if in_thinking:
            closing = turn.find(CLOSE, position)
            if closing < 0:
                return None
            start = position = closing + len(CLOSE)
        found = _TAG_OR_PROGRAM.search(turn, position)
        if found is None:
            return start
        position, in_thinking = found.end(), found[0] == OPEN
        if found[0] == CLOSE:
            start = position


def answer_text(turn: str, in_thinking: bool = False) -> str:
    """Return what follows the turn's thinking, which is empty if the thinking never ends."""
    start = answer_start(turn, in_thinking)
    return "" if start is None else turn[start:]
