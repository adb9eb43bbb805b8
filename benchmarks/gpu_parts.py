"""One part of `benchmarks.gpu_check`, in this process and without a time limit.

python -m benchmarks.gpu_parts prime [--tiny]
"""

import argparse
import importlib.metadata
import importlib.util
import platform
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import PARTS, ROOT, SKIPPED

PACKAGES = ("torch", "megatron-core", "transformers", "triton", "transformer-engine", "vllm")


class CannotRunHere(Exception):
    """The part is skipped, for this reason."""


def machine() -> int:
    if not importlib.util.find_spec("torch"):
        raise CannotRunHere(f"{sys.executable} has no torch.")
    import torch

    if not torch.cuda.is_available():
        raise CannotRunHere(f"torch {torch.__version__} sees no GPU.")
    card = torch.cuda.get_device_properties(0)
    print(f"Card: {card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    print(f"Versions: Python {platform.python_version()}, {', '.join(map(_version, PACKAGES))}")
    return 0


def doctor() -> int:
    from prime_megatron import cli

    return cli.main(["doctor"])


def steps(name: str, tiny: bool, scratch: Path | None) -> int:
    from benchmarks import gpu_steps
    from prime_megatron.distributed.world import leave_world

    case = gpu_steps.CASES[name].tiny() if tiny else gpu_steps.CASES[name]
    if problem := case.memory_problem(*gpu_steps.this_machine(case)):
        raise CannotRunHere(f"by the memory plan, {problem}.")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for line in case.run(Path(folder)):
            print(f"Result: {line}")
    leave_world()
    return 0


def benchmark(tiny: bool) -> int:
    from benchmarks import gpu

    size = ["--models", "toy", "--pack-tokens", "64", "--repeats", "1"] if tiny else ["--models", "qwen3-0.6b"]
    gpu.main(["--parts", "update", "kernel", "--repeats", "3", *size])
    return 0


def tests(tiny: bool) -> int:
    if not importlib.util.find_spec("pytest"):
        raise CannotRunHere("pytest is not installed.")
    import pytest

    # Only these files, since others import packages that a GPU machine need not have.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.gpu\b", file.read_text())]
    few = ["-k", "test_the_optimizer_matches_plain_adamw"] if tiny else []
    return pytest.main(["-m", "gpu", "-q", "-rfEs", "-p", "no:cacheprovider", *few, *map(str, files)])


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["machine", *PARTS])
    parser.add_argument("--tiny", action="store_true", help="toy models, whose figures mean nothing")
    parser.add_argument("--scratch", type=Path, help="a folder for the large models' files")
    arguments = parser.parse_args(argv)
    try:
        match arguments.part:
            case "machine":
                return machine()
            case "doctor":
                return doctor()
            case "benchmark":
                return benchmark(arguments.tiny)
            case "tests":
                return tests(arguments.tiny)
            case _:
                return steps(arguments.part, arguments.tiny, arguments.scratch)
    except CannotRunHere as reason:
        print(f"Skipped: {reason}")
        return SKIPPED


if __name__ == "__main__":
    sys.exit(main())
