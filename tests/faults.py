"""Makes something happen to a real run when it enters a phase. Imports nothing heavy, so any process can load it."""

import json
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

from prime_megatron.distributed import stopping
from prime_megatron.distributed.heartbeat import Heartbeat

VARIABLE = "PRIME_MEGATRON_TEST_FAULTS"
AT_ONCE = "before the command"
_noticed = []


def fault(phase, entry, action, argument=None, rank=0):
    """On `rank`, call `action(argument)` when it enters `phase` for the `entry`th time (None: every time)."""
    return [phase, entry, action.__name__, argument if isinstance(argument, int) else str(argument), rank]


def install():
    faults, entries, beat = json.loads(os.environ.get(VARIABLE, "[]")), Counter(), Heartbeat.beat

    def beat_then_act(heartbeat, new_phase=None):
        beat(heartbeat, new_phase)
        entries[new_phase] += 1
        for phase, entry, action, argument, rank in faults:
            if phase == new_phase and entry in (None, entries[phase]) and rank == int(os.environ.get("RANK", 0)):
                globals()[action](argument)

    def note_signal(requests, number):
        on_signal(requests, number)
        _noticed.append(number)

    on_signal, stopping.StopRequests.on_signal = stopping.StopRequests.on_signal, note_signal
    Heartbeat.beat = beat_then_act
    for phase, _, action, argument, rank in faults:
        if phase == AT_ONCE and rank == int(os.environ.get("RANK", 0)):
            globals()[action](argument)


def send(number):
    """Signal this process, and wait until it has noticed."""
    os.kill(os.getpid(), number)
    while number in stopping.SIGNALS and not _noticed:
        time.sleep(0.01)


def hold(path):
    """Create the file, and wait until a signal has come and the file is gone."""
    Path(path).touch()
    while Path(path).exists() or not _noticed:
        time.sleep(0.01)


def touch(path):
    Path(path).touch()


def set_variable(setting):
    name, value = setting.split("=")
    os.environ[name] = value


def change_folder(path):
    os.chdir(path)


def take_a_gpu(_):
    import torch

    from prime_megatron.distributed import world

    world.choose_device = lambda: torch.device("cuda")


def take_bfloat16(_):
    import torch

    from prime_megatron.backend import startup

    startup.choose_dtype = lambda *_: torch.bfloat16


def note_environment(path):
    Path(path).write_text(json.dumps(dict(os.environ)))


def crash(message):
    raise ZeroDivisionError(message)


def break_pipe(_):
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)


def exhaust_memory(_):
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def limit_file_size(size):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def fill_disk(folder):
    """Leave room for a part of a checkpoint."""
    space = os.statvfs(folder)
    assert space.f_blocks * space.f_frsize < 2**26, "only for the small file system of a test"
    (Path(folder) / "filler").write_bytes(bytes(space.f_bavail * space.f_frsize - 200_000))


def slow_writer(path):
    """From now on a background save waits, after each tensor folder, until this file exists."""
    from prime_megatron.trainer import checkpointer

    write = checkpointer.write_blocks

    def write_and_wait(*arguments):
        write(*arguments)
        if threading.current_thread() is not threading.main_thread():
            wait_for(path)

    checkpointer.write_blocks = write_and_wait


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)


def touch_soon(path):
    threading.Timer(0.5, touch, [path]).start()


def die_before(name):
    """SIGKILL this process when it is about to rename something to this name."""
    rename = Path.rename

    def rename_or_die(path, target):
        if Path(target).name == name:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    Path.rename = rename_or_die


def print_to(path):
    os.dup2(os.open(path, os.O_WRONLY), 1)


def spoil_gradient(_):
    """Put a NaN into this rank's next gradient."""
    from prime_megatron.backend.learner import Learner

    step = Learner.step

    def spoiled_step(learner, *arguments, **options):
        Learner.step = step
        for buffer in learner.gradient_buffers:
            buffer.fill_(float("nan"))
        return step(learner, *arguments, **options)

    Learner.step = spoiled_step


def note_resources(path):
    import psutil

    process = psutil.Process()
    family = [process, *process.children(recursive=True)]
    counts = {
        "resident_mb": sum(each.memory_info().rss for each in family) / 1e6,
        "descriptors": sum(each.num_fds() for each in family),
        "threads": sum(each.num_threads() for each in family),
        "processes": len(family),
    }
    with open(path, "a") as file:
        file.write(json.dumps(counts) + "\n")
