"""Step PRMs as sources of credit: PURE through the documented API, the `prm` source, and a step head that learns."""

import json
from pathlib import Path

import pytest
import torch

from prime_megatron.cli.export import export
from prime_megatron.cli.preflight import check_before_start
from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from prime_megatron.runs.implicit_reference import reference_in_run
from tests.ranks import on_ranks
from tests.toy import make_toy, pure, read_metrics, read_weights, train_toy

EXAMPLE = Path(__file__).parents[2] / "examples/pure.py"
SOURCES_ALONE = ["algorithm.name=grpo", "algorithm.advantage=none", "data.val_files=[]"]
TRAINED = "credit_models/online.prm"
OWN_CODE = """
import torch
from prime_megatron import CreditSource, StepModel


def few_zeros(steps):
    return [1 - 2 * step.count("0") / max(len(step), 1) for step in steps]


class OnlinePrm(CreditSource):
    def __init__(self, path, label=0.8, **options):
        self.prm, self.label = StepModel(path, lr=0.01, adam_eps=1e-3, max_length=20, **options), label

    def advantages(self, batch):
        return self.prm.scores(batch).nan_to_num().sum(1, keepdim=True) * batch.mask

    def learn(self, batch):
        labels = self.label * batch.acc[:, None].expand(batch.mask.shape).clone()
        labels[0] = torch.nan
        chances = (1 + self.prm.scores(batch)) / 2
        has_text = torch.tensor([bool(text.strip()) for text in batch.responses])[:, None]
        taught = batch.step_ends & has_text & ~(chances + labels).isnan()
        losses = -labels * chances.log() - (1 - labels) * (1 - chances).log()
        self.log(expected_loss=losses[taught].mean(), unread=chances.isnan().sum(), **self.prm.update(batch, labels))
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("step_sources"))
    config.with_name("own.py").write_text(OWN_CODE)
    return config


def assert_same_weights(run, other, folder="model", atol=2e-6):
    torch.testing.assert_close(read_weights(run / folder), read_weights(other / folder), atol=atol, rtol=0)


def assert_moved(run, start):
    before = read_weights(start)
    assert max((tensor - before[name]).abs().max() for name, tensor in read_weights(run).items()) > 1e-4


def test_pure_can_be_written_with_the_documented_api(toy, tmp_path):
    built_in = train_toy(toy, tmp_path / "built_in", *pure(toy), "algorithm.kl_coef=0.5", "data.val_files=[]")
    source = f"credit.pure={{source: '{EXAMPLE}:MinForm', path: {toy.with_name('prm')}, kl_coef: 0.5}}"
    own = train_toy(toy, tmp_path / "own", *SOURCES_ALONE, source)
    assert_same_weights(own, built_in)
    assert_moved(own / "model", toy.with_name("model"))
    assert read_metrics(own)[-1]["credit/pure/score"] == pytest.approx(
        read_metrics(built_in)[-1]["prm/score"], abs=1e-5
    )
    assert len(EXAMPLE.read_text().splitlines()) < 40


@pytest.mark.parametrize("scorer", ["path", "function"])
def test_the_prm_source_is_pure_without_its_outcome(toy, tmp_path, scorer):
    options = {
        "path": f"path: {toy.with_name('prm')}, max_length: 20",
        "function": f"function: '{toy.with_name('own.py')}:few_zeros'",
    }[scorer]
    settings = ["algorithm={name: pure, verifiable_reward_coef: 0, kl_coef: 0}", f"reward_model={{{options}}}"]
    recipe = train_toy(toy, tmp_path / "recipe", *settings, "data.val_files=[]")
    source = train_toy(toy, tmp_path / "source", *SOURCES_ALONE, f"credit.steps={{source: prm, {options}}}")
    assert_same_weights(source, recipe)
    assert_moved(source / "model", toy.with_name("model"))


def online(toy, *options):
    toy = Path(toy)
    options = ", ".join([f"source: '{toy.with_name('own.py')}:OnlinePrm'", f"path: {toy.with_name('prm')}", *options])
    return ["algorithm.name=grpo", "data.val_files=[]", f"credit.online={{{options}}}"]


@pytest.fixture(scope="module")
def online_run(toy):
    return train_toy(toy, toy.with_name("online"), *online(toy))


def test_a_step_head_learns_its_labels_and_is_exported_by_its_roles_name(toy, online_run, tmp_path):
    records = [record for record in read_metrics(online_run) if "credit/online/loss" in record]
    assert len(records) == 2 and sum(record["credit/online/unread"] for record in records) > 0
    for record in records:
        assert record["credit/online/loss"] == pytest.approx(record["credit/online/expected_loss"], rel=1e-4)
    assert_moved(online_run / TRAINED, toy.with_name("prm"))
    export(online_run, tmp_path / TRAINED, "online.prm")
    assert_same_weights(tmp_path, online_run, TRAINED, atol=0)
    assert json.loads((tmp_path / TRAINED / "config.json").read_text())["prm_format"] == "separator"


def test_a_step_head_resumes_exactly(toy, online_run, tmp_path):
    train_toy(toy, tmp_path, *online(toy), "run.total_steps=1")
    train_toy(toy, tmp_path, *online(toy))
    for folder in ("model", TRAINED):
        assert_same_weights(tmp_path, online_run, folder, atol=0)


LAYOUTS = {"tensor": ["parallel: {tensor: 2}"], "pipeline": ["parallel: {pipeline: 2}"], "data": []}


def in_layouts(toy, folder):
    for name, options in LAYOUTS.items():
        train_toy(toy, Path(folder, name), *online(toy, *options))


@pytest.mark.slow
def test_a_step_head_learns_the_same_in_a_layout_of_its_own(toy, online_run, tmp_path):
    on_ranks(2, in_layouts, toy, tmp_path)
    for name in LAYOUTS:
        for folder in ("model", TRAINED):
            assert_same_weights(tmp_path / name, online_run, folder, atol=2e-5)


def test_mistakes_are_named(toy, tmp_path):
    with pytest.raises(UserError, match=r"online\.prm: a step's label must be between 0 and 1"):
        train_toy(toy, tmp_path, *online(toy, "label: 2"))
    with pytest.raises(UserError, match=r"credit\.online\.parallel\.tensor=3"):
        check_before_start(load_config(toy, online(toy, "parallel: {tensor: 3}")), "train", 3)
    with pytest.raises(UserError, match="needs a step PRM in `path`"):
        check_before_start(load_config(toy, ["credit.steps={source: prm}"]), "train", 1)


def test_only_an_implicit_sources_model_has_a_reference():
    credit = {"a": {"source": "implicit", "ref_path": "its own"}, "b": {"source": "my.py:Own"}}
    config = {"model": {"path": "start"}, "reward_model": {"ref_path": None}, "credit": credit}
    roles = ("reward_model", "a.reward_model", "b.reward_model", "policy")
    assert [reference_in_run(config, role) for role in roles] == ["start", "its own", None, None]
