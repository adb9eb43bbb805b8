"""Our Triton kernels. Only a backend named `triton` imports them."""
