"""Terms added to a verifier's score."""

from prime_megatron.settings.reward import OverlongBufferConfig


def overlong_penalty(length: int, max_length: int, buffer: OverlongBufferConfig) -> float:
    """DAPO's penalty: 0 up to `max_length - buffer.len` tokens, then linear down to `-buffer.penalty_factor`."""
    excess = length - (max_length - buffer.len)
    if not buffer.enable or excess <= 0:
        return 0.0
    return -excess / buffer.len * buffer.penalty_factor
