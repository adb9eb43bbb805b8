"""The Megatron model against Hugging Face's, in float32: log-probs, gradients, AdamW steps and the export."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

from prime_megatron.backend.gathering import gather_tensors
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget, Sequences
from prime_megatron.backend.startup import start_runtime
from prime_megatron.config import load_config
from prime_megatron.settings.optimizer import OptimizerConfig
from tests.gpu_paths.patches import small_buckets
from tests.ranks import on_ranks
from tests.tiny import tiny_model, tiny_tokenizer

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
GEMMA_ROPES = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_theta": 50.0}}
MODELS = {
    "llama": {"family": "llama", "tie_word_embeddings": True, "num_hidden_layers": 5},
    "mistral": {"family": "mistral", "num_hidden_layers": 3},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    "biases": {"num_attention_heads": 8, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "attention_bias": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16, "attention_bias": True},
    "llama3": {"head_dim": 16, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 256}},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "yarn": {"head_dim": 16, "rope_parameters": YARN},
    "yarn_tuned": {
        "rope_parameters": YARN | {"beta_fast": 16, "beta_slow": 2, "attention_factor": 1.3, "truncate": False}
    },
    "qwen3_moe": {"family": "qwen3_moe", "norm_topk_prob": True, "num_hidden_layers": 3, "tie_word_embeddings": True},
    "unnormalised_experts": {"family": "qwen3_moe", "num_experts_per_tok": 3, "moe_intermediate_size": 20},
    "one_expert_a_token": {"family": "qwen3_moe", "num_experts_per_tok": 1},
    "mixtral": {"family": "mixtral"},
    "window": {"family": "mistral", "sliding_window": 4},
    "one_window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "smollm3": {"family": "smollm3", "rope_parameters": YARN},
    "gemma3": {"family": "gemma3", "tie_word_embeddings": True, "rope_parameters": GEMMA_ROPES},
    "gemma3_text": {"family": "gemma3_text", "attention_bias": True, "num_hidden_layers": 3},
    "qwen3_5": {"family": "qwen3_5", "tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3_5_moe": {"family": "qwen3_5_moe"},
    "one_kv_head": {"family": "qwen2", "num_key_value_heads": 1},
    "three_kv_heads": {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
}
TEMPERATURE = 0.7
OPTIMIZER = OptimizerConfig(lr=1e-2, weight_decay=0.1, adam_eps=1e-3, grad_clip=0.5)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, options in MODELS.items():
        tiny_model(**options).save_pretrained(folder / name, max_shard_size="40KB" if name == "mistral" else "1GB")
        tiny_tokenizer().save_pretrained(folder / name)
    return folder


def runtime_for(recompute=False, share=True, overlap=False, **parallel):
    values = {"run": {"dir": "."}, "model": {"path": ".", "dtype": "float32"}, "parallel": parallel}
    config = load_config(values)
    runtime = start_runtime(config.parallel, config.model, config.kernels)
    kernels = dataclasses.replace(runtime.kernels, overlap_collectives=overlap)
    return dataclasses.replace(runtime, kernels=kernels, recompute_activations=recompute, share_prompts=share)


def some_rows(prompt_length=5, lengths=((1, 9, 4), (6, 1), (3,))):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(103, (prompt_length + g,), generator=generator).tolist() for g in range(len(lengths))]
    prompts = [prompts[0][:3] + prompt[3:] for prompt in prompts]  # a system prompt
    prompt_of = [g for g, group in enumerate(lengths) for _ in group]
    responses = [torch.randint(103, (length,), generator=generator) for group in lengths for length in group]
    return Sequences(prompts, prompt_of, [response[:-1] for response in responses]), responses


def plain_outputs(hf, sequences, responses):
    outputs = []
    for prompt, response in zip(sequences.prompt_of, responses, strict=True):
        ids = torch.cat([torch.tensor(sequences.prompts[prompt]), response[:-1]])
        log_probs = (hf(ids[None]).logits[0, -len(response) :] / TEMPERATURE).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        outputs.append(torch.stack([log_probs[torch.arange(len(response)), response], entropy], 1))
    return torch.cat(outputs)


def assert_near(actual, expected, tolerance, what):
    error = (actual.cpu() - expected).norm() / expected.norm().clamp(min=1e-3)
    assert error < tolerance, f"{what}: {error}"


def hf_gradient(hf, name):
    """transformers holds a layer's experts stacked, and Mixtral's under other names than its files do."""
    name = name.replace("block_sparse_moe", "mlp")
    if hasattr(hf.model, "language_model"):
        name = name.replace("model.", "model.language_model.", 1)
    if not (found := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)\.weight", name)):
        return hf.get_parameter(name).grad
    module, expert, part = found.groups()
    if part in ("down_proj", "w2"):
        return hf.get_parameter(f"{module}.down_proj").grad[int(expert)]
    return hf.get_parameter(f"{module}.gate_up_proj").grad[int(expert)].chunk(2)[part in ("up_proj", "w3")]


def gradients(learner):
    """Whole, by name. A rank has only its own range of the sum."""
    model, whole = learner.model, {}
    for parameter in dict.fromkeys(shard.parameter for shard in model.shards):
        whole[parameter] = torch.zeros_like(parameter.main_grad)
        if owned := learner.owned.get(parameter):
            whole[parameter].view(-1)[owned.span] = parameter.main_grad.view(-1)[owned.span]
        dist.all_reduce(whole[parameter], group=model.mesh.replicas_of(parameter))
    return dict(gather_tensors(model.shards, model.specs, model.architecture, model.mesh, whole.get))


def check_parity(folder, runtime, max_tokens=16, rows=None):
    sequences, responses = rows or some_rows()
    wanted = NextTokens(torch.cat(responses), TEMPERATURE, "gradient")
    weights = torch.randn(len(wanted.targets), 2, generator=torch.Generator().manual_seed(1)) / 4
    hf = transformers.AutoModelForCausalLM.from_pretrained(folder)
    start = {name: parameter.detach().clone() for name, parameter in hf.named_parameters()}
    groups = [
        {"params": [p for p in hf.parameters() if (p.ndim > 1) == decay], "weight_decay": 0.1 * decay}
        for decay in (True, False)
    ]
    adam = torch.optim.AdamW(groups, lr=OPTIMIZER.lr, eps=OPTIMIZER.adam_eps)
    model = Model(folder, runtime, trainable=True)
    learner = Learner(model, OPTIMIZER)

    def update():
        expected = plain_outputs(hf, sequences, responses)
        adam.zero_grad()
        (expected * weights).sum().backward()
        outputs = learner.backward(
            sequences, Budget(max_tokens), wanted, lambda out, pack: (out * weights[pack.slots].to(out.device)).sum()
        )
        torch.testing.assert_close(outputs, expected.detach(), atol=1e-4, rtol=0)
        for name, gradient in gradients(learner).items():
            assert_near(gradient, hf_gradient(hf, name), 2e-3 if "k_proj.bias" in name else 2e-4, name)
        norm = torch.nn.utils.clip_grad_norm_(hf.parameters(), OPTIMIZER.grad_clip)
        assert norm > OPTIMIZER.grad_clip
        assert learner.step(0.0, OPTIMIZER.lr) == pytest.approx(norm.item(), rel=1e-4)
        adam.step()

    with learner.updating():
        update()
        update()

    model.export(folder.with_name("exported"))
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder.with_name("exported"))
    assert exported.lm_head.weight.shape[0] == 103
    for name, parameter in hf.named_parameters():
        assert_near(exported.get_parameter(name) - start[name], parameter - start[name], 2e-3, name)
    after = model.infer(sequences, Budget(1000), dataclasses.replace(wanted, entropy="value"))
    torch.testing.assert_close(after, plain_outputs(exported, sequences, responses).detach(), atol=1e-4, rtol=0)
    runtime.mesh.barrier()


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("llama3", "linear", "yarn_tuned")])
def test_one_rank(models, name):
    check_parity(models / name, runtime_for())


@pytest.mark.parametrize("options", [{"recompute": True}, {"recompute": "selective"}, {"share": False}])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "biases", "attention_bias", "gemma3_text"])
def test_recomputation_and_unshared_prompts(models, name, options):
    check_parity(models / name, runtime_for(**options), max_tokens=1000)


@pytest.mark.parametrize("name", ["llama3", "linear", "yarn", "yarn_tuned"])
def test_rope_scaling_at_2048_tokens(models, name):
    sequences, responses = some_rows(2028, ((20, 3),))
    outputs = Model(models / name, runtime_for(), trainable=False).infer(
        sequences, Budget(4096), NextTokens(torch.cat(responses), TEMPERATURE, "value")
    )
    expected = plain_outputs(transformers.AutoModelForCausalLM.from_pretrained(models / name), sequences, responses)
    torch.testing.assert_close(outputs, expected.detach(), atol=1e-4, rtol=0)


def two_ranks(models):
    models = Path(models)
    runtime = runtime_for(tensor=2)
    for name in ("llama", "qwen2", "qwen3", "biases", "gemma3"):
        check_parity(models / name, runtime)
    runtime = runtime_for(tensor=2, sequence=False, recompute=True)
    for name in ("qwen3", "biases", "gemma3_text"):
        check_parity(models / name, runtime)
    runtime = runtime_for(pipeline=2)
    for name in ("llama", "mistral"):  # 3 + 2 layers, tied; 2 + 1 layers, untied
        check_parity(models / name, runtime)
    runtime = runtime_for()
    check_parity(models / "qwen2", runtime)
    check_parity(models / "qwen2", runtime, rows=some_rows(lengths=((7,),)))  # fewer responses than ranks
    check_parity(models / "mixtral", runtime, rows=some_rows(lengths=((7,),)))

    for name in ("qwen3", "one_kv_head", "three_kv_heads", "gemma3"):
        check_parity(models / name, runtime_for(context=2, recompute=name == "qwen3"))
    check_parity(models / "qwen2", runtime_for(context=2), rows=some_rows(9, ((1,),)))  # a rank without outputs
    for layout in ({"expert": 2}, {"tensor": 2}, {"tensor": 2, "expert": 2}, {"pipeline": 2}):
        for name in ("qwen3_moe", "mixtral"):
            check_parity(models / name, runtime_for(**layout, recompute=name == "mixtral"))
    check_parity(models / "unnormalised_experts", runtime_for(context=2, expert=2))
    # Ranks with different numbers of packs, and one with none.
    for lengths in (((20,), (2,), (3,), (2,)), ((7,),)):
        check_parity(models / "qwen3_moe", runtime_for(expert=2), max_tokens=8, rows=some_rows(lengths=lengths))
    check_parity(models / "qwen2", runtime_for(expert=2))  # a dense model beside one with experts

    small_buckets()
    check_parity(models / "llama", runtime_for(overlap=True), max_tokens=8)
    check_parity(models / "qwen2", runtime_for(overlap=True, recompute=True), rows=some_rows(lengths=((7,),)))
    check_parity(models / "qwen3_moe", runtime_for(overlap=True, expert=2, recompute="selective"), max_tokens=8)


def four_ranks(models):
    models = Path(models)
    small_buckets()
    check_parity(models / "llama", runtime_for(tensor=2, pipeline=2, recompute=True))
    check_parity(models / "llama", runtime_for(pipeline=4))
    check_parity(models / "attention_bias", runtime_for(tensor=4))  # two ranks hold only vocabulary padding
    check_parity(models / "qwen3", runtime_for(tensor=2), rows=some_rows(lengths=((7,),)))
    check_parity(models / "biases", runtime_for(overlap=True, tensor=2, recompute="selective"), max_tokens=8)
    check_parity(models / "llama", runtime_for(overlap=True, pipeline=2), max_tokens=8)  # tied embeddings
    check_parity(models / "qwen3", runtime_for(pipeline=2), rows=some_rows(lengths=((7,),)))
    for layout in ({"context": 4}, {"context": 2, "tensor": 2}, {"context": 2, "pipeline": 2}):
        check_parity(models / "qwen3", runtime_for(**layout))
    check_parity(models / "biases", runtime_for(context=2, tensor=2, sequence=False))
    for layout in ({}, {"pipeline": 2}, {"tensor": 2, "context": 2}):
        check_parity(models / "qwen3_moe", runtime_for(expert=2, **layout))
    check_parity(models / "mixtral", runtime_for(expert=4, tensor=2))


@pytest.mark.parametrize(("ranks", "function"), [(2, two_ranks), (4, four_ranks)])
@pytest.mark.slow
def test_several_ranks(models, ranks, function):
    on_ranks(ranks, function, models)
