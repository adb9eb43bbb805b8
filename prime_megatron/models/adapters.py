"""Writing a run's LoRA adapter as PEFT loads it."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import write_safetensors
from prime_megatron.models.hub import ADAPTER_CONFIG, BASE_CONFIG
from prime_megatron.models.peft import PEFT_PREFIX
from prime_megatron.models.tensors import Adapter, adapted_modules, adapter_specs
from prime_megatron.support.files import replacing, sync

ADAPTER_FOLDER = "adapter"
"""The adapter's own folder within the merged model's. Beside config.json, transformers would apply it twice."""


def write_adapter(
    model_folder: Path, adapter: Adapter, shape: Architecture, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """Add the adapter to its merged model's folder. `tensors` follow `adapter_specs`."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": [part.split(".")[-1] for each in adapted_modules(shape).values() for part in each.parts],
    }
    specs = [replace(spec, name=PEFT_PREFIX + spec.name) for spec in adapter_specs(shape, adapter.rank)]
    with replacing(model_folder / ADAPTER_FOLDER) as partial:
        partial.mkdir()
        shutil.copyfile(model_folder / "config.json", partial / BASE_CONFIG)
        (partial / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        path = partial / "adapter_model.safetensors"
        write_safetensors(path, specs, ((PEFT_PREFIX + name, tensor) for name, tensor in tensors), dtype)
        sync(path)
