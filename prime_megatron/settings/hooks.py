"""The keys that take a user's own function, and the arguments that each function is offered."""

from functools import partial
from typing import Any

from pydantic import AfterValidator

from prime_megatron.support import user_code
from prime_megatron.support.user_code import NamedCall, is_reference

ARGUMENTS = {
    "algorithm.advantage": ("scores", "acc", "process_rewards", "mask", "n"),
    "algorithm.filter": ("acc", "scores", "lengths", "truncated"),
    "actor.loss": ("log_probs", "old_log_probs", "advantages", "mask"),
    "reward_model.function": ("question", "steps", "ground_truth", "extra_info"),
}


def load_hook(key: str, reference: str) -> NamedCall:
    return NamedCall(f"{key} ({reference})", user_code.load(key, reference), ARGUMENTS[key])


def or_own(*built_in: str) -> AfterValidator:
    """Make the validator of a key that takes one of these names, or `file.py:name`."""
    return AfterValidator(partial(_check_name, built_in=built_in))


def _check_name(value: Any, *, built_in: tuple[str, ...] = ()) -> Any:
    if value is not None and value not in built_in and not is_reference(value):
        names = f"one of {', '.join(built_in)}, or " * bool(built_in)
        raise ValueError(f"write it as {names}file.py:name or module:name, not {value!r:.80}")
    return value
