"""The places at which the host would wait for the GPU."""

import sys
from collections import Counter
from pathlib import Path

from tests.gpu_paths.pretend.memory import DeviceError

inside_packs = Counter()
"""How often each line waited while one of Megatron's schedules was running packs."""
capturing = []
"""The CUDA graph that is being captured, if there is one."""

_LIBRARIES = ("/prime_megatron/", "/megatron/", "/transformer_engine/", "/fla/")


def host_waits(cause):
    if capturing:
        raise DeviceError(f"{cause} makes the host wait, which a CUDA graph cannot capture")
    frames, frame = [], sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    if any(frame.f_code.co_name.startswith("forward_backward_") for frame in frames):
        caller = next(frame for frame in frames if any(name in frame.f_code.co_filename for name in _LIBRARIES))
        inside_packs[f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno} {caller.f_code.co_name}: {cause}"] += 1
