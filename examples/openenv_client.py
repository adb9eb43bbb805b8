"""An OpenEnv server as the environment. Each response has a session of its own. Needs `pip install openenv`.

    python examples/openenv_server.py 8000 &
    export OPENENV_URL=http://127.0.0.1:8000
    prime-megatron train my.yaml rollout.environment=examples/openenv_client.py:OpenEnvSession

A row holds the prompt and a `seed`, which chooses the server's problem. It needs no answer:

    {"prompt": [{"role": "user", "content": "Guess my digit."}], "extra_info": {"seed": 7}}

The model sees the row's prompt, and not what `reset` returns. The server must allow as many sessions at once as there
are responses under way: `rollout.max_sequences` for each engine, and `rollout.environment_workers` more that are
closing. For another server, change the action, the reply and what counts as success.
"""

import json
import os
from typing import Any

from openenv import GenericEnvClient

URL = os.environ["OPENENV_URL"]


class OpenEnvSession:
    def __init__(self, extra_info: dict[str, Any]) -> None:
        self.client, self.seed = GenericEnvClient(base_url=URL), extra_info["seed"]
        self.has_begun = self.has_won = False

    async def step(self, text: str) -> dict[str, Any]:
        if not self.has_begun:
            await self.client.reset(seed=self.seed)
            self.has_begun = True
        result = await self.client.step({"message": text})
        self.has_won = result.done and (result.reward or 0) > 0
        shown = {key: value for key, value in result.observation.items() if key != "metadata"}
        return {"reply": None if result.done else json.dumps(shown), "reward": result.reward}

    def grade(self) -> float:
        return float(self.has_won)

    async def close(self) -> None:
        await self.client.close()
