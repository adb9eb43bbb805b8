"""The OpenEnv example, against a real server on loopback. .ci/env/openenv.sh builds the environment for this."""

import json
import os
import runpy
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from prime_megatron.data.prompt import Prompt
from prime_megatron.rollout.environments.interface import EnvironmentFailure
from prime_megatron.rollout.environments.own import OwnEnvironment
from prime_megatron.settings.rollout import RolloutConfig
from tests.toy import make_toy, read_metrics, train_toy

pytestmark = pytest.mark.openenv

EXAMPLES = Path(__file__).parents[2] / "examples"
CLIENT = f"{EXAMPLES}/openenv_client.py:OpenEnvSession"
SESSIONS = 16


@pytest.fixture(scope="module")
def server():
    import uvicorn

    app = runpy.run_path(str(EXAMPLES / "openenv_server.py"))["create_app"](SESSIONS)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=0.5, ws_ping_timeout=3))
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "OPENENV_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield server
        server.should_exit = True
        thread.join()


def assert_all_sessions_end(server):
    deadline = time.monotonic() + 60
    while server.server_state.connections:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_each_response_has_a_session_that_outlasts_a_slow_turn(server):
    with closing(OwnEnvironment(RolloutConfig(environment=CLIENT, environment_timeout_seconds=60))) as environment:
        seven, two, bad = (environment.open(Prompt([0], "", "", "", None, None, {"seed": n}), 0) for n in (7, 2, "x"))
        assert seven.step(["5"], False) == (['{"hint": "Higher."}'], -0.1)
        assert two.step(["5"], False) == (['{"hint": "Lower."}'], -0.1)
        time.sleep(4)  # the server drops a client that does not answer its pings
        assert seven.step(["5", "7"], False) == (None, 1.0)
        assert (seven.grade(["5", "7"]).acc, two.grade(["5"]).acc) == (1, 0)
        with pytest.raises(EnvironmentFailure, match="Server error"):
            bad.step(["5"], False)
    assert_all_sessions_end(server)


def test_a_run_trains_on_the_servers_rewards_with_more_responses_than_sessions(server, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": str(n)}], "extra_info": {"seed": n}} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train_toy(
        make_toy(tmp_path / "toy"),
        tmp_path / "run",
        f"data={{train_files: ['{tmp_path}/rows.jsonl'], val_files: [], max_response_length: 100}}",
        f"rollout={{environment: '{CLIENT}', max_turns: 3, n: 8, max_sequences: 8, environment_workers: 4}}",
        "rollout.environment_timeout_seconds=60",
        "algorithm.name=grpo",
        "reward.function=null",
        "credit.turns.source=turns",
        "run.total_steps=1",
    )
    record = read_metrics(tmp_path / "run")[-1]
    assert record["rollout/responses"] > SESSIONS and record["rollout/environment_failures"] == 0
    assert 0 < record["reward/acc"] < 1 and record["credit/turns/advantage_std"] > 0 and record["rollout/turn_reward"]
    assert_all_sessions_end(server)
