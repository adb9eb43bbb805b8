"""PURE's frozen step-level PRM."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.model import Model
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import start_runtime
from prime_megatron.config import load_config
from prime_megatron.config.reward_model import RewardModelConfig
from prime_megatron.data.proto import DataProto
from prime_megatron.data.steps import PrmInput, Steps, encode_steps, find_steps, transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.distributed.world import share_out
from prime_megatron.errors import UserError
from prime_megatron.kernels.min_form import step_scores
from prime_megatron.models.files import dtype_name
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.prm_format import follow_format
from prime_megatron.rollout.batch import Batch, ProcessRewards, StepRewards
from prime_megatron.workers.offloader import Offloader
from prime_megatron.workers.step_rewards import credit_temperature, on_tokens, step_weights

# Logits that give a score of exactly -1.
_CERTAINLY_WRONG = (100.0, -100.0)


class ProcessRewardModelWorker:
    """Scores each step of a response. Under torchrun, every rank makes the same calls and gets the whole result."""

    learner = None

    def __init__(
        self,
        folder: Path,
        runtime: Runtime,
        offloader: Offloader,
        settings: RewardModelConfig,
        temperature: float | None,
        max_tokens: int,
        policy_tokenizer: Tokenizer | None,
    ) -> None:
        self._offloader, self._settings, self._temperature = offloader, settings, temperature
        self.model = Model(folder, runtime, trainable=False, classify=True)
        offloader.add("reward_model", self.model)
        self.tokenizer = Tokenizer(folder)
        self._policy_tokenizer = policy_tokenizer or self.tokenizer
        self._max_length = self.model.architecture.usable_length(settings.max_length)
        self._budget = Budget(settings.max_tokens_per_micro_batch or max_tokens, settings.micro_batch_size)

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        *,
        policy_tokenizer: str | Path | None = None,
        dtype: str | torch.dtype = "float32",
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        sequence_parallel: bool = True,
        **options: Any,
    ) -> Self:
        """A worker outside a run. `options` are `reward_model` keys, such as `credit_assignment`.

        `policy_tokenizer` names the model whose token ids the batches hold, when that is not the PRM itself.
        """
        config = load_config(
            {
                "run": {"dir": "."},
                "model": {"path": str(path), "dtype": dtype_name(dtype)},
                "parallel": {"tensor": tensor_parallel, "pipeline": pipeline_parallel, "sequence": sequence_parallel},
                "algorithm": {"name": "pure"},
                "reward_model": {"path": str(path), **options},
            }
        )
        tokenizer = Tokenizer(fetch_model(str(policy_tokenizer), weights=False)) if policy_tokenizer else None
        folder = fetch_model(str(path))
        settings, mismatches = follow_format(config.reward_model, folder)
        for mismatch in mismatches:
            warnings.warn(mismatch, stacklevel=2)
        runtime = start_runtime(config.parallel, config.model, config.kernels)
        temperature, tokens = credit_temperature(settings, "sum"), config.actor.max_tokens_per_micro_batch
        return cls(folder, runtime, Offloader(config.offload), settings, temperature, tokens, tokenizer)

    def process_rewards(self, batch: Batch, lr: float) -> ProcessRewards:
        rendered = self._settings.prompt == "rendered"
        prompts = [self.tokenizer.encode_prompt(each.text if rendered else each.question) for each in batch.prompts]
        with self._offloader.phase("scoring", "reward_model"):
            result = self._score_steps(
                [ids for ids in prompts for _ in range(batch.n)],
                lambda row: transcript_steps(batch.transcript(row), self._policy_tokenizer),
            )
        return on_tokens(batch, result)

    def compute_rm_score(self, data: DataProto) -> DataProto:
        """`rm_scores` [rows, response length]: each step's reward on its last token, which `reward_mask` marks."""
        responses, attended = data.batch["responses"].cpu(), data.batch["attention_mask"].bool().cpu()
        width = attended.shape[1] - responses.shape[1]
        prompts = (data.batch["prompts"] if "prompts" in data.batch else data.batch["input_ids"][:, :width]).cpu()
        valid = attended[:, width:]
        ends = None
        if "reward_mask" in data.batch:
            marked = data.batch["reward_mask"].bool().cpu()
            ends = [row[keep].nonzero().flatten().tolist() for row, keep in zip(marked, valid, strict=True)]
        result = self.score(
            self._translate([row[keep].tolist() for row, keep in zip(prompts, attended[:, :width], strict=True)], data),
            [row[keep] for row, keep in zip(responses, valid, strict=True)],
            ends,
        )
        reward_mask = torch.zeros_like(valid)
        for row, steps in enumerate(result.steps):
            reward_mask[row, valid[row].nonzero().flatten()[steps.ends]] = True
        scores = torch.zeros(responses.shape).masked_scatter(reward_mask, result.rewards[result.mask])
        batch = {"rm_scores": scores, "reward_mask": reward_mask}
        device = data.batch["responses"].device
        return DataProto({k: v.to(device) for k, v in batch.items()}, meta_info={"unscored_steps": result.unscored})

    def _forward_micro_batch(self, micro_batch: Any) -> Tensor:
        """Rewards [rows, response length] for `input_ids` that are in the PRM's format already, read at `reward_mask`.

        Padding is dropped, after which positions count from 0, as `position_ids` do for a padded batch.
        """
        attended, width = micro_batch["attention_mask"].bool().cpu(), micro_batch["responses"].shape[1]
        marked = micro_batch["reward_mask"].bool().cpu() & attended[:, -width:]
        inputs = []
        for ids, keep, marks in zip(micro_batch["input_ids"].cpu(), attended, marked, strict=True):
            reads = (keep.cumsum(0) - 1)[-width:][marks]
            inputs.append(PrmInput([], ids[keep].tolist(), reads.tolist()))
        counts = [len(each.reads) for each in inputs]
        mask, _, rewards = self._credit(self._logits(inputs, counts, Budget(0, rows=len(inputs))))
        return torch.zeros(marked.shape).masked_scatter(marked, rewards[mask]).to(micro_batch["responses"].device)

    def score(
        self, prompts: Sequence[list[int]], responses: Sequence[Tensor], ends: Sequence[list[int]] | None = None
    ) -> StepRewards:
        """For each row: its prompt in the PRM's tokens, and its response in the policy's."""
        pieces = self._policy_tokenizer.pieces
        return self._score_steps(
            prompts, lambda row: find_steps(pieces(responses[row].tolist()), ends[row] if ends else None)
        )

    def _score_steps(self, prompts: Sequence[list[int]], steps_of: Callable[[int], Steps]) -> StepRewards:
        """An environment's replies are read, and not scored."""

        def prepare(row: int) -> tuple[Steps, PrmInput, bool]:
            steps, separator = steps_of(row), self._settings.step_separator
            blank = not "".join(steps.texts).strip()
            texts = [] if blank else steps.texts
            encoded = encode_steps(self.tokenizer, prompts[row], texts, separator, self._max_length, steps.replies)
            return steps, encoded, blank

        rows = share_out(prepare, len(prompts))
        logits = self._logits([each for _, each, _ in rows], [len(steps.ends) for steps, _, _ in rows], self._budget)
        unscored = 0
        for row_logits, (steps, encoded, blank) in zip(logits, rows, strict=True):
            if blank:
                row_logits[:] = torch.tensor(_CERTAINLY_WRONG)
            else:
                unscored += len(steps.ends) - len(encoded.reads)
        mask, scores, rewards = self._credit(logits)
        weights = step_weights(scores, mask, self._temperature)
        return StepRewards([steps for steps, _, _ in rows], unscored, mask, scores, weights, rewards)

    def read_steps(self, prompts: Sequence[list[int]], solutions: Sequence[Sequence[str]]) -> list[list[float]]:
        """The unweighted scores of given steps, as far as they fit."""
        pairs = zip(prompts, solutions, strict=True)
        inputs = [
            encode_steps(self.tokenizer, *pair, self._settings.step_separator, self._max_length) for pair in pairs
        ]
        with self._offloader.phase("scoring", "reward_model"):
            mask, scores, _ = self._credit(self._logits(inputs, [len(each.reads) for each in inputs], self._budget))
        return [row[keep].tolist() for row, keep in zip(scores, mask, strict=True)]

    def _translate(self, prompts: list[list[int]], data: DataProto) -> list[list[int]]:
        if self._settings.prompt == "question":
            if "question" not in data.non_tensor_batch:
                raise UserError('prompt="question" needs each row\'s question in non_tensor_batch["question"]')
            return [self.tokenizer.encode_prompt(text) for text in data.non_tensor_batch["question"]]
        if self._policy_tokenizer is self.tokenizer:
            return prompts
        return [self.tokenizer.encode_prompt(str(self._policy_tokenizer.hf.decode(ids))) for ids in prompts]

    def _logits(self, inputs: Sequence[PrmInput], step_counts: Sequence[int], budget: Budget) -> list[Tensor]:
        """[steps, 2] for each row. Steps that were not read get equal logits, which score 0."""
        read = self.model.infer(prm_sequences(inputs), budget).split([len(each.reads) for each in inputs])
        return [torch.cat([row, row.new_zeros(n - len(row), 2)]) for row, n in zip(read, step_counts, strict=True)]

    def _credit(self, logits: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The mask, the plain scores and the weighted ones, each [rows, most steps]."""
        runtime = self.model.runtime
        padded = pad_sequence([*logits, torch.zeros(1, 2)], batch_first=True)[:-1]  # at least one column
        mask = torch.arange(padded.shape[1]) < torch.tensor([len(row) for row in logits])[:, None]
        on_device = padded.to(runtime.mesh.device), mask.to(runtime.mesh.device)
        scores, rewards = (
            step_scores(*on_device, temperature, backend=runtime.kernels.step_weights).cpu()
            for temperature in (None, self._temperature)
        )
        return mask, scores, rewards


def prm_sequences(inputs: Sequence[PrmInput]) -> Sequences:
    """Rows with nothing to read are left out. Neighbours with the same prompt share it."""
    reads: list[torch.Tensor] = []
    sequences = Sequences([], [], [], reads)
    for each in inputs:
        if each.reads:
            if sequences.prompts[-1:] != [each.prompt]:
                sequences.prompts.append(each.prompt)
            sequences.prompt_of.append(len(sequences.prompts) - 1)
            sequences.bodies.append(torch.tensor(each.body))
            reads.append(torch.tensor(each.reads))
    return sequences
