"""The `<answer>` tags that some prompts ask for."""

import re

_ANSWER_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)


def tagged_answer(text: str, start: int) -> str:
    """Return what the `<answer>` tag at `start` holds, which is empty if the tag is left open."""
    tagged = _ANSWER_TAGS.match(text, start)
    return tagged[1] if tagged else ""
