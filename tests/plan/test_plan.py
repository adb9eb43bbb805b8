import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.credit.roles import Role
from prime_megatron.kernels.choice import Kernels
from prime_megatron.models.architecture import Architecture
from prime_megatron.plan import memory_warning
from prime_megatron.plan.activations import Pass
from prime_megatron.plan.engines import engine_memory
from prime_megatron.plan.job import GIB, USABLE_SHARE, Device, Job, PlannedModel, gpu_named
from prime_megatron.plan.memory import offloaded_bytes, peak_bytes, peaks
from prime_megatron.plan.shapes import SHAPES
from prime_megatron.plan.state import parameter_count, state_bytes
from prime_megatron.settings.optimizer import OptimizerConfig
from tests.ranks import ROOT, on_ranks

# Every fused parameter of these is a multiple of 64 elements on two ranks, as in published models.
ALIGNED = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 131}
MODELS = {
    "untied": {"family": "qwen2", **ALIGNED},
    "tied": {"family": "qwen3", "tie_word_embeddings": True, "head_dim": 64, **ALIGNED},
    "some_biases": {"family": "llama", "attention_bias": True, **ALIGNED},
    "unaligned": {"family": "qwen3", "tie_word_embeddings": True, "hidden_size": 24},
    "gemma3": {"family": "gemma3_text", "head_dim": 64, **ALIGNED},
    "unaligned_qwen3_5": {"family": "qwen3_5_text", **ALIGNED},  # its stages have different kinds of layers
    "prm": {"family": "qwen2", "task": "TokenClassification", "tie_word_embeddings": True, **ALIGNED},
}


def job_of(preset, *overrides, ranks=8, engine="vllm"):
    return Job.create(load_config(preset, overrides), ranks, gpu_named("h100"), "bfloat16", engine)


def plan(capsys, *arguments, status=0):
    assert main(["plan", *arguments]) == status
    return "".join(capsys.readouterr())


def suggested(text):
    return [line.split() for line in text.splitlines() if line.startswith("  ") and "=" in line.split()[0]]


def planned_model(model, trainable, lora_rank=0):
    optimizer = OptimizerConfig() if trainable else None
    role = Role("policy", "model.path", "", model.mesh.layout, optimizer=optimizer, lora_rank=lora_rank)
    return PlannedModel(role, model.architecture, model.head)


def stored(tensors):
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def compare_with_megatron(folder):
    import torch.distributed as dist

    from prime_megatron.backend.learner import Learner
    from prime_megatron.backend.model import Model
    from prime_megatron.backend.startup import start_runtime
    from prime_megatron.distributed.world import gather

    ranks = dist.get_world_size()
    for tensor, pipeline in [(1, 1), (2, 1), (1, 2)][: 1 if ranks == 1 else 3]:
        for dtype in ("bfloat16", "float32"):
            layout = [f"parallel.tensor={tensor}", f"parallel.pipeline={pipeline}", f"model.dtype={dtype}"]
            config = load_config("prime_7b", layout)
            runtime, job = (
                start_runtime(config.parallel, config.model, config.kernels),
                Job(config, (), ranks, Device("CPU", 0, False), dtype, "embedded"),
            )
            stage = runtime.mesh.groups.pp.rank()
            for name, trainable in [*((name, name != "prm") for name in MODELS), ("tied", False)]:
                model = Model(Path(folder) / name, runtime, trainable=trainable, classify=name == "prm")
                learner = Learner(model, config.actor) if trainable else None
                real = {
                    "weights": stored(model.trunk.parameters()),
                    "gradients": stored(learner.gradient_buffers) if learner else 0,
                    "optimizer": stored(learner.optimizer_tensors) if learner else 0,
                }
                same_stage = [each for at, each in gather((stage, real)) if at == stage]
                real = {part: max(each[part] for each in same_stage) for part in real}
                planned = state_bytes(job, planned_model(model, trainable), stage)
                if (
                    name.startswith("unaligned") and job.replicas > 1
                ):  # gaps in a rank's part of the buffer have no state
                    assert real.pop("optimizer") <= planned.pop("optimizer")
                assert planned == real, (name, layout, stage)


def compare_experts_and_adapters(folder):
    import torch.distributed as dist

    from prime_megatron.backend.learner import Learner
    from prime_megatron.backend.lora import LoraModel
    from prime_megatron.backend.model import Model
    from prime_megatron.backend.startup import start_runtime
    from prime_megatron.models.tensors import Adapter
    from tests.tiny import save_tiny

    ranks = dist.get_world_size()
    save_tiny(folder := Path(folder) / f"experts{dist.get_rank()}", family="qwen3_moe", head_dim=64, hidden_size=64)
    for layout in ["", "expert: 2", "tensor: 2", "tensor: 2, expert: 2", "context: 2"][: 1 if ranks == 1 else None]:
        config = load_config("quickstart", [f"parallel={{{layout}}}", "model.dtype=bfloat16"])
        runtime = start_runtime(config.parallel, config.model, config.kernels)
        job = Job(config, (), ranks, Device("CPU", 0, False), "bfloat16", "embedded")
        for rank in (0, 8):
            model = Model(folder, runtime, trainable=not rank)
            model = LoraModel(model, Adapter(rank, 1.0, ""), "") if rank else model
            learner = Learner(model, config.actor)
            real = map(stored, (model.module.parameters(), learner.gradient_buffers, learner.optimizer_tensors))
            planned = state_bytes(job, planned_model(model, True, rank), 0)
            assert list(planned.values()) == pytest.approx(list(real), rel=0.02), (layout, rank)


def compare_all(folder):
    compare_with_megatron(folder)
    compare_experts_and_adapters(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from tests.tiny import save_tiny

    folder = tmp_path_factory.mktemp("models")
    for name, options in MODELS.items():
        save_tiny(folder / name, **options)
    return folder


def test_state_is_exact_on_one_rank(models):
    from prime_megatron.distributed.world import join_world

    join_world()
    compare_all(models)


@pytest.mark.slow
def test_state_is_exact_under_data_tensor_and_pipeline_parallelism(models):
    on_ranks(2, compare_all, models)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["17M grpo tensor=2", "7M grpo data=2"])
def test_the_peak_is_within_a_fifth_of_measured_steps(case):
    command = [sys.executable, "-m", "benchmarks.memory", "--only", case]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and f"| {case} |" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("name", SHAPES)
def test_shipped_shapes_have_as_many_parameters_as_transformers_builds(name):
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES[name])).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert parameter_count(Architecture.from_config(SHAPES[name])) == model.num_parameters()


def test_a_step_in_words(capsys):
    text = plan(capsys, "prime_7b", "data.prompts_per_step=100", "reward_model.prompts_per_update=500")
    assert "Trains on 100 prompts with 4 responses each: 400 responses." in text
    assert "Draws up to 400 prompts (1,600 responses)" in text
    assert "up to 1,228,800 response tokens" in text
    assert "Updates the policy 2 times, each on 64 prompts (256 responses); the last on 36 prompts." in text
    assert "Updates the reward model once, on 100 prompts" in text


@pytest.mark.parametrize(
    ("overrides", "phases"),
    [
        ([], {"scoring", "reward_update"}),
        (["reward_model.update=none"], {"scoring"}),
        (["algorithm.name=grpo"], {"scoring"}),
        (["algorithm.name=grpo", "actor.prompts_per_update=null"], set()),
    ],
)
def test_only_phases_that_run_are_listed(overrides, phases):
    assert peaks(job_of("prime_7b", *overrides)).keys() == {"loading", "sync", "rollout", "policy_update"} | phases


def test_what_is_offloaded_leaves_the_gpu_for_the_host():
    def job(offload):
        return job_of("prime_7b", *(f"offload.{key}={offload}" for key in ("optimizer", "reference", "reward_model")))

    kept, offloaded = peaks(job(False)), peaks(job(True))
    assert offloaded_bytes(job(False)) == offloaded["rollout"].optimizer == 0
    assert kept["rollout"].total - offloaded["rollout"].total == offloaded_bytes(job(True))
    assert kept["policy_update"].optimizer == 2 * offloaded["policy_update"].optimizer


def test_vllm_takes_its_share_of_the_gpu():
    job = job_of("prime_7b", "offload.policy=true", "rollout.gpu_memory_utilization=0.5")
    assert peaks(job)["rollout"].total == job.device.total_bytes // 2


def test_an_fp8_cache_holds_twice_the_tokens_and_vllms_own_sizes_count(capsys):
    def cached(*overrides):
        return engine_memory(job_of("prime_7b", *overrides)).cached_tokens

    fp8 = ["rollout.kv_cache_dtype=fp8"]
    assert cached(*fp8) // 2 == cached()
    assert f"each caching {cached(*fp8):,} tokens in FP8" in plan(capsys, "prime_7b", *fp8)
    # 28 layers have keys and values for 4 heads of 128.
    assert cached(*fp8, f"rollout.vllm_options.kv_cache_memory_bytes={28 * 2 * 4 * 128 * 5000}") == 5000
    assert cached("rollout.vllm_options={num_gpu_blocks_override: 300, block_size: 32}") == 9600


def test_vllm_keeps_its_cache_through_a_sync_on_rollout_ranks():
    job = job_of("prime_7b", "rollout.ranks=4", "rollout.gpu_memory_utilization=0.85")
    assert peaks(job)["sync"].kv_cache == peaks(job)["rollout"].kv_cache > 45 * GIB
    assert peaks(job_of("prime_7b"))["sync"].kv_cache == 0


def test_a_background_save_counts_in_host_memory(capsys):
    # Two models of 7.6 billion parameters, at 12 bytes each, on two nodes.
    assert "While a checkpoint is written: 85.1 GiB" in plan(capsys, "prime_7b", "cluster.nodes=2")
    for never in ("checkpoint.in_background=false", "checkpoint={every_steps: 0, every_minutes: 0}"):
        assert "While a checkpoint" not in plan(capsys, "prime_7b", never)
    job = cpu_job()
    size = int((peak_bytes(job) + offloaded_bytes(job) + GIB) / USABLE_SHARE)
    warning = memory_warning(job.config, 1, size, on_gpu=False, dtype="bfloat16", engine="embedded")
    assert "in the background" in warning and suggested(warning)[0] == ["checkpoint.in_background=false"]


def test_selective_recomputation_lies_between_the_other_two_and_is_suggested_before_full(capsys):
    kept, selective, full = (
        peaks(job_of("dapo_32b", f"model.recompute_activations={value}", ranks=128))["policy_update"].activations
        for value in ("false", "selective", "true")
    )
    assert kept > 1.5 * selective > 3 * full
    assert "the MLPs' activations are recomputed" in plan(capsys, "dapo_32b", "model.recompute_activations=selective")
    text = plan(capsys, "prime_7b_lora", "--gpu", "37", "offload.reference=true", "rollout.gpu_memory_utilization=0.8")
    assert ["model.recompute_activations=selective"] in suggested(text)


def test_a_long_response_is_a_pack_of_its_own(capsys):
    def activations(budget):
        return peaks(job_of("pure_7b", f"actor.max_tokens_per_micro_batch={budget}"))["policy_update"].activations

    assert activations(100) == activations(8192) < 0.6 * activations(16384)
    assert "8,192 tokens (one longest sequence" in plan(capsys, "pure_7b", "actor.max_tokens_per_micro_batch=100")


def test_the_first_stage_holds_a_pack_for_every_stage():
    def first_stage(pipeline):
        job = job_of("pure_7b", f"parallel.pipeline={pipeline}")
        return Pass(job, job.models[0], 0, 64).training_bytes()

    assert first_stage(4) == pytest.approx(first_stage(1), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["prime_7b", "parallel.tensor=1"], 0),
        (["prime_7b", "rollout.engine=embedded"], 0),
        (["prime_7b", "rollout.gpu_memory_utilization=0.1"], 0),
        (["prime_7b", "rollout.gpu_memory_utilization=0.95"], 0),
        (["pure_7b", "--gpu", "a100-40gb"], 0),
        (["pure_7b", "reward_model.micro_batch_size=256", "data.prompts_per_step=128"], 0),
        (["dapo_32b", "--gpu", "24"], 0),
        (["prime_7b", "parallel.tensor=3"], 2),
        (["prime_7b", "rollout.tensor_parallel=8"], 2),
        (["dapo_32b", "cluster.nodes=1", "cluster.gpus_per_node=4"], 2),
        (["prime_7b", "cluster.gpus_per_node=1", "parallel.tensor=1"], 0),
    ],
)
def test_every_suggestion_can_be_pasted_and_fits(capsys, arguments, status):
    text = plan(capsys, *arguments, status=status)
    assert "Fits" not in text and suggested(text)
    for overrides in suggested(text):
        assert "\nFits" in plan(capsys, *arguments, *overrides)


def test_the_nearest_suggestion_comes_first(capsys):
    assert suggested(plan(capsys, "prime_7b", "parallel.tensor=1"))[0] == ["parallel.tensor=2"]
    assert "No layout fits on up to" in plan(capsys, "dapo_32b", "--gpu", "2")


def test_a_local_config_is_enough(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen/Qwen2.5-7B"] | {"num_hidden_layers": 2}))
    text = plan(capsys, "prime_7b", f"model.path={tmp_path}", "--gpus", "2", "--gpu", "H200")
    assert "2 × H200 (139 GiB)" in text and "Policy: 1,556,113,920 parameters" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpu", "h1000"], "--gpu takes one of"),
        (["--gpu", "nan"], "--gpu takes one of"),
        (["--gpu", "0"], "--gpu takes one of"),
        (["--gpus", "100000"], "up to 65,536"),
        (["data.max_response_length=4000"], "max_position_embeddings of 4096"),
        (["model.path=./nowhere"], "does not exist"),
    ],
)
def test_mistakes_are_named(capsys, arguments, cause):
    assert cause in plan(capsys, "prime_7b", *arguments, status=2)


def cpu_job(*overrides):
    config = load_config("prime_7b", ["algorithm.name=grpo", "parallel.tensor=1", *overrides])
    return Job.create(config, 1, Device("CPU", 0, False), "bfloat16", "embedded")


def test_the_warning_follows_the_layers_that_were_chosen():
    job = job_of("prime_7b", "rollout.gpu_memory_utilization=0.4")
    size = int((peak_bytes(job) + 1024) / USABLE_SHARE)

    def warning(layers):
        kernels = Kernels(layers=layers)
        return memory_warning(job.config, 8, size, on_gpu=True, dtype="bfloat16", engine="vllm", kernels=kernels)

    assert "reward-model update needs" in warning("local")
    assert warning("transformer_engine") is None


def test_train_is_warned_only_when_the_run_does_not_fit():
    def warning(gib, on_gpu=True, engine="vllm"):
        return memory_warning(load_config("prime_7b"), 8, gib * GIB, on_gpu=on_gpu, dtype="bfloat16", engine=engine)

    assert warning(79) is None
    assert "reward-model update needs" in warning(48) and suggested(warning(48))
    assert warning(400, on_gpu=False, engine="embedded") is None
    assert "No layout fits in this memory" in warning(8, on_gpu=False, engine="embedded")
