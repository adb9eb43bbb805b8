"""`sft`: supervised training on responses, with the `actor` section's optimizer."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from prime_megatron.algorithms import agg_loss
from prime_megatron.algorithms.policy_loss import row_weights
from prime_megatron.backend.learner import learning_rate
from prime_megatron.backend.model import NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import check_attention
from prime_megatron.config import Config
from prime_megatron.config.command_roles import command_roles
from prime_megatron.config.commands import supervised_warnings
from prime_megatron.data.examples import Example
from prime_megatron.data.stream import permutation
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.world import first_ranks_first
from prime_megatron.errors import UserError
from prime_megatron.kernels.transfer import to_device
from prime_megatron.models.architecture import Architecture
from prime_megatron.trainer import loop
from prime_megatron.trainer.context import Context, Learners, StepResult, Trainer
from prime_megatron.trainer.inputs.sft import SftInputs
from prime_megatron.trainer.progress import Progress
from prime_megatron.workers.language import LanguageWorker, Lora, Scoring


def sft(config: Config, supervision: Supervision) -> None:
    inputs = first_ranks_first(lambda: SftInputs.load(config))
    progress = Progress(config.run, len(inputs.train), config.data.prompts_per_step)
    loop.run(config, inputs.identity, progress, lambda context: nullcontext(SftTrainer(context, inputs)), supervision)


class SftTrainer(Trainer):
    def __init__(self, context: Context, inputs: SftInputs) -> None:
        self._context, self._inputs, config, log = context, inputs, context.config, context.log
        self._config, self._budget = config, Budget(config.actor.max_tokens_per_micro_batch)
        rows, held_out = int((~inputs.train.held_out).sum()), len(inputs.validation or ())
        log.say(f"SFT of {config.model.path}: {rows:,} responses, {held_out:,} held out.", *inputs.notes)
        for warning in [*inputs.warnings, *supervised_warnings(config, "sft")]:
            log.warn(log.step, warning)
        shape = Architecture.from_folder(inputs.folder)
        log.say(*check_attention(context.runtime, shape, config.max_length, self._budget.max_tokens))
        scoring = Scoring(context.runtime, context.offloader, self._budget, 1.0)
        lora = Lora.of(config.lora, config.model.path, config.run.seed)
        role = replace(command_roles(config, "sft")[0], optimizer=config.actor, offload_key="policy")
        worker = LanguageWorker(role, inputs.folder, scoring, lora)
        assert worker.learner
        self._model, self._learner = worker.model, worker.learner
        self.learners: Learners = {"policy": self._learner}
        self._warned = False

    def step(self, step: int, position: int, total_steps: float) -> StepResult:
        config, (examples, skipped, end) = self._config, self._draw(position)
        sequences, targets, lengths = _batch(examples)
        weights = row_weights(lengths, config.actor.loss_agg_mode, config.data.max_response_length).float()
        weights = weights.repeat_interleave(lengths)

        def loss(outputs: Tensor, at: Tensor | slice) -> Tensor:
            own = to_device(weights[at], outputs.device)
            return agg_loss(-outputs[:, 0], own, weights=own)

        lr = learning_rate(config.actor, step, total_steps)
        with self._context.offloader.phase("policy_update", "policy"):
            outputs = self._learner.backward(sequences, self._budget, targets, lambda out, pack: loss(out, pack.slots))
            value = loss(outputs, slice(None)).item()
            norm = self._learner.step(value, lr)
        truncated = sum(each.truncated for each in examples)
        if (truncated or skipped) and not self._warned:
            self._warned = True
            message = f"{truncated} responses were cut at data.max_response_length, and {skipped} rows skipped for"
            self._context.log.warn(step, f"{message} data.max_prompt_length. The metrics count later ones.")
        metrics = {"sft/loss": value, "sft/grad_norm": norm, "sft/lr": lr, "sft/tokens": len(weights)}
        metrics |= {"sft/skipped_updates": min(self._learner.skipped_in_a_row, 1), "sft/truncated_responses": truncated}
        return StepResult(
            end, metrics | {"data/epoch": end / len(self._inputs.train), "data/overlong_prompts": skipped}
        )

    def evaluate(self, step: int) -> dict[str, float]:
        if not (rows := self._inputs.validation):
            return {}
        chosen = sorted(permutation(len(rows), 0, 0)[: self._config.eval.max_prompts].tolist())
        encoder = self._inputs.encoder
        if not (examples := list(filter(encoder.fits, (encoder.encode(rows, index) for index in chosen)))):
            raise UserError("Every prompt of data.val_files is longer than data.max_prompt_length.")
        sequences, targets, _ = _batch(examples)
        with self._context.offloader.phase("scoring", "policy"):
            return {"val/loss": -self._model.infer(sequences, self._budget, targets)[:, 0].mean().item()}

    def _draw(self, start: int) -> tuple[list[Example], int, int]:
        """Return a step's examples, how many rows were skipped for their prompt's length, and the next position."""
        rows, encoder, config = self._inputs.train, self._inputs.encoder, self._config
        examples: list[Example] = []
        overlong = 0
        for position in count(start):
            epoch, index = divmod(position, len(rows))
            if config.data.shuffle:
                index = int(permutation(len(rows), config.run.seed, epoch)[index])
            if rows.held_out[index]:
                continue
            if encoder.fits(example := encoder.encode(rows, index)):
                examples.append(example)
            else:
                overlong += 1
            if len(examples) == config.data.prompts_per_step:
                break
            if not examples and position - start > 2 * len(rows):
                raise UserError("Every prompt of data.train_files is longer than data.max_prompt_length.")
        return examples, overlong, position + 1


def _batch(examples: list[Example]) -> tuple[Sequences, NextTokens, Tensor]:
    rows = [each.response for each in examples]
    sequences = Sequences.of_transcripts([each.prompt for each in examples], list(range(len(rows))), rows)
    targets = [torch.tensor(row.token_ids)[torch.from_numpy(row.is_own)] for row in rows]
    return sequences, NextTokens(torch.cat(targets), 1.0), torch.tensor([len(row) for row in targets])
