"""A few real training steps on a tiny random model."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from prime_megatron.config import Config, load_config
from prime_megatron.config.sources import model_roles
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import gather
from prime_megatron.doctor import stand_in
from prime_megatron.doctor.examination import Finding
from prime_megatron.doctor.responses import paused_response_faults
from prime_megatron.errors import RunError, UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.plan.shapes import model_config
from prime_megatron.recipes import find_recipe
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.engines.vllm.engine import VllmEngine
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.testing.random_model import small_config, write_random_model

if TYPE_CHECKING:
    from prime_megatron.trainer.rl import RlTrainer

_STEPS = 2
_SETTINGS = {"prime": ["reward_model.update=after", "reward_model.lr=1e-3", "algorithm.filter_truncated=false"]}
_ENGINE_KEYS = {
    "tensor_parallel",
    "gpu_memory_utilization",
    "max_sequences",
    "enforce_eager",
    "kv_cache_dtype",
    "custom_all_reduce",
    "vllm_options",
}
_CACHE_BLOCK_TOKENS = 32  # the larger of vLLM's defaults for a GPU and a CPU
_OWN_PROMPT_TOKENS = 8
# A sum of two numbers is the same in either order, so two experts a token would hide a sum that has no fixed one.
_EXPERTS, _EXPERTS_PER_TOKEN = 8, 4


def has_experts(config: Config) -> bool:
    """Return whether any of the config's models has experts. One that cannot be read fails another check."""
    with suppress(UserError):
        return any(Architecture.from_config(model_config(role.path)).experts for role in model_roles(config))
    return config.parallel.expert > 1


def runs(config: Config | None, ranks: int) -> dict[str, list[str]]:
    """Return the overrides for each algorithm to try. Without a config, three share the kinds of parallelism."""
    if config:
        sections = {"parallel": None, "lora": None, "offload": None, "kernels": None, "reward_model": {"parallel"}}
        sections["model"] = {"dtype", "recompute_activations"}
        if has_experts(config):  # with this key set, the task's models have experts
            sections["rollout"] = {"router_replay"}
        overrides = [_override(config, name, keys) for name, keys in sections.items()]
        if config.credit:
            overrides.append(f"credit={json.dumps(stand_in.stand_ins(config))}")
        return {config.algorithm.name: overrides}
    two = 2 if ranks % 2 == 0 else 1
    # With every model offloaded while it is idle.
    offloaded = ["offload.optimizer=true", "offload.policy=true", "model.recompute_activations=true"]
    return {
        "prime": [],
        "pure": [f"parallel.tensor={two}"],
        "dapo": [f"parallel.pipeline={two}", f"parallel.tensor={2 if ranks % 4 == 0 else 1}", *offloaded],
    }


def expert_run(ranks: int) -> list[str]:
    """The overrides for a model with experts, when there is no config."""
    return ["rollout.router_replay=true", f"parallel.expert={2 if ranks % 2 == 0 else 1}"]


def steps_with_vllm(config: Config | None, overrides: list[str], device: torch.device, heartbeat: Heartbeat) -> Finding:
    """Train through vLLM, which can start once in a process. Without a config it is split over two ranks, if it can."""
    if choose_engine(config.rollout.engine if config else "auto", device) != "vllm":
        return Finding("skipped", "the embedded engine generates here")
    ranks = dist.get_world_size()
    algorithm, layout = next(iter(runs(config, ranks).items()))
    own = [f"rollout.tensor_parallel={2 if ranks % 2 == 0 else 1}", "rollout.gpu_memory_utilization=0.2"]
    engine = _engine_overrides(config) if config else own
    if config and config.rollout.ranks:  # these ranks only train, and need not divide into such engines
        engine.append(f"rollout.tensor_parallel={math.gcd(config.rollout.tensor_parallel, ranks)}")
    return steps(algorithm, [*layout, *engine, *overrides, "rollout.engine=vllm"], heartbeat)


def steps_with_rollout_ranks(
    config: Config, channel: RolloutChannel, overrides: list[str], heartbeat: Heartbeat
) -> Finding:
    from prime_megatron.rollout.remote import dismiss

    finding = steps(config.algorithm.name, [*_rollout_rank_overrides(config), *overrides], heartbeat, channel)
    dismiss(channel)
    return finding


def serve_steps(config: Config, channel: RolloutChannel, heartbeat: Heartbeat) -> None:
    """The rollout ranks' side of `steps_with_rollout_ranks`."""
    from prime_megatron.trainer.inputs.rl import Inputs
    from prime_megatron.trainer.rollout_setup import serve_rollouts

    with _task(config.algorithm.name, _rollout_rank_overrides(config), channel.size) as task:
        serve_rollouts(Inputs.load(task), channel, Supervision(heartbeat))


def steps(algorithm: str, overrides: list[str], heartbeat: Heartbeat, channel: RolloutChannel | None = None) -> Finding:
    from prime_megatron.rollout.colocated import ColocatedGeneration
    from prime_megatron.trainer.context import Context
    from prime_megatron.trainer.rl import open_trainer
    from prime_megatron.workers.engine_gap import EngineGap

    with (
        _task(algorithm, overrides, channel.size if channel else dist.get_world_size()) as config,
        open_trainer(Context(_without_gap_limit(config), heartbeat), channel=channel) as trainer,
    ):
        runtime = trainer.context.runtime
        records, position, sums = [], 0, [_checksum(trainer)]
        for step in range(1, _STEPS + 1):
            result = trainer.step(step, position, _STEPS)
            position = result.position
            records.append(result.metrics)
            sums.append(_checksum(trainer))
        engine_name = choose_engine(config.rollout.engine, runtime.mesh.device)
        with_vllm, expected_gap = engine_name == "vllm", EngineGap.of(config.rollout, engine_name, runtime.dtype)
        limit = config.kernels.max_logprob_gap or expected_gap.default_limit(runtime.dtype)
        has_choices = trainer.policy.model.architecture.experts > 0 and config.rollout.router_replay
        replays = has_choices and (not with_vllm or runtime.mesh.device.type == "cuda")  # on a CPU vLLM reports none
        engine = trainer.generation.engine if isinstance(trainer.generation, ColocatedGeneration) else None
        prompt_length = _cache_block_tokens(config) + _OWN_PROMPT_TOKENS
        engine_faults = paused_response_faults(trainer, engine, prompt_length, limit, replays) if engine else []
        engine_faults += engine.faults() if isinstance(engine, VllmEngine) else []

    replicas = gather(sums)
    gap = max(record["rollout/logprob_gap"] for record in records)
    apart = f"after an update, the engine's log-probs are {gap:.2g} from the trainer's (limit {limit:g})"
    source_norms = [value for r in records for key, value in r.items() if key.endswith(stand_in.GRAD_NORM_SUFFIX)]
    faults = {
        "an update was not finite": any(r["actor/skipped_updates"] or r.get("rm/skipped_updates") for r in records),
        "a source's model got no gradient, or one that is not finite": not all(0 < x < math.inf for x in source_norms),
        "an update left the policy as it was": len(set(sums)) < len(sums),
        "the ranks' copies of the policy have drifted apart": any(other != sums for other in replicas),
        apart + (_vllm_advice(config.rollout) if with_vllm else ""): not gap <= limit,
        "equal models gave PRIME different log-probs": algorithm == "prime" and records[0]["rm/log_ratio"] != 0,
        "router replay left out some tokens": replays and any(r["moe/replayed_fraction"] < 1 for r in records),
    }
    if found := [fault for fault, present in faults.items() if present] + engine_faults:
        raise RunError("; ".join(found))
    engines = f", {engine.replicas} engine(s)" if isinstance(engine, VllmEngine) else ""
    engines += f", {config.rollout.ranks} generating" if channel else ""
    also = (", a pause" if engine else "") + (", router replay" if replays else "")
    if source_models := [role.name for role in model_roles(config) if "." in role.name]:
        also += f", stand-ins for {', '.join(source_models)}"
    return Finding(
        "ok", f"{_STEPS} steps{also} on {runtime.mesh.describe()}{engines}; log-prob gap {gap:.1e} (limit {limit:g})"
    )


def _without_gap_limit(config: Config) -> Config:
    """Turn off the trainer's own check of the log-prob gap, which would stop it before the cause can be found."""
    return config.model_copy(update={"kernels": config.kernels.model_copy(update={"max_logprob_gap": math.inf})})


def _vllm_advice(rollout: RolloutConfig) -> str:
    """Name the settings to try after a log-prob gap, which is all that a fault inside a CUDA graph shows."""
    suspects = {
        "rollout.custom_all_reduce=false": rollout.custom_all_reduce and rollout.tensor_parallel > 1,
        "rollout.kv_cache_dtype=auto": rollout.kv_cache_dtype != "auto",
        "no rollout.vllm_options": rollout.vllm_options,
        "rollout.enforce_eager=true": not rollout.enforce_eager,
    }
    remedies = [remedy for remedy, applies in suspects.items() if applies]
    return f": try {', or '.join(remedies)}" if remedies else ""


@contextmanager
def _task(algorithm: str, overrides: list[str], ranks: int) -> Iterator[Config]:
    """Write tiny models and prompts, and yield the config that trains on them. Each rank writes its own, all alike."""
    from prime_megatron.testing.random_task import write_task

    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), load_config("quickstart", overrides)
        roles = model_roles(config)
        layouts = [config.reward_model.parallel or config.parallel, *(role.layout for role in roles)]
        shape = small_config(
            "qwen3_moe" if "router_replay" in config.rollout.model_fields_set else "qwen3",
            tensor=math.lcm(2, config.rollout.tensor_parallel, *(each.tensor * each.context for each in layouts)),
            pipeline=max(each.pipeline for each in layouts),
        )
        if "num_experts" in shape:
            experts = math.lcm(_EXPERTS, *(each.expert for each in layouts))
            shape |= {"num_experts": experts, "num_experts_per_tok": _EXPERTS_PER_TOKEN}
        settings = [f"algorithm.name={algorithm}", "actor.lr=1e-3", *_SETTINGS.get(algorithm, []), *overrides]
        # The last update has one prompt, which leaves some ranks of a large job without a response.
        prompts = max(4, ranks)
        settings += [f"data.prompts_per_step={prompts}", f"actor.prompts_per_update={prompts - 1}"]
        settings.append("data.max_response_length=24")
        if (kind := find_recipe(algorithm).reward_model) in ("step", "teacher"):
            scorer = write_random_model(folder / "scorer", shape, head="classifier" if kind == "step" else "language")
            settings.append(f"reward_model.path={scorer}")
        settings += [f"credit.{name}.folder={json.dumps(scratch)}" for name in config.credit]
        if any(role.head == "step" for role in roles):
            write_random_model(folder / stand_in.STEP_FOLDER, shape, head="classifier")
        model = write_random_model(folder / stand_in.LANGUAGE_FOLDER, shape)
        # Blocks that all prompts share are in vLLM's prefix cache when the weights change.
        shared = 2 * _cache_block_tokens(config)
        length = shared + _OWN_PROMPT_TOKENS
        yield write_task(folder, model, prompts=64, prompt_length=length, shared_length=shared, overrides=settings)


def _cache_block_tokens(config: Config) -> int:
    chosen = config.rollout.vllm_options.get("block_size")
    return max(chosen, _CACHE_BLOCK_TOKENS) if isinstance(chosen, int) else _CACHE_BLOCK_TOKENS


def _rollout_rank_overrides(config: Config) -> list[str]:
    """Return the overrides for rollout ranks. Without staleness, step 2 shows whether the new weights arrived."""
    roles = _override(config, "rollout", {"engine", "ranks"})
    return [*runs(config, 0)[config.algorithm.name], *_engine_overrides(config), roles]


def _engine_overrides(config: Config) -> list[str]:
    """Return the config's settings of its engine, with the importance weights that correct for it."""
    return [_override(config, "rollout", _ENGINE_KEYS), _override(config, "actor", {"tis_imp_ratio_cap"})]


def _override(config: Config, section: str, keys: set[str] | None) -> str:
    return f"{section}={getattr(config, section).model_dump_json(include=keys)}"


def _checksum(trainer: "RlTrainer") -> float:
    with trainer.context.offloader.phase("sync", "policy"):
        return sum(float(tensor.double().abs().sum()) for _, tensor in trainer.policy.model.tensors())
