"""`label`: the search against known values, a run against a known policy, and continuing after a kill."""

import json
import os
import random
from pathlib import Path
from statistics import fmean

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.data.step_search import StepSearch
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.errors import RunError, UserError
from prime_megatron.runs.labels import LabelFolder
from prime_megatron.settings.label import LabelConfig
from prime_megatron.trainer.labelling import label
from prime_megatron.trainer.prm import train_prm
from tests.ranks import on_ranks
from tests.tiny import save_tiny, tiny_tokenizer
from tests.toy import make_toy, read_metrics

REWARD = "def compute_score(data_source, solution_str, ground_truth):\n    return float('b' not in solution_str)\n"


def searched(steps, outcome, accuracies_of, **settings):
    search, asked = StepSearch(steps, outcome, LabelConfig(**settings)), []
    while wanted := search.wanted():
        asked += wanted
        for step in wanted:
            search.record(step, accuracies_of(step))
    return search.labels(), asked


def test_bisection_finds_the_first_error_of_every_prefix_with_few_completions():
    rng = random.Random(0)
    for _ in range(200):
        steps, outcome = rng.randint(1, 40), rng.choice([0.0, None])
        error = rng.randrange(steps)
        truth = [step < error for step in range(steps if outcome == 0 else steps - 1)]
        assert searched(steps, outcome, lambda step, error=error: [0, step < error]) == (truth, [*range(steps - 1)])
        labels, asked = searched(steps, outcome, lambda step, error=error: [0, step < error], search="bisection")
        assert labels == truth[: error + 1] and len(asked) <= (steps - 1).bit_length()


def test_a_right_response_needs_no_bisection():
    assert searched(3, 1.0, None, search="bisection") == ([True] * 3, [])
    assert searched(3, 1.0, lambda step: [step]) == ([False, True, True], [0, 1])  # it may be right by luck
    assert searched(3, 1.0, lambda step: [1, step, 0, 0], soft=True) == ([0.25, 0.5, 1.0], [0, 1])
    assert searched(2, 0.5, lambda _: [0.9]) == ([False, False], [0])  # passing most tests is not right


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The policy writes steps of one letter. After each it ends with a chance of 1/4, and else writes b with 1/3.

    A response is right if it has no b. So a prefix that ends in a blank line, and has none, is worth
    v = 2/3 * (1/4 + 3/4 * v) = 1/3.
    """
    config, tokenizer = make_toy(tmp_path_factory.mktemp("label"), prompts=12), tiny_tokenizer("ab\n=0123")
    tokenizer.add_tokens(["\n\n"])
    model = save_tiny(config.with_name("model"), tokenizer, vocab_size=12, hidden_size=16, num_hidden_layers=1)
    a, b, start, blank = tokenizer.convert_tokens_to_ids(["a", "b", "=", "\n\n"])
    chances = torch.full((12, 16), 1e-30)  # [next token, token]
    chances[[a, b], start] = chances[[a, b], blank] = torch.tensor([2 / 3, 1 / 3])
    chances[[0, blank], a] = chances[[0, blank], b] = torch.tensor([1 / 4, 3 / 4])
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data, model.lm_head.weight.data = torch.eye(12, 16), chances.log() / 4
    model.save_pretrained(config.with_name("model"))
    config.with_name("reward.py").write_text(REWARD)
    return config


def label_toy(toy, run, *settings):
    settings = [f"run.dir={run}", "data.max_response_length=60", "label.completions=16", *settings]
    return [json.loads(line) for line in label(load_config(str(toy), settings), Supervision()).read_text().splitlines()]


@pytest.fixture(scope="module")
def soft(toy):
    return label_toy(toy, toy.with_name("soft"), "label.soft=true")


def test_soft_labels_are_the_policys_values(soft):
    right = []
    for row in soft:
        *steps, _ = row["completions"]
        assert row["labels"][-1] == row["response_acc"] == ("b" not in row["completions"])
        for step, value in enumerate(row["labels"][:-1]):
            if "b" in steps[: step + 1]:
                assert value == 0
            else:
                right.append(value)
    assert len(right) > 20 and len(set(right)) > 3
    assert fmean(right) == pytest.approx(1 / 3, abs=3 * (2 / 9 / 16 / len(right)) ** 0.5)


def test_bisection_stops_at_the_first_b_and_train_prm_goes_on_from_a_prm(toy, soft, tmp_path):
    rows = label_toy(toy, tmp_path, "label={search: bisection, max_prompts: 6}")
    whole = {(row["row"], row["sample"]): row["completions"] for row in soft}
    assert len(rows) > 12
    for row in rows:
        steps = whole[row["row"], row["sample"]]
        steps = steps[: steps.index("b") + 1] if "b" in steps else steps
        assert (row["completions"], row["labels"]) == (steps, [step != "b" for step in steps])

    file = tmp_path / "label/steps.jsonl"
    settings = [f"data={{train_files: '{file}', val_files: '{file}'}}", "reward_model.step_separator='='"]
    settings += ["prm_training={solutions_per_step: 8, head_lr: 0.1}", "run.total_steps=3"]
    train_prm(load_config(toy, [*settings, f"run.dir={tmp_path / 'first'}"]), Supervision())
    settings[1] = f"model.path={tmp_path / 'first/reward_model'}"
    train_prm(load_config(toy, [*settings, f"run.dir={tmp_path / 'second'}"]), Supervision())
    first, second = (read_metrics(tmp_path / name) for name in ("first", "second"))
    assert first[0]["val/step_accuracy"] != first[-1]["val/step_accuracy"] == second[0]["val/step_accuracy"]


def test_it_continues_after_a_kill_and_refuses_other_settings(toy, soft, tmp_path, monkeypatch, capsys):
    append = LabelFolder.append

    def die_in_the_second_round(folder, rows, progress):
        if progress.prompts > 4:
            with folder.steps_file.open("a") as file:
                file.write(json.dumps(rows[0]) + '\n{"prompt": "to')
            raise KeyboardInterrupt
        append(folder, rows, progress)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LabelFolder, "append", die_in_the_second_round)
        label_toy(toy, tmp_path, "label.soft=true")
    with pytest.raises(UserError, match=r"other settings:\n  label.soft: True -> False"):
        label_toy(toy, tmp_path)
    assert label_toy(toy, tmp_path, "label.soft=true", "data.prompts_per_step=5") == soft
    assert "Continuing after 4 prompts" in capsys.readouterr().out
    assert label_toy(toy, tmp_path, "label.soft=true") == soft
    (tmp_path / "label/progress.json").unlink()
    with pytest.raises(UserError, match="would be replaced"):
        label_toy(toy, tmp_path, "label.soft=true")


def test_a_stop_file_ends_it_after_its_last_whole_round(toy, soft, tmp_path, monkeypatch, capsys):
    append = LabelFolder.append
    with monkeypatch.context() as patch:
        patch.setattr(LabelFolder, "append", lambda *given: append(*given) or (tmp_path / "STOP").touch())
        first = label_toy(toy, tmp_path, "label.soft=true")
    assert 0 < len(first) < len(soft) and "Stopped after 4 prompts" in capsys.readouterr().out
    assert not (tmp_path / "label/FINISHED").exists()
    os.utime(tmp_path / "STOP", (0, 0))  # a later process finds it older than itself
    assert label_toy(toy, tmp_path, "label.soft=true") == soft and (tmp_path / "label/FINISHED").exists()


def test_prompts_that_are_never_solved_give_no_labels(toy, tmp_path):
    (tmp_path / "never.py").write_text("def score(data_source, solution_str, ground_truth):\n    return 0.0\n")
    with pytest.raises(RunError, match="No response or completion was right for any of 2 prompts"):
        label_toy(toy, tmp_path, f"reward.function={tmp_path / 'never.py'}:score", "label.max_prompts=2")
    with pytest.raises(UserError, match="bisection judges only a few steps"):
        label_toy(toy, tmp_path, "label={search: bisection, soft: true}")


def on_two_ranks(toy, run):
    label(
        load_config(toy, [f"run.dir={run}", "data.max_response_length=60", "label={soft: true, completions: 16}"]),
        Supervision(),
    )


@pytest.mark.slow
def test_two_ranks_write_the_same_file(toy, soft, tmp_path):
    on_ranks(2, on_two_ranks, toy, tmp_path)
    assert [json.loads(line) for line in Path(tmp_path, "label/steps.jsonl").read_text().splitlines()] == soft
