import pytest
import torch

from prime_megatron.backend.te_attention import UNFUSED, attention_backend, describe_attention, unfused_bytes
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.plan.shapes import SHAPES

H100_BYTES = 79 << 30
QWEN_32B = Architecture.from_config(SHAPES["Qwen/Qwen2.5-32B"])


def described(backend, length):
    return describe_attention(backend, unfused_bytes(QWEN_32B, 8, 32, torch.bfloat16, length), H100_BYTES, length)


def test_unfused_attention_is_named_and_refused_where_it_cannot_fit():
    assert described("cuDNN", 22528) == "TransformerEngine's attention: cuDNN."
    assert "unfused attention, which needs 1.3 GiB or more for a sequence of 2,048 tokens" in described(UNFUSED, 2048)
    with pytest.raises(UserError, match=r"156\.0 GiB .* 22,528 tokens, and a GPU has 79\.0 GiB.*kernels.layers=local"):
        described(UNFUSED, 22528)


@pytest.mark.gpu
def test_transformer_engine_has_a_fused_attention_for_the_largest_preset():
    pytest.importorskip("transformer_engine.pytorch")
    assert attention_backend(QWEN_32B, 8, torch.bfloat16, 22528, 22528) != UNFUSED
