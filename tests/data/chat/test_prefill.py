"""Prompts that end with the start of the assistant's answer."""

import pytest

from prime_megatron.data.chat.thinking import answer_text
from prime_megatron.data.chat.turns import graded_turn, read_turns
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.transcript import Transcript
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from tests.chat import chat_tokenizer

PLAIN = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}A:"


def row(content, column="prompt", **more):
    return {
        column: [{"role": "user", "content": "Q"}, {"role": "assistant", "content": content, **more}],
        "answer": "7",
    }


@pytest.mark.parametrize(
    ("opening", "given", "ending", "in_thinking", "graded"),
    [
        ("", row("It is \\boxed{"), "It is \\boxed{", False, "It is \\boxed{7}"),
        ("", row("<think>\nFirst, "), "<think>\nFirst, ", True, ""),
        ("", row("", reasoning_content="First, "), "<think>\nFirst, ", True, ""),
        ("<think>\n", row("<think>\nFirst, "), "<think>\nFirst, ", True, ""),
        ("<think>\n", row("So ", reasoning_content="Hm."), "<think>\nHm.\n</think>\n\nSo ", False, "\n\nSo 7}"),
        (
            "",
            row("Not \\boxed{6}, but ", "messages", prefix=True),
            "Not \\boxed{6}, but ",
            False,
            "Not \\boxed{6}, but 7}",
        ),
    ],
)
def test_the_model_continues_it_and_the_grader_reads_both(load, tmp_path, opening, given, ending, in_thinking, graded):
    tokenizer = chat_tokenizer(tmp_path / "model", PLAIN + opening + "{{ '' }}")
    stream = PromptStream(load([given], "a.parquet"), tokenizer, DataConfig(), None)
    prompt, response = stream.at(0), Transcript(tokenizer.encode("7}<|im_end|>"))
    assert (prompt.question, tokenizer.decode_all(prompt.token_ids)) == ("Q", f"Q<|im_end|>A:{ending}")
    assert read_turns(prompt.text, response, tokenizer, prefill=prompt.prefill) == [("7}", in_thinking)]
    assert answer_text(*graded_turn(prompt, response, tokenizer)) == graded
    assert stream.with_question(prompt, "R").text == f"R<|im_end|>A:{ending}"


def test_two_starts_of_one_question_are_two_prompts(load):
    assert load([row("a"), row("b"), row("a")]).distinct_prompts == 2


@pytest.mark.parametrize("given", [row("7"), row("So \\boxed{7}."), row("3 + 4\n#### 7"), row("Seven.", "messages")])
def test_a_finished_answer_is_refused(load, given):
    with pytest.raises(UserError, match=r"line 1: .*answer away.*prefix: true"):
        load([given])
