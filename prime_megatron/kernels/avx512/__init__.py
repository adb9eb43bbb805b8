"""Matrix products and attention in bfloat16, for x86 processors with AVX512-BF16. Numba compiles them."""
