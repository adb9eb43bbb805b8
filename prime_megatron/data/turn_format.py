"""The tokens of a response's turns and of the replies between them, the same in rollouts and in `sft`.

Earlier turns are never rendered again, since a template may rewrite them. It is asked only what it puts around a reply.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from prime_megatron.data.chat.messages import Message, Messages, is_trained
from prime_megatron.data.chat.template import (
    MARK,
    QUESTION,
    call_form,
    chat_template,
    python_call,
    render_after_question,
    unwritten_parts,
    with_short_ids,
)
from prime_megatron.data.chat.writer import TurnWriter
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.tool_calls import PYTHON_NAMES, Call, code_block, find_calls
from prime_megatron.data.transcript import Transcript
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.rollout import RolloutConfig

_USE_CODE_BLOCKS = "Set rollout.tool_format=code_block, and ask for fenced Python blocks in data.math_instruction"


class Sender(NamedTuple):
    """Who sends a reply, as the chat template is told: its message without the text."""

    role: str
    tool_call_id: str | None = None
    name: str | None = None

    def says(self, text: str) -> Message:
        return {key: value for key, value in self._asdict().items() if value} | {"content": text}


class TurnFormat:
    """Encodes an environment's replies for a rollout, and whole demonstrations for `sft`, under one chat template."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, rollout: RolloutConfig) -> None:
        self._tokenizer, self._data, self._stop, self._python = tokenizer, data, rollout.stop, rollout.has_python_tool
        self._template, self.writer = chat_template(tokenizer, data), TurnWriter(tokenizer, data)
        self._frame = lru_cache(64)(self._render_frame)
        takes_tools = "tools" in str(self._template)
        if self._python and rollout.tool_format == "chat_template" and not takes_tools:
            raise UserError(
                "rollout.tool_format is chat_template, but no chat template that takes tools is in use. "
                + _USE_CODE_BLOCKS
            )
        self.code_blocks = self._python and (rollout.tool_format == "code_block" or not takes_tools)
        """Whether a turn ends where a fenced Python block does."""
        declares_tools = bool(environment_traits(rollout).tools)
        if declares_tools and "tools" in unwritten_parts([QUESTION], True, tokenizer, data):
            raise UserError(
                f"The model would not see the tools of {rollout.environment}, since no chat template that takes tools "
                "is in use. Set data.chat_template_file, or describe them in data.system_prompt and rename `tools`"
            )
        usual_role = "tool" if self._python or declares_tools else "user"
        self.role = usual_role if rollout.reply_role == "auto" else rollout.reply_role
        self._tool_role = "user" if rollout.has_environment and rollout.reply_role == "user" else "tool"
        if self._template and rollout.has_environment and not self.code_blocks:
            self._check_template()

    def _check_template(self) -> None:
        """Refuse a template whose calls would never run, or that has no place for replies, before any is made."""
        if self._python and call_form(self._tokenizer, self._data):
            written = self.writer.write(python_call(MARK), "")
            if [Call(code.strip(), problem) for code, problem in find_calls(written, False)] != [Call(MARK)]:
                raise UserError(
                    f"The chat template writes tool calls in a form that the Python tool does not read, "
                    f"{written.replace(MARK, 'print(1)')!r:.200}. {_USE_CODE_BLOCKS}"
                )
        try:
            self._frame((Sender(self.role),))
        except UserError as error:
            advice = f"{_USE_CODE_BLOCKS}; or set" if self._python else "Set"
            raise UserError(f"{error}\n{advice} rollout.reply_role, or data.chat_template_file") from error

    def reply_ids(self, last_token: int, replies: Sequence[str], senders: Sequence[Sender] = ()) -> list[int]:
        """Return what follows a turn. Replies are messages after an end token, and otherwise part of the text."""
        tokenizer, usual = self._tokenizer, Sender("tool" if self.code_blocks else self.role)
        senders = tuple(senders) or (usual,) * len(replies)
        if self._replies_are_messages(last_token, senders):
            return self._as_messages(replies, senders, last_token in tokenizer.stop_ids)
        if not self._python:
            return tokenizer.encode_plain("".join(replies))
        line_break = "" if tokenizer.decode([last_token]).endswith("\n") else "\n"
        return tokenizer.encode_plain(line_break + "".join(f"```output\n{reply}\n```\n" for reply in replies))

    def _replies_are_messages(self, last_token: int, senders: Sequence[Sender]) -> bool:
        if not self._template or (self.code_blocks and {sender.role for sender in senders} == {"tool"}):
            return False
        return self._python or last_token in self._tokenizer.stop_ids

    def transcript(self, messages: Messages, end_token: int, prompt: str = "", is_code: bool = False) -> Transcript:
        """Return the tokens that a rollout would have after `prompt`, had the model written the assistant's messages.

        The first and the last message are to be trained on. Any between them that are not count as replies.
        The last block of a problem that `is_code` is its answer, and no call.
        """
        ids: list[int] = []
        unlearned: list[tuple[int, int]] = []
        before: str | None = prompt  # None in the middle of a message
        exchanges = list(_exchanges(self._as_in_rollouts(messages)))
        for number, (message, replies) in enumerate(exchanges, 1):
            start, is_last = len(ids), number == len(exchanges)
            if is_last:
                is_call = not is_code and _ends_with_block(message["content"])
            else:
                is_call = "```" in message["content"] and [reply["role"] for reply in replies[:1]] == ["tool"]
            ids += self._turn_ids(message, before, end_token, self.code_blocks and is_call, is_last)
            if is_trained(message):
                start = len(ids)
            if not is_last:
                senders = [self._sender(reply) for reply in replies]
                is_new_message = self._replies_are_messages(ids[-1], senders)
                reply_ids = self.reply_ids(ids[-1], [reply["content"] for reply in replies], senders)
                before = self._tokenizer.decode(reply_ids) if is_new_message else None
                ids += reply_ids
            if unlearned and unlearned[-1][1] == start:
                start = unlearned.pop()[0]
            if start < len(ids):
                unlearned.append((start, len(ids)))
        return Transcript(ids, unlearned)

    def _as_in_rollouts(self, messages: Messages) -> Messages:
        if self.code_blocks:
            return _with_code_blocks(messages)
        has_calls = self._template and any("tool_calls" in each or each["role"] == "tool" for each in messages)
        form = call_form(self._tokenizer, self._data) if has_calls else None
        return with_short_ids(messages) if form and form.short_ids else messages

    def _sender(self, reply: Message) -> Sender:
        if reply["role"] != "tool" or self.code_blocks:
            return Sender(reply["role"])
        if self._python:  # its replies have neither ids nor names
            return Sender(self.role)
        return Sender(self._tool_role, reply.get("tool_call_id"), reply.get("name"))

    def _turn_ids(self, message: Message, before: str | None, end_token: int, stops: bool, is_last: bool) -> list[int]:
        """Encode a turn. It has no end token if it `stops` at a code fence, or at a stop string before a reply."""
        content = message["content"].rstrip()
        if before is None:
            text = self.writer.continuation(message)
        else:
            text = self.writer.write(message, before, is_last or not content.endswith(tuple(self._stop)))
        frame = self.writer.frame
        said = text.removesuffix(frame.last_words if frame else "").rstrip()
        if stops or (not is_last and said.endswith(tuple(self._stop))):
            return self._encode(said)
        ids = self._encode(text)
        if ids and ids[-1] in self._tokenizer.stop_ids:
            return ids
        # A base model does not stop at its template's end token, so it learns its own in that place.
        return [*ids, frame.end_token if frame and frame.end_token in self._tokenizer.stop_ids else end_token]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, continues=bool(self._template))

    def _as_messages(self, replies: Sequence[str], senders: tuple[Sender, ...], ended: bool) -> list[int]:
        tokenizer, (opening, *closings) = self._tokenizer, self._frame(senders)
        ids = self._encode(opening)
        if ended:  # the model has written its own end token
            frame = self.writer.frame
            ends = tokenizer.stop_ids | {frame.end_token if frame else None}
            end = next((at for at, token in enumerate(ids) if token in ends), None)
            said = tokenizer.decode(self._encode(frame.last_words)).strip() if frame else ""
            if end is not None and tokenizer.decode(ids[:end]).strip() in ("", said):
                ids = ids[end + 1 :]
        for reply, sender, closing in zip(replies, senders, closings, strict=True):
            ids += tokenizer.encode_plain(self._as_shown(reply, sender), continues=True) + self._encode(closing)
        return ids

    def _as_shown(self, reply: str, sender: Sender) -> str:
        """Return a reply's text as the template shows it, which may be trimmed, or quoted as JSON."""
        (opening, closing), text = self._frame((sender,)), self._after_a_turn([sender.says(reply)])
        if text.startswith(opening) and text.endswith(closing):
            return text[len(opening) : len(text) - len(closing)]
        return reply

    def _render_frame(self, senders: tuple[Sender, ...]) -> list[str]:
        """Return the text before, between and after replies."""
        parts = self._after_a_turn([sender.says(MARK) for sender in senders]).split(MARK)
        if len(parts) != len(senders) + 1:
            roles = ", ".join(sender.role for sender in senders)
            raise UserError(f"The chat template leaves out a message with the role {roles} after the assistant's")
        return parts

    def _after_a_turn(self, replies: Messages) -> str:
        turn = {"role": "assistant", "content": MARK}
        return render_after_question([turn, *replies], self._tokenizer, self._data, True).partition(MARK)[2]


def _ends_with_block(text: str) -> bool:
    return text.rstrip().endswith("```") and code_block(text) is not None


def _exchanges(messages: Messages) -> Iterator[tuple[Message, Messages]]:
    """Yield each of the assistant's messages with the others that follow it."""
    starts = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _with_code_blocks(messages: Messages) -> Messages:
    """Write each of `tool_calls` as a fenced block. A block ends its turn, so its result comes before the next one."""
    changed: Messages = []
    for message, replies in _exchanges(messages):
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        for call in message.get("tool_calls", []):
            name, code = call["function"]["name"], call["function"]["arguments"].get("code")
            if name not in PYTHON_NAMES or not isinstance(code, str):
                raise UserError(
                    f"Python is called with fenced blocks here, and a call of {name!r:.80} cannot be written as one. "
                    "It takes the function `python`, with the argument `code`"
                )
            said = plain["content"].rstrip()
            changed.append(plain | {"content": f"{said}\n\n```python\n{code.rstrip()}\n```".lstrip("\n")})
            plain = {key: message[key] for key in message.keys() & {"role", "weight"}} | {"content": ""}
            results = [reply for reply in replies if reply["role"] == "tool"]
            if own := [each for each in results if each.get("tool_call_id", "") == call.get("id")] or results:
                changed.append(replies.pop(replies.index(own[0])))
        changed += replies if "tool_calls" in message else [message, *replies]
    return changed
