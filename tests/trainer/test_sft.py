"""`sft` against a plain transformers loop."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from prime_megatron.config import load_config
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.trainer.inputs.sft import SftInputs
from prime_megatron.trainer.sft import sft
from tests.jobs import Forked
from tests.ranks import on_ranks
from tests.toy import make_toy, read_metrics, read_weights

PAIRS = [(f"{number % 4}{number % 3}", "ab\n"[number % 3] * number + "a") for number in range(12)]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("sft"))
    rows = [{"question": question, "response": response} for question, response in PAIRS[:6]]
    for question, response in PAIRS[6:]:
        rows.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": response}]})
    (config.parent / "sft.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config


def settings(toy, run):
    file = Path(toy).parent / "sft.jsonl"
    data = f"data={{train_files: '{file}', val_files: '{file}', shuffle: false, max_response_length: 11}}"
    return [f"run.dir={run}", "run.total_steps=3", data, "actor.max_tokens_per_micro_batch=20"]


def run_sft(toy, run, *overrides):
    sft(load_config(toy, [*settings(toy, run), *overrides]), Supervision())
    return Path(run)


def test_loss_and_weights_equal_a_plain_loop(toy, tmp_path):
    Forked("sft", toy, *settings(toy, tmp_path), "checkpoint.keep_best=true").wait()
    model = transformers.AutoModelForCausalLM.from_pretrained(toy.parent / "model")
    encode = transformers.PreTrainedTokenizerFast.from_pretrained(toy.parent / "model").encode
    adam = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, weight_decay=0)

    def loss_of(pairs):
        losses = []
        for question, response in pairs:
            prompt, target = encode(question + "="), [*encode(response), 0][:11]
            logits = model(torch.tensor([prompt + target[:-1]])).logits[0, len(prompt) - 1 :]
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="none"))
        return torch.cat(losses).mean()

    records = read_metrics(tmp_path)
    for record, start in zip(records[1:], (0, 4, 8), strict=True):
        adam.zero_grad()
        (loss := loss_of(PAIRS[start : start + 4])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        assert record["sft/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert records[-1]["val/loss"] == pytest.approx(loss_of(PAIRS).item(), rel=1e-5)
    assert records[-1]["sft/truncated_responses"] == 2 and "were cut" in (tmp_path / "warnings.jsonl").read_text()
    torch.testing.assert_close(read_weights(tmp_path / "model"), dict(model.state_dict()), atol=2e-6, rtol=0)
    assert json.loads((tmp_path / "best_model/best.json").read_text())["step"] == 3


def test_it_resumes_exactly_and_held_out_prompts_alone_are_a_warning(toy, tmp_path):
    whole = run_sft(toy, tmp_path / "whole", "data.shuffle=true", f"data.val_files={toy.parent / 'val.jsonl'}")
    assert "no held-out loss" in (whole / "warnings.jsonl").read_text()
    run_sft(toy, tmp_path / "run", "data.shuffle=true", "run.total_steps=1")
    resumed = run_sft(toy, tmp_path / "run", "data.shuffle=true")
    torch.testing.assert_close(read_weights(resumed / "model"), read_weights(whole / "model"), atol=0, rtol=0)


def in_layouts(toy, folder):
    for name, layout in {"tp": "{tensor: 2}", "pp": "{pipeline: 2}", "dp": "{}"}.items():
        run_sft(toy, Path(folder, name), f"parallel={layout}")


@pytest.mark.slow
def test_every_layout_gives_one_result(toy, tmp_path):
    on_ranks(2, in_layouts, toy, tmp_path)
    expected = read_weights(run_sft(toy, tmp_path / "one") / "model")
    for name in ("tp", "pp", "dp"):
        torch.testing.assert_close(read_weights(tmp_path / name / "model"), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", '\ufeffQuestion;Response\r\nWhy?;"So.\r\nThus."\r\n', {}),
        ("a.jsonl", '{"problem": "Why?", "solution": "So.\\nThus."}', {}),
        ("a.jsonl", '{"prompt": "Why?", "completion": [{"role": "assistant", "content": "So.\\nThus."}]}', {}),
        ("a.jsonl", '{"prompt": "Why?", "response": "no", "gold": {"text": "So.\\nThus."}}', {"response": "gold.text"}),
    ],
)
def test_layouts_of_responses(tmp_path, name, text, columns):
    (tmp_path / name).write_bytes(text.encode())
    problem, response = Demonstrations([str(tmp_path / name)], DataConfig(columns=columns))[0]
    assert (problem.question, response) == ("Why?", "So.\nThus.")


def test_a_row_without_a_response_is_named_or_left_out(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"question": "a", "response": "b"}\n{"question": "c", "answer": "1"}')
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: no response"):
        Demonstrations([str(file)], DataConfig())
    assert len(Demonstrations([str(file)], DataConfig(drop_bad_rows=True))) == 1


@pytest.mark.parametrize("has_responses", [True, False])
def test_held_out_rows_are_not_trained_on(toy, tmp_path, capsys, has_responses):
    """The loss is that of a file without them, whether the validation file has responses or only questions."""
    rows = [{"question": question, "response": response} for question, response in PAIRS]
    held_out = [row if has_responses else {"question": row["question"]} for row in (rows[1], rows[6])]
    for name, part in {"val": held_out, "clean": [rows[at] for at in (0, 2, 3, 4)]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    run = run_sft(toy, tmp_path / "run", "run.total_steps=1", f"data.val_files={tmp_path}/val.jsonl")
    assert "left out: 2 of 12" in capsys.readouterr().out
    files = f"data={{train_files: {tmp_path}/clean.jsonl, val_files: []}}"
    step, expected = (
        read_metrics(run)[-1],
        read_metrics(run_sft(toy, tmp_path / "clean", "run.total_steps=1", files))[-1],
    )
    assert (step["sft/loss"], step["data/overlong_prompts"]) == (expected["sft/loss"], 0)


def test_the_default_limit_does_not_cut_most_responses_unasked(toy, tmp_path):
    (file := tmp_path / "long.jsonl").write_text(json.dumps({"question": "1", "response": "ab" * 2000}))
    values = {"run.dir": tmp_path / "run", "model.path": toy.parent / "model", "data.train_files": file}
    with pytest.raises(UserError, match=r"cut: 1 of 1\. The longest of 1 has 4,001 tokens.*data\.max_response_length"):
        SftInputs.load(load_config(values))
    assert "cut: 1 of 1" in SftInputs.load(load_config(values | {"data.max_response_length": 3072})).notes[-1]
