"""The supported families, by the `model_type` of their text model. A new one is a description and a line here."""

from prime_megatron.models.families import gemma3, llama, qwen, qwen3_5, smollm3

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "mixtral": llama.MIXTRAL,
    "smollm3": smollm3.SMOLLM3,
    "gemma3_text": gemma3.GEMMA3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
}
VISION_TYPES = {family.vision.model_type: name for name, family in FAMILIES.items() if family.vision}
"""For the `model_type` of a vision checkpoint, that of the text model inside it."""
