"""PPO: the critic's advantages alone."""

from prime_megatron.recipes.base import Recipe


class Ppo(Recipe):
    defaults = {
        # The critic's target is the score alone, so a KL term goes into the loss.
        "algorithm": {"advantage": "none", "kl_in": "loss", "kl_kind": "low_var_kl"},
        "credit": {"critic": {"source": "critic"}},
    }
