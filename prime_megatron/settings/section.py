"""The base of every config section."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from prime_megatron.settings.usage import Mark


class Section(BaseModel):
    """A strict, immutable part of the config. The string under a key is its entry in the config reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    USAGE: ClassVar[tuple[Mark, ...]] = ()
    """Marks for all of the section's keys: see `settings/usage.py`."""
    INHERITED_USAGE: ClassVar[tuple[Mark, ...]] = ()
    """Further marks for the keys that it has from its base class."""

    @field_validator("*", mode="before")
    @classmethod
    def _not_a_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for any other kind of key, since pydantic would read `true` as the number 1."""
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError(f"{str(value).lower()} is not a value for this key")
        return value
