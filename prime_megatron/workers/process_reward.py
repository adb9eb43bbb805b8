"""The public interface to a frozen step PRM, for padded batches in verl's layout."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from prime_megatron.backend.packing import Budget
from prime_megatron.backend.startup import start_runtime
from prime_megatron.config import load_config
from prime_megatron.config.command_roles import scorer_role
from prime_megatron.credit.prm import credit_temperature
from prime_megatron.credit.step_rewards import unpadded
from prime_megatron.data.batch import StepRewards
from prime_megatron.data.proto import DataProto
from prime_megatron.data.steps import PrmInput, find_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.windows import StepWindow
from prime_megatron.errors import UserError
from prime_megatron.models.files import dtype_name
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.prm_format import follow_format
from prime_megatron.workers.offloader import Offloader
from prime_megatron.workers.step_model import StepModelWorker


class ProcessRewardModelWorker:
    """Scores each step of a response. Under torchrun, every rank makes the same calls and gets the whole result."""

    def __init__(self, worker: StepModelWorker) -> None:
        self._worker, self._temperature = worker, credit_temperature(worker.settings)
        self.model, self.tokenizer = worker.model, worker.encoder.tokenizer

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
        """Load a PRM outside a run. `options` are `reward_model` keys, such as `credit_assignment`.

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
        for mismatch in follow_format(config.reward_model, folder)[1]:
            warnings.warn(mismatch, stacklevel=2)
        runtime = start_runtime(config.parallel, config.model, config.kernels)
        offloader, max_tokens = Offloader(config.offload), config.actor.max_tokens_per_micro_batch
        return cls(StepModelWorker(scorer_role(config), folder, runtime, offloader, max_tokens, tokenizer))

    def compute_rm_score(self, data: DataProto) -> DataProto:
        """Return `rm_scores`, [rows, response length]: each step's reward on its last token.

        `reward_mask` marks those tokens. A step that is too long to be read has no mark.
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
            self._prm_prompts(
                [row[keep].tolist() for row, keep in zip(prompts, attended[:, :width], strict=True)], data
            ),
            [row[keep] for row, keep in zip(responses, valid, strict=True)],
            ends,
        )
        reward_mask = torch.zeros_like(valid)
        for row, steps in enumerate(result.steps):
            reward_mask[row, valid[row].nonzero().flatten()[steps.ends]] = True
        counts = [len(steps.ends) for steps in result.steps]
        reward_mask = reward_mask.masked_scatter(reward_mask, unpadded(result.mask, counts))
        scores = torch.zeros(responses.shape).masked_scatter(reward_mask, result.rewards[result.mask])
        batch = {"rm_scores": scores, "reward_mask": reward_mask}
        device = data.batch["responses"].device
        return DataProto({k: v.to(device) for k, v in batch.items()}, meta_info={"unscored_steps": result.unscored})

    def _forward_micro_batch(self, micro_batch: Any) -> Tensor:
        """Return rewards, [rows, response length], for `input_ids` in the PRM's format, read at `reward_mask`.

        Padding is dropped, after which positions count from 0, as `position_ids` do for a padded batch.
        """
        attended, width = micro_batch["attention_mask"].bool().cpu(), micro_batch["responses"].shape[1]
        marked = micro_batch["reward_mask"].bool().cpu() & attended[:, -width:]
        windows = []
        for ids, keep, marks in zip(micro_batch["input_ids"].cpu(), attended, marked, strict=True):
            reads = (keep.cumsum(0) - 1)[-width:][marks]
            windows.append([StepWindow(PrmInput([], ids[keep].tolist(), reads.tolist()), range(len(reads)), 0)])
        logits, mask = self._worker.logits(windows, marked.sum(1).tolist(), Budget(0, rows=len(windows)))
        rewards = self._worker.scores(logits, mask, self._temperature)
        return torch.zeros(marked.shape).masked_scatter(marked, rewards[mask]).to(micro_batch["responses"].device)

    def score(
        self, prompts: Sequence[str | list[int]], responses: Sequence[Tensor], ends: Sequence[list[int]] | None = None
    ) -> StepRewards:
        """Score rows, each a prompt as text or in the PRM's tokens, and a response in the policy's tokens."""
        pieces = self._worker.policy_tokenizer.pieces
        rows = self._worker.encode_rows(
            prompts, lambda row: find_steps(pieces(responses[row].tolist()), ends[row] if ends else None)
        )
        return self._worker.score_rows(rows, self._temperature)

    def _prm_prompts(self, prompts: list[list[int]], data: DataProto) -> Sequence[str | list[int]]:
        """Turn the policy's prompts into the PRM's."""
        encoder, policy, kind = self._worker.encoder, self._worker.policy_tokenizer, self._worker.settings.prompt
        questions = data.non_tensor_batch.get("question")

        def as_text(ids: list[int]) -> str:
            return str(policy.hf.decode(ids))

        if questions is not None and encoder.needs_question:
            pairs = zip(questions, prompts, strict=True)
            return [encoder.prompt(question, partial(as_text, ids), policy) for question, ids in pairs]
        if kind != "rendered":
            raise UserError(
                f'prompt="{kind}" needs each row\'s question in non_tensor_batch["question"]. '
                'With prompt="rendered" the PRM reads the batch\'s prompts as they are'
            )
        return prompts if policy is self.tokenizer else [as_text(ids) for ids in prompts]
