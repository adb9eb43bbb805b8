"""A step PRM on Megatron: it scores each step of a response, and learns from a label for each."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.credit.roles import Role
from prime_megatron.credit.step_function import is_blank
from prime_megatron.credit.step_rewards import step_weights
from prime_megatron.data.batch import Batch, StepRewards
from prime_megatron.data.prm_encoder import PrmEncoder
from prime_megatron.data.steps import PrmInput, Steps, transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.windows import StepWindow
from prime_megatron.distributed.world import share_out
from prime_megatron.errors import UserError
from prime_megatron.kernels.min_form import step_scores
from prime_megatron.kernels.transfer import to_device
from prime_megatron.models.prm_format import follow_format, format_record
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.workers.language import mean_over_updates
from prime_megatron.workers.offloader import Offloader

# Logits that give a score of exactly -1.
_CERTAINLY_WRONG = (100.0, -100.0)

EncodedRow = tuple[Steps, list[StepWindow]]
"""A response's steps, and the windows in which the PRM reads them."""


class StepModelWorker:
    """Runs the model of a role with a step head. Every rank makes the same calls, and gets the whole result."""

    def __init__(
        self,
        role: Role,
        folder: Path,
        runtime: Runtime,
        offloader: Offloader,
        max_tokens: int,
        policy_tokenizer: Tokenizer | None = None,
        learning_rate: Callable[[OptimizerConfig], float] = lambda optimizer: optimizer.lr,
    ) -> None:
        """`max_tokens` is the token budget unless the role has its own. `learning_rate` gives the current step's."""
        assert role.reading
        self.role, self._offloader, self._learning_rate = role, offloader, learning_rate
        self.settings, _ = follow_format(role.reading, folder)
        self.encoder = PrmEncoder(folder, self.settings)
        self.policy_tokenizer = policy_tokenizer or self.encoder.tokenizer
        self._budget = Budget(self.settings.max_tokens_per_micro_batch or max_tokens, self.settings.micro_batch_size)
        trainable = role.optimizer is not None
        self.model = Model(folder, runtime, trainable=trainable, classify=True, label_tokens=self.encoder.label_tokens)
        self.model.config_changes |= format_record(self.settings.model_dump()) | {"prm_format": self.settings.format}
        self.learner = Learner(self.model, role.optimizer) if role.optimizer else None
        offloader.add(role, self.model, self.learner)

    def step_rewards(self, batch: Batch, temperature: float | None) -> StepRewards:
        """Score each step, and weigh the scores by min-form credit at `temperature`, unless that is None."""
        return self.score_rows(self._encode_batch(batch), temperature)

    def read_steps(self, prompts: Sequence[str], solutions: Sequence[list[str]]) -> list[list[float | None]]:
        """Score solutions that are already split into steps. A step that is too long to be read gets None."""
        rows = self.encode_rows(prompts, lambda row: Steps([*range(len(solutions[row]))], solutions[row], []))
        scored = self.score_rows(rows, None)
        return [
            [score if was_read else None for score, was_read in zip(scores, mask, strict=True)][: len(steps)]
            for steps, scores, mask in zip(solutions, scored.scores.tolist(), scored.mask.tolist(), strict=True)
        ]

    def learn(self, batch: Batch, labels: Tensor) -> dict[str, float]:
        """Make a step's updates on the mean cross-entropy with `labels`, [tokens], which are read where steps end.

        A step whose label is NaN, or that is too long to be read, takes no part.
        """
        assert self.learner and self.role.optimizer
        lr, updates = self._learning_rate(self.role.optimizer), []
        parts = batch.parts(self.role.prompts_per_update)
        examples = [self._examples(part, labels[tokens].detach().float()) for part, _, tokens in parts]
        for sequences, targets in examples * self.role.epochs:
            if count := int(targets.any(1).sum()):
                with self._offloader.phase("reward_update", self.role.name):
                    loss = cross_entropy_backward(self.learner, sequences, self._budget, targets, count)
                    updates.append({"loss": loss, "grad_norm": self.learner.step(loss, lr)})
        if not updates:
            return {"skipped_updates": len(examples) * self.role.epochs, "lr": lr}
        return {name.removeprefix("/"): value for name, value in mean_over_updates("", updates).items()} | {"lr": lr}

    def encode_rows(self, prompts: Sequence[str | list[int]], steps_of: Callable[[int], Steps]) -> list[EncodedRow]:
        """Split and tokenise each row, given its prompt as text or as the PRM's tokens. The ranks share the work."""

        def encode(row: int) -> EncodedRow:
            steps = steps_of(row)
            if is_blank(steps.texts):
                return steps, []
            return steps, self.encoder.windows(prompts[row], steps.texts, steps.replies)

        return share_out(encode, len(prompts))

    def score_rows(self, rows: Sequence[EncodedRow], temperature: float | None) -> StepRewards:
        """Run the PRM over encoded rows. A blank response scores -1 without being read."""
        counts = [len(steps.ends) for steps, _ in rows]
        logits, mask = self.logits([windows for _, windows in rows], counts, self._budget)
        for row, (steps, _) in enumerate(rows):
            if is_blank(steps.texts):
                logits[row, : counts[row]], mask[row, : counts[row]] = torch.tensor(_CERTAINLY_WRONG), True
        scores, rewards = self.scores(logits, mask, None), self.scores(logits, mask, temperature)
        weights = step_weights(scores, mask, temperature)
        return StepRewards([steps for steps, _ in rows], sum(counts) - int(mask.sum()), mask, scores, weights, rewards)

    def logits(
        self, windows: Sequence[Sequence[StepWindow]], step_counts: Sequence[int], budget: Budget
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, [rows, most steps, 2], and whether a window has read each step, [rows, most steps]."""
        mask = torch.zeros(len(windows), max(1, *step_counts), dtype=torch.bool)
        for row, own in enumerate(windows):
            for window in own:
                mask[row, window.steps.start : window.steps.stop] = True
        with self._offloader.phase("scoring", self.role.name):
            read = self.model.infer(prm_sequences([window.input for own in windows for window in own]), budget)
        return torch.zeros(*mask.shape, 2).masked_scatter(mask[..., None], read), mask

    def scores(self, logits: Tensor, mask: Tensor, temperature: float | None) -> Tensor:
        """Turn logits into scores, [rows, most steps], weighed by min-form credit if there is a temperature."""
        runtime = self.model.runtime
        on_device = logits.to(runtime.mesh.device), mask.to(runtime.mesh.device)
        return step_scores(*on_device, temperature, backend=runtime.kernels.step_weights).cpu()

    def _encode_batch(self, batch: Batch) -> list[EncodedRow]:
        policy = self.policy_tokenizer
        prompts = [self.encoder.prompt(each.question, partial(str, each.text), policy) for each in batch.prompts]
        return self.encode_rows(
            [prompt for prompt in prompts for _ in range(batch.n)],
            lambda row: transcript_steps(batch.transcript(row), policy),
        )

    def _examples(self, batch: Batch, labels: Tensor) -> tuple[Sequences, Tensor]:
        """Return the PRM's input, and each step's two class probabilities, which are both 0 without a label."""
        rows = self._encode_batch(batch)
        starts = accumulate(batch.lengths.tolist(), initial=0)
        ends = [
            start + steps.ends[number]
            for start, (steps, windows) in zip(starts, rows, strict=False)
            for window in windows
            for number in window.steps
        ]
        chances = labels[ends]
        if len(wrong := chances[(chances < 0) | (chances > 1)]):
            raise UserError(
                f"{self.role.name}: a step's label must be between 0 and 1, or NaN, and one is {wrong[0]:g}"
            )
        sequences = prm_sequences([window.input for _, windows in rows for window in windows])
        return sequences, torch.stack([1 - chances, chances], 1).nan_to_num()


def cross_entropy_backward(
    learner: Learner, sequences: Sequences, budget: Budget, targets: Tensor, count: int, head_only: bool = False
) -> float:
    """Compute the gradient of the steps' summed cross-entropy over `count`, and return that loss.

    `targets` has a class for each step, [steps], or the two classes' probabilities, [steps, 2].
    """

    def loss(logits: Tensor, at: Tensor | slice) -> Tensor:
        return F.cross_entropy(logits, to_device(targets[at], logits.device), reduction="sum") / count

    logits = learner.backward(sequences, budget, None, lambda logits, pack: loss(logits, pack.slots), head_only)
    return loss(logits, slice(None)).item()


def prm_sequences(inputs: Sequence[PrmInput]) -> Sequences:
    """Collect inputs for a pass. Those with nothing to read are left out, and neighbours share an equal prompt."""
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
