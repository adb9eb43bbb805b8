"""Loads the models of an RL run: a worker for each role."""

from dataclasses import replace

from prime_megatron.backend.packing import Budget
from prime_megatron.backend.startup import create_mesh
from prime_megatron.credit.roles import POLICY, REFERENCE, Role
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.workers.engine_gap import EngineGap
from prime_megatron.workers.language import LanguageWorker, Lora, Scoring
from prime_megatron.workers.policy import PolicyWorker
from prime_megatron.workers.step_model import StepModelWorker
from prime_megatron.workers.token_model import LearningRate, TokenModelWorker

Worker = LanguageWorker | StepModelWorker


def load_workers(context: Context, inputs: Inputs, gap: EngineGap, learning_rate: LearningRate) -> dict[str, Worker]:
    """Return the workers by their roles' names, in the order of `inputs.roles`."""
    config, runtime = context.config, context.runtime
    scoring = Scoring(
        runtime, context.offloader, Budget(config.actor.max_tokens_per_micro_batch), config.rollout.temperature
    )
    workers: dict[str, Worker] = {}

    def load(role: Role) -> Worker:
        folder = inputs.folders[role.name]
        if role.head == "step":
            own = runtime if role.layout_key == "parallel" else replace(runtime, mesh=create_mesh(role.layout))
            if own is not runtime:
                context.log.say(f"The PRM is on {own.mesh.describe()}.")
            max_tokens = scoring.budget.max_tokens
            return StepModelWorker(role, folder, own, context.offloader, max_tokens, inputs.tokenizer, learning_rate)
        base = workers[role.base] if role.base else None
        assert base is None or isinstance(base, LanguageWorker)
        lora = Lora.of(config.lora, role.path, config.run.seed, base) if role.lora_rank else None
        if role.name != POLICY:
            return TokenModelWorker(role, folder, scoring, learning_rate, lora)
        limit, stale_cap = config.data.max_response_length, config.rollout.stale_cap
        return PolicyWorker(role, folder, scoring, config.actor, config.algorithm, limit, stale_cap, lora, gap)

    for role in sorted(inputs.roles, key=lambda role: role.name != REFERENCE):  # adapters need their base
        workers[role.name] = load(role)
    return {role.name: workers[role.name] for role in inputs.roles}
