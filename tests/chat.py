"""Tokenizers with the special tokens of real chat models, and the templates of PRIME_MEGATRON_TEST_DATA."""

import os
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers

from prime_megatron.data.tokenizer import Tokenizer

_QWEN = (None, "<|im_end|>", ["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
_R1 = ["<｜User｜>", "<｜Assistant｜>", "<｜tool▁sep｜>"]
_R1 += [f"<｜tool▁{part}▁{end}｜>" for part in ("call", "calls", "output", "outputs") for end in ("begin", "end")]
_MISTRAL = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
# For each model: its template's file, its first and last token, and its other special ones.
MODELS = {
    "qwen2.5": ("qwen2.5", *_QWEN),
    "qwen2.5-base": ("qwen2.5", None, "<|endoftext|>", _QWEN[2]),
    "qwen3": ("qwen3", *_QWEN),
    "qwen3-coder": ("qwen3-coder", *_QWEN),
    "qwq": ("qwq", *_QWEN),
    "r1-distill": ("r1-distill", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", _R1),
    "mistral-nemo": ("mistral-nemo", "<s>", "</s>", _MISTRAL),
}


def chat_tokenizer(folder, template, bos=None, eos=_QWEN[1], special=_QWEN[2]):
    core = Core(models.BPE({letter: at for at, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    core.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    hf = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=eos)
    hf.chat_template = template
    hf.save_pretrained(folder)
    return Tokenizer(folder)


def real_tokenizer(folder, model):
    if not (data := os.environ.get("PRIME_MEGATRON_TEST_DATA")):
        pytest.skip("needs the chat templates in PRIME_MEGATRON_TEST_DATA")
    name, *tokens = MODELS[model]
    return chat_tokenizer(folder, Path(data, "templates", f"{name}.jinja").read_text(), *tokens)
