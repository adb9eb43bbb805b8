import pytest
import yaml

from prime_megatron.config import dump_config, load_config, verl
from prime_megatron.config.keys import config_keys
from prime_megatron.config.loading import presets
from prime_megatron.config.sources import model_roles
from prime_megatron.credit.critic import Critic
from prime_megatron.errors import UserError

MINIMAL = "run: {dir: out}\nmodel: {path: m}\ndata: {train_files: [a.jsonl]}\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text="", *overrides, base=MINIMAL):
        (tmp_path / "config.yaml").write_text(base + text)
        return load_config(str(tmp_path / "config.yaml"), overrides)

    return loaded


def test_scientific_notation_is_a_number(load):
    config = load("actor: {lr: 1e-6}", "reward_model.credit_assignment=5e-2")
    assert (config.actor.lr, config.reward_model.credit_assignment) == (1e-6, 0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("actor: {lrr: 1}", r"unknown key actor\.lrr; did you mean actor\.lr\?"),
        ("rollout: {prompts_per_step: 1}", r"did you mean data\.prompts_per_step"),
        ("algoritm: {name: dapo}", r"did you mean algorithm\?"),
        ("actor:\n  lr: 1\n  lr: 2", r"(?s)the key lr is repeated.*line 6"),
        ("actor: {lr: fast}", r"actor\.lr: .*number.*'fast'"),
        ("actor: {lr: .nan}", r"actor\.lr"),
        ("actor: {lr: true}", r"actor\.lr"),
        ("actor: 3", "actor is a section"),
        ("actor: [", "cannot read the config"),
        ("algorithm: {name: a2c}", r"algorithm\.name: .*one of prime, pure"),
        ("reward_model: {credit_assignment: min}", r"credit_assignment: .*strict min-form"),
        ("extends: config.yaml", "extends itself"),
        ("extends: quickstrat", "neither a config file nor a preset.*quickstart"),
        ("rollout: {n: 1}", "baseline"),
        ("algorithm: {overlong_buffer: {enable: true, len: 9999}}", "longer than data.max_response_length"),
        ("algorithm: {name: pure}", r"reward_model\.path"),
        ("algorithm: {gamma: 0.9}", "PURE"),
        ("algorithm: {reward_dpo_coef: 0, reward_gt_coef: 0}", "no reward"),
        ("rollout: {top_p: 0.9}\nactor: {tis_imp_ratio_cap: 2}", "incomparable"),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_missing_keys_are_named(load):
    with pytest.raises(UserError, match=r"run\.dir is required\nmodel\.path is required"):
        load(base="algorithm: {name: grpo}")


def test_the_algorithm_sets_defaults_and_the_user_overrides_them(load):
    config = load("algorithm: {name: dapo}", "actor.clip_ratio_high=0.3")
    assert (config.actor.clip_ratio_c, config.actor.clip_ratio_high, config.reward.wrong_score) == (10, 0.3, -1)
    assert "reference" not in [role.name for role in model_roles(config)]
    assert load("reward_model: {update: reverse}").reward_model.loss_type == "dpo"


def test_extends_merges_sections_and_replaces_the_run_length(load):
    config = load(base="extends: quickstart\nrun: {total_epochs: 2}\nactor:\n")
    assert (config.run.total_steps, config.run.total_epochs, config.data.max_response_length) == (None, 2, 32)


def test_text_overrides_stay_as_typed(load):
    config = load("", "run.dir=007", "data.math_instruction=End with: #### and a number", "model.path=1e5")
    assert (str(config.run.dir), config.data.math_instruction) == ("007", "End with: #### and a number")
    assert load(base=dump_config(config)) == config


@pytest.mark.parametrize("name", presets())
def test_a_resolved_config_loads_as_itself(load, name):
    assert load(base=dump_config(load_config(name))) == load_config(name)


def test_numbers_and_dates_are_read_as_in_yaml_1_2(load):
    config = load("cluster: {time_limit_minutes: 060, job_name: 2025-13-01}", "run.seed=0x10", "rollout.n=0o10")
    assert (config.cluster.time_limit_minutes, config.cluster.job_name) == (60, "2025-13-01")
    assert (config.run.seed, config.rollout.n) == (16, 8)
    with pytest.raises(UserError, match=r"time_limit_minutes: give a number of minutes.*'24:00:00'"):
        load("", "cluster.time_limit_minutes=24:00:00")


@pytest.mark.parametrize("name", ["08", "060", "0o7", "1:30", "1e3", "2025-01-01", "1_000"])
def test_text_that_looks_like_a_number_survives_a_dump(load, name):
    config = load("", f"cluster.job_name={name}")
    assert (
        load(base=dump_config(config)).cluster.job_name
        == yaml.safe_load(dump_config(config))["cluster"]["job_name"]
        == name
    )


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "override"),
    [
        (LAUGHS, "run.seed=1"),
        (LAUGHS.replace("[x, x]", "{x: 1}").replace(" [", " {<<: [").replace("]", "]}"), "run.seed=1"),
        ("actor: &a {lr: *a}", "run.seed=1"),
        ("actor: " + "[" * 5000 + "]" * 5000, "run.seed=1"),
        ("actor: {lr: !!timestamp 2025-13-01}", "run.seed=1"),
        ("", "run.seed=" + "9" * 5000),
        ("", "actor=" + "[" * 5000),
        ("", "a." * 5000 + "a=1"),
    ],
    ids=["aliases", "merges", "a cycle", "nesting", "a date", "digits", "a nested value", "a nested key"],
)
def test_hostile_yaml_is_one_short_message(load, text, override):
    with pytest.raises(UserError) as caught:
        load(text, override)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("data.train_batch_size=8", "ours is data.prompts_per_step"),
        ("actor_rollout_ref.rollout.n=8", "ours is rollout.n"),
        ("+actor_rollout_ref.actor.optim.lr=1e-6", "ours is actor.lr"),
        ("actor.entropy_coeff=0", "ours is actor.entropy_coef"),
        ("reward_model.model.optim.lr=1e-6", "ours is reward_model.lr"),
        ("trainer={save_freq: 5, nnodes: 2}", "ours is cluster.nodes"),
        ("algorithm.adv_estimator=rloo", "`prime` here"),
        ("actor_rollout_ref.model.use_remove_padding=true", "always on"),
    ],
)
def test_a_key_of_verl_gets_ours_as_its_hint(load, override, hint):
    with pytest.raises(UserError, match=hint):
        load("", override)


def test_every_hint_names_a_real_key():
    keys = {*dict(config_keys()), *(f"credit.critic.{option}" for option in Critic.OPTIONS)}
    assert [
        ours for ours in verl._OURS.values() if "." in ours.split()[0] and ours.split()[0].rstrip(":") not in keys
    ] == []
