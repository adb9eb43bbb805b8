"""Partial rollouts against waiting for the longest response, with log-normal response lengths.

`measured` times real steps of a real model. `simulated` drives the real sampler at the presets'
sizes, with an engine that only counts decoding steps. `scheduling` times the sampler's own decisions.
"""

import argparse
import heapq
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import count, product
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from benchmarks.ours import trainer_for
from benchmarks.workloads import MAX_STEPS, Workload
from prime_megatron.config import load_config
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import join_world
from prime_megatron.plan import _gpu_job
from prime_megatron.plan.engines import engine_memory
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.embedded.batch import DecodeBatch, DecodeRow
from prime_megatron.rollout.engines.interface import CacheUse, Request, Response, Sampling
from prime_megatron.rollout.engines.vllm.engine import STEPS_PER_ADVANCE
from prime_megatron.rollout.groups import Group, Verdict
from prime_megatron.rollout.sampler import SampleOptions, Sampler
from prime_megatron.rollout.window import Window

SIGMA, STALENESS, WARM_UP_STEPS = 1.0, 2, 3
WORKLOAD, MEDIAN_TOKENS, SLOTS = Workload(prompts=4, n=4, sentences=1, response_tokens=512), 64, 12
# A preset's median response, as a share of its limit, and the share of groups that pass its filter.
MEDIAN_SHARE, PASS_RATE = 0.15, 0.5


def length_of(seed: int, median: float, limit: int) -> int:
    return min(math.ceil(random.Random(seed).lognormvariate(math.log(median), SIGMA)), limit)


def measured(steps: int = 12) -> None:
    """The two runs take one step each in turn. A response ends at the length that its seed draws."""
    rows_per_step: list[int] = []
    start, add, decode = DecodeRow.start, DecodeRow.add, DecodeBatch.step

    def start_with_a_length(request: Request, seed: int, begun: Response) -> DecodeRow:
        row = start(request, seed, begun)
        row.length = length_of(seed, MEDIAN_TOKENS, WORKLOAD.response_tokens)
        return row

    def add_and_stop(row: DecodeRow, token: int, log_prob: float) -> None:
        add(row, token, log_prob)
        row.stopped = len(row.token_ids) == row.length

    def count_and_decode(batch: DecodeBatch, sampling: Sampling) -> None:
        rows_per_step.append(len(batch.rows))
        decode(batch, sampling)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(DecodeRow, start=start_with_a_length, add=add_and_stop))
        stack.enter_context(patch.object(DecodeBatch, "step", count_and_decode))
        runs = {}
        for staleness in (0, STALENESS):
            settings = [f"rollout={{max_staleness: {staleness}, max_sequences: {SLOTS}}}", "model.dtype=auto"]
            trainer = stack.enter_context(trainer_for(WORKLOAD, settings))
            runs[staleness] = SimpleNamespace(trainer=trainer, position=0, records=[], rows=[])
        for step, run in product(range(1, WARM_UP_STEPS + steps + 1), runs.values()):
            rows_per_step.clear()
            started = time.perf_counter()
            run.position, metrics = run.trainer.step(step, run.position, MAX_STEPS)
            metrics |= run.trainer.context.offloader.take_times() | {"seconds": time.perf_counter() - started}
            if step > WARM_UP_STEPS:
                run.records.append(metrics)
                run.rows += rows_per_step
    speeds = []
    for staleness, run in runs.items():
        tokens, seconds, rollout = (
            sum(each.get(key, 0) for each in run.records) for key in ("rollout/tokens", "seconds", "time/rollout")
        )
        speeds.append(tokens / seconds)
        print(
            f"staleness {staleness}: {fmean(run.rows) / SLOTS:.0%} of the slots busy, {speeds[-1]:.1f} tokens/s "
            f"({tokens:,} in {seconds:.0f} s, {rollout:.0f} s of it generating)"
        )
    print(f"{speeds[1] / speeds[0]:.2f} ×, in {run.trainer.context.runtime.dtype}")


class CountingEngine:
    """All of a job's engines as one pool of slots, in which a decoding step takes the same time however full it is.

    A response stands for its length by one token with that id.
    """

    replica, replicas, leads, reproducible = 0, 1, True, True

    def __init__(self, slots: int, median: float) -> None:
        self.slots, self.median, self.clock, self.tokens = slots, median, 0, 0
        self._groups: dict[int, list[list[int]]] = {}  # for each response, its length and how much is left
        self._waiting: deque[tuple[int, list[int]]] = deque()
        self._running: list[tuple[int, int, int, list[int]]] = []  # by the time at which they end
        self._order = count()

    def room(self) -> int:
        return self.slots - len(self._running) - len(self._waiting)

    def take_cache_use(self) -> CacheUse:
        return CacheUse()

    def submit(self, request: Request) -> None:
        rows = self._groups[request.id] = []
        for seed, begun in zip(request.seeds, request.beginnings, strict=True):
            length = length_of(seed, self.median, request.sampling.max_tokens)
            rows.append([length, length - sum(begun.token_ids)])
        self._waiting += [(request.id, row) for row in rows if row[1]]

    def advance(self) -> dict[int, list[Response]]:
        finished, end = {}, self.clock + STEPS_PER_ADVANCE
        while self.clock < end and self._groups:
            while self._waiting and len(self._running) < self.slots:
                id, row = self._waiting.popleft()
                heapq.heappush(self._running, (self.clock + row[1], next(self._order), id, row))
            until = min(self._running[0][0], end)
            self.tokens, self.clock = self.tokens + len(self._running) * (until - self.clock), until
            while self._running and self._running[0][0] == self.clock:
                *_, id, row = heapq.heappop(self._running)
                row[1] = 0
                if not any(left for _, left in self._groups[id]):
                    finished[id] = self._responses(self._groups.pop(id))
        return finished

    def pause(self) -> dict[int, list[Response]]:
        for end, _, _, row in self._running:
            row[1] = end - self.clock
        paused = {id: self._responses(rows) for id, rows in self._groups.items()}
        self.abort(paused)
        return paused

    def abort(self, ids: Iterable[int]) -> None:
        for id in ids:
            del self._groups[id]
        self._waiting = deque(each for each in self._waiting if each[0] in self._groups)
        self._running = sorted(each for each in self._running if each[2] in self._groups)

    @staticmethod
    def _responses(rows: list[list[int]]) -> list[Response]:
        done = [[length - left] if left < length else [] for length, left in rows]
        return [Response(ids, [0.0] * len(ids), False, not left) for ids, (_, left) in zip(done, rows, strict=True)]


def run_sampler(
    engine: CountingEngine, new_window: Callable[[], Window], n: int, limit: int, look_ahead: int, steps: int
) -> np.ndarray:
    """For each step: decoding steps, generated tokens, and the tokens of the groups that it used up."""
    graded: Future[Grade] = Future()
    graded.set_result(Grade(0, 0, "graded"))
    grader, tokenizer = (
        SimpleNamespace(submit=lambda *_: graded),
        SimpleNamespace(decode=lambda *_: "", stop_ids=frozenset()),
    )
    sampler, chance = Sampler(engine, grader, tokenizer, Heartbeat(), lambda: False), random.Random(0)

    has_filter = new_window().max_groups > new_window().groups_per_step

    def judge(_: Group) -> Verdict:
        return "passed" if not has_filter or chance.random() < PASS_RATE else "all_wrong"

    carried: list[Group] = []
    position, figures = 0, []
    for step in range(steps):
        engine.clock = engine.tokens = 0
        prompts = ((at, SimpleNamespace(token_ids=[], text="", prefill="")) for at in count(position))
        options = SampleOptions(
            prompts, n, Sampling(limit, frozenset()), "", step, carried, judge, look_ahead=lambda _: look_ahead
        )
        groups, window = sampler.sample(new_window(), options), new_window()
        window.add_groups(groups, step)
        position, taken = max(position, groups[-1].position + 1), set(window.taken())
        carried = [group for at, group in enumerate(groups) if at not in taken]
        figures.append((engine.clock, engine.tokens, sum(int(groups[at].tokens.ids.sum()) for at in taken)))
    return np.array(figures)


def simulated(steps: int = 9) -> None:
    """Slots are the sequences of mean length that `plan` finds room for on H100s, up to `rollout.max_sequences`."""
    print(f"Simulated. Idle share of the slots at staleness 0 and {STALENESS}, and the gain in rollout speed:")
    for preset, gpus in product(("prime_7b", "pure_7b", "dapo_32b"), (8, 16, 32, 64, 128)):
        config = load_config(preset)
        if gpus % (config.parallel.tensor * config.parallel.pipeline):
            continue
        rollout, wanted, limit = config.rollout, config.data.prompts_per_step, config.data.max_response_length
        mean = fmean(length_of(seed, MEDIAN_SHARE * limit, limit) for seed in range(1000))
        fitting = int(engine_memory(_gpu_job(config, gpus, "h100")).cached_tokens / mean)
        slots, results = gpus // rollout.tensor_parallel * min(fitting, rollout.max_sequences), []
        for staleness in (0, STALENESS):
            new_window = partial(Window, wanted, config.algorithm.max_prompts_drawn(wanted), staleness)
            engine, ahead = CountingEngine(slots, MEDIAN_SHARE * limit), rollout.look_ahead(wanted, wanted, on_gpu=True)
            figures = run_sampler(engine, new_window, rollout.n, limit, ahead, WARM_UP_STEPS + steps)
            clock, _, used = figures[WARM_UP_STEPS:].sum(axis=0)
            results.append(used / clock / slots)
        print(
            f"{preset:9} {gpus:4} GPUs {slots:7,} slots: {1 - results[0]:4.0%} -> {1 - results[1]:4.0%}, "
            f"{results[1] / results[0]:.2f} ×",
            flush=True,
        )


def scheduling() -> None:
    for prompts in (2_560, 25_600):
        started = time.perf_counter()
        run_sampler(CountingEngine(64, 40), partial(Window, prompts, prompts), 1, 256, 0, 1)
        print(f"{prompts:,} prompts: {time.perf_counter() - started:.2f} s in the sampler and the counting engine")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (measured, simulated, scheduling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    join_world()
    for name in parser.parse_args().parts:
        parts[name]()
