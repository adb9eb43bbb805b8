"""Tools go into the prompt through real chat templates, and the calls that those templates write are read back."""

import json

import pytest

from prime_megatron import parse_tool_calls
from prime_megatron.config import load_config
from prime_megatron.data.chat.template import render_after_question
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tool_calls import TAGS
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.errors import UserError
from tests.chat import MODELS, chat_tokenizer, real_tokenizer

QUESTION = {"role": "user", "content": "Get me some tea."}
KINDS = {"item": "string", "code": "string", "count": "integer", "gift": "boolean", "sizes": "array"}
PROPERTIES = {name: {"type": kind, "description": "."} for name, kind in KINDS.items()}
ARGUMENTS = {"item": "green\ntea", "code": "12", "count": 2, "gift": True, "sizes": [1, 2]}


def tool(name, description="."):
    parameters = {"type": "object", "properties": PROPERTIES, "required": ["item"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    file = tmp_path_factory.mktemp("shop") / "shop.py"
    file.write_text(f"class Shop:\n    tools = {[tool('buy'), tool('sell')]}\n    def step(self, text): ...\n")
    return f"rollout.environment={file}:Shop"


def prompt_of(folder, tokenizer, config, **columns):
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": [QUESTION], **columns}))
    return PromptStream(Dataset.load([f"{folder}/rows.jsonl"], config.data), tokenizer, config.prompting, None).at(0)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "r1-distill"])
def test_the_tools_of_a_row_a_class_and_the_config_are_declared_and_their_calls_read(tmp_path, shop, model):
    tokenizer, own = real_tokenizer(tmp_path / "model", model), tool("sell", "The row's.")
    options = f"data.template_options={json.dumps({'tools': [tool('ask')]})}"
    config = load_config("quickstart", [shop, options, "data.max_prompt_length=9000"])
    tools = [own, tool("buy"), tool("ask")]
    expected = tokenizer.hf.apply_chat_template([QUESTION], tools=tools, tokenize=False, add_generation_prompt=True)
    assert prompt_of(tmp_path, tokenizer, config, tools=[own]).text == expected and "The row's." in expected

    calls = [{"type": "function", "function": {"name": name, "arguments": ARGUMENTS}} for name in ("buy", "ask")]
    written = render_after_question(
        [{"role": "assistant", "content": "", "tool_calls": calls}], tokenizer, config.prompting, False
    )
    text = tokenizer.decode(tokenizer.encode(written), TAGS)
    assert parse_tool_calls(text, tools) == [("buy", ARGUMENTS, None), ("ask", ARGUMENTS, None)]


def test_a_class_with_tools_replies_as_a_tool_and_needs_a_template_that_shows_them(tmp_path, shop):
    config, messages = load_config("quickstart", [shop]), "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = chat_tokenizer(tmp_path / "with", "{{ tools | tojson }}" + messages)
    assert TurnFormat(tokenizer, config.prompting, config.rollout).role == "tool"
    with pytest.raises(UserError, match="would not see the tools"):
        TurnFormat(chat_tokenizer(tmp_path / "without", messages), config.prompting, config.rollout)


def test_template_options_take_lists_and_mappings(tmp_path):
    tokenizer = chat_tokenizer(tmp_path / "model", "{{ rules | join('+') }} {{ user.name }} {{ user.limits[1] }}")
    options = "data.template_options={rules: [a, b], user: {name: c, limits: [1, 2.5]}}"
    assert prompt_of(tmp_path, tokenizer, load_config("quickstart", [options])).text == "a+b c 2.5"
    with pytest.raises(UserError, match="`tools` must be a list of schemas"):
        load_config("quickstart", ["data.template_options={tools: [buy]}"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No call, and [1, 2] is a list.", []),
        ('<think><tool_call>{"name": "buy", "arguments": {"item": "a"}}</tool_call></think>No.', []),
        ('{"name": "buy", "parameters": {"item": "a"}}', [("buy", {"item": "a"}, None)]),
        ('<tool_call>{"name": "buy", "arguments": "{\\"item\\": 1}"}</tool_call>', [("buy", {"item": 1}, None)]),
        ('<tool_call>{"name": "buy"}</tool_call>', [("buy", {}, "The call of buy lacks: item.")]),
        ('<tool_call>{"name": "rob"}</tool_call>', [("rob", {}, "There is no tool 'rob'. The tools are: buy.")]),
    ],
)
def test_what_counts_as_a_call(text, expected):
    assert parse_tool_calls(text, [tool("buy")]) == expected


@pytest.mark.parametrize(
    "text",
    [
        *(f"<tool_call>{call}</tool_call>" for call in ('{"name": "buy", "argu}', "7 ", '{"name": ["buy"]}')),
        '<tool_call>{"name": "buy", "arguments": [1]}',
        "<tool_call>" + "[" * 100_000,
        '[{"name": "buy", "arguments": {',
    ],
    ids=range(6),
)
def test_a_call_that_cannot_be_read_has_an_error_for_the_model(text):
    (call,) = parse_tool_calls(text)
    assert "cannot be read" in call.error
