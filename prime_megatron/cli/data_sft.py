"""`data --sft`: each row's prompt, and the spans of text that `sft` trains on."""

from collections.abc import Sequence
from typing import Any

from prime_megatron.config.data import DataConfig
from prime_megatron.config.rollout import RolloutConfig
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.examples import Example, ExampleEncoder
from prime_megatron.data.stream import overlong_note, permutation
from prime_megatron.data.tokenizer import Tokenizer

_SHOWN_ROWS = 3
_MEASURED_ROWS = 500


def describe_demonstrations(
    files: Sequence[str], data: DataConfig, rollout: RolloutConfig, tokenizer: Tokenizer
) -> tuple[dict[str, Any], list[str]]:
    """Return the summary that `--json` prints, and the lines that are printed above the rows without it."""
    data = data.model_copy(update={"train_files": list(files)})
    rows, encoder = Demonstrations(files, data), ExampleEncoder(tokenizer, data, rollout)
    notes = [f"{len(rows):,} responses for sft.", *rows.notes(), *encoder.check(rows)]
    if held_out := int(rows.also_in_validation().sum()):
        notes.append(f"Rows that are also in data.val_files, and that training leaves out: {held_out:,}.")

    sample = [encoder.encode(rows, int(index)) for index in permutation(len(rows), 0, 0)[:_MEASURED_ROWS]]
    overlong = sum(not encoder.fits(example) for example in sample)
    truncated, is_estimate = sum(example.truncated for example in sample), len(sample) < len(rows)
    summary = {
        "rows": len(rows),
        "dropped": rows.dropped,
        "held_out": held_out,
        "overlong_prompts": round(overlong / len(sample) * len(rows)),
        "truncated_responses": round(truncated / len(sample) * len(rows)),
        "overlong_is_estimate": is_estimate,
        "fingerprint": rows.fingerprint,
        "first_rows": [_shown(encoder.encode(rows, index), tokenizer) for index in range(len(rows))[:_SHOWN_ROWS]],
    }
    notes.append(overlong_note(overlong, len(sample), len(rows), data))
    notes.append(
        f"Responses longer than data.max_response_length ({data.max_response_length:,} tokens) are cut: "
        f"{'about ' if is_estimate else ''}{summary['truncated_responses']:,} of {len(rows):,}."
    )
    return summary, notes


def _shown(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    ids, trained = list(example.prompt), []
    for reply, turn in example.response.turns():
        # A turn is decoded behind what precedes it, since SentencePiece drops the space that starts a text.
        start = len(tokenizer.decode_all(ids + reply))
        ids += reply + turn
        trained.append(tokenizer.decode_all(ids)[start:])
    return {"prompt": tokenizer.decode_all(example.prompt), "trained": trained}
