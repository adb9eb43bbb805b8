"""Torch code arranged for a CPU: temporaries that stay in cache, and little saved for the backward pass."""
