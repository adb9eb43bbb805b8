"""The function that gives a recipe's advantages, and the arguments that it is offered."""

from prime_megatron.recipes.base import Recipe
from prime_megatron.settings.hooks import ARGUMENTS
from prime_megatron.support.user_code import NamedCall

# For the built-in recipes only: the three parts of `scores`, and where steps end.
OUTCOME_PARTS = ("outcomes", "penalties", "kl_rewards")
STEP_MARKS = ("step_ends", "separators")


def advantages_of(recipe: Recipe, label: str) -> NamedCall:
    """Return the `advantages` that a user's recipe defines, or else the built-in `group_advantages`."""
    label, offered = f"`advantages` of {label}", ARGUMENTS["algorithm.advantage"]
    if recipe.has_own_advantages:
        return NamedCall(label, recipe.advantages, offered)
    return NamedCall(label, recipe.group_advantages, (*offered, *OUTCOME_PARTS, *STEP_MARKS))
