"""The keys of one source of credit, in the `credit` section."""

from typing import Annotated, Any

from pydantic import ConfigDict, JsonValue, StringConstraints

from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.section import Section

BUILT_IN_SOURCES = ("implicit", "judge", "prm", "teacher", "critic", "monte_carlo", "turns")
# It becomes a part of metric names and of folder names.
SourceName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,39}$")]


class CreditConfig(Section):
    """Sources of credit, each under a name of your choice. Keys other than these two are the source's own options."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    source: Annotated[str, or_own(*BUILT_IN_SOURCES)]
    """A built-in source, or your own subclass of `CreditSource`."""
    weight: float = 1.0
    """The source's advantages are multiplied by this, and added to the recipe's."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.__pydantic_extra__)
