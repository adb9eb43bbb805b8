"""Which isolation works on this machine, found by running a program in it."""

from functools import cache
from typing import TYPE_CHECKING

from prime_megatron.errors import UserError
from prime_megatron.rewards.sandbox.inside.confine import landlock_version
from prime_megatron.rewards.sandbox.runner import Limits, Sandbox, SandboxError

if TYPE_CHECKING:
    from prime_megatron.settings.reward import RewardConfig

_TIERS = ("bubblewrap", "seccomp")
_PROBE_LIMITS = Limits(test_seconds=60, script_seconds=60, memory_bytes=2**30, output_bytes=2**20, threads=4)
_PROBE = """
import _socket
try:
    _socket.socket()
except OSError:
    print("confined")
"""


@cache
def why_unavailable(tier: str) -> str | None:
    try:
        with Sandbox(tier, _PROBE_LIMITS) as sandbox:
            outcome = sandbox.run_program(_PROBE, "")
    except SandboxError as error:
        return str(error)
    return None if outcome.output == "confined\n" else "a trial program failed, or was not confined"


def choose_tier(wanted: str) -> str:
    """Return the tier that `reward.sandbox` means here. `auto` takes only one that hides the user's files."""
    if wanted == "none":
        return wanted
    candidates = _TIERS if wanted == "auto" else (wanted,)
    for tier in candidates:
        if why_unavailable(tier) is not None:
            continue
        if wanted == "auto" and tier == "seccomp" and not landlock_version():
            raise UserError(
                "code tasks need a sandbox that hides your files, and none works here (bubblewrap: "
                f"{why_unavailable('bubblewrap')}; seccomp: this kernel has no Landlock). Install bubblewrap and allow "
                "user namespaces, or use Linux 5.13 or later with Landlock on. Or set reward.sandbox=seccomp to accept "
                "that generated code can read all your files, and print them into the run's samples"
            )
        return tier
    reasons = "; ".join(f"{tier}: {why_unavailable(tier)}" for tier in candidates)
    raise UserError(
        f"code tasks need a sandbox, and none works here ({reasons}). Install bubblewrap and libseccomp, or set "
        "reward.sandbox=none to accept that generated code runs with your files and your network"
    )


def open_sandbox(config: "RewardConfig") -> Sandbox:
    limits = Limits(
        config.test_timeout_seconds,
        config.script_timeout_seconds,
        config.memory_limit_mb * 2**20,
        config.output_limit_mb * 2**20,
        config.max_threads,
    )
    return Sandbox(choose_tier("auto") if config.sandbox == "auto" else config.sandbox, limits)


def describe_tier(tier: str) -> str:
    limits = "limits on time, memory and output"
    if tier == "none":
        return f"NO isolation: programs can use your files and your network; only {limits}"
    if tier == "bubblewrap":
        files = "sees only Python and system libraries, writes only to a scratch folder"
    elif landlock_version():
        files = "with Landlock: reads only Python and system libraries, writes only to a scratch folder"
    else:
        files = "writes no files, but CAN READ your files, as this kernel has no Landlock"
    return f"{files}; no network, no other processes, an empty environment; {limits}"


def sandbox_report() -> tuple[str, str]:
    """Return the tier that `reward.sandbox: auto` gives here and what it guards, or `none` and why."""
    try:
        tier = choose_tier("auto")
    except UserError as error:
        return "none", str(error)
    return tier, describe_tier(tier)
