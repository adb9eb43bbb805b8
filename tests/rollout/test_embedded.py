import gc
from dataclasses import replace
from functools import partial

import pytest
import torch

from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.engines.interface import Request, Response, Sampling
from tests.tiny import tiny_model

RAGGED = Sampling(max_tokens=40, stop_ids=frozenset(range(5)), temperature=0.8)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def in_bf16(device):
    return partial(awake, device=device, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def awake(model, device="cpu", dtype=torch.float32, max_sequences=64):
    architecture = Architecture.from_config(model.config.to_dict())
    engine = EmbeddedEngine(
        architecture, dtype=dtype, device=device, max_sequences=max_sequences, replica=0, replicas=1
    )
    engine.wake(model.named_parameters())
    return engine


def requests(lengths=(1, 7, 19, 35, 4), sizes=(3, 1, 5, 4, 2), sampling=RAGGED):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(103, (length,), generator=generator).tolist() for length in lengths]
    return [
        Request(id, prompt, [1000 * id + row for row in range(size)], sampling)
        for id, (prompt, size) in enumerate(zip(prompts, sizes, strict=True))
    ]


def generate(engine, batch, advances_between=0):
    finished = {}
    for request in batch:
        engine.submit(request)
        for _ in range(advances_between):
            finished |= engine.advance()
    for _ in range(200):
        finished |= engine.advance()
    return finished


@torch.no_grad()
def reference_log_probs(model, request, response):
    """[response tokens, vocabulary]"""
    logits = model(torch.tensor([request.prompt_ids + response.token_ids[:-1]])).logits[0].float()
    return (logits[len(request.prompt_ids) - 1 :] / (request.sampling.temperature or 1)).log_softmax(-1)


def gaps(model, batch, finished):
    found = []
    for request in batch:
        assert len(finished[request.id]) == len(request.seeds)
        for response in finished[request.id]:
            expected = reference_log_probs(model, request, response).gather(1, torch.tensor([response.token_ids]).T)
            found.append((torch.tensor(response.log_probs) - expected[:, 0]).abs())
    return torch.cat(found)


def tokens(finished):
    return {id: [response.token_ids for response in group] for id, group in finished.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"family": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
        {"family": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
        {"family": "mistral", "head_dim": 12, "num_key_value_heads": 1},
        {"family": "qwen2", "vocab_size": 300},
        {"family": "qwen3", "attention_bias": True},
    ],
    ids=lambda options: options["family"],
)
def test_log_probs_equal_hugging_faces(options, device):
    model, batch = tiny_model(**options), requests()
    assert gaps(model, batch, generate(awake(model, device, max_sequences=9), batch)).max() < 1e-4


def test_long_prompts_and_responses(model, device):
    batch = requests((1500, 3, 700), (1, 2, 1), Sampling(140, frozenset()))
    assert gaps(model, batch, generate(awake(model, device), batch)).max() < 1e-3


def test_prompts_with_common_beginnings(model, device):
    prompts = [[5, 6, 7, 8, 9], [5, 6, 7], [5, 6, 9, 8, 9], [4, 6, 7, 8, 9], [5, 6, 7, 8, 9], [5, 6, 7, 8, 9, 5, 6]]
    batch = [Request(id, prompt, [id], RAGGED) for id, prompt in enumerate(prompts)]
    assert gaps(model, batch, generate(awake(model, device), batch)).max() < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_onednn(model, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    batch = requests()
    gap = gaps(model, batch, generate(awake(model, dtype=dtype), batch)).mean()
    assert gap < (1e-5 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_bf16_is_close(family, in_bf16):
    model, batch = tiny_model(family), requests()
    assert 0 < gaps(model, batch, generate(in_bf16(model, max_sequences=9), batch)).mean() < 0.03


def test_bf16_survives_attention_scores_in_the_thousands(in_bf16):
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):  # a large bias on the pair that turns slowest
        projection.weight.data[3::8] = 0
        projection.bias.data[3::8] = 64
    batch = requests()
    assert gaps(model, batch, generate(in_bf16(model, max_sequences=9), batch)).mean() < 0.03


def test_a_prefix_is_cached_once_and_its_completions_are_those_of_a_begun_response(model):
    (request,) = requests((7,), (3,), Sampling(30, frozenset()))
    begun = [Response([5, 6, 7] * 6 + own, [0.0] * (18 + len(own)), False, False) for own in ([], [], [8, 9])]
    plain = generate(awake(model), [replace(request, begun=begun)])[0]
    engine = awake(model)
    engine.submit(replace(request, begun=begun, prefix_length=18))
    engine.advance()
    assert engine._batch._response_cache.length < 18 + 8 <= engine._batch._prompt_cache.length
    for ours, theirs in zip(generate(engine, [])[0], plain, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


def test_non_finite_attention_scores_stop_the_run(in_bf16):
    model = tiny_model()
    model.model.layers[1].self_attn.q_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(RunError, match="logits are not finite"):
        generate(in_bf16(model), requests())


def test_greedy_takes_the_likeliest_token_and_reports_at_temperature_one(model, device):
    batch = requests(sampling=replace(RAGGED, temperature=0, max_tokens=10))
    finished = generate(awake(model, device), batch)
    assert gaps(model, batch, finished).max() < 1e-4
    for request in batch:
        for response in finished[request.id]:
            assert response.token_ids == reference_log_probs(model, request, response).argmax(-1).tolist()


def test_every_stop_token_ends_a_response_and_is_kept(model):
    sampling = Sampling(12, frozenset({0, 2}), temperature=3.0)  # 0 is also the pad
    group = generate(awake(model), requests([5], [128], sampling))[0]
    assert {response.token_ids[-1] for response in group if not response.truncated} == {0, 2}
    assert {len(response.token_ids) for response in group if response.truncated} == {12}
    for response in group:
        assert response.truncated == (response.token_ids[-1] not in (0, 2))
        assert not {0, 2} & set(response.token_ids[:-1])
        assert len(response.log_probs) == len(response.token_ids)


@pytest.mark.parametrize(("max_sequences", "advances_between"), [(1, 0), (3, 0), (7, 1), (64, 1), (64, 6)])
def test_scheduling_does_not_change_the_tokens(model, device, max_sequences, advances_between):
    expected = tokens(generate(awake(model, device), requests()))
    assert len({len(response) for group in expected.values() for response in group}) > 5
    engine = awake(model, device, max_sequences=max_sequences)
    assert tokens(generate(engine, requests()[::-1], advances_between)) == expected


def test_groups_start_in_order_and_an_advance_is_eight_steps(model):
    engine = awake(model, max_sequences=4)
    for request in requests((3, 3, 3), (2, 2, 2), Sampling(16, frozenset())):
        engine.submit(request)
    assert [list(engine.advance()) for _ in range(5)] == [[], [0, 1], [], [2], []]


@pytest.mark.parametrize(
    ("may_pause", "slots", "groups", "finished_at_once"),
    [(False, 2, 5, 2), (True, 2, 5, 4), (True, 32, 34, 34), (True, 32, 33, 32)],
)
def test_a_partial_rollout_refills_slots_within_an_advance(model, may_pause, slots, groups, finished_at_once):
    engine, batch = awake(model, max_sequences=slots), requests([3] * groups, [1] * groups, Sampling(3, frozenset()))
    for request in batch:
        engine.submit(replace(request, may_pause=may_pause))
    finished = engine.advance()
    assert list(finished) == list(range(finished_at_once))
    assert tokens(finished | engine.advance() | engine.advance()) == tokens(generate(awake(model), batch))


def test_abort_drops_running_and_waiting_groups_and_spares_the_rest(model, device):
    batch = requests(sampling=Sampling(20, frozenset()))
    expected = tokens(generate(awake(model, device), batch))
    engine = awake(model, device, max_sequences=6)
    for request in batch:
        engine.submit(request)
    assert engine.advance() == {}
    engine.abort([0, 3, 99])
    assert tokens(generate(engine, [])) == {id: expected[id] for id in (1, 2, 4)}


@pytest.mark.parametrize("sleeps", [True, False])
def test_new_weights_give_bit_identical_results_to_a_fresh_engine(model, in_bf16, sleeps):
    updated = tiny_model(seed=1)
    engine = in_bf16(model)
    before = generate(engine, requests())
    if sleeps:
        engine.sleep()
    engine.wake(reversed(list(updated.named_parameters())))
    assert before != generate(engine, requests()) == generate(in_bf16(updated), requests())


def test_weights_are_copied_and_the_global_generator_is_untouched(model):
    trained = tiny_model()
    state = torch.get_rng_state()
    engine = awake(trained)
    for parameter in trained.parameters():
        parameter.data.zero_()
    assert generate(engine, requests()) == generate(awake(model), requests())
    assert torch.equal(torch.get_rng_state(), state)


def test_sleep_frees_every_tensor_without_the_garbage_collector(model, device):
    def live_tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live_tensors()
        engine = awake(model, device)
        generate(engine, requests())
        assert live_tensors() > before
        engine.sleep()
        assert live_tensors() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "layers.1.mlp.up_proj.weight is missing"),
        ({"lm_head.weight": torch.zeros(128, 32)}, r"lm_head.weight has shape \(128, 32\), not \(103, 32\)"),
        ({"score.weight": torch.zeros(1, 32)}, "score.weight is unexpected"),
    ],
)
def test_wrong_weights_are_named_after_the_iterator_is_drained(model, change, message):
    weights = ((name, value) for name, value in (change | model.state_dict() | change).items() if value is not None)
    with pytest.raises(RunError, match=message):
        awake(model).wake(weights)
    assert next(weights, None) is None


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 5}])
def test_non_finite_logits_stop_the_run(device, settings):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(RunError, match="logits are not finite"):
        generate(awake(model, device), requests(sampling=replace(RAGGED, **settings)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 0}, "already running"),
        ({"prompt_ids": []}, "needs a prompt"),
        ({"seeds": []}, "needs a prompt, a seed"),
        ({"prompt_ids": [103]}, "outside the model's vocabulary"),
        ({"sampling": replace(RAGGED, top_k=3)}, "same sampling"),
    ],
)
def test_bad_requests_are_refused(model, change, message):
    engine, (first, second, *_) = awake(model), requests()
    engine.submit(first)
    with pytest.raises(RunError, match=message):
        engine.submit(replace(second, **change))


def test_calls_out_of_order_are_refused(model):
    engine = awake(model)
    engine.submit(requests()[0])
    with pytest.raises(RunError, match="middle of a response"):
        engine.wake(model.named_parameters())
    engine.sleep()
    with pytest.raises(RunError, match="asleep"):
        generate(engine, requests())


def test_neighbouring_seeds_draw_independently_from_the_models_distribution(device):
    model = tiny_model(vocab_size=4, spread=0.1)
    request = Request(0, [1, 2], list(range(4000)), Sampling(2, frozenset()))
    group = generate(awake(model, device, max_sequences=4000), [request])[0]
    first, second = torch.tensor([response.token_ids for response in group]).T
    with torch.no_grad():
        probs = model(torch.tensor([[1, 2, token] for token in range(4)])).logits.softmax(-1)
    start, following = probs[0, 1], probs[:, 2]

    def chi_squared(left, right, joint):
        expected = joint.flatten() * len(left)
        return ((torch.bincount(4 * left + right, minlength=16) - expected) ** 2 / expected).sum()

    limit = 44  # one in 10,000, at 15 degrees of freedom
    assert chi_squared(first, second, start[:, None] * following) < limit
    assert chi_squared(first[::2], first[1::2], start[:, None] * start) < limit


@pytest.mark.parametrize("max_sequences", [64, 5])
def test_paused_responses_go_on_as_if_unbroken(model, device, max_sequences):
    batch, engine = requests(), awake(model, device, max_sequences=max_sequences)
    unbroken, finished, waiting, pauses = generate(awake(model, device), batch), {}, batch, 0
    while waiting:
        for request in waiting:
            engine.submit(request)
        finished |= engine.advance()
        waiting = [replace(batch[id], begun=responses) for id, responses in engine.pause().items()]
        engine.wake(model.named_parameters())
        pauses += 1
    assert pauses > 3
    for id, responses in unbroken.items():
        for ours, theirs in zip(finished[id], responses, strict=True):
            assert (ours.token_ids, ours.truncated) == (theirs.token_ids, theirs.truncated)
            assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


def test_a_response_goes_on_under_the_new_weights_and_keeps_its_old_log_probs(model, device):
    (request,), engine, new = requests([9], [3], Sampling(20, frozenset())), awake(model, device), tiny_model(seed=5)
    engine.submit(request)
    engine.advance()
    begun = engine.pause()[0]
    engine.wake(new.named_parameters())
    for response in generate(engine, [replace(request, begun=begun)])[0]:
        tokens = torch.tensor([response.token_ids]).T
        old, fresh = (reference_log_probs(each, request, response).gather(1, tokens)[:, 0] for each in (model, new))
        assert response.log_probs == pytest.approx([*old[:8].tolist(), *fresh[8:].tolist()], abs=1e-4)
