"""What a pass through a trainer's model allocates at its peak, when every response has the greatest length."""

import math
from dataclasses import dataclass

from prime_megatron.kernels.sizes import (
    CPU_BLOCK_TOKENS,
    CPU_KEPT_KEYS,
    DELTA_CHUNK_TOKENS,
    KEPT_LOGIT_BYTES,
    PANEL_ENTRIES,
)
from prime_megatron.models.layer import Attention, DeltaNet, Layer
from prime_megatron.plan.job import Job, PlannedModel
from prime_megatron.settings.parallel import ParallelConfig


@dataclass(frozen=True)
class Pass:
    """One model's run over `prompts` groups, as a rank of one pipeline stage sees it."""

    job: Job
    model: PlannedModel
    stage: int
    prompts: int

    def inference_bytes(self) -> int:
        # Gate and up, beside their product or their gathered input. An adapter adds to a copy of them.
        mlp = 2 * self._mlp + max(self._mlp, self._gathered, 2 * self._mlp * bool(self.model.lora_rank))
        working = 4 * self._residual + max(mlp + 4 * self._dispatched, self._delta_net_forward)
        head = self._own_tokens * (self._residual + self._hidden)
        head += max(self._own_tokens * self._gathered, self._panel_bytes)
        return self._output_bytes + max(self._own_tokens * working, head * self._is_last)

    def training_bytes(self) -> int:
        job, shape, pack = self.job, self.model.architecture, self._own_tokens
        pipeline = self._layout.pipeline
        layers = [shape.stack[index] for index in shape.stage_layers(pipeline)[self.stage]]
        # Stage s starts pipeline - s forward passes before its first backward pass.
        in_flight = min(pack * (pipeline - self.stage), math.ceil(self._rank_tokens / self._layout.context))
        saved = sum(self._kept_and_recomputed(layer)[0] for layer in layers)
        table = shape.padded_vocab_size(self._layout.tensor) // self._layout.tensor * self._hidden
        has_logits = self.model.head == "language"
        logits = pack * table // shape.hidden_size if has_logits else 0
        from_embedding = 0 if self.model.lora_rank else table  # the table's gradient, before it is added to the buffer
        from_head = from_embedding if has_logits else 0
        # A CPU makes a float32 copy of a 16-bit gradient to add it to the buffer.
        adding = 1 if job.device.is_gpu or job.itemsize == 4 else 3
        tied_here = shape.tied_embeddings and pipeline == 1  # the head's gradient then waits for the embedding's

        # The peak comes at one of three moments of the backward pass.
        in_a_layer = pack * max(map(self._backward, layers))
        moments = [in_flight * saved + in_a_layer + self._weight_gradient + tied_here * from_head]
        if self._is_last:
            hidden_states = pack * (2 * self._residual + 2 * self._hidden + 4 * shape.hidden_size)
            kept = min(KEPT_LOGIT_BYTES, logits)
            head = max(hidden_states + max(self._panel_bytes, kept) + from_head, 0 if tied_here else adding * from_head)
            moments.append(in_flight * saved + head)
        if self.stage == 0:
            moments.append((in_flight - pack) * saved + max(adding * from_embedding, 3 * from_head * tied_here))
        return self._output_bytes + max(moments) + pack * self._gathered

    @property
    def pack_tokens(self) -> int:
        """The tokens of the largest pack. A sequence that is longer than the budget is a pack of its own."""
        config = self.job.config
        budget = config.actor.max_tokens_per_micro_batch
        if reading := self.job.reading(self.model):
            rows, tokens = reading.micro_batch_size, reading.max_tokens_per_micro_batch
            budget = rows * self._length if rows else tokens or budget
        return min(max(budget, self._length), self._rank_tokens)

    @property
    def _layout(self) -> ParallelConfig:
        return self.job.layout(self.model)

    @property
    def _own_tokens(self) -> int:
        return math.ceil(self.pack_tokens / self._layout.context)

    @property
    def _weight_gradient(self) -> int:
        """The bytes of the largest fused weight's gradient, before it is added to the buffer."""
        shape, layout = self.model.architecture, self._layout
        whole = 2 * shape.mlp_size * shape.hidden_size * max(shape.experts, 1) * self.job.itemsize
        ranks = layout.expert if shape.experts and layout.expert > 1 else layout.tensor
        return 0 if self.model.lora_rank else whole // ranks

    @property
    def _length(self) -> int:
        longest = self.job.config.max_length
        if reading := self.job.reading(self.model):
            return min(longest, self.model.architecture.usable_length(reading.max_length))
        return longest

    @property
    def _rank_tokens(self) -> int:
        return math.ceil(self.prompts * self.job.config.rollout.n / self.job.replicas_of(self.model)) * self._length

    @property
    def _is_last(self) -> bool:
        return self.stage == self._layout.pipeline - 1

    @property
    def _output_bytes(self) -> int:
        """Every rank collects two float32 numbers for each response token of all ranks."""
        config = self.job.config
        return 8 * self.prompts * config.rollout.n * config.data.max_response_length * (self.model.role.head != "step")

    @property
    def _panel_bytes(self) -> int:
        """The logits' bytes. A panel is held while the next is computed, and torch's kernel adds float32 copies."""
        if self.model.head != "language":
            return 0
        job = self.job
        logits = self._own_tokens * self.model.architecture.vocab_size // self._layout.tensor
        panel = min(logits, PANEL_ENTRIES[job.device.kind])
        return min(2 * panel, logits) * job.itemsize + 16 * panel * (job.config.kernels.log_probs == "torch")

    # The rest are bytes for one token of a pack.

    @property
    def _hidden(self) -> int:
        return self.model.architecture.hidden_size * self.job.itemsize

    @property
    def _residual(self) -> int:
        parallel = self._layout
        return self._hidden // parallel.tensor if parallel.sequence else self._hidden

    @property
    def _gathered(self) -> int:
        """Sequence parallelism brings all tokens together in front of each projection."""
        return self._hidden * (self._residual < self._hidden)

    @property
    def _mlp(self) -> int:
        """One of the MLP's wide tensors. Experts are taken to get equally many tokens."""
        shape = self.model.architecture
        width = shape.mlp_size
        if mixture := shape.mixture:
            width = mixture.per_token * mixture.size + mixture.shared_size
        return width * self.job.itemsize // self._layout.tensor

    @property
    def _dispatched(self) -> int:
        """A token's copies for its experts. Experts that are split need all tokens on each tensor rank."""
        ranks = self._layout.tensor if self._layout.expert > 1 else 1
        return self.model.architecture.experts_per_token * self._hidden // ranks

    def _backward(self, layer: Layer) -> int:
        """Return what a layer's backward pass needs beyond what was kept: in its MLP, or later in its DeltaNet."""
        recomputed, working = self._kept_and_recomputed(layer)[1], 2 * self._mlp + 2 * self._dispatched
        if isinstance(net := layer.attention, DeltaNet):
            # The rule runs forward again, and all that it makes has a gradient. By then the MLP's tensors are gone.
            working = max(working, 2 * self._inside_delta_rule(net) - self._saved_by_mlp)
        return recomputed + working + 2 * self._residual + 2 * self._gathered

    def _kept_and_recomputed(self, layer: Layer) -> tuple[int, int]:
        """Return what a layer keeps for the backward pass, and what it then computes again."""
        norms = (6 if layer.post_norms else 4) * self._residual  # inputs, and the outputs that a projection reads
        mixer = layer.attention
        by_mixer = self._saved_by_attention(mixer) if isinstance(mixer, Attention) else self._saved_by_delta_net(mixer)
        everything = norms + by_mixer + self._saved_by_mlp
        if self.job.recomputes == "layer":
            return self._residual, everything
        if self.job.recomputes == "mlp":
            # TransformerEngine fuses the norm into a dense MLP, so its output is computed again too.
            fused_norm = self._residual * (self.job.has_fused_layers and not self.model.architecture.experts)
            return everything - self._saved_by_mlp - fused_norm, self._saved_by_mlp + fused_norm
        return everything, 0

    def _saved_by_attention(self, described: Attention) -> int:
        job, shape = self.job, self.model.architecture
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        attention = 2 * queries + 2 * keys  # its inputs and its output
        if (job.device.is_gpu and not job.has_fused_layers) or shape.qk_norm:
            attention += queries + keys  # before they are normed or turned; the values are a view of the same tensor
        attention += 3 * queries * described.gated  # the gate, its sigmoid and the gated output
        if not job.device.is_gpu:
            # The probabilities of each sequence's first blocks.
            early = min(self._length, CPU_KEPT_KEYS)
            attention += shape.heads * early * (early + min(early, CPU_BLOCK_TOKENS)) // (2 * self._length)
        return attention * job.itemsize // self._layout.tensor

    def _saved_by_delta_net(self, net: DeltaNet) -> int:
        # The projection's output, the rule's inputs, and its output in four stages of norm and gate.
        saved = (2 * net.conv_width + 5 * net.value_width + DELTA_CHUNK_TOKENS * net.value_heads) * self.job.itemsize
        return saved // self._layout.tensor + self._inside_delta_rule(net) * (not self.job.fuses_delta_rule)

    @property
    def _delta_net_forward(self) -> int:
        if not (net := self.model.architecture.delta_net):
            return 0
        around = 3 * net.conv_width + 2 * net.value_width + DELTA_CHUNK_TOKENS * net.value_heads
        return self._gathered + around * self.job.itemsize // self._layout.tensor + self._inside_delta_rule(net)

    def _inside_delta_rule(self, net: DeltaNet) -> int:
        """Return the size of the rule's intermediate results, among them each chunk's state."""
        states = net.key_size * net.value_size // DELTA_CHUNK_TOKENS
        if self.job.fuses_delta_rule:
            size = net.value_heads * (states + net.key_size + 2 * net.value_size) * self.job.itemsize
        else:  # the torch reference works in float32, with several matrices for each chunk
            by_head = states + 8 * net.key_size + 3 * net.value_size + 4 * DELTA_CHUNK_TOKENS
            size = 4 * (net.value_heads * by_head + net.conv_width)
        return size // self._layout.tensor

    @property
    def _saved_by_mlp(self) -> int:
        job, shape = self.job, self.model.architecture
        mlp_tensors = 4 if job.config.kernels.elementwise == "torch" else 3  # gate, up and their product
        mlp_tensors += bool(shape.experts)  # and the weighted product
        routing = self._dispatched + 4 * self._residual // job.itemsize * bool(shape.experts and job.itemsize < 4)
        return routing + mlp_tensors * self._mlp
