import re

from prime_megatron.data.builtin import rows
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.models.files import WeightReader
from prime_megatron.models.hub import fetch_model


def test_labels_and_answers_are_true_and_the_teacher_is_mostly_wrong():
    for row in rows("chain-steps/test"):
        *operands, value = map(int, re.findall(r"\d+", row["prompt"][0]["content"]))
        sums = [value, *map(int, row["completions"][:10])]
        assert row["labels"][:10] == [(sums[at] + operands[at]) % 23 == sums[at + 1] for at in range(10)]
    assert sum(all(row["labels"]) for row in rows("chain-steps/test")) in range(256, 260)
    held_out = rows("chain/test")
    assert all(
        sum(map(int, re.findall(r"\d+", row["prompt"][0]["content"]))) % 23 == int(row["answer"]) for row in held_out
    )
    assert 0.05 < sum(row["response"].endswith(f"{{{row['answer']}}}") for row in held_out) / len(held_out) < 0.2


def test_the_built_in_model_spells_the_task(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_MEGATRON_CACHE", str(tmp_path))
    tokenizer = Tokenizer(folder := fetch_model("builtin:chain"))
    assert WeightReader(folder).architecture.layers == 2
    for row in rows("chain/test"):
        text = row["prompt"][0]["content"] + "\n\n" + row["response"]
        assert tokenizer.decode(tokenizer.encode(text)) == text
