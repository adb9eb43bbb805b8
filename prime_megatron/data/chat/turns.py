"""A response's turns as text, for those who read them: the grader and the environment."""

from collections.abc import Collection
from typing import NamedTuple

from prime_megatron.data.chat.thinking import answer_start, opens_thinking
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.transcript import Transcript


class Turn(NamedTuple):
    text: str
    in_thinking: bool
    """Whether the turn starts inside thinking."""


def graded_turn(prompt: Prompt, transcript: Transcript, tokenizer: Tokenizer) -> Turn:
    """Return the last turn. If that is also the first, it begins with the prompt's prefill."""
    *earlier, last = read_turns(prompt.text, transcript, tokenizer, prefill=prompt.prefill)
    if earlier:
        return last
    return Turn(prompt.prefill + last.text, opens_thinking(prompt.text.removesuffix(prompt.prefill)))


def read_turns(
    prompt: str, transcript: Transcript, tokenizer: Tokenizer, shown: Collection[str] = (), prefill: str = ""
) -> list[Turn]:
    """Decode each turn, with the special tokens in `shown`. The prompt ends with `prefill`, the start of the answer.

    A later turn starts inside thinking if the reply before it opens that, or if a stop string interrupted the thinking
    of the turn before. An end token ends a message, and its thinking with it.
    """
    turns: list[Turn] = []
    interrupted = False
    for reply_ids, turn_ids in transcript.turns():
        if turns:
            in_thinking = opens_thinking(tokenizer.decode(reply_ids))
        else:
            in_thinking = answer_start(prefill, opens_thinking(prompt.removesuffix(prefill))) is None
        if interrupted and answer_start(*turns[-1]) is None:
            in_thinking = True
        turns.append(Turn(tokenizer.decode(turn_ids, shown), in_thinking))
        interrupted = tokenizer.stop_ids.isdisjoint(turn_ids[-1:])
    return turns
