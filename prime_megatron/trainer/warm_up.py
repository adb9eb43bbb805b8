"""`algorithm.warm_up_from`: sources of credit learn from an earlier run's rollouts before they give any credit."""

from torch import Tensor

from prime_megatron.config.sources import NamedSource
from prime_megatron.errors import UserError
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.credit import Sources
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.inputs.stored_rollouts import KEY, stored_batch, stored_steps
from prime_megatron.workers.policy import PolicyOutputs, PolicyWorker


def warm_up(sources: Sources, context: Context, inputs: Inputs, policy: PolicyWorker) -> None:
    """Let the sources whose models have had no update learn from each stored step, so a resume does not repeat it."""
    run = context.config.algorithm.warm_up_from
    if run is None or not (new := [each for each in sources.all if _is_untrained(each)]):
        return
    files = stored_steps(run)
    context.log.say(f"Warming up on the {len(files):,} stored step(s) of {run}.")
    for step, path in enumerate(files, -len(files)):  # the numbers seed a source, and no step of the run has them
        batch = stored_batch(path, inputs.train, inputs.tokenizer, context.config)
        sources.begin_step(step, batch, _StoredOutputs(policy, batch, with_entropy=False))
        sources.teach(new)
    if idle := next(filter(_is_untrained, new), None):
        raise UserError(f"{KEY}: credit.{idle.name} made no update in `learn` on any stored step.")


def _is_untrained(each: NamedSource) -> bool:
    updates = [model.updates for model in each.source.models.values() if model.training]
    return bool(updates) and not any(updates)


class _StoredOutputs(PolicyOutputs):
    """What is known of the policy that wrote a stored batch."""

    def log_probs(self) -> Tensor:
        return self._batch.rollout_log_probs

    def entropy(self) -> Tensor:
        raise UserError(f"batch.entropy was read under {KEY}, and stored rollouts have no entropies")
