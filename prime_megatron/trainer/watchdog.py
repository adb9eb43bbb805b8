"""Checks after each RL step that further steps can still teach the policy something."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from prime_megatron.config import Config
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.errors import RunError
from prime_megatron.rollout.groups import Group, grades_of
from prime_megatron.workers.engine_gap import EngineGap

_REFERENCE_PATHS = (
    "rollout.kv_cache_dtype=auto, rollout.custom_all_reduce=false, rollout.engine=embedded, kernels.layers=local, "
    "kernels.attention=torch, kernels.products=torch, kernels.elementwise=torch, kernels.log_probs=torch, "
    "kernels.decoding=torch"
)


class Watchdog:
    """Finds reasons to save and stop a run. Each check returns one or None. A resumed run starts counting anew."""

    def __init__(self, config: Config, gap: EngineGap, dtype: torch.dtype) -> None:
        self._config = config
        self._gap_limit = config.kernels.max_logprob_gap or gap.default_limit(dtype)
        self._has_agreed = False
        self._idle_steps = 0

    def check_gap(self, gap: float | None) -> str | None:
        """Check the log-prob gap. If the engine has never agreed with the trainer, this raises `RunError`."""
        if gap is None:  # the step had no fresh tokens
            return None
        if not gap > self._gap_limit:
            self._has_agreed = True
            return None
        found = (
            f"The engine's log-probs differ from the trainer's by {gap:.2g} on average, above the limit of "
            f"{self._gap_limit:g} (kernels.max_logprob_gap)"
        )
        advice = f"To find the faulty path, turn off one at a time: {_REFERENCE_PATHS}."
        if not self._has_agreed:
            raise RunError(f"{found}, so they do not compute the same model. {advice}")
        return f"{found}, although they agreed at earlier steps. If the gap grew slowly, raise the limit. {advice}"

    def check_advantages(
        self, groups: Sequence[Group], advantages: Tensor, update: Mapping[str, float], is_last_step: bool, step: int
    ) -> str | None:
        """Count steps without a gradient. A run shorter than the limit is told at its end, if it had no other."""
        needs_advantages = "actor.loss" not in self._config.own_code
        is_idle = update.get("actor/grad_norm") == 0 or (needs_advantages and not advantages.any())
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        limit = self._config.run.max_idle_steps
        if not limit or not (self._idle_steps >= limit or (is_last_step and self._idle_steps == step)):
            return None
        return (
            f"The advantages have been 0 for {self._idle_steps} step(s) in a row, so the policy learns nothing: "
            f"{self._cause(groups, bool(advantages.any()))} run.max_idle_steps=0 turns this check off."
        )

    def _cause(self, groups: Sequence[Group], has_advantages: bool) -> str:
        config, grades = self._config, grades_of(groups)
        truncated = fmean(each for group in groups for each in group.truncated)
        environment_grades = environment_traits(config.rollout).grades
        cut_off = f"{truncated:.0%} of the responses hit data.max_response_length"
        if has_advantages:
            if config.algorithm.overlong_filtering and truncated:
                return f"{cut_off}, and algorithm.overlong_filtering leaves those out. Raise that length."
            return "the loss gives them no gradient. Check actor.loss."
        if config.algorithm.advantage == "none" and len({grade.score for grade in grades}) > 1:
            return f"algorithm.advantage is none, and the sources of credit ({', '.join(config.credit)}) give 0."
        if any(len({grade.score for grade in group.grades}) > 1 for group in groups):
            return "the scores differ, and none of that reaches the advantages. Check the keys of `algorithm`."
        if all(group.prompt.ground_truth is None for group in groups) and not environment_grades:
            return "no prompt has an answer. If the answers' column was not recognised, set data.columns.answer."
        if all(grade.acc == 0 for grade in grades):
            if truncated >= 0.5:
                return f"every response is wrong, and {cut_off}. Raise that length, or warm up with `sft`."
            if environment_grades:
                return "the environment grades every response as wrong. Use easier problems, or warm up with `sft`."
            return (
                "every response is wrong. Compare the report's samples with the answer format that the verifier "
                "expects, use easier problems, or warm up with `sft`."
            )
        if all(grade.acc == 1 for grade in grades):
            return "every response is right. Use harder problems, or check that the verifier can reject an answer."
        return "a prompt's responses all get the same score. Check the reward, or raise rollout.temperature."
