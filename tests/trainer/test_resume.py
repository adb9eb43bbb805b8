"""A run that is stopped or killed, and started again, against one that never was."""

import json
import os
import shutil
import signal

import pytest

from benchmarks.kill_and_resume import kill_rounds
from benchmarks.long_run import grown, resources
from prime_megatron.runs.checkpoints import Checkpoints
from tests.faults import fault, send, touch
from tests.jobs import Forked, train
from tests.toy import make_toy, pure, read_metrics, read_weights

# Two updates a step, and a stop in the warm-up of a cosine. An epoch is 8 prompts: two steps without a filter.
SCHEDULE = ["run.total_steps=4", "run.eval_every_steps=2", "actor.prompts_per_update=2", "actor.warmup_steps=3"]
SCHEDULE += ["actor.lr_schedule=cosine", "reward_model.warmup_steps=3", "reward_model.prompts_per_update=2"]
TP2_PP2 = ["parallel.tensor=2", "parallel.pipeline=2"]
OFFLOAD = [f"offload.{key}=true" for key in ("optimizer", "policy", "reference", "reward_model")]
STOP_AFTER_STEP_2 = [fault("rollout", 3, send, signal.SIGTERM)]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"), prompts=8)


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    """PRIME on one rank."""
    run = tmp_path_factory.mktemp("unbroken")
    train(toy, run, *SCHEDULE).wait()
    return run


@pytest.fixture(scope="module")
def stopped(toy, tmp_path_factory):
    """The same, with checkpoints of steps 1 and 2."""
    run = tmp_path_factory.mktemp("stopped")
    train(toy, run, *SCHEDULE, "checkpoint.every_steps=1", faults=STOP_AFTER_STEP_2).wait()
    return run


def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same(run, expected):
    """To the bit: exported weights, master weights and Adam's moments, counters, the data's position and metrics."""
    assert read_metrics(run) == read_metrics(expected)
    ours, theirs = (Checkpoints(each).newest(pytest.fail) for each in (run, expected))
    assert (ours.step, ours.position, ours.learners) == (theirs.step, theirs.position, theirs.learners)
    exports = [path for path in expected.glob("*model/model.safetensors") if path.parent.name != "best_model"]
    states = list(Checkpoints(expected).path(ours.step).rglob("*.distcp"))
    assert len(exports) == len(ours.learners) and len(states) >= 3 * len(exports)
    for path in [*exports, *states, *expected.glob("best_model/*")]:
        assert (run / path.relative_to(expected)).read_bytes() == path.read_bytes(), path


def distance(folder, other):
    weights = read_weights(other)
    return max((tensor.float() - weights[name]).abs().max().item() for name, tensor in read_weights(folder).items())


@pytest.mark.parametrize(
    ("algorithm", "ranks", "settings"),
    [
        ("pure", 1, []),
        ("dapo", 1, []),
        ("prime", 4, TP2_PP2),
        ("pure", 4, TP2_PP2),
        ("dapo", 4, TP2_PP2),
        ("prime", 1, ["model.dtype=bfloat16"]),
        ("prime", 1, OFFLOAD),
        ("prime", 2, ["model.dtype=bfloat16", *OFFLOAD]),
    ],
    ids=["pure", "dapo", "prime-tp2pp2", "pure-tp2pp2", "dapo-tp2pp2", "bf16", "offload", "dp2-bf16-offload"],
)
@pytest.mark.slow
def test_a_resumed_run_is_bit_identical(toy, tmp_path, algorithm, ranks, settings):
    settings = [*SCHEDULE, *settings, *(pure(toy) if algorithm == "pure" else [f"algorithm.name={algorithm}"])]
    whole, run = tmp_path / "whole", tmp_path / "run"
    train(toy, whole, *settings, ranks=ranks).wait()
    signal_to_last_rank = [fault("rollout", 3, send, signal.SIGTERM, rank=ranks - 1)]
    assert "Stopped after step 2" in train(toy, run, *settings, ranks=ranks, faults=signal_to_last_rank).wait().text
    if algorithm == "pure":
        assert read_metrics(run)[-1]["data/epoch"] == 1  # it stopped at an epoch's end
    assert "Continuing from the checkpoint of step 2" in train(toy, run, *settings, ranks=ranks).wait().text
    assert_same(run, whole)
    assert distance(run / "model", toy.parent / "model") > 1e-3


def test_prime_keeps_its_reward_model_and_schedule(toy, unbroken, stopped, tmp_path):
    run = copy(stopped, tmp_path)
    assert "Changed checkpoint.every_steps: 1 -> 50" in train(toy, run, *SCHEDULE).wait().text
    assert_same(run, unbroken)
    assert [record["actor/lr"] for record in read_metrics(run)[1:]] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3])
    assert min(distance(run / name, toy.parent / "model") for name in ("model", "reward_model")) > 1e-3


def test_the_layout_may_change_at_every_resume(toy, unbroken, stopped, tmp_path):
    run = copy(stopped, tmp_path)
    train(toy, run, *SCHEDULE, *TP2_PP2, ranks=4, faults=[fault("rollout", 2, send, signal.SIGTERM)]).wait()
    Forked("export", run, tmp_path / "exported").wait()
    assert 1e-4 < distance(tmp_path / "exported", unbroken / "model") < 1e-2  # a step short
    train(toy, run, *SCHEDULE, ranks=3).wait()
    assert max(distance(run / name, unbroken / name) for name in ("model", "reward_model")) < 1e-5
    for record, expected in zip(read_metrics(run), read_metrics(unbroken), strict=True):
        assert record == pytest.approx(expected, abs=1e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("phase", "entry", "saved_step"),
    [("eval", 1, 0), ("reward_update", 1, 1), ("policy_update", 2, 2), ("eval", 2, 2), ("eval", 3, 4)],
    ids=["first evaluation", "between the models' updates", "update before an evaluation", "evaluation", "last"],
)
def test_ctrl_c_in_any_phase_saves_a_whole_step(toy, unbroken, tmp_path, phase, entry, saved_step):
    job = train(toy, tmp_path, *SCHEDULE, faults=[fault(phase, entry, send, signal.SIGINT)]).wait()
    assert f"Stopped after step {saved_step}" in job.text
    assert Checkpoints(tmp_path).steps() == ([saved_step] if saved_step else [])
    assert not (tmp_path / "FINISHED").exists()
    train(toy, tmp_path, *SCHEDULE).wait()
    assert_same(tmp_path, unbroken)
    if saved_step == 4:  # an extension keeps the evaluation that was made good
        train(toy, tmp_path, *SCHEDULE, "run={total_steps: 5, eval_every_steps: 0}").wait()
        assert read_metrics(tmp_path)[:5] == read_metrics(unbroken)


def test_a_stop_file_stops_the_run_unless_it_is_a_leftover(toy, tmp_path):
    (tmp_path / "STOP").touch()
    os.utime(tmp_path / "STOP", (0, 0))
    job = train(toy, tmp_path, *SCHEDULE, ranks=2, faults=[fault("scoring", 1, touch, tmp_path / "STOP")]).wait()
    assert "Stopped after step 1" in job.text
    assert not (tmp_path / "STOP").exists()


def test_checkpoints_go_by_minutes_too(toy, tmp_path):
    train(
        toy,
        tmp_path,
        "run.total_steps=3",
        "checkpoint.every_steps=0",
        "checkpoint.every_minutes=1e-9",
        "checkpoint.keep_best=false",
    ).wait()
    assert Checkpoints(tmp_path).steps() == [3, 2]


def test_a_kill_between_the_two_models_saves_keeps_the_only_checkpoint(toy, unbroken, tmp_path):
    settings = [*SCHEDULE, "checkpoint.every_steps=1", "checkpoint.keep=1", "checkpoint.in_background=false"]
    train(toy, tmp_path, *settings, faults=[fault("checkpoint", 4, send, signal.SIGKILL)]).wait(-signal.SIGKILL)
    assert [path.name for path in tmp_path.glob("checkpoints/partial/*")] == ["policy"]
    job = train(toy, tmp_path, *settings).wait()
    assert "The last save was cut short" in job.text and "Continuing from the checkpoint of step 1" in job.text
    assert_same(tmp_path, unbroken)


def test_a_truncated_checkpoint_gives_way_to_the_one_before(toy, unbroken, stopped, tmp_path):
    run = copy(stopped, tmp_path)
    next(run.glob("checkpoints/step_000002/reward_model/exp_avg/*.distcp")).write_bytes(b"PK")
    job = train(toy, run, *SCHEDULE).wait()
    assert "step_000002 is damaged" in job.text and "Continuing from the checkpoint of step 1" in job.text
    assert_same(run, unbroken)


@pytest.mark.slow
def test_random_kills(toy, tmp_path):
    assert len(list(kill_rounds(toy, tmp_path, kills=4, seed=1))) == 4


def test_a_kill_during_the_export_is_made_good(toy, unbroken, tmp_path):
    last_export = fault("sync", 4 + 3 + 1 + 2, send, signal.SIGKILL)  # rollouts, evaluations, best_model/
    train(toy, tmp_path, *SCHEDULE, faults=[last_export]).wait(-signal.SIGKILL)
    assert (tmp_path / "model").exists() and not (tmp_path / "reward_model").exists()
    train(toy, tmp_path, *SCHEDULE).wait()
    assert_same(tmp_path, unbroken)
    assert (tmp_path / "FINISHED").exists()


def test_a_finished_run_says_so_and_touches_nothing_until_its_model_is_gone(toy, unbroken, tmp_path):
    run = copy(unbroken, tmp_path)
    before = contents(run)
    for steps in (4, 3):
        assert "has finished its 4 steps" in train(toy, run, *SCHEDULE, f"run.total_steps={steps}").wait().text
    assert contents(run) == before
    shutil.rmtree(run / "model")
    train(toy, run, *SCHEDULE).wait()
    assert_same(run, unbroken)


def test_raising_total_steps_extends_a_run(toy, unbroken, tmp_path):
    train(toy, tmp_path, *SCHEDULE, "run.total_steps=2").wait()
    train(tmp_path / "config.yaml", tmp_path, "run.total_steps=4").wait()
    assert_same(tmp_path, unbroken)


def test_lowering_total_steps_below_the_checkpoint_ends_the_run_there(toy, stopped, tmp_path):
    run = copy(stopped, tmp_path)
    assert "past run.total_steps" in train(toy, run, *SCHEDULE, "run.total_steps=1").wait().text
    assert Checkpoints(run).steps() == [2, 1] and read_metrics(run) == read_metrics(stopped)
    Forked("export", run / "checkpoints/step_000002", tmp_path / "exported").wait()
    assert distance(run / "model", tmp_path / "exported") == 0


def test_another_experiment_is_refused_and_changes_nothing(toy, unbroken, tmp_path):
    run, other = copy(unbroken, tmp_path), make_toy(tmp_path / "other", prompts=9, seed=5).parent
    before = contents(run)
    changes = [f"model.path={other / 'model'}", f"data.train_files=[{other / 'train.jsonl'}]", "algorithm.name=dapo"]
    text = train(toy, run, *SCHEDULE, *changes).wait(2).text
    assert "algorithm.name: 'prime' -> 'dapo'" in text and text.count("(the contents differ)") == 2
    assert "which this run replaces" in train(toy, run, f"model.path={run / 'model'}").wait(2).text
    assert contents(run) == before


def test_a_users_files_survive_a_new_run(toy, tmp_path):
    shutil.copy(toy, tmp_path / "config.yaml")
    (tmp_path / "notes.txt").write_text("mine")
    shutil.copytree(toy.parent / "prm", tmp_path / "model")
    before = contents(tmp_path)
    assert "would replace its model" in train(toy, tmp_path).wait(2).text
    assert contents(tmp_path) == before
    (tmp_path / "model").rename(tmp_path / "mine")
    train(tmp_path / "config.yaml", tmp_path, "run.total_steps=1").wait()
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (tmp_path / "config.original.yaml").read_text() == toy.read_text()


def test_train_prm_resumes_and_keeps_to_its_own_folder(toy, unbroken, tmp_path):
    rows = [
        {"prompt": f"{row:b}", "completions": ["ab" * (row % 3 + 1), "ba"], "labels": [True, row % 2 == 0]}
        for row in range(6)
    ]
    (tmp_path / "steps.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"data.{key}_files=[{tmp_path / 'steps.jsonl'}]" for key in ("train", "val")] + ["run.total_steps=5"]
    settings += [f"prm_training.{each}" for each in ("solutions_per_step=4", "head_steps=2", "lr=1e-3")]
    whole, run = tmp_path / "whole", tmp_path / "run"

    def train_prm(run_dir, **options):
        return Forked("train-prm", toy, f"run.dir={run_dir}", *settings, **options)

    train_prm(whole).wait()
    for step, entry in [(1, 1), (2, 1), (4, 2)]:  # among the head's steps, at their end, and among the body's
        job = train_prm(run, faults=[fault("reward_update", entry, send, signal.SIGTERM)]).wait()
        assert f"Stopped after step {step}" in job.text
    train_prm(run).wait()
    assert_same(run, whole)
    Forked("export", run, tmp_path / "exported").wait()
    assert distance(tmp_path / "exported", whole / "reward_model") == 0

    assert "holds a run of `train-prm`" in train(toy, run).wait(2).text
    assert "holds a run of `train`" in train_prm(unbroken).wait(2).text


@pytest.mark.slow
def test_nothing_grows_over_a_run(toy, tmp_path):
    counts = resources(toy, tmp_path, steps=60)
    assert not grown(counts), counts
