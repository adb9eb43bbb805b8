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
from prime_megatron.models.stored import INNER_MODEL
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
        "target_modules": _target_modules(shape),
    }
    specs = [replace(spec, name=_peft_name(spec.name, shape)) for spec in adapter_specs(shape, adapter.rank)]
    with replacing(model_folder / ADAPTER_FOLDER) as partial:
        partial.mkdir()
        shutil.copyfile(model_folder / "config.json", partial / BASE_CONFIG)
        (partial / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        path = partial / "adapter_model.safetensors"
        write_safetensors(path, specs, ((_peft_name(name, shape), tensor) for name, tensor in tensors), dtype)
        sync(path)


def _peft_name(name: str, shape: Architecture) -> str:
    return PEFT_PREFIX + (INNER_MODEL + name.removeprefix("model.") if shape.has_vision else name)


def _target_modules(shape: Architecture) -> list[str] | str:
    """List the adapted modules. A vision tower has some of the same names, so there it takes a pattern."""
    modules = (module for index in range(shape.layers) for module in adapted_modules(shape, index).values())
    names = list(dict.fromkeys(part.split(".")[-1] for module in modules for part in module.parts))
    return rf"{INNER_MODEL}layers\.\d+\.\w+\.({'|'.join(names)})" if shape.has_vision else names
