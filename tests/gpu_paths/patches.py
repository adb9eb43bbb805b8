"""Changes that a test asks for in its ranks, before they run: planted mistakes, and smaller sizes."""

import inspect
import pkgutil
import textwrap
from functools import partial
from importlib import import_module


def plant(target, right, wrong):
    """Put a mistake into the function `module:name` of the package, by replacing a piece of its source."""
    function = inspect.unwrap(pkgutil.resolve_name(f"prime_megatron.{target}"))
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source, f"{target} no longer contains {right!r}"
    module = compile(source.replace(right, wrong), function.__code__.co_filename, "exec")
    (function.__code__,) = (code for code in module.co_consts if getattr(code, "co_name", "") == function.__name__)


def small_checks():
    """Shrink the start-up checks' and `doctor`'s inputs, which are sized for a GPU."""
    import_module("prime_megatron.kernels.selfcheck")._LONG_PACK = [8, 50, 41], [(0, 0), (0, 8), (0, 8)]
    import_module("prime_megatron.doctor.network")._MEBIBYTES["cuda"] = 1


def no_startup_checks():
    """Leave out the comparisons with the torch references, which cost more than a tiny run."""
    startup = import_module("prime_megatron.backend.startup")
    startup.check_kernels = startup.check_layers = lambda *_: []


def small_buckets():
    """Give a tiny model several gradient buckets, as a real one has."""
    replicas = import_module("prime_megatron.backend.replicas")
    replicas.DistributedDataParallelConfig = partial(replicas.DistributedDataParallelConfig, bucket_size=3000)


def tokens_from_seeds():
    """Make the embedded engine's tokens depend on the seeds alone, so that two runs train on the same responses."""

    def sample_uniformly(logits, uniforms, sampling):
        tokens = (uniforms[:, 1] * logits.shape[1]).long()
        log_probs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(1)
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0]

    import_module("prime_megatron.rollout.engines.embedded.batch").sample = sample_uniformly
