"""A few real training steps on a tiny random model."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from prime_megatron.config import Config, load_config
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.roles import Link
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import gather
from prime_megatron.doctor.examination import Finding
from prime_megatron.errors import RunError, UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.plan.shapes import model_config
from prime_megatron.recipes import find_recipe
from prime_megatron.rollout.engines.vllm.engine import VllmEngine
from prime_megatron.testing.random_model import small_config, write_random_model

if TYPE_CHECKING:
    from prime_megatron.trainer.rl import RlTrainer

_STEPS = 2
_SETTINGS = {"prime": ["reward_model.update=after", "reward_model.lr=1e-3", "algorithm.filter_truncated=false"]}
_ENGINE_KEYS = {"tensor_parallel", "gpu_memory_utilization", "max_sequences", "enforce_eager"}


def has_experts(config: Config) -> bool:
    """A model that cannot be read fails another check."""
    with suppress(UserError):
        return any(Architecture.from_config(model_config(name)).experts for name in config.model_paths.values())
    return config.parallel.expert > 1


def runs(config: Config | None, ranks: int) -> dict[str, list[str]]:
    """Overrides by algorithm. Without a config, the three use data, tensor and pipeline parallelism between them."""
    if config:
        sections = {"parallel": None, "lora": None, "offload": None, "kernels": None, "reward_model": {"parallel"}}
        sections["model"] = {"dtype", "recompute_activations"}
        if has_experts(config):  # with this key set, the task's models have experts
            sections["rollout"] = {"router_replay"}
        return {config.algorithm.name: [_override(config, name, keys) for name, keys in sections.items()]}
    two = 2 if ranks % 2 == 0 else 1
    # With every model offloaded while it is idle.
    offloaded = ["offload.optimizer=true", "offload.policy=true", "model.recompute_activations=true"]
    return {
        "prime": [],
        "pure": [f"parallel.tensor={two}"],
        "dapo": [f"parallel.pipeline={two}", f"parallel.tensor={2 if ranks % 4 == 0 else 1}", *offloaded],
    }


def steps_with_vllm(config: Config | None, overrides: list[str], device: torch.device, heartbeat: Heartbeat) -> Finding:
    """vLLM starts once in a process. Without a config it is split over two ranks, where there are two."""
    from prime_megatron.rollout.engines import choose_engine

    if choose_engine(config.rollout.engine if config else "auto", device) != "vllm":
        return Finding("skipped", "the embedded engine generates here")
    ranks = dist.get_world_size()
    algorithm, layout = next(iter(runs(config, ranks).items()))
    own = [f"rollout.tensor_parallel={2 if ranks % 2 == 0 else 1}", "rollout.gpu_memory_utilization=0.2"]
    engine = [_override(config, "rollout", _ENGINE_KEYS)] if config else own
    return steps(algorithm, [*layout, *engine, *overrides, "rollout.engine=vllm"], heartbeat)


def steps_with_link(config: Config, link: Link, overrides: list[str], heartbeat: Heartbeat) -> Finding:
    from prime_megatron.trainer.rollout_ranks import dismiss

    finding = steps(config.algorithm.name, [*_linked_overrides(config), *overrides], heartbeat, link)
    dismiss(link)
    return finding


def serve_steps(config: Config, link: Link, heartbeat: Heartbeat) -> None:
    """The rollout ranks' side of `steps_with_link`."""
    from prime_megatron.trainer.inputs.rl import Inputs
    from prime_megatron.trainer.rollout_ranks import serve

    with _task(config.algorithm.name, _linked_overrides(config), link.size) as task:
        serve(Inputs.load(task), link, Supervision(heartbeat))


def steps(algorithm: str, overrides: list[str], heartbeat: Heartbeat, link: Link | None = None) -> Finding:
    from prime_megatron.trainer.context import Context
    from prime_megatron.trainer.generation import ColocatedGeneration
    from prime_megatron.trainer.rl import MAX_LOGPROB_GAP, open_trainer

    with (
        _task(algorithm, overrides, link.size if link else dist.get_world_size()) as config,
        open_trainer(Context(config, heartbeat), link=link) as trainer,
    ):
        runtime = trainer.context.runtime
        records, position, sums = [], 0, [_checksum(trainer)]
        for step in range(1, _STEPS + 1):
            position, metrics = trainer.step(step, position, _STEPS)
            records.append(metrics)
            sums.append(_checksum(trainer))
        engine = trainer.generation.engine if isinstance(trainer.generation, ColocatedGeneration) else None
        engine_faults = engine.faults() if isinstance(engine, VllmEngine) else []

    replicas = gather(sums)
    gap, limit = max(record["rollout/logprob_gap"] for record in records), MAX_LOGPROB_GAP[runtime.dtype]
    faults = {
        "an update was not finite": any(r["actor/skipped_updates"] or r.get("rm/skipped_updates") for r in records),
        "an update left the policy as it was": len(set(sums)) < len(sums),
        "the ranks' copies of the policy have drifted apart": any(other != sums for other in replicas),
        f"after an update, the engine's log-probs are {gap:.2g} from the trainer's (limit {limit:g})": not gap <= limit,
        "equal models gave PRIME a process reward": algorithm == "prime" and records[0]["reward/process"] != 0,
    }
    if found := [fault for fault, present in faults.items() if present] + engine_faults:
        raise RunError("; ".join(found))
    engines = f", {engine.replicas} engine(s)" if isinstance(engine, VllmEngine) else ""
    engines += f", {config.rollout.ranks} generating" if link else ""
    return Finding(
        "ok", f"{_STEPS} steps on {runtime.mesh.describe()}{engines}; log-prob gap {gap:.1e} (limit {limit:g})"
    )


@contextmanager
def _task(algorithm: str, overrides: list[str], ranks: int) -> Iterator[Config]:
    """Each rank writes the same models and prompts for itself."""
    from prime_megatron.testing.random_task import write_task

    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), load_config("quickstart", overrides)
        layouts = config.parallel, config.layout_of("reward_model.path")[0]
        shape = small_config(
            "qwen3_moe" if "router_replay" in config.rollout.model_fields_set else "qwen3",
            tensor=math.lcm(2, config.rollout.tensor_parallel, *(each.tensor * each.context for each in layouts)),
            pipeline=max(each.pipeline for each in layouts),
            expert=math.lcm(*(each.expert for each in layouts)),
        )
        settings = [f"algorithm.name={algorithm}", "actor.lr=1e-3", *_SETTINGS.get(algorithm, []), *overrides]
        # The last update has one prompt, which leaves some ranks of a large job without a response.
        prompts = max(4, ranks)
        settings += [f"data.prompts_per_step={prompts}", f"actor.prompts_per_update={prompts - 1}"]
        settings.append("data.max_response_length=24")
        if (kind := find_recipe(algorithm).reward_model) in ("step", "teacher"):
            scorer = write_random_model(folder / "scorer", shape, head="classifier" if kind == "step" else "language")
            settings.append(f"reward_model.path={scorer}")
        model = write_random_model(folder / "policy", shape)
        yield write_task(folder, model, prompts=64, prompt_length=8, overrides=settings)


def _linked_overrides(config: Config) -> list[str]:
    """Without staleness, so that the second step's log-probs show whether the new weights arrived."""
    return [*runs(config, 0)[config.algorithm.name], _override(config, "rollout", {*_ENGINE_KEYS, "engine", "ranks"})]


def _override(config: Config, section: str, keys: set[str] | None) -> str:
    return f"{section}={getattr(config, section).model_dump_json(include=keys)}"


def _checksum(trainer: "RlTrainer") -> float:
    with trainer.context.offloader.phase("sync", "policy"):
        return sum(float(tensor.double().abs().sum()) for _, tensor in trainer.policy.model.tensors())
