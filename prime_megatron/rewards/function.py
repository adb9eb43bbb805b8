"""A user's reward function: loading it, and reading what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, get_args

from prime_megatron.errors import UserError
from prime_megatron.rewards import builtin
from prime_megatron.rewards.task import Grade, Status, Task
from prime_megatron.support import user_code

if TYPE_CHECKING:
    from prime_megatron.settings.reward import RewardConfig

MAX_COMPONENTS = 256
_PARAMETERS = ("data_source", "solution_str", "ground_truth", "extra_info")
# The scores of a plain verifier, with their accuracies. Any other score says nothing about being right.
_PASS_OR_FAIL = {1.0: 1.0, 0.0: 0.0, -1.0: 0.0}


class RewardFunction:
    """Calls `reward.function` inside a grading process, and turns its result into a grade."""

    def __init__(self, config: "RewardConfig") -> None:
        self._settings = {**vars(config), "function": None}
        self._call = adapt(user_code.load("reward.function", str(config.function)), config.kwargs)

    def __call__(self, task: Task) -> Grade:
        builtin.follow_run(self._settings, task)
        return grade_of(self._call(task))


def grade_of(returned: Any, giver: str = "the reward function") -> Grade:
    """Turn what a reward function or an environment's `grade()` returned into a grade. Errors name the `giver`."""
    result = read_result(returned, giver)
    acc = result.get("acc", _PASS_OR_FAIL.get(result["score"]))
    if acc is not None and not 0 <= acc <= 1:
        raise ValueError(f"{giver} returned an acc of {acc}, which is not in [0, 1]")
    answer = result.get("answer", result.get("pred"))  # verl's functions call it pred
    # A function that hands on the result of the built-in compute_score hands on its status too.
    status: Status = result["status"] if result.get("status") in get_args(Status) else "graded"
    error = str(result.get("error")) if status == "error" or (status == "timeout" and result.get("error")) else None
    components = _components(result, giver)
    return Grade(result["score"], acc, status, error, None if answer is None else str(answer), components)


def _components(result: dict[str, Any], giver: str) -> dict[str, float]:
    further = {str(key): value for key, value in result.items() if key not in ("score", "acc", "answer", "pred")}
    numbers = {key: float(value) for key, value in further.items() if _is_number(value) and abs(value) < 1e300}
    if len(numbers) > MAX_COMPONENTS:
        raise ValueError(f"{giver} returned {len(numbers)} further numbers; the limit is {MAX_COMPONENTS}")
    return numbers


def _is_number(value: Any) -> bool:
    """Return whether `value` is a single number of Python, NumPy or torch."""
    return hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "shape", ()) == ()


def adapt(function: Callable[..., Any], kwargs: Mapping[str, Any] | None = None) -> Callable[[Task], Any]:
    """Wrap a reward function, which may be `async`, to take a task. Arguments go by verl's names or by position."""
    signature, kwargs = inspect.signature(function), kwargs or {}
    for positional, total in ((0, 4), (4, 4), (0, 3), (3, 3)):
        names = _PARAMETERS[positional:total]
        try:
            signature.bind(*range(positional), **dict.fromkeys(names), **kwargs)
        except TypeError:
            continue
        break
    else:
        further = f" and reward.kwargs ({', '.join(kwargs)})" * bool(kwargs)
        raise UserError(
            f"a reward function takes ({', '.join(_PARAMETERS)}=None){further}, but this one takes {signature}"
        )

    def call(task: Task) -> Any:
        values = (task.data_source, task.response, task.ground_truth, task.extra_info)
        result = function(*values[:positional], **dict(zip(names, values[positional:total], strict=True)), **kwargs)
        if inspect.iscoroutine(result):
            import asyncio

            return asyncio.run(result)
        return result

    return call


def read_result(result: Any, giver: str = "the reward function") -> dict[str, Any]:
    """Return a reward function's result as a dict whose `score`, and `acc` if it has one, are finite floats."""
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    if "score" not in fields:
        raise ValueError(f"{giver} returned a dict without 'score' (its keys: {list(fields)})")
    for key in {"score", "acc"} & fields.keys():
        value = fields[key]
        if not hasattr(value, "__float__") or isinstance(value, str) or not math.isfinite(value):
            raise ValueError(f"{giver} returned {value!r:.200} as its {key}, which is not a finite number")
        fields[key] = float(value)
    return fields
