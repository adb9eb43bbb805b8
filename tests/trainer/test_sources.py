"""Sources of credit, built in and the user's, in whole steps."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from prime_megatron.backend.learner import Learner
from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.errors import RunError, UserError
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.rl import open_trainer
from prime_megatron.workers.policy import PolicyWorker
from tests.ranks import ROOT, on_ranks
from tests.toy import make_toy, read_metrics, read_weights, train_toy

OWN = """
import random
import numpy
import torch
from prime_megatron import CreditSource, LanguageModel, ValueModel
from prime_megatron.algorithms import compute_grpo_advantage

class Grpo(CreditSource):
    def advantages(self, batch):
        return compute_grpo_advantage(batch.scores, batch.mask, batch.n)

class Critic(CreditSource):
    def __init__(self, **training):
        self.critic = ValueModel(lr=3e-3, adam_eps=1e-3, **training)

    def advantages(self, batch):
        noise = torch.randn(batch.mask.shape) + random.random() + numpy.random.rand()
        return batch.scores[:, None] - self.critic.values(batch) + 0.1 * noise

    def learn(self, batch):
        def loss(values, rows):
            return ((values - rows.take(batch.scores)[:, None]).square() * rows.mask).sum(1) / rows.mask.sum(1)

        self.log(**self.critic.update(batch, loss))

class Keeps(CreditSource):
    '''Reads nothing until the policy has been updated.'''

    def advantages(self, batch):
        return torch.zeros(batch.mask.shape)

    def learn(self, batch):
        self.batch, self.live = batch, self.policy.log_probs(batch)

class Asks(CreditSource):
    def advantages(self, batch):
        self.batch, self.questions = batch, [f"{row % 3}{text}" for row, text in enumerate(batch.questions)]
        self.asked = self.policy.log_probs(batch, questions=self.questions)
        return self.asked

class Wrong(CreditSource):
    def __init__(self, code="0", loss="outputs.sum(1)"):
        self.code, self.loss, self.model = code, loss, LanguageModel(lr=1e-3)

    def advantages(self, batch):
        return eval(self.code) if self.code != "0" else batch.log_probs

    def learn(self, batch):
        self.model.update(batch, lambda outputs, rows: eval(self.loss, {"self": self, "batch": batch}, locals()))

class First(Wrong):
    learns_first = True
"""
ALONE = ["algorithm={name: grpo, advantage: none}", "data.val_files=[]"]
TRAINED = [
    "algorithm.name=grpo",
    "credit.value={source: 'OWN:Critic', prompts_per_update: 3, epochs: 2}",
    f"credit.prefix={{source: '{ROOT}/examples/prefix_loss.py:PrefixValue', lr: 1e-5, weight: 0.05}}",
    "actor.max_tokens_per_micro_batch=60",
    "data.val_files=[]",
    "run.total_steps=3",
]
EXPORTS = ("model", "credit_models/value.critic", "credit_models/prefix.model")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("sources"))
    (config.parent / "own.py").write_text(OWN)
    return config


def own(toy, settings):
    return [text.replace("OWN", f"{Path(toy).parent}/own.py") for text in settings]


def train(toy, run, *settings):
    return train_toy(toy, run, *own(toy, settings))


def assert_same(run, other, folders=("model",), atol=0):
    for folder in folders:
        torch.testing.assert_close(read_weights(run / folder), read_weights(other / folder), rtol=0, atol=atol)


def source_after_a_step(toy, *settings):
    with open_trainer(Context(load_config(toy, own(toy, ["data.val_files=[]", *settings])))) as trainer:
        trainer.step(1, 0, 2)
        return trainer.sources.all[-1].source, trainer.inputs


def hugging_face_outputs(toy, prompts, batch):
    """The first model's log-probs and entropies, [rows, tokens] each."""
    model, outputs = transformers.AutoModelForCausalLM.from_pretrained(toy.parent / "model"), []
    for prompt, tokens, mask in zip(prompts, batch.tokens, batch.mask, strict=True):
        ids = tokens[mask]
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt.token_ids, *ids[:-1]]])).logits[0, -len(ids) :]
        distribution = torch.distributions.Categorical(logits=logits)
        outputs.append(torch.stack([distribution.log_prob(ids), distribution.entropy()], 1))
    return [batch.pad(each) for each in torch.cat(outputs).unbind(1)]


def test_weighted_sources_add_to_the_recipes_advantages(toy, tmp_path):
    halves = ["credit={a: {source: 'OWN:Grpo', weight: 0.5}, b: {source: 'OWN:Grpo', weight: -0.5}}"]
    plain = train(toy, tmp_path / "plain", "algorithm.name=grpo", "data.val_files=[]")
    assert_same(train(toy, tmp_path / "alone", *ALONE, *halves, "credit.b.weight=0.5"), plain)
    run = train(toy, tmp_path / "beside", "algorithm.name=grpo", "data.val_files=[]", *halves)
    assert_same(run, plain, atol=1e-7)
    assert read_metrics(run)[0]["credit/b/advantage_std"] > 0.5
    response = json.loads(next(run.glob("samples/*.jsonl")).read_text().splitlines()[0])["responses"][0]
    assert response["credit"]["b"] == response["advantages"]


@pytest.mark.parametrize(
    ("recipe", "source", "metrics"),
    [
        (
            ["algorithm={name: prime, filter: none, reward_gt_coef: 0}"],
            "{source: implicit, lr: 3e-3, adam_eps: 1e-4}",
            ("rm/loss", "credit/x/loss"),
        ),
        (
            ["algorithm={name: distill, verifiable_reward_coef: 0}", "reward_model.path=OTHER"],
            "{source: teacher, path: OTHER}",
            ("teacher/kl", "credit/x/kl"),
        ),
    ],
)
def test_a_built_in_source_alone_is_its_recipe_without_the_outcome(toy, tmp_path, recipe, source, metrics):
    other = str(make_toy(tmp_path, seed=5).parent / "model")
    theirs = train(toy, tmp_path / "recipe", *(each.replace("OTHER", other) for each in recipe), "data.val_files=[]")
    ours = train(toy, tmp_path / "source", *ALONE, f"credit.x={source.replace('OTHER', other)}")
    assert_same(ours, theirs, atol=1e-6)
    assert read_metrics(ours)[-1][metrics[1]] == pytest.approx(read_metrics(theirs)[-1][metrics[0]], rel=1e-4)
    assert read_metrics(ours)[-1]["actor/grad_norm"] > 0


@pytest.mark.parametrize(("setting", "passes"), [("actor.epochs=1", 0), ("actor.prompts_per_update=2", 1)])
def test_learn_sees_the_outputs_from_before_the_update_at_no_further_pass(toy, monkeypatch, setting, passes):
    calls, compute = [], PolicyWorker.log_probs_and_entropy
    monkeypatch.setattr(PolicyWorker, "log_probs_and_entropy", lambda *given: calls.append(1) or compute(*given))
    source, _ = source_after_a_step(toy, "algorithm.name=grpo", "credit.x.source=OWN:Keeps", setting)
    batch = source.batch
    log_probs, entropy = hugging_face_outputs(toy, [each for each in batch.ragged.prompts for _ in range(4)], batch)
    torch.testing.assert_close((batch.log_probs, batch.entropy), (log_probs, entropy), atol=1e-5, rtol=0)
    assert len(calls) == passes and (source.live - log_probs).abs().max() > 1e-3


def test_a_loss_that_first_reads_the_policys_log_probs_gets_them_before_its_own_pass(toy, monkeypatch):
    order, infer, backward = [], PolicyWorker.log_probs_and_entropy, Learner.backward
    monkeypatch.setattr(PolicyWorker, "log_probs_and_entropy", lambda *given: order.append("policy") or infer(*given))
    monkeypatch.setattr(Learner, "backward", lambda *given: order.append("update") or backward(*given))
    source_after_a_step(
        toy, *ALONE, "credit.x.source=OWN:First", "credit.x.loss=(outputs - rows.take(batch.log_probs)).sum(1)"
    )
    assert order == ["policy", "update", "update"]


def test_the_policy_reads_each_response_after_its_own_new_question(toy):
    source, inputs = source_after_a_step(toy, *ALONE, "credit.x.source=OWN:Asks")
    prompts = source.batch.ragged.prompts
    asked = [inputs.train.with_question(prompts[row // 4], text) for row, text in enumerate(source.questions)]
    torch.testing.assert_close(source.asked, hugging_face_outputs(toy, asked, source.batch)[0], atol=1e-5, rtol=0)


def test_a_critic_learns_from_one_response_a_prompt_and_exports_its_values(toy, tmp_path):
    (tmp_path / "three.py").write_text("def score(source, text, truth): return 3")
    settings = ["credit.value={source: 'OWN:Critic', epochs: 10}", f"reward.function={tmp_path}/three.py:score"]
    run = train(toy, tmp_path / "run", *ALONE, *settings, "rollout.n=1", "run.total_steps=3")
    losses = [record["credit/value/loss"] for record in read_metrics(run)]
    assert 9 > losses[0] > 2 * losses[-1]
    critic = transformers.AutoModelForTokenClassification.from_pretrained(run / "credit_models/value.critic")
    logits = critic(torch.tensor([[7, 8, 9, 3, 4]])).logits[0, -1]
    assert 1 < logits[1] - logits[0] < 4


@pytest.fixture(scope="module")
def trained(toy):
    return train(toy, toy.parent / "trained", *TRAINED)


def test_sources_with_trained_models_resume_exactly_and_appear_in_the_plan(toy, trained, tmp_path, capsys):
    train(toy, tmp_path, *TRAINED, "run.total_steps=1")
    assert_same(train(toy, tmp_path, *TRAINED), trained, EXPORTS)
    assert read_metrics(tmp_path) == read_metrics(trained)
    assert (
        read_metrics(trained)[-1]["credit/prefix/grad_norm"] > 0 < read_metrics(trained)[-1]["credit/value/grad_norm"]
    )
    capsys.readouterr()
    assert main(["plan", str(toy), *own(toy, TRAINED)]) == 0
    assert re.search(r"(?s)value\.critic.*prefix\.model", capsys.readouterr().out)


LAYOUTS = {"dp2": [], "tp2": ["parallel.tensor=2"], "pp2": ["parallel.pipeline=2"]}


def in_layouts(toy, folder):
    for name, layout in LAYOUTS.items():
        train(toy, Path(folder, name), *TRAINED, *layout)


@pytest.mark.slow
def test_sources_with_trained_models_give_one_result_under_every_layout(toy, trained, tmp_path):
    on_ranks(2, in_layouts, toy, tmp_path)
    for name in LAYOUTS:
        assert_same(tmp_path / name, trained, EXPORTS, atol=3e-5)
        for key in ("credit/value/loss", "credit/value/grad_norm", "credit/prefix/loss", "credit/prefix/grad_norm"):
            assert read_metrics(tmp_path / name)[-1][key] == pytest.approx(read_metrics(trained)[-1][key], rel=1e-3)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("code=batch.scores", r"credit\.x \(Wrong\.advantages\) must return a tensor of the shape \[16, \d+\]"),
        ("code=None", "and gave a NoneType"),
        ("code=batch.log_probs / 0", "not finite"),
        ("code=batch.nothing", r"(?s)Wrong\.advantages\) failed.*own\.py.*no attribute 'nothing'"),
        ("code=self.policy.log_probs(batch, 'one')", "a list with a text for each of the 16 rows"),
        ("code=self.policy.update(batch, None)", "is frozen"),
        ("code=LanguageModel().log_probs(batch)", "is not loaded"),
        ("loss=outputs.sum()", r"Wrong\.learn\): The loss of x\.model must return one number for each"),
        ("loss=rows.mask.sum(1)", "has no gradient"),
        ("loss=self.policy.log_probs(batch)", "A loss cannot run a model"),
        ("loss=rows.take(3)", r"rows\.take needs a tensor of the whole batch"),
    ],
)
def test_a_sources_mistake_is_named(toy, option, message):
    with pytest.raises(UserError, match=message):
        source_after_a_step(toy, *ALONE, "credit.x.source=OWN:Wrong", f"credit.x.{option}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["algorithm.advantage=none"], "nothing to train on"),
        ([*ALONE, "credit.x={source: 'OWN:Grpo', weight: 0}"], "nothing to train on"),
        ([*ALONE, "credit.x.source=OWN:Grpo", "algorithm.kl_coef=0.1"], "nothing would read the KL term"),
        ([*ALONE, "credit.x.source=implicit", "rollout.n=1"], r"credit\.x takes a response's baseline"),
        (["credit.x.source=teacher"], r"credit\.x: it needs a teacher"),
        (["credit.x={source: implicit, update: none}"], "stays equal to its reference"),
        (["credit.x={source: implicit, beta: 1}"], "no option beta"),
        (["credit.x={source: 'OWN:Grpo', size: 1}"], r"credit\.x: creating .*Grpo failed"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_a_model_loads(toy, capsys, settings, message):
    assert main(["plan", str(toy), *own(toy, settings)]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_run_whose_only_source_gives_nothing_stops(toy, tmp_path):
    with pytest.raises(RunError, match=r"the sources of credit \(x\) give 0"):
        train(toy, tmp_path, *ALONE, "credit.x.source=OWN:Keeps", "run.max_idle_steps=1")


@pytest.mark.parametrize("name", ["hinted_teacher", "entropy_credit", "prefix_loss"])
def test_an_example_runs_as_its_docstring_says(toy, tmp_path, name):
    text = (ROOT / f"examples/{name}.py").read_text()
    settings = [
        each.replace("examples/", f"{ROOT}/examples/") for each in re.findall(r"[\w.]+=\S+", text.split('"""')[1])
    ]
    if name == "hinted_teacher":
        settings.append("credit.hint.text='='")  # the toy's tokenizer has eight characters
    record = read_metrics(train(toy, tmp_path, *settings[1:], "data.val_files=[]"))[-1]
    (spread,) = (value for key, value in record.items() if key.endswith("/advantage_std"))
    assert spread > 0 and record["actor/grad_norm"] > 0 and len(text.splitlines()) < 40
