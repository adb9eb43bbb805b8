"""The other side of the CPU benchmark: TRL's GRPOTrainer, and transformers' `generate`. Runs in TRL's environment."""

import argparse
import sys
import tempfile
import time

import torch
import transformers

from benchmarks.workloads import LEARNING_RATE, MAX_STEPS, MODEL, WORKLOADS, Workload, compute_score, wait_for_turn


def train(workload: Workload, micro_batch: int, weights: str, dtype: str) -> None:
    import trl
    from datasets import Dataset

    tokens = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            self.pause()

        def on_step_end(self, *_: object, **__: object) -> None:
            self.pause(seconds=time.perf_counter() - self.started, tokens=tokens[-1], version=trl.__version__)

        def pause(self, **figures: object) -> None:
            if not wait_for_turn(**figures):
                sys.exit()
            self.started = time.perf_counter()

    def reward(completions: list, completion_ids: list, **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [compute_score("", completion[0]["content"], None) for completion in completions]

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            folder,
            use_cpu=True,
            bf16=weights != dtype,  # autocast; float32 weights are then the master copy
            model_init_kwargs={"dtype": getattr(torch, weights)},
            num_generations=workload.n,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.prompts * workload.n // micro_batch,
            gradient_checkpointing=False,
            max_completion_length=workload.response_tokens,
            generation_kwargs={"min_new_tokens": workload.response_tokens},
            beta=0.0,
            learning_rate=LEARNING_RATE,
            optim="adamw_torch_fused",
            max_steps=MAX_STEPS,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        rows = Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in workload.questions()])
        trl.GRPOTrainer(MODEL, reward, settings, rows, callbacks=[Clock()]).train()


def generate(workload: Workload, dtype: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    chats = [[{"role": "user", "content": question}] for question in workload.questions()[: workload.prompts]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def run(tokens: int) -> dict[str, float]:
        started = time.perf_counter()
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "num_return_sequences": workload.n}
        generated = model.generate(**prompts, do_sample=True, top_k=0, **options)[:, prompts["input_ids"].shape[1] :]
        return {"seconds": time.perf_counter() - started, "tokens": generated.numel()}

    run(2)
    figures = {}
    while wait_for_turn(**figures):
        figures = run(workload.response_tokens) | {"version": transformers.__version__}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["train", "generate"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--weights", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="of the products")
    arguments = parser.parse_args()
    if arguments.what == "train":
        train(WORKLOADS[arguments.workload], arguments.micro_batch, arguments.weights, arguments.dtype)
    else:
        generate(WORKLOADS[arguments.workload], arguments.dtype)
