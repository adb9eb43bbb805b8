"""Wrappers of TransformerEngine kernels. Only a backend named `transformer_engine` imports them."""
