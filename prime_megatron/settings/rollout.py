"""How responses are generated, in training and in evaluations."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from prime_megatron.errors import UserError
from prime_megatron.settings.conditions import NO_FILTER, NO_VALIDATION
from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import (
    CHANGES_THE_TASK,
    EVAL,
    FIXED,
    FREE,
    GENERATING,
    LABEL,
    NEW_MEASURE,
    NOT_IN_AUDIT,
    REGENERATES,
    SCORE_WITH_MODEL,
    SFT,
    TRAIN,
    TRAIN_PRM,
    TRAINING,
    WITH_PROMPTS,
    Instead,
    Misleads,
    Unused,
)

MAX_VLLM_TEMPERATURE = 2
BUILT_IN_CLASSES = {"maze": "prime_megatron.data.maze:Maze"}
PYTHON_TOOL = {
    "type": "function",
    "function": {
        "name": "python",
        "description": "Runs a Python program and returns what it prints. Nothing is kept between calls.",
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The program."}},
            "required": ["code"],
        },
    },
}

OWN_SAMPLING = Instead(EVAL, "`eval` samples with eval.n, eval.temperature, eval.top_p and eval.top_k")
ONE_TURN = Unused("rollout.max_turns is 1", lambda run: run.config.rollout.max_turns == 1, GENERATING)
NO_ENVIRONMENT = Unused("no environment replies", lambda run: not run.config.rollout.has_environment, GENERATING)
# Stored configs say 1, which was the default.
NOTHING_TO_LIMIT = Unused(
    NO_ENVIRONMENT.reason, lambda run: not run.config.rollout.environment and run.config.rollout.max_turns > 1
)
NOT_PYTHON = Unused("the environment is not python", lambda run: not run.config.rollout.has_python_tool, GENERATING)
NOT_STALE = Unused("rollout.max_staleness is 0", lambda run: not run.config.rollout.max_staleness)
ALL_CAPPED = Unused(
    "actor.tis_imp_ratio_cap caps every token's ratio", lambda run: (run.config.actor.tis_imp_ratio_cap or 0) > 0
)
NO_EXPERTS = Unused("the policy has no experts", lambda run: not run.has_experts)
NOT_VLLM = Unused("the embedded engine generates", lambda run: run.engine != "vllm")
ONE_GPU = Unused("rollout.tensor_parallel is 1", lambda run: run.config.rollout.tensor_parallel == 1)


class RolloutConfig(Section):
    USAGE = (GENERATING,)

    engine: Annotated[Literal["auto", "vllm", "embedded"], FREE] = "auto"
    """`auto`: vLLM when it is installed and there is a GPU."""
    n: Annotated[int, TRAIN | LABEL, OWN_SAMPLING, FIXED | REGENERATES] = Field(default=4, ge=1, le=1024)
    """Responses to each prompt."""
    temperature: Annotated[float, TRAIN | LABEL | SCORE_WITH_MODEL, Misleads(EVAL), OWN_SAMPLING, REGENERATES] = Field(
        default=1.0, ge=0.01
    )
    """The sampling temperature. Every model's log-probs are taken at it."""
    top_p: Annotated[float, TRAIN | LABEL, Misleads(EVAL), OWN_SAMPLING, REGENERATES] = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling."""
    top_k: Annotated[PositiveInt | None, TRAIN | LABEL, Misleads(EVAL), OWN_SAMPLING, REGENERATES] = None
    """Sample among this many likeliest tokens. null: all."""
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], WITH_PROMPTS, CHANGES_THE_TASK] = Field(
        default=[], max_length=64
    )
    """A response ends with the token that completes one of these strings. In evaluations too."""
    ignore_eos: Annotated[bool, TRAIN, REGENERATES] = False
    """Generate `data.max_response_length` tokens every time. For benchmarks."""
    environment: Annotated[
        str | None, or_own("python", *BUILT_IN_CLASSES), WITH_PROMPTS, ONE_TURN, CHANGES_THE_TASK
    ] = None
    """What replies to the model's turns: the built-in Python tool or maze, or your own class. In evaluations too."""
    max_turns: Annotated[int, WITH_PROMPTS, NOTHING_TO_LIMIT, CHANGES_THE_TASK] = Field(default=8, ge=1, le=1000)
    """With an environment, a response ends with this turn of the model's at the latest. 1 turns the environment off."""
    tool_format: Annotated[
        Literal["auto", "chat_template", "code_block"], WITH_PROMPTS, NO_ENVIRONMENT, NOT_PYTHON, CHANGES_THE_TASK
    ] = "auto"
    """How the model calls `python`. `auto`: the chat template's tool calls if it has them, else fenced blocks."""
    reply_role: Annotated[Literal["auto", "user", "tool"], WITH_PROMPTS, NO_ENVIRONMENT, REGENERATES] = "auto"
    """A reply's role in the chat template. `auto`: `tool` for `python` and a class with `tools`, else `user`."""
    max_reply_characters: Annotated[int, NO_ENVIRONMENT, NOT_PYTHON, REGENERATES] = Field(default=2000, ge=16, le=2**20)
    """`python`: the middle of a longer output is left out."""
    environment_timeout_seconds: Annotated[float, NO_ENVIRONMENT, FREE] = Field(default=10.0, gt=0, le=86400)
    """Time limit for one call of the environment, `close()` included."""
    environment_workers: Annotated[int | None, NO_ENVIRONMENT, FREE] = Field(default=None, ge=1, le=4096)
    """Calls that a rank makes at a time. null: 64 of your own class; of `python`, twice its cores and at least 4."""
    max_staleness: Annotated[int, TRAIN, NOT_IN_AUDIT, REGENERATES] = Field(default=0, ge=0, le=16)
    """Steps by which a trained token may lag the policy. Above 0, a step does not wait for its longest responses, and
    they go on under the next weights."""
    stale_ratio_cap: Annotated[PositiveFloat | None, TRAIN, NOT_STALE, ALL_CAPPED, FREE] = 2.0
    """Stale tokens are weighed by the trainer-to-engine probability ratio, capped here. null: not weighed."""
    router_replay: Annotated[bool, TRAIN, NO_EXPERTS, REGENERATES] = True
    """With experts: the policy trains on the experts that the engine chose for a response's tokens."""
    ranks: Annotated[NonNegativeInt, TRAIN, Misleads(SFT | TRAIN_PRM), FREE] = 0
    """So many of the job's ranks, the last ones, only generate and grade. 0: every rank generates and trains."""
    look_ahead_groups: Annotated[NonNegativeInt | None, TRAIN, NO_FILTER, FREE] = None
    """Groups generated beyond those known to be needed; changes no result without staleness. null: twice
    `data.prompts_per_step` on a GPU; on a CPU a quarter more, or none with staleness."""
    max_sequences: Annotated[PositiveInt, FREE] = 256
    """Responses that one engine generates at a time."""
    tensor_parallel: Annotated[PositiveInt, NOT_VLLM, FREE] = 1
    """vLLM: ranks in one engine."""
    gpu_memory_utilization: Annotated[float, NOT_VLLM, FREE] = Field(default=0.6, gt=0, lt=1)
    """vLLM: its share of each GPU while it is awake, weights and KV cache together."""
    enforce_eager: Annotated[bool, NOT_VLLM, FREE] = False
    """vLLM: do without CUDA graphs."""
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], NOT_VLLM, FREE] = "auto"
    """vLLM: `fp8` holds twice the tokens of bfloat16, and needs importance weights. `auto`: `model.dtype`."""
    custom_all_reduce: Annotated[bool, NOT_VLLM, ONE_GPU, FREE] = True
    """vLLM: an engine's GPUs add small tensors with its own kernel, not NCCL. Turn it off if `doctor` says so."""
    vllm_options: Annotated[dict[str, JsonValue], NOT_VLLM, FREE] = Field(default={})
    """vLLM: further arguments of its `EngineArgs`, such as `max_num_batched_tokens`. Nested ones are merged."""

    def look_ahead(self, needed: int, prompts_per_step: int, on_gpu: bool) -> int:
        """Return how many groups to generate beyond the `needed`. A GPU decodes a larger batch almost for free."""
        if self.look_ahead_groups is not None:
            return self.look_ahead_groups
        return 2 * prompts_per_step if on_gpu else 0 if self.max_staleness else needed // 4

    @property
    def has_environment(self) -> bool:
        return bool(self.environment) and self.max_turns > 1

    @property
    def has_python_tool(self) -> bool:
        return self.has_environment and self.environment == "python"

    @property
    def environment_class(self) -> str | None:
        """The environment's class as `file.py:name` or `module:name`. None without one, and for the Python tool."""
        if not self.has_environment or self.has_python_tool:
            return None
        return BUILT_IN_CLASSES.get(str(self.environment), self.environment)

    @property
    def stale_cap(self) -> float | None:
        return self.stale_ratio_cap if self.max_staleness else None

    def training_ranks(self, ranks: int) -> int:
        if self.ranks >= ranks:
            raise UserError(
                f"rollout.ranks={self.ranks} leaves none of this job's {ranks} rank(s) to train; start more, with "
                "--nproc or cluster.nodes"
            )
        return ranks - self.ranks


class EvalConfig(Section):
    USAGE = (TRAIN | EVAL, NOT_IN_AUDIT, NO_VALIDATION)

    n: Annotated[int, FREE] = Field(default=1, ge=1, le=1024)
    """Responses to each validation prompt."""
    temperature: Annotated[NonNegativeFloat, NEW_MEASURE] = 1.0
    """0 decodes greedily. A config or command that raises `n` above 1 does not inherit a 0 here, or a `top_k` of 1."""
    top_p: Annotated[float, NEW_MEASURE] = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling."""
    top_k: Annotated[PositiveInt | None, NEW_MEASURE] = None
    """Sample among this many likeliest tokens. null: all."""
    max_prompts: Annotated[PositiveInt | None, TRAINING | EVAL, NEW_MEASURE] = None
    """Use a fixed random sample of this many validation rows. null: all."""


def check_vllm_temperature(temperature: float) -> None:
    if temperature > MAX_VLLM_TEMPERATURE:
        raise UserError(
            f"vLLM takes temperatures up to {MAX_VLLM_TEMPERATURE}, not {temperature}: lower "
            "rollout.temperature and eval.temperature, or set rollout.engine=embedded"
        )
