"""Reads the steps of an earlier run back from its `tracking.dump_rollouts` files, for `algorithm.warm_up_from`."""

import json
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from prime_megatron.config import Config
from prime_megatron.config.sources import create_sources
from prime_megatron.data.batch import Batch
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.groups import Group, build_batch
from prime_megatron.rollout.tokens import ResponseArrays
from prime_megatron.runs.rollouts import ROLLOUTS_FOLDER

KEY = "algorithm.warm_up_from"


def check_warm_up(config: Config, prompts: PromptStream, tokenizer: Tokenizer) -> None:
    """Refuse a warm-up that no source would learn from, or whose first step cannot be used."""
    if (run := config.algorithm.warm_up_from) is None:
        return
    if not any(model.training for each in create_sources(config) for model in each.source.models.values()):
        raise UserError(f"{KEY} is set, and no source of credit in this run has a model that learns.")
    stored_batch(stored_steps(run)[0], prompts, tokenizer, config)


def stored_steps(run: str) -> list[Path]:
    """Return the files of a run's training steps, in their order."""
    files = sorted(Path(run, ROLLOUTS_FOLDER, "train").glob("step_*"))
    if not files:
        raise UserError(f"{KEY}: {run} has no stored rollouts. Name a run that had tracking.dump_rollouts.")
    return files


def stored_batch(path: Path, prompts: PromptStream, tokenizer: Tokenizer, config: Config) -> Batch:
    """Return the groups that a stored step trained on. Their prompts and tokens must mean the same in this run."""
    try:
        kept = (row for row in _rows(path) if row["kept"])
        groups = [_group(path, list(rows), prompts, tokenizer) for _, rows in groupby(kept, itemgetter("position"))]
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{KEY}: {path} cannot be read as rollouts with their tokens: {error!r:.200}") from error
    if len({len(group.grades) for group in groups}) != 1:
        raise UserError(f"{KEY}: {path} is incomplete: it needs groups that were trained on, all of one size.")
    return build_batch(groups, 0, config.algorithm.overlong_buffer, config.data.max_response_length)


def _rows(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def _group(path: Path, rows: list[dict[str, Any]], prompts: PromptStream, tokenizer: Tokenizer) -> Group:
    first = rows[0]
    prompt = prompts.of_row(first["row"])
    if prompt is None or prompt.text != first["prompt"]:
        raise UserError(
            f"{KEY}: the prompt of row {first['row']} in {path} is not this run's, or is held out. Both runs need the "
            "same training data and the same settings for prompts."
        )
    if any(row.get("replies") for row in rows):
        raise UserError(f"{KEY}: {path} has an environment's replies, whose tokens are not stored.")
    if any(tokenizer.decode(row["token_ids"]) != row["response"] for row in rows):
        raise UserError(f"{KEY}: the responses in {path} were written with another tokenizer than this run's.")

    lengths, truncated = [len(row["token_ids"]) for row in rows], [row["truncated"] for row in rows]
    tokens = ResponseArrays(
        ids=np.concatenate([row["token_ids"] for row in rows], dtype=np.int32),
        log_probs=np.concatenate([row["log_probs"] for row in rows], dtype=np.float32),
        truncated=truncated,
        finished=[True] * len(rows),
        lengths_after={0: lengths},
    )
    grades = [Grade(row["score"], row["acc"], row["status"], row["error"]) for row in rows]
    return Group(first["position"], prompt, tokens, first["filter"], grades, lengths, truncated)
