"""`plan`."""

from argparse import Namespace

from prime_megatron.cli.preflight import check_own_code
from prime_megatron.config import load_config
from prime_megatron.plan import print_plan
from prime_megatron.plan.assumptions import Assumptions


def main(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    check_own_code(config)
    given = arguments.response_length, arguments.pass_rate, arguments.train_rows, arguments.mfu
    print_plan(config, arguments.gpus, arguments.gpu, Assumptions.create(config, *given))
