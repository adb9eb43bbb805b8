"""Each public PRM's format against transformers, used as that PRM's authors use it, on a tiny model."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from prime_megatron import ProcessRewardModelWorker
from prime_megatron.config import load_config
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.errors import UserError
from prime_megatron.trainer.prm import train_prm
from prime_megatron.trainer.scoring import score
from tests.tiny import save_tiny, tiny_tokenizer
from tests.toy import make_toy, read_metrics, train_toy
from tests.workers.test_process_reward import padded_batch

QUESTION, STEPS = "What is 2 + 2 - 1?", ["Two + two is 4.", "Take one away.\nThat is 4 - 1 = 3.", "So it is 3"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n\n{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n\n{% endif %}"
)


def trained_tokenizer(sentencepiece=False):
    """It merges across the ends of steps, and adds a BOS. As SentencePiece, it also puts a space before each text."""
    core, special = Tokenizer(models.BPE()), ["<eos>", "<bos>", "<|start|>", "<|end|>", "<extra_0>"]
    if sentencepiece:
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
    text = [QUESTION, *STEPS, "+", "-", "ки", "user", "assistant", "\n\n", "ab=0123", *[".\n"] * 9]
    core.train_from_iterator(text, trainers.BpeTrainer(vocab_size=100, special_tokens=special, show_progress=False))
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", bos_token="<bos>", chat_template=TEMPLATE
    )


def with_head(folder, head, prefix, architecture):
    save_file(load_file(folder / "model.safetensors") | head.state_dict(prefix=prefix), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))


# Each of these saves a PRM, and returns a function that gives the probability that each step is right.
def qwen(folder):
    model = save_tiny(folder, tokenizer := trained_tokenizer(), family="qwen2")
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    with_head(folder, head, "score.", "Qwen2ForProcessRewardModel")

    def chances(question, steps):
        answer = {"role": "assistant", "content": "".join(f"{step}<extra_0>" for step in steps)}
        ids = tokenizer.apply_chat_template([{"role": "user", "content": question}, answer], return_tensors="pt")
        ids = ids["input_ids"]
        return head(model.model(ids).last_hidden_state).softmax(-1)[ids == tokenizer.vocab["<extra_0>"]][:, 1]

    return chances


def skywork(folder):
    model, head = save_tiny(folder, tokenizer := trained_tokenizer(), family="qwen2"), torch.nn.Linear(32, 1)
    with_head(folder, head, "v_head.summary.", "Qwen2ForPrmModel")

    def chances(question, steps):
        def encode(text):
            return tokenizer.encode(text, add_special_tokens=False)

        ids, ends = encode(f"<bos>{question}\n"), []
        for step in steps:
            for line in step.split("\n"):
                ids += encode(line) + encode("\n")
            ends.append(len(ids) - 1)
        return head(model.model(torch.tensor([ids])).last_hidden_state)[0, ends, 0].sigmoid()

    return chances


def math_shepherd(folder):
    model = save_tiny(folder, tokenizer := trained_tokenizer(sentencepiece=True), family="mistral")

    def chances(question, steps):
        ids = torch.tensor([tokenizer.encode(question + " " + "\n".join(f"{step} ки" for step in steps))])
        logits = model(ids).logits[..., tokenizer.encode("+ -")[1:]]
        return logits.softmax(-1)[ids == tokenizer.encode("ки")[-1]][:, 0]

    return chances


def rlhflow(folder):
    model = save_tiny(folder, tokenizer := trained_tokenizer(), tie_word_embeddings=True)

    def chances(question, steps):
        messages, found, signs = [], [], [tokenizer.encode(sign)[-1] for sign in "+-"]
        for step in [f"{question} {steps[0]}", *steps[1:]]:
            messages += [{"role": "user", "content": step}, {"role": "assistant", "content": "+"}]
            ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
            found.append(model(ids).logits[0, -3, signs].softmax(0)[0])
        return torch.stack(found)

    return chances


def scored(tmp_path, model, *settings):
    (tmp_path / "rows.json").write_text(json.dumps([{"problem": QUESTION, "steps": STEPS, "label": -1}]))
    config = {"run.dir": str(tmp_path), "reward_model.path": str(model), "data.val_files": str(tmp_path / "rows.json")}
    score(load_config(config, ["model.dtype=float32", *settings], needs_policy=False), Supervision())
    return json.loads((tmp_path / "score/solutions.jsonl").read_text())["step_scores"]


def margins(chances):
    return pytest.approx((2 * chances - 1).tolist(), abs=2e-5)


@pytest.mark.parametrize(
    ("make", "name", "options"),
    [
        (qwen, "prm", {}),
        (skywork, "prm", {}),
        (math_shepherd, "prm", {"format": "math_shepherd"}),
        (rlhflow, "models--RLHFlow--Llama3.1-8B-PRM-Deepseek-Data/snapshots/0123", {}),
    ],
)
def test_score_the_worker_and_a_prm_trained_further_equal_transformers(tmp_path, make, name, options):
    torch.manual_seed(0)
    expected = margins(make(folder := tmp_path / name)(QUESTION, STEPS))
    settings = [f"reward_model.{key}={value}" for key, value in options.items()]
    assert scored(tmp_path, folder, *settings) == expected

    save_tiny(tmp_path / "policy")
    data = padded_batch(tiny_tokenizer(), ["\n\n".join(STEPS)], ["The policy's prompt"])
    data.non_tensor_batch["question"] = [QUESTION]
    worker = ProcessRewardModelWorker.from_pretrained(
        folder, policy_tokenizer=tmp_path / "policy", credit_assignment="sum", **options
    )
    result = worker.compute_rm_score(data).batch
    assert result["rm_scores"][result["reward_mask"]].tolist() == expected

    config = {"run.dir": str(tmp_path / "run"), "model.path": str(folder), "model.dtype": "float32"}
    settings += [f"data.train_files={tmp_path / 'rows.json'}", "prm_training={head_lr: 1e-9, solutions_per_step: 1}"]
    train_prm(load_config(config, settings), Supervision())
    assert scored(tmp_path, tmp_path / "run/reward_model") == expected
    saved = load_config(tmp_path / "score/config.yaml").reward_model  # it leaves the next PRM its own format
    assert not saved.model_fields_set & {"format", "prompt", "step_separator"}


def test_pure_reads_a_prm_in_its_own_format_and_leaves_out_what_does_not_fit(tmp_path):
    toy, chances = make_toy(tmp_path), rlhflow(tmp_path / "rlhflow")
    settings = ["algorithm={name: pure, return_method: min}", "tracking.dump_rollouts=jsonl", "data.val_files=[]"]
    settings.append(f"reward_model={{path: {tmp_path / 'rlhflow'}, format: rlhflow, max_length: 26}}")
    run = train_toy(toy, tmp_path / "run", *settings, "run.total_steps=1")
    [dump] = run.glob("rollouts/train/*.jsonl")
    rows = [json.loads(line) for line in dump.read_text().splitlines()]
    single = [
        row for row in rows if row["response"].strip() and "\n" not in row["response"] and any(row["step_scores"])
    ]
    assert len(single) > 1
    for row in single:
        assert row["step_scores"] == margins(chances(row["prompt"].removesuffix("="), [row["response"]]))
    assert 0 < read_metrics(run)[-1]["prm/unscored_steps"] == sum(row["step_scores"].count(None) for row in rows)


def test_our_own_prm_keeps_the_prompt_that_it_was_trained_with_and_learns_soft_labels(tmp_path):
    save_tiny(tmp_path / "base", tokenizer := trained_tokenizer())
    rows = [{"prompt": QUESTION, "completions": STEPS, "labels": [0.9, 0.25, 0.6]}]
    (tmp_path / "val.json").write_text(json.dumps(held_out := [rows[0] | {"prompt": "a", "labels": [0, 0, 0]}]))
    (tmp_path / "train.json").write_text(json.dumps(rows + held_out))
    config = {
        "run": {"dir": str(tmp_path / "run"), "total_steps": 40},
        "model": {"path": str(tmp_path / "base"), "dtype": "float32"},
        "data": {"train_files": str(tmp_path / "train.json"), "val_files": str(tmp_path / "val.json")},
        "prm_training": {"solutions_per_step": 1, "head_lr": 0.02, "adam_beta1": 0.5},
    }
    train_prm(load_config(config, ["data={system_prompt: So, math_instruction: Take one}"]), Supervision())
    assert read_metrics(tmp_path / "run")[-1]["data/epoch"] > 39  # the held-out row is never drawn
    scores = scored(tmp_path, tmp_path / "run/reward_model")  # with the default instruction, and no system prompt
    assert scores == pytest.approx([0.8, -0.5, 0.2], abs=0.1)

    prompt = f"<bos><|start|>system\n\nSo<|end|><|start|>user\n\n{QUESTION}\n\nTake one<|end|><|start|>assistant\n\n"
    ids = [token for text in (prompt, STEPS[0], "\n") for token in tokenizer.encode(text, add_special_tokens=False)]
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "run/reward_model")
    assert scores[:1] == margins(model(torch.tensor([ids])).logits[:, -1].softmax(-1)[:, 1])


def test_a_format_that_the_tokenizer_cannot_spell_is_refused(tmp_path):
    save_tiny(tmp_path / "prm", tiny_tokenizer("ab"))
    with pytest.raises(UserError, match=r"needs tokens for \+ and -"):
        scored(tmp_path, tmp_path / "prm", "reward_model.format=rlhflow")
