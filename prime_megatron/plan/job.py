"""What is planned: a config, its models' shapes, and the hardware."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from prime_megatron.config import Config
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.overrides import overridden_config
from prime_megatron.models.tensors import Head
from prime_megatron.plan.shapes import model_config
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.settings.residency import ModelName

if TYPE_CHECKING:
    from prime_megatron.kernels.choice import Kernels

GIB = 1 << 30
# The rest is for what is not counted: CUDA's context, NCCL's buffers, a sleeping vLLM, and fragmentation.
USABLE_SHARE = 0.9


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
    name: ModelName
    architecture: Architecture
    trainable: bool
    head: Head = "language"
    lora_rank: int = 0
    base: ModelName | None = None
    """The model whose weights this adapter works on. Without one it has its own."""


@dataclass(frozen=True)
class Job:
    config: Config
    models: tuple[PlannedModel, ...]
    """In the order in which they load, but for an adapter's base. The policy is the first."""
    ranks: int
    device: Device
    dtype: str
    engine: str

    @classmethod
    def create(cls, config: Config, ranks: int, device: Device, dtype: str, engine: str) -> "Job":
        def shape_of(key: str, name: str) -> Architecture:
            return Architecture.from_config(overridden_config(model_config(name), config.overrides_of(key)))

        def adapted(model: PlannedModel) -> PlannedModel:
            base: ModelName | None = "reference" if config.shares_reference(model.name) else None
            return replace(model, lora_rank=config.lora.rank, base=base)

        policy = shape_of("model.path", config.model.path)
        models = [adapted(PlannedModel("policy", policy, trainable=True))]
        if config.needs_reference:
            models.append(PlannedModel("reference", policy, trainable=False))
        if reference := config.model_paths.get("reward_model.ref_path"):
            models.append(PlannedModel("reward_reference", shape_of("reward_model.ref_path", reference), False))
        if (kind := config.reward_model_kind) not in (None, "function"):
            shape = shape_of("reward_model.path", path := config.reward_model.path or config.model.path)
            if kind == "implicit":
                models.append(adapted(PlannedModel("reward_model", shape, config.reward_model.update != "none")))
            elif kind == "teacher":
                models.append(PlannedModel("reward_model", shape, trainable=False))
            else:
                two_layers = "ProcessRewardModel" in str(model_config(path).get("architectures"))
                models.append(
                    PlannedModel("reward_model", shape, False, "mlp_classifier" if two_layers else "classifier")
                )
        return cls(config, tuple(models), ranks, device, dtype, engine)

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
        return self._layout(model)[0]

    def replicas_of(self, model: PlannedModel) -> int:
        return self.layout(model).data_parallel_size(self.training_ranks)

    def _layout(self, model: PlannedModel) -> tuple[ParallelConfig, str]:
        return self.config.layout_of("model.path" if model.head == "language" else "reward_model.path")

    def layout_problem(self) -> str | None:
        for model in self.models:
            layout, section = self._layout(model)
            try:
                model.architecture.check_layout(layout, section)
            except UserError as error:
                return str(error)
            if not layout.fits(self.training_ranks):
                which = "ranks that train" if self.config.rollout.ranks else "ranks"
                return f"{layout.name(section)} does not divide {self.training_ranks} {which}"
            if layout.expert > 1 and not any(m.architecture.experts for m in self.models if self.layout(m) is layout):
                return f"{section}.expert={layout.expert} needs a model with experts"
        size = self.config.rollout.tensor_parallel
        if self.engine == "vllm" and size not in self.policy.engine_sizes(self.engine_ranks):
            return f"rollout.tensor_parallel={size} does not divide this model and {self.engine_ranks} ranks"
        return None

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(self.config, section), name)

    def with_kernels(self, kernels: "Kernels") -> "Job":
        """With what `auto` stands for on this machine, where that changes the memory."""
        return self.changed({f"kernels.{key}": getattr(kernels, key) for key in ("layers", "attention", "products")})

    def changed(self, settings: Mapping[str, Any]) -> "Job":
        """With other values for some `section.key`s. They are not validated."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
        update = {name: getattr(self.config, name).model_copy(update=keys) for name, keys in sections.items()}
        return replace(self, config=self.config.model_copy(update=update))
