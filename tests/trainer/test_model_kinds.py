"""Whole runs with experts, LoRA, context parallelism, YaRN and a PRM in a layout of its own."""

import json
import shutil
import signal

import peft
import pytest
import torch
import transformers

from prime_megatron.cli.export import export
from prime_megatron.cli.preflight import check_before_start
from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from tests.faults import fault, send
from tests.jobs import Forked, train
from tests.tiny import save_tiny
from tests.toy import make_toy, pure, read_metrics, read_weights, train_toy
from tests.trainer.test_resume import OFFLOAD, assert_same, distance

YARN = "model.config_overrides={rope_scaling: {rope_type: yarn, factor: 4, original_max_position_embeddings: 16}}"
KINDS = {"experts": [], "lora": ["lora={rank: 4, alpha: 16}", "actor.lr=3e-3"], "yarn": [YARN]}
COMMON = ["run.total_steps=3", "data.val_files=[]", "actor.prompts_per_update=3", "actor.max_tokens_per_micro_batch=64"]


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    dense = make_toy(tmp_path_factory.mktemp("dense"), tie_word_embeddings=True, max_position_embeddings=16)
    experts = make_toy(tmp_path_factory.mktemp("experts"), family="qwen3_moe", norm_topk_prob=True)
    save_tiny(experts.parent / "prm", family="mixtral", task="TokenClassification", seed=1, spread=0.4)
    return {"experts": experts, "lora": make_toy(tmp_path_factory.mktemp("lora"), family="qwen2"), "yarn": dense}


def settings(toys, kind, algorithm):
    return [*COMMON, *KINDS[kind], *([*pure(toys[kind]), "algorithm.kl_coef=0.05"] if algorithm == "pure" else [])]


@pytest.fixture(scope="module")
def one_rank(toys):
    def run(kind, algorithm="prime"):
        folder = toys[kind].with_name(algorithm)
        return folder if folder.exists() else train_toy(toys[kind], folder, *settings(toys, kind, algorithm))

    return run


def logits(model):
    return model(torch.arange(13).repeat(3)[None]).logits


@pytest.mark.parametrize("algorithm", ["prime", "pure"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_follows_the_trainer(toys, one_rank, kind, algorithm):
    run = one_rank(kind, algorithm)
    assert all(record["rollout/logprob_gap"] < 1e-5 for record in read_metrics(run))
    assert distance(run / "model", toys[kind].with_name("model")) > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_prime_starts_without_a_process_reward(toys, tmp_path, kind):
    train_toy(toys[kind], tmp_path, *settings(toys, kind, "prime"), "reward_model.update=after", "run.total_steps=2")
    first, second = read_metrics(tmp_path)
    assert first["reward/process"] == 0 != second["reward/process"]


def test_the_experts_load_is_reported_and_every_token_replayed(one_rank):
    for record in read_metrics(one_rank("experts")):
        assert 1 < record["moe/max_load"] <= record["moe/worst_layer_load"] <= 4
        assert record["moe/replayed_fraction"] == 1 and 0 <= record["moe/idle_fraction"] < 0.75


def test_replay_narrows_the_gap_in_bfloat16(toys, tmp_path):
    records = {}
    for replay in ("true", "false"):
        own = [f"rollout.router_replay={replay}", "model.dtype=bfloat16", "run.total_steps=1", "rollout.n=32"]
        (records[replay],) = read_metrics(train_toy(toys["experts"], tmp_path / replay, *COMMON, *own))
    assert records["false"]["moe/replayed_fraction"] == 0
    assert records["true"]["rollout/logprob_gap"] < records["false"]["rollout/logprob_gap"]


def test_carried_groups_keep_their_experts_across_a_resume(toys, tmp_path):
    stale = [*COMMON, "rollout.max_staleness=2"]
    whole = train_toy(toys["experts"], tmp_path / "whole", *stale)
    train_toy(toys["experts"], tmp_path / "run", *stale, "run.total_steps=1")
    assert_same(train_toy(toys["experts"], tmp_path / "run", *stale), whole)
    assert read_metrics(whole)[-1]["rollout/staleness"] > 0 and read_metrics(whole)[-1]["moe/replayed_fraction"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_exports_as_the_run_did(one_rank, tmp_path, kind):
    run = one_rank(kind)
    for name, folder in {"policy": "model", "reward_model": "reward_model"}.items():
        export(run, tmp_path / name, name)
        assert distance(tmp_path / name, run / folder) < 1e-7
        ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(x) for x in (tmp_path / name, run / folder))
        torch.testing.assert_close(logits(ours), logits(theirs))
        if kind == "yarn":
            assert ours.config.rope_parameters["rope_type"] == "yarn" and ours.config.rope_parameters["factor"] == 4
        if kind == "lora":
            for adapter in (tmp_path / name / "adapter", run / folder / "adapter"):
                torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), logits(ours))


def test_a_lora_checkpoint_holds_the_adapters_and_names_its_base(toys, tmp_path):
    base = shutil.copytree(toys["lora"].with_name("model"), tmp_path / "base")
    own = [*settings(toys, "lora", "prime"), f"model.path={base}", "run.total_steps=1"]
    run = train_toy(toys["lora"], tmp_path / "run", *own)
    index = torch.distributed.checkpoint.FileSystemReader(
        run / "checkpoints/step_000001/policy/weights"
    ).read_metadata()
    assert all("lora_" in name for name in index.state_dict_metadata)
    for change in ("lora.rank=0", "lora.alpha=1"):
        with pytest.raises(UserError, match=change.partition("=")[0]):
            train_toy(toys["lora"], run, *own, "run.total_steps=2", change)
        with pytest.raises(UserError, match="other LoRA settings"):
            train_toy(toys["lora"], tmp_path / "branch", *own, "run.total_steps=2", f"run.start_from={run}", change)
    save_tiny(base, family="qwen2", vocab_size=13, seed=5)
    with pytest.raises(UserError, match=r"needs its base .*changed since"):
        export(run, tmp_path / "out")


@pytest.mark.parametrize("more", [OFFLOAD, ["reward_model.path={model}", "reward_model.ref_path={model}", *OFFLOAD]])
def test_lora_is_the_same_offloaded_and_on_separate_bases(toys, one_rank, tmp_path, more):
    more = [each.format(model=toys["lora"].with_name("model")) for each in more]
    run = train_toy(toys["lora"], tmp_path, *settings(toys, "lora", "prime"), *more)
    assert all(distance(run / name, one_rank("lora") / name) == 0 for name in ("model", "reward_model"))


@pytest.mark.parametrize("kind", KINDS)
def test_eval_takes_the_run_and_its_checkpoint(toys, one_rank, kind):
    run, held_out, texts = one_rank(kind), f"data.val_files=[{toys[kind].with_name('val.jsonl')}]", []
    for number, source in enumerate((run, run / "checkpoints/step_000003")):
        Forked("eval", source, held_out, f"run.dir={run}/eval{number}").wait()
        (file,) = run.glob(f"eval{number}/eval/*/responses.jsonl")
        texts.append([json.loads(line)["response"] for line in file.read_text().splitlines()])
    assert texts[0] == texts[1] and len(texts[0]) == 6


def test_a_branch_may_change_the_rope_but_a_resumed_run_may_not(toys, one_rank, tmp_path):
    run, own = (
        shutil.copytree(one_rank("yarn"), tmp_path / "run"),
        [*settings(toys, "yarn", "prime"), "run.total_steps=4"],
    )
    for change in ("rope_scaling.factor=8", "rope_scaling=null"):
        with pytest.raises(UserError, match=r"model\.config_overrides\.rope_scaling\.factor: 4 ->"):
            train_toy(toys["yarn"], run, *own, f"model.config_overrides.{change}")
    longer = "model.config_overrides.rope_scaling.factor=8"
    train_toy(toys["yarn"], tmp_path / "branch", *own, longer, f"run.start_from={run}")
    assert json.loads((tmp_path / "branch/model/config.json").read_text())["rope_scaling"]["factor"] == 8


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("lora", ["parallel.expert=2"], "parallel.expert=2 needs a model with experts"),
        ("experts", ["parallel.expert=3"], "parallel.expert=3 must divide the model's 8 experts"),
        ("experts", ["parallel.expert=8"], "with parallel.expert=8 needs a multiple of 8 ranks"),
        ("experts", ["parallel={tensor: 2, sequence: false}"], "needs parallel.sequence=true"),
        ("lora", ["parallel={tensor: 2, context: 4}"], "parallel.context=4 must divide the model's 4 heads"),
        ("lora", ["parallel.context=2", "kernels.layers=transformer_engine"], "parallel.context works with the local"),
        ("lora", ["lora.rank=2", "kernels.layers=transformer_engine"], "lora.rank works with the local"),
        ("lora", ["reward_model.parallel.tensor=2"], "reward_model.parallel is for a step PRM"),
        ("lora", ["PURE", "reward_model.parallel.tensor=3"], "reward_model.parallel.tensor=3"),
        ("lora", ["PURE", "reward_model.parallel.tensr=2"], "did you mean reward_model.parallel.tensor"),
        ("lora", ["PURE", "reward_model.parallel.tensor=0"], "reward_model.parallel.tensor: "),
        ("yarn", [], "or see model.config_overrides"),
        ("yarn", ["model.config_overrides.max_positions=99"], "config_overrides.max_positions: .* no such key"),
        ("yarn", ["model.config_overrides.rope_scaling={factor: 4}"], "default takes no factor"),
        ("yarn", ["model.config_overrides.rope_scaling={type: yarn}"], "positive number for factor"),
        ("yarn", ["model.config_overrides.rope_scaling=yarn"], "rope_scaling takes keys"),
        ("yarn", ["model.config_overrides.rope_scaling={rope_type: dynamic, factor: 4}"], "'dynamic'"),
        ("yarn", ["model.config_overrides.max_position_embeddings=many"], "whole number for max_position"),
        ("experts", ["model.config_overrides.mlp_only_layers=[0]"], "mlp_only_layers"),
    ],
)
def test_refused_by_name_before_anything_loads(toys, kind, overrides, message):
    overrides = [key for each in overrides for key in (pure(toys[kind]) if each == "PURE" else [each])]
    with pytest.raises(UserError, match=message):
        check_before_start(load_config(str(toys[kind]), overrides), "train", 4)


def assert_near_run(run, expected, start):
    for ours, theirs in zip(read_metrics(run), read_metrics(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
    for name in ("model", "reward_model") if (expected / "reward_model").exists() else ("model",):
        ours, theirs, first = (read_weights(folder) for folder in (run / name, expected / name, start))
        error, change = (sum((theirs[key] - other[key]).square().sum() for key in first) for other in (ours, first))
        assert error < 1e-5 * change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "algorithm", "layouts"),
    [
        ("experts", "prime", ["{expert: 2}", "{tensor: 2}", "{expert: 2, tensor: 2, pipeline: 2}"]),
        ("experts", "pure", ["{expert: 2, pipeline: 2}", "{expert: 2, tensor: 2}", "{context: 2, expert: 2}"]),
        ("lora", "prime", ["{tensor: 2}", "{pipeline: 2}", "{}"]),
        ("lora", "pure", ["{pipeline: 2}", "{context: 2}", "{tensor: 2}"]),
        ("yarn", "prime", ["{context: 2}", "{context: 2, tensor: 2}", "{context: 2, pipeline: 2}"]),
        ("yarn", "pure", ["{context: 2, pipeline: 2}", "{context: 2}", "{context: 2, tensor: 2}"]),
    ],
)
def test_a_run_with_another_layout_at_each_step_equals_one_rank(toys, one_rank, tmp_path, kind, algorithm, layouts):
    for step, layout in enumerate(layouts, 1):
        own = [*settings(toys, kind, algorithm), f"parallel={layout}", f"run.total_steps={step}", *OFFLOAD]
        train(toys[kind], tmp_path, *own, ranks=max(load_config(str(toys[kind]), own).parallel.least_ranks, 2)).wait()
    assert_near_run(tmp_path, one_rank(kind, algorithm), toys[kind].with_name("model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "prm"),
    [
        ("lora", "{tensor: 2}", "{pipeline: 2}"),
        ("lora", "{pipeline: 2}", "{}"),
        ("experts", "{expert: 2}", "{tensor: 2}"),
    ],
)
def test_a_prm_in_its_own_layout(toys, one_rank, tmp_path, kind, layout, prm):
    own = [*settings(toys, kind, "pure"), f"parallel={layout}", f"reward_model.parallel={prm}"]
    assert "The PRM is on 2 × CPU" in train(toys[kind], tmp_path, *own, ranks=2).wait().text
    assert_near_run(tmp_path, one_rank(kind, "pure"), toys[kind].with_name("model"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [("experts", "{expert: 2}"), ("lora", "{context: 2}")])
def test_a_resumed_run_is_bit_identical(toys, tmp_path, kind, layout):
    own = [*settings(toys, kind, "prime"), f"parallel={layout}", "model.dtype=bfloat16"]
    train(toys[kind], tmp_path / "whole", *own, ranks=2).wait()
    train(toys[kind], tmp_path / "run", *own, ranks=2, faults=[fault("rollout", 3, send, signal.SIGTERM)]).wait()
    assert "checkpoint of step 2" in train(toys[kind], tmp_path / "run", *own, ranks=2).wait().text
    assert_same(tmp_path / "run", tmp_path / "whole")
