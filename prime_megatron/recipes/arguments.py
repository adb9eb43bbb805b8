"""The arguments that a recipe's `advantages` is offered."""

from prime_megatron.recipes.base import Recipe
from prime_megatron.settings.hooks import ARGUMENTS
from prime_megatron.support.user_code import NamedCall

# For the built-in recipes only: the three parts of `scores`, and where steps end.
OUTCOME_PARTS = ("outcomes", "penalties", "kl_rewards")
STEP_MARKS = ("step_ends", "separators")


def advantages_of(recipe: Recipe, label: str) -> NamedCall:
    further = (*OUTCOME_PARTS, *STEP_MARKS) if hasattr(recipe.advantages, "whitened") else ()
    return NamedCall(f"`advantages` of {label}", recipe.advantages, (*ARGUMENTS["algorithm.advantage"], *further))
