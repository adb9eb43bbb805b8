"""Model folders in the cache that consist of links to other folders' files."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prime_megatron.errors import writing
from prime_megatron.support.files import replacing
from prime_megatron.support.resources import cache_root


def linked_folder(name: str, entries: Mapping[str, Path], config: Mapping[str, Any]) -> Path:
    """Make a folder with a link for each of `entries`, and with this config.json.

    Other ranks may be doing the same, so it is made entry by entry, with the config last.
    """
    links = {entry: path.absolute() for entry, path in sorted(entries.items()) if entry != "config.json"}
    digest = hashlib.sha256(json.dumps([config, *map(os.fspath, links.values())]).encode()).hexdigest()[:16]
    target = cache_root() / "models" / f"{name[:100]}-{digest}"
    if not (target / "config.json").exists():
        with writing(target):
            target.mkdir(parents=True, exist_ok=True)
            for entry, path in links.items():
                with suppress(FileExistsError):
                    (target / entry).symlink_to(path)
            with replacing(target / "config.json") as partial:
                partial.write_text(json.dumps(config, indent=2))
    return target
