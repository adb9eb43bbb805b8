"""What a config asks of the sampler: a step's groups, or an evaluation's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import torch

from prime_megatron.config import Config
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.distributed.devices import local_world_size
from prime_megatron.rewards.pool import available_cores
from prime_megatron.rollout.carry import Carry
from prime_megatron.rollout.engines.interface import Engine, Sampling, StopStrings
from prime_megatron.rollout.environments.own import OwnEnvironment
from prime_megatron.rollout.environments.python import PythonTool
from prime_megatron.rollout.filters import Filter
from prime_megatron.rollout.groups import VERDICTS, Draw
from prime_megatron.rollout.sampler import Sampler, SamplingJob
from prime_megatron.rollout.turns import TurnEngine
from prime_megatron.rollout.window import Quota
from prime_megatron.settings.rollout import EvalConfig, RolloutConfig


def with_environment(engine: Engine, config: Config, tokenizer: Tokenizer) -> Engine:
    rollout = config.rollout
    if not rollout.has_environment:
        return engine
    format, environment = TurnFormat(tokenizer, config.prompting, rollout), None
    if engine.leads:
        cores = max(available_cores() // local_world_size(), 1)
        environment = (
            PythonTool(rollout, config.reward, format.code_blocks, cores)
            if rollout.has_python_tool
            else OwnEnvironment(rollout)
        )
    return TurnEngine(engine, environment, tokenizer, format, rollout.max_turns)


def environment_notes(engine: Engine) -> list[str]:
    environment = engine.environment if isinstance(engine, TurnEngine) else None
    return [f"Environment: {environment.describe()}."] if environment else []


def sample_step(
    sampler: Sampler,
    config: Config,
    stream: PromptStream,
    carry: Carry,
    version: int,
    lag: int = 0,
    has_time: Callable[[], bool] | None = None,
) -> Carry:
    """For the step that comes `lag` after the one whose weights the engine has."""
    rollout, wanted = config.rollout, config.data.prompts_per_step
    sampling = _sampling(config, rollout, sampler.tokenizer)
    failed_ones_are_read = config.algorithm.filter == "accuracy" or config.tracking.dump_rollouts
    job = SamplingJob(
        prompts=((position, prompt) for position in count(carry.next_position) if (prompt := stream.at(position))),
        quota=Quota(wanted, config.algorithm.max_prompts_drawn(wanted), rollout.max_staleness - lag),
        n=rollout.n,
        sampling=replace(sampling, stop_ids=frozenset()) if rollout.ignore_eos else sampling,
        seed=f"{config.run.seed}/train",
        version=version,
        carried=carry.draws,
        judge=Filter(config.algorithm),
        keeps_tokens_of=VERDICTS if failed_ones_are_read else ["passed"],
        look_ahead=partial(rollout.look_ahead, prompts_per_step=wanted, on_gpu=torch.cuda.is_available()),
        has_time=has_time,
    )
    draws = sampler.sample(job)
    return Carry(max(carry.next_position, draws[-1].position + 1), draws, carry.cache_use.joined(sampler.cache_use))


def sample_validation(
    sampler: Sampler,
    config: Config,
    stream: PromptStream,
    keep_tokens: bool,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> list[Draw]:
    """With the same seeds every time, so that a change in accuracy comes from the model."""
    prompts = stream.sample(config.eval.max_prompts)
    job = SamplingJob(
        prompts=iter(prompts),
        quota=Quota(len(prompts), len(prompts)),
        n=config.eval.n,
        sampling=_sampling(config, config.eval, sampler.tokenizer),
        seed=f"{config.run.seed}/validation",
        keeps_tokens_of=VERDICTS if keep_tokens else [],
        progress=lambda graded: progress(graded, len(prompts)),
    )
    return sampler.sample(job)


def _sampling(config: Config, section: RolloutConfig | EvalConfig, tokenizer: Tokenizer) -> Sampling:
    stop = tuple(config.rollout.stop)
    code_blocks = config.rollout.has_python_tool and TurnFormat(tokenizer, config.prompting, config.rollout).code_blocks
    strings = StopStrings(stop, tokenizer.decode, code_blocks) if stop or code_blocks else None
    return Sampling(
        config.data.max_response_length, tokenizer.stop_ids, section.temperature, section.top_p, section.top_k, strings
    )
