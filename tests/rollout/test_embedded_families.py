"""The embedded engine on families whose layers differ, and its cache across turns, against transformers."""

import copy
from dataclasses import replace

import pytest
import torch

from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded import EmbeddedEngine, prefill
from prime_megatron.rollout.engines.embedded.model import Decoder
from prime_megatron.rollout.engines.interface import Request, Response, Sampling, StopStrings
from tests.rollout.test_embedded import RAGGED, gaps, generate, reference_log_probs, requests, tokens
from tests.tiny import tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "mistral": {"family": "mistral", "sliding_window": 6},
    "smollm3": {"family": "smollm3", "rope_parameters": YARN},
    "gemma3": {"family": "gemma3_text", "tie_word_embeddings": True},
    "qwen3_5": {"family": "qwen3_5_text", "num_hidden_layers": 4, "rope_parameters": YARN},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text"},
}
GPU_KERNELS = ("causal_conv1d_fn", "chunk_gated_delta_rule", "FusedRMSNormGated")
SHORT = replace(RAGGED, max_tokens=20)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    """It stays on the CPU, so it must not take the GPU kernels that transformers prefers where they are installed."""
    with pytest.MonkeyPatch.context() as patch:
        for kernel in GPU_KERNELS if request.param.startswith("qwen3_5") else ():
            patch.setattr(f"transformers.models.{request.param}.modeling_{request.param}.{kernel}", None)
        return tiny_model(**MODELS[request.param])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def weights(model):
    """As the trainer sends them: the text model's alone, under a text model's names, and experts one by one."""
    for stored_name, tensor in model.named_parameters():
        name = stored_name.replace("model.language_model.", "model.")
        if not name.startswith(("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")):
            continue
        module, _, kind = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(kind)
        if not parts:
            yield name, tensor
            continue
        for number, expert in enumerate(tensor):
            yield from zip(
                (f"{module}.{number}.{part}.weight" for part in parts), expert.chunk(len(parts)), strict=True
            )


def awake(model, device="cpu", dtype=torch.float32, max_sequences=6, **options):
    shape = Architecture.from_config(model.config.to_dict())
    engine = EmbeddedEngine(
        shape, dtype=dtype, device=device, max_sequences=max_sequences, replica=0, replicas=1, **options
    )
    engine.wake(weights(model))
    return engine


def test_log_probs_equal_transformers_while_slots_are_reused(model, device, monkeypatch):
    monkeypatch.setattr(prefill, "MASKED_QUERIES", 16)
    batch = requests((1, 2, 19, 70), (2, 1, 4, 2), SHORT)
    batch += [Request(9, batch[2].prompt_ids[:11], [9], SHORT), Request(10, [*batch[2].prompt_ids[:11], 7], [1], SHORT)]
    finished = generate(awake(model, device), batch)
    assert gaps(model, batch, finished).max() < 1e-4
    assert tokens(generate(awake(model, device, max_sequences=64), batch[::-1])) == tokens(finished)


def test_bf16_is_about_as_close_as_that_of_transformers(model, device):
    batch, rounded = requests((3, 19), (2, 2), SHORT), copy.deepcopy(model).bfloat16()
    finished = generate(awake(model, device, torch.bfloat16), batch)
    pairs = [(request, response) for request in batch for response in finished[request.id]]
    theirs = torch.cat([reference_log_probs(rounded, *pair) - reference_log_probs(model, *pair) for pair in pairs])
    assert 0 < gaps(model, batch, finished).mean() < 2 * theirs.abs().mean()


@pytest.mark.parametrize("prefix_length", [0, 5])
def test_a_begun_response_goes_on_as_if_unbroken(model, device, prefix_length):
    (request,), engine = requests([9], [1], Sampling(14, frozenset())), awake(model, device)
    (whole,) = generate(engine, [request])[0]
    engine.submit(request)
    engine.advance()
    (resumed,) = generate(engine, [replace(request, begun=engine.pause()[0], prefix_length=prefix_length)])[0]
    assert resumed.token_ids == whole.token_ids and resumed.log_probs == pytest.approx(whole.log_probs, abs=1e-4)


def test_the_recorded_experts_are_those_of_transformers():
    model = tiny_model("qwen3_5_moe_text", num_experts=256, num_experts_per_tok=100, moe_intermediate_size=8)
    (request,), chosen = requests([5], [1], Sampling(4, frozenset())), []
    (response,) = generate(awake(model, records_experts=True), [request])[0]
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2][-4:]))
    reference_log_probs(model, request, response)
    expected = torch.stack(chosen, 1)
    recorded = (torch.tensor(list(response.experts)).view_as(expected) - 1) % 256
    assert 255 in expected and torch.equal(recorded.sort().values, expected.sort().values)


FOUR_TOKENS = Sampling(200, frozenset(), stop_strings=StopStrings(("xxxx",), lambda ids: "x" * len(ids)))


def with_reply(request, response, reply):
    end = len(response.token_ids)
    turns = response.turns._replace(replies=[(end, end + len(reply))])
    begun = Response(response.token_ids + reply, response.log_probs + [0.0] * len(reply), False, False, turns=turns)
    return replace(request, begun=[begun])


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each pack that the engine runs before it decodes."""
    counts, run = [], Decoder.hidden_states

    def counting(self, tokens, positions, context):
        if isinstance(context, prefill._Pack):
            counts.append(sum(context._lengths))
        return run(self, tokens, positions, context)

    monkeypatch.setattr(Decoder, "hidden_states", counting)
    return counts


def test_a_kept_cache_runs_only_the_reply_and_changes_nothing(model, device, computed):
    def exchange(keeps_cache):
        engine = awake(model, device)
        batch = [replace(each, keeps_cache=keeps_cache) for each in requests((9, 1, 20), (1, 1, 1), FOUR_TOKENS)]
        for reply in ([5, 6, 7], [], [8] * 9, []):
            finished = generate(engine, batch)
            batch = [with_reply(each, finished[each.id][0], reply) for each in batch]
        return [each.begun[0] for each in batch]

    kept = exchange(True)
    assert computed == [30, 3 * 4, 3 * 1, 3 * 10]  # a reply, and the token that ended the turn before it
    for ours, theirs in zip(kept, exchange(False), strict=True):
        assert len(ours.token_ids) == 28 and ours.token_ids == theirs.token_ids
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


@pytest.mark.parametrize("event", ["abort", "pause", "wake", "another prompt"])
def test_a_kept_cache_is_dropped_when_it_may_be_wrong(event, computed):
    model = tiny_model()
    engine, request = awake(model), Request(0, [3, 4, 5], [1], FOUR_TOKENS, keeps_cache=True)
    request = with_reply(request, generate(engine, [request])[0][0], [7])
    match event:
        case "abort":
            engine.abort([0])
        case "pause":
            assert engine.pause() == {}
        case "wake":
            engine.wake(weights(model))
        case "another prompt":
            request = replace(request, prompt_ids=[3, 9, 5])
    generate(engine, [request])
    assert computed == [3, 3, 7]


def test_requests_that_run_together_may_have_their_own_stop_strings():
    one_token = replace(FOUR_TOKENS, stop_strings=replace(FOUR_TOKENS.stop_strings, strings=("x",)))
    batch = [Request(0, [3], [1], FOUR_TOKENS), Request(1, [3], [1], one_token)]
    assert [len(group[0]) for _, group in sorted(tokens(generate(awake(tiny_model()), batch)).items())] == [4, 1]
