import json
import os
import subprocess
import sys

from prime_megatron.cli.data import describe
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.settings.data import DataConfig
from tests.tiny import tiny_tokenizer

ROWS = [{"question": "a", "answer": 1.0}, {"question": "a", "answer": 1}, {"question": "b" * 50}]


def test_json_has_the_counts_and_first_rows(write, tmp_path, capsys):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    config = DataConfig(val_files=write(ROWS[:1], "val.jsonl"), math_instruction="Box.", max_prompt_length=20)
    describe([write(ROWS)], config, as_json=True, tokenizer=Tokenizer(tmp_path / "model"))
    summary = json.loads(capsys.readouterr().out)
    counts = ("rows", "distinct_prompts", "duplicates", "missing_answers", "overlong_prompts", "shared_with_validation")
    assert [summary[count] for count in counts] == [3, 2, 1, 1, 1, 1]
    first = {"data_source": "set", "ability": "math", "question": "a", "prompt": "a\n\nBox.=", "ground_truth": "1"}
    assert summary["first_rows"][0] == first


def test_json_stays_valid_whatever_the_ground_truth(write, capsys):
    describe([write([{"question": "a", "answer": {"target": float("nan")}}])], DataConfig(), as_json=True)
    assert json.loads(capsys.readouterr().out, parse_constant=lambda name: 1 / 0)["rows"] == 1


def test_step_labelled_files_are_described_too(write, capsys):
    describe([write([{"prompt": "Q", "completions": ["a"], "labels": [True]}] * 2)], DataConfig(), as_json=False)
    assert "2 rows give 2 solutions to 1 distinct prompts" in capsys.readouterr().out


def test_text_is_safe_in_any_terminal_and_needs_no_torch(write):
    file = write([{"question": "é \x1b[2J [bold]" + "x" * 5000, "answer": 1, "data_source": "\x1b[31m"}])
    script = (
        "import sys; from prime_megatron.settings.data import DataConfig;"
        "from prime_megatron.cli.data import describe;"
        "describe(sys.argv[1:], DataConfig(), False); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", script, file], env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\xe9 \x1b[2J [bold]" in out
    assert b"\x1b" not in out
    assert len(out) < 2000
