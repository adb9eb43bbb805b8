"""How a pack's activations and gradients travel between pipeline stages."""

from collections.abc import Iterator
from itertools import tee

import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from torch import Tensor

Shape = list[int] | None


class StageLink(P2PCommunicator):
    """Takes the shape of what arrives from the packs, which every stage lays out for itself.

    Megatron would send each shape ahead of its tensor, and the host would wait for the GPU to read it.
    """

    def __init__(self, group: dist.ProcessGroup, config: TransformerConfig, token_counts: Iterator[int]) -> None:
        """`token_counts` has this rank's share of each pack. Activations and gradients both arrive in that order."""
        super().__init__(group, config)
        self._activations, self._gradients = tee([tokens, 1, config.hidden_size] for tokens in token_counts)

    def _communicate_shapes(
        self, send_next: Tensor | None, send_previous: Tensor | None, from_previous: bool, from_next: bool
    ) -> tuple[Shape, Shape]:
        return next(self._activations) if from_previous else None, next(self._gradients) if from_next else None
