"""Each kind of reward model, as a scorer of solutions that come in steps. A step that cannot be read scores None."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.credit.roles import Role
from prime_megatron.credit.step_function import StepCall, StepFunction
from prime_megatron.data.steps import PrmInput, strip_separator
from prime_megatron.data.stepwise import LabelledSolution
from prime_megatron.data.stream import render_question
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.windows import read_in_windows
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.reward_model import RewardModelConfig
from prime_megatron.workers.offloader import Offloader
from prime_megatron.workers.step_model import StepModelWorker

StepScores = list[float | None]


def _chance_of_margin(score: float) -> float:
    return min(max((1 + score) / 2, 0.0), 1.0)


class PrmScorer:
    """Scores a step with a step PRM, as P(correct) - P(wrong)."""

    chance = staticmethod(_chance_of_margin)

    def __init__(self, worker: StepModelWorker, data: DataConfig) -> None:
        self._worker, self._data = worker, data

    def read_steps(self, solutions: Sequence[LabelledSolution]) -> list[StepScores]:
        encoder = self._worker.encoder
        prompts = [
            encoder.prompt(each.prompt, partial(_policy_prompt, each, encoder.tokenizer, self._data))
            for each in solutions
        ]
        return self._worker.read_steps(prompts, [each.steps for each in solutions])


class FunctionScorer:
    """Scores a step with `reward_model.function`. The ranks share the solutions out."""

    chance = staticmethod(_chance_of_margin)

    def __init__(self, reference: str, concurrency: int, beat: Callable[[], None]) -> None:
        self._function, self._beat = StepFunction(reference, concurrency), beat

    def read_steps(self, solutions: Sequence[LabelledSolution]) -> list[StepScores]:
        calls = []
        for solution in solutions:
            row = solution.row
            # Beside an `acc`, `answer` is the solution's own final answer.
            ground_truth = row.get("ground_truth", None if "acc" in row else row.get("answer"))
            calls.append(StepCall(solution.prompt, solution.steps, ground_truth, row.get("extra_info") or {}))
        return [[*scores] for scores in self._function.score_all(calls, self._beat)]


class ImplicitScorer:
    """Scores a step with an implicit PRM, as β times its tokens' log-ratio: PRIME's reward before it is normalised."""

    def __init__(
        self,
        models: Sequence[tuple[Role, Path]],
        runtime: Runtime,
        offloader: Offloader,
        budget: Budget,
        temperature: float,
        settings: RewardModelConfig,
        data: DataConfig,
    ) -> None:
        """`models` are the reward model and then its reference, each with its folder."""
        self._tokenizer, self._beta, self._data = Tokenizer(models[0][1]), settings.beta_train, data
        self._offloader, self._budget, self._temperature = offloader, budget, temperature
        self._models: dict[str, Model] = {}
        for role, folder in models:
            self._models[role.name] = Model(folder, runtime, trainable=False)
            offloader.add(role, self._models[role.name])
        self._max_length = min(each.architecture.usable_length(settings.max_length) for each in self._models.values())

    @staticmethod
    def chance(score: float) -> float:
        return (1 + math.tanh(score / 2)) / 2  # the sigmoid, without overflow

    def read_steps(self, solutions: Sequence[LabelledSolution]) -> list[StepScores]:
        scores: list[StepScores] = [[None] * len(each.steps) for each in solutions]
        windows = []
        for own_scores, each in zip(scores, solutions, strict=True):
            prompt = self._tokenizer.encode_prompt(_policy_prompt(each, self._tokenizer, self._data))
            found = read_in_windows(partial(self._encode, prompt, each.steps), len(each.steps), self._max_length)
            windows += [(own_scores, window) for window in found if window.input.body]
        if not windows:
            return scores
        bodies = [torch.tensor(window.input.body) for _, window in windows]
        prompts = [window.input.prompt for _, window in windows]
        sequences = Sequences(prompts, list(range(len(windows))), [body[:-1] for body in bodies])
        own, reference = (self._log_probs(name, sequences, torch.cat(bodies)) for name in self._models)
        for (own_scores, window), ratios in zip(windows, (own - reference).split([*map(len, bodies)]), strict=True):
            bounds = pairwise([window.context_tokens, *(read + 1 for read in window.input.reads)])
            for number, (start, end) in zip(window.steps, bounds, strict=True):
                own_scores[number] = self._beta * ratios[start:end].sum().item()
        return scores

    def _log_probs(self, name: str, sequences: Sequences, tokens: torch.Tensor) -> torch.Tensor:
        with self._offloader.phase("scoring", name):
            return self._models[name].infer(sequences, self._budget, NextTokens(tokens, self._temperature))[:, 0]

    def _encode(self, prompt: list[int], steps: Sequence[str], part: range) -> PrmInput:
        """Tokenise some steps as one text, which is how a policy writes them. Each step is read at its last token."""
        texts = [strip_separator(steps[number]) + "\n\n" * (number < len(steps) - 1) for number in part]
        ids, starts = self._tokenizer.encode_with_starts("".join(texts))
        return PrmInput(prompt, ids, [bisect_right(starts, end - 1) - 1 for end in accumulate(map(len, texts))])


def _policy_prompt(solution: LabelledSolution, tokenizer: Tokenizer, data: DataConfig) -> str:
    if {"prompt", "question", "status"} <= solution.row.keys():  # `eval` wrote down what the policy saw
        return solution.row["prompt"]
    return render_question(solution.prompt, tokenizer, data)
