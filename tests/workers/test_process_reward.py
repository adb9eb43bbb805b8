"""The step PRM against Hugging Face's token classifier."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

from prime_megatron import DataProto, ProcessRewardModelWorker
from prime_megatron.algorithms import compute_pure_advantage, compute_step_scores
from prime_megatron.errors import UserError
from tests.ranks import on_ranks
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

PROMPTS = ["What is 2+2?", "What is 2+2?", "Hi", "Sum:", "Sum:"]
STEPS = [["Two and two.", "That is 4."], ["4"], ["a", "bb", "ccc", "dddd"], ["One\ntwo.", "Three"], ["x", "y", "z"]]
PRM = {"family": "qwen2", "task": "TokenClassification", "num_hidden_layers": 3, "spread": 0.3}


@pytest.fixture(scope="module")
def prm(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("prm"), **PRM)
    return folder


def padded_batch(tokenizer, responses=None, prompts=PROMPTS):
    responses = responses or ["\n\n".join(steps) for steps in STEPS]
    left = [torch.tensor(tokenizer.encode(text)) for text in prompts]
    right = [torch.tensor([*tokenizer.encode(text), 0]) for text in responses]
    masks = [
        pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
        for rows, side in [(left, "left"), (right, "right")]
    ]
    return DataProto(
        {
            "prompts": pad_sequence(left, True, 0, "left"),
            "responses": pad_sequence(right, True),
            "attention_mask": torch.cat(masks, 1),
        }
    )


def expected_scores(width, temperature=0.1, separator="\n", logits_of=None):
    hf, tokenizer = tiny_model(**PRM), tiny_tokenizer()
    logits, mask = torch.zeros(len(STEPS), width, 2), torch.zeros(len(STEPS), width)
    for row, (prompt, steps) in enumerate(zip(PROMPTS, STEPS, strict=True)):
        for count in range(1, len(steps) + 1):
            ids = torch.tensor([tokenizer.encode(prompt + "".join(step + separator for step in steps[:count]))])
            last_token = len("\n\n".join(steps[:count])) + (count < len(steps))
            with torch.no_grad():
                found = logits_of(hf.model(ids).last_hidden_state) if logits_of else hf(ids).logits
            logits[row, last_token], mask[row, last_token] = found[0, -1], 1
    return compute_step_scores(logits, mask, temperature)


def check_scores(folder, temperature=0.1, **options):
    worker = ProcessRewardModelWorker.from_pretrained(folder, **options)
    scores = worker.compute_rm_score(padded_batch(tiny_tokenizer())).batch["rm_scores"]
    torch.testing.assert_close(scores, expected_scores(scores.shape[1], temperature), atol=2e-4, rtol=0)
    assert scores.abs().max() > 0.1


def both_modes(folder, **layout):
    check_scores(folder, max_tokens_per_micro_batch=45, **layout)
    check_scores(folder, micro_batch_size=2, **layout)


def test_one_rank(prm):
    both_modes(prm)


def two_ranks(folder):
    for layout in ({"tensor_parallel": 2}, {"pipeline_parallel": 2}, {}):
        both_modes(Path(folder), **layout)


@pytest.mark.slow
def test_two_ranks(prm):
    on_ranks(2, two_ranks, prm)


@pytest.mark.parametrize(("mode", "temperature"), [(1.0, 1.0), ("strict min-form", 0), ("gamma-decay", None)])
def test_credit_modes(prm, mode, temperature):
    check_scores(prm, temperature, credit_assignment=mode)


def test_the_policy_may_have_another_tokenizer(prm, tmp_path):
    theirs = tiny_tokenizer(sorted(set("".join(PROMPTS) + "\n".join(map("".join, STEPS))), reverse=True))
    save_tiny(tmp_path, theirs)
    worker = ProcessRewardModelWorker.from_pretrained(prm, policy_tokenizer=tmp_path)
    scores = worker.compute_rm_score(padded_batch(theirs)).batch["rm_scores"]
    torch.testing.assert_close(scores, expected_scores(scores.shape[1]), atol=2e-4, rtol=0)


def test_a_two_layer_head_with_its_own_separator(tmp_path):
    save_tiny(tmp_path, **PRM)
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    body = {name: tensor for name, tensor in load_file(tmp_path / "model.safetensors").items() if "score" not in name}
    unused = {"lm_head.weight": torch.zeros(103, 32)}  # Qwen2.5-Math-PRM's files have one
    save_file(body | unused | head.state_dict(prefix="score."), tmp_path / "model.safetensors")
    worker = ProcessRewardModelWorker.from_pretrained(tmp_path, step_separator="<bos>")
    scores = worker.compute_rm_score(padded_batch(tiny_tokenizer())).batch["rm_scores"]
    torch.testing.assert_close(scores, expected_scores(scores.shape[1], 0.1, "<bos>", head), atol=2e-4, rtol=0)


def test_forward_micro_batch_reads_the_given_tokens_at_the_given_places(prm):
    batch = padded_batch(tiny_tokenizer()).batch
    attended, width = batch["attention_mask"], batch["responses"].shape[1]
    batch["input_ids"] = torch.cat([batch["prompts"], batch["responses"]], 1)
    batch["position_ids"] = (attended.cumsum(1) - 1).clamp(min=0)
    batch["reward_mask"] = attended[:, -width:] * (torch.arange(width) % 3 == 1)
    hf = transformers.AutoModelForTokenClassification.from_pretrained(prm)
    with torch.no_grad():
        logits = hf(batch["input_ids"], attended, batch["position_ids"]).logits[:, -width:]
    scores = ProcessRewardModelWorker.from_pretrained(prm)._forward_micro_batch(batch)
    torch.testing.assert_close(scores, compute_step_scores(logits, batch["reward_mask"], 0.1), atol=2e-4, rtol=0)


def test_a_batch_may_bring_its_own_reward_mask(prm):
    data = padded_batch(tiny_tokenizer())
    data.batch["reward_mask"] = torch.zeros_like(data.batch["responses"])
    data.batch["reward_mask"][0, [3, 7]] = 1
    scores = ProcessRewardModelWorker.from_pretrained(prm).compute_rm_score(data).batch["rm_scores"]
    assert scores.nonzero().tolist() == [[0, 3], [0, 7]]


@pytest.mark.parametrize("mode", [0.1, "strict min-form", "sum"])
def test_late_steps_are_read_behind_the_question_and_an_overlong_one_takes_no_part(prm, mode):
    steps = ["aa", "bb", "cc", "dd", "x" * 20, "ee", "ff", "g" * 9]
    # What the PRM reads for each step: 14 tokens hold the question and 12 more, of which up to 6 are context.
    read = ["aa", "aa bb", "aa bb cc", "aa bb cc dd", None, "ee", "ee ff", "g" * 9]
    steps[4:4], read[4:4] = ["hh", "ii", "jj"], ["cc dd hh", "cc dd hh ii", "hh ii jj"]
    hf, tokenizer = tiny_model(**PRM), tiny_tokenizer()
    with torch.no_grad():
        texts = ["Hi" + text.replace(" ", "\n") + "\n" for text in read if text]
        logits = torch.stack([hf(torch.tensor([tokenizer.encode(text)])).logits[0, -1] for text in texts])
    temperature = {0.1: 0.1, "strict min-form": 0, "sum": None}[mode]
    expected = compute_step_scores(logits[None], torch.ones(1, len(texts)), temperature)[0]

    worker = ProcessRewardModelWorker.from_pretrained(prm, max_length=14, credit_assignment=mode)
    result = worker.compute_rm_score(padded_batch(tokenizer, ["\n\n".join(steps), "y" * 20], ["Hi"] * 2))
    scores, mask = result.batch["rm_scores"], result.batch["reward_mask"]
    torch.testing.assert_close(scores[mask], expected, atol=2e-4, rtol=0)
    assert result.meta_info["unscored_steps"] == 2 and not scores[~mask].any() and not mask[1].any()


def test_twenty_right_steps_earn_their_score_past_the_context(tmp_path):
    model = save_tiny(tmp_path, **PRM)
    model.score.weight.data.zero_()
    model.score.bias.data = torch.tensor([0.05, 0.95]).log()
    model.save_pretrained(tmp_path)
    data = padded_batch(tiny_tokenizer(), ["\n\n".join(["ok"] * 20)], ["Hi"])
    result = ProcessRewardModelWorker.from_pretrained(tmp_path, max_length=16).compute_rm_score(data)
    assert result.batch["rm_scores"].sum() == pytest.approx(0.9, abs=1e-4) and result.batch["reward_mask"].sum() == 20


def test_an_empty_response_gains_nothing_from_a_prm_that_likes_everything(tmp_path):
    model = save_tiny(tmp_path, **PRM)
    model.score.bias.data = torch.tensor([-50.0, 50.0])
    model.save_pretrained(tmp_path)
    data = padded_batch(tiny_tokenizer(), ["", "\n\n\n", "a\n\nb", "c"], ["Hi"] * 4)
    rewards = ProcessRewardModelWorker.from_pretrained(tmp_path).compute_rm_score(data).batch["rm_scores"]
    assert rewards.sum(1).tolist() == pytest.approx([-1, -1, 1, 1])
    assert (compute_pure_advantage(rewards, data.batch["attention_mask"][:, 2:], 4, 5)[:2] <= 0).all()


def test_a_language_model_is_not_a_prm(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(UserError, match="no score head"):
        ProcessRewardModelWorker.from_pretrained(tmp_path)
