"""A prompt that ends with the start of the assistant's answer, which the model then continues."""

import re
from typing import Any

from prime_megatron.data.chat.messages import Message
from prime_megatron.data.chat.thinking import CLOSE, OPEN, opens_thinking
from prime_megatron.data.values import BadRow

_FINAL_ANSWER = re.compile(r"\\boxed\{\s*[^\s}].*\}|^(####|Answer:)[ \t]*[-$\d]|</answer>", re.MULTILINE)


def read_prefill(message: Message, ground_truth: Any, is_conversation: bool) -> str:
    """Return the text of a prompt's last message, which is the assistant's.

    A finished answer would be trained on as if the model had found it. So unless the message says `prefix: true`, it is
    refused in a column that `is_conversation`, and wherever it states a final answer.
    """
    thought, text = message.get("reasoning_content"), message["content"].replace("\r\n", "\n")
    if "tool_calls" in message:
        raise BadRow("the prompt ends with the assistant's tool call, which needs its result")
    is_finished = is_conversation or _FINAL_ANSWER.search(text) or text.strip() == str(ground_truth).strip()
    if is_finished and message.get("prefix") is not True:
        raise BadRow(
            "the prompt ends with the assistant's message, which would give the answer away. `sft` reads such rows, "
            "and `data --sft` shows them. If it is only the start of an answer, give that message `prefix: true`"
        )
    if not thought:
        return text
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n{text}" if text else f"{OPEN}\n{thought.lstrip()}"


def fitted(prefill: str, before: str) -> str:
    """Return a prefill as it follows the text `before`: without its `<think>`, if that text has opened the thinking."""
    if not (prefill.lstrip().startswith(OPEN) and opens_thinking(before)):
        return prefill
    rest = prefill.lstrip().removeprefix(OPEN)
    return rest.removeprefix("\n") if before.endswith("\n") else rest
