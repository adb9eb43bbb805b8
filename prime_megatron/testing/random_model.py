"""Model folders with random weights, for checks and benchmarks that must not download anything."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.files import write_model
from prime_megatron.models.tensors import Head, tensor_specs

# Every other token is its own id as a word, so "17 523" is the tokens 17 and 523.
NAMED_TOKENS = ("<eos>", "<unk>", "\n", "\n\n")
SMALL_WINDOW = 24


def model_config(
    family: str, *, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, head_size: int, vocabulary: int
) -> dict[str, Any]:
    """The contents of a `config.json`."""
    return {
        "model_type": family,
        "architectures": [f"{FAMILIES[family].class_prefix}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
        "transformers_version": "5.0.0",  # without one, a large tokenizer is suspected of being Mistral's
    }


def small_config(family: str = "qwen3", tensor: int = 1, pipeline: int = 1, expert: int = 1) -> dict[str, Any]:
    """Splits over so many ranks, and has the smallest heads that every GPU attention kernel takes."""
    config = model_config(
        family,
        layers=max(2, pipeline),
        hidden=128,
        mlp=128 * tensor,
        heads=2 * tensor,
        kv_heads=tensor,
        head_size=64,
        vocabulary=40,
    )
    # For the families that have these keys. Two layers are then one of each kind.
    sizes = {"num_experts": 4 * expert, "num_experts_per_tok": 2, "moe_intermediate_size": 128 * tensor}
    sizes |= {"shared_expert_intermediate_size": 128 * tensor, "query_pre_attn_scalar": 64}
    sizes |= {"linear_num_key_heads": tensor, "linear_num_value_heads": 2 * tensor}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes |= {"full_attention_interval": 2, "sliding_window_pattern": 2, "no_rope_layer_interval": 2}
    known = {*FAMILIES[family].defaults, *(["moe_intermediate_size"] if FAMILIES[family].experts else [])}
    config |= {key: size for key, size in sizes.items() if key in known}
    if family in ("mistral", "gemma3_text"):
        config["sliding_window"] = SMALL_WINDOW
    return config | {"pad_token_id": None, "bos_token_id": None}  # some families' defaults lie beyond the vocabulary


def write_random_model(
    folder: Path,
    config: dict[str, Any],
    *,
    head: Head = "language",
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
) -> Path:
    """A Hugging Face folder with a tokenizer. The same arguments give the same weights; a GPU draws them faster."""
    architecture = Architecture.from_config(config)
    specs = tensor_specs(architecture, head)
    generator = torch.Generator(device).manual_seed(0)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for spec in specs:
            noise = torch.randn(spec.shape, generator=generator, device=device)
            # Activations and logits stay near unit size, and no two norms are alike.
            if "norm" not in spec.name:
                yield spec.name, noise * spec.shape[-1] ** -0.5
            elif architecture.zero_centered_norms and "linear_attn" not in spec.name:
                yield spec.name, noise / 10
            else:
                yield spec.name, 1 + noise / 10

    with tempfile.TemporaryDirectory() as small_files:
        source = Path(small_files)
        (source / "config.json").write_text(json.dumps(config))
        _write_tokenizer(source, architecture.vocab_size)
        write_model(folder, source, head, specs, tensors(), dtype, untrained={})
    return folder


def _write_tokenizer(folder: Path, size: int) -> None:
    words = [*NAMED_TOKENS, *map(str, range(len(NAMED_TOKENS), size))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(NAMED_TOKENS[:2]))
    tokenizer.add_tokens(list(NAMED_TOKENS[2:]))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
