"""The critic's adapter on models whose layers differ: what it learns is what its export computes."""

import pytest
import torch

from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model
from prime_megatron.backend.packing import Budget
from prime_megatron.backend.value_adapter import ValueAdapter
from prime_megatron.models.tensors import Adapter
from tests.backend.test_parity import OPTIMIZER, runtime_for, some_rows
from tests.tiny import save_tiny


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_the_export_gives_the_trained_values(tmp_path, family):
    save_tiny(tmp_path / "model", family=family)
    (sequences, _), runtime = some_rows(), runtime_for()
    base = Model(tmp_path / "model", runtime, trainable=False)
    critic = ValueAdapter(base, Adapter(4, 12.0, str(tmp_path / "model")), "critic")
    learner = Learner(critic, OPTIMIZER)
    for _ in range(2):  # the adapter gets a gradient once the head has left 0
        learner.backward(sequences, Budget(64), None, lambda values, _: (values[:, 1] - 1).square().sum())
        learner.step(0.0, OPTIMIZER.lr)
    assert all(shard.read(shard.parameter).any() for shard in critic.shards)
    critic.export(tmp_path / "exported")
    exported = Model(tmp_path / "exported", runtime, trainable=False, classify=True)
    torch.testing.assert_close(exported.infer(sequences, Budget(64)), critic.infer(sequences, Budget(64)))
