"""From a YAML file or a preset, and `key=value` overrides, to a `Config`."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from prime_megatron.config.conflicts import conflicts
from prime_megatron.config.keys import by_dotted_key, config_keys
from prime_megatron.config.migration import migrated, removed_settings
from prime_megatron.config.schema import Config
from prime_megatron.config.verl import our_key
from prime_megatron.config.yaml_text import MAX_DEPTH, read_yaml, write_yaml
from prime_megatron.errors import UserError
from prime_megatron.recipes import find_recipe
from prime_megatron.settings.credit import BUILT_IN_SOURCES
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.support.resources import resource_folder

MAX_CONFIG_BYTES = 1 << 20
CONFIG_HEADER = "# Every setting of this run, written at each start.\n"
# A key with this value changes the defaults of these others.
IMPLIED_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("reward_model.update", "reverse"): {"reward_model.loss_type": "dpo"},
    ("actor.loss", "gspo"): {
        "actor.clip_ratio_low": 3e-4,
        "actor.clip_ratio_high": 4e-4,
        "actor.loss_agg_mode": "seq-mean-token-mean",
    },
}
_NULL_CLEARS = ("reward_model.parallel", "model.config_overrides.", "credit.")
# Earlier versions wrote no header, but all of these sections, which nobody does by hand.
_DUMPED_SECTIONS = {"run", "model", "parallel", "data", "rollout", "eval", "algorithm", "actor", "reward_model"}
_DUMPED_SECTIONS |= {"reward", "prm_training", "checkpoint", "offload", "kernels", "tracking", "cluster"}


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(resource_folder("configs").glob("*.yaml"))}


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    needs_policy: bool = True,
) -> Config:
    """Read a config. Later sources win: the recipe's defaults, the extended files, the config, the overrides."""
    values: dict[str, Any] = {}
    for parts in [*([file.values] for file in _files(source)), _changes(overrides)]:
        values = reduce(_merge, parts, _without_inherited_greed(values, reduce(_merge, parts, {})))
    values = {key: value for key, value in values.items() if value is not None or key not in Config.model_fields}
    if found := list(removed_settings(values)):
        raise UserError("\n".join(found))
    if not needs_policy and not _peek(values, "model", "path"):
        named = (_peek(values, "reward_model", key) for key in ("ref_path", "path", "function"))
        other = next(filter(None, named), None)
        values = _merge(values, {"model": {"path": other}}) if other else values
    values = _merge(_merge({"run": {}, "model": {}}, _defaults(values)), values)
    if isinstance(sources := values.get("credit"), dict):
        values["credit"] = {name: entry for name, entry in sources.items() if entry is not None}
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(_explain(error)))) from None
    if needs_policy and (found := list(conflicts(config))):  # every conflict is about generating or training
        raise UserError("\n".join(found))
    return config


def stated_keys(config: Config, source: str, overrides: Sequence[str]) -> list[str]:
    """The keys that the user has set: by an override, or in a file of their own to something else than the default."""
    defaults, values = default_values(config), dict(by_dotted_key(config.model_dump()))
    is_run_folder = Path(source).expanduser().is_dir()
    files = [] if is_run_folder else [file.values for file in _files(source) if file.is_users]
    in_files = {key for file in files for key, _ in by_dotted_key(file)}
    overridden = {key for change in _changes(overrides) for key, _ in by_dotted_key(change)}
    return [key for key in values if key in overridden or (key in in_files and values[key] != defaults.get(key))]


def dump_config(config: Config) -> str:
    """Write every key as YAML, except the unset ones of a PRM's format, which have to follow the PRM."""
    unset = {"format", "prompt", "step_separator"} - config.reward_model.model_fields_set
    values = config.model_dump(mode="json", exclude={"reward_model": unset})
    # A source of the recipe's that was dropped has to say so, or it would come back with the recipe's defaults.
    dropped = [name for name in recipe_defaults(config.algorithm.name).get("credit", {}) if name not in config.credit]
    return write_yaml(values | {"credit": dict.fromkeys(dropped) | values["credit"]})


def default_values(config: Config) -> dict[str, Any]:
    """Return each key's default under this config's algorithm, by dotted key."""
    values = {key: field.get_default(call_default_factory=True) for key, field in config_keys()}
    return values | dict(by_dotted_key(_defaults(config.model_dump())))


def recipe_defaults(name: str) -> dict[str, Any]:
    """Return a recipe's defaults in sections: its own, on top of those of its base classes."""
    layers = [vars(each).get("defaults", {}) for each in reversed(find_recipe(name).__mro__)]
    if not all(isinstance(layer, Mapping) for layer in layers):
        raise UserError(f"algorithm.name: the `defaults` of {name} must map config keys to values")
    return reduce(_merge, map(_nested, layers))


def _defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that these settings give to other keys."""
    defaults = recipe_defaults(str(_peek(values, "algorithm", "name") or "prime"))
    settings = dict(by_dotted_key(_merge(defaults, values)))
    implied = [_nested(keys) for (key, value), keys in IMPLIED_DEFAULTS.items() if settings.get(key) == value]
    # A built-in recipe's clip ranges are for the vanilla loss. A user's recipe that names the loss means its own.
    own = _peek(defaults, "actor", "loss") or _peek(defaults, "reward_model", "update")
    return reduce(_merge, [*implied, defaults] if own else [defaults, *implied])


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn Python values under dotted keys, in sections, or both, into sections."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        value = _plain(value)
        for part in reversed(str(key).split(".")):
            value = {part: value}
        nested = _merge(nested, value)
    return nested


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _locate(name: str, folder: Path) -> Path:
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    if name in presets():
        return presets()[name]
    raise UserError(f"{name} is neither a config file nor a preset ({', '.join(presets())})")


class _File(NamedTuple):
    values: dict[str, Any]
    is_users: bool
    """False for a preset, and for a config that a run or `submit` wrote."""


def _files(source: str | os.PathLike[str] | Mapping[str, Any]) -> list[_File]:
    """The config, after the files that it extends."""
    if isinstance(source, Mapping):
        return _extended(_File(_nested(source), True), Path(), ())
    return _read(_locate(os.fspath(source), Path()), ())


def _read(path: Path, children: tuple[Path, ...]) -> list[_File]:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over {MAX_CONFIG_BYTES} bytes, too large for a config")
        with path.open("rb") as file:
            is_generated = file.peek().startswith(CONFIG_HEADER.encode())
            values = read_yaml(file)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections such as `run:` and `model:`")
    if is_generated or values.keys() >= _DUMPED_SECTIONS:
        is_generated, values = True, migrated(values)
    is_preset = path.resolve().is_relative_to(resource_folder("configs").resolve())
    return _extended(_File(values, not is_preset and not is_generated), path.parent, (*children, path.resolve()))


def _extended(file: _File, folder: Path, children: tuple[Path, ...]) -> list[_File]:
    parent = file.values.pop("extends", None)
    return [file] if parent is None else [*_read(_locate(str(parent), folder), children), file]


def _changes(overrides: Sequence[str] | Mapping[str, Any]) -> list[dict[str, Any]]:
    return [_nested(overrides)] if isinstance(overrides, Mapping) else list(map(_parse_override, overrides))


def _without_inherited_greed(inherited: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Drop greedy decoding from the inherited settings if the new ones ask for several samples: all would be alike."""
    if _peek(new, "eval", "n") in (None, 1, "1") or not isinstance(inherited.get("eval"), dict):
        return inherited
    greedy = {"temperature": (0, "0", "0.0"), "top_k": (1, "1")}
    kept = {key: value for key, value in inherited["eval"].items() if value not in greedy.get(key, ())}
    return inherited | {"eval": kept}


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key or key.count(".") > MAX_DEPTH:
        raise UserError(f"{override!r:.200} is not an override of the form section.key=value")
    field = dict(config_keys()).get(key)
    value: Any = text
    # Text stays as typed (run.dir=007, an instruction with a colon), unless it is quoted or null.
    is_text = field is not None and field.annotation in (str, str | None, Path, Path | None)
    if not is_text or text == "null" or re.fullmatch(r"(['\"]).*\1", text, re.DOTALL):
        try:
            value = read_yaml(text)
        except yaml.YAMLError as error:
            raise UserError(f"cannot read the value of {key}: {error}") from None
    return _nested({key: value})


def _merge(base: dict[str, Any], new: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    merged = dict(base)
    # A run's length is one setting with two units: a new one replaces the inherited one.
    if new.get("total_steps") or new.get("total_epochs"):
        merged.pop("total_steps", None)
        merged.pop("total_epochs", None)
    for key, value in new.items():
        if not isinstance(merged.get(key), dict) or (value is None and f"{prefix}{key}".startswith(_NULL_CLEARS)):
            merged[key] = value
        elif value is not None:  # a section whose keys are all commented out
            merged[key] = _merge(merged[key], value, f"{prefix}{key}.") if isinstance(value, dict) else value
    return merged


def _peek(values: dict[str, Any], section: str, key: str) -> Any:
    return values[section].get(key) if isinstance(values.get(section), dict) else None


def _explain(error: ValidationError) -> Iterator[str]:
    known = [key for key, _ in (*config_keys(), *config_keys(ParallelConfig, "reward_model.parallel."))]
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"][:1] == ("credit",) and len(problem["loc"]) > 1:
            yield _credit_problem(problem["loc"], problem["type"], message, problem["input"])
        elif problem["type"] == "extra_forbidden":
            yield from _unknown(key, problem["input"], known)
        elif problem["type"] == "missing":
            yield f"{key} is required"
        elif problem["type"] == "model_type":
            yield f"{key} is a section, and takes keys, not {problem['input']!r:.80}"
        elif problem["type"] == "value_error":
            yield f"{key}: {message}" if key else message
        else:
            # A union adds the name of each alternative to the location.
            key = next((name for name in reversed(known) if f"{key}.".startswith(name + ".")), key)
            yield f"{key}: {message}, not {problem['input']!r:.80}"


def _credit_problem(place: tuple[int | str, ...], kind: str, message: str, value: Any) -> str:
    """Explain a mistake in an entry of the `credit` section, whose names are the user's."""
    entry, example = f"credit.{place[1]!s:.80}", "credit.NAME.source=file.py:Class"
    if place[-1] == "[key]":
        return f"{entry}: a source's name is a letter and up to 39 more letters, digits, `_` or `-`"
    if kind == "model_type":
        return f"{entry} must hold the keys of one source, not {value!r:.80}. Each source has a name: {example}"
    if kind == "missing":
        return f"{entry}.source is required: one of {', '.join(BUILT_IN_SOURCES)}, or file.py:Class"
    key = ".".join([entry, *map(str, place[2:3])])
    return f"{key}: {message}" if kind == "value_error" else f"{key}: {message}, not {value!r:.80}"


def _unknown(key: str, value: Any, known: list[str]) -> Iterator[str]:
    leaves = [leaf for leaf, _ in by_dotted_key({key: value})]
    hints = {leaf: ours for leaf in leaves if (ours := our_key(leaf, known))}
    for leaf, ours in hints.items():
        yield f"unknown key {leaf}; that is verl's, and {'ours is ' * bool(re.match(r'[a-z_]+[.]', ours))}{ours}"
    if hints:
        yield from (f"unknown key {leaf}" for leaf in leaves if leaf not in hints)
    else:
        yield f"unknown key {key}; did you mean {_nearest(key, known)}?"


def _nearest(key: str, known: list[str]) -> str:
    def closeness(candidate: str) -> float:
        names = (key.rpartition(".")[2], candidate.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in (names, (key, candidate)))

    sections = sorted({name.rpartition(".")[0] for name in known})
    return max(known + sections, key=closeness)
