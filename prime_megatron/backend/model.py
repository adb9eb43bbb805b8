"""A model spread over the mesh, and passes through it on Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat, tee
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import schedules
from torch import Tensor
from torch.nn import Parameter

from prime_megatron.backend.gathering import gather_tensors
from prime_megatron.backend.gpt import Runtime, build_trunk
from prime_megatron.backend.layers import PackLayout, Routing
from prime_megatron.backend.packing import Budget, Pack, Packer, Sequences
from prime_megatron.backend.pipeline import StageLink
from prime_megatron.backend.replay import fetch_experts
from prime_megatron.backend.shards import find_shards, shared_out
from prime_megatron.distributed.world import gather
from prime_megatron.kernels.attention import Segments
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.log_probs import token_log_probs
from prime_megatron.kernels.selfcheck import DeltaHeads, check_kernels
from prime_megatron.kernels.transfer import to_device
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import ModelUse, WeightReader, write_model
from prime_megatron.models.layer import Attention
from prime_megatron.models.tensors import Adapter, TensorSpec

# A pack's outputs [reads, 2] to its share of the loss. Shares are summed over packs and ranks, never averaged.
Loss = Callable[[Tensor, Pack], Tensor]


@dataclass(frozen=True)
class NextTokens:
    """Asks a language head for two outputs at each position: the log-prob of its target, and the entropy (or 0)."""

    targets: Tensor
    temperature: float
    entropy: Literal["none", "value", "gradient"] = "none"


class Model:
    """This rank's part of a model. With `classify`, its head gives two logits.

    A language model then gets a new head, which starts at its own rows for `label_tokens`, or else at 0.
    """

    adapter: Adapter | None = None

    def __init__(
        self,
        folder: Path,
        runtime: Runtime,
        *,
        trainable: bool,
        classify: bool = False,
        label_tokens: tuple[int, int] | None = None,
    ) -> None:
        self.folder, self.runtime, self.mesh = folder, runtime, runtime.mesh
        use: ModelUse = "language"
        if classify:
            use = "new_prm" if trainable else "prm"
        reader = WeightReader(folder, use, runtime.dtype, label_tokens)
        self.head, self.config_changes = reader.head, reader.config_changes
        self.specs = shared_out(reader.specs, self.mesh)
        self.architecture = architecture = reader.architecture
        groups = self.mesh.groups
        architecture.check_layout(self.mesh.layout)
        if architecture.experts:
            check_kernels(Kernels(experts=runtime.kernels.experts), self.mesh.device, runtime.dtype)
        if net := architecture.delta_net:
            ranks = groups.tp.size() * groups.cp.size()
            heads = DeltaHeads(
                net.key_heads // ranks, net.value_heads // ranks, net.key_size, net.value_size, net.conv_size
            )
            check_kernels(Kernels(delta_rule=runtime.kernels.delta_rule), self.mesh.device, runtime.dtype, heads)

        self.trunk = build_trunk(architecture, self.head, runtime, trainable)
        self.module: torch.nn.Module = self.trunk
        """What a learner trains. `specs` and `shards` describe its parameters."""
        self.shards = find_shards(self.trunk, architecture, self.specs, self.mesh)
        for parameter in self.trunk.parameters():
            parameter.detach().zero_()
        for shard in self.shards:
            if shard.spec.name in reader and all(shard.shape):
                shard.write(shard.parameter.detach(), reader.read(shard.spec.name, shard.block))
            self.runtime.heartbeat.beat()

        self._packer = Packer(
            ranks=groups.dp.size(),
            rank=groups.dp.rank(),
            multiple=groups.cp.size() * (groups.tp.size() if self.mesh.sequence_parallel else 1),
            share_prompts=runtime.share_prompts and runtime.kernels.layers == "local",
            attention_break_even=_attention_break_even(architecture, self.specs),
        )
        if architecture.experts and groups.ep.size() > 1:  # every pack is an all-to-all among data-parallel ranks
            self._packer = replace(self._packer, even_out=lambda count: max(gather(count)))
        self.expert_load = torch.zeros(architecture.layers, architecture.experts, dtype=torch.long)
        """How many of the last pass's body tokens each expert got."""
        self._frequencies = {
            rope: torch.tensor(rope.frequencies, device=self.mesh.device) for rope in architecture.ropes
        }

    def own_parameters(self) -> list[Parameter]:
        return list(self.module.parameters())

    def tensors(self, source: Callable[[Parameter], Tensor] = Parameter.detach) -> Iterator[tuple[str, Tensor]]:
        """The whole weights under their Hugging Face names. Every rank must drain this."""
        for item in gather_tensors(self.shards, self.specs, self.architecture, self.mesh, source):
            self.runtime.heartbeat.beat()
            yield item

    def export(self, target: Path, tensors: Iterator[tuple[str, Tensor]] | None = None) -> None:
        tensors = tensors or self.tensors()
        if self.mesh.rank == 0:
            write_model(target, self.folder, self.head, self.specs, tensors, self.runtime.dtype, self.config_changes)
        for _ in tensors:
            pass
        self.mesh.barrier()

    def classify(self, hidden: Tensor) -> Tensor:
        """Return the two logits of each hidden state."""
        return self.trunk.output_layer(hidden)

    def infer(self, sequences: Sequences, budget: Budget, next_tokens: NextTokens | None = None) -> Tensor:
        """[reads, 2] in float32, on the host of every rank."""
        with torch.no_grad():
            return self.run(self.trunk, sequences, budget, next_tokens, None)

    def run(
        self,
        module: torch.nn.Module,
        sequences: Sequences,
        budget: Budget,
        next_tokens: NextTokens | None,
        loss: Loss | None,
    ) -> Tensor:
        """As `infer`, through the trunk or its DDP wrapper, with a backward pass for `loss`.

        When gradients are disabled, that reaches the head alone, and reducing them is left to the caller.
        """
        mesh, groups = self.mesh, self.mesh.groups
        outputs = torch.zeros(sequences.output_offsets[-1], 2, device=mesh.device)
        forward_only = not torch.is_grad_enabled()
        no_tokens = torch.zeros((), dtype=torch.int, device=mesh.device)
        loads: list[Tensor] = []
        mesh.make_current()

        def forward_step(packs: Iterator[Pack], module: torch.nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
            pack = next(packs)
            self.runtime.heartbeat.beat()

            def finish(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                with torch.set_grad_enabled(loss is not None):
                    values = self._head(hidden, pack, next_tokens)
                    share = loss(values, pack) if loss else values.new_zeros(())
                if loss and forward_only:
                    share.backward()
                if groups.tp.rank() == groups.cp.rank() == 0:
                    outputs[to_device(pack.slots, mesh.device)] = values.detach()
                return share, no_tokens, None

            layout = self._layout(pack)
            if self.architecture.experts:
                layout.routing = self._routing(pack, next(replayed))
                loads.append(layout.routing.load)
            token_ids = to_device(pack.token_ids.chunk(groups.cp.size())[groups.cp.rank()], mesh.device)
            return module(token_ids[None], None, None, packed_seq_params=layout), finish

        count, packs = self._packer.pack(sequences, budget)
        replayed: Iterator[Tensor | None] = repeat(None)
        if sequences.experts is not None:
            laid_out, width = list(packs), self.architecture.layers * self.architecture.experts_per_token
            packs, replayed = iter(laid_out), iter(fetch_experts(laid_out, sequences, *self._token_share, width))
        schedule, link = schedules.forward_backward_no_pipelining, None
        if groups.pp.size() > 1:
            packs, arriving = tee(packs)
            token_counts = (len(pack.token_ids) // self._packer.multiple for pack in arriving)
            schedule = schedules.forward_backward_pipelining_without_interleaving
            link = StageLink(groups.pp, self.trunk.config, token_counts)
        schedule(
            forward_step_func=forward_step,
            data_iterator=packs,
            model=module,
            num_microbatches=count,
            seq_length=groups.tp.size(),  # unused: each pack has its own length
            micro_batch_size=1,
            forward_only=forward_only,
            p2p_communicator=link,
            pg_collection=groups,
        )
        if mesh.size > 1:
            dist.all_reduce(outputs)  # exact: one rank wrote each entry
        if loads:
            dist.all_reduce(load := torch.stack(loads).sum(0))
            self.expert_load = load.cpu()
        return outputs.cpu()

    def _layout(self, pack: Pack) -> PackLayout:
        device = self.mesh.device
        segments = Segments.build(pack.segment_lengths, pack.prefixes, device)
        if self.runtime.kernels.layers == "transformer_engine":
            starts, longest = segments.offsets[0], max(pack.segment_lengths)
            return PackLayout("thd", starts, starts, max_seqlen_q=longest, max_seqlen_kv=longest, segments=segments)
        layout, positions = PackLayout("thd", segments=segments), to_device(pack.positions, device)
        for rope, frequencies in self._frequencies.items():
            angles = positions[:, None] * frequencies
            layout.rotations[rope] = angles.cos().mul_(rope.magnitude), angles.sin().mul_(rope.magnitude)
        return layout

    @property
    def _token_share(self) -> tuple[int, int]:
        """Which part of a pack's tokens this rank's routers see, and how many parts there are."""
        context, tensor = self.mesh.groups.cp, self.mesh.groups.tp
        return context.rank() * tensor.size() + tensor.rank(), context.size() * tensor.size()

    def _routing(self, pack: Pack, experts: Tensor | None) -> Routing:
        """Only bodies are counted and replayed: how often a prompt is in the packs depends on the layout."""
        device, (part, parts) = self.mesh.device, self._token_share
        replayed = None
        if experts is not None and pack.rows:
            replayed = to_device(experts, device).unflatten(1, (self.architecture.layers, -1))
        in_body = torch.zeros_like(pack.token_ids, dtype=torch.bool).index_fill_(0, pack.in_bodies, True)
        counted = to_device(in_body.chunk(parts)[part], device)
        return Routing(replayed, counted, torch.zeros_like(self.expert_load, device=device))

    def _head(self, hidden: Tensor, pack: Pack, next_tokens: NextTokens | None) -> Tensor:
        """Each context rank computes its own tokens' outputs, and gets all. So a loss always sees whole rows."""
        if (group := self.mesh.groups.cp).size() == 1:
            return self._read(hidden, pack.read_at, pack.slots, next_tokens)
        share = len(pack.token_ids) // group.size()
        own = (pack.read_at // share == group.rank()).nonzero()[:, 0]
        values = self._read(hidden, pack.read_at[own] % share, pack.slots[own], next_tokens)
        placed = values.new_zeros(len(pack.slots), 2).index_copy(0, to_device(own, values.device), values)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(placed, group)

    def _read(self, hidden: Tensor, read_at: Tensor, slots: Tensor, next_tokens: NextTokens | None) -> Tensor:
        device, tp = self.mesh.device, self.mesh.groups.tp
        # A language head is split over the ranks, so each has a part of the hidden states' gradient.
        split = next_tokens is not None
        if self.mesh.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, split, group=tp)
        elif split:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=tp)
        hidden = F.embedding(to_device(read_at, device), hidden.squeeze(1))
        if next_tokens is None:
            return self.classify(hidden).float()
        log_probs, entropy = token_log_probs(
            hidden,
            self.trunk.vocabulary_weight,
            to_device(next_tokens.targets[slots].long(), device),
            vocab_size=self.architecture.vocab_size,
            temperature=next_tokens.temperature,
            group=tp if tp.size() > 1 else None,
            backend=self.runtime.kernels.log_probs,
            entropy=next_tokens.entropy,
        )
        return torch.stack([log_probs, torch.zeros_like(log_probs) if entropy is None else entropy], 1)


def _attention_break_even(architecture: Architecture, specs: list[TensorSpec]) -> float:
    """Return the length at which a sequence's attention costs as much as its matmuls, which balances the packs.

    Where some layers see everything, only they count: the cost of the others grows no faster than the matmuls'.
    """
    chosen = architecture.experts_per_token or 1
    active = sum(spec.size for spec in specs if spec.name.startswith("model.layers.") and (spec.expert or 0) < chosen)
    full = sum(isinstance(layer.attention, Attention) and not layer.attention.window for layer in architecture.stack)
    return active / ((full or architecture.layers) * architecture.heads * architecture.head_size)
