"""Finds the keys that have no effect on a command, from the marks at their fields."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from prime_megatron.config.keys import by_dotted_key, usage_of
from prime_megatron.config.loading import default_values
from prime_megatron.config.schema import Config
from prime_megatron.config.sources import NamedSource, create_sources, model_roles
from prime_megatron.credit.implicit import Implicit
from prime_megatron.credit.prm import StepPrm
from prime_megatron.credit.teacher import Teacher
from prime_megatron.data.environment_class import environment_traits
from prime_megatron.recipes.rloo import Rloo
from prime_megatron.settings.usage import (
    AUDIT,
    EVAL,
    LABEL,
    SCORE,
    SCORE_WITH_FUNCTION,
    SCORE_WITH_MODEL,
    SFT,
    TRAIN,
    TRAIN_PRM,
    Readers,
)

_COMMANDS = {
    "train": TRAIN,
    "sft": SFT,
    "train-prm": TRAIN_PRM,
    "eval": EVAL,
    "score": SCORE,
    "label": LABEL,
    "audit": AUDIT,
}
_WHAT_IT_DOES = {
    "sft": "`sft` neither samples nor grades, and takes its rows as they come",
    "train-prm": "`train-prm` only trains model.path on labelled steps",
    "eval": "`eval` only samples and grades data.val_files",
    "audit": "`audit` holds the policy still, and neither evaluates nor saves it",
    "label": "`label` only samples model.path on data.train_files, and completes its steps",
    "score": "`score` only runs the reward model or its function over every solution in data.val_files",
}


@dataclass
class Situation:
    """A command under a config, as the keys' conditions see it. The defaults assume that every key may matter."""

    config: Config
    command: str = "train"
    engine: str = "vllm"
    layers: str | None = None
    has_code: bool = True
    has_experts: bool = True
    _section: str = field(default="", init=False)

    def why_unused(self, key: str) -> str | None:
        """Return the reason why the key has no effect, or None if it has one."""
        if reason := self.why_unread(key):
            return reason
        usage, self._section = usage_of(key), key.partition(".")[0]
        readers = usage.readers & self._readers
        holding = (each for each in usage.conditions if readers in each.under and each.applies(self))
        return next((each.reason.format(config=self.config, section=self._section) for each in holding), None)

    def why_unread(self, key: str) -> str | None:
        """Return the reason why the command never reads the key, or None if it may."""
        usage, command = usage_of(key), _COMMANDS[self.command]
        if usage.readers & self._readers and not usage.misleads(command) and not usage.is_skipped_by(command):
            return None
        others = " and ".join(f"`{name}`" for name, readers in _COMMANDS.items() if readers & usage.readers)
        return usage.instead(command) or _WHAT_IT_DOES.get(self.command, f"only {others} reads that section")

    def value(self, name: str) -> object:
        """Return a setting from the section of the key in question."""
        return getattr(getattr(self.config, self._section), name)

    def is_misleading(self, key: str) -> bool:
        return usage_of(key).misleads(_COMMANDS[self.command])

    @cached_property
    def source(self) -> Literal["implicit", "prm", "function", "teacher", "own"] | None:
        """The kind of the recipe's own source of credit, which the `reward_model` section describes."""
        match next((each.source for each in self._sources if each.name is None), None):
            case None:
                return None
            case Implicit():
                return "implicit"
            case StepPrm():
                return "function" if self.config.reward_model.function else "prm"
            case Teacher():
                return "teacher"
        return "own"

    @property
    def has_step_prm(self) -> bool:
        return any(isinstance(each.source, StepPrm) and each.source.models for each in self._sources)

    def offloads(self, key: str) -> bool:
        """Whether the run has a model that this key of `offload` applies to."""
        return any(role.offload_key == key for role in model_roles(self.config, self._sources))

    @property
    def environment_grades(self) -> bool:
        return environment_traits(self.config.rollout).grades

    @property
    def has_own_recipe(self) -> bool:
        """Whether the recipe is the user's, which may read any of the algorithm's keys."""
        return "algorithm.name" in self.config.own_code

    @property
    def has_own_advantage(self) -> bool:
        return "algorithm.advantage" in self.config.own_code

    @property
    def replaces_formula(self) -> bool:
        """Whether `algorithm.advantage` takes the place of the recipe's whole formula."""
        return self.has_own_advantage or bool(self.config.algorithm.advantage and not self.source)

    @property
    def uses_rloo(self) -> bool:
        if self.replaces_formula:
            return self.config.algorithm.advantage == "rloo"
        return isinstance(self.config.recipe, Rloo)

    @cached_property
    def _sources(self) -> list[NamedSource]:
        return create_sources(self.config)

    @property
    def _readers(self) -> Readers:
        """The parts of the product that run. `eval` may end with what `score` does."""
        scoring = SCORE_WITH_FUNCTION if self.config.reward_model.function else SCORE_WITH_MODEL
        if self.command == "audit":
            return AUDIT | TRAIN
        if self.command == "score":
            return scoring
        return EVAL | scoring if self.command == "eval" and self.config.has_best_of_n else _COMMANDS[self.command]


def unused_key_warnings(
    config: Config, engine: str, layers: str | None = None, has_code: bool = True, has_experts: bool = True
) -> list[str]:
    """Name the keys that are set in vain for `train`. The last three arguments are known only once a run starts."""
    situation = Situation(config, "train", engine, layers, has_code, has_experts)
    return warnings_about(situation, changed_keys(config))


def changed_keys(config: Config) -> list[str]:
    """List the keys whose values are not their defaults."""
    defaults = default_values(config)
    return [key for key, value in by_dotted_key(config.model_dump()) if key not in defaults or value != defaults[key]]


def warnings_about(situation: Situation, keys: Iterable[str]) -> list[str]:
    """Return a warning for each reason why some of these keys have no effect."""
    by_reason = defaultdict(list)
    for key in keys:
        if reason := situation.why_unused(key):
            by_reason[reason].append(key)
    return [
        f"{', '.join(named)} {'has' if len(named) == 1 else 'have'} no effect: {reason}."
        for reason, named in by_reason.items()
    ]
