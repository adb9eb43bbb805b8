"""Only one model works at a time. Entering a phase moves the models' memory, names the work and times it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model
from prime_megatron.backend.offload import Offloadable
from prime_megatron.settings.residency import ModelName, Part, Phase, is_resident
from prime_megatron.settings.run import OffloadConfig


class Offloader:
    def __init__(self, config: OffloadConfig, announce: Callable[[str], None] = lambda _: None) -> None:
        self._config, self._announce = config, announce
        self._parts: dict[tuple[ModelName, Part], Offloadable] = {}
        self._bases: dict[ModelName | None, ModelName] = {}
        self._learners: dict[ModelName | None, Learner] = {}
        self._seconds: dict[str, float] = defaultdict(float)

    def add(self, name: ModelName, model: Model, learner: Learner | None = None, base: ModelName | None = None) -> None:
        """Take charge of a model's memory, and make room for the next one. An adapter needs `base`'s weights too."""
        own = model.own_parameters() if base else model.module.parameters()
        self._parts[name, "weights"] = Offloadable(own, frozen=learner is None)
        if base:
            self._bases[name] = base
        if learner:
            self._learners[name] = learner
            self._parts[name, "gradients"] = Offloadable(learner.gradient_buffers, keep=False)
            self._parts[name, "optimizer"] = Offloadable(learner.optimizer_tensors)
        self.load_for("rollout")

    def load_for(self, phase: Phase, at_work: ModelName | None = None) -> None:
        wanted = {key: is_resident(self._config, phase, at_work, *key, self._bases.get(at_work)) for key in self._parts}
        for key, part in self._parts.items():
            if not wanted[key]:
                part.release()
        for key, part in self._parts.items():
            if wanted[key]:
                part.restore()

    @contextmanager
    def phase(self, phase: Phase, at_work: ModelName | None = None) -> Iterator[None]:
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
        """Seconds in each phase since the last call."""
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds
