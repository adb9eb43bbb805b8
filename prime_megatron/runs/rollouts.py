"""`tracking.dump_rollouts`: every graded response, in `rollouts/train/` and `rollouts/val/`, a file for each step."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prime_megatron.errors import writing
from prime_megatron.support.files import replacing

ROLLOUTS_FOLDER = "rollouts"
# Their shape differs from row to row, so parquet holds them as JSON text.
_NESTED = ("extra_info", "components")

Rows = list[dict[str, Any]]


@contextmanager
def open_dump(
    run_dir: Path, split: str, step: int, kind: str, sources: Sequence[str] = ()
) -> Iterator[Callable[[Rows], object]]:
    """Yield a function that appends rows. The file appears when it is whole. `sources` are the names in `credit`."""
    path = run_dir / ROLLOUTS_FOLDER / split / f"step_{step:06d}.{kind}"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            if kind == "jsonl":
                with partial.open("w", encoding="ascii") as file:
                    yield lambda rows: file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
                return
            import pyarrow as pa
            import pyarrow.parquet as pq

            text, number, count = pa.string(), pa.float64(), pa.int64()
            columns = dict.fromkeys(("step", "row", "position", "sample", "tokens"), count)
            columns |= dict.fromkeys(("data_source", "prompt", "response", "status", "error", "answer", "filter"), text)
            columns |= {"score": number, "acc": number, "truncated": pa.bool_(), "kept": pa.bool_()}
            columns |= dict.fromkeys(("turns", "replies"), pa.list_(text))
            columns["turn_rewards"] = pa.list_(number)
            per_token = pa.list_(pa.float32())
            columns |= dict.fromkeys(("log_probs", "advantages", "process_rewards"), per_token)
            columns["token_ids"] = pa.list_(pa.int32())
            if sources:  # parquet has no empty struct
                columns["credit"] = pa.struct(dict.fromkeys(sources, per_token))
            schema = pa.schema(columns | dict.fromkeys(_NESTED, text) | {"step_scores": pa.list_(number)})
            with pq.ParquetWriter(partial, schema) as writer:
                yield lambda rows: writer.write_table(pa.Table.from_pylist(list(map(_flattened, rows)), schema))


def drop_rollouts_after(run_dir: Path, step: int) -> None:
    for path in (run_dir / ROLLOUTS_FOLDER).glob("*/*step_*"):
        name = re.fullmatch(r"(\.)?step_(\d+)\.(jsonl|parquet)(\.\w+\.partial)?", path.name)
        if name and (name[1] or int(name[2]) > step):
            with writing(path):
                path.unlink()


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    return row | {key: json.dumps(row[key], default=str) for key in _NESTED}
