"""Finding a model's files, and telling whether they changed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from prime_megatron.errors import NotFetched, UserError
from prime_megatron.models.architecture import Architecture, read_model_config
from prime_megatron.models.builtin import builtin_model
from prime_megatron.models.links import linked_folder

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"]
SMALL_FILES += ["vocab.json", "merges.txt", "chat_template.*", "additional_chat_templates/*"]
_PROCESSOR_FILES = "*processor_config.json"  # without which a vision checkpoint does not load in vLLM
SMALL_FILES += [_PROCESSOR_FILES]
ADAPTER_CONFIG = "adapter_config.json"
BASE_CONFIG = "base_config.json"
"""The file in which an adapter that a run wrote keeps its base's config.json, with the run's overrides."""
_BASE_LINK = "adapter_base"
# The first that a model has is read.
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")
_ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_SMALL_DOWNLOAD = [*SMALL_FILES, ADAPTER_CONFIG, BASE_CONFIG]


def fetch_model(name_or_folder: str, weights: bool = True, adapters: tuple[Path, ...] = ()) -> Path:
    """The folder of a local model or of a hub model. A complete cached copy is used without asking the hub.

    For a PEFT adapter, that is a folder of links to its own files and its base's. `adapters` are those that led here.
    """
    if name_or_folder.startswith("builtin:"):
        return builtin_model(name_or_folder)
    folder = Path(name_or_folder).expanduser()
    if folder.is_file():
        raise UserError(f"{name_or_folder} is a file; a model is the folder that holds its config.json")
    if not folder.is_dir():
        if name_or_folder.startswith(("/", ".", "~")) or name_or_folder.count("/") > 1:
            raise UserError(f"the model folder {name_or_folder} does not exist")
        folder = _hub_model(name_or_folder, weights)
    if (folder / ADAPTER_CONFIG).is_file() and not _has_weights(folder):
        return _joined_with_base(folder, weights, adapters)
    return folder


def _hub_model(name: str, weights: bool) -> Path:
    folder = _cached(name)
    is_whole = (folder / "config.json").is_file() and any(folder.glob("tokenizer*"))
    if not is_whole and not (folder / ADAPTER_CONFIG).is_file():
        folder = _download(name, _SMALL_DOWNLOAD)
    is_adapter = (folder / ADAPTER_CONFIG).is_file()
    if (folder / "config.json").is_file() or not is_adapter:
        Architecture.from_folder(folder)  # refuse an unsupported model before gigabytes are fetched

    def missing() -> list[str]:
        wanted = [adapter_weights(folder)] if is_adapter else []
        if _has_weights(folder) or not is_adapter:
            wanted += weight_files(folder)
        return [path.name for path in wanted if not path.is_file()]

    for pattern, adapter_name in zip(_WEIGHT_PATTERNS, _ADAPTER_NAMES, strict=True):
        if weights and missing():
            folder = _download(name, [*_SMALL_DOWNLOAD, pattern, adapter_name])
    # With the hub out of reach, the library hands back whatever part of the model is in the cache.
    if weights and missing():
        raise NotFetched(f"{missing()[0]} of {name} could not be fetched", name, "model")
    return folder


def _joined_with_base(adapter: Path, weights: bool, adapters: tuple[Path, ...]) -> Path:
    """Link an adapter's files and its base's into one folder. The adapter's own tokenizer or config wins."""
    name = read_adapter_config(adapter).get("base_model_name_or_path")
    if not name or not isinstance(name, str) or adapter.resolve() in adapters:
        raise UserError(f"{adapter / ADAPTER_CONFIG} must name another model in base_model_name_or_path")
    try:
        base = fetch_model(name, weights, (*adapters, adapter.resolve()))
        config = read_model_config(base)
    except NotFetched:
        raise
    except UserError as error:
        raise UserError(f"{adapter} is an adapter, and needs the base that {ADAPTER_CONFIG} names: {error}") from error
    entries = {path.name: path for path in base.iterdir() if not path.name.startswith("adapter")}
    if (adapter / "tokenizer_config.json").is_file():
        kept = ("generation_config.json", _PROCESSOR_FILES)
        replaced = [pattern.removesuffix("/*") for pattern in SMALL_FILES if pattern not in kept]
        entries = {entry: path for entry, path in entries.items() if not any(fnmatch(entry, x) for x in replaced)}
    entries |= {path.name: path for path in adapter.iterdir()} | {_BASE_LINK: base}
    for path in (adapter / BASE_CONFIG, adapter / "config.json"):
        if path.is_file():
            config = _read_json(path)
    return linked_folder(adapter.absolute().name, entries, config)


def adapter_folders(folder: Path) -> list[Path]:
    """List the folders of the adapters to apply to a model's weights, in order. An adapter's base may have one too."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return []
    return [*adapter_folders(folder / _BASE_LINK), folder]


def adapter_weights(folder: Path) -> Path:
    """Return the file that should hold the weights of the adapter in this folder."""
    paths = [folder / name for name in _ADAPTER_NAMES]
    return next((path for path in paths if path.is_file()), paths[0])


def read_adapter_config(folder: Path) -> dict[str, Any]:
    return _read_json(folder / ADAPTER_CONFIG)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object")
    return values


@contextmanager
def offline() -> Iterator[None]:
    """Inside, models and datasets come from the cache alone, as under HF_HUB_OFFLINE=1."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def why_not_fetched(absent: NotFetched) -> str:
    """Ask the hub why something is absent, without a download. Raises `UserError` if the hub has no such thing."""
    import httpx
    from huggingface_hub import list_repo_files
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        files = list_repo_files(absent.name, repo_type=absent.repo_type)
    except RepositoryNotFoundError as error:
        raise UserError(f"The hub has no {absent.repo_type} {absent.name}, or it needs a token.") from error
    except (OSError, httpx.HTTPError):
        return "The hub is out of reach."
    patterns = (*_WEIGHT_PATTERNS, *_ADAPTER_NAMES)
    if absent.repo_type == "model" and not any(fnmatch(file, each) for file in files for each in patterns):
        raise UserError(f"{absent.name} has no weights in safetensors or pytorch_model.bin files")
    return "The hub has it, but a dry run does not download it."


def weight_files(folder: Path) -> list[Path]:
    """List the files of weights that the folder should hold, without those of an adapter."""
    for name in _WEIGHT_NAMES:
        if (index := folder / f"{name}.index.json").is_file():
            try:
                return [folder / each for each in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
            except (ValueError, KeyError) as error:
                raise UserError(f"{index} is damaged: {error!r}") from error
        if (folder / name).is_file():
            return [folder / name]
    return [folder / _WEIGHT_NAMES[0]]


def _has_weights(folder: Path) -> bool:
    return any((folder / f"{name}{suffix}").is_file() for name in _WEIGHT_NAMES for suffix in ("", ".index.json"))


def _all_weight_files(folder: Path) -> list[Path]:
    return [*weight_files(folder), *map(adapter_weights, adapter_folders(folder))]


def check_weight_files(folder: Path) -> None:
    for path in _all_weight_files(folder):
        if not path.is_file():
            raise UserError(f"the model's weights {path} are missing")


def fingerprint(folder: Path) -> str:
    """Identifies a model by its shape and by samples from all over its weights, wherever the folder is."""
    digest = hashlib.sha256()
    for adapter in map(read_adapter_config, adapter_folders(folder)):
        digest.update(json.dumps([adapter.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]).encode())
    for path in _all_weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    architecture = Architecture.from_folder(folder)
    slowest = " ".join(f"{rope.frequencies[-1]:.6g}" for rope in architecture.ropes)
    digest.update(f"{architecture.heads} {architecture.norm_eps:.6g} {slowest}".encode())
    return digest.hexdigest()[:16]


def _cached(name: str) -> Path:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        found = [try_to_load_from_cache(name, file) for file in ("config.json", ADAPTER_CONFIG)]
    except HFValidationError as error:
        raise UserError(f"{name!r} is neither a folder nor the name of a hub model") from error
    return next((Path(path).parent for path in found if isinstance(path, str)), Path(name))


def _download(name: str, patterns: list[str]) -> Path:
    import httpx
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, httpx.HTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        message = f"{name!r} is not a folder, and could not be fetched from the hub: {reason}"
        if isinstance(error, LocalEntryNotFoundError | httpx.TransportError):
            raise NotFetched(message, name, "model") from error
        raise UserError(message) from error
