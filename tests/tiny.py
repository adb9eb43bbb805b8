"""Tiny random Hugging Face models, with a real tokenizer, for tests."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
EXPERT_FAMILIES = {"qwen3_moe": "Qwen3Moe", "mixtral": "Mixtral"}
# Their layers differ. Those without "_text" in their names are vision checkpoints, but for SmolLM3.
LAYERED_FAMILIES = {"smollm3": "SmolLM3", "gemma3_text": "Gemma3", "gemma3": "Gemma3"}
LAYERED_FAMILIES |= {"qwen3_5_text": "Qwen3_5", "qwen3_5": "Qwen3_5"}
LAYERED_FAMILIES |= {"qwen3_5_moe_text": "Qwen3_5Moe", "qwen3_5_moe": "Qwen3_5Moe"}
_QWEN3_5 = {"head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# By the prefix of a family's classes. Two layers are one of each kind.
_OWN_SIZES = {
    "Qwen3": {"head_dim": 16},
    "Qwen3Moe": {"head_dim": 16} | _EXPERTS,
    "Mixtral": {"num_local_experts": 4},
    "SmolLM3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "Gemma3": {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5, "sliding_window_pattern": 2}
    | {"pad_token_id": None},
    "Qwen3_5": _QWEN3_5,
    "Qwen3_5Moe": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 20},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
_VISION_CONFIGS = {
    "gemma3": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "vision_use_head": False},
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}={% endif %}"


def tiny_tokenizer(characters=string.printable[:97]):
    """One token a character, after <eos> (0, also the pad), <bos> (1) and <unk> (2): 100 entries by default."""
    vocabulary = {token: index for index, token in enumerate(["<eos>", "<bos>", "<unk>", *characters])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<eos>",
        bos_token="<bos>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )


def tiny_model(family="llama", task="CausalLM", seed=0, spread=0.15, **overrides):
    """Every parameter is random, norms and biases too, so that a misplaced one shows."""
    sizes = {
        "vocab_size": 103,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
        "bos_token_id": 1,
    }
    prefix = (FAMILIES | EXPERT_FAMILIES | LAYERED_FAMILIES)[family]
    sizes = sizes | _OWN_SIZES.get(prefix, {}) | overrides
    if family in _VISION_CONFIGS:
        outer = {"vision_config": dict(_VISION_CONFIGS[family]), "tie_word_embeddings": sizes["tie_word_embeddings"]}
        sizes = {"text_config": sizes, **outer, **({"mm_tokens_per_image": 4} if family == "gemma3" else {})}
        task = task.replace("CausalLM", "ConditionalGeneration")
    model = getattr(transformers, f"{prefix}For{task}")(transformers.AutoConfig.for_model(family, **sizes))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        adds_one = prefix.startswith(("Gemma3", "Qwen3_5")) and "linear_attn" not in name
        parameter.data.normal_(1.0 if "norm" in name and not adds_one else 0.0, spread, generator=generator)
    return model.eval()


def save_tiny(folder, tokenizer=None, **options):
    """Write a model and its tokenizer to `folder`, and return the model."""
    model = tiny_model(**options)
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return model
