"""Every command and layout on the pretend device, against one CPU rank in float32 on the same responses."""

import json

import pytest

from tests.gpu_paths.toy import EXPERTS, QUICK, WITHOUT_TRITON, assert_same_within_rounding, write_toy
from tests.toy import read_metrics

pytestmark = pytest.mark.gpu_paths

BOTH_LAYERS = pytest.mark.parametrize("stack", ["local", "te"])
OFFLOAD = "offload={optimizer: true, policy: true, reference: true, reward_model: true}"
PURE = ["algorithm.name=pure", "reward_model.path=prm"]
KL = ["algorithm.kl_coef=0.1", "algorithm.kl_in=loss", "actor.entropy_coef=0.01"]
ONE_CPU_RANK = ["model.dtype=float32", "parallel={tensor: 1, pipeline: 1, context: 1, expert: 1}"]
# NCCL's all-to-all needs to know on the host how many tokens each rank gets, so a layer of experts waits once.
EXPERT_WAIT = "_maybe_dtoh_and_synchronize"

# The ranks, the model, what is learned, and how that is spread over the ranks.
LAYOUTS = {
    "data": (2, {}, ["actor.prompts_per_update=2", *KL], [OFFLOAD]),
    "tensor and pipeline": (
        4,
        {"tie_word_embeddings": True},
        ["algorithm.name=grpo", "actor.loss=gspo"],
        ["parallel={tensor: 2, pipeline: 2}", "model.recompute_activations=true"],
    ),
    "experts": (
        2,
        EXPERTS,
        ["algorithm.name=grpo", "rollout.router_replay=true", "actor.prompts_per_update=2"],
        ["parallel={tensor: 2, expert: 2}", "model.recompute_activations=selective"],
    ),
    "pure": (2, {}, PURE, ["parallel.tensor=2", "reward_model.parallel.pipeline=2"]),
}


def on_both(machine, stack, folder, command, learned, spread=(), ranks=1):
    """Run a command on the pretend device and on the CPU, into `gpu/` and `cpu/`."""
    words = [command, *learned, *WITHOUT_TRITON]
    done = machine(stack).run(folder, *words, *spread, "run.dir=gpu", ranks=ranks, patches=QUICK)
    machine("cpu").run(folder, *words, *ONE_CPU_RANK, "run.dir=cpu", patches=QUICK)
    assert [wait for wait in done.waits if EXPERT_WAIT not in wait] == []
    return done


@BOTH_LAYERS
@pytest.mark.parametrize("name", LAYOUTS)
def test_training_agrees_with_the_cpu(machine, tmp_path, stack, name):
    ranks, model, learned, spread = LAYOUTS[name]
    done = on_both(machine, stack, tmp_path, "train", [*write_toy(tmp_path, **model), *learned], spread, ranks)
    assert f"{ranks} × pretend H100" in done.text
    assert ("layers transformer_engine" in done.text) == (stack == "te")
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")
    if name == "data":
        assert done.overlapped == {"reduce_scatter", "allgather"}


def test_lora_and_context_parallelism_take_the_local_layers_beside_transformer_engine(machine, tmp_path):
    learned = [*write_toy(tmp_path), "lora.rank=4"]
    done = on_both(machine, "te", tmp_path, "train", learned, ["parallel.context=2"], ranks=2)
    assert "layers local" in done.text
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")


def test_without_overlap_nothing_is_in_flight_and_the_result_is_the_same(machine, tmp_path):
    words = ["train", *write_toy(tmp_path), *WITHOUT_TRITON, "algorithm.name=grpo", "actor.prompts_per_update=2"]
    for overlap in ("true", "false"):
        key = f"kernels.overlap_collectives={overlap}"
        done = machine("te").run(tmp_path, *words, key, f"run.dir={overlap}", ranks=2, patches=QUICK)
        assert bool(done.overlapped) == (overlap == "true")
    assert_same_within_rounding(tmp_path / "true", tmp_path / "false", tolerance=1e-4)


def test_rollout_ranks_get_their_weights_over_nccl(machine, tmp_path):
    stale = ["rollout.ranks=1", "rollout.max_staleness=1", "algorithm.name=grpo", "run.total_steps=3"]
    words = ["train", *write_toy(tmp_path), *WITHOUT_TRITON, *stale]
    machine("te").run(tmp_path, *words, ranks=2, patches=["no_startup_checks"])
    steps = [record for record in read_metrics(tmp_path / "run") if record["step"]]
    assert len(steps) == 3 and steps[0]["rollout/logprob_gap"] < 0.02
    assert all(record["actor/grad_norm"] > 0 for record in steps)


@BOTH_LAYERS
def test_the_default_kernels_train(machine, tmp_path, stack):
    """Triton's kernels, FlashAttention and the engine's own sampling, as a user gets them."""
    small = ["data.prompts_per_step=2", "rollout.n=2", "run.total_steps=1"]
    done = machine(stack).run(tmp_path, "train", *write_toy(tmp_path), *PURE, *small, patches=["no_startup_checks"])
    assert "log_probs triton, step_weights triton" in done.text and not done.waits
    step = read_metrics(tmp_path / "run")[-1]
    assert step["actor/grad_norm"] > 0 and step["rollout/logprob_gap"] < 0.02


def test_doctor_finds_every_fused_path_sound(machine, tmp_path):
    words = ["doctor", *write_toy(tmp_path), *WITHOUT_TRITON]
    text = machine("te").run(tmp_path, *words, patches=["small_checks"]).text
    for path in ("attention=cudnn", "layers=transformer_engine", "gradient_accumulation_fusion=true"):
        assert f"kernels.{path} matches its torch reference" in text
    assert "Adam from transformer_engine matches" in text


def test_a_start_is_refused_when_transformer_engines_layers_differ_from_the_local_ones(machine, tmp_path):
    mistake = [
        "plant",
        "backend.gpt:build_trunk",
        "trunk.rotary_pos_emb.inv_freq = ",
        "trunk.rotary_pos_emb.inv_freq = 2 * ",
    ]
    words = ["train", *write_toy(tmp_path), *WITHOUT_TRITON, "kernels.experts=torch"]
    text = machine("te").run(tmp_path, *words, patches=["small_checks", mistake], fails=True).text
    assert "kernels.layers=transformer_engine differs from its torch reference" in text


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def labelled_steps(folder):
    rows = [
        {"prompt": f"{n % 4}{n % 3}", "completions": ["a" * (1 + n % 3), "b" * (1 + n)], "labels": [True, n % 2 == 0]}
        for n in range(8)
    ]
    return write_rows(folder / "steps.jsonl", rows)


@BOTH_LAYERS
def test_sft_agrees_with_the_cpu(machine, tmp_path, stack):
    rows = [{"question": f"{n % 4}{n % 3}", "response": "ab"[n % 2] * (2 + n)} for n in range(8)]
    learned = [*write_toy(tmp_path), f"data.train_files=[{write_rows(tmp_path / 'solved.jsonl', rows)}]"]
    on_both(machine, stack, tmp_path, "sft", learned)
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")


@BOTH_LAYERS
def test_train_prm_agrees_with_the_cpu_before_and_after_its_head_steps(machine, tmp_path, stack):
    settings = "prm_training={head_steps: 2, head_lr: 0.01, solutions_per_step: 4, adam_eps: 0.001}"
    learned = [*write_toy(tmp_path), f"data.train_files=[{labelled_steps(tmp_path)}]", settings, "run.total_steps=4"]
    on_both(machine, stack, tmp_path, "train-prm", learned, ranks=2)
    assert_same_within_rounding(tmp_path / "gpu", tmp_path / "cpu")


@BOTH_LAYERS
def test_score_agrees_with_the_cpu(machine, tmp_path, stack):
    learned = [*write_toy(tmp_path), *PURE, f"data.val_files=[{labelled_steps(tmp_path)}]"]
    on_both(machine, stack, tmp_path, "score", learned)
    ours, theirs = (
        [score for line in (run / "score/solutions.jsonl").open() for score in json.loads(line)["step_scores"]]
        for run in (tmp_path / "gpu", tmp_path / "cpu")
    )
    assert len(ours) == 16 and ours == pytest.approx(theirs, abs=0.05)


def test_eval_agrees_with_the_cpu_and_replays_cuda_graphs(machine, tmp_path):
    words = ["eval", *write_toy(tmp_path), "data.val_files=[val.jsonl]", "eval={n: 4, temperature: 1, top_p: 0.7}"]
    responses = []
    for stack in ("local", "cpu"):
        machine(stack).run(tmp_path, *words, "model.dtype=float32", f"run.dir={stack}")
        (file,) = (tmp_path / stack).glob("eval/*/responses.jsonl")
        responses.append([json.loads(line)["response"] for line in file.open()])
    assert responses[0] == responses[1] and len(set(responses[0])) > 4


def test_a_checkpoint_from_the_device_is_exported_and_continued_on_the_cpu(machine, tmp_path):
    words = ["train", *write_toy(tmp_path), *WITHOUT_TRITON, "algorithm.name=grpo"]
    machine("te").run(tmp_path, *words, "run.total_steps=1", patches=QUICK)
    machine("te").run(tmp_path, "export", "run", "exported")
    assert (tmp_path / "exported/model.safetensors").read_bytes() == (
        tmp_path / "run/model/model.safetensors"
    ).read_bytes()
    machine("cpu").run(tmp_path, *words, patches=QUICK)
    machine("te").run(tmp_path, *words, "run.dir=unbroken", patches=QUICK)
    assert_same_within_rounding(tmp_path / "run", tmp_path / "unbroken")
