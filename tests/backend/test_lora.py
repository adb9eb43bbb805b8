"""Two adapters on one base, against PEFT: log-probs, gradients, AdamW steps and both exports."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

from prime_megatron.backend.learner import Learner
from prime_megatron.backend.lora import LoraModel
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget
from prime_megatron.models.tensors import Adapter
from tests.backend.test_parity import (
    MODELS,
    OPTIMIZER,
    TEMPERATURE,
    assert_near,
    gradients,
    plain_outputs,
    runtime_for,
    some_rows,
)
from tests.ranks import on_ranks
from tests.tiny import save_tiny

KINDS = {name: MODELS[name] for name in ("llama", "qwen3", "biases", "qwen3_moe")}
KINDS |= {family: {"family": family} for family in ("gemma3", "qwen3_5", "qwen3_5_moe_text")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, options in KINDS.items():
        save_tiny(folder / name, **options)
    return folder


def load(folder):
    """Load a model as the class that its files name, which for a vision checkpoint includes the tower."""
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(
        folder
    )


def with_peft(folder, exported):
    return peft.PeftModel.from_pretrained(load(folder), exported / "adapter", is_trainable=True)


def check_lora(folder, runtime):
    (sequences, responses), exported = some_rows(), folder.with_name("exported")
    wanted = NextTokens(torch.cat(responses), TEMPERATURE, "gradient")
    weights = torch.randn(len(wanted.targets), 2, generator=torch.Generator().manual_seed(1)) / 4
    base = Model(folder, runtime, trainable=False)
    before, pairs = base.infer(sequences, Budget(16), wanted), []
    for seed in ("policy", "reward_model"):
        model = LoraModel(base, Adapter(4, 12.0, str(folder)), seed)
        assert torch.equal(model.infer(sequences, Budget(16), wanted), before)
        model.export(exported)
        hf = with_peft(folder, exported)
        trained = [parameter for parameter in hf.parameters() if parameter.requires_grad]
        assert len(trained) == len(model.specs)
        adam = torch.optim.AdamW(trained, lr=OPTIMIZER.lr, eps=OPTIMIZER.adam_eps, weight_decay=0.1)
        pairs.append((Learner(model, OPTIMIZER), hf, adam))
        runtime.mesh.barrier()

    for learner, hf, adam in pairs * 2:  # in turns; A gets a gradient once B has left 0
        expected = plain_outputs(hf, sequences, responses)
        adam.zero_grad()
        (expected * weights).sum().backward()
        outputs = learner.backward(sequences, Budget(16), wanted, lambda out, pack: (out * weights[pack.slots]).sum())
        torch.testing.assert_close(outputs, expected.detach(), atol=1e-4, rtol=0)
        for name, gradient in gradients(learner).items():
            inner = name.replace("model.", "model.language_model.", 1) if base.architecture.has_vision else name
            theirs = hf.get_parameter(f"base_model.model.{inner.removesuffix('weight')}default.weight")
            assert_near(gradient, theirs.grad, 5e-4, name)
        norm = torch.nn.utils.clip_grad_norm_(hf.parameters(), OPTIMIZER.grad_clip)
        assert learner.step(0.0, OPTIMIZER.lr) == pytest.approx(norm.item(), rel=1e-4)
        adam.step()

    assert torch.equal(base.infer(sequences, Budget(16), wanted), before)
    learner.model.export(exported)
    expected = plain_outputs(hf, sequences, responses).detach()
    assert (expected - before).abs().max() > 0.05
    for loaded in (with_peft(folder, exported), load(exported)):
        torch.testing.assert_close(plain_outputs(loaded, sequences, responses).detach(), expected, atol=2e-4, rtol=0)
    runtime.mesh.barrier()


@pytest.mark.parametrize("name", [name for name in KINDS if name != "qwen3_5_moe_text"])
def test_one_rank(models, name):
    check_lora(models / name, runtime_for(recompute=name == "qwen3"))


def two_ranks(models):
    models = Path(models)
    check_lora(models / "biases", runtime_for(tensor=2))
    check_lora(models / "biases", runtime_for(tensor=2, sequence=False))
    check_lora(models / "qwen3", runtime_for(tensor=2, recompute=True))
    check_lora(models / "llama", runtime_for(pipeline=2, recompute=True))  # tied
    check_lora(models / "qwen3", runtime_for(context=2))
    check_lora(models / "qwen3_moe", runtime_for(expert=2))
    check_lora(models / "qwen3_5", runtime_for(tensor=2, recompute=True))
    check_lora(models / "qwen3_5_moe_text", runtime_for(pipeline=2))


@pytest.mark.slow
def test_two_ranks(models):
    on_ranks(2, two_ranks, models)
