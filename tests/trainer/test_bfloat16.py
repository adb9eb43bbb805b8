"""Whole updates in bfloat16 on the kernels that `auto` takes on a CPU, against the torch references."""

import pytest
import torch

from tests.jobs import train
from tests.toy import make_toy, read_metrics, read_weights

# Adam's epsilon is so large that the change of the weights is in proportion to the gradient.
COMMON = ["algorithm.name=grpo", "model.dtype=bfloat16", "run.total_steps=1", "data.val_files=[]"]
COMMON += ["actor={max_tokens_per_micro_batch: 80, lr: 20, adam_eps: 10, weight_decay: 0}"]
OFFLOADED = ["offload={policy: true, optimizer: true}"]
REFERENCES = ["kernels={elementwise: torch, log_probs: torch, attention: torch}"]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, OFFLOADED),
        pytest.param(4, ["parallel={tensor: 2, pipeline: 2}"], marks=pytest.mark.slow),
    ],
    ids=["offloaded", "tp2pp2"],
)
def test_an_update_of_several_packs_equals_the_references(tmp_path, ranks, layout):
    toy = make_toy(tmp_path, tie_word_embeddings=True)
    assert "elementwise cpu" in train(toy, tmp_path / "fused", *COMMON, *layout, ranks=ranks).wait().text
    train(toy, tmp_path / "plain", *COMMON, *layout, *REFERENCES, ranks=ranks).wait()
    (ours,), (theirs,) = (read_metrics(tmp_path / run) for run in ("fused", "plain"))
    for name in ("actor/grad_norm", "actor/entropy"):
        assert ours[name] == pytest.approx(theirs[name], rel=0.02)
    start, fused, plain = (read_weights(tmp_path / folder) for folder in ("model", "fused/model", "plain/model"))
    changes = {name: plain[name].float() - start[name].bfloat16().float() for name in start}
    assert all(change.any() for change in changes.values())
    for name, change in changes.items():
        assert torch.dist(fused[name].float(), plain[name].float()) < 0.25 * change.norm(), name
