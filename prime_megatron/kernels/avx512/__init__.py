"""Matrix products and attention in bfloat16, for x86 processors with AVX512-BF16. Numba compiles them.

It notices changes only to a kernel's own file: after editing tiles.py or panels.py, delete the `__pycache__` here.
"""
