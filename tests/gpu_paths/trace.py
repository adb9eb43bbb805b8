"""One rank's passes through a config's models at full size, on the meta device: its memory, and its collectives.

`python -m tests.gpu_paths.trace "dapo_32b" "prime_7b parallel.pipeline=2"` prints a line of JSON for each config and
each end of its pipeline. The other ranks, the weights and the values of the experts' routing are not there.
"""

import gc
import json
import math
import os
import sys
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import torch
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode

from prime_megatron.config import load_config
from prime_megatron.models.tensors import Adapter, tensor_specs
from prime_megatron.plan.job import Job, gpu_named
from tests.gpu_paths import meta_device
from tests.gpu_paths.pretend.memory import tensors_of
from tests.gpu_paths.pretend.nccl import group_of


class Meter(TorchDispatchMode):
    """Counts the bytes of the device's live storages, and each collective by its group and its kind."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self.counts, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if operator.namespace == "c10d":
                return self._collective(operator, args)
            result = operator(*args, **kwargs or {})
            for tensor in tensors_of(result):
                if tensor.is_meta:
                    self._allocate(tensor.untyped_storage())
            return result

    @contextmanager
    def measuring(self):
        """Yields a dict that gets the block's figures at its end."""
        gc.collect()
        figures, before = {}, self.live
        self.peak, self.counts, self.bytes = before, Counter(), Counter()
        yield figures
        gc.collect()
        figures |= {"peak": self.peak - before, "kept": self.live - before, "counts": self.counts, "bytes": self.bytes}

    def _allocate(self, storage):
        if not hasattr(storage, "is_counted"):
            storage.is_counted = True
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def _collective(self, operator, args):
        group = group_of(args)
        if group.size() > 1:
            key = f"{group.group_desc} {operator._opname.strip('_')}"
            self.counts[key] += 1
            self.bytes[key] += max(sum(tensor.nbytes for tensor in tensors_of(side)) for side in args)
        work = FakeWork().boxed()
        return (args[0], work) if len(operator._schema.returns) > 1 else work


def job_of(arguments):
    name, *overrides = arguments.split()
    config = load_config(name, overrides)
    ranks = config.cluster.nodes * config.cluster.gpus_per_node
    return Job.create(config, ranks, gpu_named("h100"), "bfloat16", "vllm")


def traced_prompts(job):
    """Enough of them for a full pipeline and one more pack, of responses of the greatest length."""
    config = job.config
    in_a_pack = max(config.actor.max_tokens_per_micro_batch // config.max_length, 1)
    return math.ceil(in_a_pack * (config.parallel.pipeline + 1) * job.replicas / config.rollout.n)


def trace(job, rank):
    from prime_megatron.backend import model, startup
    from prime_megatron.backend.learner import Learner
    from prime_megatron.backend.lora import LoraModel
    from prime_megatron.backend.packing import Budget

    config, traced, loaded = job.config, {}, {}
    startup.check_kernels = startup.check_layers = model.check_kernels = lambda *_: []
    _load_experts_evenly()
    with meta_device.one_rank_of(job.training_ranks, rank), Meter() as meter:
        runtime = startup.start_runtime(config.parallel, config.model, config.usable_kernels)
        budget = Budget(config.actor.max_tokens_per_micro_batch)
        for planned in sorted(job.models, key=lambda each: each.role.base is not None):
            own = traced[planned.name] = {}
            with meter.measuring() as own["state"]:
                built = loaded[planned.name] = loaded.get(planned.role.base) or _without_weights(planned, runtime)
                if planned.lora_rank:
                    built = LoraModel(built, Adapter(planned.lora_rank, config.lora.alpha, ""), "")
                learner = Learner(built, config.actor) if planned.trainable else None
            sequences, wanted = _longest_responses(job, planned)
            if planned.name == "policy" or planned.head != "language":  # the others have the policy's shape
                with meter.measuring() as own["scoring"]:
                    built.infer(sequences, budget, wanted)
            if planned.name == "policy":
                with meter.measuring() as own["update"]:
                    learner.backward(sequences, budget, wanted, lambda values, _: values[:, 0].sum())
                    learner.step(0.0, config.actor.lr)
            del built, learner
    return {"stage": runtime.mesh.groups.pp.rank(), "layers": runtime.kernels.layers, "models": traced}


def _without_weights(planned, runtime):
    from prime_megatron.backend import model

    class NoFiles(frozenset):
        head, architecture, config_changes = planned.head, planned.architecture, {}
        specs = tensor_specs(architecture, head)

    model.WeightReader = lambda *_: NoFiles()
    with torch.device("meta"):  # some parameters are made on the host first, which has no room for them
        trainable = planned.trainable and not planned.lora_rank
        return model.Model(Path(), runtime, trainable=trainable, classify=planned.head != "language")


def _longest_responses(job, planned):
    """Each with a prompt of its own, as `plan` assumes."""
    from prime_megatron.backend.model import NextTokens
    from prime_megatron.backend.packing import Sequences

    config = job.config
    rows = traced_prompts(job) * config.rollout.n
    prompts = [[row] * config.data.max_prompt_length for row in range(rows)]
    length = min(config.max_length, planned.architecture.context_length) - config.data.max_prompt_length
    sequences = Sequences(prompts, list(range(rows)), [torch.ones(length, dtype=torch.long)] * rows)
    targets = torch.ones(sequences.output_offsets[-1], dtype=torch.long)
    return sequences, NextTokens(targets, 1.0, "value") if planned.head == "language" else None


def _load_experts_evenly():
    """The dispatcher reads from the device how many tokens each expert gets."""

    def even_counts(dispatcher, _, tokens_per_expert):
        each = dispatcher.num_out_tokens // dispatcher.num_experts
        senders, experts = dispatcher.ep_size * dispatcher.tp_size, dispatcher.num_local_experts
        dispatcher.input_splits = dispatcher.output_splits = [each * experts] * dispatcher.ep_size
        dispatcher.num_global_tokens_per_local_expert = torch.full((senders, experts), each)
        return torch.full((experts,), senders * each)

    dispatchers = import_module("megatron.core.transformer.moe.token_dispatcher")
    dispatchers.MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = even_counts


def _in_a_fork(function):
    """A process can be one rank of one job, and the imports cost more than a trace."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        function()
    finally:
        if failed := sys.exc_info()[0] is not None:
            traceback.print_exc()
        os._exit(failed)


def main(cases):
    meta_device.install()
    import_module("prime_megatron.backend.startup")
    gc.freeze()
    statuses = []
    for case in cases:
        job = job_of(case)
        for rank in (0, job.training_ranks - 1)[: min(job.config.parallel.pipeline, 2)]:

            def report(case=case, job=job, rank=rank):
                print(json.dumps({"case": case, **trace(job, rank)}), flush=True)

            statuses.append(_in_a_fork(report))
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
