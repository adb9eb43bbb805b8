import pytest
import torch

from prime_megatron.kernels import attention, selfcheck
from prime_megatron.kernels.attention import Segments
from prime_megatron.kernels.cpu.blocks import plan_blocks
from tests.kernels import cases

CPU = torch.device("cpu")


@cases.DTYPES
@pytest.mark.parametrize("pack", cases.PACKS)
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_pack_equals_dense_masked_attention(backend, pack, dtype):
    cases.check_attention(backend, *cases.PACKS[pack], dtype=dtype)


@pytest.mark.parametrize("window", [1, 16, 150, 319])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_sliding_window_reaches_into_shared_prefixes_and_no_further(backend, window):
    lengths, prefixes = [10, 30, 280, 5, 40], [(0, 0), (0, 10), (10, 30), (10, 30), (0, 0)]
    cases.check_attention(backend, lengths, prefixes, heads=(2, 1, 1), window=window)


def test_the_work_under_a_window_does_not_grow_with_the_square_of_the_length():
    plan = plan_blocks(Segments.build([4096], [(0, 0)], CPU), 1, 1, torch.float32, 64)
    assert sum(len(bucket.key_tokens) for bucket in plan.buckets) <= 4096 // 128 * (128 + 64)


@pytest.mark.parametrize("heads", [(2, 2, 2), (2, 1, 1)])
def test_long_segments_recompute_their_probabilities(heads):
    cases.check_attention("cpu", [300, 400, 20], [(0, 0), (0, 300), (0, 300)], heads=heads)


def test_blocks_of_one_size_share_a_product_until_it_outgrows_the_cache():
    lengths, prefixes = [20] + [100, 97, 105] * 9, [(0, 0)] + [(0, 20)] * 27
    plan = plan_blocks(Segments.build(lengths, prefixes, CPU), 2, 3, torch.float32)
    assert [bucket.matrices // 2 for bucket in plan.buckets] == [1, 12, 12, 3]
    cases.check_attention("cpu", lengths, prefixes)


@pytest.mark.parametrize("pack", [*cases.PACKS.values(), ([512], [(0, 0)])])
def test_the_padded_layout_for_cudnn_changes_nothing(pack, monkeypatch):
    monkeypatch.setattr(cases, "packed_attention", lambda *args, scale, **_: attention._square(*args, scale))
    cases.check_attention("cudnn", *pack, heads=(2, 1, 1))


def test_cudnn_gets_long_sequences_in_few_sizes():
    assert attention._cudnn_pays(Segments.build([16384], [(0, 0)], CPU))
    assert attention._cudnn_pays(Segments.build(*selfcheck._LONG_PACK, CPU))
    assert not attention._cudnn_pays(Segments.build([512] * 32, [(0, 0)] * 32, CPU))
    assert not attention._cudnn_pays(Segments.build([8000] + [100] * 8, [(0, 0)] + [(0, 8000)] * 8, CPU))
    assert len({attention._padded(length) for length in range(1, 32769)}) == 32


@pytest.mark.parametrize(
    ("size", "window", "path"),
    [(128, None, "_square"), (128, 16384, "_square"), (128, 1024, "_flash"), (256, None, "_flash")],
)
def test_cudnn_leaves_windows_and_large_heads_to_flash_attention(size, window, path, monkeypatch):
    for name in ("_square", "_flash"):
        monkeypatch.setattr(attention, name, lambda *_, name=name: name)
    x, segments = torch.empty(16384, 1, size), Segments.build([16384], [(0, 0)], CPU)
    assert attention.packed_attention(x, x, x, segments, scale=1.0, backend="cudnn", window=window) == path


def test_gathered_keys_put_the_prefix_first():
    segments = Segments.build([2, 1, 2], [(0, 0), (0, 2), (0, 2)], CPU)
    assert segments.key_index.tolist() == [0, 1, 0, 1, 2, 0, 1, 3, 4]
    assert [offsets.tolist() for offsets in segments.offsets] == [[0, 2, 3, 5], [0, 2, 5, 9]]
    assert Segments.build([2, 1], [(0, 0), (2, 0)], CPU).key_index is None


def test_a_prefix_brings_its_own_prefix():
    segments = Segments.build([2, 1, 1, 1], [(0, 0), (0, 2), (0, 2), (3, 1)], CPU)
    assert segments.key_index.tolist() == [0, 1, 0, 1, 2, 0, 1, 3, 0, 1, 3, 4]
    assert segments.offsets[1].tolist() == [0, 2, 5, 8, 12]


@pytest.mark.parametrize("pack", [([], []), ([3, 0], [(0, 0)] * 2), ([3], []), ([3, 1], [(0, 0), (2, 3)])])
def test_a_malformed_pack_is_refused(pack):
    with pytest.raises(ValueError, match="pack"):
        Segments.build(*pack, CPU)
