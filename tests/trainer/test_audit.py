"""`audit`: its figures against transformers' gradients and across layouts, and the verdict that it draws from them."""

import json
import math
import random
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import transformers

from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.runs.audit_summary import AuditSummary, difference_error
from prime_megatron.trainer.audit import Auditor, audit
from tests.ranks import on_ranks
from tests.toy import make_toy

SMALL = ["audit={steps: 4, reference_responses: 64, warmup_steps: 2}", "data.prompts_per_step=4", "model.dtype=float32"]


def figures_of(toy, folder, *overrides):
    audit(load_config(str(toy), [*SMALL, f"run.dir={folder}", *overrides]), Supervision(Heartbeat()))
    return folder / "audit/summary.json"


def test_the_figures_are_those_of_transformers_gradients(tmp_path, monkeypatch, capsys):
    toy, measured, unfiltered = make_toy(tmp_path), [], []
    measure, accuracy_gradient = Auditor._measure, Auditor._accuracy_gradient
    monkeypatch.setattr(Auditor, "_measure", lambda *given: measured.append(given[1:3]) or measure(*given))
    monkeypatch.setattr(
        Auditor, "_accuracy_gradient", lambda *given: unfiltered.append(given[1]) or accuracy_gradient(*given)
    )
    # PRIME has a filter and a model that learns. The offloading moves the sums, which lie in Adam's moments.
    settings = ["algorithm.name=prime", "reward_model.lr=1e-2", "offload.optimizer=true", f"run.dir={tmp_path}/run"]
    assert main(["audit", str(toy), *SMALL, *settings]) == 0
    found = json.loads((tmp_path / "run/audit/summary.json").read_text())
    output = capsys.readouterr().out
    assert output.splitlines()[-1] == found["sentence"] and "after 2 step(s) in which its sources learn" in output

    config = load_config(str(toy))
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)

    def gradient(batch, advantages):
        total = 0
        for row, (tokens, weights) in enumerate(zip(batch.rows(batch.tokens), batch.rows(advantages), strict=True)):
            prompt = batch.prompts[row // batch.n].token_ids
            logits = model(torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1]
            total += (logits / config.rollout.temperature).log_softmax(1).gather(1, tokens.long()[:, None])[
                :, 0
            ] @ weights
        return torch.cat([part.flatten() for part in torch.autograd.grad(total, model.parameters())])

    def rloo(batch):
        groups = batch.acc.view(-1, batch.n)
        return (
            (groups - (groups.sum(1, keepdim=True) - groups) / (batch.n - 1)).flatten().repeat_interleave(batch.lengths)
        )

    parts = torch.stack([gradient(batch, rloo(batch)) for batch in unfiltered[:8]])
    assert sum(len(batch.acc) for batch in unfiltered[:8]) == found["reference_responses"] == 64
    assert any(len(set(group.tolist())) == 1 for batch in unfiltered for group in batch.acc.view(-1, batch.n))
    steps = measured[::2]
    own = torch.stack([gradient(batch, advantages) for batch, advantages in steps])
    alone = torch.stack([gradient(batch, rloo(batch) - rloo(batch).mean()) for batch, _ in steps])
    cosine, unit = torch.nn.functional.cosine_similarity, torch.nn.functional.normalize
    expected = {
        "alignment": cosine(own, parts.sum(0)).mean(),
        "outcome_alignment": cosine(alone, parts.sum(0)).mean(),
        "summed_alignment": cosine(unit(own).sum(0), parts.sum(0), 0),
        "outcome_summed_alignment": cosine(unit(alone).sum(0), parts.sum(0), 0),
        "reference_agreement": cosine(parts[::2].sum(0), parts[1::2].sum(0), 0),
    }
    assert {key: found[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, abs=1e-4)
    assert len(steps) == found["steps"] == 4 and abs(found["alignment"] - found["outcome_alignment"]) > 1e-3


def test_the_error_covers_the_noise_of_the_steps_and_of_the_reference():
    """In two dimensions: the steps' difference is (0.2, 1) plus noise, and the true gradient is (1, 0)."""
    draw, differences, errors = random.Random(0), [], []

    def batch():
        return 1 / 64, draw.gauss(0, 0.1 / 8)

    for _ in range(200):
        reference = [sum(part) for part in zip(*(batch() for _ in range(64)), strict=True)]
        steps = [(0.2 + draw.gauss(0, 0.5), 1.0) for _ in range(25)]
        mean = fmean(x for x, _ in steps), 1.0
        own = [math.fsum(a * b for a, b in zip(step, reference, strict=True)) for step in steps]
        shares = [math.fsum(a * b for a, b in zip(mean, batch(), strict=True)) for _ in range(16)]
        differences.append(fmean(own))
        errors.append(difference_error(own, shares, 64))
    assert fmean(errors) == pytest.approx(stdev(differences), rel=0.1)


def test_the_sentence_gives_the_verdict_or_the_sample_that_would():
    summary = AuditSummary(0.17, 0.07, 0.02, 0.6, 0.35, 0.46, 100, 0, 6000, 16000)
    assert summary.sentence().startswith("This credit helps") and "bias" not in "".join(summary.table())
    assert replace(summary, alignment=0.02).sentence().startswith("This credit hurts")
    assert "but it is biased" in replace(summary, summed_alignment=0.24).sentence()
    undecided = replace(summary, alignment=0.095, summed_alignment=0.24)
    assert "cannot be told" in undecided.sentence() and "sign of bias" in "".join(undecided.table())
    assert "110,000 more responses (audit.steps=600 audit.reference_responses=96000)" in undecided.sentence()
    assert "over 2,178,000 more" in replace(summary, alignment=0.07 + 1e-7, alignment_error=1e-9).sentence()


def under_each_layout(toy, expected):
    toy, expected = Path(toy), json.loads(Path(expected).read_text())
    for layout in ("parallel.tensor=2", "parallel.pipeline=2", "parallel.tensor=1"):
        summary = figures_of(toy, toy.parent / layout, "algorithm.name=grpo", layout)
        if torch.distributed.get_rank() == 0:
            found = json.loads(summary.read_text())
            for key in asdict(AuditSummary(*[0] * 10)):
                assert found[key] == pytest.approx(expected[key], abs=1e-4), (layout, key)


@pytest.mark.slow
def test_every_layout_gives_one_ranks_figures(tmp_path):
    toy = make_toy(tmp_path, family="qwen3", tie_word_embeddings=True)
    on_ranks(2, under_each_layout, toy, figures_of(toy, tmp_path / "alone", "algorithm.name=grpo"))
