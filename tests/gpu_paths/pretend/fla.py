"""flash-linear-attention on the pretend device: its real Python and kernels, loaded when a model asks for them."""

from contextlib import nullcontext
from functools import cache
from importlib import import_module

from tests.gpu_paths.pretend.memory import unchecked
from tests.kernels import fla_interpreted


def install():
    delta_rule = import_module("prime_megatron.kernels.delta_rule")
    load = delta_rule._backend

    @cache
    def backend(name):
        if name == "fla":
            with unchecked():
                fla_interpreted.install()
            import_module("fla.utils.decorators").custom_device_ctx = lambda _: nullcontext()
        return load(name)

    delta_rule._backend = backend
