"""Reading a model that has a PEFT LoRA adapter in its folder: the adapter is merged into each block that is read."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.families.base import Family
from prime_megatron.models.hub import ADAPTER_CONFIG, adapter_weights, read_adapter_config
from prime_megatron.models.rounding import column_noise, round_stochastically, row_noise
from prime_megatron.models.stored import WHOLE, Block, StoredTensor, open_tensors, text_only_name
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD

PEFT_PREFIX = "base_model.model."
# Under these, an adapter is more than a change of its base's weights.
_UNSUPPORTED_KEYS = ("layer_replication", "alora_invocation_tokens", "arrow_config", "target_parameters", "use_qalora")
# Under these, PEFT rewrites the base's weights when it loads the adapter.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.+)\.lora_(?:A\.weight|embedding_A)")


def with_adapter(
    base: dict[str, StoredTensor], folder: Path, model: Architecture, dtype: torch.dtype
) -> dict[str, StoredTensor]:
    """Apply the adapter in `folder` to the tensors of its base. Merged ones are read in `dtype`."""
    config, path = read_adapter_config(folder), adapter_weights(folder)
    _check_supported(config, folder)
    stored = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in open_tensors([path]).items()}
    family = FAMILIES[model.family]
    tower = {_tower_module(name): name.rpartition(".")[0] for name in base if name.startswith(family.untrained)}
    peft_names = {_base_name(name, family, tower): name for name in stored}
    own = {name: stored[peft_name] for name, peft_name in peft_names.items()}
    tensors = dict(base)
    tied = model.tied_embeddings and LM_HEAD not in base and EMBEDDING in base
    if tied and any(name.startswith(("model.embed_tokens.", "lm_head.")) for name in own):
        # An adapter on one of the two leaves the other as it is. A saved copy of the weight itself is that of both.
        shared = own.get("model.embed_tokens.base_layer.weight") or own.get("lm_head.base_layer.weight")
        tensors[EMBEDDING] = tensors[LM_HEAD] = shared or base[EMBEDDING]
    for name in [name for name in own if ".lora_" not in name]:  # `modules_to_save`, trained biases and embeddings
        tensors[name.replace(".base_layer", "")] = own.pop(name)

    for module in [match[1] for name in own if (match := _FACTOR.fullmatch(name))]:
        name, on_embedding = f"{module}.weight", f"{module}.lora_embedding_A" in own
        keys = [f"{module}.lora_embedding_{x}" if on_embedding else f"{module}.lora_{x}.weight" for x in "AB"]
        if name not in tensors or keys[1] not in own:
            raise UserError(f"the adapter {path} changes {module}, but its base has no such layer, or it lacks lora_B")
        a, b = (own.pop(key) for key in keys)
        if on_embedding:
            a, b = _transposed(b), _transposed(a)
        if (b.shape[0], a.shape[1]) != tensors[name].shape or a.shape[0] != b.shape[1]:
            raise UserError(
                f"the adapter {path} is for another base: its {module} has the shape {(b.shape[0], a.shape[1])}, "
                f"and the base's {tensors[name].shape}"
            )
        norms = None if on_embedding else own.pop(f"{module}.lora_magnitude_vector", None)
        scale = _scale(config, peft_names[keys[0]].partition(".lora_")[0], a.shape[0])
        read = partial(_read_merged, name, tensors[name], a, b, norms, scale, dtype)
        tensors[name] = StoredTensor(tensors[name].shape, read)
    if own:
        raise UserError(f"the adapter {path} holds {next(iter(own))}, which is not supported; merge it with PEFT first")
    return tensors


def _tower_module(name: str) -> str:
    """Name the module of a vision tower's tensor, in a form that is the same in files and in transformers' memory."""
    module = name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
    return module.removeprefix("model.").replace("vision_model.", "")


def _base_name(name: str, family: Family, tower: Mapping[str, str]) -> str:
    """Rename one of an adapter's tensors after the base's module that it changes."""
    if module := tower.get(_tower_module(name)):
        return module + name[name.find(".lora_") if ".lora_" in name else name.rfind(".") :]
    return text_only_name(name, family)


def _check_supported(config: Mapping[str, Any], folder: Path) -> None:
    refused = [key for key in _UNSUPPORTED_KEYS if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        refused.insert(0, "peft_type")
    if str(config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_STARTS):
        refused.append("init_lora_weights")
    if refused:
        raise UserError(
            f"{folder / ADAPTER_CONFIG} has {refused[0]}={config[refused[0]]!r}, which is not supported. "
            "Merge the adapter with PEFT's merge_and_unload(), and name the merged model"
        )


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matching, config.get("lora_alpha", 8))
    return alpha / math.sqrt(rank) if config.get("use_rslora") else alpha / rank


def _transposed(tensor: StoredTensor) -> StoredTensor:
    return StoredTensor.of(tensor.read(WHOLE).T)


def _read_merged(
    name: str,
    weight: StoredTensor,
    a: StoredTensor,
    b: StoredTensor,
    norms: StoredTensor | None,
    scale: float,
    dtype: torch.dtype,
    block: Block,
) -> Tensor:
    """Read a block of a weight with its LoRA update added. Under DoRA each row is then scaled to its `norms`."""
    rows, columns = block[0], block[1] if len(block) > 1 else slice(None)
    # In float64, a block's values do not depend on how the tensor is split.
    update = (b.read((rows,)).double() @ a.read(WHOLE).double()).float().mul_(scale)
    values = update.add_(weight.read((rows,)).to(dtype))
    if norms:
        values *= (norms.read((rows,)) / values.double().norm(dim=1))[:, None]
    if dtype != torch.bfloat16:
        return values[:, columns].contiguous()
    height, width = weight.shape
    return round_stochastically(values[:, columns], row_noise(name, height)[rows], column_noise(width)[columns])
