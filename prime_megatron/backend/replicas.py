"""Data parallelism: summing the replicas' gradients, and gathering the weights that each of them has updated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from prime_megatron.backend.model import Model


class Replicas(DistributedDataParallel):
    """Megatron's DDP, with the all-gather of the weights in our hands.

    Left to Megatron's optimizers, the weights of a model with experts are gathered twice: once by each of the two.
    """

    def __init__(self, model: Model, overlaps: bool) -> None:
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=overlaps,
            overlap_param_gather=True,  # so the optimizers do not gather
        )
        super().__init__(model.trunk.config, settings, model.module, pg_collection=model.mesh.groups)
        self.disable_forward_pre_hook(param_sync=False)
        self._overlaps = overlaps
        # An adapter's factors are read by hooks, not by modules of their own, and are too small to gain anything.
        self._can_defer = overlaps and model.adapter is None
        self._defers = self._gathering = False
        if self._can_defer:  # the head reads its weight after the trunk has returned
            model.trunk.decoder.register_forward_hook(lambda *_: self._finish_gathering())

    @contextmanager
    def reducing_in_last_pack(self) -> Iterator[None]:
        """For a backward pass through the whole model. A bucket is reduced as soon as its gradients are complete."""
        self.config.no_sync_func = self.no_sync  # adapters share this config with each other
        try:
            yield
        finally:
            self.config.no_sync_func = None

    @contextmanager
    def reducing_at_the_end(self) -> Iterator[None]:
        """For a backward pass that reaches only some parameters, and so would never complete a bucket."""
        with self.no_sync():
            yield
        if self._overlaps:
            self.start_grad_sync()

    @contextmanager
    def deferring_gathers(self) -> Iterator[None]:
        """Within this block a gather overlaps with the next forward pass. Nothing else may read the weights in it."""
        self._defers = self._can_defer
        try:
            yield
        finally:
            self._defers = False
        self._finish_gathering()

    def gather_weights(self) -> None:
        """Give every replica the ranges of the weights that the others have updated."""
        if not self._defers:
            self.start_param_sync(force_sync=True)
            return
        # Buckets are in the order of the backward pass. Each module waits for its own, and starts the next.
        for buckets in (self.bucket_groups, self.expert_parallel_bucket_groups):
            if buckets:
                buckets[-1].start_param_sync()
        self.enable_forward_pre_hook()
        self._gathering = True

    def _finish_gathering(self) -> None:
        if not self._gathering:
            return
        for bucket in reversed(self.bucket_groups + self.expert_parallel_bucket_groups):
            bucket.finish_param_sync(skip_next_bucket_dispatch=True)
        self.disable_forward_pre_hook(param_sync=False)
        self._gathering = False


class SingleReplica(Replicas):
    """There is nothing to exchange, and gloo would still copy the whole buffers to do it."""

    def finish_grad_sync(self, *_: Any, **__: Any) -> None:
        pass

    def gather_weights(self) -> None:
        pass


def replicate(model: Model) -> Replicas:
    """Wrap a model for training, which gives its parameters their float32 gradient buffers."""
    if any(model.mesh.replicas_of(shard.parameter).size() > 1 for shard in model.shards):
        return Replicas(model, overlaps=model.runtime.kernels.overlap_collectives)
    return SingleReplica(model, overlaps=False)
