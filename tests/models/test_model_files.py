"""Which models are accepted, and the files that are read and written."""

import json
import resource

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from prime_megatron.errors import RunError, UserError, writing
from prime_megatron.models import files as hf_files
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import WeightReader, write_model
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.models.tensors import tensor_specs
from prime_megatron.settings.parallel import ParallelConfig
from tests.tiny import save_tiny

SMOL = {"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama, mistral, qwen2, qwen3"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "'longrope'"),
        ({"rope_parameters": {"rope_type": "novel"}}, "'novel'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_size": None}, "lacks a whole number for hidden_size"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(change, message):
    with pytest.raises(UserError, match=message):
        Architecture.from_config(SMOL | change)


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (9, 1), (1, 31)])
def test_a_layout_that_does_not_divide_lists_those_that_do(tensor, pipeline):
    with pytest.raises(UserError, match=r"parallel.tensor in \[1, 3\], parallel.pipeline from 1 to 30"):
        Architecture.from_config(SMOL).check_layout(ParallelConfig(tensor=tensor, pipeline=pipeline))


@pytest.mark.parametrize(
    ("change", "layers_with_one"),
    [
        ({"model_type": "mistral", "sliding_window": 1024}, 30),
        ({"model_type": "mistral", "sliding_window": None}, 0),
        ({"model_type": "qwen2", "sliding_window": 1024, "use_sliding_window": False}, 0),
        ({"model_type": "qwen2", "sliding_window": 1024, "use_sliding_window": True, "max_window_layers": 3}, 27),
    ],
)
def test_a_sliding_window_does_not_limit_the_length(change, layers_with_one):
    architecture = Architecture.from_config(SMOL | change)
    windows = [layer.attention.window for layer in architecture.stack]
    assert windows == [None] * (30 - layers_with_one) + [1024] * layers_with_one
    architecture.check_length(8192)
    with pytest.raises(UserError, match="max_position_embeddings"):
        architecture.check_length(architecture.context_length + 1)


def test_a_large_export_is_sharded_and_loads(tmp_path, monkeypatch):
    model = save_tiny(tmp_path / "in", family="qwen2")
    monkeypatch.setattr(hf_files, "MAX_FILE_BYTES", 20_000)
    specs = tensor_specs(Architecture.from_folder(tmp_path / "in"))
    tensors = ((spec.name, model.get_parameter(spec.name).detach()) for spec in specs)
    write_model(tmp_path / "out", tmp_path / "in", "language", specs, tensors, torch.bfloat16)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1  # a colleague can read them all
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop("lm_head.weight"), r"lack lm_head\.weight"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), r"shape \(3,\)"),
        (lambda weights: weights.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}), "would not use"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(tmp_path, damage, message):
    save_tiny(tmp_path)
    damage(weights := load_file(tmp_path / "model.safetensors"))
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        WeightReader(tmp_path).check(tensor_specs(Architecture.from_folder(tmp_path)), optional=set())


def test_an_export_that_cannot_be_written_names_the_cause_and_leaves_nothing(tmp_path):
    model = save_tiny(tmp_path / "in")
    specs = tensor_specs(Architecture.from_folder(tmp_path / "in"))
    tensors = ((spec.name, model.get_parameter(spec.name).detach()) for spec in specs)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # Python ignores the signal that comes with the error
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot write .*out: .*File too large"), writing(tmp_path / "out"):
            write_model(tmp_path / "out", tmp_path / "in", "language", specs, tensors, torch.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_missing_and_cut_files_are_named(tmp_path):
    save_tiny(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged or incomplete"):
        WeightReader(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part.safetensors"}}))
    with pytest.raises(UserError, match=r"part\.safetensors are missing"):
        WeightReader(tmp_path)
    with pytest.raises(UserError, match="does not exist"):
        fetch_model(str(tmp_path / "nowhere"))


def test_the_fingerprint_follows_the_weights_not_the_folder(tmp_path):
    for name, seed in {"a": 0, "copy": 0, "other": 1}.items():
        save_tiny(tmp_path / name, seed=seed)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "copy") != fingerprint(tmp_path / "other")
