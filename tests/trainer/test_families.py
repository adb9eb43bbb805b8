"""Whole runs of the families whose layers differ, as policy, reference, reward model and step PRM."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from prime_megatron.cli.export import export
from prime_megatron.cli.preflight import check_before_start
from prime_megatron.config import load_config
from prime_megatron.errors import UserError
from tests.ranks import on_ranks
from tests.tiny import save_tiny
from tests.toy import make_toy, pure, read_metrics, read_weights, train_toy

pytestmark = pytest.mark.slow

FAMILIES = ("smollm3", "gemma3", "qwen3_5", "qwen3_5_moe")
COMMON = ["run.total_steps=3", "data.val_files=[]", "actor.prompts_per_update=3", "actor.max_tokens_per_micro_batch=64"]
LAYOUT_OF_STEP = {1: "{tensor: 2}", 2: "{pipeline: 2}", 3: "{}"}
LORA = ["lora={rank: 4, alpha: 16}", "actor.lr=3e-3", "run.total_steps=1"]
TOKENS = torch.arange(13).repeat(3)[None]


def settings(config, algorithm):
    return [*COMMON, *([*pure(config), "algorithm.kl_coef=0.05"] if algorithm == "pure" else [])]


def save_prm(folder, family):
    """transformers has no token classifier for some families, so a language model gets the head here."""
    save_tiny(folder, family=family, seed=1, spread=0.3)
    score = {"score.weight": torch.randn(2, 32, generator=torch.Generator().manual_seed(0))}
    save_file(read_weights(folder) | score, folder / "model.safetensors")


def on_two_ranks(root):
    for family in FAMILIES:
        config = Path(root) / family / "config.yaml"
        for algorithm in ("prime", "pure"):
            own = settings(config, algorithm)
            for step, layout in LAYOUT_OF_STEP.items():
                train_toy(
                    config, config.with_name(f"{algorithm}-2"), *own, f"parallel={layout}", f"run.total_steps={step}"
                )
        if family in ("gemma3", "qwen3_5_moe"):
            own = [*COMMON, "parallel.tensor=2", "model.dtype=bfloat16"]
            for name, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
                train_toy(config, config.with_name(name), *own, f"run.total_steps={steps}")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for family in FAMILIES:
        config = make_toy(root / family, family=family, tie_word_embeddings=family in ("smollm3", "qwen3_5"))
        shutil.rmtree(config.with_name("prm"))
        save_prm(config.with_name("prm"), family)
        for algorithm in ("prime", "pure"):
            train_toy(config, config.with_name(f"{algorithm}-1"), *settings(config, algorithm))
    on_ranks(2, on_two_ranks, root, timeout=900)
    return root


def load(folder):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def flat(folder):
    return torch.cat([parameter.detach().flatten() for parameter in load(folder).parameters()])


@pytest.mark.parametrize("algorithm", ["prime", "pure"])
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_under_tp_pp_and_dp_equal_one_ranks(root, family, algorithm):
    """Each step has another layout, so each also reads the checkpoint that another layout wrote."""
    one, two = (root / family / f"{algorithm}-{ranks}" for ranks in (1, 2))
    assert len(read_metrics(one)) == 3 and any(record["reward/process"] for record in read_metrics(one))
    for ours, theirs in zip(read_metrics(two), read_metrics(one), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5) and ours["rollout/logprob_gap"] < 1e-5
    for name in ("model", "reward_model") if algorithm == "prime" else ("model",):
        change = (flat(one / name) - flat(root / family / "model")).norm()
        assert (flat(two / name) - flat(one / name)).norm() < 3e-3 * change


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_resumed_run_is_bit_identical(root, family):
    whole, resumed = root / family / "whole", root / family / "resumed"
    assert read_metrics(resumed) == read_metrics(whole)
    files = [*whole.glob("*model/*.safetensors"), *whole.glob("checkpoints/step_000002/*/*/*.distcp")]
    assert len(files) == 2 * (2 + 3 * 2)  # for two models: text and vision weights, and three states from two ranks
    for path in files:
        assert (resumed / path.relative_to(whole)).read_bytes() == path.read_bytes(), path


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_checkpoint_exports_the_vision_tower_without_the_original(root, tmp_path, family):
    run, original = root / family / "prime-2", root / family / "model"
    tower = {name: tensor for name, tensor in read_weights(original).items() if "vis" in name}
    moved = original.rename(tmp_path / "moved")
    try:
        export(run, tmp_path / "out")
    finally:
        moved.rename(original)
    assert torch.equal(flat(tmp_path / "out"), flat(run / "model"))
    assert tower and all(torch.equal(read_weights(tmp_path / "out")[name], tensor) for name, tensor in tower.items())


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_peft_loads_an_adapter_onto_the_vision_checkpoint(root, tmp_path, family):
    run, base = train_toy(root / family / "config.yaml", tmp_path / "run", *COMMON, *LORA), root / family / "model"
    export(run, tmp_path / "out")
    assert torch.equal(flat(tmp_path / "out"), flat(run / "model")) and not list(run.rglob("untrained*"))
    expected = load(run / "model")(TOKENS).logits
    assert not torch.allclose(load(base)(TOKENS).logits, expected, atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(load(base), run / "model/adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, expected)


def test_too_many_experts_are_refused_for_replay_alone(root):
    config, many = str(root / "qwen3_5_moe/config.yaml"), "model.config_overrides.num_experts=512"
    with pytest.raises(UserError, match=r"512 experts.*rollout\.router_replay=false"):
        check_before_start(load_config(config, [many]), "train", 1)
    check_before_start(load_config(config, [many, "rollout.router_replay=false"]), "train", 1)
