"""The tensors in a model's files, each read only when a block of it is asked for."""

import pickle
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from prime_megatron.errors import UserError
from prime_megatron.models.families.base import ExpertNames, Family

Block = tuple[slice, ...]
WHOLE: Block = (slice(None),)
INNER_MODEL = "model.language_model."
"""Where transformers holds the text model of a vision checkpoint, whatever its files call it."""
_STACKED = re.compile(r"(model\.layers\.\d+)\.\w+\.(experts\.gate_up_proj|experts\.down_proj|gate\.weight)")


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[Block], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "StoredTensor":
        return cls(tuple(tensor.shape), tensor.__getitem__)


def open_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """List the tensors of safetensors files, or of PyTorch's .bin files. Both are memory-mapped."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        tensors |= _open_bin(path) if path.suffix == ".bin" else _open_safetensors(path)
    return tensors


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    def read(name: str, block: Block) -> Tensor:
        # Opened each time, so that the pages that were read do not stay mapped.
        with safe_open(path, "pt") as file:
            return file.get_slice(name)[block]

    try:
        with safe_open(path, "pt") as file:
            names = list(file.keys())
            return {name: StoredTensor(tuple(file.get_slice(name).get_shape()), partial(read, name)) for name in names}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}") from error


def _open_bin(path: Path) -> dict[str, StoredTensor]:
    """Open a PyTorch .bin file with `weights_only`, which keeps it from running code."""
    try:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors, and loading it could run code") from error
    except (RuntimeError, OSError, EOFError) as error:
        raise UserError(f"{path} is damaged or incomplete: {str(error).partition('.')[0]}") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(f"{path} is not a model's state dict: it must map names to tensors")
    return {name: StoredTensor.of(tensor.detach()) for name, tensor in state.items()}


def text_only_name(name: str, family: Family) -> str:
    """Return a tensor's name in a text-only model. transformers may save even one of those under a vision model's."""
    if family.vision:
        for own, published in [("model.", INNER_MODEL), *family.vision.prefixes.items()]:
            if name.startswith(published):
                return own + name.removeprefix(published)
    return name


def unstack_experts(tensors: dict[str, StoredTensor], names: ExpertNames) -> dict[str, StoredTensor]:
    """Give each expert its own tensors, where transformers 5 has saved a layer's experts in two."""
    gate, up, down = names.gate_up_down
    result = {}
    for name, tensor in tensors.items():
        match = _STACKED.fullmatch(name)
        if match and match[2] == "gate.weight":  # the router, which Mixtral's stacked form renames
            result[f"{match[1]}.{names.module}.gate.weight"] = tensor
        elif match and len(tensor.shape) == 3:
            parts = (down,) if match[2] == "experts.down_proj" else (gate, up)
            experts, height, width = tensor.shape[0], tensor.shape[1] // len(parts), tensor.shape[2]
            for expert in range(experts):
                for number, part in enumerate(parts):
                    read = partial(_read_expert, tensor, expert, range(number * height, (number + 1) * height))
                    own_name = f"{match[1]}.{names.module}.experts.{expert}.{part}.weight"
                    result[own_name] = StoredTensor((height, width), read)
        else:
            result[name] = tensor
    return result


def _read_expert(stacked: StoredTensor, expert: int, rows: range, block: Block) -> Tensor:
    rows = rows[block[0]]
    return stacked.read((slice(expert, expert + 1), slice(rows.start, rows.stop), *block[1:]))[0]
