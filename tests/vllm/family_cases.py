"""Run by test_families.py. vLLM starts once in a process, so each case is a fork of one that has done the imports.

Usage: family_cases.py FOLDER FAMILY:CASE...
"""

import gc
import json
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import transformers

from prime_megatron import cli
from prime_megatron.distributed.world import join_world
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.interface import Request, Sampling
from prime_megatron.rollout.engines.vllm import startup
from prime_megatron.rollout.engines.vllm.engine import VllmEngine
from prime_megatron.settings.rollout import RolloutConfig
from tests.rollout.test_embedded_families import weights
from tests.tiny import save_tiny
from tests.toy import make_toy, read_metrics

SIZES = {"hidden_size": 64, "head_dim": 32}
# The CPU kernel takes no small heads. Few states and many keys keep a block below the prompt.
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2, "head_dim": 128}
DELTA_NET |= {"linear_num_key_heads": 1, "num_key_value_heads": 4}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 1024}
MODELS = {
    "mistral": {"sliding_window": 40},
    "smollm3": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "gemma3": {"tie_word_embeddings": True},
    "qwen3_5": {"tie_word_embeddings": True} | DELTA_NET,
    # Every token takes all experts, so that rounding cannot change a choice.
    "qwen3_5_moe": {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 4} | DELTA_NET,
}
PROMPT = [3 + 7 * index % 9 for index in range(150)]  # more than a block, so the prefix cache is in play


def dtype_of(family):
    """vLLM's Gated DeltaNet for the CPU takes only bfloat16."""
    return torch.bfloat16 if family.startswith("qwen3_5") else torch.float32


def tolerance_of(family):
    return 0.03 if dtype_of(family) == torch.bfloat16 else 1e-4


@torch.no_grad()
def gap(model, token_ids, log_probs):
    # Not the model's `__call__`, which vLLM replaces in the classes of transformers that it runs.
    hidden = model.model.forward(torch.tensor([PROMPT + token_ids])).last_hidden_state
    logits = model.lm_head(hidden[0, len(PROMPT) - 1 : -1])
    return (logits.log_softmax(-1)[range(len(token_ids)), token_ids] - torch.tensor(log_probs)).abs().mean()


def cache_prefixes_as_on_a_gpu():
    """After a piece of a prompt vLLM winds the request's generator back, which one on the CPU does not offer."""

    class Generator(torch.Generator):
        def get_offset(self):
            return 4

        def set_offset(self, _):
            pass

    torch.Generator, options = Generator, startup._cpu_options
    startup._cpu_options = lambda *given: options(*given) | {"enable_prefix_caching": True}


def follows_new_weights(folder, family):
    model = save_tiny(folder, family=family, **SIZES | MODELS[family])
    tolerance = 0.1 if dtype_of(family) == torch.bfloat16 else 1e-4  # these weights are larger than a toy's
    join_world()
    cache_prefixes_as_on_a_gpu()

    def start(dtype):
        config = RolloutConfig(max_sequences=4)
        return VllmEngine(folder, Architecture.from_folder(folder), config, dtype=dtype, max_length=256, seed=1)

    def largest_gap():
        engine.submit(Request(0, PROMPT, [1, 2], Sampling(24, frozenset())))
        responses = next(filter(None, (engine.advance() for _ in range(5))))[0]
        return max(gap(model, each.token_ids, each.log_probs) for each in responses)

    def perturb():
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape)

    if family == "qwen3_5":
        with pytest.raises(UserError, match="DeltaNet layers only in bfloat16"):
            start(torch.float32)
    torch.manual_seed(0)
    engine = start(dtype_of(family))
    (names,) = engine._vllm.apply_model(lambda inner: [name for name, _ in inner.named_parameters()])
    assert not [name for name in names if "vis" in name]
    engine.wake(weights(model))
    assert largest_gap() < tolerance
    perturb()
    assert largest_gap() > 5 * tolerance

    with pytest.MonkeyPatch.context() as patch:  # this proves that the prefix cache has the old keys and states
        patch.setattr(engine._vllm, "reset_prefix_cache", lambda: True)
        engine.wake(weights(model))
        assert largest_gap() > tolerance
    engine.wake(weights(model))
    assert largest_gap() < tolerance

    perturb()
    engine.sleep()  # which keeps the weights on a CPU
    engine._vllm.apply_model(lambda inner: [each.data.fill_(torch.nan) for each in inner.parameters()])
    engine.wake(weights(model))
    assert largest_gap() < tolerance

    cost, block = engine._running.cost, engine._running._scheduler.block_size
    engine.submit(Request(1, PROMPT, [1], Sampling(100, frozenset())))
    engine.advance()
    pool = engine._running._scheduler.kv_cache_manager.block_pool
    used = (pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()) * block
    assert abs(used - cost.at(len(PROMPT) + 32)) <= 2 * block


def trains(folder, family):
    config = make_toy(folder.with_name(f"{family}-toy"), family=family, **SIZES | MODELS[family])
    settings = ["rollout.engine=vllm", "algorithm.name=grpo", "actor={lr: 0.01, adam_eps: 1e-8}", "data.val_files=[]"]
    assert not cli.main(["train", str(config), *settings, f"model.dtype={str(dtype_of(family)).split('.')[1]}"])
    first, second = (record for record in read_metrics(config.with_name("run")) if record["step"])
    assert first["actor/grad_norm"] > 0
    assert max(first["rollout/logprob_gap"], second["rollout/logprob_gap"]) < tolerance_of(family)


def serves_the_export(folder, family):
    """As a user would serve it, without our overrides. It needs `trains` before it."""
    from vllm import LLM, SamplingParams

    export = folder.with_name(f"{family}-toy") / "run/model"
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    on_a_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 24, "block_size": 32, "dtype": dtype_of(family)}
    text_only = {"skip_tokenizer_init": True, "language_model_only": Architecture.from_folder(export).has_vision}
    server = LLM(str(export), max_model_len=256, distributed_executor_backend="uni", **on_a_cpu, **text_only)
    parameters = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=0, detokenize=False)
    (output,) = server.generate({"prompt_token_ids": PROMPT}, parameters, use_tqdm=False)[0].outputs
    log_probs = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
    assert gap(model, list(output.token_ids), log_probs) < tolerance_of(family)


def import_models():
    """Import vLLM's classes once. It would otherwise inspect each of them in a process of its own."""
    from vllm import ModelRegistry

    # Its files for vision models import torchvision, of which PyPI has no build for the CPU. No case has an image.
    parts = ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional")
    sys.modules |= {f"torchvision{part}": MagicMock() for part in parts}
    for prefix in ("Gemma3", "Qwen3_5", "Qwen3_5Moe"):
        for name in (f"{prefix}ForCausalLM", f"{prefix}ForConditionalGeneration"):
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    for name in ("MistralForCausalLM", "SmolLM3ForCausalLM"):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    for part in parts:
        del sys.modules[f"torchvision{part}"]


def main(root, *cases):
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    torch.cpu._is_avx512_bf16_supported = lambda: False  # the lane's operators are compiled for AVX2
    for name in ("prime_megatron.trainer.rl", "vllm.entrypoints.llm", "vllm.v1.worker.gpu_model_runner"):
        import_module(name)
    transformers.utils.is_torchvision_available()  # it remembers the answer
    import_models()
    gc.freeze()  # or each fork's first collection copies every page
    failures = {}
    for case in cases:
        family, name = case.split(":")
        report = Path(root, "failure")
        report.write_text("the process ended without a word")
        if not (pid := os.fork()):
            try:
                globals()[name](Path(root, family), family)
            finally:
                report.write_text(traceback.format_exc() if sys.exc_info()[0] else "")
                os._exit(0)
        os.waitpid(pid, 0)
        failures[case] = report.read_text()
    Path(root, "failures.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
