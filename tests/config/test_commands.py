"""Every command names the keys that have no effect on it, and several samples are not greedy by inheritance."""

import pytest

from prime_megatron.config import load_config
from prime_megatron.config.commands import evaluation_warnings, stated_key_warnings, supervised_warnings
from prime_megatron.config.loading import presets, stated_keys


def named(command, source, *overrides):
    config = load_config(source, overrides, needs_policy=command != "score")
    warnings = stated_key_warnings(config, command, stated_keys(config, source, overrides))
    warnings += supervised_warnings(config, command) if command in ("sft", "train-prm") else []
    return sorted(key for warning in warnings for key in warning.partition(" ha")[0].split(", "))


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.yaml").write_text("{run: {dir: run}, model: {path: a/b}}")
    return str(tmp_path / "own.yaml")


@pytest.mark.parametrize(
    ("command", "unread", "read"),
    [
        ("eval", "rollout.temperature=1.0 rollout.n=8 rollout.top_p=0.5", "eval.temperature=0.5 rollout.stop=[a]"),
        ("eval", "parallel.tensor=2 lora.rank=4 reward_model.path=c data.train_files=d", "rollout.tensor_parallel=2"),
        ("eval", "actor.lr=1", "reward_model.path=c eval.n=2 score.threshold=1"),
        ("score", "eval.max_prompts=3 data.max_prompt_length=9 reward.function=a:b", "reward_model.max_length=9"),
        (
            "score",
            "model.path=a/b reward_model.path=c parallel.tensor=2",
            "reward_model.function=a:b score.threshold=1",
        ),
        ("train-prm", "reward_model.path=c reward_model.lr=1 data.prompts_per_step=2", "reward_model.prompt=question"),
        ("train-prm", "prm_training.min_lr_ratio=0.5 data.max_response_length=9", "prm_training.lr=1"),
        (
            "label",
            "eval.n=2 parallel.tensor=2 actor.lr=1",
            "rollout.n=2 rollout.top_p=0.5 label.soft=true data.shuffle=false",
        ),
        ("audit", "eval.n=2 run.total_steps=3 checkpoint.keep=1 label.soft=true", "rollout.n=2 algorithm.name=grpo"),
        ("sft", "algorithm.kl_coef=1 rollout.n=8 actor.clip_ratio=0.1 lora.alpha=1 eval.n=2", "actor.lr=1"),
    ],
)
def test_a_command_names_the_keys_that_it_does_not_read(own, command, unread, read):
    assert named(command, own, *unread.split(), *read.split()) == sorted(each.split("=")[0] for each in unread.split())


def test_keys_in_a_users_file_are_named_and_those_of_a_preset_are_not(tmp_path):
    (tmp_path / "own.yaml").write_text("{extends: prime_7b, actor: {lr: 0.1, epochs: 1}, rollout: {temperature: 0.5}}")
    assert named("eval", str(tmp_path / "own.yaml")) == ["actor.lr", "rollout.temperature"]


@pytest.mark.parametrize("name", sorted(name for name in presets() if name.endswith("_prm")))
def test_the_prm_presets_use_all_their_keys(name):
    assert named("train-prm", name) == []


def test_eval_names_keys_that_its_engine_or_rows_leave_unused(own):
    config = load_config(own, ["data.val_files=a", "rollout.enforce_eager=true", "reward.max_tests=1", "lora.alpha=1"])
    warnings = evaluation_warnings(config, "embedded", has_code=False)
    assert [each.split()[0] for each in warnings] == ["rollout.enforce_eager", "reward.max_tests"]


@pytest.mark.parametrize(
    ("overrides", "temperature"),
    [
        ([], 0),
        (["eval.n=1"], 0),
        (["eval.n=8"], 1),
        (["eval={n: 8}"], 1),
        ({"eval.n": 8}, 1),
        (["eval.temperature=0", "eval.n=8"], 0),
        (["eval.n=8", "eval.temperature=0.6"], 0.6),
    ],
)
def test_several_samples_are_greedy_only_if_that_is_asked_for_with_them(overrides, temperature):
    assert load_config("prime_7b", overrides).eval.temperature == temperature


def test_nor_does_a_file_inherit_greedy_decoding_for_several_samples(tmp_path):
    (tmp_path / "a.yaml").write_text("{extends: prime_7b, eval: {top_k: 1, top_p: 0.9}}")
    (tmp_path / "b.yaml").write_text("{extends: a.yaml, eval: {n: 4}}")
    settings = load_config(tmp_path / "b.yaml").eval
    assert (settings.temperature, settings.top_k, settings.top_p) == (1, None, 0.9)
    assert load_config("dapo_32b", ["eval.n=4"]).eval.top_p == 0.7
