"""Time and memory from naming a large file to holding a step's rows, on the first start and on later ones.

    python -m benchmarks.large_dataset [--rows 1800000] [--test-gigabytes 2] [--only NAME ...]

Every prompt is distinct, which is the slow case. Each load runs in a fresh process. Memory is its peak resident
size, mapped pages included, above that of the imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prime_megatron.data.dataset import Dataset
from prime_megatron.settings.data import DataConfig

FILLER = "Find the remainder when the number of ordered triples with this property is divided by one thousand. " * 4


def verl_row(index: int, ability: str, truth: str) -> dict[str, Any]:
    return {
        "data_source": ability,
        "prompt": [{"role": "user", "content": f"Problem {index}. {FILLER}"}],
        "ability": ability,
        "reward_model": {"ground_truth": truth, "style": "rule"},
        "extra_info": {"index": f"{index:036}"},
    }


def math_rows(count: int) -> Iterator[dict[str, Any]]:
    return (verl_row(index, "math", str(index % 1000)) for index in range(count))


def code_rows(gigabytes: float) -> Iterator[dict[str, Any]]:
    """About 200 kB of tests a problem."""
    numbers = " ".join(map(str, range(1000)))
    for index in range(int(gigabytes * 5000)):
        tests = {"inputs": [f"{index}\n{numbers}\n"] * 50, "outputs": [f"{index}\n"] * 50}
        yield verl_row(index, "code", json.dumps(tests))


def write(file: Path, rows: Iterable[dict[str, Any]], group_rows: int) -> None:
    if file.suffix == ".jsonl":
        with file.open("w") as out:
            out.writelines(json.dumps(row) + "\n" for row in rows)
        return
    rows = iter(rows)
    with pq.ParquetWriter(file, pa.Table.from_pylist([verl_row(0, "", "")]).schema) as writer:
        while group := list(islice(rows, group_rows)):
            writer.write_table(pa.Table.from_pylist(group))


def resident_megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1000


def measure(file: Path) -> str:
    before, wall, cpu = resident_megabytes("VmRSS"), time.perf_counter(), time.process_time()
    dataset = Dataset.load([str(file)], DataConfig())
    dataset.notes()
    for index in random.Random(0).choices(range(len(dataset)), k=1024):
        dataset.problem(index)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{len(dataset):>9,} rows {wall:5.1f} s ({cpu:4.1f} s of CPU) {resident_megabytes('VmHWM') - before:5.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_800_000)
    parser.add_argument("--test-gigabytes", type=float, default=2)
    parser.add_argument("--only", nargs="+", choices=["math.parquet", "math.jsonl", "code.parquet"])
    options = parser.parse_args()
    cases = {
        "math.parquet": (math_rows(options.rows), 200_000),
        "math.jsonl": (math_rows(options.rows), 0),
        "code.parquet": (code_rows(options.test_gigabytes), 2000),
    }
    for name in options.only or cases:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PRIME_MEGATRON_CACHE"] = folder
            file = Path(folder) / name
            write(file, *cases[name])
            for start in ("first", "later"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    print(f"{name:<13} {start} start: {fresh.submit(measure, file).result()}", flush=True)


if __name__ == "__main__":
    main()
