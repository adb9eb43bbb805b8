"""The built-in maze, and its preset."""

import pytest

from prime_megatron.config import load_config
from prime_megatron.data.builtin import rows
from prime_megatron.data.maze import CELLS, EXIT, MOVES, Maze
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.trainer.rl import train
from tests.toy import read_metrics


def after(cell, text):
    return Maze(cell).step(text) or EXIT


def test_every_start_is_within_six_moves_of_the_exit_and_has_no_answer():
    near = {EXIT}
    for _ in range(6):
        assert near != set(CELLS)
        near |= {cell for cell in CELLS for move in MOVES if after(cell, move) in near}
    assert near == set(CELLS)
    assert rows("maze") == [{"prompt": [{"role": "user", "content": cell}]} for cell in CELLS if cell != EXIT]


def test_walls_stop_a_move_and_only_the_exit_is_graded_right():
    maze = Maze("(b3)")
    assert [maze.step(text) for text in ("left", "no move", "not up, but right")] == ["(b3)", "(b3)", "(c3)"]
    assert (maze.grade(), maze.step("right"), maze.grade()) == (0, None, 1)
    with pytest.raises(ValueError, match="takes the rows of builtin:maze"):
        Maze("What is 2 + 2?")


def test_the_preset_learns_from_the_grade_alone(tmp_path):
    train(load_config("maze", [f"run.dir={tmp_path}", "run.total_steps=8"]), Supervision())
    before, *_, after = read_metrics(tmp_path)
    assert before["val/acc"] < 0.1 and after["val/acc"] > 0.4 and after["rollout/environment_failures"] == 0
