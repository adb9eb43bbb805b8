"""Reasoning steps: where a response's steps end, and how a step PRM reads them, in training and in scoring alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.transcript import Transcript


@dataclass(frozen=True)
class Steps:
    ends: list[int]
    """The position of each step's last token."""
    texts: list[str]
    """Each step's text, without the blank line after it."""
    separators: list[int]
    """Tokens that hold a part of the first blank line after a step. Further ones get credit, as text does."""
    replies: dict[int, str] = field(default_factory=dict)
    """What an environment said before a step, by the step's number."""


def find_steps(pieces: Sequence[str], ends: Sequence[int] | None = None) -> Steps:
    """Split a response, given as each token's text. A step ends where a blank line is completed, and at the end.

    A blank step joins the one before it, or the first. `ends`, when given, replace that rule.
    """
    completing: list[int] = []
    separators, has_text = set(), False
    previous = -1  # the last token that had any text
    for index, piece in enumerate(pieces):
        has_text = has_text or bool(piece.strip())
        joins = previous >= 0 and piece.startswith("\n") and pieces[previous].endswith("\n")
        if joins or "\n\n" in piece:
            completing.append(index)
            separators |= {previous if joins else index, index} if has_text else set()
            has_text = bool(piece.rpartition("\n")[2].strip())
        previous = index if piece else previous
    if ends is None:
        ends = _join_blank_steps(pieces, sorted({*completing, len(pieces) - 1})) if pieces else []
    texts = ["".join(pieces[start + 1 : end + 1]) for start, end in pairwise([-1, *ends])]
    return Steps(list(ends), [strip_separator(text) for text in texts], sorted(separators))


def transcript_steps(transcript: Transcript, tokenizer: Tokenizer) -> Steps:
    """Split a response of several turns into steps. A turn's end ends a step. Only the model's tokens count."""
    steps, start = Steps([], [], []), 0
    for reply, turn in transcript.turns():
        found = find_steps(tokenizer.pieces(turn))
        if reply:
            steps.replies[len(steps.ends)] = tokenizer.decode(reply)
        steps.ends.extend(start + end for end in found.ends)
        steps.texts.extend(found.texts)
        # A turn's last token keeps its credit, so that ending one is learned.
        steps.separators.extend(start + at for at in found.separators if at < len(turn) - 1)
        start += len(turn)
    return steps


def strip_separator(text: str) -> str:
    body = text.rstrip()
    return body + re.split("[\r\n]", text[len(body) :], maxsplit=1)[0]


def _join_blank_steps(pieces: Sequence[str], candidates: list[int]) -> list[int]:
    ends: list[int] = []
    for start, end in pairwise([-1, *candidates]):
        if "".join(pieces[start + 1 : end + 1]).strip():
            ends.append(end)
        elif ends:
            ends[-1] = end
    return ends or candidates[-1:]


@dataclass(frozen=True)
class PrmInput:
    prompt: list[int]
    body: list[int]
    reads: list[int]
    """The position in `body` at which each step's score is read."""


def encode_steps(
    tokenizer: Tokenizer,
    prompt: list[int],
    steps: Sequence[str],
    separator: str,
    replies: Mapping[int, str] | None = None,
) -> PrmInput:
    """Tokenise each step and its separator apart, so that a score is always read at the same token."""
    marker = tokenizer.encode(separator)
    body: list[int] = []
    reads = []
    for number, step in enumerate(steps):
        context = tokenizer.encode_plain(replies[number]) if replies and number in replies else []
        body += context + tokenizer.encode(strip_separator(step)) + marker
        reads.append(len(body) - 1)
    return PrmInput(prompt, body, reads)
