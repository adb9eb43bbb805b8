"""The arithmetic of a pass through a model, and the collectives that a rank takes part in for it."""

from typing import Literal, NamedTuple

from prime_megatron.models.architecture import Architecture
from prime_megatron.plan.job import Job, PlannedModel
from prime_megatron.plan.state import buffer_sizes

Parallelism = Literal["tensor", "context", "expert", "pipeline", "data"]


class Traffic(NamedTuple):
    """Collectives of one kind. Each counts with the bytes of its larger side, and an all-reduce as two."""

    calls: int
    bytes: float


def attention_weights(shape: Architecture) -> int:
    """The weights of all layers' attention projections."""
    return shape.layers * 2 * (shape.heads + shape.kv_heads) * shape.head_size * shape.hidden_size


def mlp_weights(shape: Architecture) -> int:
    """The weights of all layers' MLPs, or of one expert in each layer."""
    return shape.layers * 3 * shape.mlp_size * shape.hidden_size


def pass_flops(job: Job, model: PlannedModel, tokens: float, pairs: float, trains: bool) -> float:
    """Count a pass's FLOPs for so many tokens and query-key pairs, recomputation included."""
    shape = model.architecture
    mlp = 2 * tokens * mlp_weights(shape) * max(shape.experts_per_token, 1)
    projections = 2 * tokens * attention_weights(shape)
    head = 2 * tokens * shape.vocab_size * shape.hidden_size * (model.head == "language")
    attention = 4 * pairs * shape.layers * shape.heads * shape.head_size
    if not trains:
        return mlp + projections + head + attention
    matmul_passes = 2 if model.lora_rank else 3  # frozen weights get no gradient
    recomputed = {"nothing": 0, "mlp": mlp, "layer": mlp + projections + attention}[job.recomputes]
    return matmul_passes * (mlp + projections + head) + 3 * attention + recomputed


def pack_traffic(job: Job, model: PlannedModel, stage: int, tokens: float, trains: bool) -> dict[Parallelism, Traffic]:
    """Count the collectives on a pack's hidden states in a stage's layers. Embedding, head and routers add a little."""
    shape, layout = model.architecture, job.layout(model)
    layers = shape.layers_per_stage(layout.pipeline)[stage]
    hidden = tokens / layout.context * shape.hidden_size * job.itemsize
    # How often each half of a layer runs, forward or backward.
    attention_runs = 1 + trains + (trains and job.recomputes == "layer")
    mlp_runs = 1 + trains + (trains and job.recomputes != "nothing")
    shares_experts = shape.experts > 0 and layout.expert > 1

    traffic: dict[Parallelism, Traffic] = {}
    if layout.tensor > 1:
        # A run gathers its input and scatters its output. The first weight's gradient gathers the input once more.
        gathers_again = trains and layout.sequence
        count = layers * (2 * attention_runs + gathers_again)
        count += 0 if shares_experts else layers * (2 * mlp_runs + gathers_again)
        traffic["tensor"] = Traffic(count, count * hidden)
    if layout.context > 1:  # queries, keys and values go to the rank that has their head, and the outputs come back
        width = 2 * (shape.heads + max(shape.kv_heads, layout.tensor * layout.context)) * shape.head_size
        runs = layers * attention_runs
        traffic["context"] = Traffic(4 * runs, runs * hidden * width / shape.hidden_size / layout.tensor)
    if shares_experts:  # a token goes to each of its experts, and comes back
        count = layers * 2 * mlp_runs
        traffic["expert"] = Traffic(count, count * hidden * shape.experts_per_token / layout.tensor)
    if layout.pipeline > 1:
        count = (1 + trains) * ((stage > 0) + (stage < layout.pipeline - 1))
        traffic["pipeline"] = Traffic(count, count * hidden / (layout.tensor if layout.sequence else 1))
    return traffic


def update_bytes(job: Job, model: PlannedModel, stage: int) -> int:
    """Once an update, the copies of a weight reduce its float32 gradient and gather its new value."""
    return sum((4 + job.itemsize) * size for size, _, replicas in buffer_sizes(job, model, stage) if replicas > 1)
