"""Prints docs/config.md from the schema: `python -m prime_megatron.config.reference > docs/config.md`."""

import json
import types
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from prime_megatron.config.keys import by_dotted_key, config_keys, usage_of
from prime_megatron.config.loading import IMPLIED_DEFAULTS, presets, recipe_defaults
from prime_megatron.recipes import RECIPES
from prime_megatron.settings.credit import CreditConfig
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FIXED

INTRODUCTION = """\
# Config reference

<!-- Generated: python -m prime_megatron.config.reference > docs/config.md -->

CONFIG is a YAML file or a preset's name. `algorithm.name`, `model.path`, `data.train_files` and `run.dir` are enough.

```yaml
extends: prime_7b   # optional: a preset, or a path from this file's folder
run: {dir: runs/mine}
data: {train_files: [problems.jsonl]}
```

Overrides follow it on the command line, with YAML values: `actor.lr=2e-6 'data.val_files=[a.jsonl, b.jsonl]'`. Later
sources win: the defaults below, the algorithm's defaults, the extended files, the file itself, the overrides. Sections
merge key by key, and a list is replaced whole.

Each key is followed by its default and, unless that shows them, the values that it takes. A resumed run cannot change a
key that is marked †, but a branch can.
"""
_KINDS = {bool: "bool", int: "int", float: "number", str: "text", Path: "path", type(None): "null", dict: "mapping"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def reference() -> str:
    """Return the whole page."""
    return "\n".join([INTRODUCTION, *_presets(), *_algorithms(), *_sections()])


def _presets() -> Iterator[str]:
    yield "## Presets\n"
    for name, path in presets().items():
        lines = path.read_text(encoding="utf-8").splitlines()
        comment = " ".join(line.removeprefix("# ") for line in lines if line.startswith("#"))
        yield f"- `{name}`: {comment.partition('. ')[0].removesuffix('.')}."
    yield ""


def _algorithms() -> Iterator[str]:
    yield "## Keys that change other defaults\n"
    fields = dict(config_keys())
    recipes = {("algorithm.name", name): dict(by_dotted_key(recipe_defaults(name))) for name in RECIPES}
    for (cause, name), values in (recipes | IMPLIED_DEFAULTS).items():
        changed = [
            f"`{key}={_yaml(value)}`"
            for key, value in values.items()
            if key not in fields or value != fields[key].default
        ]
        if changed:
            yield f"- `{cause}={name}` sets {', '.join(changed)}."
    yield ""


def _sections() -> Iterator[str]:
    for section, fields in groupby(config_keys(), lambda item: item[0].partition(".")[0]):
        yield f"## `{section}`\n"
        if section == "credit":
            yield from _credit()
            continue
        shared = []
        for key, field in fields:
            name = key.partition(".")[2]
            if section != "actor" and _is_optimizer_key(name, field):
                shared.append(f"`{name}`")
            else:
                yield _entry(name, field, FIXED in usage_of(key).on_change)
        if shared:
            yield f"- {', '.join(shared)}: as in [`actor`](#actor)."
        yield ""


def _is_optimizer_key(name: str, field: FieldInfo) -> bool:
    """Tell whether a key is one of every optimizer's, with the usual default and meaning."""
    usual = OptimizerConfig.model_fields.get(name)
    return usual is not None and (usual.default, usual.description) == (field.default, field.description)


def _credit() -> Iterator[str]:
    for key, field in config_keys(CreditConfig, "NAME."):
        yield _entry(key, field, is_fixed=True)
    yield ""
    yield "Any other key of an entry goes to [its source](credit.md), and `credit.NAME=null` drops an inherited entry."
    yield ""


def _entry(name: str, field: FieldInfo, is_fixed: bool) -> str:
    default = "required" if field.is_required() else f"`{_yaml(field.get_default(call_default_factory=True))}`"
    values = _values(field.annotation, field.metadata)
    if field.default is None:
        values = values.removesuffix(", null")
    elif values in _KINDS.values() and not field.is_required():
        values = ""
    meaning = " ".join((field.description or "").split())
    return f"- `{name}`{'†' if is_fixed else ''} ({'; '.join(filter(None, (default, values)))}): {meaning}"


def _values(annotation: Any, constraints: list[Any]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        extras = [item for each in arguments[1:] for item in (each.metadata if isinstance(each, FieldInfo) else [each])]
        return _values(arguments[0], constraints + extras)
    if origin in (Union, types.UnionType):
        return ", ".join(_values(argument, constraints) for argument in arguments)
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return "mapping"
    if origin is Literal:
        return ", ".join(f"`{argument}`" for argument in arguments)
    if origin is list:
        return f"list of {_values(arguments[0], [])}"
    for each in constraints if annotation is str else []:
        if (names := getattr(getattr(each, "func", None), "keywords", {}).get("built_in")) is not None:
            return ", ".join(f"`{name}`" for name in (*names, "file.py:name"))
    bounds = {
        sign: limit
        for constraint in (constraints if annotation in (int, float) else [])
        for name, sign in _BOUNDS.items()
        if (limit := getattr(constraint, name, None)) is not None
    }
    if bounds.keys() == {"≥", "≤"}:
        return f"{bounds['≥']} to {bounds['≤']}"
    return " and ".join(f"{sign}{limit}" for sign, limit in bounds.items()) or _KINDS[origin or annotation]


def _yaml(value: Any) -> str:
    if isinstance(value, float) and "." not in repr(value):
        return repr(value).replace("e", ".0e")  # as every YAML reader takes it
    return value if isinstance(value, str) and value.replace("-", "_").isidentifier() else json.dumps(value)


if __name__ == "__main__":
    print(reference(), end="")
