import pytest
import torch

from prime_megatron.errors import RunError
from prime_megatron.kernels.min_form import step_scores
from prime_megatron.kernels.transformer_engine.min_form import softmax_inputs
from tests.kernels import cases


def test_the_twin_takes_16_bit_logits_ties_and_empty_rows():
    cases.check_step_scores("torch", dtype=torch.bfloat16)


@pytest.mark.parametrize("temperature", [0.1, 1e-7])
def test_transformer_engine_is_given_fp16_inputs_whose_softmax_is_the_weighting(temperature):
    logits, is_step = (x[1:] for x in cases.step_logits())
    scores = step_scores(logits, is_step, None, backend="torch")
    gaps, masked = softmax_inputs(scores, is_step, temperature)
    assert gaps.dtype == torch.float16 and all(side % 8 == 0 for side in gaps.shape)
    weights = gaps.float().masked_fill(masked, -10_000).softmax(-1)[~masked]
    expected = step_scores(logits, is_step, temperature, backend="torch")[is_step]
    torch.testing.assert_close(scores[is_step] * weights, expected, atol=1e-4, rtol=1e-3)


def test_more_steps_than_transformer_engine_takes_are_refused():
    with pytest.raises(RunError, match=r"kernels\.step_weights"):
        softmax_inputs(torch.zeros(1, 16385), torch.ones(1, 16385, dtype=torch.bool), 0.1)
