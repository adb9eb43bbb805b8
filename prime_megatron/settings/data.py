"""Which prompts a run reads, and how they are put to the policy."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveInt, field_validator

from prime_megatron.settings.conditions import NO_CODE, NO_VALIDATION, NOT_IN_TRAIN_PRM
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import (
    CHANGES_THE_TASK,
    EVERY_COMMAND,
    FIXED,
    GENERATING,
    LABEL,
    OTHER_ROWS,
    REGENERATES,
    SCORE,
    SFT,
    TRAIN,
    TRAIN_PRM,
    TRAINING,
    WITH_MODEL,
    WITH_PROMPTS,
    Instead,
    Misleads,
    Unused,
)

NO_TEMPLATE = Unused("data.chat_template is false", lambda run: not run.config.data.chat_template)
OWN_TEMPLATE = Unused("data.prompt_template is set", lambda run: run.config.data.prompt_template)
PRM_LENGTH = Instead(TRAIN_PRM | SCORE, "a PRM reads up to reward_model.max_length tokens at once")


class Columns(Section):
    """Column names, for a file whose layout is not recognised. A dot reaches into an object: `meta.answer`."""

    USAGE = (WITH_PROMPTS, CHANGES_THE_TASK | OTHER_ROWS)

    question: str | None = None
    """The problem: text, or a list of messages. Names in braces join several columns: `"{Body} {Question}"`."""

    answer: str | None = None
    """The final answer, or a code problem's tests."""

    response: str | None = None
    """`sft`: the text to learn. Default: `response`, `completion`, the assistant's messages, `solution` or `output`."""

    source: str | None = None
    """The name that a row's metrics go under. Default: `data_source`, or else the file's name."""

    ability: str | None = None
    """`math` or `code`. Default: `ability`, or else what the answer looks like."""


class DataConfig(Section):
    """Prompts, and the lengths of prompts and responses."""

    USAGE = (WITH_PROMPTS,)

    train_files: Annotated[list[str], TRAINING | LABEL, REGENERATES] = Field(default=[])
    """Parquet, JSONL, JSON, CSV or TSV files (gzipped too), globs, folders, Hugging Face datasets
    (`hf:OWNER/NAME[:SUBSET][@SPLIT]`) or built-in tasks (`builtin:arithmetic`, `builtin:multistep`,
    `builtin:chain`, `builtin:sums`, `builtin:maze` and, for `train-prm`, `builtin:steps` and `builtin:chain-steps`)."""

    val_files: Annotated[list[str], EVERY_COMMAND, CHANGES_THE_TASK] = Field(default=[])
    """Held-out data, named as in `train_files`. A built-in task's held-out part ends in `/test`."""

    weights: Annotated[list[NonNegativeFloat] | None, TRAIN, Misleads(SFT | TRAIN_PRM), FIXED | REGENERATES] = None
    """The share of the prompts that each entry of `train_files` gives, in any unit. null: in proportion to its rows."""

    prompts_per_step: Annotated[PositiveInt, TRAIN | SFT | LABEL, NOT_IN_TRAIN_PRM, REGENERATES] = 256
    """Prompts that one step trains on, after filtering. For `sft`, the rows of an update."""

    max_prompt_length: Annotated[PositiveInt, PRM_LENGTH, CHANGES_THE_TASK] = 1024
    """In tokens, template included. A longer prompt is skipped and counted, never cut."""

    max_response_length: Annotated[PositiveInt, PRM_LENGTH, CHANGES_THE_TASK] = 3072
    """In tokens. A response that reaches it is cut off and marked as truncated."""

    columns: Columns = Columns()
    """Column names, for a file whose layout is not recognised."""

    math_instruction: Annotated[str, WITH_MODEL, CHANGES_THE_TASK] = (
        "Work through the problem step by step, and put the final answer in \\boxed{}."
    )
    """Follows a raw math problem after a blank line; or surrounds it, if it holds `{question}`. Prompts that are
    lists of messages, and the built-in tasks, get no instruction."""

    code_instruction: Annotated[str, NO_CODE, CHANGES_THE_TASK] = (
        "Solve the problem in Python. End with the whole solution in one ```python code block."
    )
    """The same, for a raw code problem."""

    system_prompt: Annotated[str | None, WITH_MODEL, CHANGES_THE_TASK] = None
    """A system message for prompts that have none. Default: whatever the chat template does."""

    chat_template: Annotated[bool, WITH_MODEL, CHANGES_THE_TASK] = True
    """Put prompts through the model's chat template. When false, or the model has none, a prompt is its plain text
    and a line break."""

    chat_template_file: Annotated[Path | None, WITH_MODEL, CHANGES_THE_TASK] = None
    """A Jinja chat template of your own, in place of the model's."""

    prompt_template: Annotated[str | None, WITH_MODEL, CHANGES_THE_TASK] = Field(default=None, pattern=r"\{prompt\}")
    """In place of any chat template: this text, with the messages' plain text at `{prompt}`, and nothing added."""

    template_options: Annotated[dict[str, JsonValue], WITH_MODEL, NO_TEMPLATE, OWN_TEMPLATE, CHANGES_THE_TASK] = Field(
        default={}
    )
    """Variables for the chat template, such as Qwen3's `enable_thinking: false`. Lists and mappings too."""

    shuffle: Annotated[bool, TRAINING | LABEL, FIXED | REGENERATES] = True
    """Draw training prompts in a new order each epoch. When false, they come in the files' order."""

    drop_duplicates: Annotated[bool, CHANGES_THE_TASK | OTHER_ROWS] = False
    """Keep only the first of the rows that have the same prompt."""

    drop_unanswered: Annotated[bool, GENERATING, CHANGES_THE_TASK | OTHER_ROWS] = False
    """Leave out rows that have no answer, or no tests."""

    drop_held_out: Annotated[bool, TRAINING | LABEL, NO_VALIDATION, REGENERATES] = True
    """Leave out training rows whose question is also in `val_files`, unless `train_files` names that same entry."""

    drop_bad_rows: Annotated[bool, REGENERATES | OTHER_ROWS] = False
    """Leave out rows that cannot be understood, and count them. When false, the first one is an error."""

    @field_validator("train_files", "val_files", mode="before")
    @classmethod
    def _one_or_many(cls, files: object) -> object:
        return [files] if isinstance(files, str) else files

    @field_validator("template_options")
    @classmethod
    def _tools_are_schemas(cls, options: dict[str, Any]) -> dict[str, Any]:
        tools = options.get("tools", [])
        if not isinstance(tools, list) or not all(map(_is_tool, tools)):
            raise ValueError("`tools` must be a list of schemas, each as {type: function, function: {name: ...}}")
        return options


def _is_tool(value: object) -> bool:
    match value:
        case {"function": {"name": str()}}:
            return True
    return False
