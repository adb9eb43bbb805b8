"""What a resumed run or a branch makes of edited files and other settings."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from prime_megatron.runs.checkpoints import Checkpoints, Manifest
from prime_megatron.support.user_sources import source_files
from prime_megatron.trainer.changes import changes_the_measure
from prime_megatron.trainer.inputs.identity import Identity, with_contents
from prime_megatron.trainer.resuming import check_continues
from tests.jobs import train
from tests.tiny import save_tiny, tiny_tokenizer
from tests.toy import CHARACTERS, make_toy, read_weights

FILES = {
    "train.jsonl": '{"question": "1", "answer": "1"}\n',
    "val.jsonl": '{"question": "2", "answer": "2"}\n',
    "own/reward.py": "import json\nfrom rules import limit\ndef score(): ...\ndef other(): ...\n",
    "own/rules.py": "limit = 1\n",
    "own/unrelated.py": "",
    "games/__init__.py": "",
    "games/maze.py": "def walls():\n    from . import tiles\nclass Maze:\n    def step(self, text): ...\n",
    "games/tiles.py": "",
    "loss.py": "def loss(): ...\n",
    "chat.jinja": "{{ messages }}",
}
SETTINGS = {
    "run.dir": "run",
    "model.path": "a/b",
    "data": {"train_files": "train.jsonl", "val_files": "val.jsonl", "chat_template_file": "chat.jinja"},
    "reward.function": "own/reward.py:score",
    "rollout": {"environment": "games.maze:Maze", "max_turns": 3},
    "actor.loss": "loss.py:loss",
}
ROWS = Identity("train", {"data.train_files": "rows"})


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    config = load_config(SETTINGS)
    contents = with_contents(ROWS, config).contents
    return Manifest("train", 5, 0, None, {}, ROWS.fingerprints, config.model_dump(mode="json"), contents=contents)


def resume(manifest, *overrides, identity=ROWS):
    """The keys that are listed, and whether accuracies are no longer compared."""
    config = load_config(SETTINGS, overrides)
    identity = with_contents(identity, config)
    keys = [line.partition(":")[0] for line in check_continues(manifest, config, identity)]
    return keys, changes_the_measure(manifest, config, identity)


@pytest.mark.parametrize(
    ("name", "keys", "other_measure"),
    [
        ("val.jsonl", ["data.val_files"], True),
        ("own/reward.py", ["reward.function"], True),
        ("own/rules.py", ["reward.function"], True),
        ("games/maze.py", ["rollout.environment"], True),
        ("games/tiles.py", ["rollout.environment"], True),
        ("chat.jinja", ["data.chat_template_file"], True),
        ("loss.py", ["actor.loss"], False),
        ("train.jsonl", ["data.train_files"], False),
        ("own/unrelated.py", [], False),
    ],
)
def test_an_edit_is_listed_whatever_the_files_time(manifest, name, keys, other_measure):
    os.utime(name, (2**31, 2**31))
    assert resume(manifest) == ([], False)
    Path(name).write_text(FILES[name] + "\n")
    os.utime(name, (0, 0))
    assert resume(manifest) == (keys, other_measure)


@pytest.mark.parametrize(
    ("override", "other_measure"),
    [
        ("data.val_files=moved.jsonl", False),
        ("reward.function=moved/reward.py:score", False),
        ("eval.n=4", False),
        ("actor.lr=0.1", False),
        ("data.val_files=train.jsonl", True),
        ("data.val_files=builtin:sums/test", True),
        ("reward.function=own/reward.py:other", True),
        ("reward.kwargs.strict=true", True),
        ("eval.max_prompts=1", True),
        ("eval.temperature=0", True),
        ("data.max_prompt_length=5", True),
        ("rollout.environment=null", True),
    ],
)
def test_only_what_changes_the_measure_ends_the_comparing(manifest, override, other_measure):
    shutil.copy("val.jsonl", "moved.jsonl")
    shutil.copytree("own", "moved")
    assert resume(manifest, override) == ([override.partition("=")[0]], other_measure)


def test_rows_that_are_now_read_differently_go_on_only_if_their_bytes_are_the_same(manifest):
    reread = Identity("train", {"data.train_files": "other rows"})
    assert resume(manifest, identity=reread) == (["data.train_files"], False)
    assert (
        "data.train_files"
        in resume(replace(manifest, contents={}), identity=replace(reread, earlier_data=lambda: ["rows"]))[0]
    )
    for stored, overrides in [(manifest, ["data.columns.question=answer"]), (replace(manifest, contents={}), [])]:
        with pytest.raises(UserError, match="the contents differ"):
            resume(stored, *overrides, identity=reread)
    Path("train.jsonl").write_text(FILES["val.jsonl"])
    with pytest.raises(UserError, match="the contents differ"):
        resume(manifest, identity=reread)


def test_of_an_installed_package_only_its_own_modules_are_read():
    assert {path.parent.name for path in source_files("json.decoder:JSONDecoder")} == {"json"}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


def test_an_edited_reward_function_is_no_gain_of_100_points(toy, tmp_path):
    run, reward = tmp_path / "run", tmp_path / "reward.py"
    for steps, value in [(1, 0.0), (2, 1.0)]:
        reward.write_text(f"def score(data_source, solution_str, ground_truth, extra_info=None):\n    return {value}\n")
        os.utime(reward, (0, 0))  # nor may cached bytecode hide the edit
        settings = [f"reward.function={reward}:score", "algorithm.name=grpo", f"run.total_steps={steps}"]
        text = train(toy, run, *settings).wait().text
    assert f"Changed reward.function: the contents of '{reward}:score' were edited" in text
    assert "Held-out accuracy: 100.0% at step 2. Before" in text and "+100" not in text
    assert '"val/acc":[[2,1.0],[2,1.0]]' in (run / "report.html").read_text()
    assert json.loads((run / "best_model/best.json").read_text())["step"] == 2
    assert (run / "best_model_earlier_step_000000/model.safetensors").exists()


def test_a_branch_starts_from_the_reward_model_that_it_names(toy, tmp_path):
    save_tiny(other := tmp_path / "other", tiny_tokenizer(CHARACTERS), vocab_size=13, seed=7, hidden_size=16)
    train(toy, tmp_path / "run", "run.total_steps=1", "data.val_files=[]").wait()
    settings = [f"run.start_from={tmp_path / 'run'}", f"reward_model={{path: {other}, lr: 0}}", "data.val_files=[]"]
    assert f"starts from {other} and not from" in train(toy, tmp_path / "branch", *settings).wait().text
    torch.testing.assert_close(read_weights(tmp_path / "branch/reward_model"), read_weights(other), rtol=0, atol=0)
    learners = Checkpoints(tmp_path / "branch").newest(pytest.fail).learners
    assert (learners["policy"].updates, learners["reward_model"].updates) == (2, 1)
