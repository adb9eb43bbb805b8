"""`plan` for models whose layers differ."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.plan.engines import cache_bytes, engine_memory
from prime_megatron.plan.work import attention_weights, mlp_weights, pass_flops
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.engines.interface import Request, Sampling
from prime_megatron.testing.random_model import SMALL_WINDOW, small_config
from tests.plan.test_plan import job_of, plan

FAMILIES = ["gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"]


def model_at(folder, family, **changes):
    (folder / "config.json").write_text(json.dumps(small_config(family) | changes))
    return [f"model.path={folder}", "parallel.tensor=1"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_work_counts_every_projection_once(family):
    shape = Architecture.from_config(small_config(family))
    projections = [spec for spec in tensor_specs(shape) if "_proj" in spec.name]
    assert attention_weights(shape) + mlp_weights(shape, shape.experts) == sum(spec.size for spec in projections)


def test_the_flops_of_a_delta_rule_are_those_of_its_recurrence(tmp_path):
    from prime_megatron.rollout.engines.embedded.recurrence import DeltaInputs, DeltaState, Recurrence

    job = job_of("prime_7b", *model_at(tmp_path, "qwen3_5_text"))
    shape, net = job.policy, job.policy.delta_net
    inputs = DeltaInputs(torch.ones(1, net.conv_width), *torch.ones(2, 1, net.value_heads))
    memory = torch.ones(1, net.value_heads, net.key_size, net.value_size)
    with FlopCounterMode(display=False) as counter:
        Recurrence(net, torch.ones(4, net.conv_width)).step(
            inputs, DeltaState(torch.ones(1, 3, net.conv_width), memory)
        )
    weights = attention_weights(shape) + mlp_weights(shape, 0) + shape.vocab_size * shape.hidden_size
    # The counter sees the two reads of the state, and not the write.
    assert pass_flops(job, job.models[0], 1, 0, trains=False) - 2 * weights == counter.get_total_flops() * 3 / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_embedded_engines_cache_is_as_planned(tmp_path, family):
    job = job_of("prime_7b", *model_at(tmp_path, family), engine="embedded")
    engine = EmbeddedEngine(job.policy, dtype=torch.bfloat16, device="cpu", max_sequences=4, replica=0, replicas=1)
    engine.wake((spec.name, torch.zeros(spec.shape)) for spec in tensor_specs(job.policy))
    engine.submit(Request(0, [1] * 40, [1], Sampling(20, frozenset())))
    engine.advance()
    for cache in (engine._batch._prompt_cache, engine._batch._response_cache):
        tensors = [*cache.layers, *(tensor for state in cache.states for tensor in state)]
        assert cache_bytes(job, cache.slots * cache.length, cache.slots) == sum(tensor.nbytes for tensor in tensors)


def test_beyond_a_window_only_the_full_layers_take_more_of_vllms_cache_and_more_work(tmp_path):
    job = job_of("prime_7b", *model_at(tmp_path, "gemma3_text"))
    token_bytes, pair_flops = 2 * 64 * 2, 4 * 2 * 64  # in each of its two layers
    assert cache_bytes(job, SMALL_WINDOW, 1) == 2 * SMALL_WINDOW * token_bytes
    assert cache_bytes(job, 1000, 1) == (1000 + SMALL_WINDOW) * token_bytes
    with_attention, without = (pass_flops(job, job.models[0], 1, pairs, trains=False) for pairs in (1000, 0))
    assert with_attention - without == (1000 + SMALL_WINDOW) * pair_flops


def test_a_sequence_of_qwen3_5_has_keys_in_a_quarter_of_the_layers_and_states_in_the_rest():
    job = job_of("prime_qwen3_5_4b")
    longest = 8 * 18432 * 2 * 4 * 256 * 2 + 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    memory = engine_memory(job)
    assert memory.cached_tokens // 18432 == memory.kv_cache // longest > 64


def test_more_experts_than_replay_can_record_are_refused(tmp_path, capsys):
    model = model_at(tmp_path, "qwen3_5_moe_text", num_experts=512)
    assert "rollout.router_replay=false" in plan(capsys, "prime_7b", *model, status=2)
