"""The seccomp filter of both tiers: a list of what a Python program needs. Every other system call fails.

Nothing on the list starts a process, opens a socket, signals or inspects another process, makes a folder or a link,
or changes a file's owner, mode or times. libseccomp compiles it, and knows each architecture's call numbers.
"""

import ctypes
import errno
import fcntl
import os
import termios
from collections.abc import Iterator

_ALLOWED = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd
    brk mmap munmap mremap mprotect madvise mbind
    futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity getcpu exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer getitimer pause
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrlimit setrlimit
    getpid getppid gettid getuid geteuid getgid getegid uname sysinfo getrandom
"""
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000 | errno.ENOSYS  # on which glibc falls back from clone3, whose flags a filter cannot see, to clone
_MASKED_EQUAL = 7
_CLONE_THREAD = 0x10000
_ALL_BITS = 2**32 - 1


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def _rules(may_write: bool) -> Iterator[tuple[str, tuple[int, int, int] | None]]:
    """Yield the system calls to allow, each with an optional condition (argument, mask, value)."""
    for name in _ALLOWED.split():
        yield name, None
    yield "clone", (0, _CLONE_THREAD, _CLONE_THREAD)
    yield "prlimit64", (0, _ALL_BITS, 0)  # its own limits, which it can only lower
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO):
        yield "ioctl", (1, _ALL_BITS, request)
    for command in (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL):
        yield "fcntl", (1, _ALL_BITS, command)  # not F_SETOWN, which would signal other processes
    for name, flags in (("open", 1), ("openat", 2)):
        # O_TRUNC empties even a file that is opened for reading, and Landlock before Linux 6.2 allows that.
        yield name, (flags, os.O_ACCMODE | os.O_TRUNC | os.O_CREAT, os.O_RDONLY)
        if may_write:
            yield name, (flags, os.O_ACCMODE, os.O_WRONLY)
            yield name, (flags, os.O_ACCMODE, os.O_RDWR)
    if may_write:
        for name in ("unlink", "unlinkat", "rename", "renameat"):
            yield name, None


def compile_filter(may_write: bool) -> bytes:
    """Compile the filter. With `may_write`, mounts or Landlock decide where. Raises OSError without libseccomp."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(_FAIL)))
    if not context:
        raise OSError("libseccomp could not make a filter")
    try:
        for name, condition in _rules(may_write):
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number < 0:  # this architecture has no such call
                continue
            comparison = ctypes.byref(_Comparison(condition[0], _MASKED_EQUAL, *condition[1:])) if condition else None
            if library.seccomp_rule_add_array(context, ctypes.c_uint32(_ALLOW), number, bool(condition), comparison):
                raise OSError(f"libseccomp refused the rule for {name}")
        with open(os.memfd_create("filter"), "rb") as file:
            if library.seccomp_export_bpf(context, file.fileno()):
                raise OSError("libseccomp could not compile the filter")
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)
