"""What differs between algorithms: the reward model, the process rewards and the advantages."""

from prime_megatron.recipes.grpo import Grpo
from prime_megatron.recipes.prime import Prime
from prime_megatron.recipes.pure import Pure
from prime_megatron.recipes.recipe import Recipe
from prime_megatron.recipes.rloo import Rloo

# DAPO is GRPO's advantage under other defaults: see ALGORITHM_DEFAULTS.
RECIPES: dict[str, type[Recipe]] = {"prime": Prime, "pure": Pure, "dapo": Grpo, "grpo": Grpo, "rloo": Rloo}
