"""`builtin:chain`, `builtin:sums` and `builtin:maze`: an untrained two-layer Llama with a tokenizer for that task."""

import json
import re
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError, writing
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.support.files import replacing
from prime_megatron.support.resources import cache_root

_TOKENS = ["<eos>", "<unk>", "\n\n", "\n", "Add ", ",", " to ", "ok", "\\boxed{", "}", *map(str, range(23))]
CHAIN_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": len(_TOKENS),
    "max_position_embeddings": 256,
    "rope_theta": 100.0,  # so that neighbouring positions differ in most of a head's few dimensions
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_SUM_WORDS = ["\n\n", "```python\n", "print(", ")\n", "\n```output\n", "\n```\n", "```", "\\boxed{"]
_SUM_TOKENS = ["<eos>", "<unk>", *_SUM_WORDS, *"\n+}0123456789"]
SUMS_CONFIG = CHAIN_CONFIG | {"vocab_size": len(_SUM_TOKENS)}
_MOVES = ["up", "down", "left", "right"]
_MAZE_TOKENS = ["<eos>", "<unk>", *(f"({column}{row})" for row in "123456" for column in "abcdef"), *_MOVES]
MAZE_CONFIG = CHAIN_CONFIG | {"vocab_size": len(_MAZE_TOKENS)}
# The tokens, the pattern that splits a text into them, and the config.
_MODELS = {
    "chain": (_TOKENS, r"\n\n|Add | to |ok|\\boxed\{|\d+|[\s\S]", CHAIN_CONFIG),
    "sums": (_SUM_TOKENS, "|".join([*map(re.escape, _SUM_WORDS), r"[\s\S]"]), SUMS_CONFIG),
    "maze": (_MAZE_TOKENS, "|".join([r"\(\w\d\)", *_MOVES, r"[\s\S]"]), MAZE_CONFIG),
}
_TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": "<eos>",
    "unk_token": "<unk>",
    "chat_template": "{% for message in messages %}{{ message.content + '\\n\\n' }}{% endfor %}",
}
_BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def builtin_model(name: str) -> Path:
    if (task := name.removeprefix("builtin:")) not in _MODELS:
        raise UserError(
            f"There is no model {name}. The built-in ones are builtin:chain, builtin:sums and builtin:maze."
        )
    folder = cache_root() / "models" / f"{task}-1"
    if not (folder / "model.safetensors").exists():
        with writing(folder):
            _write(folder, task)
    return folder


def _write(folder: Path, task: str) -> None:
    """Write a built-in model, with its weights last, since another process may be writing or reading the same files."""
    import numpy as np
    from safetensors.numpy import save
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    tokens, pattern, config = _MODELS[task]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(tokens[:2])
    draw = np.random.RandomState(0)
    weights = {
        spec.name: (np.ones(spec.shape) if "norm" in spec.name else draw.normal(0, 0.08, spec.shape)).astype("float32")
        for spec in tensor_specs(Architecture.from_config(config))
    }
    tokenizer_config = _TOKENIZER_CONFIG
    if task == "maze":
        _walk_at_random(weights)
        tokenizer_config = _TOKENIZER_CONFIG | {"chat_template": _BARE_TEMPLATE}
    files = {
        "config.json": json.dumps(config).encode(),
        "tokenizer_config.json": json.dumps(tokenizer_config).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "model.safetensors": save(weights, {"format": "pt"}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)


def _walk_at_random(weights: dict[str, Any]) -> None:
    """Make the maze's model write only moves, each as likely as the others, so that it needs no `sft`."""
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding *= 100  # the last token, which is the cell, outweighs what the layers add, in training too
    embedding[:, 0] = 32  # a constant feature, which serves the head as a bias
    head[:] = 0
    head[: -len(_MOVES), 0] = -8
