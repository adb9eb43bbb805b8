"""Whole steps against the algorithms written out plainly: Hugging Face models, one response and one token at a time.

Only the prompts and the sampling are borrowed from the package. As the authors do, this generates every group that a
step may draw, and selects afterwards.
"""

import math
import re
from itertools import pairwise
from statistics import mean, stdev
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

from prime_megatron.config import load_config
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.engines.interface import Request, Sampling
from prime_megatron.rollout.sampler import response_seed
from prime_megatron.trainer.inputs.rl import Inputs
from tests.toy import make_toy, read_metrics, read_weights, train_toy

PURE = ["algorithm.name=pure", "reward_model.path=PRM"]
OVERLONG = "algorithm.overlong_buffer={enable: true, len: 12, penalty_factor: 0.5}"
CASES = {
    "prime": [],
    "prime-after": ["reward_model.update=after", "actor.prompts_per_update=3", "reward_model.prompts_per_update=2"],
    "prime-reverse": ["reward_model={update: reverse, prompts_per_update: 2}", "algorithm.oversample_factor=1.3"],
    "prime-dpo": ["reward_model={loss_type: dpo, prompts_per_update: 2, prime_norm: none}", OVERLONG],
    "prime-none": ["reward_model={update: none, prime_granularity: whole}", "reward_model.path=OTHER"],
    "rloo": ["algorithm={name: rloo, kl_coef: 0.3}", "actor.loss_agg_mode=seq-mean-token-sum-norm"],
    "grpo": ["algorithm={name: grpo, kl_coef: 0.3, kl_in: loss, kl_kind: low_var_kl}", "actor.entropy_coef=0.1"],
    "dapo": ["algorithm={name: dapo, overlong_filtering: true}", OVERLONG, "actor={prompts_per_update: 1, lr: 0.01}"],
    "pure": [*PURE, "algorithm.kl_coef=0.3"],
    "pure-strict": [*PURE, "reward_model.credit_assignment=strict min-form", "algorithm.mask_step_separators=false"],
    "pure-decay": [*PURE, "reward_model.credit_assignment=gamma-decay", "algorithm.gamma=0.9"],
    "pure-min": [*PURE, "algorithm={return_method: min, verifiable_reward_coef: 0, process_reward_coef: 2}"],
    "pure-sum": [*PURE, "reward_model.credit_assignment=sum"],
    "prime-ref": ["reward_model={path: OTHER, ref_path: OTHER, epochs: 2}", "algorithm.kl_coef=0.3"],
    "prime-grpo": ["algorithm.advantage=grpo"],
    "prime-gspo": ["actor={loss: gspo, prompts_per_update: 2, epochs: 2}"],
    "pure-cispo": [*PURE, "actor={loss: cispo, cispo_ratio_cap: 1.02, epochs: 2, lr: 0.01}"],
    "dr-grpo": ["algorithm={name: grpo, advantage: dr_grpo}", "actor.loss_agg_mode=seq-mean-token-sum-norm"],
    "distill": ["algorithm={name: distill, verifiable_reward_coef: 0.5}", "reward_model.path=OTHER"],
    "pure-verifier": ["algorithm={name: pure, process_reward_coef: 0}"],
}


def suffix_sums(values, gamma=1.0):
    return [sum(value * gamma**k for k, value in enumerate(values[t:])) for t in range(len(values))]


def chunks(items, size):
    return [items[start : start + (size or len(items))] for start in range(0, len(items), size or len(items))]


class Plain:
    def __init__(self, config):
        self.config, self.inputs, self.position = config, Inputs.load(config), 0
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.policy, self.reference = load(config.model.path), load(config.model.path)
        self.adam = self.optimizer(self.policy, config.actor)
        if config.algorithm.name == "prime":
            self.phi = load(config.reward_model.path or config.model.path)
            self.phi_adam = self.optimizer(self.phi, config.reward_model)
            self.phi_reference = load(config.reward_model.ref_path or config.model.path)
        elif config.algorithm.name == "distill":
            self.teacher = load(config.reward_model.path)
        elif config.reward_model.path:
            self.prm = transformers.AutoModelForTokenClassification.from_pretrained(config.reward_model.path)
            self.prm_tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(config.reward_model.path)

    @staticmethod
    def optimizer(model, settings):
        return torch.optim.AdamW(model.parameters(), settings.lr, eps=settings.adam_eps, weight_decay=0)

    @staticmethod
    def descend(model, adam, loss, clip):
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        adam.step()
        return loss.item(), norm.item()

    def distributions(self, model, row):
        logits = model(torch.tensor([row.prompt.token_ids + row.ids[:-1]])).logits[0, -len(row.ids) :]
        return (logits / self.config.rollout.temperature).log_softmax(-1)

    def log_probs(self, model, row):
        return self.distributions(model, row)[range(len(row.ids)), row.ids]

    def kl(self, log_probs, row):
        delta = log_probs - row.ref
        return delta if self.config.algorithm.kl_kind == "kl" else (-delta).exp() + delta - 1

    def sample(self):
        config, wanted = self.config, self.config.data.prompts_per_step
        limit = wanted if config.algorithm.filter == "none" else math.ceil(config.algorithm.oversample_factor * wanted)
        engine = EmbeddedEngine(
            Architecture.from_folder(self.inputs.folders["policy"]),
            dtype=torch.float32,
            device=torch.device("cpu"),
            max_sequences=1000,
            replica=0,
            replicas=1,
        )
        engine.wake((name, parameter.detach()) for name, parameter in self.policy.named_parameters())
        prompts = {at: self.inputs.train.at(at) for at in range(self.position, self.position + limit)}
        for at, prompt in prompts.items():
            seeds = [response_seed("0/train", at, sample) for sample in range(4)]
            engine.submit(
                Request(at, prompt.token_ids, seeds, Sampling(24, frozenset([0]), config.rollout.temperature))
            )
        finished = {}
        while len(finished) < limit:
            finished |= engine.advance()

        passed, failed = [], []
        for at, prompt in prompts.items():
            group = [self.row(prompt, response.token_ids) for response in finished[at]]
            accuracy = mean(row.acc for row in group)
            passes = {
                "none": True,
                "mixed": 0 < accuracy < 1,
                "accuracy": 0.2 <= accuracy <= 0.8 and all(row.ids[-1] == 0 for row in group),
            }[config.algorithm.filter]
            (passed if passes else failed).append(group)
            self.position += 1
            if len(passed) == wanted:
                break
        self.metrics["reward/acc"] = mean(row.acc for group in passed + failed for row in group)
        return (passed + failed)[:wanted]

    def row(self, prompt, ids):
        pieces = [self.inputs.tokenizer.hf.decode([i], skip_special_tokens=True) if i < 11 else "" for i in ids]
        row = SimpleNamespace(prompt=prompt, ids=ids, pieces=pieces, acc=float(pieces.count("a") > pieces.count("b")))
        row.penalty = min(-(len(ids) - 12) / 12 * 0.5, 0) if self.config.algorithm.overlong_buffer.enable else 0
        with torch.no_grad():
            row.old, row.ref = self.log_probs(self.policy, row), self.log_probs(self.reference, row)
            if self.config.algorithm.name == "prime":
                row.phi_ref = self.log_probs(self.phi_reference, row)
        in_reward = self.config.algorithm.kl_in == "reward"
        row.kl = (self.config.algorithm.kl_coef * in_reward * self.kl(row.old, row)).tolist()
        return row

    def train_phi(self, groups):
        settings, results = self.config.reward_model, []
        for part in chunks(groups, settings.prompts_per_update) * settings.epochs:
            losses = []
            for group in part:
                sums = [(self.log_probs(self.phi, row) - row.phi_ref).sum() for row in group]
                before = [sum(row.q) for row in group] if settings.update == "reverse" else [s.item() for s in sums]
                for row, total in zip(group, sums, strict=True):
                    if settings.loss_type == "ce":
                        losses.append(F.binary_cross_entropy((0.05 * total).sigmoid(), torch.tensor(row.acc)))
                    else:
                        rivals = [q for q, other in zip(before, group, strict=True) if other.acc != row.acc]
                        losses.append(-F.logsigmoid((2 * row.acc - 1) * 0.05 * (total - mean(rivals or [0]))))
            results.append(self.descend(self.phi, self.phi_adam, torch.stack(losses).mean(), 10))
        self.metrics["rm/loss"], self.metrics["rm/grad_norm"] = map(mean, zip(*results, strict=True))

    def implicit_rewards(self, groups, rows):
        settings = self.config.reward_model
        if settings.update == "before":
            self.train_phi(groups)
        for row in rows:
            row.q = (self.log_probs(self.phi, row) - row.phi_ref).tolist()
            row.process = [0.05 * q for q in row.q[:-1]] + [0]
            if settings.prime_granularity == "whole":
                row.process = [0] * (len(row.q) - 1) + [0.05 * sum(row.q)]
        if settings.update in ("after", "reverse"):
            self.train_phi(groups)
        if settings.prime_norm == "batch_norm":
            peak = max(abs(value) for row in rows for value in suffix_sums(row.process))
            for row in rows:
                row.process = [value / (peak + 1e-6) for value in row.process]
        for group in groups:
            if settings.update != "none" and len({row.acc for row in group}) == 1:
                for row in group:
                    row.process = [0] * len(row.ids)

    def rloo(self, group):
        outcomes = [row.acc + row.penalty - sum(row.kl) for row in group]
        for row, outcome in zip(group, outcomes, strict=True):
            rewards = [0.0] * len(row.ids)
            if self.config.algorithm.name == "prime":
                whole = self.config.reward_model.prime_granularity == "whole"
                baseline = sum(other.process[-1] if whole else mean(other.process) for other in group) / 3
                for t in [-1] if whole else range(len(rewards)):
                    rewards[t] = 5 * (row.process[t] * 4 / 3 - baseline)
            if self.config.algorithm.advantage == "grpo":
                rewards[-1] += 5 * (outcome - mean(outcomes)) / (stdev(outcomes) + 1e-6)
            else:
                rewards[-1] += 5 * (outcome * 4 / 3 - sum(outcomes) / 3)
            row.advantages = suffix_sums(rewards)

    def grpo(self, group):
        rewards = [row.acc + row.penalty - sum(row.kl) for row in group]
        for row, reward in zip(group, rewards, strict=True):
            scale = 1 if self.config.algorithm.advantage == "dr_grpo" else stdev(rewards) + 1e-6
            row.advantages = [(reward - mean(rewards)) / scale] * len(row.ids)
            if self.config.algorithm.name == "distill":
                gaps = (self.log_probs(self.teacher, row) - row.old).tolist()
                row.advantages = [0.5 * outcome + gap for outcome, gap in zip(row.advantages, gaps, strict=True)]

    def step_returns(self, row):
        """Every token of the toy is one character or none."""
        algorithm, mode, text = self.config.algorithm, self.config.reward_model.credit_assignment, "".join(row.pieces)
        token_of = [t for t, piece in enumerate(row.pieces) if piece]
        row.separators = {token_of[c] for run in re.finditer("(?<=[^\n])\n\n", text) for c in range(*run.span())}
        if not algorithm.process_reward_coef:
            return [0] * len(row.ids)
        cuts = [run.end() for run in re.finditer("(?<=[^\n])\n\n+(?=[^\n])", text)]
        ends = [token_of[cut - 1] for cut in cuts] + [len(row.ids) - 1]
        scores, read = [], row.prompt.text
        for start, end in pairwise([0, *cuts, len(text)]):
            read += text[start:end].rstrip("\n") + "\n"
            wrong, right = self.prm(torch.tensor([self.prm_tokenizer.encode(read)])).logits[0, -1].softmax(0).tolist()
            scores.append(right - wrong if text.strip() else -1)
        if algorithm.return_method == "min":
            return [min(s for s, end in zip(scores, ends, strict=True) if end >= t) for t in range(len(row.ids))]
        if mode == "strict min-form":
            scores = [score * (k == scores.index(min(scores))) for k, score in enumerate(scores)]
        elif mode not in ("gamma-decay", "sum"):
            scores = [s * math.exp(-s / mode) / sum(math.exp(-other / mode) for other in scores) for s in scores]
        return suffix_sums([scores[ends.index(t)] if t in ends else 0 for t in range(len(row.ids))], algorithm.gamma)

    def pure(self, group):
        algorithm = self.config.algorithm
        for row in group:
            outcome = algorithm.verifiable_reward_coef * row.acc
            pairs = zip(self.step_returns(row), suffix_sums(row.kl), strict=True)
            row.returns = [algorithm.process_reward_coef * process + outcome - kl for process, kl in pairs]
        for row in group:
            baseline = sum(sum(other.returns) for other in group if other is not row) / (3 * 24)
            row.advantages = [value - baseline for value in row.returns]
            if algorithm.mask_step_separators:
                for t in row.separators - {len(row.ids) - 1}:
                    row.advantages[t] = None

    def policy_loss(self, rows):
        actor, algorithm, losses = self.config.actor, self.config.algorithm, []
        for row in rows:
            if algorithm.overlong_filtering and row.ids[-1] != 0:
                continue
            distributions, advantages = self.distributions(self.policy, row), torch.tensor(row.advantages)
            log_probs = distributions[range(len(row.ids)), row.ids]
            ratio = (log_probs - row.old).exp()
            high, dual = (1.28, 10) if algorithm.name == "dapo" else (1.2, 3)
            loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, high))
            loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual), loss)
            if actor.loss == "gspo":
                ratio = (log_probs - row.old).mean().exp().detach() * log_probs.exp() / log_probs.exp().detach()
                loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantages)
            if actor.loss == "cispo":
                loss = -ratio.clamp(max=1.02).detach() * advantages * log_probs
            loss = loss + actor.entropy_coef * (distributions.exp() * distributions).sum(-1)
            losses.append(loss + algorithm.kl_coef * (algorithm.kl_in == "loss") * self.kl(log_probs, row))
        if actor.loss == "gspo":
            return torch.stack([loss.mean() for loss in losses]).mean()
        return torch.cat(losses).mean() if actor.loss_agg_mode == "token-mean" else torch.cat(losses).sum() / 24

    def step(self):
        self.metrics, name = {}, self.config.algorithm.name
        groups = self.sample()
        rows = [row for group in groups for row in group]
        if name == "prime":
            self.implicit_rewards(groups, rows)
        for group in groups:
            {"prime": self.rloo, "rloo": self.rloo, "pure": self.pure}.get(name, self.grpo)(group)
        if name in ("prime", "rloo", "pure"):
            values = [value for row in rows for value in row.advantages if value is not None]
            centre, scale = mean(values), math.sqrt(stdev(values) ** 2 + 1e-8)
            for row in rows:
                row.advantages = [0.0 if value is None else (value - centre) / scale for value in row.advantages]
        results = [
            self.descend(self.policy, self.adam, self.policy_loss([row for group in part for row in group]), 1)
            for part in chunks(groups, self.config.actor.prompts_per_update) * self.config.actor.epochs
        ]
        self.metrics["actor/loss"], self.metrics["actor/grad_norm"] = map(mean, zip(*results, strict=True))
        return self.metrics


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    make_toy(other := tmp_path_factory.mktemp("other"), seed=5)
    return make_toy(tmp_path_factory.mktemp("plain")), other / "model"


@pytest.mark.parametrize("case", CASES)
def test_two_steps(toy, tmp_path, case):
    config, other = toy
    overrides = [text.replace("PRM", str(config.parent / "prm")).replace("OTHER", str(other)) for text in CASES[case]]
    overrides += ["rollout.temperature=0.8", "data.val_files=[]", "actor.max_tokens_per_micro_batch=60"]
    run = train_toy(config, tmp_path, *overrides)
    plain = Plain(load_config(str(config), overrides))
    for record in read_metrics(run):
        expected = plain.step()
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    if case in ("dapo", "prime-gspo", "pure-cispo"):
        assert record["actor/clip_fraction"] > 0

    start = read_weights(config.parent / "model")
    trained = {"model": plain.policy} | ({"reward_model": plain.phi} if "rm/loss" in expected else {})
    for folder, model in trained.items():
        for name, weight in read_weights(run / folder).items():
            first = read_weights(other)[name] if (case, folder) == ("prime-ref", "reward_model") else start[name]
            moved = model.get_parameter(name).detach() - first
            assert (weight - first - moved).norm() < 5e-3 * moved.norm(), name
