"""A key says at its field when it is used and whether a resume may change it, and the `credit` section is read."""

import pytest

from prime_megatron.config import dump_config, load_config
from prime_megatron.config.keys import KeyUsage, config_keys, usage_of
from prime_megatron.config.migration import migrated
from prime_megatron.config.unused import Situation, unused_key_warnings
from prime_megatron.errors import UserError
from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.settings.usage import FIXED, REGENERATES, TRAIN, OnChange, Readers
from prime_megatron.trainer.inputs.identity import Identity, with_contents
from prime_megatron.trainer.resuming import check_continues

BASE = {"run.dir": "run", "model.path": "a/b", "algorithm.name": "grpo"}
SOURCE = """
from prime_megatron.credit.models import ValueModel
from prime_megatron.credit.source import CreditSource

class Critic(CreditSource):
    def __init__(self, start=None, text=""):
        self.critic = ValueModel(start, lr=1e-3)

    def advantages(self, batch): ...
"""


def test_every_key_says_who_reads_it_and_what_a_change_does():
    for key, _ in config_keys():
        assert usage_of(key).marked(Readers) and usage_of(key).marked(OnChange), key


def test_a_key_that_says_nothing_cannot_change():
    assert KeyUsage((TRAIN,)).on_change == FIXED | REGENERATES


@pytest.mark.parametrize("command", ["train", "sft", "train-prm", "eval", "score", "label", "audit"])
def test_every_condition_can_be_judged_and_worded(command):
    situation = Situation(load_config("pure_7b", ["eval.n=2"]), command)
    reasons = {situation.why_unused(key) for key, _ in config_keys()}
    assert None in reasons and not any("{" in reason for reason in reasons - {None})


def test_only_the_rope_entries_of_the_overrides_are_fixed():
    assert FIXED in usage_of("model.config_overrides.rope_scaling.factor").on_change
    assert FIXED not in usage_of("model.config_overrides.max_position_embeddings").on_change


def test_a_source_in_credit_gives_the_keys_of_its_models_an_effect():
    keys = ["offload.reward_model=true", "kernels.step_weights=torch"]
    assert len(unused_key_warnings(load_config(BASE, keys), "vllm")) == 2
    assert unused_key_warnings(load_config(BASE, [*keys, "credit.steps={source: prm, path: c/d}"]), "vllm") == []


def test_an_entry_of_credit_is_merged_dumped_and_dropped(tmp_path):
    (tmp_path / "a.yaml").write_text(dump_config(load_config(BASE, ["credit.t={source: teacher, path: c/d}"])))
    entry = load_config(tmp_path / "a.yaml", ["credit.t.weight=0.5"]).credit["t"]
    assert (entry.source, entry.weight, entry.options) == ("teacher", 0.5, {"path": "c/d"})
    assert load_config(tmp_path / "a.yaml", ["credit.t=null"]).credit == {}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("credit.source=prm", "Each source has a name"),
        ("credit.a.weight=2", "credit.a.source is required: one of implicit"),
        ("credit.a={source: critc}", "credit.a.source: write it as one of"),
        ("credit.a={source: prm, weight: much}", "credit.a.weight: .* not 'much'"),
        ("credit={'a/b': {source: prm}}", "credit.a/b: a source's name"),
        ("credits.a.source=prm", r"did you mean credit\?"),
        ("kernels.products=auto", "kernels.products went with the Numba and AVX-512 kernels; delete the key"),
        ("kernels.elementwise=numba", "the numba kernels were removed; write auto"),
    ],
)
def test_a_mistake_is_explained(override, message):
    with pytest.raises(UserError, match=message):
        load_config(BASE, [override])


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Returns the keys that a resume lists, for a run with a source of the user's and a built-in one."""
    monkeypatch.chdir(tmp_path)
    for name in ("own.py", "moved.py"):
        (tmp_path / name).write_text(SOURCE)
    credit = {"own": {"source": "own.py:Critic", "start": "c/d"}, "prime": {"source": "implicit"}}
    before, models = load_config(BASE | {"credit": credit}), {"model.path": "m", "credit.own.critic": "c"}
    contents = with_contents(Identity("train", models), before).contents
    manifest = Manifest("train", 5, 0, None, {}, models, before.model_dump(mode="json"), contents=contents)

    def listed(*overrides, critic="c"):
        config = load_config(BASE | {"credit": credit}, overrides)
        identity = with_contents(Identity("train", models | {"credit.own.critic": critic}), config)
        return [line.partition(":")[0] for line in check_continues(manifest, config, identity)]

    return listed


@pytest.mark.parametrize("change", ["credit.own.source=moved.py:Critic", "credit.own.start=e/f", "credit.prime.lr=0.1"])
def test_a_sources_files_may_move_and_a_built_in_ones_rate_may_change(resume, change):
    assert resume(change) == [change.partition("=")[0]]


@pytest.mark.parametrize(
    "change",
    [
        "credit.own.weight=2",
        "credit.own.text=a",
        "credit.own=null",
        "credit.prime.beta_train=1",
        "credit.t.source=implicit",
    ],
)
def test_any_other_change_of_a_source_is_refused(resume, change):
    with pytest.raises(UserError, match=change.partition("=")[0]):
        resume(change)


def test_other_weights_for_a_sources_model_are_refused_and_an_edit_is_listed(resume, tmp_path):
    with pytest.raises(UserError, match=r"credit.own.critic \(the contents differ\)"):
        resume(critic="other")
    (tmp_path / "own.py").write_text(SOURCE + "\n")
    assert resume() == ["credit.own.source"]


@pytest.mark.parametrize(("cap", "dtype"), [(2.0, "fp8"), (-1.0, "auto")])
def test_a_stored_fp8_cache_becomes_its_key_if_the_run_had_importance_weights(cap, dtype):
    stored = {"rollout": {"vllm_options": {"kv_cache_dtype": "fp8_e4m3"}}, "actor": {"tis_imp_ratio_cap": cap}}
    rollout = load_config(BASE | migrated(stored)).rollout
    assert (rollout.kv_cache_dtype, rollout.vllm_options) == (dtype, {})


def test_a_recipes_source_that_is_dropped_stays_dropped_in_the_stored_config(tmp_path):
    config = load_config(BASE, ["algorithm.name=ppo", "credit={critic: null, q: {source: implicit}}"])
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert list(config.credit) == list(load_config(tmp_path / "stored.yaml").credit) == ["q"]
