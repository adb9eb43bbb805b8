"""How a run's settings and files differ from those of a checkpoint, and what follows from each difference."""

from typing import Any

from prime_megatron.config import Config
from prime_megatron.config.commands import is_read
from prime_megatron.config.loading import by_dotted_key, config_keys, matching
from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.trainer.inputs.identity import Identity

# Changing one of these would make the rest of the run another experiment.
FIXED_KEYS = (
    "run.seed",
    "rollout.n",
    "model.config_overrides.rope*",
    "lora.*",
    "data.shuffle",
    "data.weights",
    "algorithm.*",
    "actor.loss",
    "actor.loss_agg_mode",
    "actor.clip_ratio*",
    "actor.cispo_ratio_cap",
    "reward_model.function",
    "reward_model.update",
    "reward_model.loss_type",
    "reward_model.beta_train",
    "reward_model.prime_*",
    "reward_model.credit_assignment",
    "prm_training.head_steps",
)
# Carried groups were drawn, generated and graded under these.
CARRY_KEYS = (
    "run.seed",
    "data.*",
    "rollout.n",
    "rollout.temperature",
    "rollout.top_*",
    "rollout.stop",
    "rollout.router_replay",
    "rollout.environment",
    "rollout.max_turns",
    "rollout.tool_format",
    "rollout.*reply_*",
    "rollout.ignore_eos",
    "rollout.max_staleness",
    "algorithm.*filter*",
    "algorithm.accuracy_*",
    "algorithm.oversample_factor",
    "reward.function",
    "reward.kwargs*",
    "reward.wrong_score",
    "reward.all_or_nothing",
)
# The same model gets another accuracy when one of these changes: the problems, how they are put, or their grading.
MEASURE_KEYS = (
    "data.val_files",
    "data.columns.*",
    "data.drop_duplicates",
    "data.drop_unanswered",
    "data.max_*_length",
    "data.*_instruction",
    "data.system_prompt",
    "data.*template*",
    "eval.temperature",
    "eval.top_*",
    "eval.max_prompts",
    "rollout.stop",
    "rollout.environment",
    "rollout.max_turns",
    "rollout.tool_format",
    "reward.function",
    "reward.kwargs*",
    "reward.math_answer",
    "reward.all_or_nothing",
    "reward.max_tests",
)
# These choose the rows of a file, and what is read of them.
READING_KEYS = ("data.columns.*", "data.drop_duplicates", "data.drop_unanswered", "data.drop_bad_rows")
_MAPPINGS = ("model.config_overrides.", "reward.kwargs.", "data.template_options.", "rollout.vllm_options.")


def changed_settings(manifest: Manifest, config: Config) -> dict[str, str]:
    """A line for each key whose value differs from the checkpoint's."""
    now, fields = dict(by_dotted_key(config.model_dump(mode="json"))), dict(config_keys())
    # A key that the checkpoint's version did not have was at its default.
    before = {key: fields[key].get_default(call_default_factory=True) if key in fields else None for key in now}
    before |= dict(by_dotted_key(manifest.config))
    now = {key: None for key in before if key.startswith(_MAPPINGS)} | now  # an entry that is dropped
    _resolve_defaults(manifest, config, before, now)
    return {key: f"{key}: {before[key]!r} -> {now[key]!r}" for key in now if before[key] != now[key]}


def _resolve_defaults(manifest: Manifest, config: Config, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Compare what a value means, where it follows from other keys or its default has changed between versions."""
    before["algorithm.outcome"] = before["algorithm.outcome"] or _default_outcome(manifest, config)
    now["algorithm.outcome"] = config.outcome
    if not before["rollout.environment"] and not config.rollout.environment:
        before["rollout.max_turns"] = now["rollout.max_turns"]
    has_no_default_weight = config.rollout.engine == "embedded" or config.model.dtype == "float32"
    if has_no_default_weight and {before["actor.tis_imp_ratio_cap"], now["actor.tis_imp_ratio_cap"]} <= {-1, None}:
        before["actor.tis_imp_ratio_cap"] = now["actor.tis_imp_ratio_cap"]


def _default_outcome(manifest: Manifest, config: Config) -> str:
    """Up to version 0.2.0, whose checkpoints have no `contents`, three recipes trained on `acc`."""
    took_acc = config.algorithm.name in ("prime", "pure", "rloo") and "algorithm.advantage" not in config.own_code
    if took_acc and not manifest.contents:
        can_differ = config.reward.function or config.reward.wrong_score
        return "acc" if can_differ else config.outcome
    return config.default_outcome


def edited_files(manifest: Manifest, identity: Identity) -> list[str]:
    """The keys whose files have other contents than at the checkpoint, whatever their names are."""
    return [key for key, digest in identity.contents.items() if manifest.contents.get(key, digest) != digest]


def real_changes(manifest: Manifest, config: Config, identity: Identity) -> set[str]:
    """The changed keys and edited files, without files that have only moved."""
    moved = {key for key, digest in identity.contents.items() if manifest.contents.get(key) == digest}
    return (changed_settings(manifest, config).keys() - moved) | set(edited_files(manifest, identity))


def changes_the_measure(manifest: Manifest, config: Config, identity: Identity) -> bool:
    """Whether accuracies from here on cannot be compared with those up to the checkpoint."""
    keys = matching(real_changes(manifest, config, identity), MEASURE_KEYS)
    # Dropping the environment changes the task, although the key then has no effect.
    return any(key == "rollout.environment" or is_read(config, identity.command, key) for key in keys)
