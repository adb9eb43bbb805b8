"""Sums and inner products of a learner's gradients, under any layout, for a model that is not being trained."""

import math

import torch
from torch import Tensor

from prime_megatron.backend.learner import MOMENTS, Learner
from prime_megatron.distributed.world import gather

Vector = list[Tensor]
"""This rank's part of something shaped like the model's parameters. Each element is on exactly one rank."""


class GradientSpace:
    """Vectors over a learner's parameters. Use them in its update phase, when its optimizer state is on the device."""

    def __init__(self, learner: Learner) -> None:
        is_first_tensor_rank = learner.model.mesh.groups.tp.rank() == 0
        self._device = learner.model.mesh.device
        # Tensor ranks copy what they do not split, and both ends of a pipeline hold tied embeddings.
        self._owned = [
            (parameter, owned)
            for parameter, owned in learner.owned.items()
            if (is_first_tensor_rank or getattr(parameter, "tensor_model_parallel", False))
            and not getattr(parameter, "shared", False)
        ]

    @property
    def gradient(self) -> Vector:
        """The gradient of the last backward pass, summed over the replicas. The next pass overwrites it."""
        return [parameter.main_grad.flatten()[owned.span] for parameter, owned in self._owned]  # type: ignore[attr-defined]

    def borrow_moments(self) -> tuple[Vector, Vector]:
        """Return Adam's two moments, which start as zeros, as room for sums. The learner must never step after this."""
        first, second = ([owned.state[name] for _, owned in self._owned] for name in MOMENTS)
        return first, second

    def zeros_on_host(self) -> Vector:
        return [torch.zeros(owned.span.stop - owned.span.start) for _, owned in self._owned]

    def dot(self, left: Vector, right: Vector) -> float:
        """Return the inner product over all ranks. Every rank calls this, and gets the same number."""
        products = [torch.dot(a.to(self._device), b.to(self._device)) for a, b in zip(left, right, strict=True)]
        return math.fsum(gather(torch.stack(products).cpu().double().sum().item() if products else 0.0))

    def norm(self, vector: Vector) -> float:
        return math.sqrt(self.dot(vector, vector))

    def cosine(self, left: Vector, right: Vector) -> float:
        """Return the cosine between two vectors, or 0 if one of them is zero."""
        lengths = self.norm(left) * self.norm(right)
        return self.dot(left, right) / lengths if lengths else 0.0


def add_to(total: Vector, vector: Vector, scale: float = 1.0) -> None:
    for part, other in zip(total, vector, strict=True):
        part.add_(other.to(part.device), alpha=scale)
