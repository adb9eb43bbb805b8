"""Turns the config into calls of the sampler: starting it, a step's groups, an evaluation's, and completions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import torch

from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.devices import local_world_size
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import choose_dtype, join_world
from prime_megatron.models.architecture import Architecture
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.pool import available_cores
from prime_megatron.rollout.engines import start_engine
from prime_megatron.rollout.engines.interface import Engine, Response, Sampling, StopStrings
from prime_megatron.rollout.environments.own import OwnEnvironment
from prime_megatron.rollout.environments.python import PythonTool
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.groups import VERDICTS, Group, accuracies, check_groups, grades_of
from prime_megatron.rollout.prefixes import Completions, Prefix
from prime_megatron.rollout.sampler import SampleOptions, Sampler
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.state import RolloutState
from prime_megatron.rollout.turns import TurnEngine
from prime_megatron.rollout.window import Window
from prime_megatron.settings.rollout import EvalConfig, RolloutConfig


def start_sampler(
    sections: RolloutSections,
    folder: Path,
    architecture: Architecture,
    tokenizer: Tokenizer,
    grader: Grader,
    heartbeat: Heartbeat,
    stop_requested: Callable[[], bool],
) -> Sampler:
    """Start this rank's engine for the model in `folder`, asleep and without weights, and a sampler around it."""
    device, max_length = join_world(), sections.data.max_prompt_length + sections.data.max_response_length
    dtype = choose_dtype(sections.dtype, device)
    engine = start_engine(sections.rollout, folder, architecture, device, dtype, max_length, sections.seed)
    return Sampler(with_environment(engine, sections, tokenizer), grader, tokenizer, heartbeat, stop_requested)


def with_environment(engine: Engine, sections: RolloutSections, tokenizer: Tokenizer) -> Engine:
    """Wrap the engine in the turn loop, if the run has an environment."""
    rollout = sections.rollout
    if not rollout.has_environment:
        return engine
    format, environment = TurnFormat(tokenizer, sections.data, rollout), None
    if engine.leads:
        cores = max(available_cores() // local_world_size(), 1)
        environment = (
            PythonTool(rollout, sections.reward, format.code_blocks, cores)
            if rollout.has_python_tool
            else OwnEnvironment(rollout)
        )
    return TurnEngine(engine, environment, tokenizer, format, rollout.max_turns, rollout.max_sequences)


def environment_notes(engine: Engine) -> list[str]:
    """Describe the engine's environment for the log, if this rank has one."""
    environment = engine.environment if isinstance(engine, TurnEngine) else None
    return [f"Environment: {environment.describe()}."] if environment else []


@contextmanager
def closing_environment(engine: Engine) -> Iterator[None]:
    """End the environment's instances after an error too. Unlike closing the engine, that needs no other rank."""
    try:
        yield
    finally:
        if isinstance(engine, TurnEngine) and engine.environment:
            engine.environment.close()


def step_window(sections: RolloutSections, lag: int = 0) -> Window:
    """Create the empty window of the step that comes `lag` after the one whose weights the engine has."""
    per_step = sections.data.prompts_per_step
    return Window(per_step, sections.algorithm.max_prompts_drawn(per_step), sections.rollout.max_staleness - lag)


def sample_step(
    sampler: Sampler,
    sections: RolloutSections,
    stream: PromptStream,
    state: RolloutState,
    version: int,
    lag: int = 0,
    has_time: Callable[[], bool] | None = None,
    on_kept: Callable[[Group, list[Response]], None] = lambda *_: None,
    progress: Callable[[int], None] = lambda _: None,
) -> RolloutState:
    """Go on from `state` until step `version + lag` can take its groups. The engine has step `version`'s weights."""
    rollout, per_step = sections.rollout, sections.data.prompts_per_step
    failed_ones_are_read = sections.algorithm.filter == "accuracy" or sections.dumps_rollouts
    options = SampleOptions(
        prompts=((position, prompt) for position in count(state.next_position) if (prompt := stream.at(position))),
        n=rollout.n,
        sampling=training_sampling(sections, sampler.tokenizer),
        seed=f"{sections.seed}/train",
        version=version,
        carried=state.groups,
        filter=Filter(sections.algorithm),
        keeps_tokens_of=VERDICTS if failed_ones_are_read else ["passed"],
        look_ahead=partial(rollout.look_ahead, prompts_per_step=per_step, on_gpu=torch.cuda.is_available()),
        has_time=has_time,
        on_kept=on_kept,
        progress=progress,
    )
    groups = sampler.sample(step_window(sections, lag), options)
    return RolloutState(
        max(state.next_position, groups[-1].position + 1), groups, state.cache_use.joined(sampler.cache_use)
    )


def sample_validation(
    sampler: Sampler,
    sections: RolloutSections,
    stream: PromptStream,
    keep_tokens: bool,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> list[Group]:
    """Generate and grade validation groups. The seeds never change, so a change in accuracy comes from the model."""
    prompts = stream.sample(sections.eval.max_prompts)
    options = SampleOptions(
        prompts=iter(prompts),
        n=sections.eval.n,
        sampling=_sampling(sections, sections.eval, sampler.tokenizer),
        seed=f"{sections.seed}/validation",
        keeps_tokens_of=VERDICTS if keep_tokens else [],
        progress=lambda graded: progress(graded, len(prompts)),
    )
    return sampler.sample(Window(len(prompts), len(prompts)), options)


def sample_completions(
    sampler: Sampler,
    sections: RolloutSections,
    prefixes: Sequence[Prefix],
    n: int,
    seed: str,
    may_stop: bool = False,
    progress: Callable[[int], None] = lambda _: None,
) -> Completions:
    """Generate and grade `n` completions of each prefix, as a step's responses are. `progress` counts prefixes."""
    if not prefixes:
        return Completions(torch.zeros(0, n), 0)
    options = SampleOptions(
        prompts=iter(()),
        n=n,
        sampling=training_sampling(sections, sampler.tokenizer),
        seed=f"{sections.seed}/completions/{seed}",
        carried=[Group(prefix.address, prefix.prompt, prefix=prefix) for prefix in prefixes],
        keeps_tokens_of=(),
        progress=progress,
        may_stop=may_stop,
    )
    groups = sampler.sample(Window(len(prefixes), len(prefixes)), options)
    check_groups(groups)
    own_tokens = sum(sum(group.lengths) - group.reply_tokens for group in groups)
    acc = accuracies(grades_of(groups)).float().view(-1, n)
    return Completions(acc, own_tokens - n * sum(prefix.length for prefix in prefixes))


def training_sampling(sections: RolloutSections, tokenizer: Tokenizer) -> Sampling:
    """Return the settings under which a step's responses are sampled."""
    sampling = _sampling(sections, sections.rollout, tokenizer)
    return replace(sampling, stop_ids=frozenset()) if sections.rollout.ignore_eos else sampling


def _sampling(sections: RolloutSections, section: RolloutConfig | EvalConfig, tokenizer: Tokenizer) -> Sampling:
    stop = tuple(sections.rollout.stop)
    code_blocks = (
        sections.rollout.has_python_tool and TurnFormat(tokenizer, sections.data, sections.rollout).code_blocks
    )
    strings = StopStrings(stop, tokenizer.decode, code_blocks) if stop or code_blocks else None
    return Sampling(
        sections.data.max_response_length,
        tokenizer.stop_ids,
        section.temperature,
        section.top_p,
        section.top_k,
        strings,
    )
