"""Variable-length causal attention as FlashAttention and cuDNN define it, with their demands on the inputs."""

import torch
import torch.nn.functional as F

from tests.gpu_paths.pretend.memory import DeviceError, require_on_gpu, unchecked


def packed_attention(q, k, v, query_offsets, key_offsets, longest_query, longest_key, scale, left=None):
    """[tokens, heads, size]. A sequence's last query sees its last key, and with `left` only that many before it."""
    require_on_gpu("fused attention", q, k, v, query_offsets, key_offsets)
    if q.dtype != torch.bfloat16 or q.shape[-1] % 8 or {query_offsets.dtype, key_offsets.dtype} != {torch.int32}:
        raise DeviceError("fused attention takes 16-bit heads whose size is a multiple of 8, and int32 offsets")
    with unchecked():
        query_lengths, key_lengths = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    if max(query_lengths) > longest_query or max(key_lengths) > longest_key:
        raise DeviceError("a sequence is longer than fused attention was told")
    queries, keys, values = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    outputs = []
    for query, key, value in zip(
        queries.split(query_lengths, 2), keys.split(key_lengths, 2), values.split(key_lengths, 2), strict=True
    ):
        rows, columns = query.shape[2], key.shape[2]
        visible = query.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        if left is not None:
            visible = visible.triu(columns - rows - left)
        outputs.append(F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 2)[0].transpose(0, 1).to(q.dtype).contiguous()


def flash_attention_forward(
    q, k, v, query_offsets, key_offsets, longest_query, longest_key, *options,
    scale, window_size_left=None, window_size_right=0,
):  # fmt: skip
    """`torch.ops.aten._flash_attention_forward`, which has no kernel for the CPU."""
    assert (*options, window_size_right) == (0.0, True, False, 0), "only causal attention without dropout is written"
    return [packed_attention(q, k, v, query_offsets, key_offsets, longest_query, longest_key, scale, window_size_left)]
