"""Settings that are each valid, but make no sense together."""

from collections.abc import Iterator

from prime_megatron.config.schema import Config


def conflicts(config: Config) -> Iterator[str]:
    algorithm, rollout, data = config.algorithm, config.rollout, config.data
    if config.run.total_steps and config.run.total_epochs:
        yield "run.total_steps and run.total_epochs are both set; keep one"
    if rollout.n < 2 and algorithm.advantage != "none":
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
    cap, truncates = config.actor.tis_imp_ratio_cap, rollout.top_p < 1 or bool(rollout.top_k)
    if (
        rollout.kv_cache_dtype == "fp8"
        and rollout.engine != "embedded"
        and (truncates or (cap is not None and cap <= 0))
    ):
        yield (
            "rollout.kv_cache_dtype=fp8 samples from a slightly different model than the one that is trained, which "
            "needs importance weights: leave actor.tis_imp_ratio_cap, rollout.top_p and rollout.top_k unset"
        )
    if cap is not None and cap > 0 and truncates:
        yield (
            "actor.tis_imp_ratio_cap needs rollout.top_p: 1 and no rollout.top_k: "
            "they make the engine's probabilities incomparable with the trainer's"
        )
    if config.actor.skip_zero_advantages and (term := _loss_without_advantages(config)):
        yield f"actor.skip_zero_advantages would lose the gradient of {term}; set it to false"
    if rollout.stale_cap and truncates:
        yield (
            "rollout.max_staleness weighs stale tokens by the engine's probabilities, which rollout.top_p and "
            "rollout.top_k make incomparable with the trainer's. Drop those, or set rollout.stale_ratio_cap: null"
        )
    if data.weights is not None and (len(data.weights) != len(data.train_files) or not any(data.weights)):
        yield f"data.weights needs one number for each of the {len(data.train_files)} data.train_files, not all 0"
    if data.chat_template_file and (data.prompt_template or not data.chat_template):
        yield "data.chat_template_file is set, but data.prompt_template or data.chat_template=false leaves it out"
    if rollout.ignore_eos and rollout.stop:
        yield "rollout.ignore_eos generates the full length, which rollout.stop would cut short"
    if rollout.ignore_eos and rollout.has_environment:
        yield "rollout.ignore_eos never ends a turn, so rollout.environment could not reply"
    if config.kernels.layers == "transformer_engine" and (key := config.needs_local_layers):
        yield f"{key} works with the local layers only, and kernels.layers is transformer_engine; set it to auto"
    yield from _without_a_recipe(config) if algorithm.advantage == "none" else _of_the_recipe(config)


def _without_a_recipe(config: Config) -> Iterator[str]:
    """Under `algorithm.advantage: none`, only the sources of credit give advantages."""
    if not any(entry.weight for entry in config.credit.values()):
        yield "algorithm.advantage is none, and no source in `credit` has a weight, which leaves nothing to train on"
    if config.algorithm.kl_coef and config.algorithm.kl_in == "reward":
        yield (
            "algorithm.advantage is none, so nothing would read the KL term in the reward; "
            "set algorithm.kl_in=loss or algorithm.kl_coef=0"
        )
    for name, entry in config.credit.items():
        if config.rollout.n < 2 and entry.source in ("implicit", "prm"):
            yield f"rollout.n is 1, but credit.{name} takes a response's baseline from the others in its group; use 2+"


def _of_the_recipe(config: Config) -> Iterator[str]:
    algorithm, recipe, settings = config.algorithm, config.recipe, config.reward_model
    yield from recipe.conflicts()
    if recipe.reward_model != "step" and (algorithm.gamma < 1 or algorithm.return_method == "min"):
        yield f"algorithm.gamma and algorithm.return_method shape PURE's step scores; {algorithm.name} has none"
    if recipe.reward_model != "step" and settings.function:
        yield f"reward_model.function scores steps, which {algorithm.name} does not use; set algorithm.name=pure"
    if recipe.reward_model == "step" and algorithm.process_reward_coef and not (settings.path or settings.function):
        yield (
            f"{algorithm.title} needs a step PRM in reward_model.path, or a reward_model.function "
            "(or algorithm.process_reward_coef: 0)"
        )
    if recipe.reward_model == "teacher" and not settings.path:
        yield f"{algorithm.name} needs a teacher in reward_model.path"


def _loss_without_advantages(config: Config) -> str | None:
    """Name the setting, if any, that gives a response a gradient although its advantages are 0."""
    if config.actor.entropy_coef:
        return "actor.entropy_coef"
    if config.algorithm.kl_coef and config.algorithm.kl_in == "loss":
        return "algorithm.kl_coef"
    return "your own actor.loss" if "actor.loss" in config.own_code else None
