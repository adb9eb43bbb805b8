"""A run trains on the rewards that the user means, on nothing else, and stops when there are none."""

import json
from dataclasses import replace

import pytest
import torch

from prime_megatron.algorithms.prime import noise_share
from prime_megatron.config import load_config
from prime_megatron.data.batch import ProcessRewards
from prime_megatron.errors import RunError, UserError
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.groups import Group
from prime_megatron.settings.algorithm import AlgorithmConfig
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.rl import open_trainer
from prime_megatron.trainer.watchdog import Watchdog
from prime_megatron.workers.engine_gap import EngineGap
from prime_megatron.workers.policy import PolicyOutputs
from tests.rollouts import first_rollout
from tests.toy import make_toy, pure, read_metrics, read_weights, train_toy

OWN = """
from prime_megatron import Recipe

def more_a(text): return text.count("a") > text.count("b")
def never(source, text, truth): return 0
def always(source, text, truth): return 1
def constant(source, text, truth): return 3.5
def two_or_six(source, text, truth): return 6 if more_a(text) else 2
def with_acc(source, text, truth): return {"score": 6 if more_a(text) else 2, "acc": more_a(text)}

def outcome_only(scores, mask): return scores[:, None] * mask
def by_accuracy(acc, mask): return acc[:, None] * mask

class Deaf(Recipe):
    reward_model = "implicit"
"""
NO_VALIDATION = "data.val_files=[]"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("signal"))
    (config.parent / "own.py").write_text(OWN)
    return config


def reward(toy, name):
    return f"reward.function={toy.parent}/own.py:{name}"


def trainer_of(toy, *settings):
    return open_trainer(Context(load_config(toy, [NO_VALIDATION, *settings])))


def is_untrained(toy, run):
    start = read_weights(toy.parent / "model")
    return all(weight.equal(start[name]) for name, weight in read_weights(run / "model").items())


@pytest.mark.parametrize(
    ("function", "settings", "cause"),
    [
        ("never", ["algorithm.oversample_factor=1"], "every response is wrong"),
        ("always", ["algorithm.filter=none"], "every response is right"),
        ("always", ["algorithm={name: pure, process_reward_coef: 0}"], "every response is right"),
        ("constant", ["algorithm.name=grpo"], "all get the same score"),
        ("never", ["algorithm.name=rloo", "rollout.ignore_eos=true"], "100% of the responses hit data.max_response"),
    ],
)
def test_equal_outcomes_leave_the_policy_alone_and_stop_the_run(toy, tmp_path, function, settings, cause):
    settings = [reward(toy, function), *settings, NO_VALIDATION, "run={total_steps: 9, max_idle_steps: 2}"]
    with pytest.raises(RunError, match=f"after step 2, and saved.*0 for 2 step.*{cause}"):
        train_toy(toy, tmp_path, *settings)
    assert is_untrained(toy, tmp_path) and (tmp_path / "checkpoints/step_000002").is_dir()


def test_only_idle_steps_in_a_row_count_and_a_short_run_is_told_at_its_end(toy):
    def reasons(steps, *settings):
        watchdog = Watchdog(load_config(toy, ["run.max_idle_steps=3", *settings]), EngineGap(), torch.float32)
        return [
            bool(watchdog.check_advantages(groups, torch.tensor([value]), {}, step == len(steps), step))
            for step, value in enumerate(steps, 1)
        ]

    with trainer_of(toy, reward(toy, "never"), "algorithm.name=grpo") as trainer:
        groups = first_rollout(trainer).groups
    assert reasons([0, 0, 1, 0, 0, 0, 0]) == [False] * 5 + [True] * 2
    assert (reasons([0, 0]), reasons([1, 0])) == ([False, True], [False, False])
    assert not any(reasons([0] * 4, "run.max_idle_steps=0"))


def implicit_source(trainer, batch):
    """Return the recipe's source, and `batch` as it sees it."""
    trainer.sources.begin_step(1, batch, PolicyOutputs(trainer.policy, batch, with_entropy=False))
    return trainer.sources.all[0].source, trainer.sources._batches[None]


def test_groups_that_only_fill_up_a_step_get_no_process_reward(toy):
    with trainer_of(toy, "algorithm.filter=none") as trainer:
        acc = torch.tensor([0, 1, 1, 0] + [0] * 4 + [1] * 4 + [0, 0, 0, 0.01])
        batch = replace(first_rollout(trainer).batch, acc=acc, out_of_bounds=torch.arange(16) >= 12)
        source, seen = implicit_source(trainer, batch)
        source.learn(seen)
        process = source.rewards(seen)
    assert [bool(process.per_token[tokens].any()) for _, _, tokens in batch.parts(1)] == [True, False, False, False]
    assert process.metrics["rm/rewarded_fraction"] == 0.25 and "rm/noise_share" not in process.metrics


def test_the_noise_share_is_that_of_the_variance():
    signal, noise = torch.randn(2, 100_000, generator=torch.Generator().manual_seed(0))
    assert noise_share(signal + 3 * noise - 5, 9.0) == pytest.approx(0.9, abs=0.01)
    assert noise_share(noise, 1.1) == noise_share(torch.zeros(4), 0.0) == 1


@pytest.mark.parametrize("weight", [5, 0])
def test_in_bfloat16_a_reward_shrinks_by_its_share_of_noise_and_stays_shrunk(toy, weight):
    """With an engine whose log-probs are off by half the spread of q, a quarter of q's variance is noise."""
    with trainer_of(toy, "model.dtype=bfloat16", f"algorithm.reward_gt_coef={weight}") as trainer:
        batch = first_rollout(trainer).batch
        batch = replace(batch, ref_log_probs=trainer.reference.log_probs(batch))
        source, seen = implicit_source(trainer, batch)
        source.learn(seen)
        old, spread = trainer.policy.log_probs(batch), source.log_ratios(batch).std(correction=0)
        exact, noisy, drowned = (
            source.rewards(implicit_source(trainer, replace(batch, rollout_log_probs=old + gap * spread))[1])
            for gap in (0, 0.5, 2)
        )
        advantages = [trainer.advantages(batch, each, 1) for each in (exact, noisy, drowned, ProcessRewards())]
    assert [each.metrics["rm/noise_share"] for each in (exact, noisy, drowned)] == pytest.approx([0, 0.25, 1], abs=1e-3)
    assert exact.per_token.any()
    torch.testing.assert_close(noisy.per_token, 0.75 * exact.per_token, atol=1e-3, rtol=0)
    assert advantages[2].equal(advantages[3])
    assert advantages[1].std().item() == pytest.approx(1 if weight else 0.75, abs=1e-3)


@pytest.mark.parametrize("algorithm", ["rloo", "dapo", "prime"])
def test_scores_of_2_and_6_train_as_0_and_1_do_and_are_no_accuracy(toy, tmp_path, algorithm):
    common = [f"algorithm.name={algorithm}", "run={total_steps: 1, eval_before_training: false}"]
    common += ["reward_model.update=after"]  # so that the first step has only the outcomes
    plain = train_toy(toy, tmp_path / "plain", *common)
    run = train_toy(toy, tmp_path / "run", *common, reward(toy, "with_acc" if algorithm == "prime" else "two_or_six"))
    assert not is_untrained(toy, run)
    torch.testing.assert_close(read_weights(run / "model"), read_weights(plain / "model"), atol=1e-6, rtol=0)
    (ours,), (theirs,) = read_metrics(run), read_metrics(plain)
    assert ours["reward/score"] == pytest.approx(2 + 4 * theirs["reward/acc"])
    assert ours["val/score"] == pytest.approx(2 + 4 * theirs["val/acc"])
    assert any("/acc" in name for name in ours) == (algorithm == "prime")


@pytest.mark.parametrize(
    ("setting", "reader"),
    [
        ("algorithm.filter=none", "PRIME's reward model"),
        ("algorithm={name: grpo, filter: accuracy}", r"algorithm.filter \(accuracy\)"),
        ("algorithm={name: grpo, outcome: acc}", "the advantage"),
        ("algorithm={name: grpo, advantage: 'OWN:by_accuracy'}", "the advantage"),
    ],
)
def test_what_needs_an_accuracy_asks_for_it(toy, tmp_path, setting, reader):
    setting = setting.replace("OWN", f"{toy.parent}/own.py")
    with pytest.raises(UserError, match=f"score of [26] and no `acc`.* needed by {reader}"):
        train_toy(toy, tmp_path, setting, reward(toy, "two_or_six"), NO_VALIDATION)


def test_a_failed_grading_does_not_beat_negative_scores():
    grades = [Grade(-3.0, None, "graded"), Grade(-2.0, None, "graded"), Grade.of(0.0, 0.0, "error", error="oops")]
    assert Group(0, None, grades=grades, lengths=[1] * 3, truncated=[False] * 3).scores == [-3, -2, -3]
    assert (
        Filter(AlgorithmConfig(filter="mixed"))(
            Group(0, None, grades=grades[::2], lengths=[1] * 2, truncated=[False] * 2)
        )
        != "passed"
    )


def data(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text)
    return [f"data.train_files={json.dumps([f'{folder}/{name}.csv' for name in files])}", "reward.function=null"]


@pytest.mark.parametrize("algorithm", ["prime", "dapo", "grpo", "rloo", "pure", "distill"])
def test_a_file_whose_answer_column_is_not_recognised_is_refused(toy, tmp_path, algorithm):
    settings = pure(toy) if algorithm == "pure" else [f"algorithm.name={algorithm}"]
    settings += [f"reward_model.path={toy.parent}/model"] * (algorithm == "distill")
    files = data(tmp_path, good="question,answer\n01,1\n", odd="question,result\n02,2\n")
    with pytest.raises(UserError, match=r"odd\.csv has no column .* data\.columns\.answer"):
        Inputs.load(load_config(toy, [*settings, *files]))
    assert len(Inputs.load(load_config(toy, [*settings, *files, "data.columns.answer=result"])).train) == 2
    with pytest.raises(UserError, match="answer"):
        Inputs.load(load_config(toy, [*settings, *data(tmp_path, empty="question,answer\n02,\n")]))


def test_pure_may_do_without_answers_where_the_user_says_so(toy, tmp_path):
    some = data(tmp_path, good="question,answer\n01,1\n", empty="question,answer\n02,\n")
    none = [*data(tmp_path, bare="question\n11\n12\n"), "algorithm.verifiable_reward_coef=0"]
    assert [len(Inputs.load(load_config(toy, [*pure(toy), *files])).train) for files in (some, none)] == [2, 2]
    (warning,) = Inputs.load(
        load_config(toy, [some[0], some[1], "algorithm.name=grpo", f"data.val_files={tmp_path}/bare.csv"])
    ).warnings
    assert "bare.csv has no column" in warning


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.name=OWN:Deaf", "Deaf.* does not take `process_rewards`"),
        ("algorithm.advantage=OWN:outcome_only", "outcome_only.* does not take `process_rewards`"),
        ("algorithm.reward_dpo_coef=0", "reward_dpo_coef is 0"),
        ("reward_model.update=none", "its own reference"),
    ],
)
def test_a_reward_model_whose_rewards_are_never_read_is_refused(toy, setting, message):
    with pytest.raises(UserError, match=message):
        Inputs.load(load_config(toy, [setting.replace("OWN", f"{toy.parent}/own.py")]))


def test_a_stored_run_with_such_a_setting_still_resumes(toy, tmp_path, monkeypatch):
    settings = ["algorithm.reward_dpo_coef=0", NO_VALIDATION]
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr("prime_megatron.trainer.inputs.rl.check_process_rewards_are_read", lambda _: None)
        train_toy(toy, tmp_path, *settings, "run.total_steps=1")
    assert len(read_metrics(train_toy(toy, tmp_path, *settings))) == 2


@pytest.mark.parametrize(
    ("engine", "dtype", "settings", "weight"),
    [
        ("vllm", torch.bfloat16, [], 2),
        ("vllm", torch.float32, ["rollout={engine: auto, kv_cache_dtype: fp8}"], 2),
        ("vllm", torch.bfloat16, ["actor.tis_imp_ratio_cap=0"], 1),
        ("vllm", torch.bfloat16, ["rollout.top_p=0.9"], 1),
        ("vllm", torch.float32, [], 1),
        ("embedded", torch.bfloat16, [], 1),
    ],
)
def test_the_default_weight_of_a_token_that_the_trainer_finds_three_times_as_likely(
    toy, monkeypatch, engine, dtype, settings, weight
):
    gap = EngineGap.of(load_config(toy, settings).rollout, engine, dtype)
    monkeypatch.setattr(EngineGap, "of", lambda *_: gap)
    with trainer_of(toy, "algorithm.name=grpo", *(each for each in settings if each.startswith("actor"))) as trainer:
        batch = first_rollout(trainer).batch
        batch = replace(batch, rollout_log_probs=batch.rollout_log_probs - torch.tensor(3).log())
        metrics = trainer.policy.update(batch, torch.ones(len(batch.tokens)), 0.0)
    assert metrics["actor/loss"] == pytest.approx(-weight, rel=1e-4)


def test_the_gap_leaves_out_only_what_top_p_or_top_k_explain(toy):
    def gaps(setting, engine):
        gap = EngineGap.of(load_config(toy, [setting]).rollout, engine, torch.float32)
        return gap.unexplained(torch.zeros(3), torch.tensor([-0.2, 0.1, 1.0])).tolist()

    assert gaps("rollout.top_p=0.5", "vllm") == pytest.approx([0.2, 0, 0.30685], abs=1e-5)
    assert gaps("rollout.top_k=5", "vllm") == pytest.approx([0.2, 0, 0])
    assert gaps("rollout.top_p=0.5", "embedded") == pytest.approx([0.2, 0.1, 1])


def test_an_engine_that_stops_getting_the_weights_ends_the_run_saved(toy, tmp_path, monkeypatch):
    first = read_weights(toy.parent / "model")
    wake = EmbeddedEngine.wake
    monkeypatch.setattr(
        EmbeddedEngine, "wake", lambda self, weights: wake(self, ((n, first[n].clone()) for n, _ in weights))
    )
    settings = ["algorithm.name=grpo", "rollout.top_p=0.9", "actor.lr=0.01", "run.total_steps=5", NO_VALIDATION]
    with pytest.raises(RunError, match=r"after step 2, and saved.*agreed at earlier steps"):
        train_toy(toy, tmp_path, *settings)
