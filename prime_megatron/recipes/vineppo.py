"""VinePPO: Monte Carlo values take the place of PPO's critic, and give the only advantages."""

from prime_megatron.recipes.base import Recipe


class VinePpo(Recipe):
    defaults = {"algorithm.advantage": "none", "credit.monte_carlo.source": "monte_carlo"}
