"""DAPO's reward for a padded batch, with verl's interface."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from prime_megatron.data.chat.thinking import opens_thinking
from prime_megatron.data.proto import DataProto
from prime_megatron.errors import UserError
from prime_megatron.rewards.builtin import submit_builtin
from prime_megatron.rewards.failures import check_errors
from prime_megatron.rewards.function import adapt, read_result
from prime_megatron.rewards.shaping import overlong_penalty
from prime_megatron.rewards.task import Grade, Task
from prime_megatron.settings.reward import OverlongBufferConfig
from prime_megatron.support.text import printable

_WRONG_SCORE = -1.0


class DAPORewardManager:
    """Scores each response, adds the overlong penalty, and puts the sum on the response's last token.

    `compute_score` has verl's signature and runs in the calling thread. Without it, the built-in verifiers score +1 for
    a right answer and -1 for a wrong one. `overlong_buffer_cfg` is a mapping or an object with `enable`, `len` and
    `penalty_factor`. Each call prints the first `num_examine` samples of each data source.
    """

    def __init__(
        self,
        tokenizer: Any,
        num_examine: int = 0,
        compute_score: Callable[..., Any] | None = None,
        max_resp_len: int | None = None,
        overlong_buffer_cfg: Any = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._num_examine = num_examine
        self._function = None if compute_score is None else adapt(compute_score)
        self._buffer = _read_buffer(overlong_buffer_cfg)
        self._max_length = max_resp_len or 0
        if self._buffer.enable and self._max_length < self._buffer.len:
            raise UserError(
                f"an overlong buffer of {self._buffer.len} tokens needs a max_resp_len of at least that, "
                f"not {max_resp_len}"
            )

    def __call__(self, data: DataProto, return_dict: bool = False) -> Any:
        """Return the rewards, [rows, response length], or with `return_dict` those and `reward_extra_info`."""
        rewards, extra_info = (data.batch["rm_scores"], {}) if "rm_scores" in data.batch else self._score(data)
        return {"reward_tensor": rewards, "reward_extra_info": extra_info} if return_dict else rewards

    def _score(self, data: DataProto) -> tuple[torch.Tensor, dict[str, list[Any]]]:
        responses = data.batch["responses"]
        lengths = data.batch["attention_mask"][:, data.batch["prompts"].shape[1] :].sum(dim=1).long().tolist()
        columns = data.non_tensor_batch
        tasks = [
            Task(
                columns["data_source"][row],
                self._decode(responses[row, :length]),
                columns["reward_model"][row]["ground_truth"],
                columns["extra_info"][row] if "extra_info" in columns else None,
                thinking_opened=opens_thinking(self._decode(data.batch["prompts"][row, -8:])),
            )
            for row, length in enumerate(lengths)
        ]
        results = [read_result(self._function(task)) for task in tasks] if self._function else _builtin_results(tasks)

        rewards = torch.zeros(responses.shape, dtype=torch.float32)
        for row, (length, result) in enumerate(zip(lengths, results, strict=True)):
            penalty = overlong_penalty(length, self._max_length, self._buffer)
            result.setdefault("acc", result["score"])
            result.update(overlong_reward=penalty, overlong=penalty < 0)
            if length:
                rewards[row, length - 1] = result["score"] + penalty
        self._examine(data, tasks, results)
        # Every list has an entry for every row, whichever rows the function gave a key for.
        keys = dict.fromkeys(key for result in results for key in result)
        return rewards.to(responses.device), {key: [result.get(key) for result in results] for key in keys}

    def _decode(self, ids: torch.Tensor) -> str:
        text = self._tokenizer.decode(ids.tolist(), skip_special_tokens=True)
        return text.removesuffix(getattr(self._tokenizer, "eos_token", None) or "")

    def _examine(self, data: DataProto, tasks: Sequence[Task], results: Sequence[Mapping[str, Any]]) -> None:
        prompts, shown = data.batch["prompts"], Counter[str]()
        for row, (task, result) in enumerate(zip(tasks, results, strict=True)):
            if shown[task.data_source] < self._num_examine:
                shown[task.data_source] += 1
                prompt = self._decode(prompts[row][data.batch["attention_mask"][row, : prompts.shape[1]].bool()])
                fields = {"prompt": prompt, "response": task.response, "ground_truth": task.ground_truth, **result}
                print("\n".join(printable(f"[{key}] {value}") for key, value in fields.items()))


def _builtin_results(tasks: Sequence[Task]) -> list[dict[str, Any]]:
    futures = [
        submit_builtin(task.data_source, task.response, task.ground_truth, task.thinking_opened) for task in tasks
    ]
    grades = [future.result() for future in futures]
    check_errors(grades)
    results = [grade.as_result() for grade in grades]
    for grade, result in zip(grades, results, strict=True):
        if grade.status != "no_ground_truth":
            result["score"] = Grade.of(grade.acc or 0.0, _WRONG_SCORE).score
    return results


def _read_buffer(config: Any) -> OverlongBufferConfig:
    """Read the overlong buffer's settings. Unknown keys, such as verl's `log`, are ignored."""
    keys = OverlongBufferConfig.model_fields
    if not isinstance(config, Mapping):
        config = {key: getattr(config, key) for key in keys if hasattr(config, key)}
    if not config.get("enable"):
        return OverlongBufferConfig()
    return OverlongBufferConfig(**{key: config[key] for key in keys if key in config})
