"""Which keys each command other than `train` reads, and warnings about those that it does not.

These commands often share a config with `train`. So a key is named if the user has set it, or if it looks like one of
the command's own; the rest of what a preset or a run's config.yaml holds is passed over.
"""

from collections.abc import Collection, Iterable

from prime_megatron.config.loading import by_dotted_key, default_values, matching
from prime_megatron.config.schema import Config
from prime_megatron.config.unused import is_used, no_effect, unused_key_warnings
from prime_megatron.settings.optimizer import OptimizerConfig


def _keys(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]


_ALWAYS = ["run.dir", "run.stall_timeout_minutes", "cluster.*"]  # `submit` reads that section, for any command
_MODEL = _keys("model", "path", "dtype", "config_overrides*")
_RENDERING = _keys("data", "math_instruction", "system_prompt", "*template*")
_PROMPTS = [
    *_RENDERING,
    *_keys("data", "columns.*", "max_*_length", "code_instruction", "drop_duplicates", "drop_bad_rows"),
]
_LAYERS = _keys("kernels", "layers", "attention", "products", "log_probs", "elementwise", "experts", "share_prompts")
_PRM_INPUT = _keys("reward_model", "format", "prompt", "step_separator", "max_length")
_TURNS = _keys("rollout", "environment", "max_turns", "tool_format", "reply_role", "stop")
_TRAINING = [
    *_keys("run", "seed", "total_*", "eval_*", "start_from", "max_skipped_updates"),
    *_keys("data", "train_files", "val_files", "shuffle", "drop_held_out"),
    *_keys("kernels", "gradient_accumulation_fusion", "overlap_collectives"),
    *_keys("tracking", "trackers", "name", "wandb_project"),
    *("model.*", "parallel.*", "checkpoint.*", "eval.max_prompts", "offload.gradients", "offload.optimizer"),
    *_LAYERS,
]
_SCORING = [
    *_keys("reward_model", "path", "ref_path", "function", "parallel*", "beta_train", "*micro_batch*"),
    *("score.*", "parallel.*", "actor.max_tokens_per_micro_batch", "offload.reward_model", "offload.reference"),
    *_PRM_INPUT,
    *_LAYERS,
]
_ENGINE = _keys("rollout", "engine", "max_sequences", "tensor_parallel", "gpu_memory_utilization", "enforce_eager")
_ENGINE += [*_keys("rollout", "kv_cache_dtype", "custom_all_reduce", "vllm_*"), "kernels.products", "kernels.decoding"]
_READ = {
    "sft": [
        *_keys("actor", *OptimizerConfig.model_fields, "max_tokens_per_micro_batch", "loss_agg_mode"),
        *("data.prompts_per_step", "lora.*", "offload.policy", *_TRAINING, *_PROMPTS, *_TURNS),
    ],
    "train-prm": ["prm_training.*", "offload.reward_model", *_TRAINING, *_RENDERING, *_PRM_INPUT],
    "eval": [
        *("run.seed", "eval.*", "reward.*", "data.val_files", "data.drop_unanswered"),
        *("rollout.environment_*", "rollout.max_reply_characters", *_MODEL, *_PROMPTS, *_TURNS, *_ENGINE),
    ],
    "score": ["data.val_files", "rollout.temperature", *_MODEL, *_RENDERING, *_SCORING],
}
_SAMPLING = _keys("rollout", "n", "temperature", "top_p", "top_k")
# For each command: the keys that another one stands in for, and last the reason for all others.
_REASONS = {
    "sft": [
        (["prm_training.*", "actor.*"], "`sft` makes one update a step on plain rows, with the optimizer of `actor`"),
        (["*"], "`sft` neither samples nor grades, and takes its rows as they come"),
    ],
    "train-prm": [
        (["reward_model.path"], "`train-prm` starts from model.path"),
        (
            ["actor.*", "data.prompts_per_step", *_keys("reward_model", "*lr*", "*micro_batch*", "epochs")],
            "`train-prm` takes its optimizer and its batch sizes from `prm_training`",
        ),
        (["data.max_*_length"], "`train-prm` reads up to reward_model.max_length tokens"),
        (["*"], "`train-prm` only trains model.path on labelled steps"),
    ],
    "eval": [
        (_SAMPLING, "`eval` samples with eval.n, eval.temperature, eval.top_p and eval.top_k"),
        (["parallel.*"], "`eval` splits a model by rollout.tensor_parallel"),
        (["reward_model.*", "score.*"], "`eval` only reads a reward model for best-of-N, with eval.n above 1"),
        (["*"], "`eval` only samples and grades data.val_files"),
    ],
    "score": [(["*"], "`score` only runs the reward model over every solution in data.val_files")],
}
# The keys for which the conditions of `train` hold under another command too.
_CONDITIONAL = ["tracking.name", "tracking.wandb_project", "parallel.sequence", "run.eval_*", "data.template_options*"]
_CONDITIONAL_IN = {"sft": [*_CONDITIONAL, "lora.alpha", "actor.min_lr_ratio"], "train-prm": _CONDITIONAL}


def stated_key_warnings(config: Config, command: str, stated: Collection[str]) -> list[str]:
    """For the start of a command: the `stated` keys that it does not read, but for those that its trainer names."""
    if command == "train":
        return []
    lookalikes = _lookalikes(config, command)
    if command in ("eval", "score"):
        return _warnings(config, command, [*lookalikes, *stated])
    return _warnings(config, command, [key for key in stated if key not in lookalikes])


def supervised_warnings(config: Config, command: str) -> list[str]:
    """For the log of `sft` and `train-prm`: unread keys that look like their own, wherever they were set."""
    conditional = unused_key_warnings(config, "embedded", only=_CONDITIONAL_IN[command])
    settings = config.prm_training
    if command == "train-prm" and settings.min_lr_ratio and settings.lr_schedule == "constant":
        conditional.append(no_effect(["prm_training.min_lr_ratio"], "prm_training.lr_schedule is constant"))
    return [*_warnings(config, command, _lookalikes(config, command)), *conditional]


def evaluation_warnings(config: Config, engine: str, has_code: bool) -> list[str]:
    """For `eval`, once it knows its engine and its rows: keys that it reads, but not under these settings."""
    read = matching(default_values(config), _READ["eval"])
    only = [f"{key}*" for key in read if key != "reward.wrong_score"]
    return unused_key_warnings(config, engine, has_code=has_code, only=only)


def is_read(config: Config, command: str, key: str) -> bool:
    """Whether the key can have an effect on a run of `train`, `sft` or `train-prm`."""
    return is_used(config, key) if command == "train" else bool(matching([key], [*_ALWAYS, *_READ[command]]))


def has_best_of_n(config: Config) -> bool:
    """Whether `eval` ends by scoring its responses."""
    return bool(config.reward_model.path or config.reward_model.function) and config.eval.n > 1


def _lookalikes(config: Config, command: str) -> list[str]:
    defaults, values = default_values(config), dict(by_dotted_key(config.model_dump()))
    changed = [key for key in defaults if key in values and values[key] != defaults[key]]
    if command == "eval":
        sampling = (key for key in matching(changed, _SAMPLING) if key != "rollout.n")
        return [key for key in sampling if values[key] != values[key.replace("rollout", "eval")]]
    if command == "score":
        return []
    patterns = ["data.weights", "rollout.ranks", "tracking.dump_rollouts", "run.stop_on_collapse", "run.max_idle_steps"]
    if command == "sft":
        patterns += ["prm_training.*", *_keys("actor", "prompts_per_update", "epochs", "entropy_coef", "skip_*")]
    elif config.prm_training.model_fields_set:
        patterns += ["reward_model.path"]
    else:
        patterns += ["reward_model.path", "actor.*", "reward_model.lr*"]
    return matching(changed, patterns)


def _warnings(config: Config, command: str, keys: Iterable[str]) -> list[str]:
    read, reasons = [*_ALWAYS, *_READ[command]], _REASONS[command]
    if command == "eval" and has_best_of_n(config):
        read += _SCORING
        reasons = [(patterns, reason) for patterns, reason in reasons if "score.*" not in patterns]
    if command == "score" and config.reward_model.function:
        read = [*_ALWAYS, "data.val_files", "reward_model.function", "score.*"]
        reasons = [(["reward_model.*"], "reward_model.function scores the steps"), *reasons]
    unread, warnings = [key for key in dict.fromkeys(keys) if not matching([key], read)], []
    for patterns, reason in reasons:
        if named := matching(unread, patterns):
            unread = [key for key in unread if key not in named]
            warnings.append(no_effect(named, reason))
    return warnings
