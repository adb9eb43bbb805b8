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
from prime_megatron.config.sources import SOURCES
from prime_megatron.recipes import RECIPES
from prime_megatron.settings.credit import CreditConfig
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
merge key by key, and a list is replaced whole. An unknown key is an error that suggests the nearest one. A run writes
the result to `config.yaml` in its folder. A resumed run cannot change a key that is marked †; a branch can.
"""
_KINDS = {bool: "bool", int: "int", float: "number", str: "text", Path: "path", type(None): "null", dict: "mapping"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def reference() -> str:
    return "\n".join([INTRODUCTION, *_presets(), *_algorithms(), *_sections()])


def _presets() -> Iterator[str]:
    yield from _heading("Presets", "name", "what it runs")
    for name, path in presets().items():
        lines = path.read_text(encoding="utf-8").splitlines()
        comment = " ".join(line.removeprefix("# ") for line in lines if line.startswith("#"))
        yield _row(f"`{name}`", comment.partition(". ")[0].removesuffix("."))
    yield ""


def _algorithms() -> Iterator[str]:
    yield from _heading("Keys that change other defaults", "setting", "defaults that differ from the tables below")
    fields = dict(config_keys())
    recipes = {("algorithm.name", name): dict(by_dotted_key(recipe_defaults(name))) for name in RECIPES}
    for (cause, name), values in (recipes | IMPLIED_DEFAULTS).items():
        changed = [
            f"`{key}: {_yaml(value)}`"
            for key, value in values.items()
            if key not in fields or value != fields[key].default
        ]
        yield _row(f"`{cause}: {name}`", ", ".join(changed) or "none")
    yield ""


def _sections() -> Iterator[str]:
    for section, fields in groupby(config_keys(), lambda item: item[0].partition(".")[0]):
        yield from _heading(f"`{section}`", "key", "default", "values", "meaning")
        if section == "credit":
            yield from _credit()
            continue
        for key, field in fields:
            yield _key_row(key.partition(".")[2], field, FIXED in usage_of(key).on_change)
        yield ""


def _credit() -> Iterator[str]:
    for key, field in config_keys(CreditConfig, "NAME."):
        yield _key_row(key, field, is_fixed=True)
    yield ""
    yield "Any other key of an entry goes to its source, and `credit.NAME=null` drops an inherited entry."
    yield from ("These are the options of [the built-in sources](credit.md).", "")
    for name, source in SOURCES.items():
        yield f"- `{name}`: {', '.join(f'`{option}`' for option in getattr(source, 'OPTIONS', ()))}"
    yield ""


def _key_row(name: str, field: FieldInfo, is_fixed: bool) -> str:
    default = "required" if field.is_required() else f"`{_yaml(field.get_default(call_default_factory=True))}`"
    meaning = f"{field.description or ''} †" if is_fixed else field.description or ""
    return _row(f"`{name}`", default, _values(field.annotation, field.metadata), meaning)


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
    bounds = [
        f"{sign} {limit}"
        for constraint in (constraints if annotation in (int, float) else [])
        for name, sign in _BOUNDS.items()
        if (limit := getattr(constraint, name, None)) is not None
    ]
    return f"{_KINDS[origin or annotation]} {' and '.join(bounds)}".strip()


def _yaml(value: Any) -> str:
    if isinstance(value, float) and "." not in repr(value):
        return repr(value).replace("e", ".0e")  # as every YAML reader takes it
    return value if isinstance(value, str) and value.replace("-", "_").isidentifier() else json.dumps(value)


def _heading(title: str, *columns: str) -> Iterator[str]:
    yield from (f"## {title}", "", _row(*columns), _row(*["---"] * len(columns)))


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(reference(), end="")
