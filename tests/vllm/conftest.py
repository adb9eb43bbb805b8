import pytest


@pytest.fixture(scope="session", autouse=True)
def loopback_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # without bytecode each rank starts 20 s later
        yield
