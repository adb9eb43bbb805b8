import pytest
import torch

from prime_megatron.kernels.delta_rule import causal_convolution, gated_delta_rule, scan_sequence
from prime_megatron.kernels.segments import Segments
from tests.kernels import cases

CPU = torch.device("cpu")


def random_inputs(tokens):
    q, k, v, gates = cases.normal(tokens, 2, 26).split([8, 8, 8, 2], -1)
    return q, k, v, -gates[..., 0].square() / 50, gates[..., 1].sigmoid()


@cases.DTYPES
@pytest.mark.parametrize("pack", cases.DELTA_PACKS)
@pytest.mark.parametrize("check", [cases.check_convolution, cases.check_delta_rule])
def test_a_pack_equals_each_sequence_token_by_token(check, pack, dtype):
    check("torch", *cases.DELTA_PACKS[pack], dtype=dtype)


@pytest.mark.parametrize("pack", cases.DELTA_PACKS)
def test_not_even_a_nan_leaks_into_another_sequence(pack):
    segments = Segments.build(*cases.DELTA_PACKS[pack], CPU)
    q, k, v, log_decay, beta = random_inputs(sum(segments.query_lengths))

    def layer(keys):
        keys = causal_convolution(keys.flatten(1), cases.normal(16, 4), segments, backend="torch").view_as(keys)
        return gated_delta_rule(q, keys, v, log_decay, beta, segments, backend="torch")

    before = layer(k)
    for *_, changed in segments.spans:
        after = layer(k.index_fill(0, torch.arange(changed.start, changed.stop), torch.nan))
        for spans in segments.spans:
            assert torch.equal(after[spans[-1]], before[spans[-1]]) == (changed not in spans)


def test_a_sequence_can_be_continued_from_its_state():
    inputs, empty = random_inputs(100), torch.zeros(2, 8, 8)
    first, state = scan_sequence(*(x[:70] for x in inputs), empty)
    second, state = scan_sequence(*(x[70:] for x in inputs), state)
    torch.testing.assert_close((torch.cat([first, second]), state), scan_sequence(*inputs, empty))


def test_a_decay_that_underflows_leaves_the_gradients_finite():
    q, k, v, log_decay, beta = random_inputs(70)
    segments = Segments.build([70], [(0, 0)], CPU)
    results = cases.with_gradients(
        lambda *inputs: gated_delta_rule(*inputs, segments, backend="torch"), q, k, v, log_decay - 200, beta
    )
    assert all(result.isfinite().all() for result in results)


def test_a_part_of_a_segment_cannot_be_continued():
    with pytest.raises(ValueError, match="only continue a whole segment"):
        gated_delta_rule(*random_inputs(6), Segments.build([4, 2], [(0, 0), (0, 3)], CPU), backend="torch")
