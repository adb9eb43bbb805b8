"""A few real training steps on a tiny random model."""

import importlib.util
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from prime_megatron.doctor.examination import Verdict
from prime_megatron.errors import RunError
from prime_megatron.random_model import small_config, write_random_model

if TYPE_CHECKING:
    from prime_megatron.controller import Controller

_STEPS = 2
_SETTINGS = {
    "prime": ["reward_model.update=after", "reward_model.lr=1e-3", "algorithm.filter_truncated=false"],
    "pure": [],
    # With every model leaving the device between its turns.
    "dapo": ["offload.optimizer=true", "offload.policy=true", "model.recompute_activations=true"],
}


def layouts(ranks: int) -> dict[str, list[str]]:
    """Between them the three runs use data, tensor and pipeline parallelism, as far as the ranks divide."""
    two = 2 if ranks % 2 == 0 else 1
    return {
        "prime": [],
        "pure": [f"parallel.tensor={two}"],
        "dapo": [f"parallel.pipeline={two}", f"parallel.tensor={2 if ranks % 4 == 0 else 1}"],
    }


def steps_with_vllm(overrides: list[str], device: torch.device) -> Verdict:
    if importlib.util.find_spec("vllm") is None or device.type != "cuda":
        return Verdict("skipped", "needs vLLM and a GPU")
    return steps("prime", [*overrides, "rollout.engine=vllm", "rollout.gpu_memory_utilization=0.2"])


def steps(algorithm: str, overrides: list[str]) -> Verdict:
    from prime_megatron.controller import MAX_LOGPROB_GAP
    from prime_megatron.random_task import open_controller, write_task

    with tempfile.TemporaryDirectory() as scratch:
        folder, shape = Path(scratch), small_config(tensor=2)
        settings = [f"algorithm.name={algorithm}", "actor.lr=1e-3", *_SETTINGS[algorithm], *overrides]
        settings += [f"data.prompts_per_step={max(4, dist.get_world_size())}", "data.max_response_length=24"]
        if algorithm == "pure":
            settings.append(f"reward_model.path={write_random_model(folder / 'prm', shape, head='classifier')}")
        model = write_random_model(folder / "policy", shape)
        with open_controller(write_task(folder, model, prompts=64, prompt_length=8, overrides=settings)) as controller:
            runtime = controller.run.runtime
            records, position, sums = [], 0, [_checksum(controller)]
            for step in range(1, _STEPS + 1):
                position, metrics = controller.step(step, position, _STEPS)
                records.append(metrics)
                sums.append(_checksum(controller))

    replicas = runtime.mesh.gather(sums)
    gap, limit = max(record["rollout/logprob_gap"] for record in records), MAX_LOGPROB_GAP[runtime.dtype]
    faults = {
        "an update was not finite": any(r["actor/skipped_updates"] or r.get("rm/skipped_updates") for r in records),
        "an update left the policy as it was": len(set(sums)) < len(sums),
        "the ranks' copies of the policy have drifted apart": any(other != sums for other in replicas),
        f"after an update, the engine's log-probs are {gap:.2g} from the trainer's (limit {limit:g})": not gap <= limit,
        "equal models gave PRIME a process reward": algorithm == "prime" and records[0]["reward/process"] != 0,
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise RunError("; ".join(found))
    return Verdict("ok", f"{_STEPS} steps on {runtime.mesh.describe()}; log-prob gap {gap:.1e} (limit {limit:g})")


def _checksum(controller: "Controller") -> float:
    with controller.run.turns("sync", "policy"):
        return sum(float(tensor.double().abs().sum()) for _, tensor in controller.policy.model.tensors())
