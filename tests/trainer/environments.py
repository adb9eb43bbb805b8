"""Environments for the toy task. They write what happens to them into the folder in ENVIRONMENT_LOGS."""

import os
import random
import time
from pathlib import Path


class Counting:
    """Its replies depend on its state, and are all `a`, which the toy's reward would pay for."""

    def __init__(self, question):
        self.size = 1 + int(question[0]) % 2 + random.randrange(2)

    def step(self, text):
        self.size += 1
        return None if text.count("0") > 1 else "a" * self.size


class Flaky(Counting):
    def step(self, text):
        match len(text):
            case 1:
                raise KeyError("no such door")
            case 2:
                os._exit(1)
            case 3:
                return 7
            case 4:
                time.sleep(600)


class Tireless:
    def step(self, text):
        return "aa"


class Talkative:
    def step(self, text):
        return "a" * 46


class Broken(Counting):
    def step(self, text):
        raise KeyError("no such door")


class OneWaitsForTheOthers:
    """The first call of all returns only when eight other responses have had their third turn."""

    def __init__(self):
        self.turns, self.logs = 0, Path(os.environ["ENVIRONMENT_LOGS"])

    def step(self, text):
        self.turns += 1
        (self.logs / f"turn{self.turns}-{os.getpid()}").touch()
        try:
            (self.logs / "first").mkdir()
        except FileExistsError:
            return "1"
        while len(list(self.logs.glob("turn3-*"))) < 8:
            time.sleep(0.05)
        return "1"


def steps_without_replies(steps):
    return [0.5 if "a" in step else -0.5 for step in steps]


class Corridor:
    """A turn with more `a` than `b` moves right, and any other left. The goal is place 2, and a reply is the place.

    Standing still at the wall earns no reward at all.
    """

    def __init__(self, question):
        self.place, self.moves = int(question[0]) % 2, 0

    def step(self, text):
        before, self.moves = self.place, self.moves + 1
        self.place = max(before + (1 if text.count("a") > text.count("b") else -1), 0)
        if self.place == before:
            return "0"
        return {"reply": None if self.place == 2 else str(self.place), "reward": 0.5 if self.place > before else -0.25}

    def grade(self):
        return {"score": 2.0 * (self.place == 2), "acc": self.place == 2, "moves": self.moves}


class FailsToGrade(Corridor):
    def grade(self):
        if self.moves == 3:
            raise KeyError("no such score")
        return super().grade()
