"""Keys that are set, and that a `train` run will not use."""

from collections.abc import Iterator, Sequence

from prime_megatron.config.loading import by_dotted_key, default_values, matching
from prime_megatron.config.schema import Config
from prime_megatron.recipes.rloo import Rloo
from prime_megatron.settings.optimizer import OptimizerConfig

_OPTIMIZER = list(OptimizerConfig.model_fields)
_IMPLICIT_UPDATE = [f"reward_model.{key}" for key in (*_OPTIMIZER, "prompts_per_update", "loss_type", "epochs")]
_IMPLICIT = [*_IMPLICIT_UPDATE, *(f"reward_model.{key}" for key in ("update", "beta_train", "prime_*", "ref_path"))]
_PRM_INPUT = ("format", "step_separator", "prompt", "max_length", "max_tokens_per_micro_batch", "micro_batch_size")
_PRM = [*(f"reward_model.{key}" for key in _PRM_INPUT), "reward_model.parallel*", "kernels.step_weights"]
_CREDIT = ["reward_model.credit_assignment", "algorithm.return_method", "algorithm.gamma"]
_STEP_ADVANTAGE = [f"algorithm.{key}" for key in ("verifiable_reward_coef", "mask_step_separators", "gamma")]
_CODE = ["reward.test_*", "reward.script_*", "reward.code_*", "reward.all_or_nothing", "reward.max_tests"]
_SANDBOX = ["reward.sandbox", "reward.max_threads", "reward.*_limit_mb"]
_VLLM_OWN = ("tensor_parallel", "gpu_memory_utilization", "enforce_eager", "kv_cache_dtype", "custom_all_reduce")
_VLLM = [*(f"rollout.{key}" for key in _VLLM_OWN), "rollout.vllm_*"]
_ENVIRONMENT = [f"rollout.{key}" for key in ("tool_format", "*reply_*", "environment_*")]


def unused_key_warnings(
    config: Config,
    engine: str,
    layers: str | None = None,
    has_code: bool = True,
    has_experts: bool = True,
    only: Sequence[str] = ("*",),
) -> list[str]:
    """Name the keys among `only` that are set in vain. Layers, code and experts are known only once a run starts."""
    defaults = default_values(config)
    values = by_dotted_key(config.model_dump())
    changed = matching((key for key, value in values if key not in defaults or value != defaults[key]), only)
    warnings = []
    for reason, patterns in _unused(config, engine, layers, has_code, has_experts):
        if keys := matching(changed, patterns):
            changed = [key for key in changed if key not in keys]
            warnings.append(no_effect(keys, reason))
    return warnings


def no_effect(keys: Sequence[str], reason: str) -> str:
    return f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}."


def is_used(config: Config, key: str) -> bool:
    return not any(matching([key], patterns) for _, patterns in _unused(config, "vllm"))


def _unused(
    config: Config, engine: str, layers: str | None = None, has_code: bool = True, has_experts: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """A reason, and the keys that it leaves without effect."""
    algorithm, actor, reward_model, reward = config.algorithm, config.actor, config.reward_model, config.reward
    rollout = config.rollout
    name, kind, recipe, own = algorithm.name, config.reward_model_kind, config.recipe, config.own_code
    # A user's recipe may read any of the algorithm's keys, and a user's advantage function reads none.
    is_built_in, replaced = "algorithm.name" not in own, "algorithm.advantage" in own
    by_estimator = replaced or bool(algorithm.advantage and not kind)
    rules = [
        (kind is None, f"{name} loads no reward model here", ["reward_model.*", "offload.reward_model"]),
        (kind != "implicit", f"{name} has no implicit reward model", _IMPLICIT),
        (kind != "implicit" and is_built_in, f"{name} has no implicit reward model", ["algorithm.reward_dpo_coef"]),
        (kind == "function", "reward_model.function scores the steps", [*_PRM, "*reward_model", "reward_model.path"]),
        (kind not in ("step", "function"), f"{name} has no step PRM here", [*_PRM, *_CREDIT]),
        (by_estimator and algorithm.advantage != "rloo", "algorithm.advantage is set", ["algorithm.reward_*_coef"]),
        (by_estimator, "algorithm.advantage is set", _STEP_ADVANTAGE),
        (replaced and algorithm.process_reward_coef, "algorithm.advantage is set", ["algorithm.process_reward_coef"]),
        (
            is_built_in and not isinstance(recipe, Rloo) and not (by_estimator and algorithm.advantage == "rloo"),
            "only prime and rloo read it",
            ["algorithm.reward_gt_coef"],
        ),
        (is_built_in and name != "pure", "only pure reads that", ["algorithm.mask_step_separators"]),
        (
            is_built_in and name not in ("pure", "distill"),
            "only pure and distill read that",
            ["algorithm.process_reward_coef", "algorithm.verifiable_reward_coef"],
        ),
        (actor.loss != "cispo", "actor.loss is not cispo", ["actor.cispo_ratio_cap"]),
        (actor.loss != "vanilla", f"actor.loss is {actor.loss}", ["actor.clip_ratio_c"]),
        (actor.loss not in ("vanilla", "gspo"), f"actor.loss is {actor.loss}", ["actor.clip_ratio*"]),
        (reward_model.update == "none", "reward_model.update is none", _IMPLICIT_UPDATE),
        (algorithm.return_method == "min", "algorithm.return_method is min", ["reward_model.credit_assignment"]),
        (reward_model.micro_batch_size, "reward_model.micro_batch_size is set", ["reward_model.max_tokens_*"]),
        (
            algorithm.filter == "none",
            "algorithm.filter is none",
            ["algorithm.oversample_factor", "rollout.look_ahead_*"],
        ),
        (
            algorithm.filter != "accuracy",
            f"algorithm.filter is {algorithm.filter}",
            ["algorithm.accuracy_*", "algorithm.filter_truncated"],
        ),
        (not config.rollout.max_staleness, "rollout.max_staleness is 0", ["rollout.stale_ratio_cap"]),
        (
            (actor.tis_imp_ratio_cap or 0) > 0,
            "actor.tis_imp_ratio_cap caps every token's ratio",
            ["rollout.stale_ratio_cap"],
        ),
        (not algorithm.kl_coef, "algorithm.kl_coef is 0", ["algorithm.kl_in"]),
        (not config.needs_reference, "the run has no reference model", ["algorithm.kl_kind"]),
        (not config.needs_reference and kind != "implicit", "the run has no reference model", ["offload.reference"]),
        (
            not algorithm.overlong_buffer.enable,
            "algorithm.overlong_buffer.enable is false",
            ["algorithm.overlong_buffer.len", "algorithm.overlong_buffer.penalty_factor"],
        ),
        (actor.clip_ratio_low and actor.clip_ratio_high, "both sides have a range of their own", ["actor.clip_ratio"]),
        (actor.lr_schedule == "constant", "actor.lr_schedule is constant", ["actor.min_lr_ratio"]),
        (reward_model.lr_schedule == "constant", "reward_model.lr_schedule is constant", ["reward_model.min_lr_ratio"]),
        (config.outcome == "acc", "the outcome is `acc`; see algorithm.outcome", ["reward.wrong_score"]),
        (not reward.function, "there is no reward.function", ["reward.function_timeout_seconds", "reward.kwargs*"]),
        (not has_code and not reward.function, "no row is a code problem", _CODE),
        (not (has_code or reward.function or rollout.has_python_tool), "no row is a code problem", _SANDBOX),
        (not has_code, "no row is a code problem", ["data.code_instruction"]),
        (not config.data.chat_template, "data.chat_template is false", ["data.template_options*"]),
        (config.data.prompt_template, "data.prompt_template is set", ["data.template_options*"]),
        (not config.data.val_files, "there are no data.val_files", ["eval.*", "run.eval_*", "data.drop_held_out"]),
        (rollout.max_turns == 1, "rollout.max_turns is 1", ["rollout.environment"]),
        (not rollout.environment and rollout.max_turns > 1, "no environment replies", ["rollout.max_turns"]),
        (not rollout.has_environment, "no environment replies", _ENVIRONMENT),
        (not rollout.has_python_tool, "the environment is not python", ["rollout.tool_format", "rollout.max_reply_*"]),
        (not config.lora.rank, "lora.rank is 0", ["lora.alpha"]),
        (not has_experts, "the policy has no experts", ["rollout.router_replay"]),
        (config.parallel.tensor == 1, "parallel.tensor is 1", ["parallel.sequence"]),
        (engine != "vllm", "the embedded engine generates", _VLLM),
        (rollout.tensor_parallel == 1, "rollout.tensor_parallel is 1", ["rollout.custom_all_reduce"]),
        (engine == "vllm", "vLLM generates", ["kernels.decoding"]),
        (
            (layers or config.kernels.layers) == "transformer_engine",
            "TransformerEngine's layers are in use",
            ["kernels.attention", "kernels.elementwise", "kernels.share_prompts"],
        ),
        ("wandb" not in config.tracking.trackers, "wandb is not among tracking.trackers", ["tracking.wandb_project"]),
        (not config.tracking.sample_groups, "tracking.sample_groups is 0", ["tracking.samples_every_steps"]),
        (
            not config.cluster.container,
            "there is no cluster.container",
            ["cluster.container_runtime", "cluster.mounts"],
        ),
        (not config.tracking.trackers, "there are no tracking.trackers", ["tracking.name"]),
        (True, "only `score` reads that section", ["score.*"]),
        (True, "only `train-prm` reads that section", ["prm_training.*"]),
    ]
    return ((reason, patterns) for applies, reason, patterns in rules if applies)
