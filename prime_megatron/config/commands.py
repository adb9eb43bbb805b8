"""Names the keys that have no effect on the commands other than `train`."""

from collections.abc import Sequence

from prime_megatron.config.schema import Config
from prime_megatron.config.unused import Situation, changed_keys, warnings_about


def stated_key_warnings(config: Config, command: str, stated: Sequence[str]) -> list[str]:
    """Name the `stated` keys that a command other than `train` never reads, as soon as it starts.

    These commands often share a config with `train`, so of what a preset or a run's config.yaml holds, they name only
    the keys that look like their own. `sft` and `train-prm` do that in their logs.
    """
    if command == "train":
        return []
    situation = Situation(config, command)
    misleading = [key for key in changed_keys(config) if situation.is_misleading(key)]
    if command not in ("sft", "train-prm"):
        keys = list(dict.fromkeys([*misleading, *stated]))
    else:
        keys = [key for key in stated if key not in misleading]
    return warnings_about(situation, filter(situation.why_unread, keys))


def supervised_warnings(config: Config, command: str) -> list[str]:
    """Name the keys that `sft` or `train-prm` seems to read, or would read under other settings."""
    situation = Situation(config, command)
    keys = (key for key in changed_keys(config) if situation.is_misleading(key) or not situation.why_unread(key))
    return warnings_about(situation, keys)


def evaluation_warnings(config: Config, engine: str, has_code: bool, command: str = "eval") -> list[str]:
    """Name the keys that `eval` or `label` reads, but not with this engine, these rows or these settings."""
    situation = Situation(config, command, engine, has_code=has_code)
    return warnings_about(situation, (key for key in changed_keys(config) if not situation.why_unread(key)))
