"""A value model under LoRA: an adapter and a head of its own, on a frozen language model that others may share."""

from itertools import chain
from pathlib import Path

from torch import Tensor, nn

from prime_megatron.backend.gathering import gather_tensors
from prime_megatron.backend.lora import LoraModel
from prime_megatron.backend.model import Model
from prime_megatron.backend.shards import fused_shards
from prime_megatron.models.files import write_model
from prime_megatron.models.tensors import LM_HEAD, Adapter, tensor_specs


class ValueAdapter(LoraModel):
    """Its two-class head starts at 0. Checkpoints hold the adapter and the head, and an export is the merged model."""

    def __init__(self, base: Model, adapter: Adapter, seed: str) -> None:
        super().__init__(base, adapter, seed)
        self.head = "classifier"
        self._merged_specs = tensor_specs(self.architecture, self.head)
        self._head_specs = [spec for spec in self._merged_specs if spec.name.startswith("score.")]
        self.specs = [*self.specs, *self._head_specs]
        if self.mesh.is_last_stage:
            self._score = nn.Linear(self.architecture.hidden_size, 2).to(self.mesh.device, self.runtime.dtype)
            self.module.factors.append(self._score)  # with all that this model trains and offloads
            for parameter, spec in zip(self._score.parameters(), self._head_specs, strict=True):
                parameter.detach().zero_()
                self.shards += fused_shards(parameter, [spec], False, self.architecture, self.mesh)

    def classify(self, hidden: Tensor) -> Tensor:
        return self._score(hidden)

    def export(self, target: Path) -> None:  # type: ignore[override]
        trunk = (item for item in self.tensors() if item[0] != LM_HEAD)
        tensors = chain(trunk, gather_tensors(self.shards, self._head_specs, self.architecture, self.mesh))
        if self.mesh.rank == 0:
            dtype = self.runtime.dtype
            write_model(target, self.folder, self.head, self._merged_specs, tensors, dtype, self.config_changes)
        for _ in tensors:
            pass
        self.mesh.barrier()
