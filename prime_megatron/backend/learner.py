"""Trains a model with Megatron's DDP and distributed optimizer."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor
from torch.nn import Parameter

from prime_megatron.backend import cpu_compat
from prime_megatron.backend.model import Loss, Model, NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.replicas import replicate
from prime_megatron.errors import RunError
from prime_megatron.settings.optimizer import OptimizerConfig

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OwnedRange:
    """The part of a flattened parameter that this data-parallel rank optimises."""

    span: slice
    state: dict[str, Tensor]
    """float32 `weights`, and the moments."""


def learning_rate(config: OptimizerConfig, step: int, total_steps: float) -> float:
    """At a step that counts from 1. A function of the step alone, so a resumed run has no schedule to restore."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.lr_schedule == "constant":
        return config.lr
    progress = min((step - 1 - config.warmup_steps) / max(total_steps - config.warmup_steps, 1), 1)
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2)


class Learner:
    def __init__(self, model: Model, config: OptimizerConfig) -> None:
        self.model, self.config = model, config
        self.skipped_in_a_row = 0
        self.updates = 0
        """Adam's step count."""
        groups, dtype = model.mesh.groups, model.runtime.dtype
        model.mesh.make_current()
        with cpu_compat.constructing(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            self._ddp = replicate(model)
        with cpu_compat.constructing(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            settings = MegatronOptimizerConfig(
                lr=config.lr,
                weight_decay=config.weight_decay,
                adam_beta1=config.adam_beta1,
                adam_beta2=config.adam_beta2,
                adam_eps=config.adam_eps,
                bf16=dtype == torch.bfloat16,
                params_dtype=dtype,
                use_distributed_optimizer=True,
            )
            self._optimizer = get_megatron_optimizer(
                settings, [self._ddp], use_gloo_process_groups=False, pg_collection=groups
            )
        # Expert parallelism adds a second one. Each holds an Adam, unless this rank owns nothing of its parameters:
        # TransformerEngine's or Apex's FusedAdam when installed, else torch's.
        self._parts = self._optimizer.chained_optimizers
        adams = [part.optimizer for part in self._parts if part.optimizer]
        self._groups = [(adam, group) for adam in adams for group in adam.param_groups]
        self.owned = dict(self._create_state())
        self.set_updates(0)

    @property
    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in (*self._ddp.buffers, *self._ddp.expert_parallel_buffers)]

    @property
    def optimizer_tensors(self) -> list[Tensor]:
        """In float32 the master weights are the model's own, and not counted here."""
        names = MOMENTS if self.model.runtime.dtype == torch.float32 else ("weights", *MOMENTS)
        return [owned.state[name] for owned in self.owned.values() for name in names]

    def updating(self) -> AbstractContextManager[None]:
        """A block of updates, in which each one's new weights may still be arriving as the next pass starts."""
        return self._ddp.deferring_gathers()

    def backward(
        self, sequences: Sequences, budget: Budget, next_tokens: NextTokens | None, loss: Loss, head_only: bool = False
    ) -> Tensor:
        """Compute the gradient of the summed loss. Returns the outputs, as `Model.infer` does."""
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()
        reducing = self._ddp.reducing_at_the_end() if head_only else self._ddp.reducing_in_last_pack()
        with torch.set_grad_enabled(not head_only), reducing:
            outputs = self.model.run(self._ddp, sequences, budget, next_tokens, loss)
        if head_only:
            finalize_model_grads([self._ddp], pg_collection=self.model.mesh.groups)
        return outputs

    @torch.no_grad()
    def step(self, loss: float, lr: float, decay: bool = True) -> float:
        """Clip and apply the gradient, and return its norm. All ranks skip an update that is not finite."""
        self.model.mesh.make_current()
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if not math.isfinite(norm + loss):
            self.skipped_in_a_row += 1
            if self.skipped_in_a_row >= self.model.runtime.max_skipped_updates:
                raise RunError(
                    f"{self.skipped_in_a_row} updates in a row had a non-finite loss or gradient (loss {loss}, "
                    f"gradient norm {norm}) during the {self.model.runtime.heartbeat.phase} phase. None was applied, "
                    "and the checkpoints are unharmed. Check the rewards, or lower the learning rate."
                )
            return norm
        self.skipped_in_a_row = 0
        for _, group in self._groups:
            # Only Megatron's scheduler applies wd_mult, which is what exempts norms and biases.
            group.update(lr=lr, weight_decay=self.config.weight_decay * group["wd_mult"] * decay)
            if norm > self.config.grad_clip and group["params"]:
                torch._foreach_mul_([main.grad for main in group["params"]], self.config.grad_clip / (norm + 1e-6))
        self._optimizer.step_with_ready_grads()
        self._ddp.gather_weights()
        self.updates += 1
        return norm

    def set_updates(self, updates: int) -> None:
        self.updates = updates
        for adam, group in self._groups:
            if isinstance(adam, torch.optim.AdamW):
                group["fused"] = True
                for main in group["params"]:
                    adam.state[main]["step"] = torch.tensor(float(updates), device=main.device)
            else:
                group["step"] = updates

    def reset_moments(self) -> None:
        for owned in self.owned.values():
            for name in MOMENTS:
                owned.state[name].zero_()
        self.set_updates(0)

    @torch.no_grad()
    def publish_weights(self) -> None:
        """Make the model's weights those of the master copy."""
        for part in self._parts:
            part._copy_main_params_to_model_params()
        self._ddp.gather_weights()

    def _create_state(self) -> Iterator[tuple[Parameter, OwnedRange]]:
        """Now, not in the first update: it has to be there to be loaded into, and to be offloaded."""
        for part in (part for part in self._parts if part.optimizer):
            for parameter, (group, order) in part.model_param_group_index_map.items():
                main = part.optimizer.param_groups[group]["params"][order]
                moments = {name: torch.zeros_like(main) for name in MOMENTS}
                part.optimizer.state[main].update(moments)
                span = part._get_model_param_range_map(parameter)["param"]
                yield parameter, OwnedRange(slice(span.start, span.end), {"weights": main.detach(), **moments})
