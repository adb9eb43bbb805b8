"""What one layer of a model computes. A family gives one `Layer` for each index, and all else follows from those."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    """Rotary positions on the first `2 * len(frequencies)` dimensions of a head, whose two halves are paired."""

    frequencies: tuple[float, ...]
    """Radians per position for each pair, scaling included."""
    magnitude: float = 1.0
    """YaRN's factor on the rotated dimensions. Where a whole head is rotated, it is in the attention's scale."""


@dataclass(frozen=True)
class Attention:
    """Causal softmax attention. Its heads are the model's `heads`, `kv_heads` and `head_size`."""

    scale: float
    rope: Rope | None
    window: int | None = None
    """How many tokens a token sees, itself included. None means all before it."""
    gated: bool = False
    """Whether the query's projection also gives a sigmoid gate for each head's output."""


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet: a short causal convolution, then linear attention with a state of fixed size for each head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_width(self) -> int:
        """The convolution's channels: queries, keys and values."""
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class Mlp:
    """A gated MLP: SwiGLU, or GeGLU with the tanh approximation."""

    size: int
    activation: Literal["silu", "gelu_tanh"] = "silu"


@dataclass(frozen=True)
class Experts:
    """A mixture of `count` SwiGLU MLPs, each of `size`."""

    size: int
    count: int
    per_token: int
    renormalise: bool
    """Whether the chosen experts' weights are made to sum to 1."""
    shared_size: int = 0
    """The size of one more expert, which every token takes behind a sigmoid gate. It is 0 if there is none."""


@dataclass(frozen=True)
class Layer:
    """A residual block of attention and an MLP, with an RMSNorm before each."""

    attention: Attention | DeltaNet
    mlp: Mlp | Experts
    post_norms: bool = False
    """Whether the attention's and the MLP's outputs are normalised too, before they join the residual stream."""
