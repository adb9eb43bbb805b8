"""A few real training steps on a tiny random model."""

import math
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from prime_megatron.config import Config
from prime_megatron.config.sources import model_roles
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import gather
from prime_megatron.doctor import stand_in, tasks
from prime_megatron.doctor.examination import Finding
from prime_megatron.doctor.responses import paused_response_faults
from prime_megatron.errors import RunError
from prime_megatron.rollout.engines import choose_engine
from prime_megatron.rollout.engines.vllm.engine import VllmEngine
from prime_megatron.settings.rollout import RolloutConfig

if TYPE_CHECKING:
    from prime_megatron.trainer.rl import RlTrainer

_STEPS = 2


def steps_with_vllm(config: Config | None, overrides: list[str], device: torch.device, heartbeat: Heartbeat) -> Finding:
    """Train through vLLM, which can start only once in a process."""
    if choose_engine(config.rollout.engine if config else "auto", device) != "vllm":
        return Finding("skipped", "the embedded engine generates here")
    algorithm, settings = tasks.vllm_run(config, dist.get_world_size())
    return steps(algorithm, [*settings, *overrides], heartbeat)


def steps_with_rollout_ranks(
    config: Config, channel: RolloutChannel, overrides: list[str], heartbeat: Heartbeat
) -> Finding:
    from prime_megatron.rollout.remote import dismiss

    finding = steps(config.algorithm.name, [*tasks.rollout_rank_run(config), *overrides], heartbeat, channel)
    dismiss(channel)
    return finding


def serve_steps(config: Config, channel: RolloutChannel, heartbeat: Heartbeat) -> None:
    """Generate on a rollout rank, for `steps_with_rollout_ranks`."""
    from prime_megatron.trainer.inputs.rl import Inputs
    from prime_megatron.trainer.rollout_setup import serve_rollouts

    with tasks.tiny_task(config.algorithm.name, tasks.rollout_rank_run(config), channel.size) as task:
        serve_rollouts(Inputs.load(task), channel, Supervision(heartbeat))


def steps(algorithm: str, overrides: list[str], heartbeat: Heartbeat, channel: RolloutChannel | None = None) -> Finding:
    """Train a tiny model for a few steps, and then pause its engine. Raises RunError with every fault found."""
    from prime_megatron.rollout.colocated import ColocatedGeneration
    from prime_megatron.trainer.context import Context
    from prime_megatron.trainer.rl import open_trainer
    from prime_megatron.workers.engine_gap import EngineGap

    with (
        tasks.tiny_task(algorithm, overrides, channel.size if channel else dist.get_world_size()) as config,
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
        prompt_length = tasks.prompt_length(config, blocks=1)
        engine_faults = paused_response_faults(trainer, engine, prompt_length, limit, replays) if engine else []
        engine_faults += engine.faults() if isinstance(engine, VllmEngine) else []

    replicas = gather(sums)
    gap = max(record["rollout/logprob_gap"] for record in records)
    apart = f"after an update, the engine's log-probs are {gap:.2g} from the trainer's (limit {limit:g})"
    source_norms = [value for r in records for key, value in r.items() if key.endswith(stand_in.GRAD_NORM_SUFFIX)]
    holds_experts = replays and dist.get_rank() == 0  # the other ranks are sent only those of their own packs
    faults = {
        "an update was not finite": any(r["actor/skipped_updates"] or r.get("rm/skipped_updates") for r in records),
        "a source's model got no gradient, or one that is not finite": not all(0 < x < math.inf for x in source_norms),
        "an update left the policy as it was": len(set(sums)) < len(sums),
        "the ranks' copies of the policy have drifted apart": any(other != sums for other in replicas),
        apart + (_vllm_advice(config.rollout) if with_vllm else ""): not gap <= limit,
        "equal models gave PRIME different log-probs": algorithm == "prime" and records[0]["rm/log_ratio"] != 0,
        "router replay left out some tokens": holds_experts and any(r["moe/replayed_fraction"] < 1 for r in records),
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


def _checksum(trainer: "RlTrainer") -> float:
    with trainer.context.offloader.phase("sync", "policy"):
        return sum(float(tensor.double().abs().sum()) for _, tensor in trainer.policy.model.tensors())
