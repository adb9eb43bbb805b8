"""The trainer on a CUDA device, with the kernels that `auto` chooses there."""

import gc
import importlib.util
import math
from dataclasses import replace

import pytest
import torch

from prime_megatron.backend import layer_check
from prime_megatron.backend.checkpointing import load_learner, save_learner
from prime_megatron.backend.gathering import gather_tensors
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import start_runtime
from prime_megatron.config import load_config
from prime_megatron.credit.implicit import Implicit
from prime_megatron.credit.roles import Role
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.settings.run import OffloadConfig
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import RlTrainer, open_trainer
from prime_megatron.workers.engine_gap import MAX_LOGPROB_GAP
from prime_megatron.workers.offloader import Offloader
from tests.tiny import save_tiny
from tests.toy import make_toy, pure, read_metrics, read_weights, train_toy

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 256, "intermediate_size": 384, "spread": 0.05}  # heads of 64
DTYPES = ["bfloat16", "float32"]
EVERYTHING_OFFLOADED = [f"offload.{key}=true" for key in OffloadConfig.model_fields]
needs_transformer_engine = pytest.mark.skipif(
    importlib.util.find_spec("transformer_engine") is None, reason="needs TransformerEngine"
)
needs_apex = pytest.mark.skipif(importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is None, reason="needs Apex")


def runtime_for(dtype, recompute=False, **kernels):
    model = {"path": "unused", "dtype": dtype, "recompute_activations": recompute}
    config = load_config({"run": {"dir": "unused"}, "model": model, "kernels": kernels})
    return start_runtime(config.parallel, config.model, config.kernels)


def learner_for(folder, runtime):
    return Learner(Model(folder, runtime, trainable=True), OptimizerConfig())


def random_rows(lengths=(70, 0, 300, 45, 129)):
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(103, (length,), generator=generator) for length in (33, 5, *lengths)]
    sequences = Sequences([prompt.tolist() for prompt in tokens[:2]], [0, 0, 0, 1, 1][: len(lengths)], tokens[2:])
    count = sequences.output_offsets[-1]
    return sequences, torch.randint(103, (count,), generator=generator), torch.randn(count, generator=generator).cuda()


def ours(learner, sequences, targets, weights, max_tokens=400):
    outputs = learner.backward(
        sequences, Budget(max_tokens), NextTokens(targets, 0.8), lambda values, pack: values[:, 0] @ weights[pack.slots]
    )
    model = learner.model
    gradients = gather_tensors(model.shards, model.specs, model.architecture, model.mesh, lambda p: p.main_grad)
    return outputs[:, 0].cuda(), {name: gradient.clone() for name, gradient in gradients}


def hugging_face(model, sequences, targets, weights):
    model.zero_grad()
    logits = []
    for prompt, body in zip((sequences.prompts[at] for at in sequences.prompt_of), sequences.bodies, strict=True):
        logits.append(model(torch.tensor([prompt + body.tolist()]).cuda()).logits[0, len(prompt) - 1 :].float())
    log_probs = (torch.cat(logits) / 0.8).log_softmax(1).gather(1, targets.cuda()[:, None])[:, 0]
    (log_probs @ weights).backward()
    return log_probs.detach(), {name: parameter.grad.float().clone() for name, parameter in model.named_parameters()}


def errors(result, exact):
    """Of the log-probs, and of the worst gradient."""
    assert result[1].keys() == exact[1].keys()
    worst = max(float((result[1][name] - value).norm() / value.norm()) for name, value in exact[1].items())
    return torch.tensor([float((result[0] - exact[0]).abs().mean()), worst])


def assert_matches_hugging_face(folder, runtime, rows, max_tokens=400, **options):
    """In bfloat16: about as close to the exact result as Hugging Face's own bfloat16 is."""
    reference = save_tiny(folder, **SHAPE | options).cuda()
    for parameter in reference.parameters():
        parameter.data = parameter.data.to(runtime.dtype).float()
    exact = hugging_face(reference, *rows)
    limits = torch.tensor([1e-5, 1e-4])
    if runtime.dtype == torch.bfloat16:
        for parameter in reference.parameters():  # not RoPE's frequencies
            parameter.data, parameter.grad = parameter.data.bfloat16(), None
        limits = 1.5 * errors(hugging_face(reference, *rows), exact)
    found = errors(ours(learner_for(folder, runtime), *rows, max_tokens), exact)
    assert (found <= limits).all(), (found, limits)


@pytest.fixture
def toy(tmp_path):
    return make_toy(tmp_path, **SHAPE | {"spread": 0.02})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("family", "tied", "recompute"), [("llama", 0, 0), ("qwen2", 1, 1), ("qwen3", 1, 0)])
def test_values_and_gradients_match_hugging_face(tmp_path, dtype, family, tied, recompute):
    runtime = runtime_for(dtype, bool(recompute), layers="local")
    assert runtime.mesh.device.type == "cuda" and runtime.kernels.log_probs == "triton"
    options = {"head_dim": 64} if family == "qwen3" else {}
    assert_matches_hugging_face(
        tmp_path, runtime, random_rows(), family=family, tie_word_embeddings=bool(tied), **options
    )


def test_a_head_size_that_the_attention_kernels_do_not_take(tmp_path):
    runtime = runtime_for("bfloat16", layers="local")
    assert_matches_hugging_face(tmp_path, runtime, random_rows(), family="qwen3", head_dim=20)


def test_long_responses_match_hugging_face(tmp_path):
    runtime, rows = runtime_for("bfloat16", layers="local"), random_rows((6000, 7000))
    assert_matches_hugging_face(tmp_path, runtime, rows, max_tokens=16384, max_position_embeddings=8192)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("algorithm", ["prime", "pure", "dapo"])
def test_a_whole_run_learns(toy, algorithm, dtype):
    settings = pure(toy) if algorithm == "pure" else [f"algorithm.name={algorithm}"]
    settings += [f"model.dtype={dtype}", "run.total_steps=6", "data.prompts_per_step=16", "rollout.n=8", "eval.n=32"]
    settings += ["algorithm.filter_truncated=false", "actor.lr=1e-4", "actor.adam_eps=1e-8", "reward_model.lr=1e-5"]
    settings += ["algorithm.reward_dpo_coef=1", "algorithm.process_reward_coef=0.1"]
    run = train_toy(toy, toy.parent / "run", *settings)
    before, *steps = read_metrics(run)
    assert steps[-1]["val/acc"] > before["val/acc"] + 0.15
    assert max(step["rollout/logprob_gap"] for step in steps) < MAX_LOGPROB_GAP[getattr(torch, dtype)] / 5
    assert all(math.isfinite(step["actor/grad_norm"]) and step["actor/grad_norm"] > 0 for step in steps)
    assert {tensor.dtype for tensor in read_weights(run / "model").values()} == {getattr(torch, dtype)}


@pytest.mark.parametrize("max_tokens", [64, 8192])
def test_q_is_exactly_zero_until_the_reward_model_has_learned(toy, monkeypatch, max_tokens):
    seen, log_ratios = [], Implicit.log_ratios
    monkeypatch.setattr(Implicit, "log_ratios", lambda *given: seen.append(log_ratios(*given)) or seen[-1])
    settings = ["model.dtype=bfloat16", "reward_model.update=after", f"actor.max_tokens_per_micro_batch={max_tokens}"]
    train_toy(toy, toy.parent / "run", *settings)
    assert [bool(q.any()) for q in seen] == [False, True]


def test_offloading_frees_the_device_and_brings_everything_back(tmp_path):
    save_tiny(tmp_path, **SHAPE)
    learner = learner_for(tmp_path, runtime_for("bfloat16"))
    ours(learner, *random_rows())
    learner.step(0.0, lr=1e-3)
    kept = [*learner.model.trunk.parameters(), *learner.optimizer_tensors]
    copies = [tensor.detach().cpu() for tensor in kept]
    gc.collect()
    busy = torch.cuda.memory_allocated()

    offloader = Offloader(OffloadConfig(**dict.fromkeys(OffloadConfig.model_fields, True)))
    offloader.add(
        Role("policy", "model.path", str(tmp_path), ParallelConfig(), offload_key="policy"), learner.model, learner
    )
    # bfloat16 weights; float32 gradients, master weights and two moments.
    assert busy - torch.cuda.memory_allocated() >= 18 * sum(spec.size for spec in learner.model.specs)
    litter = [torch.full_like(copy, torch.nan, device="cuda") for copy in copies]  # over the freed memory
    del litter
    offloader.load_for("policy_update", "policy")
    assert all(torch.equal(tensor.cpu(), copy) for tensor, copy in zip(kept, copies, strict=True))


def assert_same_run(run, other):
    assert read_metrics(run) == read_metrics(other)
    for name in ("model", "reward_model"):
        torch.testing.assert_close(read_weights(run / name), read_weights(other / name), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_offloading_changes_no_result(toy, dtype):
    settings = [f"model.dtype={dtype}", "run.total_steps=3"]
    resident = train_toy(toy, toy.parent / "resident", *settings, "offload.gradients=false")
    assert_same_run(train_toy(toy, toy.parent / "offloaded", *settings, *EVERYTHING_OFFLOADED), resident)


def test_nothing_but_the_engine_is_on_the_device_during_a_rollout(toy, monkeypatch):
    gc.collect()
    with open_trainer(Context(load_config(str(toy), ["model.dtype=bfloat16", *EVERYTHING_OFFLOADED]))) as trainer:
        trainer.step(1, 0, 3)
        trainer.context.offloader.load_for("rollout")
        gc.collect()
        idle, model_bytes = torch.cuda.memory_allocated(), 2 * sum(spec.size for spec in trainer.policy.model.specs)
        engine, taken = trainer.generation.engine, []
        submit = engine.submit
        monkeypatch.setattr(engine, "submit", lambda r: taken.append(torch.cuda.memory_allocated()) or submit(r))
        trainer.step(2, 16, 3)
        assert model_bytes <= taken[0] - idle < 1.5 * model_bytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_stopped_run_resumes_exactly(toy, monkeypatch, dtype):
    settings = [f"model.dtype={dtype}", "run.total_steps=4", *EVERYTHING_OFFLOADED]
    unbroken, run, step = train_toy(toy, toy.parent / "unbroken", *settings), toy.parent / "run", RlTrainer.step

    def step_then_stop(trainer, number, *rest):
        result = step(trainer, number, *rest)
        if number == 2:
            (run / "STOP").touch()
        return result

    monkeypatch.setattr(RlTrainer, "step", step_then_stop)
    assert read_metrics(train_toy(toy, run, *settings))[-1]["step"] == 2
    assert_same_run(train_toy(toy, run, *settings), unbroken)


def test_the_optimizer_matches_plain_adamw():
    """TransformerEngine's or Apex's FusedAdam where one is installed, and otherwise torch's fused one."""
    assert "matches" in layer_check.check_adam(runtime_for("bfloat16"))


@needs_transformer_engine
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_transformer_engine_layers_match_hugging_face(tmp_path, family):
    runtime = runtime_for("bfloat16", layers="transformer_engine")
    options = {"head_dim": 64} if family == "qwen3" else {}
    assert_matches_hugging_face(tmp_path, runtime, random_rows(), family=family, **options)


@needs_transformer_engine
@pytest.mark.parametrize("specs", [("transformer_engine", "local"), ("local", "transformer_engine")])
def test_weights_and_checkpoints_pass_between_the_layer_specs(tmp_path, specs):
    save_tiny(tmp_path / "model", family="qwen3", head_dim=64, **SHAPE)
    runtime = runtime_for("bfloat16")
    first, second = (
        learner_for(tmp_path / "model", replace(runtime, kernels=replace(runtime.kernels, layers=spec)))
        for spec in specs
    )
    rows = random_rows()
    ours(first, *rows)
    first.step(0.0, lr=1e-3)
    save_learner(first, tmp_path / "checkpoint")
    load_learner(second, tmp_path / "checkpoint")
    torch.testing.assert_close(dict(second.model.tensors()), dict(first.model.tensors()), rtol=0, atol=0)
    assert (errors(ours(second, *rows), ours(first, *rows)) < torch.tensor([0.02, 0.05])).all()


@needs_apex
@pytest.mark.parametrize("layers", ["local", pytest.param("transformer_engine", marks=needs_transformer_engine)])
def test_fused_gradient_accumulation_matches_the_plain_one(layers):
    runtime = runtime_for("bfloat16", layers=layers)
    assert runtime.kernels.gradient_accumulation_fusion
    assert "matches" in layer_check.check_accumulation(runtime)
