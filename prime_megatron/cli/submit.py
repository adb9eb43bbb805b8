"""Fill in `launch/slurm.sbatch` from a config, and hand it to sbatch."""

import os
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from prime_megatron.cli.job_checks import check_job
from prime_megatron.cli.preflight import config_for
from prime_megatron.config import Config, dump_config
from prime_megatron.config.commands import stated_key_warnings
from prime_megatron.config.loading import CONFIG_HEADER, stated_keys
from prime_megatron.config.sources import model_roles
from prime_megatron.errors import UserError
from prime_megatron.support.resources import cache_root, resource_folder
from prime_megatron.support.text import printable
from prime_megatron.support.user_code import file_of

BODY_START = "set -uo pipefail\n"  # what comes before it in the template serves only those who submit by hand
SBATCH_TIMEOUT_SECONDS = 300


def main(arguments: Namespace) -> None:
    config = config_for(arguments.job, arguments.config, arguments.overrides)
    if arguments.job != "doctor":
        stated = stated_keys(config, arguments.config, arguments.overrides)
        for warning in stated_key_warnings(config, arguments.job, stated):
            print(printable(f"Warning: {warning}"), file=sys.stderr)
    submit(config, arguments.job, arguments.dry_run, arguments.gpu, arguments.ignore_memory)


def submit(config: Config, command: str, dry_run: bool, gpu: str = "h100", ignore_memory: bool = False) -> None:
    """Queue `command`. A dry run makes the same checks and prints the script, but fetches no weights or datasets."""
    script = job_script(config, command)
    if not dry_run and shutil.which("sbatch") is None:
        raise UserError("sbatch is not on the PATH. Submit from a SLURM login node, or see the script with --dry-run")
    for note in check_job(config, command, download=not dry_run, gpu=gpu, ignore_memory=ignore_memory):
        print(printable(note), file=sys.stderr)
    script = job_script(config, command)  # the caches that a container mounts exist by now
    if dry_run:
        print(script, end="")
        return

    folder = _job_folder(config)
    script_path = folder / f"{command}.sbatch"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{command}.yaml").write_text(CONFIG_HEADER + dump_config(config), encoding="utf-8")
        script_path.write_text(script, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the job into run.dir: {error}") from error
    job = _sbatch(script_path)
    print(f"Submitted job {job}. Its log is {folder / job}.log")


def job_script(config: Config, command: str) -> str:
    folder = _job_folder(config)
    for path in (folder, Path.cwd()):
        # SLURM drops the backslashes of a log file's name, and an #SBATCH line cannot hold a line break.
        if "\\" in str(path) or not str(path).isprintable():
            raise UserError(f"SLURM cannot use a folder with a backslash or a control character: {str(path)!r}")
    template = (resource_folder("launch") / "slurm.sbatch").read_text(encoding="utf-8")
    header = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH {_quote_option(option)}" for option in _sbatch_options(config)),
        "",
        *(f"export {name}={shlex.quote(str(value))}" for name, value in _variables(config).items()),
        shlex.join(["set", "--", str(folder.parent), command, str(folder / f"{command}.yaml")]),
        "",
    ]
    return "\n".join(header) + "\n" + template[template.index(BODY_START) :]


def _job_folder(config: Config) -> Path:
    return config.run.dir.expanduser().absolute() / "slurm"


def _sbatch_options(config: Config) -> list[str]:
    cluster, folder = config.cluster, _job_folder(config)
    options: dict[str, object] = {
        "job-name": cluster.job_name or folder.parent.name,
        "partition": cluster.partition,
        "account": cluster.account,
        "nodes": cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": cluster.gpus_per_node if cluster.request_gpus else None,
        "cpus-per-task": cluster.cpus_per_gpu and cluster.cpus_per_gpu * cluster.gpus_per_node,
        "time": cluster.time_limit_minutes,
        "signal": f"B:USR1@{cluster.stop_margin_seconds}",
        "chdir": Path.cwd(),
        "output": f"{str(folder).replace('%', '%%')}/%j.log",
        "open-mode": "append",
    }
    generated = [f"--{name}={value}" for name, value in options.items() if value is not None] + ["--requeue"]
    if cluster.cpus_per_gpu is None:
        # sbatch refuses --mem beside --mem-per-cpu or --mem-per-gpu.
        names_memory = any(option.startswith(("--mem=", "--mem-per-")) for option in cluster.sbatch_options)
        generated += ["--exclusive"] if names_memory else ["--exclusive", "--mem=0"]
    return generated + cluster.sbatch_options


def _quote_option(option: str) -> str:
    """sbatch is no shell: it expands nothing, and a backslash escapes within any quotes."""
    name, equals, value = option.partition("=")
    if not equals or shlex.quote(value) == value:
        return option
    return name + '="' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _variables(config: Config) -> dict[str, object]:
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    cluster = config.cluster
    variables: dict[str, object] = {
        "GPUS_PER_NODE": cluster.gpus_per_node,
        "MAX_RETRIES": cluster.max_retries,
        "PYTHON": "python3" if cluster.container else sys.executable,
        "CONTAINER": cluster.container or "",
        "HF_HUB_OFFLINE": 1,  # everything has been fetched, and the hub would limit the requests of so many ranks
    }
    if cluster.container:
        # By name, since the container's home folder may be another one.
        caches = {"HF_HOME": HF_HOME, "HF_HUB_CACHE": HF_HUB_CACHE, "PRIME_MEGATRON_CACHE": str(cache_root())}
        caches |= {name: value for name in ["HF_DATASETS_CACHE"] if (value := os.environ.get(name))}
        mounts = ",".join(_mounts(config, list(caches.values())))
        variables |= {"CONTAINER_RUNTIME": cluster.container_runtime, "CONTAINER_MOUNTS": mounts, **caches}
    return variables | dict(cluster.environment)


def _mounts(config: Config, caches: list[str]) -> list[str]:
    """SOURCE:TARGET pairs, besides the two that the script adds."""
    by_script = {Path.cwd(), _job_folder(config).parent}
    folders = set(_input_folders(config)) | {Path(name) for name in caches if Path(name).is_dir()}
    mounted = folders | by_script
    own = sorted(folder for folder in folders - by_script if mounted.isdisjoint(folder.parents) or folder.is_symlink())
    pairs = [[str(folder)] for folder in own] + [mount.split(":", 1) for mount in config.cluster.mounts]
    for path in [*map(str, by_script), *(pair[0] for pair in pairs)]:
        if "," in path or ":" in path:
            raise UserError(f"a container cannot mount a folder with a comma or a colon in its name: {path!r}")
    return [f"{pair[0]}:{pair[-1]}" for pair in pairs]


def _input_folders(config: Config) -> Iterator[Path]:
    """Where the config's local files are, links followed. A glob gives the folder that it starts from."""
    code = [str(file) for file in map(file_of, config.own_code.values()) if file]
    others = [
        config.reward_model.path,
        config.reward_model.ref_path,
        config.data.chat_template_file,
        config.run.start_from,
    ]
    code += [str(each) for each in others if each]
    for name in [*(role.path for role in model_roles(config)), *config.data.train_files, *config.data.val_files, *code]:
        path = Path(name).expanduser().absolute()
        for form in (path, path.resolve()):
            folder = next(place for place in (form, *form.parents) if place.is_dir())
            if folder != folder.parent:
                yield folder.resolve() if ".." in folder.parts else folder


def _sbatch(script: Path) -> str:
    try:
        done = subprocess.run(
            ["sbatch", "--parsable", script], capture_output=True, text=True, timeout=SBATCH_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise UserError(f"sbatch did not answer in {SBATCH_TIMEOUT_SECONDS} s; squeue shows if it queued") from error
    if done.returncode:
        raise UserError(f"sbatch refused {script}:\n{done.stderr.strip()}")
    print(printable(done.stderr), end="", file=sys.stderr)
    return done.stdout.split()[-1].partition(";")[0]  # JOB or JOB;CLUSTER, after whatever a site's filter prints
