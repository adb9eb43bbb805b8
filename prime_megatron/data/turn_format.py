"""The tokens between a model's turns, the same in rollouts and in `sft`.

Earlier turns are never rendered again, since a template may rewrite them. It is asked only what it puts around a reply.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, takewhile
from operator import eq
from typing import Any

from prime_megatron.config.data import DataConfig
from prime_megatron.config.rollout import RolloutConfig
from prime_megatron.data.stream import chat_template, render_chat
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.tool_calls import code_block
from prime_megatron.data.transcript import Transcript
from prime_megatron.errors import UserError

_MARK = "MARK5f3a9c"
_QUESTION = {"role": "user", "content": "?"}


class TurnFormat:
    def __init__(self, tokenizer: Tokenizer, data: DataConfig, rollout: RolloutConfig) -> None:
        self._tokenizer, self._data, self._stop, self._python = tokenizer, data, rollout.stop, rollout.has_python_tool
        self._template = chat_template(tokenizer, data)
        self._frame = lru_cache(64)(self._render_frame)
        takes_tools = "tools" in str(self._template)
        if self._python and rollout.tool_format == "chat_template" and not takes_tools:
            raise UserError("rollout.tool_format is chat_template, but no chat template that takes tools is in use")
        self.code_blocks = self._python and (rollout.tool_format == "code_block" or not takes_tools)
        """Whether a turn ends where a fenced Python block does."""
        self.role = rollout.reply_role if rollout.reply_role != "auto" else "tool" if self._python else "user"
        if self._template and rollout.has_environment and not self.code_blocks:
            self._frame((self.role,))  # a template that has no place for replies is refused before any is made

    def reply_ids(self, last_token: int, replies: Sequence[str], roles: Sequence[str] = ()) -> list[int]:
        """What follows a turn. Replies are messages after an end token, and otherwise go straight into the text."""
        tokenizer, ended = self._tokenizer, last_token in self._tokenizer.stop_ids
        is_output_block = self.code_blocks and set(roles) <= {"tool"}
        if self._template and (ended or self._python) and not is_output_block:
            return self._as_messages(replies, tuple(roles) or (self.role,) * len(replies), ended)
        if not self._python:
            return tokenizer.encode_plain("".join(replies))
        line_break = "" if tokenizer.decode([last_token]).endswith("\n") else "\n"
        return tokenizer.encode_plain(line_break + "".join(f"```output\n{reply}\n```\n" for reply in replies))

    def transcript(self, messages: Sequence[dict[str, Any]], end_token: int) -> Transcript:
        """As a rollout would have made it. The first and the last message are the assistant's."""
        ids: list[int] = []
        replies = []
        for is_own, (*run,) in groupby(messages, lambda message: message["role"] == "assistant"):
            if is_own:
                for message in run:
                    ids += self._turn_ids(message, end_token, is_last=message is messages[-1])
            else:
                reply = self.reply_ids(ids[-1], [each["content"] for each in run], [each["role"] for each in run])
                replies.append((len(ids), len(ids) + len(reply)))
                ids += reply
        return Transcript(ids, replies)

    def _turn_ids(self, message: dict[str, Any], end_token: int, is_last: bool) -> list[int]:
        if message.get("tool_calls"):
            return self._call_ids(message, end_token)
        text = message["content"]
        stops = any(map(text.rstrip().endswith, self._stop)) or (self.code_blocks and code_block(text) is not None)
        if stops and not is_last:
            return self._tokenizer.encode(text.rstrip())
        return [*self._tokenizer.encode(text), end_token]

    def _call_ids(self, message: dict[str, Any], end_token: int) -> list[int]:
        if "tool_calls" not in str(self._template) or self.code_blocks:
            raise UserError(
                "An assistant message has tool_calls, and no chat template that writes them is in use. Put the call "
                "into the message's content, as the model is to write it"
            )
        before = render_chat([_QUESTION], self._tokenizer, self._data)
        whole = render_chat([_QUESTION, message], self._tokenizer, self._data, to_continue=False)
        shared = sum(1 for _ in takewhile(bool, map(eq, before, whole)))
        ids = self._tokenizer.encode(whole[shared:])
        ends = [at for at, token in enumerate(ids) if token in self._tokenizer.stop_ids]
        return ids[: ends[-1] + 1] if ends else [*ids, end_token]

    def _as_messages(self, replies: Sequence[str], roles: tuple[str, ...], ended: bool) -> list[int]:
        tokenizer, (opening, *closings) = self._tokenizer, self._frame(roles)
        ids = tokenizer.encode(opening)
        end = next((at for at, token in enumerate(ids) if token in tokenizer.stop_ids), None)
        if ended and end is not None and not tokenizer.decode(ids[:end]).strip():
            ids = ids[end + 1 :]  # the model has written its own
        for reply, role, closing in zip(replies, roles, closings, strict=True):
            ids += tokenizer.encode_plain(self._as_shown(reply, role)) + tokenizer.encode(closing)
        return ids

    def _as_shown(self, reply: str, role: str) -> str:
        """A template may trim a message, or quote it as JSON."""
        (opening, closing), text = self._frame((role,)), self._after_a_turn([(role, reply)])
        return (
            text[len(opening) : len(text) - len(closing)]
            if text.startswith(opening) and text.endswith(closing)
            else reply
        )

    def _render_frame(self, roles: tuple[str, ...]) -> list[str]:
        """The text before, between and after replies."""
        parts = self._after_a_turn([(role, _MARK) for role in roles]).split(_MARK)
        if len(parts) != len(roles) + 1:
            raise UserError(
                f"The chat template leaves out a message with the role {', '.join(roles)} after the assistant's. "
                "Set rollout.reply_role, or data.chat_template_file"
            )
        return parts

    def _after_a_turn(self, replies: list[tuple[str, str]]) -> str:
        messages = [{"role": role, "content": text} for role, text in [("assistant", _MARK), *replies]]
        return render_chat([_QUESTION, *messages], self._tokenizer, self._data).partition(_MARK)[2]
