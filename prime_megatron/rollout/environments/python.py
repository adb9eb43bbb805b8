"""The built-in Python tool: each call is a new process in the sandbox."""

from collections.abc import Sequence
from queue import LifoQueue

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tool_calls import Call, find_calls
from prime_megatron.errors import UserError
from prime_megatron.rewards.sandbox import Sandbox, choose_tier, describe_tier, open_sandbox
from prime_megatron.rewards.sandbox.runner import SandboxError
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.environments.interface import EnvironmentFailure, TurnResult
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.settings.rollout import RolloutConfig

MAX_CALLS_IN_A_TURN = 8


class PythonTool:
    """The `Environment` that runs a model's calls of Python, in a pool of sandboxes."""

    grades = False

    def __init__(self, rollout: RolloutConfig, reward: RewardConfig, code_blocks: bool, cores: int) -> None:
        try:
            self._tier = choose_tier(reward.sandbox)
        except UserError as error:
            raise UserError(f"rollout.environment=python runs code as code tasks do, and {error}") from error
        self._seconds, self._characters = rollout.environment_timeout_seconds, rollout.max_reply_characters
        self._limits = reward.model_copy(update={"sandbox": self._tier, "test_timeout_seconds": self._seconds})
        self.workers, self.code_blocks = rollout.environment_workers or max(2 * cores, 4), code_blocks
        self._idle: LifoQueue[Sandbox] = LifoQueue()
        for _ in range(self.workers):
            self._idle.put(open_sandbox(self._limits))

    def open(self, prompt: Prompt, seed: int) -> "_Calls":
        return _Calls(self, self.code_blocks and prompt.ability != "code")

    def describe(self) -> str:
        form = "fenced blocks" if self.code_blocks else "the chat template's tool calls"
        return f"Python, called with {form}; sandbox: {self._tier} ({describe_tier(self._tier)})"

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def run(self, call: Call) -> str:
        if call.problem:
            return call.problem
        sandbox = self._idle.get()
        try:
            if not sandbox.alive:
                sandbox = open_sandbox(self._limits)
            result = sandbox.run_cell(call.code)
        except (SandboxError, OSError) as error:
            raise EnvironmentFailure("error", f"{type(error).__name__}: {error}") from error
        finally:
            self._idle.put(sandbox)
        lines = [shortened(result.output.rstrip(), self._characters)]
        if result.timed_out:
            lines.append(f"TimeoutError: the program ran for more than {self._seconds:g} s.")
        elif not result.finished:
            lines.append("The program was stopped: it crashed, or passed a limit on memory, output or threads.")
        return "\n".join(filter(None, lines)) or "The program printed nothing."


class _Calls:
    """The `Episode` of the Python tool. It keeps nothing between calls."""

    def __init__(self, tool: PythonTool, code_blocks: bool) -> None:
        """`code_blocks` says whether fenced blocks are calls. They are not in a code problem, whose answer is one."""
        self._tool, self._code_blocks = tool, code_blocks

    def step(self, turns: Sequence[str], is_last: bool, in_thinking: bool = False) -> TurnResult:
        calls = [] if is_last else find_calls(turns[-1], self._code_blocks, in_thinking)
        if len(calls) > MAX_CALLS_IN_A_TURN:
            return TurnResult([f"A turn may have up to {MAX_CALLS_IN_A_TURN} calls, and this one has {len(calls)}."])
        return TurnResult(list(map(self._tool.run, calls)) or None)

    def grade(self, turns: Sequence[str]) -> Grade:
        raise TypeError("the Python tool leaves grading to the grader")

    def close(self) -> None:
        pass


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of text beyond `limit` characters, since a result or an error is usually printed last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[limit // 2 - limit :]}"
