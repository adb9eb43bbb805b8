"""Which training rows are left out because the validation set has them too."""

import os
import re
from collections.abc import Sequence

import numpy as np

from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig

_SENTENCE_END = re.compile(r"(?<=[.?!]) +|\n\s*")
_ANSWER_FORMATS = ("step by step", "step-by-step", "\\boxed{", "####", "Answer:", "final answer", "<answer>")


def bare_question(text: str) -> str:
    """Return a question without what files add to it: spacing, and sentences at its ends on the form of the answer."""
    if any(mark in text for mark in _ANSWER_FORMATS):
        sentences = _SENTENCE_END.split(text.strip())
        asking = [at for at, sentence in enumerate(sentences) if not _is_instruction(sentence)]
        text = " ".join(sentences[asking[0] : asking[-1] + 1]) if asking else text
    return " ".join(text.split())


def _is_instruction(sentence: str) -> bool:
    return any(mark in sentence for mark in _ANSWER_FORMATS) and not re.search(r"[\d=+^]", sentence)


def held_out_names(config: DataConfig) -> list[str]:
    """Return the entries of `val_files` whose prompts must not be trained on.

    An entry that `train_files` names too is trained on by choice. One that a folder or a glob there takes in is not.
    """
    if not config.drop_held_out:
        return []
    trained_on = set(map(_place, config.train_files))
    return [name for name in config.val_files if _place(name) not in trained_on]


def _place(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


def is_among(questions: np.ndarray, answers: np.ndarray, held_out: Sequence[np.ndarray]) -> np.ndarray:
    """Return, for each row, given as hashes, whether it is one of the `held_out` questions and answers.

    The question decides, since two files may write one answer differently. But a question that is held out with several
    answers, such as a game's opening line, does not identify a problem, and there the answer must agree too.
    """
    pairs = np.unique(np.stack(held_out).astype(np.uint64), axis=1)
    asked, counts = np.unique(pairs[0], return_counts=True)
    same_pair = np.isin(questions + answers.astype(np.uint64), pairs[0] + pairs[1])
    return same_pair | np.isin(questions, asked[counts == 1])


def held_out_note(count: int, rows: int) -> str:
    """Say how many training rows are left out. It is an error if they are all there are."""
    if count == rows:
        raise UserError(
            f"All {rows:,} training rows are also in data.val_files, so none is left to train on. Hold out other rows, "
            "or set data.drop_held_out=false to train on these all the same."
        )
    return f"Training rows that are also in data.val_files are left out: {count:,} of {rows:,}."
