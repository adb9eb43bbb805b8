"""Rewards that fail, and settings that would do nothing, in whole runs."""

import json
import os
import shutil
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prime_megatron import ProcessRewardModelWorker
from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.config.loading import presets
from prime_megatron.config.unused import unused_key_warnings
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.errors import RunError, UserError
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.prm import train_prm
from tests.jobs import Started, train
from tests.toy import REWARD, make_toy, pure, read_metrics, read_weights, train_toy


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return make_toy(tmp_path_factory.mktemp("toy"))


def function(folder, body):
    (folder / "own.py").write_text(
        f"{REWARD}\ndef own(source, text, truth):\n    right = compute_score(0, text, 0)\n    {body}"
    )
    return f"reward.function={folder}/own.py:own"


def warnings_of(run):
    file = run / "warnings.jsonl"
    return [json.loads(line)["message"] for line in file.read_text().splitlines()] if file.exists() else []


def same_weights(first, second):
    ours, theirs = read_weights(first / "model"), read_weights(second / "model")
    return all(ours[name].equal(theirs[name]) for name in ours)


def test_a_run_whose_gradings_all_time_out_stops_and_names_the_limit(toy, tmp_path):
    slow = [function(tmp_path, "import time; time.sleep(60)"), "reward.function_timeout_seconds=0.05"]
    with pytest.raises(RunError, match=r"(?s)4 of 4 gradings failed.*reward.function_timeout_seconds \(0.05 s\)"):
        train_toy(toy, tmp_path / "run", *slow, "algorithm.name=grpo", "data={val_files: [], prompts_per_step: 1}")
    assert not (tmp_path / "run/FINISHED").exists()


def test_a_few_failures_are_one_warning_that_stays_in_the_folder(toy, tmp_path, capsys):
    flaky = function(tmp_path, "return {}[text] if text.startswith('a') else right")
    run = train_toy(toy, tmp_path / "run", flaky, "data.val_files=[]", "run.total_steps=3")
    assert sum(record["reward/errors"] > 0 for record in read_metrics(run)) > 1
    (warning,) = warnings_of(run)
    assert "gradings failed" in warning and "own.py" in warning and "KeyError: 'a" in warning
    assert "KeyError: 'a" in capsys.readouterr().out


@pytest.mark.parametrize("how", ["SIGTERM", "STOP"])
def test_a_stop_does_not_wait_for_gradings(toy, tmp_path, how):
    endless = function(tmp_path, f"import time; open({str(tmp_path / 'grading')!r}, 'w'); time.sleep(9999)")
    job = train(toy, tmp_path / "run", endless, "reward.function_timeout_seconds=9999", "data.val_files=[]", ranks=2)
    job.wait_for(tmp_path / "grading")
    os.kill(job.pids[1], signal.SIGTERM) if how == "SIGTERM" else (tmp_path / "run/STOP").touch()
    assert "Stopped after step 0" in job.wait().text


@pytest.mark.parametrize("algorithm", ["prime", "rloo", "pure", "grpo"])
def test_the_outcome_is_the_score_or_the_accuracy(toy, tmp_path, algorithm):
    settings = [*(pure(toy) if algorithm == "pure" else [f"algorithm.name={algorithm}"]), "data.val_files=[]"]
    settings += ["run.total_steps=1", function(tmp_path, "return {'acc': right, 'score': right - 5 * ('0' in text)}")]
    unset, acc, score = (
        train_toy(toy, tmp_path / outcome, *settings, f"algorithm.outcome={outcome}")
        for outcome in ("null", "acc", "score")
    )
    assert same_weights(unset, score) and not same_weights(acc, score)
    if algorithm == "rloo":  # saying what was in force is no change of the experiment
        train_toy(toy, unset, *settings, "algorithm.outcome=score", "run.total_steps=2")
        with pytest.raises(UserError, match=r"algorithm\.outcome: 'score' -> 'acc'"):
            train_toy(toy, unset, *settings, "algorithm.outcome=acc")


UNUSED = {
    "rloo": "reward_model.path=x reward_model.beta_train=1 algorithm.reward_dpo_coef=2 algorithm.oversample_factor=9 "
    "algorithm.kl_in=loss algorithm.kl_kind=abs offload.reference=true algorithm.mask_step_separators=true",
    "prime": "reward_model.credit_assignment=3 reward_model.max_length=2 algorithm.process_reward_coef=3 "
    "algorithm.overlong_buffer.len=2 actor.min_lr_ratio=0.5 prm_training.lr=1 "
    "rollout.gpu_memory_utilization=0.1 tracking.wandb_project=x parallel.sequence=false data.code_instruction=x",
    "dapo": "actor.clip_ratio=0.01 algorithm.accuracy_lower_bound=0.7 algorithm.reward_gt_coef=-1 eval.n=2",
}


@pytest.mark.parametrize("algorithm", UNUSED)
def test_a_key_without_effect_is_named_and_really_has_none(toy, tmp_path, algorithm, capsys):
    base, unused = [f"algorithm.name={algorithm}", "data.val_files=[]"], UNUSED[algorithm].split()
    plain, run = train_toy(toy, tmp_path / "plain", *base), train_toy(toy, tmp_path / "run", *base, *unused)
    assert same_weights(plain, run)
    assert main(["plan", str(toy), *base, *unused]) == 0
    planned = capsys.readouterr().err
    for key in (override.partition("=")[0] for override in unused):
        assert key in " ".join(warnings_of(run)) and key not in " ".join(warnings_of(plain))
        assert key in planned or key == "data.code_instruction"  # `plan` does not read the data
    train_toy(toy, run, *base, "run.total_steps=3")  # a run continues without them


@pytest.mark.parametrize("name", sorted(presets().keys() - {"quickstart_prm", "chain_prm"}))
def test_the_presets_use_all_their_keys(name):
    assert unused_key_warnings(load_config(name), "vllm") == []


def test_a_prm_is_read_as_it_was_trained(toy, tmp_path, capsys):
    rows = [{"prompt": "01", "completions": ["a", "b"], "labels": [True, n > 0]} for n in range(4)]
    (tmp_path / "steps.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = f"data={{train_files: {tmp_path}/steps.jsonl, val_files: {tmp_path}/steps.jsonl}}"
    own = "reward_model={prompt: question, step_separator: '='}"
    train_prm(load_config(toy, [files, own, f"run.dir={tmp_path}/prm", "prm_training={head_lr: 0.001}"]), Supervision())
    headline = "step accuracy: 87.5% at step 2, against 87.5% for always giving the commoner label (+0.0 points)"
    assert headline in capsys.readouterr().out
    assert main(["export", f"{tmp_path}/prm", f"{tmp_path}/exported"]) == 0

    for prm in (tmp_path / "prm/reward_model", tmp_path / "exported"):
        settings = Inputs.load(load_config(toy, [*pure(toy), f"reward_model.path={prm}"])).config.reward_model
        assert (settings.prompt, settings.step_separator) == ("question", "=")
    uses = [*pure(toy), f"reward_model.path={prm}", "data.val_files=[]", "run.total_steps=1"]
    unset, told = train_toy(toy, tmp_path / "unset", *uses), train_toy(toy, tmp_path / "told", *uses, own)
    other = train_toy(toy, tmp_path / "other", *uses, "reward_model.prompt=rendered")
    assert read_metrics(unset) == read_metrics(told) != read_metrics(other)
    assert [sum("was trained with 'question'" in each for each in warnings_of(run)) for run in (told, other)] == [0, 1]
    with pytest.warns(UserWarning, match="was trained with '='"):
        ProcessRewardModelWorker.from_pretrained(prm, step_separator="\n")


def test_qwens_prm_gets_its_own_separator(toy, tmp_path):
    prm = shutil.copytree(toy.with_name("prm"), tmp_path / "prm")
    config = json.loads((prm / "config.json").read_text()) | {"architectures": ["Qwen2ForProcessRewardModel"]}
    (prm / "config.json").write_text(json.dumps(config))
    inputs = Inputs.load(load_config(toy, [*pure(toy), f"reward_model.path={prm}"]))
    assert inputs.config.reward_model.step_separator == "<extra_0>"


@pytest.mark.parametrize("stored", ["another head", "the same head", "only the head"])
def test_a_tied_config_with_a_head_in_the_file_is_read_as_transformers_reads_it(tmp_path, stored):
    toy = make_toy(tmp_path, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model/model.safetensors")
    embedding = (
        tensors.pop("model.embed_tokens.weight") if stored == "only the head" else tensors["model.embed_tokens.weight"]
    )
    tensors["lm_head.weight"] = embedding.flip(0) if stored == "another head" else embedding.clone()
    save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})

    run = train_toy(toy, tmp_path / "run", "actor.lr=0", "run.total_steps=1", "algorithm.name=grpo")
    assert main(["export", str(run), str(tmp_path / "exported")]) == 0
    tokens = torch.tensor([[3, 4, 5]])
    start, *ends = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f) for f in ("model", "run/model", "exported")
    )
    for end in ends:
        assert end.config.tie_word_embeddings == (stored != "another head")
        assert end(tokens).logits.equal(start(tokens).logits)


def test_a_sample_of_the_validation_rows_has_every_source(toy, tmp_path):
    sizes = {"large": 300, "medium": 100, "small": 2}
    rows = [{"question": "0", "answer": 1, "data_source": name} for name, size in sizes.items() for _ in range(size)]
    rows[-1]["question"] *= 99  # over-long
    (tmp_path / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def load(count):
        return Inputs.load(load_config(toy, [f"data.val_files={tmp_path}/val.jsonl", f"eval.max_prompts={count}"]))

    drawn = [prompt.data_source for _, prompt in load(21).validation.sample(21)]
    assert [drawn.count(name) for name in sizes] == [15, 5, 1]
    assert "eval.max_prompts=2 leaves out some of the 3 validation sources." in load(2).notes


@pytest.mark.slow
def test_nproc_leaves_dollar_signs_alone(toy, tmp_path):
    run = tmp_path / "$$ ${local_rank} $x"
    Started("-m", "prime_megatron", "train", toy, "--nproc", 2, f"run.dir={run}", "run.total_steps=1").wait()
    assert (run / "FINISHED").exists()


@pytest.fixture(scope="module")
def two_checkpoints(toy, tmp_path_factory):
    return train_toy(toy, tmp_path_factory.mktemp("run"), "checkpoint.every_steps=1", "data.val_files=[]")


@pytest.mark.parametrize(
    ("file", "ranks"),
    [
        ("policy/weights/__0_0.distcp", 1),
        ("reward_model/exp_avg_sq/__0_0.distcp", 2),
        ("policy/exp_avg/.metadata", 1),
        ("policy/files/tokenizer.json", 1),
        ("checkpoint.json", 1),
    ],
)
def test_one_flipped_bit_sends_a_run_back_a_checkpoint(toy, two_checkpoints, tmp_path, file, ranks):
    run = shutil.copytree(two_checkpoints, tmp_path / "run")
    content = bytearray((run / "checkpoints/step_000002" / file).read_bytes())
    at = {"json": content.find(b'"position": ') + 12, "distcp": content.rfind(b"/data/0", 0, -2500) + 200}
    content[at.get(file.rpartition(".")[2], 99)] ^= 1
    (run / "checkpoints/step_000002" / file).write_bytes(content)

    job = train(toy, run, "checkpoint.every_steps=1", "data.val_files=[]", ranks=ranks).wait()
    assert "fails its checksum" in job.text and "Continuing from the checkpoint of step 1" in job.text
    assert (run / "checkpoints/damaged_step_000002").is_dir()
    assert ranks > 1 or same_weights(run, two_checkpoints)
