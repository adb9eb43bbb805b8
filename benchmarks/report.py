"""Size, writing time and opening time of the report of a 10,000-step run with 20,000-token samples.

Run `python -m benchmarks.report` in a clone, with chromium on PATH.
"""

import tempfile
import time
from pathlib import Path

from prime_megatron.runs.report import write_report
from tests.runs.browser import CHROMIUM, Browser
from tests.runs.folders import write_long_run

TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def main() -> None:
    if not CHROMIUM:
        raise SystemExit("This benchmark needs chromium on PATH.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        run = write_long_run(Path(scratch) / "run", responses=16, saves=1000)
        page = run / "report.html"
        start, cpu_start = time.perf_counter(), time.process_time()
        write_report([run], page)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        print(f"{page.stat().st_size / 1e6:.1f} MB, written in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU)")
        browser = Browser(Path(scratch) / "profile")
        try:
            start = time.perf_counter()
            browser.open(page)
            browser.evaluate(TWO_FRAMES)
            print(f"opened and drawn in {time.perf_counter() - start:.1f} s")
        finally:
            browser.close()


if __name__ == "__main__":
    main()
