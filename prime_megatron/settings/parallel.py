"""How a model is split over the ranks."""

import math
from typing import Annotated

from pydantic import PositiveInt

from prime_megatron.errors import UserError
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import EVAL, FREE, LABEL, ON_MEGATRON, Instead, Unused

NOT_SPLIT = Unused("parallel.tensor is 1", lambda run: run.config.parallel.tensor == 1)


class ParallelConfig(Section):
    USAGE = (ON_MEGATRON, FREE, Instead(EVAL | LABEL, "an engine is split by rollout.tensor_parallel"))

    tensor: PositiveInt = 1
    """Ranks that split each layer."""
    pipeline: PositiveInt = 1
    """Ranks that split the layers between them. Data parallelism takes the remaining ranks."""
    sequence: Annotated[bool, NOT_SPLIT] = True
    """With `tensor` above 1, split the norms' activations too."""
    context: PositiveInt = 1
    """Ranks that split each pack's tokens, for long sequences. Above 1 the layers are the local ones."""
    expert: PositiveInt = 1
    """Ranks that share out each layer's experts, whole. They are among a pipeline stage's ranks, not further ones."""

    def fits(self, ranks: int) -> bool:
        return ranks % self.least_ranks == 0

    @property
    def least_ranks(self) -> int:
        return self.pipeline * math.lcm(self.tensor * self.context, self.expert)

    def name(self, section: str = "parallel") -> str:
        """Describe the layout by its keys, for a message."""
        context = f" × {section}.context={self.context}" * (self.context > 1)
        expert = f" with {section}.expert={self.expert}" * (self.expert > 1)
        return f"{section}.tensor={self.tensor} × {section}.pipeline={self.pipeline}{context}{expert}"

    def data_parallel_size(self, ranks: int, section: str = "parallel") -> int:
        if not self.fits(ranks):
            raise UserError(
                f"{self.name(section)} needs a multiple of {self.least_ranks} ranks, and this job has {ranks} that "
                f"train; pass --nproc {self.least_ranks}, or change the layout"
            )
        return ranks // (self.tensor * self.pipeline * self.context)

    def describe(self, ranks: int, between: str) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline} | (
            {"context": self.context} if self.context > 1 else {}
        )
        text = between.join(f"{key} {size}" for key, size in (sizes | {"data": self.data_parallel_size(ranks)}).items())
        return text + f"; experts over {self.expert}" * (self.expert > 1)
