"""Only one model works at a time. Entering a phase moves the models' memory, names the work and times it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model
from prime_megatron.backend.offload import Offloadable
from prime_megatron.config.residency import Part, Phase, is_resident
from prime_megatron.credit.roles import Role
from prime_megatron.settings.run import OffloadConfig


class Offloader:
    """Keeps on the GPU only what the current phase needs, as far as the `offload` section allows."""

    def __init__(self, config: OffloadConfig, announce: Callable[[str], None] = lambda _: None) -> None:
        self._config, self._announce = config, announce
        # All by the roles' names.
        self._roles: dict[str, Role] = {}
        self._parts: dict[tuple[str, Part], Offloadable] = {}
        self._learners: dict[str | None, Learner] = {}
        self._seconds: dict[str, float] = defaultdict(float)

    def add(self, role: Role, model: Model, learner: Learner | None = None) -> None:
        """Take charge of a model's memory, and make room for the next one. A shared base stays with its own role."""
        self._roles[role.name] = role
        own = model.own_parameters() if role.base else model.module.parameters()
        self._parts[role.name, "weights"] = Offloadable(own, frozen=learner is None)
        if learner:
            self._learners[role.name] = learner
            self._parts[role.name, "gradients"] = Offloadable(learner.gradient_buffers, keep=False)
            self._parts[role.name, "optimizer"] = Offloadable(learner.optimizer_tensors)
        self.load_for("rollout")

    def load_for(self, phase: Phase, at_work: str | None = None) -> None:
        """Move the models' memory to where `phase` needs it. `at_work` names the role that works in it, if one does."""
        working = self._roles[at_work] if at_work else None
        wanted = {
            (name, part): is_resident(self._config, phase, working, self._roles[name], part)
            for name, part in self._parts
        }
        for key, part in self._parts.items():
            if not wanted[key]:
                part.release()
        for key, part in self._parts.items():
            if wanted[key]:
                part.restore()

    @contextmanager
    def phase(self, phase: Phase, at_work: str | None = None) -> Iterator[None]:
        """Announce a phase, load what it needs, and add its duration to the step's times."""
        started = time.perf_counter()
        self._announce(phase)
        self.load_for(phase, at_work)
        learner = self._learners.get(at_work) if phase in ("policy_update", "reward_update") else None
        with learner.updating() if learner else nullcontext():
            yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._seconds[f"time/{phase}"] += time.perf_counter() - started

    def take_times(self) -> dict[str, float]:
        """Return the seconds spent in each phase since the last call."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds
