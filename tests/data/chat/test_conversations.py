"""What `sft` trains on, as `data --sft` shows it, for rows as people have them and under real chat templates."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, normalizers

from prime_megatron.cli.data import main
from prime_megatron.cli.data_sft import describe_demonstrations
from prime_megatron.config import load_config
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.examples import ExampleEncoder
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from tests.chat import MODELS, chat_tokenizer, real_tokenizer

CASES = Path(__file__).with_name("conversations")
CHATML = """{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""
SUM = "14 and 6 make 20, and 3 more make 23."
POWER, TIDE = ("python", "code", "print(3**9)"), ("tide_height", "harbour", "Northport")
# For the first row of each file: what its prompt holds, and each trained turn's thought, text and call.
EXPECTED = {
    "alpaca": (["Add these numbers.\n\n14 and 9"], [("", "Their sum is 23.", None)]),
    "content-parts": (["What is 14 + 9?"], [("", "\\boxed{23}", None)]),
    "ends-with-call": (["What is 3**9?"], [("", "I will compute it.", POWER)]),
    "python-calls": (
        ["What is 3**9?"],
        [("Too large for mental arithmetic.", "", POWER), ("The program gave the value.", "\\boxed{19683}", None)],
    ),
    "reasoning-content": (["What is 14 + 9?"], [(SUM, "It is \\boxed{23}.", None)]),
    "sharegpt": (["Be brief.", "What is 14 + 9?"], [("", SUM + " \\boxed{23}", None)]),
    "system-column": (["Reply in French.", "What is 14 + 9?\n\nBox."], [("", "Cela fait 23.", None)]),
    "think-in-content": (["What is 14 + 9?"], [(SUM, "It is \\boxed{23}.", None)]),
    "tools-column": (["The tide at a harbour.", "at Northport?"], [("", "", TIDE), ("", "It is 3.1 metres.", None)]),
    "weight-zero": (["It is 1000.", "No, try again."], [("", "It is 23.", None)]),
}


def configured(*overrides):
    data = "data={val_files: [], max_prompt_length: 5000, max_response_length: 5000, math_instruction: Box.}"
    return load_config("quickstart", [data, *overrides])


def shown(file, tokenizer, *overrides):
    config = configured(*overrides)
    summary, notes = describe_demonstrations([str(file)], config.prompting, config.rollout, tokenizer)
    return summary["first_rows"], "\n".join(notes)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, **arguments):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return chat_tokenizer(tmp_path_factory.mktemp("chatml"), CHATML)


def as_the_model_writes(model, thought, text, call, after_tool):
    if call:
        name, key, value = call
        as_json = json.dumps({"name": name, "arguments": {key: value}})
        if model == "qwen3-coder":
            xml = f"<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>"
            text = f"{text}\n\n<tool_call>\n{xml}\n</tool_call>".lstrip()
        elif model == "r1-distill":
            text += f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
            text += f"```json\n{json.dumps({key: value})}\n```<｜tool▁call▁end｜>"
        elif model == "mistral-nemo":
            text = f'[TOOL_CALLS][{as_json[:-1]}, "id": "ID"}}]'
        elif model == "chatml":
            text += f"<tool_call>{as_json}</tool_call>"
        else:
            text = f"{text}\n<tool_call>\n{as_json}\n</tool_call>".lstrip()
    if model == "qwq" or (model == "r1-distill" and not after_tool):
        text = f"{thought}\n</think>\n\n{text}"
    elif thought or model == "qwen3":
        text = f"<think>\n{thought}\n</think>\n\n{text}"
    return text + (MODELS[model][2] if model in MODELS else "<|im_end|>")


@pytest.mark.parametrize("model", ["chatml", *MODELS])
def test_every_case_is_trained_as_the_model_would_write_it(tmp_path, chatml, model):
    tokenizer = chatml if model == "chatml" else real_tokenizer(tmp_path, model)
    assert {file.stem for file in CASES.iterdir()} == {f"sft-{case}" for case in EXPECTED}
    for case, (in_prompt, turns) in EXPECTED.items():
        rows, notes = shown(CASES / f"sft-{case}.jsonl", tokenizer)
        trained = [span[:-16] + 'ID"}]</s>' if span.endswith('"}]</s>') else span for span in rows[0]["trained"]]
        assert trained == [as_the_model_writes(model, *turn, at > 0) for at, turn in enumerate(turns)], case
        has_no_tools = (model, case) == ("r1-distill", "tools-column")
        assert all(text in rows[0]["prompt"] for text in in_prompt[has_no_tools:]), case
        assert ("does not see a row's tools" in notes) == has_no_tools
        assert ("Text beside a tool call" in notes) == ((model, case) == ("mistral-nemo", "ends-with-call"))
        assert [len(row["trained"]) for row in rows] == [len(turns)] * 3
        assert case != "alpaca" or "Box." not in rows[0]["prompt"]


def whole_text(file, tokenizer, *overrides):
    config = configured(*overrides)
    example = ExampleEncoder(tokenizer, config.prompting, config.rollout).encode(Demonstrations([file], config.data), 0)
    return tokenizer.decode_all([*example.prompt, *example.response.token_ids])


@pytest.mark.parametrize("model", ["qwen2.5", "qwen3", "qwen3-coder", "mistral-nemo"])
def test_where_a_template_rewrites_nothing_the_text_is_its_own(tmp_path, write, model):
    tokenizer, thought = (
        real_tokenizer(tmp_path / "model", model),
        {"reasoning_content": "Hm."} if model == "qwen3" else {},
    )
    calls = [call | {"id": f"abcdefgh{at}"} for at, call in enumerate(calling("f", x=[1, "é"]) + calling("g"))]
    messages = [say("user", "Q"), say("assistant", "", tool_calls=calls, **thought)]
    messages += [say("tool", text, tool_call_id=f"abcdefgh{at}") for at, text in enumerate("12")]
    messages += [say("assistant", "A", **thought)]
    tools = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"type": "object"}}}]
    expected = tokenizer.hf.apply_chat_template(messages, tools=tools, tokenize=False)
    assert whole_text(write([{"messages": messages, "tools": tools}]), tokenizer) == expected.removesuffix("\n")


def test_a_base_model_has_one_end_token_after_a_call(tmp_path, write):
    tokenizer = chat_tokenizer(tmp_path / "model", CHATML, eos="<|endoftext|>")
    messages = [
        say("user", "Q"),
        say("assistant", "", tool_calls=calling("f")),
        say("tool", "1"),
        say("assistant", "A"),
    ]
    expected = "</tool_call><|endoftext|>\n<|im_start|>tool\n1<|im_end|>\n<|im_start|>assistant\nA<|endoftext|>"
    assert whole_text(write([{"messages": messages}]), tokenizer).endswith(expected)


@pytest.mark.parametrize("closing", ["<|im_end|>", " done<|im_end|>", "<|endoftext|><|im_end|>"])
def test_what_a_template_closes_a_message_with_is_trained_once(tmp_path, write, closing):
    tokenizer = chat_tokenizer(tmp_path / "model", CHATML.replace("{% endfor %}<|im_end|>", "{% endfor %}" + closing))
    file = write([{"messages": [Q, A, Q, A]}])
    assert shown(file, tokenizer)[0][0]["trained"] == [f"A{closing}"] * 2
    assert whole_text(file, tokenizer) + "\n" == tokenizer.hf.apply_chat_template([Q, A, Q, A], tokenize=False)


@pytest.mark.parametrize("model", ["qwen3", "qwq", "r1-distill"])
def test_thinking_is_opened_once_and_a_program_may_spell_its_tags(tmp_path, write, model):
    tokenizer, program = real_tokenizer(tmp_path / "model", model), "```python\nprint('<think>', '</think>')\n```"
    replies = [
        say("assistant", program, reasoning="Hm."),
        say("assistant", f"Hm.\n</think>\n\n{program}"),
        say("assistant", f"<think>\nHm.\n</think>\n\n{program}", reasoning_content="Hm."),
    ]
    rows, _ = shown(write([{"messages": [say("user", "Q"), reply]} for reply in replies]), tokenizer)
    assert [row["trained"] for row in rows] == [[as_the_model_writes(model, "Hm.", program, None, False)]] * 3


def test_with_thinking_turned_off_none_is_trained(tmp_path):
    tokenizer, off = real_tokenizer(tmp_path, "qwen3"), "data.template_options.enable_thinking=false"
    for case in ("reasoning-content", "think-in-content"):
        (row, *_), notes = shown(CASES / f"sft-{case}.jsonl", tokenizer, off)
        assert row["prompt"].endswith("<think>\n\n</think>\n\n") and row["trained"] == ["It is \\boxed{23}.<|im_end|>"]
        assert "Thinking is left out" in notes
    assert "Thinking is left out" not in shown(CASES / "sft-alpaca.jsonl", tokenizer, off)[1]


CALL = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
Q, A = say("user", "Q"), say("assistant", "A")


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": [Q, A, Q, A | {"weight": 0}, Q, say("assistant", "B"), Q, A | {"loss": False}]}, ["A", "B"]),
        ({"messages": [say("assistant", "Hello."), Q, A, say("assistant", "B"), Q]}, ["A", "B"]),
        ({"messages": [Q, say("assistant", None, tool_calls=calling("f", x=1)), say("tool", {"y": 2})]}, [CALL]),
        ({"messages": [Q, say("assistant", None, function_call={"name": "f", "arguments": '{"x": 1}'})]}, [CALL]),
        ({"prompt": [Q, say("assistant", "B"), Q], "completion": [A]}, ["A"]),
        ({"prompt": "Q", "messages": [Q, A]}, ["A"]),
        ({"problem": "Q", "solution": "B", "messages": [Q, A]}, ["A"]),
        ({"messages": [Q, say("assistant", "B"), Q], "solution": "A"}, ["A"]),
        ({"input": [Q], "output": "A"}, ["A"]),
        ({"question": "Q", "reasoning_content": "Hm.", "response": "A"}, ["<think>\nHm.\n</think>\n\nA"]),
        (
            {"question": "Q", "response": "<think>Hm.</think><answer>A</answer>"},
            ["<think>Hm.</think><answer>A</answer>"],
        ),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["Q", "B"]]}, ["B", "A"]),
        ({"messages": str([Q, A])}, ["A"]),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q"},
                    {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
                    {"from": "observation", "value": "2"},
                    {"from": "gpt", "value": "A"},
                ]
            },
            [CALL, "A"],
        ),
        (
            {
                "messages": [
                    Q,
                    say(
                        "assistant",
                        [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "f", "input": {"x": 1}}],
                    ),
                    say("user", [{"type": "tool_result", "content": "2"}]),
                    A,
                ]
            },
            [f"<think>\nHm.\n</think>\n\n{CALL}", "A"],
        ),
    ],
)
def test_other_forms_of_rows(chatml, write, row, trained):
    assert shown(write([row]), chatml)[0][0]["trained"] == [f"{text}<|im_end|>" for text in trained]


def test_a_turn_of_weight_zero_is_read_and_not_learned(chatml, write):
    messages = [Q, A, Q, say("assistant", "B", weight=0), Q, A]
    expected = chatml.hf.apply_chat_template(messages, tokenize=False)
    assert whole_text(write([{"messages": messages}]), chatml) + "\n" == expected


def test_parquets_padding_is_not_learned_and_a_real_null_is(chatml, write):
    def row(name, **arguments):
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        return {"messages": [Q, say("assistant", "", tool_calls=calling(name, **arguments))], "tools": [tool]}

    rows = [row("f", x="a"), row("g", y="b"), {"messages": [Q, A | {"weight": 1}], "tools": None}]
    assert shown(write(rows, "a.parquet"), chatml)[0] == shown(write(rows), chatml)[0]
    assert '{"x": null}' in shown(write([row("f", x=None)]), chatml)[0][0]["trained"][0]


def test_naming_alpacas_columns_changes_nothing(chatml):
    named = "data.columns={question: instruction, response: output}"
    assert shown(CASES / "sft-alpaca.jsonl", chatml, named) == shown(CASES / "sft-alpaca.jsonl", chatml)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([Q, A | {"weight": 0}], "nothing to learn"),
        ([Q, A | {"weight": 0.5}], "must be 0 or 1"),
        ([say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), A], "only text"),
        ([Q, say("assistant", " ")], "must be text"),
        ([Q, say("assistant", "", tool_calls=[{"function": {"arguments": {}}}])], "needs a `name`"),
        ([Q, say("assistant", "", tool_calls=calling("f")), say("tool", "1"), A], "fenced blocks"),
    ],
)
def test_a_row_that_cannot_be_learned_is_named_before_training(chatml, write, messages, problem):
    config = configured("rollout={environment: python, tool_format: code_block}")
    with pytest.raises(UserError, match=f"line 5: .*{problem}"):
        rows = Demonstrations([write([{"messages": [Q, A]}] * 4 + [{"messages": messages}])], config.data)
        ExampleEncoder(chatml, config.prompting, config.rollout).check(rows)


def test_sentencepiece_gets_no_spaces_that_the_template_does_not_write(tmp_path, write):
    core = Core(models.BPE({piece: at for at, piece in enumerate(["▁", "\n", *"QAB:usertain"])}, []))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s> {% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    hf = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)
    hf.save_pretrained(tmp_path / "model")
    text = whole_text(write([{"messages": [Q, A, Q, say("assistant", "B")]}]), Tokenizer(tmp_path / "model"))
    assert [part.strip() for part in text.split("</s>")] == ["user:Q", "assistant:A", "user:Q", "assistant:B", ""]


def test_the_command_prints_json_and_text(tmp_path, capsys):
    chat_tokenizer(tmp_path / "model", CHATML)
    (tmp_path / "model/config.json").write_text("{}")
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"run": {"dir": "unused"}, "model": {"path": str(tmp_path / "model")}}))
    arguments = {"files": [str(CASES / "sft-content-parts.jsonl")], "sft": True}
    main(Namespace(**arguments, config=str(config), json=True))
    assert json.loads(capsys.readouterr().out)["first_rows"][1] == {
        "prompt": "<|im_start|>user\nWhat is 6 times 7?<|im_end|>\n<|im_start|>assistant\n",
        "trained": ["\\boxed{42}<|im_end|>"],
    }
    main(Namespace(**arguments, config=str(config), json=False))
    assert "\ntrained       \\boxed{42}<|im_end|>\n" in capsys.readouterr().out
    with pytest.raises(UserError, match="needs --config"):
        main(Namespace(**arguments, config=None, json=False))
