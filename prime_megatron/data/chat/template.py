"""The chat template in use: rendering messages with it, and finding out by trial what it writes."""

import functools
import hashlib
import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from prime_megatron.data.chat.messages import Message, Messages
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.rollout import PYTHON_TOOL

MODELS_TEMPLATE = "The model's chat template"
MAX_TEMPLATE_BYTES = 1 << 20
MARK = "MARK5f3a9c"
"""Stands in for a message's text, to show what a template puts around it."""
QUESTION = {"role": "user", "content": "ASKED5f3a9c"}
_MARKED_TOOL = json.loads(json.dumps(PYTHON_TOOL).replace('"python"', f'"tool{MARK}"'))
_ID_LENGTH = 9


class TemplateRefuses(UserError):
    """The template raised an error for these messages."""


class CallForm(NamedTuple):
    """What a template needs of a message with tool calls before it writes them."""

    no_content: bool
    """Whether the content must be null, as R1-Distill's template needs."""
    text_arguments: bool
    """Whether the arguments must be JSON text, as DeepSeek's templates need."""
    short_ids: bool
    """Whether each call and result needs an id of nine characters, as in Mistral's templates."""


def chat_template(tokenizer: Tokenizer, config: DataConfig) -> str | dict[str, str] | None:
    """Return the template in use, or a model's several named ones."""
    own = _read_template(config.chat_template_file) if config.chat_template_file else None
    return own or tokenizer.hf.chat_template if config.chat_template and not config.prompt_template else None


def with_tools(config: DataConfig, tools: Sequence[dict[str, Any]]) -> DataConfig:
    """Declare a row's or an environment's tools to the template, before the config's that have other names."""
    if not tools:
        return config
    names = {tool["function"]["name"] for tool in tools}
    of_the_run: Any = config.template_options.get("tools", [])
    declared = [*tools, *(tool for tool in of_the_run if tool["function"]["name"] not in names)]
    return config.model_copy(update={"template_options": config.template_options | {"tools": declared}})


def render_chat(messages: Messages, tokenizer: Tokenizer, config: DataConfig, to_continue: bool = True) -> str:
    if any("tool_calls" in message for message in messages) and (form := call_form(tokenizer, config)):
        messages = _in_form(messages, form)
    return _apply(messages, tokenizer, config, to_continue)


def render_after_question(messages: Messages, tokenizer: Tokenizer, config: DataConfig, to_continue: bool) -> str:
    """Return what the template writes after the text of a user's message that these follow."""
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        config = _for_tool_use(tokenizer, config)
    return render_chat([QUESTION, *messages], tokenizer, config, to_continue).rpartition(QUESTION["content"])[2]


def python_call(code: str, content: str = "") -> Message:
    call = {"type": "function", "function": {"name": "python", "arguments": {"code": code}}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def call_form(tokenizer: Tokenizer, config: DataConfig) -> CallForm | None:
    """Return the plainest form in which the template writes a call. None if it writes none."""
    config = _for_tool_use(tokenizer, config)
    for form in map(CallForm._make, product((False, True), repeat=3)):
        try:
            text = _apply(_in_form([QUESTION, python_call(MARK, "a")], form), tokenizer, config, False)
        except TemplateRefuses:
            continue
        if MARK in text and f"'{MARK}'" not in text:  # not as Python prints a dict
            return form
    return None


def with_short_ids(messages: Messages) -> Messages:
    """Give every call an id of nine characters, and every result that of its call: by its own id, or else in order."""
    waiting: list[tuple[str | None, str]] = []
    changed = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), _short_id(call.get("id"), (at, n, call))) for n, call in enumerate(calls)]
            calls = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            answered = next((at for at, (old, _) in enumerate(waiting) if old == given), 0)
            message = message | {"tool_call_id": waiting.pop(answered)[1] if waiting else _short_id(given, at)}
        changed.append(message)
    return changed


def unwritten_parts(messages: Messages, has_tools: bool, tokenizer: Tokenizer, config: DataConfig) -> list[str]:
    """Name the parts of a prompt that the model would never see."""
    calls = ["tool calls"] if any("tool_calls" in message for message in messages) else []
    if not chat_template(tokenizer, config):
        return ["tools", *calls] if has_tools else calls
    marked = [message | {"content": f"{MARK}{at}."} for at, message in enumerate(messages)]
    text = render_chat(marked, tokenizer, with_tools(config, [_MARKED_TOOL] if has_tools else []))
    roles = [each["role"] for each in marked if "tool_calls" not in each and each["content"] not in text]
    parts = [f"messages with the role {role}" for role in dict.fromkeys(roles)]
    if calls and not call_form(tokenizer, config):
        parts += calls
    return [*parts, "tools"] if has_tools and f"tool{MARK}" not in text else parts


def _for_tool_use(tokenizer: Tokenizer, config: DataConfig) -> DataConfig:
    """Declare a tool, if the model has several templates: only then does transformers take the one for tool use."""
    has_several = isinstance(chat_template(tokenizer, config), dict)
    return with_tools(config, [PYTHON_TOOL]) if has_several else config


def _short_id(given: str | None, other: object) -> str:
    if given and len(given) == _ID_LENGTH:
        return given
    return hashlib.sha256(repr(given or other).encode()).hexdigest()[:_ID_LENGTH]


def _in_form(messages: Messages, form: CallForm) -> Messages:
    changed = []
    for message in with_short_ids(messages) if form.short_ids else messages:
        if "tool_calls" in message and form.text_arguments:
            message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        if "tool_calls" in message and form.no_content:
            message = message | {"content": None}
        changed.append(message)
    return changed


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _apply(messages: Messages, tokenizer: Tokenizer, config: DataConfig, to_continue: bool) -> str:
    template = _read_template(config.chat_template_file) if config.chat_template_file else None
    try:
        return tokenizer.hf.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=to_continue,
            **config.template_options,
        )
    except (TemplateError, TypeError) as error:  # the latter where a template adds text to something else
        roles = ", ".join(message["role"] for message in messages)
        raise TemplateRefuses(
            f"{config.chat_template_file or MODELS_TEMPLATE} refuses a prompt with the roles {roles}: {error}"
        ) from error


@functools.cache
def _read_template(path: Path) -> str:
    try:
        if not 0 < path.expanduser().stat().st_size <= MAX_TEMPLATE_BYTES:
            raise UserError(f"data.chat_template_file: {path} is empty, or over {MAX_TEMPLATE_BYTES:,} bytes")
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template_file: cannot read {path} as UTF-8 text: {error}") from error
