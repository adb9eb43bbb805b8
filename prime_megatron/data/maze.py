"""The maze task: an environment that grades itself, and rows that name a starting cell and have no answer.

There is one maze, and the model never sees its walls. It is told only which cell it is in, so it has to learn each
cell's way out from whether whole walks reached the exit.
"""

import re

# Columns are a to f, and rows 1 to 6. The exit is X.
WALLS = """\
+-+-+-+-+-+-+
|     |     |
+-+-+ + +-+ +
|   |   |   |
+ + +-+ +-+-+
| |    X    |
+-+ +-+ +-+ +
|   |   | | |
+ +-+ +-+ + +
| |     |   |
+-+ +-+ +-+ +
|   |     | |
+-+-+-+-+-+-+""".splitlines()
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
CELLS = {f"({'abcdef'[column]}{row + 1})": (2 * row + 1, 2 * column + 1) for row in range(6) for column in range(6)}
"""The line and column of each cell in `WALLS`, by its name."""
_NAMES = {place: name for name, place in CELLS.items()}
_MOVE = re.compile("|".join(MOVES))
EXIT = next(name for name, (line, column) in CELLS.items() if WALLS[line][column] == "X")


class Maze:
    """`rollout.environment=maze`. A turn's last move is made, unless a wall is in the way. The reply is the cell."""

    def __init__(self, question: str) -> None:
        if question not in CELLS:
            raise ValueError(f"the maze takes the rows of builtin:maze, such as (a1), and this one is {question!r:.80}")
        self.cell = question

    def step(self, text: str) -> str | None:
        if moves := _MOVE.findall(text):
            (line, column), (down, right) = CELLS[self.cell], MOVES[moves[-1]]
            if WALLS[line + down][column + right] == " ":
                self.cell = _NAMES[line + 2 * down, column + 2 * right]
        return None if self.cell == EXIT else self.cell

    def grade(self) -> float:
        return float(self.cell == EXIT)


def maze_rows() -> list[dict[str, object]]:
    """Return a row for each cell but the exit."""
    return [{"prompt": [{"role": "user", "content": cell}]} for cell in CELLS if cell != EXIT]
