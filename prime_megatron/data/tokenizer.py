"""Text to token ids and back, the same way for rollout, training and grading."""

import json
import re
import uuid
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime_megatron.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_CHARACTER_TOKENS = 8
# The verifiers need these, even from a tokenizer that calls them special.
_GRADED_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_TAG = re.compile(r"<.+>|\[.+\]")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        folder = Path(folder)
        self.hf: PreTrainedTokenizerBase = _load(folder)
        self._core = self.hf.backend_tokenizer
        # A tokenizer.json can carry the truncation and padding of whoever saved it.
        self._core.no_truncation()
        self._core.no_padding()
        added = self._core.get_added_tokens_decoder()
        self._special = {index for index, token in added.items() if token.special and token.content not in _GRADED_TAGS}
        self._adds_bos = self._core.encode("a").ids[:1] == [self.hf.bos_token_id] != self.encode("a")[:1]

        stop_ids = {
            self.hf.eos_token_id,
            *_eos_ids(folder / "generation_config.json"),
            *_eos_ids(folder / "config.json"),
        }
        self.stop_ids: frozenset[int] = frozenset(token for token in stop_ids if token is not None)

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """Encode without adding special tokens. Text that `continues` other text gets no space in front."""
        return _encode(self._core, text, continues)

    def is_control(self, token: int) -> bool:
        """Whether a token is a special one that has no text, or ends a response."""
        return token in self._special or token in self.stop_ids

    def encode_with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """Return the text's tokens, and the character at which each starts."""
        encoding = self._core.encode(text, add_special_tokens=False)
        return encoding.ids, [start for start, _ in encoding.offsets]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode rendered text. It starts with one BOS if the template, the tokenizer or both add one."""
        ids, bos = self.encode(text), self.hf.bos_token_id
        return [bos, *ids] if self._adds_bos and ids[:1] != [bos] else ids

    def encode_plain(self, text: str, continues: bool = False) -> list[int]:
        """Encode text from outside. What spells a special token, or a tag such as `</tool_response>`, stays text."""
        plain, control = self._plain
        ids = []
        for token in _encode(plain, text, continues):
            if token not in control:
                ids.append(token)
                continue
            # The vocabulary itself has it as a word.
            spelled = (plain.encode(letter, add_special_tokens=False).ids for letter in self._core.id_to_token(token))
            ids += [each for each in chain.from_iterable(spelled) if each not in control]
        return ids

    @cached_property
    def _plain(self) -> tuple[Any, set[int]]:
        """A tokenizer without the control tokens, and their ids."""
        settings = json.loads(self._core.to_str())
        added = settings["added_tokens"]
        control = {each["id"] for each in added if each["special"] or _TAG.fullmatch(each["content"])} | self.stop_ids
        # One that is not in the vocabulary has to stay, or the ids after it would shift. No text has its new name.
        settings["added_tokens"] = [
            each | {"content": uuid.uuid4().hex} if each["id"] in control else each
            for each in added
            if each["id"] not in control or self._core.model.token_to_id(each["content"]) is None
        ]
        return type(self._core).from_str(json.dumps(settings)), control - {self.hf.unk_token_id} | self.stop_ids

    def decode(self, ids: Sequence[int], shown: Collection[str] = ()) -> str:
        """Decode tokens to text. Special tokens give none, unless `shown`, nor do ids beyond the vocabulary."""
        hidden = self._special - set(map(self._core.token_to_id, shown)) if shown else self._special
        return self._core.decode([token for token in ids if token not in hidden], skip_special_tokens=False)

    def decode_all(self, ids: Sequence[int]) -> str:
        """Decode with every special token, as the model reads it."""
        return self._core.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each token adds to `decode(ids)`. A character of several tokens goes to the last."""
        whole, pieces = self.decode(ids), [""] * len(ids)
        visible = [at for at, token in enumerate(ids) if token not in self._special and self._core.id_to_token(token)]
        # Tokens are decoded behind the previous piece's, since SentencePiece drops the space that starts a text.
        context: list[int] = []
        pending: list[int] = []
        done = 0
        for at in visible:
            pending.append(ids[at])
            # In a long run of invalid bytes, looking only at powers of two keeps the time linear.
            if len(pending) > _LONGEST_CHARACTER_TOKENS and len(pending).bit_count() > 1:
                continue
            piece = self.decode(context + pending)[len(self.decode(context)) :]
            if not piece.endswith("\ufffd") and whole.startswith(piece, done):
                pieces[at] = piece
                done += len(piece)
                context, pending = pending, []
        if visible:
            pieces[visible[-1]] += whole[done:]
        return pieces


def _encode(core: Any, text: str, continues: bool) -> list[int]:
    """Encode text. If it `continues` other text, do so behind a line break, where SentencePiece adds no space."""
    if continues and len(line_break := core.encode("\n", add_special_tokens=False).ids) > 1:
        ids = core.encode(f"\n{text}", add_special_tokens=False).ids
        if ids[: len(line_break)] == line_break:
            return ids[len(line_break) :]
    return core.encode(text, add_special_tokens=False).ids


def _load(folder: Path) -> "PreTrainedTokenizerBase":
    # AutoTokenizer picks a class by model type, and that class replaces the saved normaliser and pre-tokeniser with
    # its own. tokenizer.json is what the model was trained with, so it is loaded as it is.
    if (folder / "tokenizer.json").is_file():
        from transformers import PreTrainedTokenizerFast as Loader
    elif (folder / "tokenizer.model").is_file() or (folder / "vocab.json").is_file():
        from transformers import AutoTokenizer as Loader
    else:
        raise UserError(f"{folder} has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json.")
    try:
        return Loader.from_pretrained(folder)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}") from error


def _eos_ids(file: Path) -> list[int | None]:
    if not file.is_file():
        return []
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    ids = config.get("eos_token_id")
    if ids is None:  # a vision checkpoint may have it only for its text model
        ids = (config.get("text_config") or {}).get("eos_token_id")
    return ids if isinstance(ids, list) else [ids]
