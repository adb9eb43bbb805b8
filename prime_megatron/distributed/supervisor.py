"""Runs a command on one rank so that the job never hangs: any rank's failure or stall ends all of them."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import psutil

from prime_megatron.distributed import stopping
from prime_megatron.distributed.caches import use_local_caches
from prime_megatron.distributed.failure import FAILURE_KEY, LAUNCHER_PID, Failure, tell_launcher
from prime_megatron.distributed.heartbeat import START_UP

if TYPE_CHECKING:
    from torch.distributed import Store

POLL_SECONDS = 0.25
# Ranks that import or compile on a cold shared disk are minutes apart, however short the run's steps are.
MIN_START_UP_MINUTES = 10


class Supervisor:
    def __init__(self, stall_minutes: float) -> None:
        self._stall_minutes = stall_minutes
        self._rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
        self._given = stopping.Supervision()
        self._store: Store | None = None
        self._ending = threading.Lock()
        self._done = threading.Event()

    def run(self, command: Callable[[stopping.Supervision], None]) -> None:
        heartbeat, signals = self._given.heartbeat, stopping.listen()
        _in_background(self._watch_signals, signals)
        _in_background(self._watch_progress)
        watcher = None
        try:
            use_local_caches()
            from prime_megatron.distributed import world

            opened = world.open_store()
            if self._rank:
                # A connection of its own, which no collective can block.
                self._store = opened[0].clone()  # type: ignore[attr-defined]
                watcher = _in_background(self._watch_others, self._store)
            heartbeat.beat()
            world.join_world(opened)
            heartbeat.pause()
            command(self._given)
            self._done.set()
            if watcher:  # a thread that is inside torch when the interpreter shuts down aborts the process
                watcher.join()
            world.leave_world()
        except BaseException as error:  # noqa: BLE001 - the process's last word, and the other ranks have to hear it
            self._fail(Failure.explain(error, self._rank, heartbeat.phase))
        self._ending.acquire()

    def _watch_signals(self, signals: int) -> None:
        while number := os.read(signals, 1)[0]:
            if self._store:  # torchrun answers another rank's failure with SIGTERM, which is then no request to save
                _in_background(self._follow_failure, self._store).join(1)
            if number in stopping.SIGNALS and not self._ending.locked():
                self._given.stop.on_signal(number)

    def _watch_progress(self) -> None:
        """End a stalled or orphaned rank. This counts its own wake-ups, so a suspended job has not stalled."""
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        parent = int(os.environ.get(LAUNCHER_PID, os.getppid()))
        heartbeat = self._given.heartbeat
        seen, idle = heartbeat.beats, 0.0
        while True:
            time.sleep(POLL_SECONDS)
            if under_torchrun and os.getppid() != parent:
                stopping.exit_now(1)
            seen, idle = heartbeat.beats, idle + POLL_SECONDS if 0 < seen == heartbeat.beats else 0.0
            minutes = max(self._stall_minutes, MIN_START_UP_MINUTES if heartbeat.phase == START_UP else 0)
            if idle > 60 * minutes:
                message = (
                    f"Error: no progress for {minutes:g} minutes (run.stall_timeout_minutes) during the "
                    f"{heartbeat.phase} phase: a rank has stalled. The same command continues from the last checkpoint."
                )
                self._fail(Failure(1, message))

    def _watch_others(self, store: "Store") -> None:
        while not self._done.wait(POLL_SECONDS):
            self._follow_failure(store)

    def _follow_failure(self, store: "Store") -> None:
        try:
            if not store.check([FAILURE_KEY]):
                return
            failure = Failure(*json.loads(store.get(FAILURE_KEY))[:2])
        except RuntimeError:
            failure = Failure(1, "Error: lost the connection to the job's first node.")
        self._ending.acquire()
        self._exit(failure, speak=False)

    def _fail(self, own: Failure) -> NoReturn:
        """Publish this rank's failure, and exit with the job's first one. Later ones are only its echoes."""
        self._ending.acquire()
        mine = json.dumps([own.status, own.message, self._rank])
        first = [mine]
        if store := self._store:
            _in_background(lambda: first.append(store.compare_set(FAILURE_KEY, "", mine).decode())).join(5)
        self._exit(Failure(*json.loads(first[-1])[:2]), speak=first[-1] == mine)

    def _exit(self, failure: Failure, speak: bool) -> NoReturn:
        delivered = tell_launcher(failure)
        if self._rank and "TORCHELASTIC_RUN_ID" in os.environ:
            _kill_suspended_ranks()
        stopping.exit_now(failure.status, failure.message if speak and not delivered else None)


def _kill_suspended_ranks() -> None:
    """Kill this node's suspended ranks. They cannot hear of the failure, and torchrun would wait for them."""
    with suppress(psutil.Error):
        for rank in psutil.Process(os.getppid()).children():
            if rank.status() == psutil.STATUS_STOPPED and rank.cmdline() == psutil.Process().cmdline():
                rank.kill()


def _in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
