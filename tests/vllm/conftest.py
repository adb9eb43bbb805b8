import pytest


@pytest.fixture(scope="session", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("TORCH_COMPILE_DISABLE", "1")  # compiling vLLM's sampler takes longer than the tests run
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # without bytecode each rank starts 20 s later
        yield
