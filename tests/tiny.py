"""Tiny random Hugging Face models, with a real tokenizer, for tests."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
EXPERT_FAMILIES = {"qwen3_moe": "Qwen3Moe", "mixtral": "Mixtral"}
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
    if family == "qwen3":
        sizes["head_dim"] = 16
    if family == "qwen3_moe":
        sizes |= {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    if family == "mixtral":
        sizes["num_local_experts"] = 4
    prefix = (FAMILIES | EXPERT_FAMILIES)[family]
    config = getattr(transformers, f"{prefix}Config")(**sizes | overrides)
    model = getattr(transformers, f"{prefix}For{task}")(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
    return model.eval()


def save_tiny(folder, tokenizer=None, **options):
    """Write a model and its tokenizer to `folder`, and return the model."""
    model = tiny_model(**options)
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return model
