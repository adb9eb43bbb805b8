"""The shape of a supported model, read from its Hugging Face `config.json` without importing torch."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.models.families import FAMILIES, VISION_TYPES
from prime_megatron.models.families.base import head_size, whole_number
from prime_megatron.models.layer import Attention, DeltaNet, Experts, Layer, Rope
from prime_megatron.models.rope import max_positions
from prime_megatron.settings.parallel import ParallelConfig

MAX_REPLAYED_EXPERTS = 256
"""A replayed choice is one byte. With all 256 values in use, only two equal choices can stand for no choice."""
_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class Architecture:
    """A decoder with RMSNorm: the sizes that all its layers share, and what each of them computes."""

    family: str
    """The `model_type` of the text model."""
    stack: tuple[Layer, ...]
    """The layers, by index."""
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    qkv_bias: bool
    attention_output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    zero_centered_norms: bool
    """Whether a norm multiplies by 1 + its weight. The one inside a DeltaNet never does."""
    embedding_scale: float
    has_vision: bool
    """Whether the files hold the text model inside a vision checkpoint."""

    @classmethod
    def from_folder(cls, folder: Path) -> "Architecture":
        return cls.from_config(read_model_config(folder))

    @classmethod
    def from_config(cls, whole_config: dict[str, Any]) -> "Architecture":
        config = text_config(whole_config)
        family = FAMILIES[config["model_type"]]

        def has(bias: bool | str) -> bool:
            return bool(config.get(bias)) if isinstance(bias, str) else bias

        if config.get("quantization_config") or whole_config.get("quantization_config"):
            raise UserError("the model is quantised (quantization_config); training needs unquantised weights")
        for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size", "max_position_embeddings"):
            whole_number(config, key)
        model = cls(
            family=config["model_type"],
            stack=tuple(family.layer(config, index) for index in range(config["num_hidden_layers"])),
            hidden_size=config["hidden_size"],
            heads=config["num_attention_heads"],
            kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
            head_size=head_size(config),
            vocab_size=config["vocab_size"],
            max_positions=max_positions(config),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            tied_embeddings=bool(config.get(_TIED)),
            qkv_bias=has(family.qkv_bias),
            attention_output_bias=has(family.attention_output_bias),
            mlp_bias=has(family.mlp_bias),
            qk_norm=family.qk_norm,
            zero_centered_norms=family.zero_centered_norms,
            embedding_scale=config["hidden_size"] ** 0.5 if family.scales_embedding else 1.0,
            has_vision=whole_config["model_type"] in VISION_TYPES,
        )
        if model.experts_per_token > model.experts:
            raise UserError(f"the model takes {model.experts_per_token} experts a token, and has only {model.experts}")
        return model

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def mlp_size(self) -> int:
        """The size of the widest MLP, or of one expert if there are experts."""
        return max(layer.mlp.size for layer in self.stack)

    @property
    def mixture(self) -> Experts | None:
        """The experts of a layer that has some. All such layers have the same."""
        return next((layer.mlp for layer in self.stack if isinstance(layer.mlp, Experts)), None)

    @property
    def experts(self) -> int:
        return mixture.count if (mixture := self.mixture) else 0

    @property
    def experts_per_token(self) -> int:
        return mixture.per_token if (mixture := self.mixture) else 0

    @property
    def renormalise_experts(self) -> bool:
        return mixture.renormalise if (mixture := self.mixture) else False

    @property
    def delta_net(self) -> DeltaNet | None:
        """The sizes of the DeltaNet layers, if there are any. All have the same."""
        return next((layer.attention for layer in self.stack if isinstance(layer.attention, DeltaNet)), None)

    @property
    def ropes(self) -> list[Rope]:
        """The different RoPEs that the layers have, in order."""
        attentions = (layer.attention for layer in self.stack if isinstance(layer.attention, Attention))
        return list(dict.fromkeys(attention.rope for attention in attentions if attention.rope))

    @property
    def windows(self) -> list[int | None]:
        """The different windows that the layers of softmax attention have. None is that of full attention."""
        attentions = (layer.attention for layer in self.stack if isinstance(layer.attention, Attention))
        return list(dict.fromkeys(attention.window for attention in attentions))

    def stored_name(self, name: str) -> str:
        """Return what the model's published files call the tensor that a text-only model has under `name`."""
        vision = FAMILIES[self.family].vision
        for own, published in vision.prefixes.items() if vision and self.has_vision else ():
            if name.startswith(own):
                return published + name.removeprefix(own)
        return name

    @property
    def context_length(self) -> int:
        """The longest sequence that the model was made for."""
        return self.max_positions

    def usable_length(self, limit: int | None) -> int:
        return min(self.context_length, limit or self.context_length)

    def check_length(self, tokens: int) -> None:
        if tokens > self.context_length:
            raise UserError(
                f"data.max_prompt_length + data.max_response_length is {tokens} tokens, beyond the model's "
                f"max_position_embeddings of {self.context_length}; lower them, or see model.config_overrides"
            )

    def check_replay(self) -> None:
        """Refuse router replay for more experts than it can record."""
        most = MAX_REPLAYED_EXPERTS if self.experts_per_token > 1 else MAX_REPLAYED_EXPERTS - 1
        if self.experts > most:
            raise UserError(
                f"the model has {self.experts} experts, and router replay can record at most {most}; "
                "set rollout.router_replay=false"
            )

    def _split_sizes(self) -> dict[str, int]:
        """Return what tensor parallelism must divide, besides the KV heads, by how a message names it."""
        sizes = {"{} heads": self.heads, "MLP size {}": math.gcd(*(layer.mlp.size for layer in self.stack))}
        if net := self.delta_net:
            sizes["{} DeltaNet key heads"] = net.key_heads
        if (mixture := self.mixture) and mixture.shared_size:
            sizes["a shared expert of size {}"] = mixture.shared_size
        return sizes

    def tensor_sizes(self) -> list[int]:
        """The tensor-parallel sizes that split this model evenly."""
        common = math.gcd(self.kv_heads, *self._split_sizes().values())
        return [size for size in range(1, common + 1) if common % size == 0]

    def engine_sizes(self, ranks: int) -> list[int]:
        """The values of `rollout.tensor_parallel` that vLLM takes. Unlike the trainer, it can copy KV heads."""
        common = math.gcd(ranks, *self._split_sizes().values())
        sizes = (size for size in range(1, common + 1) if common % size == 0)
        return [size for size in sizes if 0 in (self.kv_heads % size, size % self.kv_heads)]

    def check_layout(self, layout: ParallelConfig, section: str = "parallel") -> None:
        if error := self.layout_error(layout, section):
            raise UserError(error)

    def layout_error(self, layout: ParallelConfig, section: str = "parallel") -> str | None:
        """Why this model cannot be split that way, if it cannot."""
        tensor, pipeline, context = layout.tensor, layout.pipeline, layout.context
        if tensor not in self.tensor_sizes() or pipeline > self.layers:
            heads, *others = (wording.format(size) for wording, size in self._split_sizes().items())
            return (
                f"a model with {heads}, {self.kv_heads} KV heads, {', '.join(others)} and "
                f"{self.layers} layers cannot be split into {section}.tensor={tensor}, {section}.pipeline={pipeline}. "
                f"These work: {section}.tensor in {self.tensor_sizes()}, {section}.pipeline from 1 to {self.layers}"
            )
        both = f"{section}.tensor={tensor} × {section}.context={context}"
        if self.heads % (tensor * context):
            return f"{both} must divide the model's {self.heads} heads"
        if (net := self.delta_net) and net.key_heads % (tensor * context):
            return f"{both} must divide the model's {net.key_heads} DeltaNet key heads"
        if self.experts % layout.expert:
            return f"{section}.expert={layout.expert} must divide the model's {self.experts} experts"
        if self.experts and tensor > 1 and not layout.sequence:
            return f"a model with experts needs {section}.sequence=true when {section}.tensor is above 1"
        return None

    def layers_per_stage(self, pipeline: int) -> list[int]:
        """Spare layers go to the earlier stages, since the last one also runs the head."""
        return [self.layers // pipeline + (stage < self.layers % pipeline) for stage in range(pipeline)]

    def stage_layers(self, pipeline: int) -> list[range]:
        """Return the indices of each pipeline stage's layers."""
        return [range(*ends) for ends in pairwise(accumulate(self.layers_per_stage(pipeline), initial=0))]

    def padded_vocab_size(self, tensor: int) -> int:
        """Each rank's share is a multiple of 64 rows, which keeps the head's matmul aligned."""
        return math.ceil(self.vocab_size / (64 * tensor)) * 64 * tensor


def read_model_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the model's config {path}: {error}") from error


def family_name(config: Mapping[str, Any]) -> str:
    """Return the `model_type` of the text model that a config.json describes."""
    kind = str(config.get("model_type"))
    if kind not in FAMILIES and kind not in VISION_TYPES:
        supported = ", ".join([*FAMILIES, *VISION_TYPES])
        raise UserError(f"the model's architecture is {config.get('model_type')!r}; the supported ones are {supported}")
    return VISION_TYPES.get(kind, kind)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's part of a config.json, in its family's standard form and with its defaults."""
    name, own = family_name(config), config
    if config["model_type"] in VISION_TYPES:
        if not isinstance(config.get("text_config"), Mapping):
            raise UserError(f"the model's config.json is of the type {config['model_type']}, but has no text_config")
        # The head belongs to the outer model, so its word on the tie counts.
        own = {**config["text_config"], **({_TIED: config[_TIED]} if _TIED in config else {})}
    return {**FAMILIES[name].defaults, **FAMILIES[name].standardise(own), "model_type": name}


def changed_config(config: Mapping[str, Any], changes: Mapping[str, Any], without: str = "") -> dict[str, Any]:
    """Return a config.json with `changes` to its text model, which also loses the key `without`."""
    has_vision = config["model_type"] in VISION_TYPES
    text = {**(config["text_config"] if has_vision else config), **changes}
    text.pop(without, None)
    if not has_vision:
        return text
    return {**config, "text_config": text, **({_TIED: changes[_TIED]} if _TIED in changes else {})}
