"""Reading and writing Hugging Face model folders, a block or a tensor at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture, changed_config, family_name, read_model_config
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.hub import SMALL_FILES, adapter_folders, check_weight_files, weight_files
from prime_megatron.models.peft import with_adapter
from prime_megatron.models.published import published_form
from prime_megatron.models.stored import WHOLE, Block, StoredTensor, open_tensors, text_only_name, unstack_experts
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD, Head, TensorSpec, tensor_specs
from prime_megatron.support.files import replacing, sync

MAX_FILE_BYTES = 2 * 10**9
"""The size of an export's files, and so the host memory that writing one takes."""
UNTRAINED_FILE = "untrained.safetensors"
"""Beside a checkpoint's small files: the model's `untrained_tensors`, which an export needs."""

# A language model; a step PRM; or either, as the start of a step PRM.
ModelUse = Literal["language", "prm", "new_prm"]
VALUE_HEAD = "v_head.summary.weight"
REFERENCE_KEY = "prm_reference"
"""In the config.json of an exported implicit PRM: the model that it was trained against."""
_SCORE_HEADS = ("score.weight", "score.0.weight", VALUE_HEAD)


class WeightReader:
    """Checks the tensors' names and shapes for a use. Memory-mapped: a rank touches only what it reads.

    However the files hold a model, it is read as `tensor_specs` describes it: with an adapter merged, for the `dtype`
    that the model will have, with experts apart, and with a PRM's head as two classes. For a language model that is
    a PRM, `label_tokens` are the ids of its tokens for a wrong and a right step.
    """

    def __init__(
        self,
        folder: Path,
        use: ModelUse = "language",
        dtype: torch.dtype = torch.float32,
        label_tokens: tuple[int, int] | None = None,
    ) -> None:
        check_weight_files(folder)
        self._folder = folder
        self.architecture = Architecture.from_folder(folder)
        self._tensors = _model_tensors(folder, self.architecture, dtype)
        self.head = self._head(use, label_tokens)
        self.config_changes: dict[str, Any] = {}
        """The entries of config.json that must change to describe these weights, in an export or a checkpoint."""
        if self.architecture.tied_embeddings and self.head == "language" and LM_HEAD in self:
            self._settle_tie()
        self.specs = tensor_specs(self.architecture, self.head)
        self._check()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _head(self, use: ModelUse, label_tokens: tuple[int, int] | None) -> Head:
        if use == "language":
            if any(name in self for name in _SCORE_HEADS):
                raise UserError(
                    f"{self._folder} is a step PRM, which scores text and cannot generate it. It belongs in "
                    "reward_model.path, for `score` or PURE"
                )
            return "language"
        if "score.0.weight" in self:
            return "mlp_classifier"
        if VALUE_HEAD in self:
            self._classes_from_value_head()
        elif label_tokens and "score.weight" not in self:
            self._classes_from_tokens(label_tokens)
        if use == "prm" and "score.weight" not in self:
            raise UserError(
                f"{self._folder} has no score head, so it is not a step PRM; `train-prm` makes one. If it judges steps "
                "with the tokens + and -, set reward_model.format to math_shepherd or rlhflow"
            )
        return "classifier"

    def _classes_from_value_head(self) -> None:
        """Read Skywork's one-output head as two classes: the sigmoid of x is the softmax of 0 and x."""
        for kind in ("weight", "bias"):
            if stored := self._tensors.pop(f"v_head.summary.{kind}", None):
                right = stored.read(WHOLE)
                self._tensors[f"score.{kind}"] = StoredTensor.of(torch.cat([torch.zeros_like(right), right]))

    def _classes_from_tokens(self, tokens: tuple[int, int]) -> None:
        name = EMBEDDING if self.architecture.tied_embeddings and LM_HEAD not in self else LM_HEAD
        if name not in self:
            raise UserError(f"the weights in {self._folder} lack {name}")
        rows = [self.read(name, (slice(token, token + 1),)) for token in tokens]
        self._tensors["score.weight"] = StoredTensor.of(torch.cat(rows))

    def _settle_tie(self) -> None:
        """Resolve a tied config whose files have a head: one that differs is untied, and a lone one serves as both."""
        head = self._tensors[LM_HEAD]
        embedding = self._tensors.setdefault(EMBEDDING, head)
        blocks = [(slice(start, start + 4096),) for start in range(0, head.shape[0], 4096)]
        if embedding.shape != head.shape or not all(
            torch.equal(embedding.read(block).float(), head.read(block).float()) for block in blocks
        ):
            self.architecture = replace(self.architecture, tied_embeddings=False)
            self.config_changes["tie_word_embeddings"] = False

    def _check(self) -> None:
        for spec in self.specs:
            if spec.name not in self and spec.name not in ("score.bias", "score.weight"):  # those start at 0
                raise UserError(f"the weights in {self._folder} lack {self.architecture.stored_name(spec.name)}")
            if spec.name in self and (shape := self._tensors[spec.name].shape) != spec.shape:
                raise UserError(f"{spec.name} in {self._folder} has the shape {shape}, not {spec.shape}")
        known = {spec.name for spec in self.specs} | {LM_HEAD}
        used = [name for name in self._tensors if not name.startswith(FAMILIES[self.architecture.family].untrained)]
        if unknown := [name for name in used if name not in known and "rotary_emb" not in name]:
            raise UserError(f"the weights in {self._folder} hold {unknown[0]}, which this model would not use")

    def read(self, name: str, block: Block) -> Tensor:
        return self._tensors[name].read(block)


def _model_tensors(folder: Path, architecture: Architecture, dtype: torch.dtype) -> dict[str, StoredTensor]:
    family = FAMILIES[architecture.family]
    tensors = {text_only_name(name, family): tensor for name, tensor in open_tensors(weight_files(folder)).items()}
    if family.experts:
        tensors = unstack_experts(tensors, family.experts)
    for adapter in adapter_folders(folder):
        tensors = with_adapter(tensors, adapter, architecture, dtype)
    return tensors


def score_head(folder: Path) -> str | None:
    """Return the name of the first weight of the model's score head, or None for a language model."""
    check_weight_files(folder)
    tensors = _model_tensors(folder, Architecture.from_folder(folder), torch.float32)
    return next((name for name in _SCORE_HEADS if name in tensors), None)


def untrained_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Return what a model's files, or a checkpoint's small files, hold besides the text model, as a vision tower."""
    architecture = Architecture.from_folder(folder)
    if not (prefixes := FAMILIES[architecture.family].untrained):
        return {}
    if (folder / UNTRAINED_FILE).is_file():
        return open_tensors([folder / UNTRAINED_FILE])
    check_weight_files(folder)
    tensors = _model_tensors(folder, architecture, torch.float32)
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def copy_untrained_tensors(source: Path, target: Path) -> None:
    """Put the model's `untrained_tensors` beside a checkpoint's small files, if its family can have any."""
    if FAMILIES[family_name(read_model_config(source))].untrained:
        _save({name: tensor.read(WHOLE) for name, tensor in untrained_tensors(source).items()}, target / UNTRAINED_FILE)


def dtype_name(dtype: torch.dtype | str) -> str:
    """Return a dtype's name as `model.dtype` and Hugging Face's configs write it."""
    return str(dtype).removeprefix("torch.")


def copy_small_files(source: Path, target: Path, head: Head, dtype: torch.dtype, changes: Mapping[str, Any]) -> None:
    """Copy a model's tokenizer and chat templates, and write its config.json for this head, dtype and `changes`."""
    target.mkdir(parents=True, exist_ok=True)
    for path in {path for pattern in SMALL_FILES for path in source.glob(pattern) if path.is_file()}:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    config = read_model_config(source)
    config.pop(REFERENCE_KEY, None)  # true of the source's weights only
    config |= changes
    # A vision checkpoint has these two for its text model as well.
    tie = {key: value for key, value in changes.items() if key == "tie_word_embeddings"}
    config = changed_config(config, tie | {"dtype": dtype_name(dtype)}, without="torch_dtype")
    config.pop("torch_dtype", None)
    config["dtype"] = dtype_name(dtype)
    if head == "classifier":
        for key in ("auto_map", "num_labels"):  # the source's may describe another head
            config.pop(key, None)
        config["architectures"] = [f"{FAMILIES[family_name(config)].class_prefix}ForTokenClassification"]
        config |= {"id2label": {"0": "wrong", "1": "correct"}, "label2id": {"wrong": 0, "correct": 1}}
        config |= {"token_classification_bias": True, "classifier_dropout": 0.0}
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_model(
    target: Path,
    source: Path,
    head: Head,
    specs: list[TensorSpec],
    tensors: Iterator[tuple[str, Tensor]],
    dtype: torch.dtype,
    config_changes: Mapping[str, Any] | None = None,
    untrained: Mapping[str, StoredTensor] | None = None,
) -> None:
    """Write `tensors`, which follow `specs`, beside the source's small files. The folder appears only when whole.

    They take the form of the family's published files, and are joined by `untrained`, by default the source's own.
    """
    specs, tensors = published_form(Architecture.from_folder(source), specs, tensors)
    untrained = untrained_tensors(source) if untrained is None else untrained
    files = _fill_files(specs, dtype)
    kept = _fill_files([TensorSpec(name, tensor.shape, None, 0) for name, tensor in untrained.items()], dtype)
    count = len(files) + len(kept)
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    with replacing(target) as partial:
        copy_small_files(source, partial, head, dtype, config_changes or {})
        if count == 1:
            names = ["model.safetensors"]
        total_size = sum(spec.size for spec in specs) * dtype.itemsize
        for name, held in zip(names, files, strict=False):
            write_safetensors(partial / name, held, tensors, dtype)
            sync(partial / name)
        for name, held in zip(names[len(files) :], kept, strict=True):
            total_size += _save({spec.name: untrained[spec.name].read(WHOLE) for spec in held}, partial / name)
            sync(partial / name)
        if count > 1:
            places = {spec.name: name for name, held in zip(names, files + kept, strict=True) for spec in held}
            index = {"metadata": {"total_size": total_size}, "weight_map": places}
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _fill_files(specs: list[TensorSpec], dtype: torch.dtype) -> list[list[TensorSpec]]:
    files: list[list[TensorSpec]] = []
    for spec in specs:
        if not files or sum(each.size for each in [*files[-1], spec]) * dtype.itemsize > MAX_FILE_BYTES:
            files.append([])
        files[-1].append(spec)
    return files


def write_safetensors(
    path: Path, specs: list[TensorSpec], tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """Write the next `len(specs)` of `tensors` to one file. They are all in host memory until it is written."""
    held = {}
    for spec, (name, tensor) in zip(specs, tensors, strict=False):
        assert (name, tuple(tensor.shape)) == (spec.name, spec.shape)
        held[name] = tensor.to("cpu", dtype, copy=True).contiguous()
    _save(held, path)


def _save(tensors: dict[str, Tensor], path: Path) -> int:
    """Write a safetensors file, and return the bytes of its tensors."""
    path.touch()
    usual_mode = path.stat().st_mode  # the library makes a file that only its owner can read
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:  # such as for a full disk
        raise OSError(str(error)) from error
    path.chmod(usual_mode)
    return sum(tensor.nbytes for tensor in tensors.values())
