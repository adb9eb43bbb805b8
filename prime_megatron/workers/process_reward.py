"""PURE's frozen step-level PRM."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.model import Model
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import start_runtime
from prime_megatron.config import load_config
from prime_megatron.data.batch import Batch, ProcessRewards, StepRewards
from prime_megatron.data.prm_encoder import PrmEncoder
from prime_megatron.data.proto import DataProto
from prime_megatron.data.steps import PrmInput, Steps, find_steps, transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.windows import StepWindow
from prime_megatron.distributed.world import share_out
from prime_megatron.errors import UserError
from prime_megatron.kernels.min_form import step_scores
from prime_megatron.models.files import dtype_name
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.prm_format import follow_format
from prime_megatron.settings.reward_model import RewardModelConfig
from prime_megatron.workers.offloader import Offloader
from prime_megatron.workers.step_rewards import credit_temperature, is_blank, of_each_step, on_tokens, step_weights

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
        self.encoder = PrmEncoder(folder, settings)
        self.model = Model(folder, runtime, trainable=False, classify=True, label_tokens=self.encoder.label_tokens)
        offloader.add("reward_model", self.model)
        self.tokenizer = self.encoder.tokenizer
        self._policy_tokenizer = policy_tokenizer or self.tokenizer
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
        policy = self._policy_tokenizer
        prompts = [self.encoder.prompt(each.question, partial(str, each.text), policy) for each in batch.prompts]
        with self._offloader.phase("scoring", "reward_model"):
            result = self._score_steps(
                [prompt for prompt in prompts for _ in range(batch.n)],
                lambda row: transcript_steps(batch.transcript(row), self._policy_tokenizer),
            )
        return on_tokens(batch, result)

    def compute_rm_score(self, data: DataProto) -> DataProto:
        """`rm_scores` [rows, response length]: each step's reward on its last token, which `reward_mask` marks.

        A step that is too long to be read has no mark.
        """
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
        counts = [len(steps.ends) for steps in result.steps]
        reward_mask = reward_mask.masked_scatter(reward_mask, of_each_step(result.mask, counts))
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
        windows = []
        for ids, keep, marks in zip(micro_batch["input_ids"].cpu(), attended, marked, strict=True):
            reads = (keep.cumsum(0) - 1)[-width:][marks]
            windows.append([StepWindow(PrmInput([], ids[keep].tolist(), reads.tolist()), range(len(reads)), 0)])
        logits, mask = self._logits(windows, marked.sum(1).tolist(), Budget(0, rows=len(windows)))
        _, rewards = self._credit(logits, mask)
        return torch.zeros(marked.shape).masked_scatter(marked, rewards[mask]).to(micro_batch["responses"].device)

    def score(
        self, prompts: Sequence[str | list[int]], responses: Sequence[Tensor], ends: Sequence[list[int]] | None = None
    ) -> StepRewards:
        """For each row: its prompt as text or in the PRM's tokens, and its response in the policy's."""
        pieces = self._policy_tokenizer.pieces
        return self._score_steps(
            prompts, lambda row: find_steps(pieces(responses[row].tolist()), ends[row] if ends else None)
        )

    def _score_steps(self, prompts: Sequence[str | list[int]], steps_of: Callable[[int], Steps]) -> StepRewards:
        """An environment's replies are read, and not scored."""

        def prepare(row: int) -> tuple[Steps, list[StepWindow]]:
            steps = steps_of(row)
            return steps, [] if is_blank(steps.texts) else self.encoder.windows(
                prompts[row], steps.texts, steps.replies
            )

        steps, windows = zip(*share_out(prepare, len(prompts)), strict=True)
        counts = [len(each.ends) for each in steps]
        logits, mask = self._logits(windows, counts, self._budget)
        for row, each in enumerate(steps):
            if is_blank(each.texts):
                logits[row, : counts[row]], mask[row, : counts[row]] = torch.tensor(_CERTAINLY_WRONG), True
        scores, rewards = self._credit(logits, mask)
        weights = step_weights(scores, mask, self._temperature)
        return StepRewards(list(steps), sum(counts) - int(mask.sum()), mask, scores, weights, rewards)

    def read_steps(self, prompts: Sequence[str], solutions: Sequence[list[str]]) -> list[list[float | None]]:
        """The unweighted scores of given steps, and None for those that are too long to be read."""
        with self._offloader.phase("scoring", "reward_model"):
            result = self._score_steps(prompts, lambda row: Steps([*range(len(solutions[row]))], solutions[row], []))
        return [
            [score if was_read else None for score, was_read in zip(scores, mask, strict=True)][: len(steps)]
            for steps, scores, mask in zip(solutions, result.scores.tolist(), result.mask.tolist(), strict=True)
        ]

    def _translate(self, prompts: list[list[int]], data: DataProto) -> Sequence[str | list[int]]:
        """From the policy's prompts to the PRM's."""
        policy, questions = self._policy_tokenizer, data.non_tensor_batch.get("question")

        def as_text(ids: list[int]) -> str:
            return str(policy.hf.decode(ids))

        if questions is not None and self.encoder.needs_question:
            pairs = zip(questions, prompts, strict=True)
            return [self.encoder.prompt(question, partial(as_text, ids), policy) for question, ids in pairs]
        if self._settings.prompt != "rendered":
            raise UserError(
                f'prompt="{self._settings.prompt}" needs each row\'s question in non_tensor_batch["question"]. '
                'With prompt="rendered" the PRM reads the batch\'s prompts as they are'
            )
        return prompts if policy is self.tokenizer else [as_text(ids) for ids in prompts]

    def _logits(
        self, windows: Sequence[Sequence[StepWindow]], step_counts: Sequence[int], budget: Budget
    ) -> tuple[Tensor, Tensor]:
        """[rows, most steps, 2], and [rows, most steps]: whether a window has read the step."""
        mask = torch.zeros(len(windows), max(1, *step_counts), dtype=torch.bool)
        for row, own in enumerate(windows):
            for window in own:
                mask[row, window.steps.start : window.steps.stop] = True
        read = self.model.infer(prm_sequences([window.input for own in windows for window in own]), budget)
        return torch.zeros(*mask.shape, 2).masked_scatter(mask[..., None], read), mask

    def _credit(self, logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The plain scores and the weighted ones, each [rows, most steps]."""
        runtime = self.model.runtime
        on_device = logits.to(runtime.mesh.device), mask.to(runtime.mesh.device)
        scores, rewards = (
            step_scores(*on_device, temperature, backend=runtime.kernels.step_weights).cpu()
            for temperature in (None, self._temperature)
        )
        return scores, rewards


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
