"""Speed on one GPU, with random weights: the policy update, the log-prob kernel, and a whole PRIME step.

python -m benchmarks.gpu                  # without a GPU it runs at toy size, and the figures mean nothing
python -m benchmarks.gpu --models qwen3-0.6b --parts update --profile kernels.attention=flash

MFU = (6 * P * tokens + 12 * layers * heads * head size * pairs) / seconds / the card's dense bfloat16 peak, where P
counts the weights in matrix products (the head too) and pairs are the query-key pairs that causality allows. A shared
prompt counts once, and recomputation not at all. The same count turns prime-rl's published 11,900 tokens/s into its
published 11.1%: that is Qwen3-0.6B on an H100, one sequence a pack, two packs an update, activations recomputed.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch

from benchmarks import log_probs
from prime_megatron.backend.packing import Budget
from prime_megatron.config import Config
from prime_megatron.config.sources import model_roles
from prime_megatron.data.batch import Batch
from prime_megatron.data.prompt import Prompt
from prime_megatron.distributed.world import join_world, leave_world
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.rollout.engines.interface import Engine, Request, Sampling
from prime_megatron.testing.random_model import model_config, small_config, write_random_model
from prime_megatron.testing.random_task import write_task
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from prime_megatron.workers.language import Scoring
from prime_megatron.workers.policy import PolicyWorker

ON_GPU = torch.cuda.is_available()
_qwen = partial(model_config, layers=28, head_size=128, vocabulary=151936)
MODELS = {
    "qwen3-0.6b": _qwen("qwen3", hidden=1024, mlp=3072, heads=16, kv_heads=8),
    "qwen2.5-1.5b": _qwen("qwen2", hidden=1536, mlp=8960, heads=12, kv_heads=2),
    "toy": small_config(),
}
# Dense bfloat16, by a part of the card's name. The first match counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
PACKS_PER_UPDATE = 2


@dataclass(frozen=True)
class Workload:
    """So many prompts, each with `n` responses."""

    prompts: int
    n: int
    prompt_length: int
    response_length: int

    def __str__(self) -> str:
        return f"{self.prompts} x ({self.prompt_length} + {self.n} x {self.response_length})"

    @property
    def tokens(self) -> int:
        """That pass through the model. A response's last token does not."""
        return self.prompts * (self.prompt_length + self.n * (self.response_length - 1))

    @property
    def pairs(self) -> int:
        """Of a query and a key that it may see."""
        prompt, own = self.prompt_length, self.response_length - 1
        return self.prompts * (prompt * (prompt + 1) // 2 + self.n * (own * prompt + own * (own + 1) // 2))

    def update_flops(self, model: Architecture) -> int:
        weights = sum(spec.size for spec in tensor_specs(model) if spec.name.endswith("proj.weight"))
        weights += model.vocab_size * model.hidden_size
        return 6 * weights * self.tokens + 12 * model.layers * model.heads * model.head_size * self.pairs


@dataclass(frozen=True)
class Benchmark:
    model: Path
    arguments: argparse.Namespace

    def update(self) -> None:
        """Forward, loss, backward, clipping and the optimizer's step."""
        pack = self.arguments.pack_tokens
        workloads = {
            "one sequence a pack": Workload(PACKS_PER_UPDATE, 1, 1, pack),
            "shorter responses": Workload(2 * PACKS_PER_UPDATE, 8, pack // 64, (pack // 2 - pack // 64) // 8 + 1),
        }
        print(f"Policy update, {PACKS_PER_UPDATE} packs of {pack:,} tokens:")
        for recompute in (False, True):
            config = self.config(f"model.recompute_activations={recompute}")
            context = Context(config)
            scoring = Scoring(context.runtime, context.offloader, Budget(config.actor.max_tokens_per_micro_batch), 1.0)
            role = model_roles(config)[0]
            policy = PolicyWorker(
                role, self.model, scoring, config.actor, config.algorithm, config.data.max_response_length
            )
            for name, workload in workloads.items():
                batch = random_batch(workload, policy.model.architecture.vocab_size)
                update = partial(policy.update, batch, torch.randn(len(batch.tokens)), lr=1e-6)
                seconds = self._time(update)
                print(
                    f"  {name:20} {workload!s:22} activations {'recomputed' if recompute else 'kept':10} "
                    f"{spread(seconds)} {workload.tokens / median(seconds):9,.0f} tokens/s  "
                    f"MFU {self._mfu(workload, median(seconds))}  peak {peak_memory()}"
                )
                if not recompute:
                    self._profile(update)
            del policy, update, context, scoring

    def kernel(self) -> None:
        model = Architecture.from_folder(self.model)
        tokens = self.arguments.pack_tokens
        sizes = argparse.Namespace(
            tokens=tokens, vocab=model.vocab_size, hidden=model.hidden_size, dtype="bfloat16", repeats=7
        )
        fused = Context(self.config()).runtime.kernels.log_probs
        print(f"Log-probs with their backward pass, {tokens:,} tokens x {model.vocab_size:,} entries:")
        for backend, name in {
            fused: f"ours ({fused})",
            "torch": "its torch reference",
            "unchunked": "plain torch",
        }.items():
            reset_memory()
            seconds, extra = log_probs.measure(backend, sizes)
            memory = f"  {extra / 2**30:5.2f} GiB above inputs and gradients" if ON_GPU else ""
            print(f"  {name:20} {seconds * 1e3:8.1f} ms {tokens / seconds:11,.0f} tokens/s{memory}")

    def step(self) -> None:
        pack = self.arguments.pack_tokens
        workload = Workload(32 if ON_GPU else 4, 8, pack // 64, pack // 32)
        config = self.config(
            *("algorithm.name=prime", "algorithm.filter=none", "rollout.ignore_eos=true", "rollout.engine=embedded"),
            *(f"data.prompts_per_step={workload.prompts}", f"data.max_response_length={workload.response_length}"),
            f"rollout.n={workload.n}",
            prompt_length=workload.prompt_length,
        )
        with open_trainer(Context(config)) as trainer:
            phases = []

            def step() -> None:
                trainer.step(len(phases) + 1, len(phases) * workload.prompts, total_steps=100)
                phases.append(trainer.context.offloader.take_times())

            seconds = self._time(step, repeats=min(self.arguments.repeats, 3))
            phase = {name.removeprefix("time/"): median(times[name] for times in phases[1:]) for name in phases[0]}
            generated = workload.prompts * workload.n * workload.response_length
            # Two updates, and three passes of a third as many FLOPs: generation, the reference and the reward model.
            print(
                f"PRIME step, {workload} tokens, embedded engine:\n"
                f"  {spread(seconds)} {generated / median(seconds):9,.0f} response tokens/s  "
                f"MFU {self._mfu(workload, median(seconds) / 3)}  peak {peak_memory()}\n"
                f"  {', '.join(f'{name} {value:.2f} s' for name, value in phase.items())}\n"
                f"  generation alone: {generated / phase['rollout']:,.0f} tokens/s"
            )
            if self.arguments.profile:
                with half_way(trainer.generation.engine, trainer.policy, workload) as advance:
                    self._profile(advance)

    def config(self, *settings: str, prompt_length: int = 8) -> Config:
        overrides = [f"actor.max_tokens_per_micro_batch={self.arguments.pack_tokens}", *settings]
        overrides += self.arguments.overrides
        return write_task(self.model.parent, self.model, prompts=256, prompt_length=prompt_length, overrides=overrides)

    def _time(self, function: Callable[[], object], repeats: int | None = None) -> list[float]:
        """After one call that compiles and allocates. Each phase of the trainer waits for the GPU when it ends."""
        function()
        reset_memory(keep_cache=True)
        seconds = []
        for _ in range(repeats or self.arguments.repeats):
            started = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - started)
        return seconds

    def _mfu(self, workload: Workload, seconds: float) -> str:
        return mfu(workload.update_flops(Architecture.from_folder(self.model)), seconds, self.arguments.peak_tflops)

    def _profile(self, function: Callable[[], object]) -> None:
        if not self.arguments.profile:
            return
        activity = torch.profiler.ProfilerActivity.CUDA if ON_GPU else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profile:
            function()
        rows = [
            ((event.self_device_time_total if ON_GPU else event.self_cpu_time_total) / 1e3, event.count, event.key)
            for event in profile.key_averages()
        ]
        print(f"    {sum(row[0] for row in rows):9.1f} ms in all kernels")
        for milliseconds, calls, name in sorted(rows, reverse=True)[:20]:
            print(f"    {milliseconds:9.1f} ms {calls:6} x {name.replace('at::native::', '')[:150]}")


def random_batch(workload: Workload, vocabulary: int) -> Batch:
    rows = workload.prompts * workload.n
    prompts = torch.randint(vocabulary, (workload.prompts, workload.prompt_length)).tolist()
    return Batch(
        prompts=[Prompt(ids, "", "", "random", None, None, {}) for ids in prompts],
        n=workload.n,
        lengths=torch.full((rows,), workload.response_length),
        truncated=torch.zeros(rows, dtype=torch.bool),
        acc=torch.zeros(rows),
        scores=torch.zeros(rows),
        penalties=torch.zeros(rows),
        tokens=torch.randint(vocabulary, (rows * workload.response_length,), dtype=torch.int32),
        rollout_log_probs=torch.zeros(rows * workload.response_length),
        ages=torch.zeros(rows * workload.response_length, dtype=torch.uint8),
    )


@contextmanager
def half_way(engine: Engine, policy: PolicyWorker, workload: Workload) -> Iterator[Callable[[], object]]:
    """A few decoding steps, once a little over half of each response is there."""
    sampling = Sampling(workload.response_length, frozenset())
    engine.wake(policy.model.tensors())
    for number, prompt in enumerate(random_batch(workload, policy.model.architecture.vocab_size).prompts):
        engine.submit(Request(number, prompt.token_ids, list(range(workload.n)), sampling))
    for _ in range(workload.response_length // 16 + 1):
        engine.advance()
    yield engine.advance
    engine.sleep()


def mfu(flops: float, seconds: float, peak_tflops: float | None = None) -> str:
    name = torch.cuda.get_device_name() if ON_GPU else ""
    peak = peak_tflops or next((rate for card, rate in PEAK_TFLOPS.items() if card in name), None)
    return f"{flops / seconds / (peak * 1e12):5.1%}" if peak else f"unknown ({flops / seconds / 1e12:.3g} TFLOP/s)"


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3f} s ({min(seconds):.3f}-{max(seconds):.3f})"


def reset_memory(keep_cache: bool = False) -> None:
    if ON_GPU:
        gc.collect()
        if not keep_cache:
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_memory() -> str:
    return f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if ON_GPU else "not measured"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS)[:2] if ON_GPU else ["toy"])
    parser.add_argument(
        "--parts", nargs="+", choices=["update", "kernel", "step"], default=["update", "kernel", "step"]
    )
    parser.add_argument("--pack-tokens", type=int, default=16384 if ON_GPU else 256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bfloat16 peak, if it is not a known one")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels of an update and of decoding")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config keys, such as kernels.layers=local")
    arguments = parser.parse_args(argv)

    device = join_world()
    where = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{where}; torch {torch.__version__}, megatron-core {version('megatron-core')}. Times: median (range).")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark = Benchmark(write_random_model(Path(scratch) / name, MODELS[name], device=device), arguments)
            runtime = Context(benchmark.config()).runtime
            print(f"\n{name}'s shape in {runtime.dtype}; {runtime.kernels.describe()}")
            for part in arguments.parts:
                reset_memory()
                getattr(benchmark, part)()


if __name__ == "__main__":
    main()
    leave_world()
