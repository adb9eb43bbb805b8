"""The typed config, and reading it from YAML. Imports no torch."""

from prime_megatron.config.loading import dump_config, load_config
from prime_megatron.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
