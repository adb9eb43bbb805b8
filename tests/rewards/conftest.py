import pytest

from prime_megatron.rewards.builtin import close_builtin


@pytest.fixture(autouse=True, scope="module")
def _end_builtin_processes():
    yield
    close_builtin()
