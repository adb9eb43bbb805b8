import pytest
import torch

from prime_megatron.backend.learner import learning_rate
from prime_megatron.backend.offload import Offloadable
from prime_megatron.settings.optimizer import OptimizerConfig


def test_warm_up_then_constant():
    config = OptimizerConfig(lr=1.0, warmup_steps=4)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == [0.25, 0.5, 0.75, 1, 1, 1]


def test_warm_up_then_cosine_towards_the_floor():
    config = OptimizerConfig(lr=2.0, warmup_steps=2, lr_schedule="cosine", min_lr_ratio=0.5)
    rates = [learning_rate(config, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx([1, 2, 2, 1.85355, 1.5, 1.14645], abs=1e-5)


def test_offloading_releases_the_storage_and_views_come_back():
    buffer = torch.arange(8.0)
    view = buffer[2:6].view(2, 2)
    part = Offloadable([buffer, view])
    for offset in (0, 10):
        part.release()
        assert view.untyped_storage().nbytes() == 0
        part.restore()
        assert view.flatten().tolist() == [2 + offset, 3 + offset, 4 + offset, 5 + offset]
        buffer += 10
