"""One file for each algorithm: its defaults, the reward model that it needs, its conflicts, and its advantages."""

from prime_megatron.errors import UserError
from prime_megatron.recipes.base import Recipe
from prime_megatron.recipes.distill import Distill
from prime_megatron.recipes.grpo import Dapo, DrGrpo, Grpo
from prime_megatron.recipes.ppo import Ppo
from prime_megatron.recipes.prime import Prime
from prime_megatron.recipes.pure import Pure
from prime_megatron.recipes.rloo import Rloo
from prime_megatron.recipes.vineppo import VinePpo
from prime_megatron.support import user_code

RECIPES: dict[str, type[Recipe]] = {
    "prime": Prime,
    "pure": Pure,
    "dapo": Dapo,
    "grpo": Grpo,
    "rloo": Rloo,
    "distill": Distill,
    "ppo": Ppo,
    "vineppo": VinePpo,
}
ESTIMATORS: dict[str, type[Recipe]] = {"rloo": Rloo, "grpo": Grpo, "dr_grpo": DrGrpo}
"""The estimators that `algorithm.advantage` can name."""


def find_recipe(name: str) -> type[Recipe]:
    if name in RECIPES:
        return RECIPES[name]
    if not user_code.is_reference(name):
        raise UserError(f"algorithm.name: write it as one of {', '.join(RECIPES)}, or file.py:name, not {name!r:.80}")
    found = user_code.load("algorithm.name", name)
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise UserError(f"algorithm.name: {name} is not a subclass of prime_megatron.Recipe")
    if found.reward_model not in (None, "implicit", "step", "teacher") or found.outcome not in ("acc", "score"):
        raise UserError(
            f"algorithm.name: {name} needs a reward_model of implicit, step, teacher or None, "
            "and an outcome of acc or score"
        )
    return found
