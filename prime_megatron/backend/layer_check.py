"""Compares what TransformerEngine and Apex put inside Megatron with the plain paths, on a tiny model."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from torch import Tensor

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.mesh import Mesh
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.distributed.world import gather
from prime_megatron.errors import RunError
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.testing.random_model import small_config, write_random_model

# Of any one tensor. Rounding alone gives 1e-2 in bfloat16, and in float32 these libraries may multiply in TF32.
_LIMITS = {torch.float32: 1e-2, torch.bfloat16: 8e-2}
_ADAM_LIMIT = 1e-3
_ADAM = OptimizerConfig.model_validate(
    {"lr": 0.01, "weight_decay": 0.5, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-3, "grad_clip": 1e30}
)


def check_layers(runtime: Runtime) -> list[str]:
    """A line for each such path in use, or a RunError that names its switch. Every rank calls this."""
    in_use = {
        check_spec: runtime.kernels.layers == "transformer_engine",
        check_accumulation: runtime.kernels.gradient_accumulation_fusion,
        check_adam: not megatron_optimizer.USING_PYTORCH_OPTIMIZER,
    }
    return [check(runtime) for check, used in in_use.items() if used]


def check_spec(runtime: Runtime, families: Sequence[str] = ()) -> str:
    fused = replace(runtime, kernels=replace(runtime.kernels, gradient_accumulation_fusion=False))
    local = replace(fused, kernels=replace(fused.kernels, layers="local"))
    return compare_passes(fused, local, "kernels.layers=transformer_engine", "kernels.layers=local", families)


def check_accumulation(runtime: Runtime) -> str:
    unfused = replace(runtime, kernels=replace(runtime.kernels, gradient_accumulation_fusion=False))
    key = "kernels.gradient_accumulation_fusion"
    return compare_passes(runtime, unfused, f"{key}=true", f"{key}=false")


def compare_passes(runtime: Runtime, reference: Runtime, name: str, switch: str, families: Sequence[str] = ()) -> str:
    """Compare the log-probs and every gradient of a tiny model of each family.

    By default those are a model with biases, one with query and key norms, and one with experts.
    """
    remedy = f"Set {switch} to do without it."
    errors: dict[str, float] = {}
    for family in families or ("qwen2", "qwen3", *["qwen3_moe"] * (runtime.kernels.experts != "torch")):
        with _model_folder(family, runtime.mesh) as folder:
            expected = _results(_learner(folder, reference))
            with _blamed(name, remedy):
                results = _results(_learner(folder, runtime))
        errors |= {f"{family}'s {key}": _error(results[key], value) for key, value in expected.items()}
    return _verdict(errors, _LIMITS[runtime.dtype], runtime.mesh, name, remedy)


def check_adam(runtime: Runtime) -> str:
    """Two updates by the Adam that Megatron found, and by torch's plain AdamW from the same gradients."""
    name = f"Adam from {megatron_optimizer.Adam.__module__.split('.')[0]}"
    remedy = "Megatron uses the fused Adam of TransformerEngine or Apex whenever one is installed: repair or remove it."
    with _model_folder("qwen2", runtime.mesh) as folder, _blamed(name, remedy):
        learner = _learner(folder, runtime)
        starts = {parameter: owned.state["weights"].clone() for parameter, owned in learner.owned.items()}
        references = {parameter: start.clone() for parameter, start in starts.items()}
        groups = [
            {"params": [reference for p, reference in references.items() if p.dim() == rank], "weight_decay": decay}
            for rank, decay in ((1, 0.0), (2, _ADAM.weight_decay))
        ]
        plain = torch.optim.AdamW(groups, _ADAM.lr, (_ADAM.adam_beta1, _ADAM.adam_beta2), _ADAM.adam_eps, foreach=False)
        for _ in range(2):
            _backward(learner)
            for parameter, reference in references.items():
                reference.grad = _own_gradient(learner, parameter).clone()
            learner.step(0.0, _ADAM.lr)
            plain.step()
    errors = {}
    if references:
        change = torch.cat([learner.owned[parameter].state["weights"] - start for parameter, start in starts.items()])
        errors["the update"] = _error(change, torch.cat([references[p] - start for p, start in starts.items()]))
    return _verdict(errors, _ADAM_LIMIT, runtime.mesh, name, remedy)


def check_shortest_packs(runtime: Runtime) -> str:
    """A pack with no row, as a rank gets when there are fewer responses than ranks; and one with a single token."""
    no_tokens = torch.empty(0, dtype=torch.long)
    with _model_folder("qwen2", runtime.mesh) as folder:
        learner = _learner(folder, runtime)
        for rows in (0, 1):
            sequences, targets = (
                Sequences([[5]], [0] * rows, [no_tokens] * rows),
                NextTokens(torch.full((rows,), 6), 1.0),
            )
            learner.backward(sequences, Budget(256), targets, lambda values, _: values[:, 0].sum())
            norm = learner.step(0.0, 0.0)
            if not (0 < norm < torch.inf if rows else norm == 0):
                raise RunError(f"a pack of {rows} token(s) gave a gradient of norm {norm}")
    return f"the {runtime.kernels.layers} layers take an empty pack, and a single token"


@contextmanager
def _model_folder(family: str, mesh: Mesh) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        layout = mesh.layout
        config = small_config(family, layout.tensor * layout.context, layout.pipeline, layout.expert)
        if "num_experts" in config:  # every token takes every expert, so that rounding cannot change a choice
            config["num_experts_per_tok"] = config["num_experts"]
        yield write_random_model(Path(scratch) / family, config)


@contextmanager
def _blamed(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a driver or another library: each has error types of its own
        raise RunError(f"{name} does not run here ({type(error).__name__}: {error}). {remedy}") from error


def _learner(folder: Path, runtime: Runtime) -> Learner:
    return Learner(Model(folder, runtime, trainable=True), _ADAM)


def _backward(learner: Learner) -> Tensor:
    """Several packs of several sequences, so that gradients accumulate and positions restart."""
    generator, vocabulary = torch.Generator().manual_seed(0), learner.model.architecture.vocab_size
    tokens = torch.randint(vocabulary, (400,), generator=generator).split([9, 30, 70, 1, 33, 129, 41, 87])
    sequences = Sequences([prompt.tolist() for prompt in tokens[:2]], [0, 0, 0, 1, 1, 1], list(tokens[2:]))
    targets = torch.randint(vocabulary, (sequences.output_offsets[-1],), generator=generator)
    outputs = learner.backward(sequences, Budget(256), NextTokens(targets, 1.0), lambda values, _: values[:, 0].sum())
    return outputs[:, 0]


def _own_gradient(learner: Learner, parameter: torch.nn.Parameter) -> Tensor:
    return parameter.main_grad.flatten()[learner.owned[parameter].span]  # type: ignore[attr-defined]


def _results(learner: Learner) -> dict[str, Tensor]:
    """Gradients under Hugging Face's names, since the layer specs name and order their parameters differently."""
    log_probs = _backward(learner)
    results = {"log-probs": log_probs - log_probs.mean()}
    for shard in learner.model.shards:
        parameter = shard.parameter
        whole = torch.zeros(parameter.numel(), device=parameter.device)
        if parameter in learner.owned:
            whole[learner.owned[parameter].span] = _own_gradient(learner, parameter)
        dist.all_reduce(whole, group=learner.model.mesh.replicas_of(parameter))
        results[f"gradient of {shard.spec.name}"] = shard.read(whole.view(parameter.shape))
    return results


def _error(result: Tensor, reference: Tensor) -> float:
    return float(((result - reference).norm() / reference.norm().clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf))


def _verdict(errors: dict[str, float], limit: float, mesh: Mesh, name: str, remedy: str) -> str:
    error, where = max((error, where) for own in gather(errors) for where, error in own.items())
    if error > limit:
        raise RunError(
            f"{name} differs from its torch reference by {error:.1e} in {where} (limit {limit:.0e}). {remedy}"
        )
    return f"{name} matches its torch reference: relative error {error:.1e}"
