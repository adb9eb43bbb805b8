"""Where compiled kernels are cached: on the node, in a folder for each local rank.

The libraries' default, the home folder, is often shared and sometimes read-only. vLLM also files what it compiled for
one GPU under the global rank, which has another GPU once the GPUs per node change.
"""

import os
import socket
import tempfile
from pathlib import Path

from prime_megatron.errors import UserError

CACHE_VARIABLES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "VLLM_CACHE_ROOT": "vllm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


def use_local_caches() -> None:
    """Set the cache variables that the user has not set. Call this before importing the libraries that read them."""
    unset = {name: folder for name, folder in CACHE_VARIABLES.items() if not os.environ.get(name)}
    if os.environ.get("TRITON_HOME"):  # Triton's cache follows it
        unset.pop("TRITON_CACHE_DIR", None)
    if not unset:
        return
    root = Path(tempfile.gettempdir(), f"prime-megatron-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():  # code is loaded from it
        raise UserError(f"{root} on {socket.gethostname()} belongs to another user; set TMPDIR to a folder of yours")
    # With the host's name, since TMPDIR can be shared too.
    own = root / f"{socket.gethostname()}-rank{os.environ.get('LOCAL_RANK', 0)}"
    os.environ.update({name: str(own / folder) for name, folder in unset.items()})
