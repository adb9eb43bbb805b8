"""Process rewards on the chain task, over several seeds. Needs the models of `make demo`."""

import argparse
import io
import json
import multiprocessing
import os
import random
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import accumulate, pairwise, product
from pathlib import Path
from statistics import fmean

from prime_megatron.config import load_config
from prime_megatron.data.chain import MODULUS
from prime_megatron.rewards.step_statistics import auc
from prime_megatron.runs.metrics import Journal

FOLDER = Path("runs/chain/benchmark")
TUNING_SEED, SEEDS, TARGET = 0, (1, 2, 3), 0.6
Arm = list[str]  # a preset, and overrides

PURE = {"verifier": ["chain_verifier"], "sum-form": ["chain_sum"], "min-form": ["chain_min"]}
# Both have PRIME's filter, so that only the process reward differs.
FILTERED = ["chain_verifier", "algorithm={filter: accuracy, process_reward_coef: 1}", "run.total_steps=40"]
RLOO = [*FILTERED, "algorithm.name=rloo"]
PRIME = [*FILTERED, "algorithm.name=prime", "tracking.sample_groups=16", "reward_model={lr: 1e-3, update: after}"]
TWICE = "actor={lr: 7e-4, epochs: 2}"
LORA = "lora={rank: 16, alpha: 16}"
DPO = "reward_model.loss_type=dpo"
WEAK, SHARP = "algorithm.reward_dpo_coef=1", "reward_model={beta_train: 1, update: before}"


def coin(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    """The control: outcomes that say nothing about the steps."""
    return float(random.Random(solution_str).random() < 0.5)


def train(name: str, arm: Arm, seed: int) -> Path:
    from prime_megatron.distributed.stopping import Supervision
    from prime_megatron.trainer import rl, sft

    folder = FOLDER / f"{name}-seed{seed}"
    with redirect_stdout(io.StringIO()):
        (sft.sft if arm[0] == "chain_sft" else rl.train)(
            load_config(arm[0], [*arm[1:], f"run.dir={folder}", f"run.seed={seed}"]), Supervision()
        )
    return folder


def step_auc(folder: Path) -> float | None:
    """Of the process rewards in the saved samples from step 10 on: right steps, against the first wrong one."""
    found: dict[bool, list[float]] = {True: [], False: []}
    for path in sorted(folder.glob("samples/*.jsonl"))[2:]:
        for group in map(json.loads, path.read_text().splitlines()):
            *operands, start = map(int, re.findall(r"\d+", group["prompt"]))
            sums = [total % MODULUS for total in accumulate(operands, initial=start)][1:]
            for response in group["responses"]:
                pieces, rewards = response["pieces"], response["process_rewards"]
                for at, right in zip(range(0, len(pieces) if rewards else 0, 2), sums, strict=False):
                    found[pieces[at] == str(right)].append(sum(rewards[at : at + 2]))  # the number and its separator
                    if pieces[at] != str(right):
                        break
    return auc(found[True], found[False])


def describe(folder: Path) -> str:
    records = list(Journal(folder / "metrics.jsonl"))
    curve = [
        (each.get("rollout/total_responses", 0), each["val/acc"], each["step"]) for each in records if "val/acc" in each
    ]
    parts = [f"{folder.name:28} {curve[0][1]:4.0%} -> {curve[-1][1]:4.0%}"]
    for (before, low, _), (after, high, _) in pairwise(curve):
        if high >= TARGET:
            parts.append(f"{before + (after - before) * (TARGET - low) / (high - low):,.0f} responses to {TARGET:.0%}")
            break
    steps = [each for each in records if each["step"]]
    parts.append(f"{fmean(each['rollout/response_length'] for each in steps):.2f} tokens")
    if stale := [each["rollout/stale_fraction"] for each in steps if "rollout/stale_fraction" in each]:
        parts.append(f"{fmean(stale):.0%} stale")
    if "rm/loss" in records[-1]:
        parts.append(f"step AUC {step_auc(folder):.2f}")
    if dead := [step for _, accuracy, step in curve if accuracy < 0.02]:
        parts.append(f"under 2% at step {dead[0]}")
    if warned := [each for each in Journal(folder / "warnings.jsonl") if "since" in each]:
        parts.append(f"warned at step {warned[0]['step']}, from {warned[0]['since']}")
    return "; ".join(parts)


def compare(arms: dict[str, Arm], seeds: tuple[int, ...]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = [(name, arm, seed) for (name, arm), seed in product(arms.items(), seeds)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for folder in pool.map(train, *zip(*jobs, strict=True)):
            print(describe(folder), flush=True)


def tune_pure() -> None:
    rates = product(("verifier", "min-form"), ("2e-4", "5e-4", "1e-3", "2e-3"))
    compare({f"tune-{name}-{lr}": [*PURE[name], f"actor.lr={lr}"] for name, lr in rates}, (TUNING_SEED,))


def pure() -> None:
    compare(PURE, SEEDS)


def tune_prime() -> None:
    """On the demo's task."""
    updates = {"once": "actor.epochs=1", "twice": "actor.epochs=2", "halves": "actor.prompts_per_update=8"}
    rates = product(("5e-4", "7e-4", "1e-3", "1.5e-3"), updates)
    arms = {f"rloo-{lr}-{name}": [*RLOO, f"actor.lr={lr}", updates[name]] for lr, name in rates}
    warm = train("warm-up", [*PRIME, DPO, "actor.lr=0"], TUNING_SEED) / "reward_model"
    options = {
        "paper": [],
        "beta1": [SHARP],
        "epochs3": ["reward_model.epochs=3"],
        "dpo": [DPO],
        "dpo-epochs3": [DPO, "reward_model={lr: 5e-4, epochs: 3, beta_train: 0.3}"],
        "dpo-weak": [DPO, WEAK],
        "twice-dpo-weak": [TWICE, DPO, WEAK],
        "twice-beta1": [TWICE, SHARP],
        "twice-beta1-weak": [TWICE, SHARP, WEAK],
        "twice-warm": [TWICE, DPO, WEAK, f"reward_model.path={warm}"],
    }
    arms |= {f"prime-{name}": [*PRIME, *each] for name, each in options.items()}
    compare({f"tune-{name}": arm for name, arm in arms.items()}, (TUNING_SEED,))


def on_task(name: str) -> Arm:
    """Overrides for another chain task, after its warm-up."""
    lengths = ", max_prompt_length: 64, max_response_length: 80" * (name == "long")
    data = f"data={{train_files: 'builtin:chain-{name}', val_files: 'builtin:chain-{name}/test'{lengths}}}"
    return [data, f"model.path={train(f'sft-{name}', ['chain_sft', data], TUNING_SEED) / 'model'}"]


def tune_others() -> None:
    """Four settings for each side, on the easy and the long task."""
    options = {
        "rloo": RLOO,
        "rloo-slow": [*RLOO, "actor.lr=5e-4"],
        "rloo-twice": [*RLOO, TWICE],
        "rloo-twice-slow": [*RLOO, TWICE, "actor.lr=4e-4"],
        "prime-paper": PRIME,
        "prime-beta1": [*PRIME, SHARP],
        "prime-twice-beta1": [*PRIME, TWICE, SHARP],
        "prime-twice-dpo-weak": [*PRIME, TWICE, DPO, WEAK],
    }
    for task, data in {name: on_task(name) for name in ("easy", "long")}.items():
        compare({f"tune-{task}-{name}": [*arm, *data] for name, arm in options.items()}, (TUNING_SEED,))


def prime() -> None:
    """Each side's best setting. For finding errors, the setting with the best AUC, and its control."""
    best = {"rloo": [*RLOO, TWICE], "prime": [*PRIME, TWICE, DPO, WEAK], "prime-beta1": [*PRIME, TWICE, SHARP]}
    easy = {f"easy-{name}": [*arm, *on_task("easy")] for name, arm in best.items()}
    control = [*easy["easy-prime-beta1"], f"reward.function={__file__}:coin", "run.eval_every_steps=0"]
    compare(best | easy | {"easy-coin": control}, SEEDS)


def stale() -> None:
    """Each at the setting that was tuned without staleness."""
    arms = {"min-form": PURE["min-form"], "prime": [*PRIME, TWICE, DPO, WEAK]}
    compare(
        {
            f"{name}{'-stale' * bool(age)}": [*arm, f"rollout.max_staleness={age}"]
            for name, arm in arms.items()
            for age in (0, 2)
        },
        SEEDS,
    )


def tune_lora() -> None:
    """Four settings for each side."""
    rloo = {f"rloo-{lr}": [*RLOO, TWICE, LORA, f"actor.lr={lr}"] for lr in ("1e-3", "2e-3", "4e-3", "8e-3")}
    prime = {name.replace("rloo", "prime"): _with_lora(arm[-1].partition("=")[2]) for name, arm in rloo.items()}
    compare({f"tune-lora-{name}": arm for name, arm in (rloo | prime).items()}, (TUNING_SEED,))


def _with_lora(lr: str) -> Arm:
    return [*PRIME, TWICE, DPO, WEAK, LORA, f"actor.lr={lr}", f"reward_model.lr={lr}"]


def lora() -> None:
    """PRIME with two adapters, against RLOO with one."""
    arms = {"lora-prime": _with_lora("4e-3"), "lora-rloo": [*RLOO, TWICE, LORA, "actor.lr=4e-3"]}
    compare(arms, SEEDS)


def picture() -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.2), layout="constrained")
    labels = {"min-form": "verifier and min-form credit (PURE)", "verifier": "verifier alone"}
    labels["sum-form"] = "verifier and summed step scores"
    for (name, label), colour in zip(labels.items(), ("#2f6fe4", "#5d6878", "#e8791a"), strict=True):
        runs = [
            [each for each in Journal(FOLDER / f"{name}-seed{seed}/metrics.jsonl") if "val/acc" in each]
            for seed in SEEDS
        ]
        responses = [each.get("rollout/total_responses", 0) for each in runs[0]]
        values = [[100 * each["val/acc"] for each in step] for step in zip(*runs, strict=True)]
        axes.plot(responses, list(map(fmean, values)), color=colour, label=label, linewidth=2)
        axes.fill_between(
            responses, list(map(min, values)), list(map(max, values)), color=colour, alpha=0.15, linewidth=0
        )
    axes.set(xlabel="responses sampled", ylabel="held-out accuracy (%)", ylim=(-2, 100), xlim=(0, None))
    axes.set_title("Ten running sums, two-layer model: mean and range of three seeds", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig("docs/images/chain.png", dpi=110)


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (pure, prime, stale, lora, tune_pure, tune_prime, tune_others, tune_lora, picture)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pure", "prime"], metavar="|".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
