import pytest
import torch

from prime_megatron.errors import RunError
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.selfcheck import check_kernels
from tests.kernels import cases

CPU = torch.device("cpu")
TUNED = Kernels(attention="cpu", log_probs="cpu", elementwise="cpu")


def test_twins_need_no_check():
    assert check_kernels(Kernels(), CPU, torch.float32) == []


@cases.DTYPES
def test_sound_kernels_pass_and_leave_the_random_state_alone(dtype):
    state = torch.get_rng_state()
    with torch.no_grad():
        lines = check_kernels(TUNED, CPU, dtype)
    assert [line.partition("=")[0] for line in lines] == [
        "kernels.attention",
        "kernels.log_probs",
        "kernels.elementwise",
    ]
    assert torch.equal(torch.get_rng_state(), state)


@cases.DTYPES
@pytest.mark.parametrize(
    ("target", "fault", "key"),
    [
        ("attention._probabilities", lambda q, k, _, scale: (q @ k.mT * scale).softmax(-1), "attention"),
        ("softmax.differentiate", lambda logits, *_: logits.zero_(), "log_probs"),
        ("elementwise.glu_backward", lambda x, *_: x * torch.nan, "elementwise"),
    ],
)
def test_a_wrong_value_or_gradient_names_the_switch(target, fault, key, dtype, monkeypatch):
    monkeypatch.setattr(f"prime_megatron.kernels.cpu.{target}", fault)
    with pytest.raises(RunError, match=f"differs from its torch reference .* Set kernels.{key}=torch"):
        check_kernels(TUNED, CPU, dtype)


def test_a_kernel_that_cannot_run_names_the_switch():
    with pytest.raises(RunError, match=r"does not run here (?s:.*) Set kernels\.attention=torch"):
        check_kernels(Kernels(attention="flash"), CPU, torch.bfloat16)
