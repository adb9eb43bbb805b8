"""How responses are generated, in training and in evaluations."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from prime_megatron.config.hooks import or_own
from prime_megatron.config.section import Section
from prime_megatron.errors import UserError

MAX_VLLM_TEMPERATURE = 2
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


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "embedded"] = "auto"
    """`auto`: vLLM when it is installed and there is a GPU."""
    n: int = Field(default=4, ge=1, le=1024)
    """Responses to each prompt."""
    temperature: float = Field(default=1.0, ge=0.01)
    """The sampling temperature. Every model's log-probs are taken at it."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling."""
    top_k: PositiveInt | None = None
    """Sample among this many likeliest tokens. null: all."""
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=64)
    """A response ends with the token that completes one of these strings. In evaluations too."""
    ignore_eos: bool = False
    """Generate `data.max_response_length` tokens every time. For benchmarks."""
    environment: Annotated[str | None, or_own("python")] = None
    """What replies to the model's turns: the built-in Python tool, or your own class. In evaluations too."""
    max_turns: int = Field(default=8, ge=1, le=1000)
    """With an environment, a response ends with this turn of the model's at the latest. 1 turns the environment off."""
    tool_format: Literal["auto", "chat_template", "code_block"] = "auto"
    """How the model calls `python`. `auto`: the chat template's tool calls if it has them, else fenced blocks."""
    reply_role: Literal["auto", "user", "tool"] = "auto"
    """A reply's role in the chat template. `auto`: `tool` for `python`, and `user` for your own class."""
    max_reply_characters: int = Field(default=2000, ge=16, le=2**20)
    """`python`: the middle of a longer output is left out."""
    environment_timeout_seconds: float = Field(default=10.0, gt=0, le=86400)
    """Time limit for one call of the environment."""
    environment_workers: int | None = Field(default=None, ge=1, le=4096)
    """Calls that a rank makes at a time. null: 64 of your own class; of `python`, twice its cores and at least 4."""
    max_staleness: int = Field(default=0, ge=0, le=16)
    """Steps by which a trained token may lag the policy. Above 0, a step does not wait for its longest responses, and
    they go on under the next weights."""
    stale_ratio_cap: PositiveFloat | None = 2.0
    """Stale tokens are weighed by the trainer-to-engine probability ratio, capped here. null: not weighed."""
    router_replay: bool = True
    """With experts: the policy trains on the experts that the engine chose for a response's tokens."""
    ranks: NonNegativeInt = 0
    """So many of the job's ranks, the last ones, only generate and grade. 0: every rank generates and trains."""
    look_ahead_groups: NonNegativeInt | None = None
    """Groups generated beyond those known to be needed; changes no result without staleness. null: twice
    `data.prompts_per_step` on a GPU; on a CPU a quarter more, or none with staleness."""
    max_sequences: PositiveInt = 256
    """Responses that one engine generates at a time."""
    tensor_parallel: PositiveInt = 1
    """vLLM: ranks in one engine."""
    gpu_memory_utilization: float = Field(default=0.6, gt=0, lt=1)
    """vLLM: its share of each GPU while it is awake, weights and KV cache together."""
    enforce_eager: bool = False
    """vLLM: do without CUDA graphs."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """vLLM: `fp8` holds twice the tokens of bfloat16, and needs importance weights. `auto`: `model.dtype`."""
    custom_all_reduce: bool = True
    """vLLM: an engine's GPUs add small tensors with its own kernel, not NCCL. Turn it off if `doctor` says so."""
    vllm_options: dict[str, JsonValue] = Field(default={})
    """vLLM: further arguments of its `EngineArgs`, such as `max_num_batched_tokens`. Nested ones are merged."""

    def look_ahead(self, needed: int, prompts_per_step: int, on_gpu: bool) -> int:
        """Groups under way beyond the `needed`. A GPU decodes a larger batch almost for free; a CPU does not."""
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
    n: int = Field(default=1, ge=1, le=1024)
    """Responses to each validation prompt."""
    temperature: NonNegativeFloat = 1.0
    """0 decodes greedily. A config or command that raises `n` above 1 does not inherit a 0 here, or a `top_k` of 1."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling."""
    top_k: PositiveInt | None = None
    """Sample among this many likeliest tokens. null: all."""
    max_prompts: PositiveInt | None = None
    """Use a fixed random sample of this many validation rows. null: all."""


def check_vllm_temperature(temperature: float) -> None:
    if temperature > MAX_VLLM_TEMPERATURE:
        raise UserError(
            f"vLLM takes temperatures up to {MAX_VLLM_TEMPERATURE}, not {temperature}: lower "
            "rollout.temperature and eval.temperature, or set rollout.engine=embedded"
        )
