"""The RoPE keys of config.json files, by the library that reads all of them."""

BASE = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1, "vocab_size": 64}
BASE |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
BASE |= {"max_position_embeddings": 2048, "rope_theta": 1e5}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
R1_ATTN_FACTOR = 0.8782488562869419  # of DeepSeek-R1-0528-Qwen3-8B

BOTH = {
    "plain": {},
    "theta among the parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}},
    "llama3 without its length": {"rope_scaling": LLAMA3},
    "llama3 without a ramp": {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}},
    "yarn": {"rope_scaling": YARN},
    "yarn with its ramp": {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
    "yarn's length at the top": {
        "rope_scaling": {"type": "yarn", "factor": 8.0},
        "original_max_position_embeddings": 256,
    },
    "keys that neither reads": {"rope_scaling": YARN | {"finetuned": True, "mscale": 0.7}, "rotary_emb_base": 7},
    "a scale for each": {"rope_scaling": YARN | {"attention_factor": 1.0, "attn_factor": R1_ATTN_FACTOR}},
}
VLLM = {
    "attn_factor": {"rope_scaling": YARN | {"attn_factor": R1_ATTN_FACTOR}},
    "apply_yarn_scaling": {"rope_scaling": YARN | {"apply_yarn_scaling": False, "attn_factor": 1.2}},
    "extrapolation_factor": {"rope_scaling": YARN | {"extrapolation_factor": 0.5}},
    "no extrapolation": {"rope_scaling": YARN | {"extrapolation_factor": 0}},
}
TRANSFORMERS = {
    "attention_factor": {"rope_scaling": YARN | {"attention_factor": 1.3}},
    "a whole linear factor": {"rope_scaling": {"rope_type": "linear", "factor": 2}},
    "nulls": {"rope_scaling": YARN | {"beta_fast": None, "attention_factor": None, "truncate": None}},
    "sections for images": {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
}
