"""Moved to `prime_megatron.rollout`."""
