"""LoRA adapters in files: merged into their base, and as PEFT loads them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import write_safetensors
from prime_megatron.models.tensors import Adapter, adapted_modules, adapter_specs
from prime_megatron.support.files import replacing, sync

ADAPTER_FOLDER = "adapter"
"""Within the merged model's folder. Beside its config.json, transformers would apply the adapter a second time."""
_PEFT_PREFIX = "base_model.model."


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Rounded once."""
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale).to(weight.dtype)


def write_adapter(
    model_folder: Path, adapter: Adapter, shape: Architecture, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """`tensors` follow `adapter_specs`."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": [part.split(".")[-1] for each in adapted_modules(shape).values() for part in each.parts],
    }
    specs = [replace(spec, name=_PEFT_PREFIX + spec.name) for spec in adapter_specs(shape, adapter.rank)]
    with replacing(model_folder / ADAPTER_FOLDER) as partial:
        partial.mkdir()
        (partial / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        path = partial / "adapter_model.safetensors"
        write_safetensors(path, specs, ((_PEFT_PREFIX + name, tensor) for name, tensor in tensors), dtype)
        sync(path)
