"""Small pieces of a plan's text."""

from collections.abc import Mapping
from typing import Any


def as_overrides(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'s' * (number != 1)}"
