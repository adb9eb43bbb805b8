"""`export`: a checkpoint's weights in Hugging Face format, on one CPU process."""

import glob
from argparse import Namespace
from pathlib import Path

from prime_megatron.errors import UserError
from prime_megatron.runs.checkpoints import MANIFEST, Checkpoints, Damaged, read_manifest
from prime_megatron.runs.integrity import find_damage
from prime_megatron.support.text import printable


def main(arguments: Namespace) -> None:
    export(arguments.run_dir, arguments.out, arguments.model)


def export(source: Path, out: Path, model: str | None = None) -> None:
    """Export the trained role named `model`, by default the first, from a checkpoint or a run's newest whole one."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder")
    checkpoints = Checkpoints(source)

    def damage(folder: Path) -> str | None:
        return find_damage(folder, sorted(folder.glob(f"{glob.escape(model) if model else '*'}/weights")))

    if (source / MANIFEST).exists():
        manifest, folder = read_manifest(source), source
        if problem := damage(folder):
            raise Damaged(folder, problem)
    elif newest := checkpoints.newest(lambda line: print(printable(line)), lambda step: damage(checkpoints.path(step))):
        manifest, folder = newest, checkpoints.path(newest.step)
    else:
        raise UserError(f"{source} holds no checkpoint")
    model = model or next(iter(manifest.learners))
    if model not in manifest.learners:
        raise UserError(f"{folder} holds no {model}, only: {', '.join(manifest.learners)}")

    from prime_megatron.runs.exporting import write_export  # it imports torch

    write_export(folder, manifest, model, out)
    name = model if "." in model else f"the {model.replace('_', ' ')}"
    print(printable(f"Wrote {name} of step {manifest.step} to {out}."))
