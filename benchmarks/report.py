"""Size of the report of a 10,000-step run with 20,000-token samples, and the CPU time to write it and to open it.

Run `python -m benchmarks.report` in a clone, with chromium on PATH.
"""

import tempfile
import time
from pathlib import Path

from prime_megatron.runs.report import write_report
from tests.runs.browser import CHROMIUM, Browser
from tests.runs.folders import write_long_run


def main() -> None:
    if not CHROMIUM:
        raise SystemExit("This benchmark needs chromium on PATH.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        run = write_long_run(Path(scratch) / "run", responses=16, saves=1000)
        page = run / "report.html"
        start = time.process_time()
        write_report([run], page)
        print(f"{page.stat().st_size / 1e6:.1f} MB, written in {time.process_time() - start:.1f} s of CPU")
        browser = Browser(Path(scratch) / "profile")
        try:
            browser.evaluate("new Promise(done => setTimeout(done, 5000))")  # until its own start-up is over
            start = browser.cpu_seconds()
            browser.open(page)
            browser.settle()
            print(f"opened and drawn in {browser.cpu_seconds() - start:.1f} s of CPU, over all of Chromium's processes")
        finally:
            browser.close()


if __name__ == "__main__":
    main()
