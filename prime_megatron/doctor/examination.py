"""Runs checks on every rank, and prints one verdict for each."""

import platform
import textwrap
import traceback
from collections.abc import Callable
from datetime import timedelta
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT
from prime_megatron.errors import RunError, UserError
from prime_megatron.support.text import printable

Status = Literal["skipped", "ok", "warning", "FAILED"]
Gather = Callable[[Any], list[Any]]
_WORST_LAST: tuple[Status, ...] = ("skipped", "ok", "warning", "FAILED")
_ALWAYS_SHOWN = ("device", "network interfaces", "attention backend")
_WAIT_FOR_THE_OTHERS = timedelta(seconds=60)


class Finding(NamedTuple):
    status: Status
    detail: str


class Examination:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._found: dict[str, Finding] = {}
        self.connect()

    def connect(self) -> None:
        """Connect to the ranks of the default process group. Call it again whenever that has changed."""
        self.ranks = dist.get_world_size()
        # Apart from the groups that checks use, so that a verdict can never be taken for a part of a check.
        self._verdicts, self._objects = (dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) for _ in range(2))

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, over a group that only the checks use."""
        return self._gather(value, self._objects)

    def check(self, name: str, function: Callable[[], Finding]) -> bool:
        """Run a check that each rank makes alone. Returns whether no rank failed."""
        return self._report(name, self._attempt(name, function))

    def check_together(self, name: str, function: Callable[[], Finding]) -> bool:
        """Run a check with collectives in it. If one rank fails there alone, the others never come out of it."""
        verdict = self._attempt(name, function)
        arrival = dist.barrier(self._verdicts, async_op=True)
        try:
            arrival.wait(_WAIT_FOR_THE_OTHERS if verdict.status == "FAILED" else COLLECTIVE_TIMEOUT)
        except RuntimeError as error:
            raise RunError(
                f"{name}: the ranks did not all come to the end of this check, so no later one can run. "
                f"On rank {dist.get_rank()}: {verdict.detail}"
            ) from error
        return self._report(name, verdict)

    def conclude(self, packages: list[str]) -> None:
        """End with a block for bug reports: the versions, the machine, and whatever is not in order."""
        found, failed, warnings = self._found, self._named("FAILED"), self._named("warning")
        if not failed:
            self._say("No check failed." + (f" See the warnings for: {', '.join(warnings)}." if warnings else ""))
        versions = [f"{name} {found[name].detail}" for name in self._named("ok") if name in packages]
        lines = [", ".join(versions), f"{platform.platform()}, {self.ranks} rank(s)"]
        lines += [f"{name}: {found[name].detail}" for name in _ALWAYS_SHOWN if name in self._named("ok")]
        for (status, detail), names in groupby(failed + warnings, found.__getitem__):
            lines.append(f"{', '.join(names)} ({status}): {textwrap.shorten(detail, 300)}")
        lines.append(", ".join(f"{len(self._named(status))} {status}" for status in _WORST_LAST))
        self._say("\n".join(["", "For a bug report:", "```", *lines, "```"]))
        if failed:
            raise RunError(f"these checks failed: {', '.join(failed)}")

    def _named(self, status: Status) -> list[str]:
        return [name for name, verdict in self._found.items() if verdict.status == status]

    def _attempt(self, name: str, function: Callable[[], Finding]) -> Finding:
        self._heartbeat.beat(name)
        try:
            return function()
        except (UserError, RunError) as error:
            return Finding("FAILED", str(error))
        except Exception as error:  # noqa: BLE001 - whatever a broken component raises, the others are still examined
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Finding("FAILED", f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})")

    def _report(self, name: str, own: Finding) -> bool:
        verdicts = self._gather(own, self._verdicts)
        status, detail = max(verdicts, key=lambda verdict: _WORST_LAST.index(verdict.status))
        ranks = [str(rank) for rank, verdict in enumerate(verdicts) if verdict.status == status]
        if len(ranks) < self.ranks:
            detail = f"on rank {', '.join(ranks)}: {detail}"
        self._found[name] = Finding(status, detail)
        self._say(f"{status:8} {name:26} {detail}")
        return status != "FAILED"

    def _gather(self, value: Any, group: dist.ProcessGroup) -> list[Any]:
        values = [value] * self.ranks
        dist.all_gather_object(values, value, group=group)
        return values

    def _say(self, line: str) -> None:
        if dist.get_rank() == 0:
            print(printable(line), flush=True)
