"""The arithmetic of a pass through a model, and the collectives that a rank takes part in for it."""

from typing import Literal, NamedTuple

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention, DeltaNet, Experts
from prime_megatron.plan.job import Job, PlannedModel
from prime_megatron.plan.state import buffer_sizes
from prime_megatron.settings.parallel import ParallelConfig

Parallelism = Literal["tensor", "context", "expert", "pipeline", "data"]


class Traffic(NamedTuple):
    """Collectives of one kind. Each counts with the bytes of its larger side, and an all-reduce as two."""

    calls: int
    bytes: float


def attention_weights(shape: Architecture) -> int:
    """Count the weights of all layers' projections into and out of attention, or a DeltaNet."""
    return sum(_projected_width(shape, layer.attention) for layer in shape.stack) * shape.hidden_size


def _projected_width(shape: Architecture, attention: Attention | DeltaNet) -> int:
    if isinstance(attention, DeltaNet):
        return attention.conv_width + 2 * attention.value_width + 2 * attention.value_heads
    return ((2 + attention.gated) * shape.heads + 2 * shape.kv_heads) * shape.head_size


def mlp_weights(shape: Architecture, experts: float) -> float:
    """Count the weights of all layers' MLPs, with so many of each mixture's experts beside its shared one."""
    mlps = [layer.mlp for layer in shape.stack]
    widths = [experts * mlp.size + mlp.shared_size if isinstance(mlp, Experts) else mlp.size for mlp in mlps]
    return 3 * sum(widths) * shape.hidden_size


def _attention_flops(shape: Architecture, attention: Attention | DeltaNet, tokens: float, pairs: float) -> float:
    if isinstance(attention, DeltaNet):  # a token reads the state with its key and its query, and writes to it
        return 6 * tokens * attention.key_size * attention.value_width
    return 4 * min(pairs, tokens * attention.window if attention.window else pairs) * shape.heads * shape.head_size


def pass_flops(job: Job, model: PlannedModel, tokens: float, pairs: float, trains: bool) -> float:
    """Count a pass's FLOPs, recomputation included, for so many tokens and query-key pairs of full attention."""
    shape = model.architecture
    mlp = 2 * tokens * mlp_weights(shape, shape.experts_per_token)
    projections = 2 * tokens * attention_weights(shape)
    head = 2 * tokens * shape.vocab_size * shape.hidden_size * (model.head == "language")
    attention = sum(_attention_flops(shape, layer.attention, tokens, pairs) for layer in shape.stack)
    if not trains:
        return mlp + projections + head + attention
    matmul_passes = 2 if model.lora_rank else 3  # frozen weights get no gradient
    recomputed = {"nothing": 0, "mlp": mlp, "layer": mlp + projections + attention}[job.recomputes]
    return matmul_passes * (mlp + projections + head) + 3 * attention + recomputed


def pack_traffic(job: Job, model: PlannedModel, stage: int, tokens: float, trains: bool) -> dict[Parallelism, Traffic]:
    """Count the collectives on a pack's hidden states in a stage's layers. Embedding, head and routers add a little."""
    shape, layout = model.architecture, job.layout(model)
    indices = shape.stage_layers(layout.pipeline)[stage]
    layers = len(indices)
    hidden = tokens / layout.context * shape.hidden_size * job.itemsize
    # How often each half of a layer runs, forward or backward.
    attention_runs = 1 + trains + (trains and job.recomputes == "layer")
    mlp_runs = 1 + trains + (trains and job.recomputes != "nothing")
    shares_experts = shape.experts > 0 and layout.expert > 1
    has_shared_expert = bool(shape.mixture and shape.mixture.shared_size)

    traffic: dict[Parallelism, Traffic] = {}
    if layout.tensor > 1:
        # A run gathers its input and scatters its output. The first weight's gradient gathers the input once more.
        gathers_again = trains and layout.sequence
        count = layers * (2 * attention_runs + gathers_again)
        count += ((not shares_experts) + has_shared_expert) * layers * (2 * mlp_runs + gathers_again)
        traffic["tensor"] = Traffic(count, count * hidden)
    if layout.context > 1:  # queries, keys and values go to the rank that has their head, and the outputs come back
        width = sum(_exchanged_width(shape, shape.stack[index].attention, layout) for index in indices)
        share = attention_runs * width / shape.hidden_size / layout.tensor
        traffic["context"] = Traffic(4 * layers * attention_runs, share * hidden)
    if shares_experts:  # a token goes to each of its experts, and comes back
        count = layers * 2 * mlp_runs
        traffic["expert"] = Traffic(count, count * hidden * shape.experts_per_token / layout.tensor)
    if layout.pipeline > 1:
        count = (1 + trains) * ((stage > 0) + (stage < layout.pipeline - 1))
        traffic["pipeline"] = Traffic(count, count * hidden / (layout.tensor if layout.sequence else 1))
    return traffic


def _exchanged_width(shape: Architecture, attention: Attention | DeltaNet, layout: ParallelConfig) -> int:
    """Return how many of a token's numbers cross between context-parallel ranks in one run of a layer."""
    if isinstance(attention, DeltaNet):
        return attention.conv_width + attention.value_width + 2 * attention.value_heads
    return 2 * (shape.heads + max(shape.kv_heads, layout.tensor * layout.context)) * shape.head_size


def update_bytes(job: Job, model: PlannedModel, stage: int) -> int:
    """Once an update, the copies of a weight reduce its float32 gradient and gather its new value."""
    return sum((4 + job.itemsize) * size for size, _, replicas in buffer_sizes(job, model, stage) if replicas > 1)
