"""The one rule for thinking, as the grader and the search for tool calls apply it."""

import json

import pytest

from prime_megatron.data.chat.thinking import answer_text
from prime_megatron.data.tool_calls import find_calls

SPELLS = "print('<think>', '</think>', '<tool_call>', '</tool_call>', '</parameter>', '```')"


def tagged(code):
    return f"<tool_call>\n{json.dumps({'name': 'python', 'arguments': {'code': code}})}\n</tool_call>"


def xml(name="python", **parameters):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


FORMS = {
    "tagged": tagged,
    "xml": lambda code: xml(code=code),
    "fenced": lambda code: f"```python\n{code}\n```",
    "python_tag": lambda code: f"<|python_tag|>{code}",
    "bare": lambda code: json.dumps({"name": "python", "parameters": {"code": code}}),
}


@pytest.mark.parametrize(
    ("turn", "in_thinking", "answer"),
    [
        ("6", False, "6"),
        ("6", True, ""),
        ("5?</think>6", True, "6"),
        ("5?</think>6", False, "6"),
        ("<think>5?</think>6", True, "6"),
        ("<think>5?</think>6<think>or", False, ""),
        ("<think>4?</think>5?</think>6", False, "6"),
        ("<think>```python\ncut off</think>\n```\n6\n```", False, "\n```\n6\n```"),
        ("```python\ncut off</think>```python\n6\n```", False, "```python\n6\n```"),
        ("```python\n5\n```\n</think>\n```\n6\n```", False, "\n```\n6\n```"),
        ("a</think>```\nx = '</think>'\n```", True, "```\nx = '</think>'\n```"),
        ("6, without a `<think>` tag", False, "6, without a `<think>` tag"),
    ],
)
def test_the_answer_follows_the_thinking(turn, in_thinking, answer):
    assert answer_text(turn, in_thinking) == answer


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("code", ["print(1)", SPELLS], ids=["plain", "spells tags"])
def test_a_call_runs_after_thinking_and_not_inside_it(form, code):
    def run(turn, in_thinking):
        return [call.problem or call.code.strip() for call in find_calls(turn, form == "fenced", in_thinking)]

    call, draft = FORMS[form](code), FORMS[form]("print(0)")
    assert run(call, False) == run(f"{draft}\n</think>\n\n{call}", True) == [code]
    assert run(f"<think>{draft}\n</think>{call}", False) == [code]
    assert run(draft, True) == run(f"<think>{draft}", False) == run(f"{draft}\n</think>No need.", True) == []


def test_an_xml_calls_other_parameters_stay_out_of_the_code():
    turn = xml(code="a", timeout=5) + "\n" + xml(timeout=5, code="b")
    assert find_calls(turn, False) == [("a\n", None), ("b\n", None)]
    assert "no tool 'ls'" in find_calls(xml("ls", path="/"), False)[0].problem
    assert "parameter code" in find_calls(xml(program="a"), False)[0].problem
