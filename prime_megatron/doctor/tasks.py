"""The tiny models and prompts on which `doctor` trains, and the settings that it takes over from a config."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prime_megatron.config import Config, load_config
from prime_megatron.config.sources import model_roles
from prime_megatron.doctor import stand_in
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.plan.shapes import model_config
from prime_megatron.recipes import find_recipe
from prime_megatron.testing.random_model import small_config, write_random_model

_SETTINGS = {"prime": ["reward_model.update=after", "reward_model.lr=1e-3", "algorithm.filter_truncated=false"]}
_ENGINE_KEYS = {
    "tensor_parallel",
    "gpu_memory_utilization",
    "max_sequences",
    "enforce_eager",
    "kv_cache_dtype",
    "custom_all_reduce",
    "vllm_options",
}
_CACHE_BLOCK_TOKENS = 32  # the larger of vLLM's defaults for a GPU and a CPU
_OWN_PROMPT_TOKENS = 8
# A sum of two numbers is the same in either order, so two experts a token would hide a sum that has no fixed one.
_EXPERTS, _EXPERTS_PER_TOKEN = 8, 4


def has_experts(config: Config) -> bool:
    """Return whether any of the config's models has experts. One that cannot be read fails another check."""
    with suppress(UserError):
        return any(Architecture.from_config(model_config(role.path)).experts for role in model_roles(config))
    return config.parallel.expert > 1


def has_delta_net(config: Config) -> bool:
    """Return whether any of the config's models has Gated DeltaNet layers."""
    with suppress(UserError):
        return any(Architecture.from_config(model_config(role.path)).delta_net for role in model_roles(config))
    return False


def runs(config: Config | None, ranks: int) -> dict[str, list[str]]:
    """Return the overrides for each algorithm to try. Without a config, three share the kinds of parallelism."""
    if config:
        config = config.model_copy(update={"kernels": config.usable_kernels})  # a stand-in's options do not show why
        sections = {"parallel": None, "lora": None, "offload": None, "kernels": None, "reward_model": {"parallel"}}
        sections["model"] = {"dtype", "recompute_activations"}
        if has_experts(config):  # with this key set, the task's models have experts
            sections["rollout"] = {"router_replay"}
        overrides = [_override(config, name, keys) for name, keys in sections.items()]
        if config.credit:
            overrides.append(f"credit={json.dumps(stand_in.stand_ins(config))}")
        return {config.algorithm.name: overrides}
    two = 2 if ranks % 2 == 0 else 1
    # With every model offloaded while it is idle.
    offloaded = ["offload.optimizer=true", "offload.policy=true", "model.recompute_activations=true"]
    return {
        "prime": [],
        "pure": [f"parallel.tensor={two}"],
        "dapo": [f"parallel.pipeline={two}", f"parallel.tensor={2 if ranks % 4 == 0 else 1}", *offloaded],
    }


def expert_run(ranks: int) -> list[str]:
    """Return the overrides for a model with experts, when there is no config."""
    return ["rollout.router_replay=true", f"parallel.expert={2 if ranks % 2 == 0 else 1}"]


def vllm_run(config: Config | None, ranks: int) -> tuple[str, list[str]]:
    """Return the algorithm and the overrides for steps through vLLM. Without a config an engine has up to 2 ranks."""
    algorithm, layout = next(iter(runs(config, ranks).items()))
    own = [f"rollout.tensor_parallel={2 if ranks % 2 == 0 else 1}", "rollout.gpu_memory_utilization=0.2"]
    engine = _engine_overrides(config) if config else own
    if config and config.rollout.ranks:  # these ranks only train, and need not divide into such engines
        engine.append(f"rollout.tensor_parallel={math.gcd(config.rollout.tensor_parallel, ranks)}")
    return algorithm, [*layout, *engine, "rollout.engine=vllm"]


@contextmanager
def tiny_task(algorithm: str, overrides: list[str], ranks: int) -> Iterator[Config]:
    """Write tiny models and prompts, and yield the config that trains on them. Each rank writes its own, all alike."""
    from prime_megatron.testing.random_task import write_task

    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), load_config("quickstart", overrides)
        roles = model_roles(config)
        layouts = [config.reward_model.parallel or config.parallel, *(role.layout for role in roles)]
        shape = small_config(
            "qwen3_moe" if "router_replay" in config.rollout.model_fields_set else "qwen3",
            tensor=math.lcm(2, config.rollout.tensor_parallel, *(each.tensor * each.context for each in layouts)),
            pipeline=max(each.pipeline for each in layouts),
        )
        if "num_experts" in shape:
            experts = math.lcm(_EXPERTS, *(each.expert for each in layouts))
            shape |= {"num_experts": experts, "num_experts_per_tok": _EXPERTS_PER_TOKEN}
        settings = [f"algorithm.name={algorithm}", "actor.lr=1e-3", *_SETTINGS.get(algorithm, []), *overrides]
        # The last update has one prompt, which leaves some ranks of a large job without a response.
        prompts = max(4, ranks)
        settings += [f"data.prompts_per_step={prompts}", f"actor.prompts_per_update={prompts - 1}"]
        settings.append("data.max_response_length=24")
        if (kind := find_recipe(algorithm).reward_model) in ("step", "teacher"):
            scorer = write_random_model(folder / "scorer", shape, head="classifier" if kind == "step" else "language")
            settings.append(f"reward_model.path={scorer}")
        with_models = [name for name, entry in config.credit.items() if "models" in entry.options]
        settings += [f"credit.{name}.folder={json.dumps(scratch)}" for name in with_models]
        if any(role.head == "step" for role in roles):
            write_random_model(folder / stand_in.STEP_FOLDER, shape, head="classifier")
        model = write_random_model(folder / stand_in.LANGUAGE_FOLDER, shape)
        # Blocks that all prompts share are in vLLM's prefix cache when the weights change.
        length = prompt_length(config, blocks=2)
        shared = length - _OWN_PROMPT_TOKENS
        yield write_task(folder, model, prompts=64, prompt_length=length, shared_length=shared, overrides=settings)


def prompt_length(config: Config, blocks: int) -> int:
    """Return the length of a prompt that fills so many blocks of vLLM's cache, and begins one more."""
    return blocks * _cache_block_tokens(config) + _OWN_PROMPT_TOKENS


def _cache_block_tokens(config: Config) -> int:
    chosen = config.rollout.vllm_options.get("block_size")
    return max(chosen, _CACHE_BLOCK_TOKENS) if isinstance(chosen, int) else _CACHE_BLOCK_TOKENS


def rollout_rank_run(config: Config) -> list[str]:
    """Return the overrides for rollout ranks. Without staleness, step 2 shows whether the new weights arrived."""
    roles = _override(config, "rollout", {"engine", "ranks"})
    return [*runs(config, 0)[config.algorithm.name], *_engine_overrides(config), roles]


def _engine_overrides(config: Config) -> list[str]:
    """Return the config's settings of its engine, with the importance weights that correct for it."""
    return [_override(config, "rollout", _ENGINE_KEYS), _override(config, "actor", {"tis_imp_ratio_cap"})]


def _override(config: Config, section: str, keys: set[str] | None) -> str:
    return f"{section}={getattr(config, section).model_dump_json(include=keys)}"
