"""The ranks of a job, arranged for tensor, context, expert, pipeline and data parallelism."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from prime_megatron.distributed.devices import local_world_size
from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT, gather, host_group, join_world
from prime_megatron.settings.parallel import ParallelConfig


@dataclass(frozen=True)
class Mesh:
    """Handed to every model. The same ranks can form several."""

    groups: ProcessGroupCollection
    host: dist.ProcessGroup
    """All ranks, over gloo: for Python objects and decisions."""
    neighbours: dist.ProcessGroup
    """Ranks of this pipeline stage and this node, in whole tensor groups: they share the work of fetching weights."""
    device: torch.device
    layout: ParallelConfig
    megatron_globals: dict[str, Any]

    @classmethod
    def create(cls, config: ParallelConfig) -> "Mesh":
        device = join_world()
        config.data_parallel_size(dist.get_world_size())
        sizes = config.tensor, config.pipeline, config.context, config.expert
        groups, neighbours, megatron_globals = _create_groups(dist.group.WORLD, *sizes)
        return cls(groups, host_group(), neighbours, device, config, megatron_globals)

    def make_current(self) -> None:
        """Before Megatron builds or runs a model: it reads its global groups in places, such as a stage's layers."""
        vars(parallel_state).update(self.megatron_globals)

    @property
    def sequence_parallel(self) -> bool:
        return self.layout.sequence and self.layout.tensor > 1

    @property
    def rank(self) -> int:
        return self.host.rank()

    @property
    def size(self) -> int:
        return self.host.size()

    @property
    def is_first_stage(self) -> bool:
        return self.groups.pp.rank() == 0

    @property
    def is_last_stage(self) -> bool:
        return self.groups.pp.rank() == self.groups.pp.size() - 1

    def replicas_of(self, parameter: torch.Tensor) -> dist.ProcessGroup:
        """The ranks that sum its gradient, and share its optimizer state."""
        return self.groups.dp_cp if getattr(parameter, "allreduce", True) else self.groups.expt_dp

    def barrier(self) -> None:
        dist.barrier(self.host)

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{self.size} × {name} ({self.layout.describe(self.size, ', ')})"


@lru_cache(maxsize=8)  # process groups hold threads and sockets, so a process that asks again gets the same ones
def _create_groups(
    world: dist.ProcessGroup, tensor: int, pipeline: int, context: int, expert: int
) -> tuple[ProcessGroupCollection, dist.ProcessGroup, dict[str, Any]]:
    parallel_state.destroy_model_parallel()
    minutes = COLLECTIVE_TIMEOUT.total_seconds() / 60
    parallel_state.initialize_model_parallel(
        tensor,
        pipeline,
        context_parallel_size=context,
        expert_model_parallel_size=expert,
        expert_tensor_parallel_size=tensor if expert == 1 else 1,  # experts are split, or else shared out whole
        distributed_timeout_minutes=minutes,
        create_gloo_process_groups=False,
    )
    # Nothing is drawn (there is no dropout), but the layers insist on a seeded tracker.
    with torch.random.fork_rng(devices=[]):
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    megatron_globals = {name: value for name, value in vars(parallel_state).items() if name.isupper()}
    # Megatron numbers ranks by tensor, context, data and pipeline. Nodes may differ, and all have to choose alike.
    copies = math.gcd(groups.dp_cp.size(), *(max(ranks // tensor, 1) for ranks in gather(local_world_size())))
    if pipeline == 1 or copies == 1:
        return groups, groups.tp, megatron_globals
    return groups, dist.new_subgroups(tensor * copies, timeout=COLLECTIVE_TIMEOUT)[0], megatron_globals
