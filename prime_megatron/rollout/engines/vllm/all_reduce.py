"""Compares vLLM's custom all-reduce with NCCL's."""

import torch
import torch.distributed as dist

# vLLM has one kernel for small tensors and another for larger ones, up to 8 MiB.
_SIZES = (2**10, 2**15, 2**21)


def custom_all_reduce_fault() -> str | None:
    """Describe a wrong sum from vLLM's custom all-reduce, if it is used and gives one. All its ranks call this."""
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    custom = group.device_communicator.ca_comm if group.world_size > 1 else None
    if custom is None or custom.disabled:
        return None
    generator, wrong = torch.Generator().manual_seed(dist.get_rank()), []
    for size in _SIZES:
        # Small whole numbers, whose sum is exact in any order.
        expected = torch.randint(-8, 9, (size,), generator=generator).to(group.device, torch.bfloat16)
        found = custom.custom_all_reduce(expected)
        dist.all_reduce(expected, group=group.device_group)
        if found is not None and not torch.equal(found, expected):
            wrong.append(size)
    if not wrong:
        return None
    return f"vLLM's custom all-reduce gives wrong sums of {wrong[0]:,} numbers: set rollout.custom_all_reduce=false"
