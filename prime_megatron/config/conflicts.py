"""Settings that are each valid, but make no sense together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prime_megatron.config.schema import Config


def conflicts(config: "Config") -> Iterator[str]:
    algorithm, rollout, data = config.algorithm, config.rollout, config.data
    if config.run.total_steps and config.run.total_epochs:
        yield "run.total_steps and run.total_epochs are both set; keep one"
    if rollout.n < 2:
        yield f"rollout.n is 1, but {algorithm.name} takes a response's baseline from the others in its group; use 2+"
    if algorithm.accuracy_lower_bound > algorithm.accuracy_upper_bound:
        yield "algorithm.accuracy_lower_bound is above algorithm.accuracy_upper_bound, so no group could pass"
    if algorithm.overlong_buffer.enable and algorithm.overlong_buffer.len > data.max_response_length:
        yield (
            f"algorithm.overlong_buffer.len ({algorithm.overlong_buffer.len}) is longer than "
            f"data.max_response_length ({data.max_response_length}), so even an empty response would be penalised"
        )
    if rollout.ignore_eos and algorithm.overlong_filtering:
        yield "rollout.ignore_eos truncates every response, and algorithm.overlong_filtering would leave them all out"
    if config.actor.tis_imp_ratio_cap > 0 and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "actor.tis_imp_ratio_cap needs rollout.top_p: 1 and no rollout.top_k: "
            "they make the engine's probabilities incomparable with the trainer's"
        )
    if algorithm.name == "prime" and not algorithm.reward_dpo_coef and not algorithm.reward_gt_coef:
        yield "algorithm.reward_dpo_coef and algorithm.reward_gt_coef are both 0, which leaves no reward"
    if algorithm.name == "rloo" and not algorithm.reward_gt_coef:
        yield "algorithm.reward_gt_coef is 0, which leaves RLOO no reward"
    if algorithm.name == "pure":
        yield from _pure_conflicts(config)
    elif algorithm.gamma < 1 or algorithm.return_method == "min":
        yield f"algorithm.gamma and algorithm.return_method shape PURE's step scores; {algorithm.name} has none"


def _pure_conflicts(config: "Config") -> Iterator[str]:
    algorithm, reward_model = config.algorithm, config.reward_model
    if not algorithm.process_reward_coef and not algorithm.verifiable_reward_coef:
        yield "algorithm.process_reward_coef and algorithm.verifiable_reward_coef are both 0, which leaves no reward"
    if algorithm.process_reward_coef and not reward_model.path:
        yield "PURE needs a step PRM in reward_model.path (or algorithm.process_reward_coef: 0)"
    if algorithm.gamma < 1 and reward_model.credit_assignment != "gamma-decay":
        yield "algorithm.gamma applies only under reward_model.credit_assignment: gamma-decay"
    if algorithm.gamma < 1 and algorithm.return_method == "min":
        yield "algorithm.return_method: min takes a minimum, which algorithm.gamma cannot discount"
