"""Every source of credit on the chain task: the table, the audits and the picture of docs/results.md.

It takes about 45 minutes of one core, and needs the `judge` extra. Finished runs are not repeated.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from benchmarks.chain_judge import checker_url
from benchmarks.experiments import percent, run, series
from prime_megatron import cli
from prime_megatron.support.intervals import difference_estimate

FOLDER, PICTURE = Path("runs/chain/benchmark"), "docs/images/chain.png"
TUNING_SEED, SEEDS, AUDIT_SEEDS = 0, range(1, 9), range(1, 11)
MODEL, PRM = "model.path=tests/fixtures/chain/model", "reward_model.path=tests/fixtures/chain/reward_model"
# Only the first and the last policy are evaluated, and a run that has collapsed goes on to its end.
COMMON = ["chain_verifier", MODEL, "run={eval_every_steps: 0, max_idle_steps: 0}", "checkpoint.keep_best=false"]
RLOO = ["algorithm={name: rloo, process_reward_coef: 1}"]
PURE = ["algorithm.process_reward_coef=1", PRM]
RANDOM = ["algorithm.process_reward_coef=1", "reward_model.function=benchmarks/chain_judge.py:random_scores"]
RATES = ("5e-4", "1e-3", "2e-3")

Settings = list[list[str]]
"""The three settings among which a source is tuned, each as overrides. The policy's rate is 1e-3 unless they set it."""


def rates(*overrides: str) -> Settings:
    return [[*overrides, f"actor.lr={rate}"] for rate in RATES]


def prime() -> Settings:
    """PRIME goes without its filter, so that it draws as many responses as the others."""
    both = ["algorithm={name: prime, filter: none, process_reward_coef: 1}", "reward_model={lr: 1e-3, update: after}"]
    weak = "algorithm.reward_dpo_coef=1"
    return [both, [*both, weak, "reward_model.loss_type=dpo"], [*both, weak, "reward_model.beta_train=1"]]


def teacher() -> Settings:
    """The teacher is the policy that min-form credit trained on the tuning seed."""
    source = f"credit.teacher={{source: teacher, path: {tune('min-form')[1] / 'model'}}}"
    return [[*RLOO, source, f"credit.teacher.weight={weight}"] for weight in (0.1, 0.3, 1)]


def critic() -> Settings:
    options = ("lr: 1e-3, critic_only_steps: 15", "lr: 1e-3, critic_only_steps: 3", "lr: 3e-4, critic_only_steps: 3")
    return [[*RLOO, "algorithm.name=ppo", f"credit.critic={{{each}}}"] for each in options]


def monte_carlo() -> Settings:
    """Each setting samples about eight completions for each response."""
    options = ("completions: 1, max_cuts: 9", "completions: 2, max_cuts: 4", "completions: 4, max_cuts: 2")
    return [[*RLOO, "algorithm.name=vineppo", f"credit.monte_carlo={{{each}}}"] for each in options]


def judge() -> Settings:
    source = f"credit.judge={{source: judge, base_url: '{checker_url()}', model: exact-checker, concurrency: 4}}"
    return [[*RLOO, source, f"credit.judge.weight={weight}"] for weight in (1, 4, 16)]


def labelled() -> Settings:
    """The PRM learns from what `label` makes of the first policy's responses, and sees no true step label."""
    labels = run("label", ["chain_verifier", MODEL, "label.max_prompts=512"], FOLDER / "labels")
    data = f"data.train_files={labels / 'label/steps.jsonl'}"
    prm = run("train-prm", ["chain_prm", MODEL, data, "run.total_steps=400"], FOLDER / "labelled-prm")
    return rates(*PURE, f"reward_model.path={prm / 'reward_model'}")


def prefix_loss() -> Settings:
    """The source first learns from the stored rollouts of RLOO on the tuning seed."""
    stored = train("stored-rollouts", [*tune("rloo")[0], "tracking.dump_rollouts=jsonl"], TUNING_SEED)
    source = "credit.prefix={source: 'examples/prefix_loss.py:PrefixValue', lr: 1e-3}"
    both = [*RLOO, source, f"algorithm.warm_up_from={stored}"]
    return [[*both, f"credit.prefix.weight={weight}"] for weight in (0.15, 0.5, 1.5)]


SOURCES: dict[str, Callable[[], Settings]] = {
    "rloo": lambda: rates(*RLOO),
    "rloo-longer": lambda: rates(*RLOO, "run.total_steps=120"),  # as many responses as the prefix loss sees in all
    "min-form": lambda: rates(*PURE),
    "summed": lambda: rates(*PURE, "reward_model.credit_assignment=sum"),
    "labelled": labelled,
    "judge": judge,
    "teacher": teacher,
    "prime": prime,
    "prefix-loss": prefix_loss,
    "critic": critic,
    "monte-carlo": monte_carlo,
}


def train(name: str, setting: list[str], seed: int) -> Path:
    return run("train", [*COMMON, *setting, f"run.seed={seed}"], FOLDER / f"{name}-seed{seed}")


def audit(name: str, setting: list[str], seed: int) -> dict:
    folder = run("audit", [*COMMON, *setting, f"run.seed={seed}"], FOLDER / f"audit-{name}-seed{seed}")
    return json.loads((folder / "audit/summary.json").read_text())


def accuracy(folder: Path) -> float:
    return series(folder, "val/acc")[-1]


def tune(name: str) -> tuple[list[str], Path]:
    """Return the setting of a source that ends highest on the tuning seed, and its run."""
    tried = [(each, train(f"tune-{name}-{at}", each, TUNING_SEED)) for at, each in enumerate(SOURCES[name]())]
    return max(tried, key=lambda pair: accuracy(pair[1]))


def final_runs(name: str) -> list[Path]:
    setting = tune(name)[0]
    return [train(name, setting, seed) for seed in SEEDS]


def table(names: list[str]) -> None:
    """Print a row for each source. The difference from RLOO has Welch's interval, and the audit is of one seed."""
    baseline = list(map(accuracy, final_runs("rloo")))
    print("source | accuracy | against RLOO | responses | tokens | alignment | verdict | tuned run")
    for name in names:
        (setting, tuned), runs = tune(name), final_runs(name)
        accuracies, found = list(map(accuracy, runs)), audit(name, setting, SEEDS[0])
        gain = difference_estimate(accuracies, baseline)
        responses = fmean(sum(series(each, "rollout/responses") + series(each, "rollout/completions")) for each in runs)
        tokens = fmean(sum(series(each, "rollout/tokens")) for each in runs)
        cells = [
            name,
            percent(accuracies),
            f"{100 * gain.low:+.0f} to {100 * gain.high:+.0f}",
            f"{responses:,.0f}",
            f"{tokens:,.0f}",
            f"{found['alignment']:.2f} against {found['outcome_alignment']:.2f}",
            found["verdict"] + ", biased" * found["shows_bias"],
            tuned.name,
        ]
        print(" | ".join(cells), flush=True)


def audits() -> None:
    """Count the verdicts on a PRM that is known to help, and on step scores that cannot."""
    for name, setting in {"min-form": tune("min-form")[0], "random": RANDOM}.items():
        verdicts = Counter(audit(name, setting, seed)["verdict"] for seed in AUDIT_SEEDS)
        print(f"The audits of {name} step scores: {dict(verdicts)}", flush=True)


def picture() -> None:
    labels = {"min-form": "min-form credit from a PRM", "rloo": "the outcome alone", "summed": "summed PRM scores"}
    runs = [str(folder) for name in labels for folder in final_runs(name)]
    legend = [word for pair in labels.items() for word in ("--label", *pair)]
    if cli.main(["report", *runs, *legend, "--metric", "reward/acc", "--x", "responses", "-o", PICTURE]):
        raise SystemExit("The picture could not be drawn.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SOURCES, help="make just these rows of the table")
    only = parser.parse_args().only
    table(only or list(SOURCES))
    if not only:
        audits()
        picture()


if __name__ == "__main__":
    main()
