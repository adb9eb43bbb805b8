"""The start-up checks of the fused paths, one at a time."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from prime_megatron.config.kernels import KernelsConfig
from prime_megatron.config.schema import ParallelConfig
from prime_megatron.doctor.examination import Examination, Verdict
from prime_megatron.errors import UserError
from prime_megatron.kernels.choice import Kernels, choose_kernels
from prime_megatron.kernels.selfcheck import check_kernels

_KERNELS = ("attention", "log_probs", "step_weights", "elementwise")
# These are never chosen by `auto`, but a config may name them.
_OPTIONAL = (("log_probs", "transformer_engine"), ("step_weights", "transformer_engine"))


class FusedPaths:
    """A path that fails is switched off for the later checks, so that they show faults of their own."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._switched_off: dict[str, Any] = {}

    @property
    def overrides(self) -> list[str]:
        return [f"kernels.{key}={value}" for key, value in self._switched_off.items()]

    def examine(self, examination: Examination) -> None:
        for key in _KERNELS:
            if not examination.check(f"kernels.{key}", partial(self._kernel, key, "auto")):
                self._switched_off[key] = "torch"
        for key, backend in _OPTIONAL:
            examination.check(f"kernels.{key} (TE)", partial(self._kernel, key, backend))
        for name, key in {"kernels.layers": "layers", "gradient accumulation": "gradient_accumulation_fusion"}.items():
            if not examination.check_together(name, partial(self._in_megatron, key)):
                self._switched_off[key] = getattr(Kernels(), key)
        examination.check_together("optimizer", partial(self._in_megatron, None))

    def _choose(self, **settings: Any) -> Kernels:
        return choose_kernels(KernelsConfig(**self._switched_off | settings), self._device, self._dtype)

    def _kernel(self, key: str, backend: str) -> Verdict:
        try:
            chosen: dict[str, Any] = {key: getattr(self._choose(**{key: backend}), key)}
        except UserError as unavailable:
            return Verdict("skipped", str(unavailable).split(". Set ")[0])
        lines = check_kernels(Kernels(**chosen), self._device, self._dtype)
        return Verdict("ok", lines[0]) if lines else Verdict("skipped", "the torch twin itself is used here")

    def _in_megatron(self, key: str | None) -> Verdict:
        """Imports Megatron, which a broken installation of TransformerEngine can prevent."""
        from prime_megatron.backend import layer_check
        from prime_megatron.backend.gpt import Runtime
        from prime_megatron.backend.startup import create_mesh

        chosen = self._choose()
        plain = replace(chosen, layers="local", gradient_accumulation_fusion=False)
        if key and getattr(chosen, key) == getattr(plain, key):
            return Verdict("skipped", "no fused path to compare here")
        runtime = Runtime(create_mesh(ParallelConfig()), self._dtype, chosen)
        if key == "layers":
            return Verdict("ok", layer_check.check_spec(runtime))
        return Verdict("ok", (layer_check.check_accumulation if key else layer_check.check_adam)(runtime))
