"""The filtering sampler, through whole runs."""

import json

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.errors import RunError, UserError
from prime_megatron.rewards.grading import Grade
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.groups import Group, build_batch
from prime_megatron.rollout.tokens import ResponseArrays
from prime_megatron.settings.algorithm import AlgorithmConfig
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from tests.toy import make_toy, read_metrics, train_toy

REWARDS = """
def never(data_source, solution_str, ground_truth, extra_info=None):
    return 0.0

def always(data_source, solution_str, ground_truth, extra_info=None):
    return 1.0

def some_prompts(data_source, solution_str, ground_truth, extra_info=None):
    return float(ground_truth == "1" and len(solution_str) % 2)

def broken(data_source, solution_str, ground_truth, extra_info=None):
    raise KeyError("no such column")
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("sampling"))
    (config.parent / "rewards.py").write_text(REWARDS)
    return config


def with_reward(toy, name):
    return [f"reward.function={toy.parent / 'rewards.py'}:{name}", "data.val_files=[]"]


def write_prompts(path, answers):
    rows = [{"question": f"{number:b}", "answer": answer} for number, answer in enumerate(answers)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train_files=[{path}]"


@pytest.mark.parametrize(("reward", "verdict"), [("never", "all_wrong"), ("always", "all_right")])
def test_a_constant_verifier_is_bounded_and_explained(toy, tmp_path, reward, verdict):
    run = train_toy(toy, tmp_path / "prime", *with_reward(toy, reward), "run.total_steps=1")
    (record,) = read_metrics(run)
    assert record["filter/drawn"] == record[f"filter/{verdict}"] == 16
    assert f"16 {verdict.replace('_', ' ')}" in (run / "warnings.jsonl").read_text()
    with pytest.raises(RunError, match=rf"3 rounds.*24 {verdict.replace('_', ' ')}.*max_response_length"):
        train_toy(toy, tmp_path / "dapo", *with_reward(toy, reward), "algorithm={name: dapo, oversample_factor: 2}")


def test_a_broken_verifier_stops_the_run_with_its_error(toy, tmp_path):
    with pytest.raises(RunError, match="no such column"):
        train_toy(toy, tmp_path, *with_reward(toy, "broken"))


def test_filtering_across_epochs_gives_exactly_the_steps_asked_for(toy, tmp_path):
    settings = ["algorithm.name=dapo", "run.total_steps=6", "actor={lr_schedule: cosine, lr: 1e-4}"]
    data = write_prompts(tmp_path / "ten.jsonl", "0101010101")
    run = train_toy(toy, tmp_path / "run", *with_reward(toy, "some_prompts"), *settings, data)
    metrics = read_metrics(run)
    assert [(record["step"], record["filter/passed"]) for record in metrics] == [(step, 4) for step in range(1, 7)]
    assert metrics[-1]["data/epoch"] == sum(record["filter/drawn"] for record in metrics) / 10 > 4
    assert metrics[-1]["actor/lr"] < 0.1 * metrics[0]["actor/lr"]
    assert (run / "checkpoints" / "step_000006").is_dir()


def test_at_its_limit_dapo_trains_on_what_passed_and_warns(toy, tmp_path):
    settings = ["algorithm={name: dapo, oversample_factor: 1}", "run.total_steps=1", "data.shuffle=false"]
    data = write_prompts(tmp_path / "few.jsonl", "0101")
    run = train_toy(toy, tmp_path / "run", *with_reward(toy, "some_prompts"), *settings, data)
    (record,) = read_metrics(run)
    assert 0 < record["filter/passed"] < 4 and record["actor/grad_norm"] > 0
    assert f"training on {record['filter/passed']}" in (run / "warnings.jsonl").read_text()


def test_a_run_by_epochs_ends_when_the_data_does(toy, tmp_path):
    epochs = [record["data/epoch"] for record in read_metrics(train_toy(toy, tmp_path, "run.total_epochs=0.6"))[1:]]
    assert epochs[-2] < 0.6 <= epochs[-1]


def test_on_a_cpu_at_most_a_quarter_more_groups_are_started_than_needed(toy, tmp_path):
    config = load_config(str(toy), [f"run.dir={tmp_path}", "data.prompts_per_step=12"])
    if torch.cuda.is_available():
        pytest.skip("a GPU looks further ahead")
    with open_trainer(Context(config)) as trainer:
        needed = trainer.step(1, 0, 1).metrics["filter/drawn"]
    assert 12 < needed <= trainer.generation.sampler.groups_started <= 1.25 * needed


def test_rows_without_answers_are_refused_by_prime_and_get_no_outcome_in_pure(toy, tmp_path):
    settings = [write_prompts(tmp_path / "some.jsonl", ["null", "1", "null", "null"]), "reward.function=null"]
    with pytest.raises(UserError, match=r"some\.jsonl"):
        train_toy(toy, tmp_path / "prime", *settings)
    pure = ["algorithm={name: pure, filter: mixed}", f"reward_model.path={toy.parent / 'prm'}", "data.val_files=[]"]
    record = read_metrics(train_toy(toy, tmp_path / "pure", *settings, *pure, "run.total_steps=1"))[0]
    assert record["filter/passed"] == 4 and record["filter/all_wrong"] > 0 and record["actor/grad_norm"] > 0


def test_top_p_does_not_skew_the_ratio(toy, tmp_path):
    record = read_metrics(train_toy(toy, tmp_path, "rollout={top_p: 0.6, temperature: 0.5}", "run.total_steps=1"))[-1]
    assert record["actor/ppo_kl"] == record["actor/clip_fraction"] == 0 and record["rollout/logprob_gap"] < 1e-5


def test_an_engine_that_disagrees_with_the_trainer_stops_the_run(toy, tmp_path):
    with pytest.raises(RunError, match=r"rollout\.engine=embedded"):
        train_toy(toy, tmp_path, "model.dtype=bfloat16", "kernels.max_logprob_gap=1e-9")
    assert not (tmp_path / "checkpoints").exists()


def test_length_penalties_do_not_make_a_wrong_group_mixed(toy):
    overrides = ["data.max_response_length=100", "algorithm={name: dapo, overlong_buffer: {enable: true, len: 20}}"]
    config = load_config(str(toy), overrides)
    lengths = [10, 50, 90, 100]
    tokens = ResponseArrays(torch.zeros(250, dtype=torch.int32).numpy(), torch.zeros(250).numpy(), [], [], {1: lengths})
    group = Group(0, None, tokens, "all_wrong", [Grade(-1.0, 0.0, "graded")] * 4, lengths, [False, False, False, True])
    assert Filter(config.algorithm)(group) == "all_wrong"
    assert build_batch([group], 1, config.algorithm.overlong_buffer, 100).penalties.tolist() == [0, 0, -0.5, -1]


@pytest.mark.parametrize(("right", "verdict"), [(0, "all_wrong"), (1, "passed"), (4, "passed"), (5, "all_right")])
def test_the_accuracy_bounds_are_inclusive(right, verdict):
    grades = [Grade(0.0, float(index < right), "graded") for index in range(5)]
    group = Group(0, None, grades=grades, lengths=[1] * 5, truncated=[False] * 5)
    assert Filter(AlgorithmConfig(filter="accuracy"))(group) == verdict
