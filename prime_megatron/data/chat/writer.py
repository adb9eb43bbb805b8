"""An assistant's message as the text that the model would have generated for it.

The chat template renders the message as the last of a conversation, where no template strips it, and the turn is what
lies between the header and the closing that it gives any message. Thinking is fitted to what the prompt has opened.
"""

import re
from functools import cached_property
from typing import NamedTuple

from prime_megatron.data.chat.messages import Message
from prime_megatron.data.chat.template import MARK, call_form, chat_template, python_call, render_after_question
from prime_megatron.data.chat.thinking import CLOSE, OPEN, answer_start, opens_thinking
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig

_TAGS_AT_THE_END = re.compile(rf"(?:{OPEN}\s*)?(?:{CLOSE}\s*)?\Z")
_EMPTY_THOUGHT = re.compile(rf"\A\s*(?:{OPEN}\s*)?{CLOSE}\s*")
# Templates cut a message at these tags, even where a program spells them, so they get to see others.
_HIDDEN_TAGS = {OPEN: f"OPEN{MARK}", CLOSE: f"CLOSE{MARK}"}


class Frame(NamedTuple):
    """What the template puts around an assistant's message."""

    header: str
    closing: str
    last_words: str = ""
    """The part of the closing before its end token, which the model writes too."""
    end_token: int | None = None
    """The special token with which the closing ends a message. A base model may not have it among its stop tokens."""


class TurnWriter:
    """Writes an assistant's messages as turns, with the chat template in use."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig) -> None:
        self._tokenizer, self._data = tokenizer, data
        self.omissions: set[str] = set()
        """What has been left out of messages so far, and why."""

    @cached_property
    def frame(self) -> Frame | None:
        """The template's frame around a message. None without a template, or if it omits the assistant's messages."""
        if not chat_template(self._tokenizer, self._data):
            return None
        before, found, closing = self._render({"role": "assistant", "content": MARK}).partition(MARK)
        if not found:
            return None
        asking = _TAGS_AT_THE_END.sub("", render_after_question([], self._tokenizer, self._data, True))
        header = asking if before.startswith(asking) else _TAGS_AT_THE_END.sub("", before)
        ids, starts = self._tokenizer.encode_with_starts(closing)
        end = next((at for at, token in enumerate(ids) if self._tokenizer.is_control(token)), None)
        if end is None:
            return Frame(header, closing)
        if ids[end] not in self._tokenizer.stop_ids and not self._tokenizer.stop_ids.isdisjoint(ids[end + 1 : end + 2]):
            end += 1  # one token closes the answer, and the next the message
        return Frame(header, closing, closing[: starts[end]], ids[end])

    def write(self, message: Message, before: str, is_whole: bool = True) -> str:
        """Return the turn that begins a message, after the text `before`, and without its end token.

        A turn that is not `is_whole` stops in the middle of its message, and may leave its thinking open.
        """
        thought, content = message.get("reasoning_content", ""), message["content"]
        opened, start = opens_thinking(before), answer_start(content)
        if not thought and start and content[:start].count(CLOSE) == 1 and self._writes_reasoning:
            said_first, _, inside = content[:start].removesuffix(CLOSE).rpartition(OPEN)
            if not said_first.strip():
                thought, content = inside.strip("\n"), content[start:].lstrip("\n")
        elif thought and start and content.lstrip().startswith(OPEN):  # some servers give the thinking in both places
            thought = "" if thought.strip() in content[:start] else thought

        if before.rstrip().endswith(CLOSE):  # the prompt has turned thinking off
            if thought.strip() or _EMPTY_THOUGHT.sub("", content[: answer_start(content) or 0]):
                self.omissions.add("Thinking is left out, since the prompt closes it. See data.template_options.")
            return _EMPTY_THOUGHT.sub("", self._body(message, _after_thinking(content)))

        text = self._with_thought(message, thought, content)
        if not opened:
            return text
        if text.lstrip().startswith(OPEN):
            text = text.lstrip().removeprefix(OPEN)
            return text.removeprefix("\n") if before.endswith("\n") else text
        return f"\n{CLOSE}\n\n{text}" if is_whole and not answer_start(text) else text

    def continuation(self, message: Message) -> str:
        """Return a turn that goes on after a reply in the middle of a message, where the template has no say."""
        thought, calls = message.get("reasoning_content"), ""
        if "tool_calls" in message:
            calls = _EMPTY_THOUGHT.sub("", self._body(message, ""))
        return (_thinking(thought) if thought else "") + message["content"] + calls

    def _with_thought(self, message: Message, thought: str, content: str) -> str:
        if thought and self._writes_reasoning:
            return self._body(message, content, thought)
        text = self._body(message, content)
        if thought:
            return _thinking(thought) + _EMPTY_THOUGHT.sub("", text).lstrip("\n")
        if answer_start(content) != 0 and not _EMPTY_THOUGHT.match(content):  # the content has thinking of its own
            return _EMPTY_THOUGHT.sub("", text)
        return text

    def _body(self, message: Message, content: str, thought: str = "") -> str:
        """Render the message with this content and thought, and take the frame off."""
        kept, shown = "", {key: message[key] for key in message.keys() & {"role", "tool_calls"}}
        if "tool_calls" in message:
            kept, content = self._beside_calls(content)
        if self.frame is None:
            return content
        for tag, hidden in _HIDDEN_TAGS.items():
            content = content.replace(tag, hidden)
        text = self._render(shown | {"content": content} | _reasoning(thought))
        text = text.removeprefix(self.frame.header if text.startswith(self.frame.header) else self._call_header(text))
        if text.endswith(self.frame.closing):
            text = text.removesuffix(self.frame.closing) + self.frame.last_words
        else:
            text = text.rstrip()
        for tag, hidden in _HIDDEN_TAGS.items():
            text = text.replace(hidden, tag)
        return kept + text

    def _call_header(self, text: str) -> str:
        assert self.frame
        if not text.startswith(self.frame.header.rstrip()):
            raise UserError("The chat template starts this message differently from any that it asks the model for")
        return self.frame.header.rstrip()

    def _beside_calls(self, content: str) -> tuple[str, str]:
        """Split the content of a message with calls into what we write before the template's text, and the rest."""
        form = call_form(self._tokenizer, self._data) if self.frame else None
        if form is None:
            raise UserError(
                "An assistant message has tool_calls, and no chat template that writes them is in use. Set "
                "rollout.environment=python and rollout.tool_format=code_block to write calls of `python` as fenced "
                "blocks, or put the call into the message's content, as the model is to write it"
            )
        if form.no_content:
            return content, ""
        if MARK in self._render(python_call("1", MARK)):
            return "", content
        start = answer_start(content) or 0
        if content[start:].strip():
            self.omissions.add("Text beside a tool call is left out, since the chat template has no place for it.")
        return (f"{content[:start]}\n\n" if start else ""), ""

    @cached_property
    def _writes_reasoning(self) -> bool:
        message = {"role": "assistant", "content": "a"} | _reasoning(MARK)
        return self.frame is not None and MARK in self._render(message)

    def _render(self, message: Message) -> str:
        return render_after_question([message], self._tokenizer, self._data, False)


def _reasoning(thought: str) -> dict[str, str]:
    """Return a thought under each of the keys that templates look for."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought) if thought else {}


def _thinking(thought: str) -> str:
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n"


def _after_thinking(content: str) -> str:
    start = answer_start(content)
    return content[start:].lstrip("\n") if start else content
