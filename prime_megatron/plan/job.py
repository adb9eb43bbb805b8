"""What is planned: a config, its models' shapes, and the hardware."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from prime_megatron.config import Config
from prime_megatron.config.sources import create_sources, model_roles
from prime_megatron.credit.monte_carlo import MonteCarlo
from prime_megatron.credit.roles import POLICY, Role
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.overrides import overridden_config
from prime_megatron.models.tensors import Head
from prime_megatron.plan.shapes import model_config
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.settings.reward_model import RewardModelConfig

if TYPE_CHECKING:
    from prime_megatron.kernels.choice import Kernels

GIB = 1 << 30
# The rest is for what is not counted: CUDA's context, NCCL's buffers, a sleeping vLLM, and fragmentation.
USABLE_SHARE = 0.9
_WITHOUT_POLICY_PASS = ("implicit", "prm", "critic", "monte_carlo", "judge")


class Card(NamedTuple):
    gib: int
    """What CUDA can allocate, rounded down: less than the figure on the box."""
    flops: float
    """The maker's peak for dense bfloat16."""
    memory_bytes_per_second: float
    link_bytes_per_second: float
    """In a collective within a node: two thirds of NVLink's rate in one direction, or of PCIe's."""


CARDS = {
    "a100-40gb": Card(39, 312e12, 1555e9, 200e9),
    "a100": Card(79, 312e12, 2039e9, 200e9),
    "l40s": Card(44, 362e12, 864e9, 20e9),
    "h100": Card(79, 989e12, 3350e9, 300e9),
    "h200": Card(139, 989e12, 4800e9, 300e9),
    "b200": Card(178, 2250e12, 7700e9, 600e9),
}


@dataclass(frozen=True)
class Device:
    name: str
    total_bytes: int
    is_gpu: bool = True
    card: Card = CARDS["h100"]
    """For the estimate of the hours."""

    @property
    def kind(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    @property
    def usable_bytes(self) -> int:
        return int(self.total_bytes * USABLE_SHARE)


def gpu_named(name: str) -> Device:
    if name.lower() in CARDS:
        card = CARDS[name.lower()]
        return Device(name.upper(), card.gib * GIB, card=card)
    size = re.fullmatch(r"(\d{1,5}(?:\.\d{1,9})?) ?(?:gi?b?)?", name.lower())
    if not size or not float(size[1]):
        raise UserError(f"--gpu takes one of {', '.join(CARDS)}, or a card's memory in GiB, not {name!r:.80}")
    return Device("GPU", int(float(size[1]) * GIB))


@dataclass(frozen=True)
class PlannedModel:
    """One of the run's roles, with the shape of its model."""

    role: Role
    architecture: Architecture
    head: Head = "language"
    """The tensors that make its head. A value head is a `classifier` too."""

    @classmethod
    def of(cls, role: Role) -> "PlannedModel":
        config = model_config(role.path)
        shape = Architecture.from_config(overridden_config(config, role.config_overrides))
        if role.head == "language":
            return cls(role, shape)
        has_two_layers = "ProcessRewardModel" in str(config.get("architectures"))
        return cls(role, shape, "mlp_classifier" if has_two_layers else "classifier")

    @property
    def name(self) -> str:
        return self.role.name

    @property
    def trainable(self) -> bool:
        return self.role.optimizer is not None

    @property
    def lora_rank(self) -> int:
        return self.role.lora_rank

    @property
    def has_own_layout(self) -> bool:
        return self.role.layout_key != "parallel"


@dataclass(frozen=True)
class Job:
    """A run on some hardware, with `auto` resolved for its dtype and its engine."""

    config: Config
    models: tuple[PlannedModel, ...]
    """In the order in which they load, but for an adapter's base. The policy is the first."""
    ranks: int
    device: Device
    dtype: str
    engine: str
    monte_carlo: tuple[MonteCarlo, ...] = ()
    """The sources of credit that have the policy complete prefixes of its responses."""

    @classmethod
    def create(cls, config: Config, ranks: int, device: Device, dtype: str, engine: str) -> "Job":
        sources = create_sources(config)
        models = tuple(map(PlannedModel.of, model_roles(config, sources)))
        monte_carlo = tuple(each.source for each in sources if isinstance(each.source, MonteCarlo))
        return cls(config, models, ranks, device, dtype, engine, monte_carlo)

    @property
    def policy(self) -> Architecture:
        return self.models[0].architecture

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def training_ranks(self) -> int:
        return self.config.rollout.training_ranks(self.ranks)

    @property
    def engine_ranks(self) -> int:
        return self.config.rollout.ranks or self.ranks

    @property
    def engine_size(self) -> int:
        """The ranks in one engine."""
        return self.config.rollout.tensor_parallel if self.engine == "vllm" else 1

    @property
    def engines(self) -> int:
        return self.engine_ranks // self.engine_size

    @property
    def has_fused_layers(self) -> bool:
        """Whether the layers are TransformerEngine's, which `auto` is taken to mean on a GPU in bfloat16."""
        layers = self.config.usable_kernels.layers
        return layers == "transformer_engine" or (layers == "auto" and self.device.is_gpu and self.itemsize == 2)

    @property
    def fuses_delta_rule(self) -> bool:
        """Whether DeltaNet layers run flash-linear-attention's kernels, which `auto` is taken to mean as above."""
        rule = self.config.kernels.delta_rule
        return rule == "fla" or (rule == "auto" and self.device.is_gpu and self.itemsize == 2)

    @property
    def recomputes(self) -> Literal["nothing", "mlp", "layer"]:
        """What the backward pass computes again in each layer."""
        setting = self.config.model.recompute_activations
        if setting == "selective":
            return "mlp"
        return "layer" if setting else "nothing"

    @property
    def replicas(self) -> int:
        return self.config.parallel.data_parallel_size(self.training_ranks)

    def layout(self, model: PlannedModel) -> ParallelConfig:
        """Return how a model is split. Unlike its role's own `layout`, this follows `changed`."""
        return model.role.layout if model.has_own_layout else self.config.parallel

    def reading(self, model: PlannedModel) -> RewardModelConfig | None:
        """Return how a model with a step head reads its input. For the recipe's PRM, this follows `changed`."""
        is_the_recipes = model.role.reading and model.name == "reward_model"
        return self.config.reward_model if is_the_recipes else model.role.reading

    def replicas_of(self, model: PlannedModel) -> int:
        return self.layout(model).data_parallel_size(self.training_ranks)

    def scores_with(self, model: PlannedModel) -> bool:
        """Return whether a step has a forward pass through this model, apart from its updates.

        A teacher needs the policy's log-probs, and a user's source is taken to need them too.
        """
        config = self.config
        if model.name != POLICY or config.needs_old_log_probs(config.data.prompts_per_step):
            return True
        return any(entry.source not in _WITHOUT_POLICY_PASS for entry in config.credit.values())

    def model_layout_problem(self, model: PlannedModel) -> str | None:
        """Return why this model cannot be split as its layout says, if it cannot."""
        layout, section = self.layout(model), model.role.layout_key
        if error := model.architecture.layout_error(layout, section):
            return error
        if not layout.fits(self.training_ranks):
            which = "ranks that train" if self.config.rollout.ranks else "ranks"
            return f"{layout.name(section)} does not divide {self.training_ranks} {which}"
        sharing = (other for other in self.models if other.role.layout_key == section)
        if layout.expert > 1 and not any(other.architecture.experts for other in sharing):
            return f"{section}.expert={layout.expert} needs a model with experts"
        return None

    def layout_problem(self) -> str | None:
        """Return why a model or the engine cannot be split over these ranks, if one cannot."""
        for model in self.models:
            if problem := self.model_layout_problem(model):
                return problem
        size = self.config.rollout.tensor_parallel
        if self.engine == "vllm" and size not in self.policy.engine_sizes(self.engine_ranks):
            return f"rollout.tensor_parallel={size} does not divide this model and {self.engine_ranks} ranks"
        return None

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(self.config, section), name)

    def with_kernels(self, kernels: "Kernels") -> "Job":
        """Return this job with the kernels that `auto` has chosen on this machine, where they change the memory."""
        return self.changed({"kernels.layers": kernels.layers, "kernels.delta_rule": kernels.delta_rule})

    def changed(self, settings: Mapping[str, Any]) -> "Job":
        """Return this job with other values for some `section.key`s. They are not validated."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
        update = {name: getattr(self.config, name).model_copy(update=keys) for name, keys in sections.items()}
        return replace(self, config=self.config.model_copy(update=update))
