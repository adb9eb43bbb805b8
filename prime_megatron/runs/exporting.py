"""A checkpoint's model in Hugging Face format, written by one process on its CPU."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from prime_megatron.errors import writing
from prime_megatron.models.adapters import write_adapter
from prime_megatron.models.architecture import Architecture, read_model_config
from prime_megatron.models.files import REFERENCE_KEY, write_model
from prime_megatron.models.prm_format import format_record
from prime_megatron.models.tensors import adapter_specs, tensor_specs
from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.runs.implicit_reference import reference_in_run
from prime_megatron.runs.weights import read_stored, read_untrained, read_weights


def write_export(
    checkpoint: Path, manifest: Manifest, model: str, out: Path, beat: Callable[[], None] = lambda: None
) -> None:
    """Write the model of the role named `model` to the folder `out`. `beat` is called after each tensor."""
    folder, state = checkpoint / model, manifest.learners[model]
    shape = Architecture.from_folder(folder / "files")
    specs = tensor_specs(shape, state.head)
    dtype = getattr(torch, read_model_config(folder / "files")["dtype"])
    changes = format_record(manifest.config["reward_model"]) if manifest.command == "train-prm" else {}
    if state.head == "language" and (reference := reference_in_run(manifest.config, model)):
        changes = {REFERENCE_KEY: reference}

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for item in read_weights(folder, specs):
            beat()
            yield item

    with writing(out):
        write_model(
            out.resolve(), folder / "files", state.head, specs, tensors(), dtype, changes, read_untrained(folder)
        )
        if (adapter := state.adapter) and state.head == "language":  # PEFT has no form for our value head
            write_adapter(out, adapter, shape, read_stored(folder, adapter_specs(shape, adapter.rank)), dtype)
