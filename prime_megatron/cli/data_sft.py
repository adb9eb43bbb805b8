"""`data --sft`: each row's prompt, and the spans of text that `sft` trains on."""

from collections.abc import Sequence
from typing import Any

from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.examples import Example, ExampleEncoder
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.rollout import RolloutConfig

_SHOWN_ROWS = 3


def describe_demonstrations(
    files: Sequence[str], data: DataConfig, rollout: RolloutConfig, tokenizer: Tokenizer
) -> tuple[dict[str, Any], list[str]]:
    """Return the summary that `--json` prints, and the lines that are printed above the rows without it."""
    data = data.model_copy(update={"train_files": list(files)})
    rows, encoder = Demonstrations(files, data), ExampleEncoder(tokenizer, data, rollout)
    notes = [f"{len(rows):,} responses for sft.", *rows.notes(), *encoder.check(rows)]
    if held_out := int(rows.also_in_validation().sum()):
        notes.append(f"Rows that are also in data.val_files, and that training leaves out: {held_out:,}.")

    lengths = encoder.measure(rows)
    summary = {
        "rows": len(rows),
        "dropped": rows.dropped,
        "held_out": held_out,
        "overlong_prompts": lengths.estimate(lengths.overlong),
        "truncated_responses": lengths.estimate(lengths.truncated),
        "overlong_is_estimate": lengths.measured < len(rows),
        "fingerprint": rows.fingerprint,
        "first_rows": [_shown(encoder.encode(rows, index), tokenizer) for index in range(len(rows))[:_SHOWN_ROWS]],
    }
    return summary, [*notes, *lengths.notes(data)]


def _shown(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    ids, trained = list(example.prompt), []
    for reply, turn in example.response.turns():
        # A turn is decoded behind what precedes it, since SentencePiece drops the space that starts a text.
        start = len(tokenizer.decode_all(ids + reply))
        ids += reply + turn
        trained.append(tokenizer.decode_all(ids)[start:])
    return {"prompt": tokenizer.decode_all(example.prompt), "trained": trained}
