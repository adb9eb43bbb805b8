"""Whole runs in which an environment replies."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from prime_megatron.config import load_config
from prime_megatron.errors import RunError, UserError
from prime_megatron.rewards.sandbox import sandbox_report
from prime_megatron.runs.samples import read_samples
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from tests.backend.test_parity import assert_near, gradients
from tests.jobs import Forked, train
from tests.rollouts import first_rollout
from tests.tiny import save_tiny, tiny_tokenizer
from tests.toy import make_toy, pure, read_metrics, train_toy
from tests.trainer.test_model_kinds import assert_near_run
from tests.trainer.test_resume import assert_same

FILE = Path(__file__).with_name("environments.py")
TURNS = [f"rollout={{environment: '{FILE}:Counting', max_turns: 3}}", "data={max_response_length: 48, val_files: []}"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


def dumped(run):
    return [json.loads(line) for path in sorted(run.glob("rollouts/train/*")) for line in path.read_text().splitlines()]


def test_log_probs_and_gradients_equal_a_plain_rendering_with_the_mask(toy):
    config = load_config(str(toy), [*TURNS, "algorithm.name=grpo", "actor.max_tokens_per_micro_batch=70"])
    with open_trainer(Context(config)) as trainer:
        rollout = first_rollout(trainer)
        batch, advantages = rollout.batch, torch.linspace(-1, 1, len(rollout.batch.tokens))
        log_probs = trainer.policy.log_probs(batch)
        trainer.policy.update(batch, advantages, 0.0)
        with trainer.context.offloader.phase("policy_update", "policy"):
            trainer.policy.learner.step = lambda *_: 0.0  # which would clip the gradient
            trainer.policy._update(batch, advantages, 0.0)
            ours = gradients(trainer.policy.learner)

    hf, expected, reply_tokens = transformers.AutoModelForCausalLM.from_pretrained(config.model.path), [], 0
    for group in rollout.kept:
        for response in group.responses():
            ids, mask = torch.tensor(group.prompt.token_ids + response.token_ids), torch.ones(len(response.token_ids))
            for start, end in response.turns.replies:
                assert (
                    response.token_ids[start - 1] == 0
                    and trainer.inputs.tokenizer.decode(ids[-len(mask) :][start:end].tolist()).strip("a") == "="
                )
                mask[start:end], reply_tokens = 0, reply_tokens + end - start
            each = hf(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[-len(mask) :, 0]
            expected.append(each[mask.bool()])
    expected = torch.cat(expected)
    (-advantages * expected).mean().backward()
    assert reply_tokens > 20
    torch.testing.assert_close(log_probs, expected.detach(), atol=1e-5, rtol=0)
    torch.testing.assert_close(batch.rollout_log_probs, expected.detach(), atol=1e-5, rtol=0)
    for name, gradient in ours.items():
        assert_near(gradient, hf.get_parameter(name).grad, 2e-4, name)


@pytest.fixture(scope="module")
def one_rank(toy):
    more = ["tracking={dump_rollouts: jsonl, sample_groups: 4}", "algorithm.kl_coef=0.05"]
    settings = {"prime": [*TURNS, *more, "algorithm.filter_truncated=false"], "pure": [*TURNS, *more, *pure(toy)]}
    return {name: (train_toy(toy, toy.with_name(name), *each), each) for name, each in settings.items()}


def test_the_last_turn_is_graded_and_replies_count_toward_the_length(one_rank):
    run, _ = one_rank["pure"]
    rows = dumped(run)
    assert {len(row["turns"]) for row in rows} == {1, 2, 3}
    for row in rows:
        assert row["acc"] == (row["turns"][-1].count("a") > row["turns"][-1].count("b"))
        assert row["tokens"] <= 48 and len(row["replies"]) == len(row["turns"]) - 1
        assert len(row["replies"]) < 2 or len(row["replies"][1]) == len(row["replies"][0]) + 1  # one instance
    first = read_metrics(run)[0]
    assert first["rollout/turns"] == sum(len(row["turns"]) for row in rows[:16]) / 16
    assert first["rollout/tokens"] == 16 * (first["rollout/response_length"] - first["rollout/reply_tokens"])
    assert first["rollout/logprob_gap"] < 1e-5


def test_an_environment_without_rewards_or_a_grade_gives_what_it_gave_in_version_0_2(one_rank):
    stored = (Path(__file__).parents[1] / "fixtures/turns_of_0.2.jsonl").read_text().splitlines()
    run, _ = one_rank["pure"]
    for row, expected in zip(dumped(run), map(json.loads, stored), strict=True):
        assert {key: row[key] for key in expected} == expected
    assert "rollout/turn_reward" not in read_metrics(run)[0]


def test_a_reply_that_does_not_fit_truncates_the_response(toy, tmp_path):
    own = [f"rollout.environment={FILE}:Talkative", "algorithm.name=grpo", "tracking.dump_rollouts=jsonl"]
    rows = dumped(train_toy(toy, tmp_path, *TURNS, *own, "run.total_steps=1"))
    assert all(row["truncated"] and not row["replies"] for row in rows) and min(row["tokens"] for row in rows) < 20


@pytest.mark.parametrize("algorithm", ["prime", "pure"])
def test_credit_falls_on_the_models_tokens_only(one_rank, algorithm):
    groups = read_samples(one_rank[algorithm][0] / "samples/step_000001.jsonl")
    responses = [response for group in groups for response in group["responses"] if "replies" in response]
    assert len(responses) > 4 and any(any(response["process_rewards"]) for response in responses)
    for response in responses:
        assert len(response["pieces"]) == len(response["advantages"]) == len(response["process_rewards"])
        for reply in response["replies"]:
            assert response["pieces"][reply["after"]] == "" and reply["text"].startswith("aa")
            assert algorithm == "prime" or reply["after"] in [step["end"] for step in response["steps"]]


def test_a_step_function_and_experts_take_turns_too(tmp_path):
    toy = make_toy(tmp_path, family="qwen3_moe")
    function = ["algorithm.name=pure", f"reward_model.function={FILE}:steps_without_replies"]
    for record in read_metrics(train_toy(toy, tmp_path / "run", *TURNS, *function)):
        assert record["rollout/logprob_gap"] < 1e-5 and record["moe/replayed_fraction"] == 1
        assert record["prm/steps_per_response"] >= record["rollout/turns"] > 1


@pytest.mark.parametrize("staleness", [0, 2])
def test_resuming_is_exact_and_rebuilds_an_environments_state(toy, tmp_path, staleness):
    settings = [*TURNS, "algorithm.name=grpo", f"rollout.max_staleness={staleness}", "tracking.dump_rollouts=jsonl"]
    whole = train_toy(toy, tmp_path / "whole", *settings, "run.total_steps=5")
    train_toy(toy, tmp_path / "run", *settings, "run.total_steps=1")
    assert_same(train_toy(toy, tmp_path / "run", *settings, "run.total_steps=5"), whole)
    assert max(record["rollout/staleness"] for record in read_metrics(whole)) >= min(staleness, 1)
    twice = [row["replies"] for row in dumped(whole) if len(row["replies"]) == 2]
    assert len(twice) > 10 and all(len(second) == len(first) + 1 for first, second in twice)


def test_a_slow_call_holds_up_no_other_response(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVIRONMENT_LOGS", str(tmp_path))
    own = [
        f"rollout={{environment: '{FILE}:OneWaitsForTheOthers', environment_timeout_seconds: 60}}",
        "run.total_steps=1",
    ]
    (record,) = read_metrics(train_toy(toy, tmp_path / "run", *TURNS, *own, "algorithm.name=grpo", "rollout.n=8"))
    assert record["rollout/environment_failures"] == 0 and record["rollout/turns"] > 2


def test_failures_are_counted_and_shown(toy, tmp_path):
    own = [f"rollout={{environment: '{FILE}:Flaky', environment_timeout_seconds: 1, n: 24}}", "run.total_steps=1"]
    train_toy(toy, tmp_path, *TURNS, *own, "algorithm.name=grpo", "tracking.dump_rollouts=jsonl")
    (record,), failed = read_metrics(tmp_path), [row for row in dumped(tmp_path) if row["error"]]
    causes = {1: "no such door", 2: "process died", 3: "text or None", 4: "environment_timeout_seconds"}
    assert {len(row["turns"][0]) for row in failed} == set(causes)
    assert all(causes[len(row["turns"][0])] in row["error"] and row["acc"] == 0 for row in failed)
    assert record["rollout/environment_failures"] == record["reward/errors"] + record["reward/timeouts"] == len(failed)
    assert "rollout.environment failed" in (tmp_path / "warnings.jsonl").read_text()


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("Broken", RunError, "no such door"),
        ("Absent", UserError, "has no function Absent"),
        ("steps_without_replies", UserError, "must be a class with a method step"),
    ],
)
def test_an_unusable_environment_stops_the_run(toy, tmp_path, name, error, message):
    with pytest.raises(error, match=message):
        train_toy(toy, tmp_path, *TURNS, f"rollout.environment={FILE}:{name}")


def test_an_environment_without_a_second_turn_is_warned_of(toy, tmp_path):
    train_toy(toy, tmp_path, *TURNS, "rollout.max_turns=1", "run.total_steps=1")
    assert "rollout.environment has no effect: rollout.max_turns is 1" in (tmp_path / "warnings.jsonl").read_text()
    assert read_metrics(tmp_path)[0]["rollout/turns"] == 1


@pytest.mark.skipif(sandbox_report()[0] == "none", reason="needs a sandbox")
@pytest.mark.parametrize("form", ["code_block", "chat_template"])
def test_python_replies_and_a_box_that_it_prints_earns_nothing(toy, tmp_path, form):
    """The model's tokens are whole calls and whole answers."""
    code = "print(chr(92) + 'boxed{%d}' % (3 - 2))"
    call = json.dumps({"name": "python", "arguments": {"code": code}})
    calls = {"code_block": f"```python\n{code}\n```", "chat_template": f"<tool_call>{call}</tool_call>"}
    tokenizer = tiny_tokenizer("=")
    tokenizer.add_tokens([calls[form], "\\boxed{1}", " so"])
    tokenizer.backend_tokenizer.model.fuse_unk = True
    tokenizer.chat_template += "{# tools #}"
    save_tiny(tmp_path / "model", tokenizer, vocab_size=len(tokenizer), spread=0.02)
    own = [f"model.path={tmp_path}/model", f"rollout={{environment: python, tool_format: {form}, n: 8}}"]
    own += ["reward.function=null", "algorithm.name=grpo", "tracking.dump_rollouts=jsonl", "run.total_steps=1"]
    rows = [row for row in dumped(train_toy(toy, tmp_path / "run", *TURNS, *own)) if row["replies"]]
    assert any("\\boxed{1}" in row["replies"][0] for row in rows) and {row["acc"] for row in rows} == {0, 1}
    for row in rows:
        assert all(calls[form] in turn for turn in row["turns"][:-1])
        assert form == "chat_template" or all(turn.endswith("```") for turn in row["turns"][:-1])
        assert not row["acc"] or "\\boxed{1}" in row["turns"][-1]


def test_eval_has_the_environment(toy, tmp_path):
    job = Forked("eval", toy, f"run.dir={tmp_path}", TURNS[0], "data.max_response_length=48").wait()
    (file,) = tmp_path.glob("eval/*/responses.jsonl")
    assert "turns on average" in job.text and any(json.loads(line)["replies"] for line in file.read_text().splitlines())


def test_sft_masks_the_replies_and_turns_of_weight_zero(toy, tmp_path):
    turns = [("user", "12", 1), ("assistant", "ab", 1), ("tool", "333", 1), ("assistant", "b", 0), ("user", "1", 1)]
    messages = [{"role": role, "content": text, "weight": weight} for role, text, weight in [*turns, turns[1]]]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    own = f"data={{train_files: {tmp_path}/rows.jsonl, val_files: [], max_response_length: 32}}"
    Forked("sft", toy, f"run.dir={tmp_path}/run", own, "run.total_steps=1").wait()
    model = transformers.AutoModelForCausalLM.from_pretrained(toy.with_name("model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy.with_name("model"))
    ids = torch.tensor([tokenizer.encode("12=ab<eos>333=b<eos>1=ab<eos>")])
    expected = model(ids, labels=ids.where(torch.tensor([each == "1" for each in "00011100000000111"]), -100)).loss
    assert read_metrics(tmp_path / "run")[0]["sft/loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "layout"),
    [("prime", "parallel={tensor: 2, pipeline: 2}"), ("prime", "parallel={}"), ("pure", "parallel.tensor=2"),
     ("pure", "parallel={context: 2, pipeline: 2}"), ("pure", "rollout.ranks=1")],
)  # fmt: skip
def test_whole_steps_are_the_same_in_every_layout(toy, one_rank, tmp_path, algorithm, layout):
    expected, settings = one_rank[algorithm]
    train(toy, tmp_path, *settings, layout, ranks=4 if "pipeline" in layout else 2).wait()
    assert_near_run(tmp_path, expected, toy.with_name("model"))
