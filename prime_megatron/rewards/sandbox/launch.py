"""The command line and the environment of a sandbox, and the few paths that it may read."""

import glob
import os
import shutil
import site
import sys
import sysconfig
from pathlib import Path

BUBBLEWRAP_SCRATCH = "/tmp/prime-megatron-scratch"  # it hides what is mounted below it, so it is no common name

_INSIDE = Path(__file__).resolve().parent / "inside"
_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv[1]); from inside.supervisor import main; del sys.path[-1]; main(sys.argv[2])"
)


def site_packages() -> list[str]:
    """Return the folders of installed packages. `.pth` files are not followed, since they lead to users' code."""
    return [os.path.realpath(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]


def _library_path() -> list[str]:
    """Return the library folders on LD_LIBRARY_PATH, which a Python from a cluster's module system needs."""
    folders = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    named = (folder for folder in folders if folder.is_absolute() and folder.name in ("lib", "lib64"))
    return [str(folder) for folder in named if glob.glob("*.so*", root_dir=folder)]


def readable_paths() -> list[str]:
    system = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"]
    python = [sys.executable, sysconfig.get_path("stdlib"), *(f"{sys.base_prefix}/{lib}" for lib in ("lib", "lib64"))]
    paths = [*system, *_library_path(), *map(os.path.realpath, python), *site_packages(), str(_INSIDE)]
    roots: list[str] = []
    for path in sorted(filter(os.path.exists, paths)):
        if not any(Path(path).is_relative_to(root) for root in roots):
            roots.append(path)
    return roots


def environment(scratch: str) -> dict[str, str]:
    return {
        "HOME": scratch,
        "TMPDIR": scratch,
        "LD_LIBRARY_PATH": ":".join(_library_path()),
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # a program that prints a set gets the same grade every time
        "PYTHONINTMAXSTRDIGITS": "0",
        # Thread pools and per-thread heaps reserve address space, which is what the memory limit counts.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }


def command(tier: str, setup: str) -> list[str]:
    python = [os.path.realpath(sys.executable), "-S", "-P", "-B", "-c", _BOOTSTRAP, str(_INSIDE.parent), setup]
    if tier != "bubblewrap":
        return python
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise FileNotFoundError("bwrap is not installed")
    return [
        *(bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        "--as-pid-1",  # bwrap's own init would be a process without the filter whose memory a program can open
        *(part for path in readable_paths() for part in ("--ro-bind", path, path)),
        *("--proc", "/proc", "--dev", "/dev", "--tmpfs", BUBBLEWRAP_SCRATCH),
        *("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/"),
        *python,
    ]
