"""The command line. A command imports torch only once its config is read, so that help and mistakes come at once."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from prime_megatron import __version__
from prime_megatron.distributed.failure import Failure, tell_launcher
from prime_megatron.errors import RunError, UserError
from prime_megatron.support.text import printable

ON_RANKS = {
    "train": "train a policy; continues the run in run.dir if there is one",
    "sft": "supervised training on the responses in data.train_files",
    "train-prm": "train a step-level reward model on labelled steps",
    "eval": "accuracy, pass@k and majority vote of model.path on data.val_files",
    "score": "run reward_model.path over the solutions in data.val_files: step scores, F1 and best-of-N",
    "label": "label the steps of model.path's own responses by completing them, for train-prm",
    "audit": "tell whether the config's credit points the policy's gradient better than the outcome alone does",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    if rest:  # overrides that follow a flag
        arguments.overrides += rest
    for name, value in {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}.items():
        os.environ.setdefault(name, value)
    try:
        return _main_of(arguments.command)(arguments) or 0
    except (UserError, RunError) as error:
        failure = Failure.explain(error)
        if not tell_launcher(failure) and os.environ.get("LOCAL_RANK", "0") == "0":
            print(failure.message, file=sys.stderr)
        return failure.status
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _main_of(command: str) -> Callable[[argparse.Namespace], int | None]:
    """Import this command's module, and no other's."""
    match command:
        case "plan":
            from prime_megatron.cli import plan

            return plan.main
        case "data":
            from prime_megatron.cli import data

            return data.main
        case "export":
            from prime_megatron.cli import export

            return export.main
        case "report":
            from prime_megatron.cli import report

            return report.main
        case "doctor":
            from prime_megatron.cli import doctor

            return doctor.main
        case "submit":
            from prime_megatron.cli import submit

            return submit.main
    from prime_megatron.cli import on_ranks

    return on_ranks.main


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell_launcher(Failure(2, f"Error: {printable(message)}"))
        super().error(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="prime-megatron", description="Reinforcement learning with process rewards, on Megatron-Core."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, config: bool) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if config:
            what, count = "a YAML file, or a preset such as quickstart", "?" if name == "doctor" else None
            sub.add_argument("config", nargs=count, metavar="CONFIG", help=what)
            sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as actor.lr=2e-6")
        return sub

    nproc = "ranks to start on this machine, through torchrun"
    card = "the card's name, or its memory in GiB (default: h100)"
    for name, summary in ON_RANKS.items():
        command(name, summary, True).add_argument("--nproc", type=_positive, metavar="N", help=nproc)

    plan = command("plan", "batch arithmetic, layout, memory and estimated hours, without weights or a GPU", True)
    plan.add_argument("--gpus", type=_positive, metavar="N", help="default: the config's `cluster` section")
    plan.add_argument("--gpu", default="h100", help=card)
    hours = plan.add_argument_group("for the estimate of the hours")
    hours.add_argument(
        "--response-length", type=_positive, metavar="TOKENS", help="the median; default: 15%% of the limit"
    )
    hours.add_argument("--pass-rate", type=float, metavar="SHARE", help="of groups, through the filter; default: 0.5")
    hours.add_argument("--train-rows", type=_positive, metavar="N", help="prompts in an epoch, for a run set in epochs")
    hours.add_argument("--mfu", type=float, metavar="SHARE", help="of the card's peak, in training; default: 0.35")

    data = command("data", "show how a dataset is understood", False)
    data.add_argument("files", nargs="+", metavar="FILE", help="a file, folder, glob or hub dataset")
    data.add_argument("--json", action="store_true", help="print the counts and the first rows as JSON")
    data.add_argument("--config", help="take column names, limits and the tokenizer from this config")
    data.add_argument("--sft", action="store_true", help="show what `sft` trains on; needs --config")

    export = command("export", "write a checkpoint's weights in Hugging Face format", False)
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="a run's folder, or one checkpoint's")
    export.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    export.add_argument(
        "--model",
        metavar="ROLE",
        help="a trained model: reward_model, or NAME.ATTRIBUTE of a credit source; default: the policy",
    )

    report = command("report", "compare runs: print the table of arms, and write a page, a figure or a CSV", False)
    report.add_argument(
        "run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="a run, a parent folder of runs, or `score`'s results"
    )

    def repeatable(*flags: str, **options: Any) -> None:
        report.add_argument(*flags, action="append", default=[], **options)

    formats = ".html, .csv, .svg, .pdf or .png; default: report.html in RUN_DIR, or here if there are several"
    repeatable("-o", "--out", type=Path, metavar="FILE", help=formats)
    repeatable("--metric", help="a key of metrics.jsonl; default: val/acc, or else a score or a loss")
    repeatable("--x", choices=["steps", "responses", "tokens", "seconds"], help="the horizontal axis; default: steps")
    repeatable("--label", nargs=2, metavar=("ARM", "TEXT"), help="give an arm another name")
    report.add_argument("--baseline", metavar="ARM", help="compare each arm with this one")
    report.epilog = "Repeat -o for several files, and --metric or --x for several panels."

    doctor = command(
        "doctor", "check this machine with a few tiny training steps, under CONFIG's layout if given", True
    )
    doctor.add_argument("--nproc", type=_positive, metavar="N", help=nproc)

    submit = command("submit", "check a run, write an sbatch script for it, and submit that", True)
    submit.add_argument("--dry-run", action="store_true", help="check the job, and print its script")
    submit.add_argument("--gpu", default="h100", help=card)
    submit.add_argument("--ignore-memory", action="store_true", help="go ahead although `plan` says it does not fit")
    submit.add_argument("--command", dest="job", choices=[*ON_RANKS, "doctor"], default="train", help="default: train")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
