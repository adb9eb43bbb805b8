"""The bytes of one rank's weights, gradients and optimizer state, exactly as Megatron lays them out."""

import math
from functools import cache
from typing import NamedTuple

from prime_megatron.config.residency import Part
from prime_megatron.kernels.sizes import round_up
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import Head, adapted_modules, adapter_specs, layer_modules, tensor_specs
from prime_megatron.plan.job import Job, PlannedModel
from prime_megatron.settings.parallel import ParallelConfig

# In Megatron's flat buffers, in elements.
PARAMETER_ALIGNMENT, BUCKET_ALIGNMENT = 64, 128


@cache
def parameter_count(architecture: Architecture, head: Head = "language") -> int:
    return sum(spec.size for spec in tensor_specs(architecture, head))


def trained_count(model: PlannedModel) -> int:
    if model.lora_rank:
        return sum(spec.size for spec in adapter_specs(model.architecture, model.lora_rank))
    return parameter_count(model.architecture, model.head)


def state_bytes(job: Job, model: PlannedModel, stage: int) -> dict[Part, int]:
    """Return the bytes of a model's state on the fullest rank of a pipeline stage."""
    buckets, frozen = _parameters_of(model, job.layout(model), stage)
    if not model.trainable:
        return {"weights": (sum(each.size for each in buckets) + frozen) * job.itemsize, "gradients": 0, "optimizer": 0}
    buffers = buffer_sizes(job, model, stage)
    buffer, owned = sum(each.size for each in buffers), sum(each.owned for each in buffers)
    # Two moments, and a master copy unless the weights are float32 themselves.
    copies = 2 if job.dtype == "float32" else 3
    return {"weights": (buffer + frozen) * job.itemsize, "gradients": 4 * buffer, "optimizer": 4 * copies * owned}


class Buffer(NamedTuple):
    """One of Megatron's flat buffers of trained parameters, in elements."""

    size: int
    owned: int
    """The part whose optimizer state this rank has."""
    replicas: int


def buffer_sizes(job: Job, model: PlannedModel, stage: int) -> list[Buffer]:
    layout, buffers = job.layout(model), []
    for size, aligned_size, ranks_in_a_copy in _parameters_of(model, layout, stage)[0]:
        replicas = job.training_ranks // (layout.pipeline * ranks_in_a_copy)
        padded = round_up(aligned_size, math.lcm(replicas, BUCKET_ALIGNMENT))
        buffers.append(Buffer(padded, min(padded // replicas, size), replicas))
    return buffers


class _Bucket(NamedTuple):
    """Parameters whose gradients are reduced together. Sizes are in elements."""

    size: int
    aligned_size: int
    ranks_in_a_copy: int
    """The ranks of a pipeline stage that hold one copy of them between them."""

    @classmethod
    def of(cls, sizes: list[int], ranks_in_a_copy: int) -> "_Bucket":
        return cls(sum(sizes), sum(round_up(size, PARAMETER_ALIGNMENT) for size in sizes), ranks_in_a_copy)


def _parameters_of(model: PlannedModel, layout: ParallelConfig, stage: int) -> tuple[list[_Bucket], int]:
    """Return a rank's buckets of parameters that can train, and the number of its elements that never do."""
    return _parameters(model.architecture, model.head, model.lora_rank, bool(model.role.base), layout, stage)


@cache
def _parameters(
    shape: Architecture, head: Head, lora_rank: int, shares_base: bool, layout: ParallelConfig, stage: int
) -> tuple[list[_Bucket], int]:
    tensor, first, last = layout.tensor, stage == 0, stage == layout.pipeline - 1
    indices = shape.stage_layers(layout.pipeline)[stage]
    layers, experts, zero_biases = _layers(shape, indices, layout)
    sizes = [layers + [shape.hidden_size] * last]
    table = shape.padded_vocab_size(tensor) // tensor * shape.hidden_size
    if head != "language":
        score = [spec.size for spec in tensor_specs(shape, head) if spec.name.startswith("score")]
        sizes[0] += [table] * first + score * last
    elif not shape.tied_embeddings:
        sizes[0] += [table] * (first + last)
    elif layout.pipeline == 1:
        sizes[0].append(table)
    elif first or last:  # each end of the pipeline has a copy, in a bucket of its own
        sizes.append([table])
    buckets = [_Bucket.of(each, tensor) for each in sizes] + [_Bucket.of(experts, layout.expert)] * bool(experts)
    if not lora_rank:
        return buckets, zero_biases
    base = 0 if shares_base else sum(bucket.size for bucket in buckets) + zero_biases
    return [_Bucket.of(_factors(shape, indices, tensor, lora_rank), tensor)], base


def _layers(shape: Architecture, indices: range, layout: ParallelConfig) -> tuple[list[int], list[int], int]:
    """Return the layers' fused parameters, those that are shared out, and biases that only Megatron's switch adds."""
    sizes, shared_out, absent, tensor = [], [], 0, layout.tensor
    for module in (module for index in indices for module in layer_modules(shape, index).values()):
        size = sum(map(math.prod, module.parts.values()))
        if module.experts and layout.expert > 1:
            shared_out.append(size // layout.expert)
            continue
        sizes.append(size // (1 if module.split is None else tensor))
        outputs = sum(part[0] for part in module.parts.values()) // (tensor if module.split == 0 else 1)
        sizes += [outputs] * bool(module.bias)
        absent += outputs * (module.bias is False)
    return sizes, shared_out, absent * (shape.attention_output_bias or shape.mlp_bias)


def _factors(shape: Architecture, indices: range, tensor: int, rank: int) -> list[int]:
    """Return the sizes of the layers' LoRA factors on a rank."""
    return [
        rank * sum(part[side] for part in module.parts.values()) // (tensor if module.split == side else 1)
        for index in indices
        for module in adapted_modules(shape, index).values()
        for side in (0, 1)
    ]
