"""Checks the options of a built-in source, or of a model that a source declares."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from prime_megatron.errors import UserError
from prime_megatron.settings.section import Section

S = TypeVar("S", bound=Section)


def checked_options(section: type[S], options: Mapping[str, Any], known: Collection[str]) -> S:
    """Read `options` as keys of `section`, of which only those in `known` may be set."""
    if unknown := [key for key in options if key not in known]:
        raise UserError(f"there is no option {unknown[0]}; the options are {', '.join(known)}")
    try:
        return section.model_validate(options)
    except ValidationError as error:
        raise UserError("; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())) from None
