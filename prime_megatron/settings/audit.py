"""The keys of `audit`, which tells whether a config's credit helps before any training."""

from pydantic import Field

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import AUDIT, FREE


class AuditConfig(Section):
    """The sample sizes of `audit`."""

    USAGE = (AUDIT, FREE)

    steps: int | None = Field(default=None, ge=4, le=10**6)
    """Steps whose gradients are measured. null: as many as have 4,096 responses, and at least 10."""
    reference_responses: int = Field(default=8192, ge=8, le=10**9)
    """Further responses, from which the gradient of the accuracy is estimated."""
    warmup_steps: int = Field(default=60, ge=0, le=10**6)
    """Steps in which sources that learn do so before any is measured. Without such a source there are none."""
