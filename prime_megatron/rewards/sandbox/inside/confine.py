"""What a process gives up, for good, before it runs generated code."""

import ctypes
import os
import resource
import signal
import struct

from .protocol import Setup

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 36, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION = 0x20080522

# Landlock's calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_FILE, _MAKE_FILE = 1 << 1, 1 << 2, 1 << 3, 1 << 5, 1 << 8
_EVERY_RIGHT = (1 << 13) - 1  # of Landlock's first version; the seccomp filter covers those added since

_STACK_BYTES = 120 * 2**20  # for deep recursion; the kernel leaves at least 128 MiB free below the stack
_OPEN_FILES = 64


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, first: int, second: int = 0) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))), f"prctl {option}")


def _syscall(*arguments: int | bytes | None) -> int:
    return _libc.syscall(*(ctypes.c_long(item) if isinstance(item, int) else item for item in arguments))


def landlock_version() -> int:
    """Return the kernel's Landlock version, or 0 if it has none."""
    return max(0, _syscall(_CREATE_RULESET, None, 0, 1))


def _landlock_ruleset(readable: list[str], scratch: str) -> int:
    ruleset = _checked(_syscall(_CREATE_RULESET, struct.pack("Q", _EVERY_RIGHT), 8, 0), "Landlock")
    rights = {path: _READ_FILE | (_READ_DIR if os.path.isdir(path) else 0) for path in readable}
    rights |= {"/dev/null": _READ_FILE | _WRITE_FILE, "/dev/urandom": _READ_FILE}
    rights[scratch] = _READ_FILE | _READ_DIR | _WRITE_FILE | _MAKE_FILE | _REMOVE_FILE
    for path, allowed in rights.items():
        file = os.open(path, os.O_PATH)
        _checked(_syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, file), 0), f"Landlock on {path}")
        os.close(file)
    return ruleset


class Confinement:
    """The limits and filters of a sandbox, which the supervisor prepares once and each of its children enters."""

    def __init__(self, setup: Setup) -> None:
        readable = setup["readable"]
        self._ruleset = None if readable is None else _landlock_ruleset(readable, setup["scratch"])
        self._filter = bytes.fromhex(setup["seccomp"])
        self._limits = {
            resource.RLIMIT_AS: setup["memory_bytes"],
            resource.RLIMIT_FSIZE: setup["output_bytes"] + 1,  # the extra byte shows that the limit was passed
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        _prctl(_PR_SET_DUMPABLE, 0)  # inherited: no process in here can open another's memory or files through /proc
        if self._filter:  # even root then cannot raise a limit, or get round the line above
            _checked(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)), "capset")

    def enter(self) -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for kind, limit in self._limits.items():
            limit = _within_hard_limit(kind, limit)
            resource.setrlimit(kind, (limit, limit))
        # Programs often raise this one themselves, and the memory limit covers it.
        stack = resource.RLIMIT_STACK
        resource.setrlimit(stack, (_within_hard_limit(stack, _STACK_BYTES), resource.getrlimit(stack)[1]))
        if self._ruleset is not None:
            _checked(_syscall(_RESTRICT_SELF, self._ruleset, 0), "Landlock")
        if self._filter:
            instructions = ctypes.create_string_buffer(self._filter, len(self._filter))
            program = ctypes.create_string_buffer(
                struct.pack("HP", len(self._filter) // 8, ctypes.addressof(instructions))
            )
            _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _within_hard_limit(kind: int, limit: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return limit if hard == resource.RLIM_INFINITY else min(limit, hard)
