"""The built-in verifiers, each shown a right and a wrong response, and the environment that may replace them."""

from typing import Any

from prime_megatron.data.environment_class import environment_traits
from prime_megatron.data.prompt import Prompt
from prime_megatron.doctor.examination import Finding
from prime_megatron.errors import RunError
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.sandbox import sandbox_report
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.settings.rollout import RolloutConfig


def math_verifier() -> Finding:
    _tell_apart("math", r"\frac{\sqrt{2}}{2}", right=r"\boxed{\frac{1}{\sqrt{2}}}", wrong=r"\boxed{\sqrt{2}}")
    return Finding("ok", "accepts an equivalent answer, and refuses a wrong one")


def code_sandbox() -> Finding:
    tier, guards = sandbox_report()
    if tier == "none":
        return Finding("warning", guards)  # math tasks need none
    program = "```python\nprint(int(input()) {})\n```"
    _tell_apart("code", {"inputs": ["3\n"], "outputs": ["6\n"]}, program.format("* 2"), program.format("+ 2"))
    return Finding("ok", f"{tier}: {guards}")


def environment_class(rollout: RolloutConfig) -> Finding:
    """Import the user's environment. No instance is made, since that needs a real row and may have side effects."""
    grader = (
        "its grade() gives the outcome, so rows need no answer"
        if environment_traits(rollout).grades
        else "it has no grade(), so the grader reads the last turn"
    )
    return Finding("ok", f"{rollout.environment} loads; {grader}")


def _tell_apart(ability: str, ground_truth: Any, right: str, wrong: str) -> None:
    prompt = Prompt([], "", "", "doctor", ground_truth, ability, {})
    # Every rank of a node does this at once, so the limits are far above the usual ones.
    config = RewardConfig(workers=1, math_timeout_seconds=60, test_timeout_seconds=60)
    with Grader(config, needs_code=ability == "code") as grader:
        for response, acc in ((right, 1), (wrong, 0)):
            grade = grader.submit(prompt, response, truncated=False).result()
            if (grade.status, grade.acc) != ("graded", acc):
                raise RunError(f"{response!r} should have the accuracy {acc}, but was given {grade}")
