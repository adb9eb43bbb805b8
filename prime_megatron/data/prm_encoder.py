"""A question and its steps as a step PRM's tokens, in each `reward_model.format`, for training and scoring alike."""

import uuid
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from prime_megatron.data.steps import PrmInput, encode_steps, strip_separator
from prime_megatron.data.stream import render_question
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.windows import StepWindow, read_in_windows
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture, read_model_config
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.reward_model import RewardModelConfig

_SLOT = uuid.uuid4().hex
"""Stands for a message's content while a chat template is rendered."""


class PrmEncoder:
    """Tokenises solutions for the PRM in `folder`. `settings` are those that `follow_format` has filled in."""

    def __init__(self, folder: Path, settings: RewardModelConfig) -> None:
        self.tokenizer, self._settings, self._folder = Tokenizer(folder), settings, folder
        self.max_length = Architecture.from_folder(folder).usable_length(settings.max_length)
        config = read_model_config(folder)
        self._was_rendered = config.get("prm_prompt") == "rendered"
        self._rendering = _recorded_rendering(config)
        self._encode_prompt = lru_cache(64)(self.tokenizer.encode_prompt)
        self.label_tokens = self._label_tokens() if settings.format in ("math_shepherd", "rlhflow") else None
        """The ids of - and +, in the formats that a language model judges steps in."""
        if not self.tokenizer.encode(settings.step_separator):
            raise UserError(f"reward_model.step_separator, {settings.step_separator!r}, is no token in {folder}")
        if settings.prompt == "chat" or settings.format == "rlhflow":
            self._chat([("user", "")])  # refuses a model without a template

    @property
    def needs_question(self) -> bool:
        """Whether the prompt is made from the plain question, and is not the policy's."""
        return self._settings.prompt != "rendered" or self._rendering is not None

    def prompt(self, question: str, policy_prompt: Callable[[], str], policy: Tokenizer | None = None) -> str:
        """Return the text before the steps. `policy_prompt` gives the prompt that the `policy` tokenizer made."""
        if self._settings.prompt == "question":
            return question
        if self._settings.prompt == "rendered" and self._rendering:
            return render_question(question, self.tokenizer, self._rendering)
        template = self.tokenizer.hf.chat_template
        has_other_template = self._was_rendered and template and policy and template != policy.hf.chat_template
        if self._settings.prompt == "chat":
            # The steps are the assistant's message. A generation prompt might open a thought, which that does not.
            return self._chat([("user", question), ("assistant", _SLOT)]).partition(_SLOT)[0]
        if has_other_template:
            return self._chat([("user", question)], add_generation_prompt=True)
        return policy_prompt()

    def windows(
        self, prompt: str | list[int], steps: Sequence[str], replies: Mapping[int, str] | None = None
    ) -> list[StepWindow]:
        """Encode a solution. `replies` are what an environment said before a step, by its number; they get no score."""
        formats = {"skywork": self._skywork, "math_shepherd": self._math_shepherd, "rlhflow": self._rlhflow}
        encode_format = formats.get(self._settings.format)
        if encode_format and not isinstance(prompt, str):
            prompt = self.tokenizer.decode(prompt)

        def encode(part: range) -> PrmInput:
            texts = [strip_separator(steps[number]) for number in part]
            said = {number - part.start: reply for number, reply in (replies or {}).items() if number in part}
            if encode_format:
                return encode_format(str(prompt), texts, said)
            return self._separated(self._encode_prompt(prompt) if isinstance(prompt, str) else prompt, texts, said)

        return read_in_windows(encode, len(steps), self.max_length)

    def _separated(self, prompt: list[int], steps: list[str], replies: dict[int, str]) -> PrmInput:
        return encode_steps(self.tokenizer, prompt, steps, self._settings.step_separator, replies)

    def _skywork(self, question: str, steps: list[str], replies: dict[int, str]) -> PrmInput:
        """Encode for Skywork's PRM, which scores every line. A step of several lines has the score of its last."""
        lines = [step.split("\n") for step in steps]
        starts = list(accumulate(map(len, lines), initial=0))
        encoded = self._separated(
            self._encode_prompt(f"{self.tokenizer.hf.bos_token or ''}{question}\n"),
            [line for step in lines for line in step],
            {starts[number]: reply for number, reply in replies.items()},
        )
        return PrmInput(encoded.prompt, encoded.body, [encoded.reads[start - 1] for start in starts[1:]])

    def _math_shepherd(self, question: str, steps: list[str], replies: dict[int, str]) -> PrmInput:
        """Encode for Math-Shepherd's PRM: each step is a line that ends in a tag, where its score is read."""
        text, tags = question, []
        for number, step in enumerate(self._after_replies(steps, replies)):
            text += ("\n" if number else " ") + step + self._settings.step_separator
            tags.append(len(text) - 1)
        ids, starts = self.tokenizer.encode_with_starts(text)
        bos = self._encode_prompt("")
        if ids[: len(bos)] != bos:
            ids, starts = bos + ids, [0] * len(bos) + starts
        return _split(ids, bisect_right(starts, len(question) - 1), [bisect_right(starts, at) - 1 for at in tags])

    def _rlhflow(self, question: str, steps: list[str], replies: dict[int, str]) -> PrmInput:
        """Encode for RLHFlow's PRM: each step is a user's turn, and its score is read before the assistant's +."""
        first, *later = self._after_replies(steps, replies)
        contents = [content for turn in [f"{question} {first}", *later] for content in (turn.strip(), "+")]
        between = self._chat([(role, _SLOT) for _ in steps for role in ("user", "assistant")]).split(_SLOT)
        if len(between) != len(contents) + 1:
            raise UserError(f"the chat template of {self._folder} does not show each message once, as RLHFlow's needs")
        text, pluses = "", []
        for number, content in enumerate(contents):
            text += between[number] + content
            if number % 2:
                pluses.append(len(text) - 1)
        ids, starts = self.tokenizer.encode_with_starts(text)
        prompt_tokens = bisect_right(starts, len(between[0]) + len(question) - 1)
        return _split(ids, prompt_tokens, [bisect_right(starts, at) - 2 for at in pluses])

    def _after_replies(self, steps: list[str], replies: dict[int, str]) -> list[str]:
        """Put each of an environment's replies before its step, without any text that spells a special token."""
        steps = list(steps)
        for number, reply in replies.items():
            while spelled := [
                token for token in self.tokenizer.hf.get_added_vocab() if token in reply and token.strip()
            ]:
                reply = reply.replace(spelled[0], "")
            steps[number] = reply + steps[number]
        return steps

    def _chat(self, turns: list[tuple[str, str]], add_generation_prompt: bool = False) -> str:
        if not self.tokenizer.hf.chat_template:
            key = "format=rlhflow" if self._settings.format == "rlhflow" else "prompt=chat"
            raise UserError(f"reward_model.{key} needs the PRM's chat template, and {self._folder} has none")
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            hf = self.tokenizer.hf
            return str(hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt))
        except TemplateError as error:
            raise UserError(f"the chat template of {self._folder} refuses the PRM's input: {error}") from error

    def _label_tokens(self) -> tuple[int, int]:
        wrong, right = (self.tokenizer.encode(sign)[-1:] for sign in "-+")
        if [self.tokenizer.decode(ids).strip() for ids in (wrong, right)] != ["-", "+"]:
            raise UserError(f"reward_model.format={self._settings.format} needs tokens for + and - in {self._folder}")
        return wrong[0], right[0]


def rendering_record(tokenizer: Tokenizer, data: DataConfig) -> dict[str, str]:
    """Return the entries for a PRM's config.json that record what `render_question` puts around a question."""
    template = render_question("{prompt}", tokenizer, data.model_copy(update={"math_instruction": ""}))
    return {"prm_prompt_template": template, "prm_instruction": data.math_instruction}


def _recorded_rendering(config: Mapping[str, Any]) -> DataConfig | None:
    if config.get("prm_prompt") != "rendered" or "{prompt}" not in config.get("prm_prompt_template", ""):
        return None
    return DataConfig(prompt_template=config["prm_prompt_template"], math_instruction=config["prm_instruction"])


def _split(ids: list[int], prompt_tokens: int, reads: list[int]) -> PrmInput:
    """Split the tokens of a whole text into prompt and body. `reads` count from the text's start."""
    prompt_tokens = min(prompt_tokens, reads[0])
    return PrmInput(ids[:prompt_tokens], ids[prompt_tokens:], [read - prompt_tokens for read in reads])
