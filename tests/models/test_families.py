"""The families whose layers differ: their descriptions, and their files inside vision checkpoints."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture, read_model_config
from prime_megatron.models.files import WeightReader, write_model
from prime_megatron.models.layer import DeltaNet
from prime_megatron.models.overrides import overridden_config
from prime_megatron.models.stored import WHOLE
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.settings.parallel import ParallelConfig
from tests.tiny import save_tiny
from tests.toy import read_weights

# Qwen3.5-9B's and gemma-3-4b-it's sizes. The latter's config.json leaves out what has its default.
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
QWEN_TEXT = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 16}
QWEN_TEXT |= {"vocab_size": 248320, "max_position_embeddings": 262144, "rope_parameters": QWEN_ROPE}
QWEN = {"model_type": "qwen3_5", "text_config": QWEN_TEXT}
QWEN_MOE = QWEN | {"model_type": "qwen3_5_moe"}
GEMMA_TEXT = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GEMMA = {"model_type": "gemma3", "text_config": GEMMA_TEXT | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
TOKENS = torch.arange(3, 15)[None]


def their_model(config):
    with torch.device("meta"):
        return transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )


def with_text(config, **changes):
    return config | {"text_config": config["text_config"] | changes}


@pytest.mark.parametrize("config", [QWEN, GEMMA], ids=["qwen", "gemma"])
def test_a_published_config_has_the_layers_and_tensors_that_transformers_builds(config):
    ours, theirs = Architecture.from_config(config), their_model(config)
    kinds = [
        "linear" if isinstance(each, DeltaNet) else "sliding" if each.window else "full"
        for each in (layer.attention for layer in ours.stack)
    ]
    assert [f"{kind}_attention" for kind in kinds] == theirs.config.text_config.layer_types
    expected = {
        name.replace("language_model.", ""): tuple(parameter.shape)
        for name, parameter in theirs.named_parameters()
        if name.startswith(("model.language_model.", "lm_head."))
    }
    assert {spec.name: spec.shape for spec in tensor_specs(ours)} == expected


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"rope_theta": 5e4}, {"rope_scaling": None}])
def test_overrides_reach_the_text_model_as_transformers_reads_it(overrides):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

    def both(config):
        changed = overridden_config(config, overrides)
        text = transformers.AutoConfig.for_model(**copy.deepcopy(changed)).text_config
        return Architecture.from_config(changed), text

    ours, text = both(QWEN)
    theirs, (rope,) = Qwen3_5TextRotaryEmbedding(text), ours.ropes
    assert rope.frequencies == pytest.approx(theirs.inv_freq.tolist(), rel=1e-5) and len(rope.frequencies) == 32
    assert rope.magnitude == pytest.approx(theirs.attention_scaling)
    assert text.rope_parameters["mrope_section"] == [11, 11, 10]
    assert (ours == Architecture.from_config(QWEN)) == (overrides == {"rope_scaling": None})

    for form in (GEMMA, transformers.AutoConfig.for_model(**copy.deepcopy(GEMMA)).to_dict()):  # transformers 4 and 5
        ours, text = both(form)
        theirs, (local, full) = Gemma3RotaryEmbedding(text), ours.ropes
        assert local == Architecture.from_config(GEMMA).ropes[0] and full != Architecture.from_config(GEMMA).ropes[1]
        assert local.frequencies == pytest.approx(theirs.sliding_attention_inv_freq.tolist(), rel=1e-5)
        assert full.frequencies == pytest.approx(theirs.full_attention_inv_freq.tolist(), rel=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "qwen3_5"}, "has no text_config"),
        (QWEN | {"quantization_config": {"bits": 8}}, "quantised"),
        (with_text(QWEN, layer_types=["full_attention"]), "layer_types must have an entry for each of its 32 layers"),
        (with_text(QWEN, layer_types=["mamba"] * 32), "layer_types has 'mamba'"),
        (with_text(QWEN, attn_output_gate=False), "attn_output_gate=False"),
        (with_text(QWEN, output_gate_type="sigmoid"), "output_gate_type='sigmoid'"),
        (with_text(QWEN, linear_num_value_heads=24), "multiple of its linear_num_key_heads"),
        (with_text(QWEN, linear_key_head_dim=0), "whole number for linear_key_head_dim"),
        (with_text(QWEN, partial_rotary_factor=0.5), "partial_rotary_factor of 0.5, and its RoPE another"),
        (with_text(QWEN, head_dim=12), "even part of 12 dimensions"),
        (with_text(QWEN_MOE, num_experts=4), "8 experts a token, and has only 4"),
        (with_text(GEMMA, final_logit_softcapping=30.0), "final_logit_softcapping=30.0"),
        (with_text(GEMMA, use_bidirectional_attention=True), "use_bidirectional_attention"),
        (with_text(GEMMA, hidden_activation="relu"), "hidden_activation='relu'"),
        (with_text(GEMMA, rope_parameters={"sliding_attention": YARN}), "RoPE of its sliding_attention layers"),
    ],
)
def test_what_a_description_does_not_follow_is_refused_by_name(config, message):
    with pytest.raises(UserError, match=message):
        Architecture.from_config(config)


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        (with_text(QWEN, linear_num_key_heads=2), {"tensor": 4}, r"2 DeltaNet key heads.*tensor in \[1, 2\]"),
        (with_text(QWEN, linear_num_key_heads=2), {"tensor": 2, "context": 2}, "divide the model's 2 DeltaNet key"),
        (with_text(QWEN_MOE, shared_expert_intermediate_size=7), {"tensor": 2}, "a shared expert of size 7"),
    ],
)
def test_a_layout_must_divide_every_kind_of_layer(config, layout, message):
    with pytest.raises(UserError, match=message):
        Architecture.from_config(config).check_layout(ParallelConfig(**layout))


def rewrite(source, target, dtype=torch.float32):
    reader = WeightReader(source)
    tensors = ((spec.name, reader.read(spec.name, WHOLE)) for spec in reader.specs)
    write_model(target, source, "language", reader.specs, tensors, dtype, reader.config_changes)
    return target


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_text", "qwen3_5_moe"])
def test_an_export_has_the_originals_names_config_and_untrained_tensors(tmp_path, family):
    source, model = tmp_path / "in", save_tiny(tmp_path / "in", family=family)
    (source / "preprocessor_config.json").write_text("{}")
    if family.startswith("qwen"):  # as published: with stacked experts, and a head that predicts several tokens
        save_file(model.state_dict() | {"mtp.fc.weight": torch.randn(4, 4)}, source / "model.safetensors")
    original, exported = read_weights(source), read_weights(rewrite(source, tmp_path / "out"))
    assert exported.keys() == original.keys() and all(torch.equal(exported[key], original[key]) for key in original)
    config = read_model_config(tmp_path / "out")
    assert config.get("text_config", config).pop("dtype") == "float32"
    assert config | {"dtype": "float32"} == read_model_config(source)
    assert (tmp_path / "out/preprocessor_config.json").exists()
    assert torch.equal(type(model).from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)

    for name, tensor in read_weights(rewrite(source, tmp_path / "short", torch.bfloat16)).items():
        is_untrained = any(word in name for word in ("vis", "multi_modal", "mtp."))
        assert tensor.dtype == (torch.float32 if is_untrained else torch.bfloat16), name


@pytest.mark.parametrize("family", ["smollm3", "qwen3_5"])
def test_a_step_prms_export_is_transformers_token_classifier(tmp_path, family):
    model = save_tiny(tmp_path / "in", family=family, task="TokenClassification")
    reader = WeightReader(tmp_path / "in", "prm")
    tensors = ((spec.name, reader.read(spec.name, WHOLE)) for spec in reader.specs)
    write_model(tmp_path / "out", tmp_path / "in", reader.head, reader.specs, tensors, torch.float32)
    exported = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "out")
    assert torch.equal(exported(TOKENS).logits, model(TOKENS).logits)


def test_a_tensor_that_is_neither_the_text_models_nor_known_is_refused(tmp_path):
    save_tiny(tmp_path, family="qwen3_5")
    weights = load_file(tmp_path / "model.safetensors")
    save_file(weights | {"model.audio.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"hold model\.audio\.weight"):
        WeightReader(tmp_path)
    del weights["model.language_model.layers.0.linear_attn.A_log"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lack model\.language_model\.layers\.0\.linear_attn\.A_log"):
        WeightReader(tmp_path)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_pefts_adapter_on_a_vision_checkpoint_is_merged(tmp_path, family):
    model = save_tiny(tmp_path / "in", family=family)
    before = model(TOKENS).logits
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "in")
    merged = type(model).from_pretrained(rewrite(tmp_path / "in", tmp_path / "out"))
    assert not torch.allclose(merged(TOKENS).logits, before, atol=1e-2)
    for name, expected in adapted.merge_and_unload().state_dict().items():
        torch.testing.assert_close(merged.state_dict()[name], expected)


def test_a_response_ends_at_the_text_configs_eos(tmp_path):
    save_tiny(tmp_path, family="qwen3_5", eos_token_id=7)
    (tmp_path / "generation_config.json").unlink()
    assert "eos_token_id" not in json.loads((tmp_path / "config.json").read_text())
    assert Tokenizer(tmp_path).stop_ids == {0, 7}
