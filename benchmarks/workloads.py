"""What both sides of the CPU benchmark run. Imports nothing of the package, so that TRL's environment can use it."""

import json
import random
import resource
import sys
import zlib
from dataclasses import dataclass

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
MAX_STEPS = 40
MARK = "figures: "


@dataclass(frozen=True)
class Workload:
    prompts: int
    n: int
    sentences: int
    """Sets the prompts' length."""
    response_tokens: int

    def questions(self) -> list[str]:
        rng = random.Random(0)

        def question() -> str:
            events = [f"She {rng.choice(['buys', 'sells'])} {rng.randint(2, 9)} more." for _ in range(self.sentences)]
            return f"Ada has {rng.randint(50, 99)} pens. {' '.join(events)} How many pens does Ada have now?"

        return [question() for _ in range(MAX_STEPS * self.prompts)]


WORKLOADS = {"short": Workload(8, 4, 1, 48), "long": Workload(4, 8, 14, 384)}


def compute_score(data_source: str, solution_str: str, ground_truth: object, extra_info: object = None) -> float:
    """A coin flip, so an eighth of the groups of four have no advantage, and hardly any of eight."""
    return float(zlib.crc32(solution_str.encode()) % 2)


def wait_for_turn(**figures: object) -> bool:
    """Report a step, or with no figures that the side is ready. Returns whether to take another.

    A side's memory is its own peak, and that of its worker processes.
    """
    workers = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + workers
    print(f"\n{MARK}{json.dumps({'peak_bytes': peak} | figures)}", flush=True)
    return bool(sys.stdin.readline())
