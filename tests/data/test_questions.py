"""The columns beside a question that belong to its prompt, or look as if they did."""

import pytest

from prime_megatron.config import load_config
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.stream import PromptStream
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from tests.chat import chat_tokenizer


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"Body": "Ann has 3 pears.", "Type": "Sum"}, "Body"),
        ({"choices": {"label": ["A", "B"], "text": ["one", "two"]}, "context": ""}, "choices"),
        ({"A": "one", "B": "two", "C": "six", "Option 4": "ten"}, "A, B, C, Option 4"),
        ({"instruction": "Use metres.", "tools": ["ruler"]}, "instruction, tools"),
        ({"options": ["How", "many"], "a": 1, "level": 3}, None),
    ],
)
def test_columns_that_look_like_part_of_the_question_are_named(load, write, name, more, named):
    row = {"Question": "How many?", "Answer": "1", "response": "One."} | more
    for notes in (load([row], name).notes(), Demonstrations([write([row], name)], DataConfig()).notes()):
        found = [note for note in notes if "part of the question" in note]
        assert [f"does not see: {named}, in 1 rows" in note for note in found] == ([True] if named else [])


def test_names_in_braces_join_columns(load):
    row = {"Body": "Ann has 3.", "Question": "How many?", "choices": ["two", "three"], "Answer": "B"}
    dataset = load([row], columns={"question": "{body} {Question}\n{choices}"})
    assert dataset.problem(0)[0].question == "Ann has 3. How many?\nA. two\nB. three"
    assert len(dataset.notes()) == 2 and "(Body + Question + choices -> Answer)" in dataset.notes()[0]


def test_an_instruction_keeps_its_input(load, pairs):
    rows = [{"instruction": "Add.", "input": text, "answer": 1} for text in ("0 and 1", "", None)]
    assert [question for question, _ in pairs(load(rows))] == ["Add.\n\n0 and 1", "Add.", "Add."]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_prompts_get_their_rows_system_message_and_tools(load, tmp_path, name):
    template = (
        "{% for tool in tools %}{{ tool.function.name }} {% endfor %}{{ messages | map(attribute='content') | join }}"
    )
    config = load_config(
        "quickstart", ["rollout.environment=python", "data={system_prompt: Usual., math_instruction: ''}"]
    )
    rows = [{"question": "Q", "system": "Own.", "tools": '[{"name": "f"}]'}, {"question": "Q", "system": ""}]
    dataset = load(rows, name)
    stream = PromptStream(dataset, chat_tokenizer(tmp_path / "model", template), config.prompting, None)
    assert [stream.at(0).text, stream.at(1).text] == ["f python Own.Q", "python Usual.Q"]
    assert dataset.distinct_prompts == 2 and not stream.notes()
    blind = chat_tokenizer(tmp_path / "other", "{{ messages[-1].content }}")
    notes = PromptStream(dataset, blind, config.prompting, None).notes()
    assert ["role system" in notes[0], "row's tools" in notes[1]] == [True, True]


def test_a_prompt_is_rendered_again_with_another_question(load, tmp_path):
    tokenizer = chat_tokenizer(
        tmp_path / "model", "{{ tools | length }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    )
    history = [{"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "A"), ("user", " Q\n"))]
    rows = [row | {"system": "S", "tools": [{"name": "f"}]} for row in ({"question": "Q"}, {"prompt": history})]
    stream = PromptStream(load(rows), tokenizer, DataConfig(math_instruction="Box.", max_prompt_length=12), None)
    for position, expected in enumerate(["1|S|Q It is 7.\n\nBox.", "1|S|Q|A| Q It is 7.\n"]):
        prompt = stream.at(position)
        hinted = stream.with_question(prompt, "Q It is 7.")
        assert (hinted.text, hinted.token_ids, hinted.row) == (expected, tokenizer.encode(expected), position)
        assert stream.with_question(prompt, prompt.question) == prompt
    with pytest.raises(UserError, match=r"line 2 has 20 tokens.*room for 18"):
        stream.with_question(prompt, "Q It is 7.", max_tokens=18)
    with pytest.raises(UserError, match="must be a text"):
        stream.with_question(prompt, None)
