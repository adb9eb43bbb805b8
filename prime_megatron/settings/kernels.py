"""Which implementation runs each hot path."""

from typing import Annotated, Literal

from pydantic import Field

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FREE, ON_MEGATRON, TRAIN, TRAINING, Unused

NOT_LOCAL = Unused(
    "TransformerEngine's layers are in use",
    lambda run: (run.layers or run.config.kernels.layers) == "transformer_engine",
)
NO_STEP_PRM = Unused("the run has no step PRM", lambda run: not run.has_step_prm)


class KernelsConfig(Section):
    """Fused paths. `auto` takes the fastest one available; `torch` is the reference implementation, which the
    others are checked against at start-up. Naming one that this machine cannot run is an error."""

    USAGE = (ON_MEGATRON, FREE)

    layers: Literal["auto", "transformer_engine", "local"] = "auto"
    """Megatron's layer spec. `auto`: TransformerEngine's in bfloat16 on a GPU that has it, unless LoRA or
    context parallelism needs the local ones. Checkpoints work with either."""
    attention: Annotated[Literal["auto", "cudnn", "flash", "cpu", "torch"], NOT_LOCAL] = "auto"
    """Attention over a pack, in the local layers. `flash`: one variable-length call (GPU, bfloat16). `cudnn`: the
    same, but cuDNN for packs of a few long sequences (Hopper or newer)."""
    log_probs: Literal["auto", "triton", "transformer_engine", "cpu", "torch"] = "auto"
    """Log-probs and entropy in the chunked head. `transformer_engine` is its fused cross-entropy."""
    step_weights: Annotated[Literal["auto", "triton", "transformer_engine", "torch"], TRAIN, NO_STEP_PRM] = "auto"
    """PURE's min-form weighting. `transformer_engine` is its fused masked softmax, which works in 16 bits."""
    elementwise: Annotated[Literal["auto", "triton", "cpu", "torch"], NOT_LOCAL] = "auto"
    """RMSNorm, RoPE and the gated activation in the local layers."""
    experts: Literal["auto", "grouped", "torch"] = "auto"
    """The experts' matmuls, in either kind of layers. `grouped`: one call for all experts. `torch`: a loop."""
    delta_rule: Literal["auto", "fla", "torch"] = "auto"
    """The convolution and recurrence of Gated DeltaNet layers. `fla`: flash-linear-attention (GPU, bfloat16)."""
    gradient_accumulation_fusion: Annotated[bool, TRAINING] = True
    """Add weight gradients straight into the fp32 buffer, on a GPU that has Apex's extension for it."""
    overlap_collectives: Annotated[bool, TRAINING] = True
    """On GPUs, reduce the gradients during the last backward pass, and gather the new weights during the next
    update's first forward pass."""
    share_prompts: Annotated[bool, NOT_LOCAL] = True
    """In the local layers, a pack has one copy of a prompt for all its responses, and one of a system prompt."""
    max_logprob_gap: Annotated[float | None, TRAIN] = Field(default=None, gt=0)
    """Stop if the first step's mean |engine - trainer| log-prob is larger. Null: 1e-3 in float32, 0.1 in bfloat16."""
