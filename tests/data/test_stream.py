import pytest

from prime_megatron.data.stream import PromptStream, render_question
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from tests.tiny import tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}{{ mood }}{{ '=' * add_generation_prompt }}"
)
TEN = [{"question": str(index), "answer": index} for index in range(10)]


@pytest.fixture
def tokenizer(tmp_path):
    hf = tiny_tokenizer()
    hf.chat_template = TEMPLATE
    hf.save_pretrained(tmp_path / "model")
    return Tokenizer(tmp_path / "model")


@pytest.fixture
def stream(load, tokenizer):
    def stream(rows, seed=None, **options):
        config = DataConfig(**{"math_instruction": "Box.", "code_instruction": "Code."} | options)
        return PromptStream(load(rows), tokenizer, config, seed)

    return stream


def order(stream, positions):
    return "".join(stream.at(position).question for position in positions)


def test_each_epoch_is_a_new_order_of_all_rows(stream):
    epochs = [order(stream(TEN, seed=1), range(start, start + 10)) for start in (0, 10, 20)]
    assert {"".join(sorted(epoch)) for epoch in epochs} == {"0123456789"}
    assert len({*epochs, order(stream(TEN, seed=2), range(10))}) == 4
    assert order(stream(TEN, seed=1), range(29, -1, -1)) == "".join(epochs)[::-1]


def test_file_order(stream):
    assert order(stream(TEN), range(12)) == order(stream(TEN, seed=1, shuffle=False), range(12)) == "012345678901"


RAW = {"question": "Q", "answer": 1}
CHAT = {"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]}
CALLED = {"question": "Q", "input_output": '{"inputs": [[1]], "outputs": [1], "fn_name": "f"}'}


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        (RAW, {}, "u:Q\n\nBox.|="),
        (RAW, {"math_instruction": ""}, "u:Q|="),
        (RAW, {"math_instruction": "Do {question} in {}"}, "u:Do Q in {}|="),
        (RAW, {"system_prompt": "Mine"}, "s:Mine|u:Q\n\nBox.|="),
        (RAW, {"chat_template": False}, "Q\n\nBox.\n"),
        (RAW, {"template_options": {"mood": "calm"}}, "u:Q\n\nBox.|calm="),
        ({"question": "Q Box."}, {}, "u:Q Box.|="),
        ({"question": "{{ 1 + 1 }}"}, {}, "u:{{ 1 + 1 }}\n\nBox.|="),
        (CHAT, {"system_prompt": "Mine"}, "s:S|u:Q|="),
        (CALLED, {}, "u:Q\n\nWrite a function named `f`.\n\nCode.|="),
        (
            CALLED | {"starter_code": "def f(x):"},
            {},
            "u:Q\n\nStart from this code:\n```python\ndef f(x):\n```\n\nCode.|=",
        ),
    ],
)
def test_what_the_policy_sees(stream, tokenizer, row, options, text):
    prompt = stream([row], **options).at(0)
    assert prompt.text == tokenizer.decode(prompt.token_ids) == text


def test_a_model_without_a_template(stream, tokenizer):
    tokenizer.hf.chat_template = None
    assert stream([CHAT]).at(0).text == "S\n\nQ\n"


def test_a_templates_refusal_is_a_users_error(stream, tokenizer):
    tokenizer.hf.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(UserError, match="roles system, user: No system role"):
        stream([CHAT]).notes()


def test_a_question_renders_as_its_row_does(stream, tokenizer):
    assert render_question("Q", tokenizer, DataConfig(math_instruction="Box.")) == stream([RAW]).at(0).text


def test_over_long_prompts_are_skipped_and_counted(stream):
    rows = [{"question": "x" * length} for length in (6, 7, 100_000)]
    prompts = stream(rows, math_instruction="", max_prompt_length=10)
    assert (len(prompts.at(0).token_ids), prompts.at(1), prompts.at(2)) == (10, None, None)
    assert prompts.notes() == ["Prompts longer than data.max_prompt_length (10 tokens) are skipped: 2 of 3."]
    assert stream(rows[:1]).notes() == []
    with pytest.raises(UserError, match=r"All 3 prompts are longer than .*\(9 tokens\).* line 1 has 10 tokens"):
        stream(rows, math_instruction="", max_prompt_length=9).notes()


def test_a_large_set_is_estimated_from_a_sample(stream):
    prompts = stream([{"question": "x" * (50 if index >= 3000 else 1)} for index in range(4000)], max_prompt_length=20)
    overlong, seen = prompts.count_overlong()
    assert seen == 500
    assert overlong / seen == pytest.approx(0.25, abs=0.05)
    assert "of 4,000, estimated from a sample" in prompts.notes()[0]
