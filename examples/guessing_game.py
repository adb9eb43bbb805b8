"""An environment with state: the model may guess a whole number several times, and hears how each guess is off.

prime-megatron train quickstart rollout.environment=examples/guessing_game.py:GuessingGame rollout.max_turns=3
"""

import re


class GuessingGame:
    def __init__(self, ground_truth: str) -> None:
        self.answer, self.guesses = int(ground_truth), set[int]()

    def step(self, text: str) -> str | None:
        numbers = re.findall(r"-?\d{1,18}", text)
        if not numbers:
            return "Give a number."
        if (guess := int(numbers[-1])) == self.answer:
            return None
        repeated = guess in self.guesses
        self.guesses.add(guess)
        return "You have tried that." if repeated else "Too low." if guess < self.answer else "Too high."
