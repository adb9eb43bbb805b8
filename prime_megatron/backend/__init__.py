"""Everything that touches megatron.core."""

from prime_megatron.backend import cpu_compat

cpu_compat.import_megatron()
