import pytest


@pytest.fixture(scope="session")
def machine():
    """`machine(stack)` gives the `Machine` of that stack, which starts when it is first asked for."""
    from tests.gpu_paths.machines import Machine

    started = {}

    def of_stack(stack):
        if stack not in started:
            started[stack] = Machine(stack)
        return started[stack]

    yield of_stack
    for each in started.values():
        each.close()
