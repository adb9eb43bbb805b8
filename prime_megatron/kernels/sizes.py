"""Sizes that decide how much memory a pass takes. The memory plan reads them too, so this imports no torch."""

PANEL_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 27}
"""Logits that exist at a time."""
KEPT_LOGIT_BYTES = 128 << 20
"""Panels up to this size in all wait for the backward pass; the rest are computed again."""

CPU_BLOCK_TOKENS = 128
"""Queries in one block of the CPU's attention."""
CPU_KEPT_KEYS = 512
"""Blocks with no more keys save their probabilities; others compute them again."""

DELTA_CHUNK_TOKENS = 64
"""Tokens in one chunk of the gated delta rule. flash-linear-attention's kernels assume this size."""

PREFILL_TOKENS = 2048
"""Prompt tokens in one pass of the embedded engine."""
DECODE_STEPS = {"cpu": (4, 1, 16), "cuda": (32, 8, 128)}
"""Its rows, groups and lengths are rounded up to these. On a GPU padding is nearly free, and a new shape is not."""


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def round_up_coarsely(size: int, step: int) -> int:
    """The next multiple of `step`, or for large sizes of an eighth to a sixteenth of the size.

    A new shape costs a new oneDNN kernel, cuDNN plan or CUDA graph, so shapes are kept few.
    """
    return round_up(size, max(step, 2 ** size.bit_length() // 16))
