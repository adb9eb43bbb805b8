"""How responses are graded."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from prime_megatron.settings.conditions import NO_CODE
from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import (
    CHANGES_THE_TASK,
    FIXED,
    FREE,
    GENERATING,
    NEW_MEASURE,
    REGENERATES,
    TRAIN,
    Unused,
)

NO_PENALTY = Unused(
    "algorithm.overlong_buffer.enable is false", lambda run: not run.config.algorithm.overlong_buffer.enable
)
NO_GRADER = Unused("the environment's grade() replaces the grader", lambda run: run.environment_grades, GENERATING)
NO_FUNCTION = Unused("there is no reward.function", lambda run: not run.config.reward.function)
BY_ACCURACY = Unused("the outcome is `acc`; see algorithm.outcome", lambda run: run.config.outcome == "acc", TRAIN)
# A reward function may call the code verifier.
NO_TESTS = Unused(NO_CODE.reason, lambda run: not run.has_code and not run.config.reward.function)
NO_PROGRAMS = Unused(NO_CODE.reason, lambda run: NO_TESTS.applies(run) and not run.config.rollout.has_python_tool)


class OverlongBufferConfig(Section):
    """DAPO's soft penalty for responses that come near the length limit."""

    USAGE = (TRAIN, FIXED)

    enable: bool = False
    """Add the penalty to each response's score."""
    len: Annotated[int, NO_PENALTY] = Field(default=4096, ge=1)
    """Tokens before `data.max_response_length` at which the penalty starts to grow from 0."""
    penalty_factor: Annotated[float, NO_PENALTY] = Field(default=1.0, ge=0)
    """Size of the penalty at the length limit."""


class RewardConfig(Section):
    """The outcome reward: the built-in math and code verifiers, or a function of your own."""

    USAGE = (GENERATING,)

    function: Annotated[str | None, or_own(), NO_GRADER, CHANGES_THE_TASK] = None
    """`file.py:name` or `module:name` of `compute_score(data_source, solution_str, ground_truth, extra_info=None)`,
    which replaces the built-in verifiers. It returns a number, or a dict with `score` and optionally `acc`.
    Every further number in the dict is a metric."""
    kwargs: Annotated[dict[str, JsonValue], NO_GRADER, NO_FUNCTION, CHANGES_THE_TASK] = Field(default={})
    """Further keyword arguments for `function`."""
    wrong_score: Annotated[float, BY_ACCURACY, REGENERATES] = Field(default=0.0, lt=1)
    """Score of a wrong answer under the built-in verifiers, and of a failed grading. A right answer scores 1."""
    math_answer: Annotated[Literal["marked", "last_number"], NO_GRADER, NEW_MEASURE] = "marked"
    r"""`marked` takes the last `\boxed{}`, `Answer:` line or `####`. `last_number` takes the last number of a response
    that ended by itself, so a truncated one is wrong."""
    workers: Annotated[int | None, NO_GRADER, FREE] = Field(default=None, ge=1, le=1024)
    """Grading processes for each rank. By default the job's cores are shared out over the ranks of a node."""

    math_timeout_seconds: Annotated[float, NO_GRADER, FREE] = Field(default=4.0, gt=0, le=3600)
    """Time limit for comparing one math answer."""
    function_timeout_seconds: Annotated[float, NO_GRADER, NO_FUNCTION, FREE] = Field(default=120.0, gt=0, le=86400)
    """Time limit for one call of `reward.function`."""
    test_timeout_seconds: Annotated[float, NO_GRADER, NO_TESTS, FREE] = Field(default=4.0, gt=0, le=3600)
    """Time limit for one stdin/stdout or call-based test of a program."""
    script_timeout_seconds: Annotated[float, NO_GRADER, NO_TESTS, FREE] = Field(default=10.0, gt=0, le=3600)
    """Time limit for a program's whole assert script."""
    code_timeout_seconds: Annotated[float, NO_GRADER, NO_TESTS, FREE] = Field(default=60.0, gt=0, le=86400)
    """Time after which no more of a program's tests are started. Those left count as failed."""

    all_or_nothing: Annotated[bool, NO_GRADER, NO_TESTS, CHANGES_THE_TASK] = False
    """A program's `acc` is 1 if it passes every test and 0 otherwise, in place of its pass rate."""
    max_tests: Annotated[int | None, NO_GRADER, NO_TESTS, NEW_MEASURE] = Field(default=None, ge=1)
    """Run only the first so many tests of a problem. By default all are run."""
    sandbox: Annotated[Literal["auto", "bubblewrap", "seccomp", "none"], NO_PROGRAMS, FREE] = "auto"
    """Isolation of generated code. `auto` takes bubblewrap, else seccomp with Landlock, and refuses to run code if
    neither works. `seccomp` accepts that generated code reads your files where the kernel has no Landlock. `none`
    accepts that it runs with your files and your network."""
    memory_limit_mb: Annotated[int, NO_PROGRAMS, FREE] = Field(default=1024, ge=128, le=2**20)
    """Address space of a generated program."""
    output_limit_mb: Annotated[int, NO_PROGRAMS, FREE] = Field(default=16, ge=1, le=1024)
    """Most that a generated program may print in one test, and most that it may keep in its scratch folder."""
    max_threads: Annotated[int, NO_PROGRAMS, FREE] = Field(default=64, ge=1, le=4096)
    """Threads that a generated program may have. In a sandbox it cannot start other processes."""
