"""Reading a solution that is longer than a reward model's context, in windows that each start with the question."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from prime_megatron.data.steps import PrmInput


@dataclass(frozen=True)
class StepWindow:
    """One sequence for the model. Steps that an earlier window has scored may lead it, as context."""

    input: PrmInput
    steps: range
    """The numbers of the steps that `input.reads` belong to."""
    context_tokens: int
    """How many of the body's tokens come before those steps."""


def read_in_windows(encode: Callable[[range], PrmInput], step_count: int, max_length: int) -> list[StepWindow]:
    """Cover a solution's steps with windows of at most `max_length` tokens. A step that fits in none is left out.

    `encode` gives the question and a run of steps, whatever their length. The first window holds as many steps as fit.
    Each later one spends up to half of its room on the steps before its own, so the cost at most doubles.
    """
    if not step_count:
        return []
    whole = encode(range(step_count))
    room = max_length - len(whole.prompt)
    if whole.reads[-1] < room:
        return [_window(whole, range(step_count), 0)]
    sizes = [end - before for before, end in pairwise([-1, *whole.reads])]
    windows, step = [], 0
    while step < step_count:
        planned = _planned_steps(sizes, step, room)
        # Tokens can merge differently at a window's start, so the sizes are estimates.
        for start in range(planned.start, step + 1):
            encoded = encode(range(start, planned.stop))
            fitting = sum(len(encoded.prompt) + read < max_length for read in encoded.reads)
            if start + fitting > step:
                windows.append(_window(encoded, range(step, start + fitting), step - start))
                step = start + fitting
                break
        else:
            step += 1
    return windows


def _planned_steps(sizes: list[int], step: int, room: int) -> range:
    """Choose the steps of the window whose first scored step is `step`, up to one more than seem to fit."""
    start, stop, used = step, step, 0
    while start > 0 and used + sizes[start - 1] <= min(room // 2, room - sizes[step]):
        start -= 1
        used += sizes[start]
    while stop < len(sizes) and (stop == step or used <= room):
        used += sizes[stop]
        stop += 1
    return range(start, stop)


def _window(encoded: PrmInput, steps: range, context_steps: int) -> StepWindow:
    reads = encoded.reads[context_steps : context_steps + len(steps)]
    context_tokens = encoded.reads[context_steps - 1] + 1 if context_steps else 0
    return StepWindow(PrmInput(encoded.prompt, encoded.body[: reads[-1] + 1], reads), steps, context_tokens)
