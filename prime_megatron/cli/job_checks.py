"""`submit`'s checks: those of `plan` and of the command itself, made before the wait in the queue."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

from prime_megatron.cli.preflight import check_settings
from prime_megatron.cli.shape_checks import check_shapes, shape_of
from prime_megatron.config import Config
from prime_megatron.config.command_roles import command_roles
from prime_megatron.config.unused import unused_key_warnings
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.stepwise import load_stepwise
from prime_megatron.errors import NotFetched, UserError
from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.hub import fetch_model, offline, why_not_fetched
from prime_megatron.plan import memory_problem
from prime_megatron.plan.shapes import SHAPES
from prime_megatron.runs.checkpoints import Checkpoints
from prime_megatron.runs.folder import RunFolder
from prime_megatron.settings.rollout import check_vllm_temperature
from prime_megatron.trainer.inputs.identity import with_contents
from prime_megatron.trainer.inputs.label import LabelInputs
from prime_megatron.trainer.inputs.models import fetch_command_model, fetch_role_model
from prime_megatron.trainer.inputs.prm import PrmInputs, ScoreInputs
from prime_megatron.trainer.inputs.rl import EvalInputs, Inputs
from prime_megatron.trainer.inputs.sft import SftInputs
from prime_megatron.trainer.resuming import branch_point, check_continues, model_paths


def check_job(config: Config, command: str, *, download: bool, gpu: str, ignore_memory: bool) -> Iterator[str]:
    """Check a job: raise `UserError` if it cannot work, and yield notes, such as what could not be checked.

    Without `download`, nothing larger than a model's config and tokenizer is fetched.
    """
    ranks = config.cluster.nodes * config.cluster.gpus_per_node
    asked, command = command, "train" if command == "audit" else command  # it loads what `train` does
    if command != "doctor":
        check_settings(config, command)
    if command in ("eval", "label"):
        yield from _check_engine(config, ranks)
    elif command in ("train", "doctor"):
        yield from _check_engine(config, config.rollout.ranks or ranks)

    if asked == "train":
        engine = "embedded" if config.rollout.engine == "embedded" else "vllm"
        yield from (f"Warning: {warning}" for warning in unused_key_warnings(config, engine))

    roles, shapes = command_roles(config, command), {}
    unknown = {}
    for role in roles:
        try:
            shapes[role.name] = shape_of(role, read_model_config(fetch_model(role.path, weights=False)))
        except NotFetched:
            if download:
                raise
            if role.path in SHAPES:
                shapes[role.name] = shape_of(role, SHAPES[role.path])
            else:
                unknown[role.path] = f"Not checked: whether {role.path} is supported, and fits the layout and the GPUs."
    yield from unknown.values()
    check_shapes(config, command, ranks, shapes)
    if command == "train" and not unknown and (problem := memory_problem(config, ranks, gpu)):
        if not ignore_memory:
            raise UserError(f"{problem}\nFor another card, pass --gpu. --ignore-memory submits the job all the same.")
        yield problem

    if command == "doctor":
        return
    if download:
        _load_inputs(config, asked)
    with offline():  # as the job will
        try:
            yield from _load_inputs(config, asked)
            return
        except NotFetched:
            if download:
                raise
        absent = list(_check_each_input(config, command))
    for what, error in absent:
        yield f"Not checked: the {what} of {error.name}. {why_not_fetched(error)}"
    yield "Not checked either: the prompts' lengths, and whether this config can continue a run in run.dir."


def _check_engine(config: Config, ranks: int) -> Iterator[str]:
    rollout = config.rollout
    if rollout.engine == "embedded":
        return
    if ranks % rollout.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel is {rollout.tensor_parallel}, which does not divide "
            f"{'rollout.ranks' if ranks == rollout.ranks else 'cluster.nodes * cluster.gpus_per_node'} = {ranks}"
        )
    if config.cluster.container or importlib.util.find_spec("vllm"):
        check_vllm_temperature(max(rollout.temperature, config.eval.temperature))
    elif rollout.engine == "vllm":
        raise UserError("rollout.engine is vllm, but the job would run in this environment, which has no vLLM")
    else:
        yield "vLLM is not installed here, so the job takes the slower embedded engine; the memory plan assumes vLLM."


def _load_inputs(config: Config, command: str) -> list[str]:
    """Load the command's inputs, check that it can continue in run.dir, and return the warnings."""
    if command in ("eval", "score", "label"):
        (EvalInputs if command == "eval" else ScoreInputs if command == "score" else LabelInputs).load(config)
        return []
    if command == "audit":  # it continues nothing
        return [f"Warning: {warning}" for warning in Inputs.load(config).warnings]
    inputs = (Inputs if command == "train" else SftInputs if command == "sft" else PrmInputs).load(config)
    RunFolder(config.run.dir).check_nothing_is_lost(model_paths(config, command))
    identity = with_contents(inputs.identity, inputs.config)
    if manifest := Checkpoints(config.run.dir).newest(lambda _: None):
        check_continues(manifest, inputs.config, identity)
    elif config.run.start_from:
        branch_point(inputs.config, identity)
    return [f"Warning: {warning}" for warning in inputs.warnings]


def _check_each_input(config: Config, command: str) -> Iterator[tuple[str, NotFetched]]:
    """Checks the files that are here, one by one. Yields those that are not."""
    data = config.data
    loaders: dict[str, Callable] = {
        "train-prm": load_stepwise,
        "score": partial(load_stepwise, needs_labels=False),
        "sft": partial(Demonstrations, config=data),
    }
    load = loaders.get(command, partial(Dataset.load, config=data))
    names = dict.fromkeys([*(data.train_files if command not in ("eval", "score") else []), *data.val_files])
    checks: list[tuple[str, Callable[[], object]]] = [("rows", partial(load, [name])) for name in names]
    for role in {role.path: role for role in command_roles(config, command)}.values():
        fetch = partial(fetch_role_model, role) if command == "train" else partial(fetch_command_model, config, command)
        checks.append(("weights", fetch))
    for what, check in checks:
        try:
            check()
        except NotFetched as error:
            yield what, error
