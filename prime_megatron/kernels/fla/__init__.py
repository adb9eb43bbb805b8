"""The paths that flash-linear-attention computes."""
