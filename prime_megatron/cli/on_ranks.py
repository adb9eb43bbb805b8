"""The commands that run on every rank, such as `train` and `eval`."""

import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from prime_megatron.cli.launcher import launch, ranks_of
from prime_megatron.cli.preflight import check_before_start, config_for
from prime_megatron.config import Config
from prime_megatron.config.commands import stated_key_warnings
from prime_megatron.config.loading import stated_keys
from prime_megatron.distributed.stopping import Supervision
from prime_megatron.distributed.supervisor import Supervisor
from prime_megatron.support.imports import large_imports
from prime_megatron.support.text import printable


def main(arguments: Namespace) -> int | None:
    config, (ranks, launches) = (
        config_for(arguments.command, arguments.config, arguments.overrides),
        ranks_of(arguments.nproc),
    )
    checked_as = "train" if arguments.command == "audit" else arguments.command  # it loads what `train` does
    check = partial(check_before_start, config, checked_as, ranks)
    if checks_at_once := launches or ranks == 1:
        check()
    if launches:
        return launch(ranks, [arguments.command, arguments.config, *arguments.overrides])
    if checks_at_once:
        _name_unread_keys(arguments, config)

    def command(supervision: Supervision) -> None:
        from prime_megatron.distributed.world import first_ranks_first

        if not checks_at_once:  # it may fetch from the hub, which not all ranks should ask
            first_ranks_first(check)
            _name_unread_keys(arguments, config)
        with large_imports():
            run = _function_of(arguments.command)
        result = run(config, supervision)
        if arguments.command == "eval" and config.has_best_of_n:
            from prime_megatron.trainer.scoring import add_best_of_n

            add_best_of_n(config, supervision, result)

    Supervisor(config.run.stall_timeout_minutes).run(command)
    return None


def _function_of(command: str) -> Callable[[Config, Supervision], Any]:
    """Import what runs the command, and with it torch. `eval` thereby does without Megatron."""
    match command:
        case "train":
            from prime_megatron.trainer.rl import train

            return train
        case "sft":
            from prime_megatron.trainer.sft import sft

            return sft
        case "train-prm":
            from prime_megatron.trainer.prm import train_prm

            return train_prm
        case "eval":
            from prime_megatron.trainer.evaluation import evaluate

            return evaluate
        case "label":
            from prime_megatron.trainer.labelling import label

            return label
        case "audit":
            from prime_megatron.trainer.audit import audit

            return audit
    from prime_megatron.trainer.scoring import score

    return score


def _name_unread_keys(arguments: Namespace, config: Config) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    stated = stated_keys(config, arguments.config, arguments.overrides)
    for warning in stated_key_warnings(config, arguments.command, stated):
        print(printable(f"Warning: {warning}"), flush=True)
