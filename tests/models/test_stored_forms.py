"""Models as people have them on disk, against what transformers loads: adapters, stacked experts and .bin files."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from prime_megatron.errors import UserError
from prime_megatron.models.files import WeightReader, write_model
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.stored import WHOLE
from tests.tiny import save_tiny, tiny_tokenizer

IDS = torch.arange(3, 20)[None]
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "scales": {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"1\.self_attn\.k_proj": 3}},
    "dora": {"use_dora": True},
    "saved head": {"modules_to_save": ["lm_head", "norm"], "bias": "all"},
    "embedding": {"target_modules": ["embed_tokens", "o_proj"]},
}


def save_adapter(model, folder, spread=0.1, **options):
    """Returns the model with that adapter."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    adapted, generator = peft.get_peft_model(model, peft.LoraConfig(**options)), torch.Generator().manual_seed(2)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(folder)
    return adapted.eval()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def rewritten(source, target):
    """What is read from `source`, written as a plain model and loaded by transformers."""
    reader = WeightReader(folder := fetch_model(str(source)))
    tensors = ((spec.name, reader.read(spec.name, WHOLE)) for spec in reader.specs)
    write_model(target, folder, "language", reader.specs, tensors, torch.float32, reader.config_changes)
    for spec in reader.specs:  # a rank's block is a part of the whole
        block = tuple(slice(size // 2, size) for size in spec.shape)
        assert torch.equal(reader.read(spec.name, block), reader.read(spec.name, WHOLE)[block])
    return load(target)


@torch.no_grad()
def assert_same_logits(model, expected):
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=2e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "tied"), [*((kind, True) for kind in ADAPTERS), ("embedding", False)])
def test_an_adapters_folder_is_its_base_with_the_adapter(tmp_path, kind, tied):
    save_tiny(tmp_path / "base", family="qwen2", tie_word_embeddings=tied)
    expected = save_adapter(load(tmp_path / "base"), tmp_path / "adapter", **ADAPTERS[kind])
    assert_same_logits(rewritten(tmp_path / "adapter", tmp_path / "out"), expected)
    assert (expected(IDS).logits - load(tmp_path / "base")(IDS).logits).abs().max() > 0.1


def test_an_adapter_beside_its_base_is_applied_once_and_can_be_a_base(tmp_path):
    save_tiny(folder := tmp_path / "model")
    before = fingerprint(folder)
    save_adapter(load(folder), folder)
    merged = rewritten(folder, tmp_path / "merged")
    assert_same_logits(merged, load(folder))
    assert fingerprint(folder) != before and not list((tmp_path / "merged").glob("adapter*"))

    merged.name_or_path = str(folder)
    expected = save_adapter(merged, tmp_path / "second", target_modules=["q_proj"])
    assert_same_logits(rewritten(tmp_path / "second", tmp_path / "out"), expected)


def test_an_adapters_own_tokenizer_replaces_its_bases(tmp_path):
    save_tiny(tmp_path / "base")
    save_adapter(load(tmp_path / "base"), tmp_path / "adapter")
    tokenizer = tiny_tokenizer("xy")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "adapter")
    found = transformers.PreTrainedTokenizerFast.from_pretrained(fetch_model(str(tmp_path / "adapter")))
    assert found.encode("y") == [4] and found.chat_template is None


def test_a_small_adapter_reaches_bfloat16_weights(tmp_path):
    save_tiny(tmp_path / "base", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    save_adapter(load(tmp_path / "base"), tmp_path / "adapter", spread=1e-4)
    name, folders = "model.layers.0.mlp.up_proj.weight", (fetch_model(str(tmp_path / "adapter")), tmp_path / "base")
    exact, rounded = (
        torch.sub(*(WeightReader(each, dtype=dtype).read(name, WHOLE).to(dtype).float() for each in folders))
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (rounded * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/no/base"}, "is an adapter, and needs the base.*/no/base does not exist"),
        ({"base_model_name_or_path": None}, "must name another model"),
        ({"base_model_name_or_path": "adapter"}, "must name another model"),
        ({"base_model_name_or_path": "wider"}, "is for another base"),
        ({"peft_type": "IA3"}, "peft_type='IA3'.*merge_and_unload"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    save_tiny("wider", hidden_size=64)
    save_adapter(save_tiny("base"), "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "base"} | change))
    with pytest.raises(UserError, match=message):
        WeightReader(fetch_model("adapter"))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_stacked_experts_load(tmp_path, family):
    model = save_tiny(tmp_path / "in", family=family)
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "in/model.safetensors")
    torch.testing.assert_close(rewritten(tmp_path / "in", tmp_path / "out").state_dict(), model.state_dict())


def test_bin_files_load_unless_they_hold_more_than_tensors(tmp_path):
    model = save_tiny(tmp_path / "in", tie_word_embeddings=True)
    (tmp_path / "in/model.safetensors").unlink()
    torch.save(model.state_dict(), path := tmp_path / "in/pytorch_model.bin")
    assert_same_logits(rewritten(tmp_path / "in", tmp_path / "out"), model)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged or incomplete"):
        WeightReader(tmp_path / "in")
    torch.save({"config": model.config}, path)
    with pytest.raises(UserError, match="more than tensors"):
        WeightReader(tmp_path / "in")


def test_all_chat_templates_survive_overrides_and_an_export(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = templates = {"default": "plain", "tool_use": "with tools"}
    save_tiny(tmp_path / "in", tokenizer)
    overridden = overridden_folder(tmp_path / "in", {"max_position_embeddings": 9000})
    rewritten(overridden, tmp_path / "out")
    for folder in (overridden, tmp_path / "out"):
        assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).chat_template == templates
