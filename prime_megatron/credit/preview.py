"""A finished group as a source of credit sees it, before the rest of its step has been generated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.steps import Steps, transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.transcript import Transcript


@dataclass(frozen=True)
class GroupPreview:
    """Each list has an entry for each of the group's responses, equal to the one that the batch will have."""

    questions: list[str]
    responses: list[str]
    ground_truths: list[Any]
    extra_info: list[dict[str, Any]]
    steps: list[Steps]

    @classmethod
    def of(cls, prompt: Prompt, transcripts: Sequence[Transcript], tokenizer: Tokenizer) -> Self:
        return cls(
            questions=[prompt.question for _ in transcripts],
            responses=[tokenizer.decode(list(map(int, each.token_ids))) for each in transcripts],
            ground_truths=[prompt.ground_truth for _ in transcripts],
            extra_info=[dict(prompt.extra_info) for _ in transcripts],
            steps=[transcript_steps(each, tokenizer) for each in transcripts],
        )
