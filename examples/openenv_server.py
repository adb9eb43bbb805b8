"""A small OpenEnv server on this machine, to try openenv_client.py with. The model has to guess a digit.

python examples/openenv_server.py PORT
"""

import re
import sys
from typing import Any

import uvicorn
from openenv.core import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    message: str


class Hint(Observation):
    hint: str


class GuessTheDigit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    digit = guesses = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Hint:
        self.digit, self.guesses = (seed or 0) % 10, 0
        return Hint(hint="Guess my digit.")

    def step(self, action: Guess, timeout_s: float | None = None, **kwargs: Any) -> Hint:
        self.guesses += 1
        digits = re.findall("[0-9]", action.message)
        if not digits:
            return Hint(hint="Give a digit.", reward=-0.2)
        if int(digits[-1]) == self.digit:
            return Hint(hint="Right.", reward=1.0, done=True)
        return Hint(hint="Higher." if int(digits[-1]) < self.digit else "Lower.", reward=-0.1)

    @property
    def state(self) -> State:
        return State(step_count=self.guesses)


def create_app(sessions: int = 512) -> Any:
    return create_fastapi_app(GuessTheDigit, Guess, Hint, max_concurrent_envs=sessions)


if __name__ == "__main__":
    uvicorn.run(create_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
