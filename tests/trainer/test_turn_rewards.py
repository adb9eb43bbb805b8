"""Whole runs with an environment that rewards turns and grades itself, on rows that have no answer."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import yaml

from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from prime_megatron.runs.samples import read_samples
from prime_megatron.trainer.inputs.rl import Inputs
from tests.jobs import Forked, train
from tests.toy import make_toy, read_metrics, train_toy
from tests.trainer.test_model_kinds import assert_near_run
from tests.trainer.test_resume import assert_same

FILE = Path(__file__).with_name("environments.py")
MAX_TURNS = 4
CORRIDOR = [f"rollout={{environment: '{FILE}:Corridor', max_turns: {MAX_TURNS}}}", "data.max_response_length=40"]
TURN_CREDIT = ["algorithm.name=grpo", "credit.turns={source: turns, gamma: 0.5}"]
READS_THE_BATCH = """
import prime_megatron

class Own(prime_megatron.CreditSource):
    def advantages(self, batch):
        assert [len(each) for each in batch.observations] == batch.turn_ends.sum(1).tolist()
        assert all(each[0] == f"{question}=" for each, question in zip(batch.observations, batch.questions))
        assert {text for each in batch.observations for text in each[1:]} == {"0=", "1="}
        return batch.turn_rewards
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    path = make_toy(tmp_path_factory.mktemp("toy"))
    for file in path.parent.glob("*.jsonl"):
        file.write_text(file.read_text().replace(', "answer": "1"', ""))
    config = yaml.safe_load(path.read_text())
    config["rollout"] |= {"environment": f"{FILE}:Corridor", "max_turns": MAX_TURNS}
    config["data"]["max_response_length"] = 40
    config |= {"reward": {}, "reward_model": {}, "tracking": {"dump_rollouts": "jsonl", "sample_groups": 4}}
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(scope="module")
def run(toy):
    toy.with_name("own.py").write_text(READS_THE_BATCH)
    own = [f"credit.own.source={toy.parent}/own.py:Own", "credit.values={source: monte_carlo, completions: 2}"]
    return train_toy(toy, toy.with_name("whole"), *TURN_CREDIT, *own, "rollout.n=8", "run.total_steps=1")


def dumped(run, pattern="train/*"):
    files = sorted(run.glob(f"rollouts/{pattern}"))
    return [json.loads(line) for path in files for line in path.read_text().splitlines()]


def warnings_of(run):
    return "".join(path.read_text() for path in run.glob("warnings.jsonl"))


def assert_follows_the_corridor(rows):
    """Check dumped rows against the corridor's rules, played again here."""
    for row in rows:
        place, rewards = int(row["prompt"][0]) % 2, []
        is_cut_off = row["token_ids"][-1] != 0 if "token_ids" in row else len(row["turns"]) > row["components"]["moves"]
        for turn in row["turns"][: len(row["turns"]) - is_cut_off]:
            move = 1 if turn.count("a") > turn.count("b") else -min(place, 1)
            place, rewards = place + move, [*rewards, {1: 0.5, 0: None, -1: -0.25}[move]]
        assert row["turn_rewards"] == rewards + [None] * is_cut_off
        assert (row["status"], row["acc"], row["score"]) == ("graded", place == 2, 2 * (place == 2))
        assert row["components"] == {"moves": len(rewards)}


def assert_has_turn_advantages(rows, gamma):
    """Check the dumped credit of one step against a plain rendering of the formula."""
    step_groups, turns_of_row = defaultdict(list), []
    for row in rows:
        value, turns = 0.0, []
        for number, observation in reversed(list(enumerate([None, *row["replies"]]))):
            value = (row["turn_rewards"][number] or 0) + (gamma * value if turns else row["score"])
            step_groups[row["position"], observation].append(value)
            turns.insert(0, (value, step_groups[row["position"], observation]))
        turns_of_row.append(turns)
    for row, turns in zip(rows, turns_of_row, strict=True):
        numbers = [row["token_ids"][:at].count(0) for at in range(len(row["token_ids"]))]
        expected = [turns[number][0] - fmean(turns[number][1]) for number in numbers]
        assert row["credit"]["turns"] == pytest.approx(expected, abs=1e-6)
    assert any(any(row["credit"]["turns"]) for row in rows)


def test_the_environment_grades_however_a_response_ends(run):
    rows, (before, record) = dumped(run), read_metrics(run)
    assert_follows_the_corridor(rows + dumped(run, "val/*"))
    endings = {"length" if row["truncated"] else "goal" if row["acc"] else len(row["turns"]) for row in rows}
    assert endings == {"length", "goal", MAX_TURNS}
    assert record["reward/acc"] == fmean(row["acc"] for row in rows)
    assert record["reward/moves"] == fmean(row["components"]["moves"] for row in rows)
    assert before["val/score"] == 2 * before["val/acc"] > 0
    assert 0 < record["credit/values/prompt_value"] < 1  # completions are graded by it too
    assert not warnings_of(run)


def test_turn_advantages_follow_the_formula_and_join_the_recipes(run):
    rows = dumped(run)
    assert_has_turn_advantages(rows, gamma=0.5)
    for row in rows:
        rest = [total - sum(own) for total, *own in zip(row["advantages"], *row["credit"].values(), strict=True)]
        assert rest == pytest.approx(rest[:1] * len(rest), abs=1e-5)


def test_turn_rewards_reach_the_metrics_the_samples_and_a_source(run):
    rows, (before, record) = dumped(run), read_metrics(run)
    for value, some in ((record["rollout/turn_reward"], rows), (before["val/turn_reward"], dumped(run, "val/*0.*"))):
        assert value == pytest.approx(fmean(sum(filter(None, row["turn_rewards"])) for row in some))
    shown = [each for group in read_samples(run / "samples/step_000001.jsonl") for each in group["responses"]]
    for row, response in zip(rows, shown, strict=True):
        ends = [at for at, token in enumerate(row["token_ids"]) if token == 0]
        expected = {end: reward for end, reward in zip(ends, row["turn_rewards"], strict=False) if reward}
        assert {each["end"]: each["reward"] for each in response.get("turn_rewards", ())} == expected
        assert row["credit"]["own"] == [expected.get(at, 0) for at in range(len(row["token_ids"]))]


def test_rewards_and_grades_survive_partial_rollouts_and_a_resume(toy, tmp_path):
    settings = [*TURN_CREDIT, "rollout={max_staleness: 2, max_sequences: 12}", "data.val_files=[]"]
    whole = train_toy(toy, tmp_path / "whole", *settings, "run.total_steps=3")
    train_toy(toy, tmp_path / "run", *settings, "run.total_steps=1")
    assert_same(train_toy(toy, tmp_path / "run", *settings, "run.total_steps=3"), whole)
    assert dumped(tmp_path / "run") == dumped(whole)
    assert_follows_the_corridor(dumped(whole))
    assert max(record["rollout/staleness"] for record in read_metrics(whole)) >= 1


def test_a_failing_grade_unread_rewards_and_an_unused_function_are_told(toy, tmp_path):
    own = [f"rollout={{environment: '{FILE}:FailsToGrade', n: 8}}", f"reward.function={toy.parent}/reward.py:absent"]
    own += ["credit.turns.weight=0", "tracking.dump_rollouts=parquet", "data.val_files=[]", "run.total_steps=1"]
    (record,) = read_metrics(train_toy(toy, tmp_path, *TURN_CREDIT, *own))
    rows = pq.read_table(tmp_path / "rollouts/train/step_000001.parquet").to_pylist()
    failed = [row for row in rows if row["status"] == "error"]
    assert record["reward/errors"] == record["rollout/environment_failures"] == len(failed) > 0
    assert all("no such score" in row["error"] and len(row["turn_rewards"]) >= 3 for row in failed)
    for warning in ("no such score", "rewards are only logged", "reward.function has no effect: the environment's"):
        assert warning in warnings_of(tmp_path)


@pytest.mark.slow
def test_eval_and_label_take_the_environments_grade(toy, tmp_path):
    labelling = Forked("label", toy, f"run.dir={tmp_path}", "label={max_prompts: 2, completions: 2}")
    text = Forked("eval", toy, f"run.dir={tmp_path}", "eval.n=2").wait().text
    assert "Grading: by the environment's grade()" in text and re.search(r"whose rewards add up to -?\d", text)
    (folder,) = tmp_path.glob("eval/*")
    rows = [json.loads(line) for line in (folder / "responses.jsonl").read_text().splitlines()]
    assert_follows_the_corridor(rows)
    summary = json.loads((folder / "summary.json").read_text())["sources"]["all"]
    assert summary["accuracy"]["value"] == pytest.approx(fmean(row["acc"] for row in rows))
    labelling.wait()
    labelled = [json.loads(line) for line in (tmp_path / "label/steps.jsonl").read_text().splitlines()]
    assert {bool(label) for row in labelled for label in row["labels"]} == {False, True}


@pytest.mark.slow
def test_audit_takes_the_environments_grade(toy, tmp_path):
    Forked("audit", toy, f"run.dir={tmp_path}", *TURN_CREDIT, "audit={steps: 4, reference_responses: 64}").wait()
    summary = json.loads((tmp_path / "audit/summary.json").read_text())
    assert 0 != summary["alignment"] != summary["outcome_alignment"]


@pytest.mark.slow
def test_rewards_and_grades_come_back_from_a_rollout_rank(toy, tmp_path):
    expected = train_toy(toy, tmp_path / "one", *TURN_CREDIT)
    train(toy, tmp_path / "apart", *TURN_CREDIT, "rollout.ranks=1", ranks=2).wait()
    assert_near_run(tmp_path / "apart", expected, toy.with_name("model"))
    assert_follows_the_corridor(dumped(tmp_path / "apart", "*/*"))
    assert_has_turn_advantages(dumped(tmp_path / "apart", "train/*1.*"), gamma=0.5)


def test_answers_are_needed_only_if_the_environment_does_not_grade(toy, capsys):
    assert not Inputs.load(load_config(toy, ["algorithm.name=prime"])).warnings
    main(["data", str(toy.with_name("train.jsonl")), "--config", str(toy)])
    assert "The environment's grade() needs none" in capsys.readouterr().out
    with pytest.raises(UserError, match="no column that is recognised as the answer"):
        Inputs.load(load_config(toy, [f"rollout.environment={FILE}:Counting"]))
    with pytest.raises(UserError, match=r"credit\.turns compares turns"):
        Inputs.load(load_config(toy, [*TURN_CREDIT, "rollout.max_turns=1"]))
