"""What a source of credit is. It imports torch only when it computes, so `plan` can read its models."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, SupportsFloat

from prime_megatron.credit.models import SourceModel
from prime_megatron.credit.policy import LivePolicy

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.credit.preview import GroupPreview
    from prime_megatron.data.batch import ProcessRewards


class CreditSource(ABC):
    """Gives each token an advantage. Its options are the arguments of `__init__`, which declares its models.

    Every rank makes the same calls on the same batch, and must get the same result.
    """

    policy: LivePolicy
    """The policy as it is now. The trainer sets this before the first step."""
    learns_first = False
    """Whether `learn` sees a batch before `advantages` does. Otherwise it comes after the policy's update."""
    needs_answers = False
    """Whether it learns from the grades, so that training data without answers is refused."""
    is_warming_up = False
    """Set this while `advantages` gives 0 on purpose. A step without any advantage then leaves the policy as it is."""

    @abstractmethod
    def advantages(self, batch: "CreditBatch") -> "Tensor":
        """Return each token's advantage, [rows, tokens]."""

    def learn(self, batch: "CreditBatch") -> None:  # noqa: B027 (a source with frozen models has nothing to do)
        """Update the source's own models."""

    def preview(self, group: "GroupPreview") -> None:  # noqa: B027 (most sources wait for the batch)
        """Start slow work on a group that is finished and kept, while the others are still being generated.

        Only rank 0 is called, and generation waits until this returns, so it can run no model. A batch may also hold
        groups that had no preview. Under `rollout.max_staleness` a group may come in a later step's batch.
        """

    def conflicts(self) -> Iterable[str]:
        """Return a message for each option that this source cannot work with."""
        return ()

    def missing(self) -> Iterable[str]:
        """Return a message for each thing that this machine lacks. Only training asks, before it loads a model."""
        return ()

    def log(self, **metrics: SupportsFloat) -> None:
        """Add figures to this step's metrics, under `credit/NAME/`."""
        self.logged.update({name: float(value) for name, value in metrics.items()})

    @cached_property
    def logged(self) -> dict[str, float]:
        """What `log` has been given in this step. The trainer empties it."""
        return {}

    @property
    def models(self) -> dict[str, SourceModel]:
        """The models that the source declares, by the names of the attributes that hold them."""
        return {
            name: value for name, value in vars(self).items() if isinstance(value, SourceModel) and name != "policy"
        }


class RewardSource(CreditSource):
    """A source whose advantages come from process rewards. A recipe can put those into a formula of its own."""

    needs_accuracy = False
    """Whether it learns from the grades' `acc`."""

    @abstractmethod
    def rewards(self, batch: "CreditBatch") -> "ProcessRewards":
        """Return the process rewards of `batch.ragged`."""
