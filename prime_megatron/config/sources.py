"""Creates a config's sources of credit, and lists the models that its RL run loads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from prime_megatron.config.schema import Config
from prime_megatron.credit.critic import Critic
from prime_megatron.credit.implicit import Implicit
from prime_megatron.credit.judge import Judge
from prime_megatron.credit.models import LanguageModel, SourceModel, StepModel
from prime_megatron.credit.monte_carlo import MonteCarlo
from prime_megatron.credit.prm import StepPrm
from prime_megatron.credit.roles import POLICY, REFERENCE, Role
from prime_megatron.credit.source import CreditSource
from prime_megatron.credit.teacher import Teacher
from prime_megatron.credit.turns import TurnCredit
from prime_megatron.errors import UserError
from prime_megatron.settings.credit import CreditConfig
from prime_megatron.support import user_code

SOURCES: Mapping[str, type[CreditSource]] = {
    "implicit": Implicit,
    "judge": Judge,
    "prm": StepPrm,
    "teacher": Teacher,
    "critic": Critic,
    "monte_carlo": MonteCarlo,
    "turns": TurnCredit,
}
_RECIPE_PATH_KEYS = {"reward_model": "reward_model.path", "reward_reference": "reward_model.ref_path"}


@dataclass(frozen=True)
class NamedSource:
    name: str | None
    """Its name in the `credit` section, or None for the recipe's own source."""
    source: CreditSource
    weight: float = 1.0

    def role_of(self, attribute: str) -> str:
        """Return the name of the role that the model in this attribute of the source has."""
        model = self.source.models[attribute]
        if isinstance(model, LanguageModel) and model.path is None and model.training is None:
            return REFERENCE
        return f"{self.name}.{attribute}" if self.name else attribute


def create_sources(config: Config) -> list[NamedSource]:
    """Make new instances: of the recipe's source first, if it has one, and then of those in `credit`."""
    own = config.recipe.source()
    named = [NamedSource(name, _create(name, entry), entry.weight) for name, entry in config.credit.items()]
    return [NamedSource(None, own), *named] if own else named


def model_roles(config: Config, sources: list[NamedSource] | None = None) -> list[Role]:
    """List the policy first, then the reference if anything needs one, and then the sources' models."""
    sources = create_sources(config) if sources is None else sources
    declared = [(each, attribute) for each in sources for attribute in each.source.models]
    frozen = Role(
        REFERENCE,
        "model.path",
        config.model.path,
        config.parallel,
        config_overrides=config.model.config_overrides,
        offload_key="reference",
    )
    has_reference = config.algorithm.kl_coef > 0 or any(each.role_of(name) == REFERENCE for each, name in declared)
    actor = config.actor
    policy = replace(
        frozen,
        name=POLICY,
        optimizer=actor,
        prompts_per_update=actor.prompts_per_update,
        epochs=actor.epochs,
        offload_key="policy",
    )
    roles = [policy, frozen] if has_reference else [policy]
    roles += [_role(config, each, name) for each, name in declared if each.role_of(name) != REFERENCE]
    return [_with_lora(role, config.lora.rank, has_reference) for role in roles]


def _create(name: str, entry: CreditConfig) -> CreditSource:
    key = f"credit.{name}"
    found: Any = SOURCES.get(entry.source) or user_code.load(f"{key}.source", entry.source)
    if not (isinstance(found, type) and issubclass(found, CreditSource)):
        raise UserError(f"{key}.source: {entry.source} is not a subclass of prime_megatron.CreditSource")
    try:
        source = found(**entry.options)
        problems = list(source.conflicts())
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    except Exception as error:  # the user's code can raise anything
        raise UserError(f"{key}: creating {entry.source} failed: {type(error).__name__}: {error}") from error
    if problems:
        raise UserError("\n".join(f"{key}: {problem}" for problem in problems))
    return source


def _role(config: Config, source: NamedSource, attribute: str) -> Role:
    model: SourceModel = source.source.models[attribute]
    section = f"credit.{source.name}" if source.name else "reward_model"
    path_key = f"{section}.{attribute}" if source.name else _RECIPE_PATH_KEYS[attribute]
    role = Role(
        source.role_of(attribute),
        path_key if model.path else "model.path",
        model.path or config.model.path,
        config.parallel,
        head=model.head,
        config_overrides=config.model.config_overrides if model.like_policy else {},
        offload_key="reference" if attribute == "reward_reference" else "reward_model",
    )
    if training := model.training:
        role = replace(role, optimizer=training, prompts_per_update=training.prompts_per_update, epochs=training.epochs)
    if isinstance(model, StepModel):
        role = replace(role, reading=model.reading)
        if model.reading.parallel:
            role = replace(role, layout=model.reading.parallel, layout_key=f"{section}.parallel")
    return role


def _with_lora(role: Role, rank: int, has_reference: bool) -> Role:
    """Under LoRA, a language or value model that learns is an adapter, on a shared base where there is one."""
    if not rank or role.optimizer is None:
        return role
    if role.head == "value":
        if role.path_key != "model.path":
            raise UserError(
                f"lora.rank is set, so {role.name} is an adapter on the policy's base, and cannot have a path"
            )
        return replace(role, lora_rank=rank, base=REFERENCE if has_reference else POLICY)
    if role.head != "language":
        raise UserError(f"lora.rank is set, and {role.name} would learn with a {role.head} head, which LoRA cannot do")
    return replace(role, lora_rank=rank, base=REFERENCE if has_reference and role.path_key == "model.path" else None)
