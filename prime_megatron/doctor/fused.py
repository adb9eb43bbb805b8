"""The start-up checks of the fused paths, one at a time."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from prime_megatron.doctor.examination import Examination, Finding
from prime_megatron.errors import UserError
from prime_megatron.kernels.choice import Kernels, choose_kernels
from prime_megatron.kernels.selfcheck import check_kernels
from prime_megatron.settings.kernels import KernelsConfig
from prime_megatron.settings.parallel import ParallelConfig

if TYPE_CHECKING:
    from prime_megatron.backend.gpt import Runtime

_KERNELS = ("attention", "log_probs", "step_weights", "elementwise", "experts", "delta_rule")
# These are never chosen by `auto`, but a config may name them.
_OPTIONAL = (("log_probs", "transformer_engine"), ("step_weights", "transformer_engine"))


class FusedPaths:
    """A path that fails is switched off for the later checks, so that they show faults of their own."""

    def __init__(
        self,
        config: KernelsConfig,
        layout: ParallelConfig,
        device: torch.device,
        dtype: torch.dtype,
        with_experts: bool,
        with_delta_net: bool = False,
    ) -> None:
        config = config if with_experts else config.model_copy(update={"experts": "torch"})
        self._config, self._layout, self._device, self._dtype = config, layout, device, dtype
        self._with_delta_net = with_delta_net
        self._switched_off: dict[str, Any] = {}

    @property
    def overrides(self) -> list[str]:
        return [f"kernels.{key}={value}" for key, value in self._switched_off.items()]

    def examine(self, examination: Examination) -> None:
        for key in _KERNELS:
            if not examination.check(f"kernels.{key}", partial(self._kernel, key, getattr(self._config, key))):
                self._switched_off[key] = "torch"
        for key, backend in _OPTIONAL:
            examination.check(f"kernels.{key} (TE)", partial(self._kernel, key, backend))
        for name, key in {"kernels.layers": "layers", "gradient accumulation": "gradient_accumulation_fusion"}.items():
            if not examination.check_together(name, partial(self._in_megatron, key)):
                self._switched_off[key] = getattr(Kernels(), key)
        examination.check_together("optimizer", partial(self._in_megatron, None))
        examination.check_together("shortest packs", self._shortest_packs)

    def runtime(self) -> "Runtime":
        """Imports Megatron, which a broken installation of TransformerEngine can prevent."""
        from prime_megatron.backend.gpt import Runtime
        from prime_megatron.backend.startup import create_mesh

        kernels = choose_kernels(self._config.model_copy(update=self._switched_off), self._device, self._dtype)
        return Runtime(create_mesh(self._layout), self._dtype, kernels)

    def _kernel(self, key: str, backend: str) -> Finding:
        if key == "delta_rule" and not self._with_delta_net:  # its kernels are slow to compile and tune
            return Finding("skipped", "checked for a config whose model has Gated DeltaNet layers")
        asked: dict[str, Any] = {key: backend}
        try:
            chosen: dict[str, Any] = {
                key: getattr(choose_kernels(KernelsConfig(**asked), self._device, self._dtype), key)
            }
        except UserError as unavailable:
            if backend == getattr(self._config, key):
                raise
            return Finding("skipped", str(unavailable).split(". Set ")[0])
        if chosen == {"delta_rule": "torch"} and self._device.type == "cuda" and backend == "auto":
            return Finding("warning", "the slow torch reference is used: the fused one needs fla-core, and bfloat16")
        lines = check_kernels(Kernels(**chosen), self._device, self._dtype)
        return Finding("ok", lines[0]) if lines else Finding("skipped", "the torch reference itself is used here")

    def _shortest_packs(self) -> Finding:
        from prime_megatron.backend.layer_check import check_shortest_packs

        return Finding("ok", check_shortest_packs(self.runtime()))

    def _in_megatron(self, key: str | None) -> Finding:
        from prime_megatron.backend import layer_check

        runtime = self.runtime()
        chosen = runtime.kernels
        plain = replace(chosen, layers="local", gradient_accumulation_fusion=False)
        if key and getattr(chosen, key) == getattr(plain, key):
            return Finding("skipped", "no fused path to compare here")
        if key == "layers":
            return Finding("ok", layer_check.check_spec(runtime))
        return Finding("ok", (layer_check.check_accumulation if key else layer_check.check_adam)(runtime))
