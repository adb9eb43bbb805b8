"""A step's first groups, with the credit that each token got, for the report."""

import math

from torch import Tensor

from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.rollout.generation import Rollout
from prime_megatron.rollout.groups import grades_of
from prime_megatron.runs.samples import SampledGroup, SampledReply, SampledResponse, SampledStep, SampledTurnReward
from prime_megatron.trainer.credit import Credit

MAX_GROUND_TRUTH_CHARACTERS = 1000  # a code task's is all its tests


def sampled_groups(
    rollout: Rollout, credit: Credit, advantages: Tensor, tokenizer: Tokenizer, count: int, has_accuracy: bool
) -> list[SampledGroup]:
    batch, grades, process = rollout.batch, grades_of(rollout.kept), credit.process

    def response(row: int) -> SampledResponse:
        tokens = slice(*batch.offsets[row : row + 2].tolist())
        steps = None
        if scored := process.steps:
            scores = scored.scores[row].masked_fill(~scored.mask[row], math.nan)
            values = zip(scored.steps[row].ends, scores.tolist(), scored.weights[row].tolist(), strict=False)
            steps = [SampledStep(*step) for step in values]
        pieces: list[str] = []
        replies, turn_ends = [], []
        for number, (reply, turn) in enumerate(batch.transcript(row).turns()):
            replies += [SampledReply(len(pieces) - 1, tokenizer.decode(reply))] * (number > 0)
            pieces += tokenizer.pieces(turn)
            turn_ends.append(len(pieces) - 1)
        arrays = rollout.kept[row // batch.n].tokens
        rewards = arrays.turns[row % batch.n].rewards if arrays and arrays.turns else ()
        return SampledResponse(
            pieces=pieces,
            acc=batch.acc[row].item() if has_accuracy else math.nan,
            score=(batch.scores[row] + batch.penalties[row]).item(),
            truncated=bool(batch.truncated[row]),
            advantages=advantages[tokens].tolist(),
            process_rewards=None if process.per_token is None else process.per_token[tokens].tolist(),
            steps=steps,
            components=grades[row].components,
            replies=replies,
            credit={name: own[tokens].tolist() for name, own in credit.by_source.items()},
            turn_rewards=[SampledTurnReward(turn_ends[number], reward) for number, reward in rewards],
        )

    return [
        SampledGroup(
            prompt.text,
            prompt.data_source,
            "" if prompt.ground_truth is None else str(prompt.ground_truth)[:MAX_GROUND_TRUTH_CHARACTERS],
            [response(group * batch.n + sample) for sample in range(batch.n)],
        )
        for group, prompt in enumerate(batch.prompts[:count])
    ]
