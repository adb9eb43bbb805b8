"""Lets Megatron-Core, which says "cuda" throughout, run unchanged on a CPU. With a GPU, nothing is altered.

Megatron's modules get a stand-in for their global name `torch`. Patching torch itself would reach every other library.
"""

import contextlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from packaging.version import Version
from torch.overrides import TorchFunctionMode

from prime_megatron.errors import UserError

CPU = torch.device("cpu")
OLDEST_TRANSFORMER_ENGINE = (2, 20)
MODULES = (
    "models.gpt.gpt_layer_specs",
    "transformer.moe.moe_layer",
    "ssm.gated_delta_net",
    "distributed",
    "optimizer",
    "pipeline_parallel.schedules",
    "dist_checkpointing.strategies.torch",
)


class _Overlay:
    """A module with a few attributes replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def created(*args: Any, device: Any = None, **options: Any) -> torch.Tensor:
        return create(*args, device=CPU if str(device).startswith("cuda") else device, **options)

    return created


def import_megatron() -> None:
    on_gpu = torch.cuda.is_available()
    compile_ = torch.compile
    if not on_gpu:  # Megatron decorates small functions at import, and compiling them for a CPU needs a C++ compiler
        torch.compile = lambda function=None, **_: function or (lambda later: later)  # type: ignore[assignment]
    # Megatron would take their optimizers, which need a GPU. None in `sys.modules` makes an import fail.
    unwanted = [] if on_gpu else ["transformer_engine", "apex"]
    # flash-linear-attention is slow to load, and our own kernels load it for the models that need it.
    hidden = [name for name in (*unwanted, "fla") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings(action="ignore"):  # one for each optional library that is absent
            if on_gpu:
                _check_transformer_engine()
            for name in MODULES:
                importlib.import_module(f"megatron.core.{name}")
    finally:
        torch.compile = compile_
        for name in hidden:
            del sys.modules[name]
    if not on_gpu:
        _redirect_cuda()


def _check_transformer_engine() -> None:
    """Its top module hides a failure of its bindings, on which Megatron then trips with an unrelated error."""
    if importlib.util.find_spec("transformer_engine") is None:
        return
    version = importlib.metadata.version("transformer_engine")
    if Version(version).release < OLDEST_TRANSFORMER_ENGINE:
        raise UserError(
            f"TransformerEngine {version} is installed, and 2.20 or newer is needed. Upgrade it as docs/clusters.md "
            "says, or uninstall it to use the local layers."
        )
    try:
        importlib.import_module("transformer_engine.pytorch")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        raise UserError(
            f"TransformerEngine is installed, but its bindings to torch do not load: {error}. Install it as "
            "docs/clusters.md says, or uninstall it to use the local layers."
        ) from error


def _redirect_cuda() -> None:
    cuda = _Overlay(
        torch.cpu,  # has streams, events and synchronize, all of which do nothing
        is_available=lambda: False,
        current_device=lambda: CPU,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
        nvtx=torch.cuda.nvtx,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("empty", "zeros", "ones", "tensor")}
    stand_in = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    dispatcher = sys.modules["megatron.core.transformer.moe.token_dispatcher"].MoEAlltoAllTokenDispatcher
    dispatcher._maybe_dtoh_and_synchronize = _splits_to_numpy


def _splits_to_numpy(dispatcher: Any, _: str, tokens_per_expert: torch.Tensor | None = None) -> torch.Tensor | None:
    """The original waits on a CUDA event, and converts only CUDA tensors."""
    for name in ("input_splits", "output_splits", "output_splits_tp"):
        if torch.is_tensor(counts := getattr(dispatcher, name)):
            setattr(dispatcher, name, counts.numpy())
    return tokens_per_expert


class _TensorsPassForCuda(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def constructing() -> contextlib.AbstractContextManager[Any]:
    """Megatron's constructors also call `tensor.cuda()` and check `tensor.type()`, which no stand-in module sees."""
    return contextlib.nullcontext() if torch.cuda.is_available() else _TensorsPassForCuda()
