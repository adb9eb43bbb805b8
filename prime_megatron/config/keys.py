"""The config's keys by their dotted names, and what each says about its use: see `settings/usage.py`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic.fields import FieldInfo

from prime_megatron.config.schema import Config
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import (
    FIXED,
    REGENERATES,
    FixedEntries,
    Instead,
    Misleads,
    OnChange,
    Readers,
    Skipped,
    Unused,
)

M = TypeVar("M")


@dataclass(frozen=True)
class KeyUsage:
    """A key's marks, together with those of its section."""

    marks: tuple[object, ...]

    @property
    def readers(self) -> Readers:
        return self.marked(Readers)[-1]

    @property
    def on_change(self) -> OnChange:
        return [FIXED | REGENERATES, *self.marked(OnChange)][-1]

    @property
    def conditions(self) -> list[Unused]:
        return self.marked(Unused)

    def instead(self, command: Readers) -> str | None:
        return next((each.reason for each in reversed(self.marked(Instead)) if command & each.commands), None)

    def misleads(self, command: Readers) -> bool:
        return any(command & each.commands for each in self.marked(Misleads))

    def is_skipped_by(self, command: Readers) -> bool:
        return any(command & each.commands for each in self.marked(Skipped))

    def marked(self, kind: type[M]) -> list[M]:
        return [mark for mark in self.marks if isinstance(mark, kind)]


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every key's dotted name, with its pydantic field."""
    return ((key, field) for key, field, _ in _walk(section, prefix))


def by_dotted_key(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from by_dotted_key(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def declared_key(key: str) -> str | None:
    """Return the key itself, or the mapping that it is an entry of. None if the schema has neither."""
    while key and key not in _usages():
        key = key.rpartition(".")[0]
    return key or None


def usage_of(key: str) -> KeyUsage:
    """Return the marks of a key. An entry of a mapping, such as `reward.kwargs.strict`, has the mapping's."""
    declared = declared_key(key)
    assert declared, key
    usage = _usages()[declared]
    if any(key.startswith(f"{declared}.{each.prefix}") for each in usage.marked(FixedEntries)):
        return KeyUsage((*usage.marks, FIXED))
    return usage


@cache
def _usages() -> dict[str, KeyUsage]:
    usages = {}
    for key, field, section in _walk(Config, ""):
        is_inherited = key.rpartition(".")[2] not in vars(section).get("__annotations__", {})
        usages[key] = KeyUsage((*section.USAGE, *(section.INHERITED_USAGE if is_inherited else ()), *field.metadata))
    return usages


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo, type[Section]]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field, section
