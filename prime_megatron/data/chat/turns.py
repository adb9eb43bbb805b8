"""A response's turns as text, for those who read them: the grader and the environment."""

from collections.abc import Collection, Sequence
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
    """Decode each turn, with the special tokens in `shown`. The prompt ends with `prefill`, the start of the answer."""
    turns: list[Turn] = []
    for _ in range(len(transcript.replies) + 1):
        turns.append(read_next_turn(turns, prompt, transcript, tokenizer, shown, prefill))
    return turns


def read_next_turn(
    earlier: Sequence[Turn],
    prompt: str,
    transcript: Transcript,
    tokenizer: Tokenizer,
    shown: Collection[str] = (),
    prefill: str = "",
) -> Turn:
    """Decode the turn after the `earlier` ones, as `read_turns` does, without reading those again.

    A later turn starts inside thinking if the reply before it opens that, or if a stop string interrupted the thinking
    of the turn before. An end token ends a message, and its thinking with it.
    """
    reply_ids, turn_ids = transcript.turn(len(earlier))
    if earlier:
        interrupted = tokenizer.stop_ids.isdisjoint(transcript.turn(len(earlier) - 1)[1][-1:])
        goes_on_thinking = interrupted and answer_start(*earlier[-1]) is None
        in_thinking = goes_on_thinking or opens_thinking(tokenizer.decode(reply_ids))
    else:
        in_thinking = answer_start(prefill, opens_thinking(prompt.removesuffix(prefill))) is None
    return Turn(tokenizer.decode(turn_ids, shown), in_thinking)
