"""The keys of the command `label`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FREE, LABEL, REGENERATES


class LabelConfig(Section):
    USAGE = (LABEL, REGENERATES)

    completions: int = Field(default=8, ge=1, le=1024)
    """`label`: how many completions are sampled from the end of a step, to judge it."""
    soft: bool = False
    """`label`: a step's label is its completions' mean accuracy. Otherwise it is true if any of them is right."""
    search: Literal["every_prefix", "bisection"] = "every_prefix"
    """`label`: judge every step, or find the first wrong one by bisection and label the steps up to it."""
    max_prompts: Annotated[PositiveInt | None, FREE] = None
    """`label`: stop after this many prompts. null: one pass over `data.train_files`."""

    @model_validator(mode="after")
    def _soft_labels_need_every_prefix(self) -> Self:
        if self.soft and self.search == "bisection":
            raise ValueError("bisection judges only a few steps, and label.soft needs a share for each; keep one")
        return self
