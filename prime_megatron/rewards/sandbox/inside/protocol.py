"""What the grader and the sandbox agree on.

The grader sends a time limit with three open files for each process to start: its job, its input and its output. The
supervisor answers with the exit status of the first process, once all of them are dead.
"""

from typing import TypedDict

FILES_PER_PROCESS = 3

SCRIPT_ENDED = 73
"""Exit status of a test script's process after its last statement. Generated code never runs in that process."""
SCRIPT_UNUSABLE = 74


class Setup(TypedDict):
    scratch: str
    make_scratch: bool
    site_packages: list[str]
    readable: list[str] | None
    """The paths that Landlock lets a program read, or None to do without Landlock."""
    seccomp: str
    """The seccomp filter as a BPF program in hexadecimal, or empty to do without one."""
    memory_bytes: int
    output_bytes: int
    threads: int
