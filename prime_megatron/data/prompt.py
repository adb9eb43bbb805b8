"""One problem, ready for the policy and the verifier."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str  # as rendered for the policy
    question: str  # without instruction or template
    data_source: str
    ground_truth: Any  # None when the row has none
    ability: str | None  # "math", "code" or None
    extra_info: dict[str, Any]
    row: int = 0  # its place among the rows in use, from 0
    prefill: str = ""  # the start of the answer, with which `text` ends
