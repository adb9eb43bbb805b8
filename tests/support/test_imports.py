import os
import subprocess
import sys

from tests.ranks import ROOT

SCRIPT = """
import gc, importlib
from prime_megatron.support.imports import large_imports
importlib.import_module("own").note("written")
with large_imports():
    assert not gc.isenabled()
assert gc.isenabled() and gc.get_freeze_count()
"""


def test_a_file_that_a_users_module_leaves_open_is_flushed_at_exit(tmp_path):
    (tmp_path / "own.py").write_text("log = open('log', 'w')\ndef note(text): log.write(text)\n")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert (tmp_path / "log").read_text() == "written"
