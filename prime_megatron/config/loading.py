"""From a YAML file or a preset, and `key=value` overrides, to a `Config`."""

import difflib
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from prime_megatron.config.algorithm import ALGORITHM_DEFAULTS
from prime_megatron.config.schema import Config
from prime_megatron.config.section import Section
from prime_megatron.errors import UserError
from prime_megatron.resources import resource_folder

MAX_CONFIG_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, which PyYAML lets overwrite each other."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 takes 1e-6 for a string. The dumper learns the same rule, so that it quotes such strings.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(resource_folder("configs").glob("*.yaml"))}


def load_config(name_or_path: str, overrides: Sequence[str] = ()) -> Config:
    """Later sources win: the algorithm's defaults, the files that the config extends, the config, the overrides."""
    values = _read(_locate(str(name_or_path), Path()), ())
    for override in overrides:
        values = _merge(values, _parse_override(override))
    return build_config(values)


def build_config(values: dict[str, Any]) -> Config:
    values = {key: value for key, value in values.items() if value is not None or key not in Config.model_fields}
    defaults = ALGORITHM_DEFAULTS.get(str(_peek(values, "algorithm", "name") or "prime"), {})
    if _peek(values, "reward_model", "update") == "reverse":
        defaults = _merge(defaults, {"reward_model": {"loss_type": "dpo"}})
    try:
        return Config.model_validate(_merge(_merge({"run": {}, "model": {}}, defaults), values))
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(_explain(error)))) from None


def dump_config(config: Config) -> str:
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False)


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key's dotted name, with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from config_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def by_dotted_key(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from by_dotted_key(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _locate(name: str, folder: Path) -> Path:
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    if name in presets():
        return presets()[name]
    raise UserError(f"{name} is neither a config file nor a preset ({', '.join(presets())})")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over {MAX_CONFIG_BYTES} bytes, too large for a config")
        with path.open("rb") as file:
            values = yaml.load(file, _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections such as `run:` and `model:`")
    if (parent := values.pop("extends", None)) is None:
        return values
    return _merge(_read(_locate(str(parent), path.parent), (*children, path.resolve())), values)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override of the form section.key=value")
    field = dict(config_keys()).get(key)
    value: Any = text
    # Text stays as typed (run.dir=007, an instruction with a colon), unless it is quoted or null.
    is_text = field is not None and field.annotation in (str, str | None, Path, Path | None)
    if not is_text or text == "null" or re.fullmatch(r"(['\"]).*\1", text, re.DOTALL):
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError as error:
            raise UserError(f"cannot read the value of {key}: {error}") from None
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _merge(base: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    # A run's length is one setting with two units: a new one replaces the inherited one.
    if new.get("total_steps") or new.get("total_epochs"):
        merged.pop("total_steps", None)
        merged.pop("total_epochs", None)
    for key, value in new.items():
        if not isinstance(merged.get(key), dict):
            merged[key] = value
        elif value is not None:  # a section whose keys are all commented out
            merged[key] = _merge(merged[key], value) if isinstance(value, dict) else value
    return merged


def _peek(values: dict[str, Any], section: str, key: str) -> Any:
    return values[section].get(key) if isinstance(values.get(section), dict) else None


def _explain(error: ValidationError) -> Iterator[str]:
    known = [key for key, _ in config_keys()]
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            yield f"unknown key {key}; did you mean {_nearest(key, known)}?"
        elif problem["type"] == "missing":
            yield f"{key} is required"
        elif problem["type"] == "model_type":
            yield f"{key} is a section, and takes keys, not {problem['input']!r:.80}"
        elif problem["type"] == "value_error":
            yield f"{key}: {message}" if key else message
        else:
            # A union adds the name of each alternative to the location.
            key = next((name for name in known if key.startswith(name + ".")), key)
            yield f"{key}: {message}, not {problem['input']!r:.80}"


def _nearest(key: str, known: list[str]) -> str:
    def closeness(candidate: str) -> float:
        names = (key.rpartition(".")[2], candidate.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in (names, (key, candidate)))

    sections = sorted({name.rpartition(".")[0] for name in known})
    return max(known + sections, key=closeness)
