"""Fused loops for bfloat16 on a CPU, which Numba compiles at their first use. Arithmetic is in float32."""
