"""The `<answer>` tags that some prompts ask for."""

import re

_ANSWER_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)


def tagged_answer(reply: str, start: int) -> str:
    """What the `<answer>` tag at `start` holds. Empty if it is left open."""
    tagged = _ANSWER_TAGS.match(reply, start)
    return tagged[1] if tagged else ""
