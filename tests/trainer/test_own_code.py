"""Users' own advantage, loss, filter, step reward and recipe."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from prime_megatron.cli import main
from prime_megatron.cli.submit import job_script
from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from tests.jobs import train
from tests.ranks import ROOT, on_ranks
from tests.toy import make_toy, read_metrics, read_weights, train_toy

OWN = """
import random
import torch
from prime_megatron import Recipe
from prime_megatron.algorithms import compute_grpo_advantage

def grpo(n, mask, scores):
    return compute_grpo_advantage(scores, mask, n)

def ppo(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))

def mixed(acc):
    return acc.min() < acc.max()

def by_row(log_probs, old_log_probs, advantages, mask):
    mean = ((log_probs - old_log_probs) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return -advantages * mean.exp()

def noisy(scores, process_rewards, mask):
    return scores[:, None] - scores.mean() + process_rewards + torch.randn(mask.shape)

def more_a(question, steps, ground_truth, extra_info):
    assert question.isdigit() and ground_truth == "1"
    return [(step.count("a") - step.count("b")) / (len(step) + 1) for step in steps]

def coin():
    return random.random() < 0.5

class Mine(Recipe):
    defaults = {"algorithm": {"filter": "mixed"}, "actor.clip_ratio_high": 0.3}

class Child(Mine):
    defaults = {"actor.clip_ratio_high": 0.4}

class Typo(Recipe):
    defaults = {"actor.clip_ration": 0.3}

class Unknown(Recipe):
    def advantages(self, rewards): ...

def unknown(rewards): ...
def per_row(scores, process_rewards): return scores
def infinite(mask, process_rewards): return torch.ones(mask.shape) / 0
def scalar(log_probs): return log_probs.mean()
def constant(advantages): return advantages
def each(acc): return acc > 0
def too_many(steps): return [0] * (len(steps) + 1)
def too_high(steps): return [2] * len(steps)
def raises(process_rewards): raise KeyError("my mistake")
"""
TOGETHER = ["algorithm.name=pure", "actor.prompts_per_update=2", "data.val_files=[]"]
TOGETHER += ["algorithm.advantage=OWN:noisy", "actor.loss=OWN:by_row", "algorithm.filter=OWN:mixed"]
TOGETHER += ["reward_model.function=OWN:more_a", "actor.max_tokens_per_micro_batch=60"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("own"))
    (config.parent / "own.py").write_text(OWN)
    return config


def own(toy, settings):
    return [text.replace("OWN", str(Path(toy).parent / "own.py")) for text in settings]


def assert_same_weights(run, other, atol=0):
    torch.testing.assert_close(read_weights(run / "model"), read_weights(other / "model"), rtol=0, atol=atol)


def test_functions_that_restate_the_built_in_ones_train_alike(toy, tmp_path):
    common = ["algorithm.name=grpo", "actor.prompts_per_update=2", "data.val_files=[]"]
    built_in = train_toy(toy, tmp_path / "a", *common, "algorithm.filter=mixed")
    keys = ["algorithm.advantage=OWN:grpo", "actor.loss=OWN:ppo", "algorithm.filter=OWN:mixed"]
    assert_same_weights(train_toy(toy, tmp_path / "b", *common, *own(toy, keys)), built_in, atol=1e-7)
    assert_same_weights(
        train_toy(toy, tmp_path / "c", *common, *own(toy, ["algorithm.name=OWN:Mine", "actor.clip_ratio_high=0.2"])),
        built_in,
        1e-7,
    )


def test_a_resumed_run_equals_an_unbroken_one(toy, tmp_path):
    whole = train_toy(toy, tmp_path / "whole", *own(toy, TOGETHER))
    train_toy(toy, tmp_path / "run", *own(toy, TOGETHER), "run.total_steps=1")
    assert_same_weights(train_toy(toy, tmp_path / "run", *own(toy, TOGETHER)), whole)
    with pytest.raises(UserError, match=r"actor\.loss: .*by_row"):
        train_toy(toy, tmp_path / "run", *own(toy, TOGETHER), "actor.loss=vanilla")


def in_layouts(toy, folder):
    for name in ("tensor", "pipeline"):
        train_toy(toy, Path(folder, name), *own(toy, TOGETHER), f"parallel.{name}=2")
    train_toy(toy, Path(folder, "coin"), *own(toy, ["algorithm.filter=OWN:coin"]), "algorithm.oversample_factor=9")


@pytest.mark.slow
def test_every_layout_gives_one_result_and_a_random_filter_splits_no_ranks(toy, tmp_path):
    on_ranks(4, in_layouts, toy, tmp_path)
    one = train_toy(toy, tmp_path / "one", *own(toy, TOGETHER))
    for name in ("tensor", "pipeline"):
        assert_same_weights(tmp_path / name, one, atol=2e-6)
    assert read_metrics(tmp_path / "coin")[-1]["filter/passed"] == 4


def test_a_recipe_has_defaults_that_its_children_and_the_user_override(toy):
    config = load_config(toy, own(toy, ["algorithm.name=OWN:Child"]))
    assert (config.algorithm.filter, config.actor.clip_ratio_high) == ("mixed", 0.4)
    assert load_config(toy, own(toy, ["algorithm={name: 'OWN:Child', filter: none}"])).algorithm.filter == "none"


def test_plan_and_submit_know_them(toy, capsys):
    assert main(["plan", str(toy), *own(toy, TOGETHER)]) == 0
    assert "Reward model" not in capsys.readouterr().out
    config = load_config("prime_7b", [*own(toy, ["actor.loss=OWN:ppo"]), "cluster.container=image.sqsh"])
    assert f"{toy.parent}:{toy.parent}" in job_script(config, "train")


@pytest.mark.parametrize("command", ["train", "plan"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.advantage=OWN:unknown", r"unknown\) takes rewards, but is called with any of \(scores, acc"),
        ("actor.loss=OWN:grpo", r"actor\.loss .* takes n, scores"),
        ("algorithm.filter=OWN:missing", "has no function missing"),
        ("algorithm.filter=nowhere.py:f", "there is no file"),
        ("algorithm.filter=mixd", "one of none, accuracy, mixed"),
        ("algorithm.name=OWN:grpo", r"not a subclass of prime_megatron\.Recipe"),
        ("algorithm.name=OWN:Unknown", "Unknown.* takes rewards"),
        ("algorithm.name=OWN:Typo", r"did you mean actor\.clip_ratio"),
        ("reward_model.function=OWN:more_a", "which prime does not use"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(toy, capsys, command, setting, message):
    assert main([command, str(toy), *own(toy, [setting]), "model.path=/no/such/model"]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.advantage=OWN:per_row", r"per_row\) must return a tensor of the shape \[16, \d+\]"),
        ("algorithm.advantage=OWN:infinite", r"infinite\) returned a value that is not finite"),
        ("actor.loss=OWN:scalar", r"scalar\) must return a tensor of the shape"),
        ("actor.loss=OWN:constant", r"constant\) returned a loss that has no gradient"),
        ("algorithm.filter=OWN:each", r"each\) must return one bool"),
        ("reward_model.function=OWN:too_many", r"too_many\) must return a finite score"),
        ("reward_model.function=OWN:too_high", r"too_high\) must return a finite score"),
        ("algorithm.advantage=OWN:raises", r"(?s)raises\) failed.*own\.py.*my mistake"),
    ],
)
def test_a_wrong_result_names_the_function(toy, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        train_toy(toy, tmp_path, *own(toy, [*TOGETHER, setting]))


@pytest.mark.parametrize(
    "name", ["advantage", "loss", "group_filter", "step_reward", "recipe", "reward", "guessing_game"]
)
def test_an_example_runs_from_outside_the_checkout_as_its_docstring_says(toy, tmp_path, name):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    usage = (tmp_path / f"examples/{name}.py").read_text().split('"""')[1]
    settings = [each.replace("examples/", f"{tmp_path}/examples/") for each in re.findall(r"[\w.]+=\S+", usage)[1:]]
    train(toy, tmp_path / "run", *settings, "data.val_files=[]", "run.total_steps=1").wait()
    assert read_metrics(tmp_path / "run")[-1]["actor/skipped_updates"] == 0
    assert settings[-1].partition("=")[2] in (tmp_path / "run/config.yaml").read_text()
