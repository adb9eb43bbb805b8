"""What one step leaves to the next, and its form as bytes: in a checkpoint, and on the way to other ranks."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy

from prime_megatron.data.stream import PromptStream
from prime_megatron.errors import RunError
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import CacheUse, Turns
from prime_megatron.rollout.experts import holds_experts, without_columns
from prime_megatron.rollout.groups import Group
from prime_megatron.rollout.tokens import ResponseArrays

_ARRAYS = ("ids", "log_probs", "experts")


@dataclass(frozen=True)
class RolloutState:
    """The groups that have been drawn and that no step has used up, and where the prompt stream goes on."""

    next_position: int
    """The position in the stream of the first prompt that has not been drawn."""
    groups: list[Group] = field(default_factory=list)
    cache_use: CacheUse = CacheUse()  # noqa: RUF009 - immutable
    """How full the KV caches were while these groups were generated, if no step has reported that yet."""

    def to_bytes(self, with_experts: bool = True) -> bytes:
        """Serialise as safetensors: each group's arrays, and the rest as JSON, with prompts by their positions.

        Only rank 0 has the experts to put in.
        """
        arrays: dict[str, np.ndarray] = {}
        entries = []
        for group in self.groups:
            tokens = dict(vars(group.tokens)) if group.tokens else None
            if tokens:
                if not with_experts and tokens["experts"] is not None:
                    tokens["experts"] = without_columns(tokens["experts"])
                tokens["turns"] = tokens["turns"] and list(map(_stored_turns, tokens["turns"]))
                own = {f"{group.position}/{name}": tokens.pop(name) for name in _ARRAYS}
                arrays |= {name: array for name, array in own.items() if array is not None}
            outcome = group.summary() | {"grades": [asdict(each) for each in group.grades]} if group.verdict else None
            entries.append({"position": group.position, "outcome": outcome, "verdict": group.verdict, "tokens": tokens})
        use = {"cache_use": self.cache_use} if self.cache_use.steps else {}
        index = json.dumps({"next_position": self.next_position, "draws": entries, **use}).encode()
        return safetensors.numpy.save(arrays | {"index": np.frombuffer(index, np.uint8)})

    @classmethod
    def from_bytes(cls, data: bytes, stream: PromptStream) -> "RolloutState":
        """Read what `to_bytes` wrote, taking the prompts from the stream."""
        arrays = safetensors.numpy.load(data)
        index, groups = json.loads(arrays["index"].tobytes()), []
        for entry in index["draws"]:
            position, summary = entry["position"], entry["outcome"] or {}
            if stream.is_held_out(position):  # an earlier release trained on those
                continue
            if not (prompt := stream.at(position)):
                raise RunError(f"The carried group at position {position} has a prompt that is now over-long.")
            if summary:
                summary["grades"] = [Grade(**grade) for grade in summary["grades"]]
            tokens = _read_tokens(entry["tokens"], arrays, position) if entry["tokens"] else None
            groups.append(Group(position, prompt, tokens, entry["verdict"], **summary))
        return cls(index["next_position"], groups, CacheUse(*index.get("cache_use", ())))


def oldest_position(data: bytes) -> int:
    """Return the position of a stored state's first group, from which a run that discards them has to draw again."""
    return json.loads(safetensors.numpy.load(data)["index"].tobytes())["draws"][0]["position"]


def _stored_turns(turns: Turns) -> list[Any]:
    return [asdict(each) if isinstance(each, Grade) else each for each in turns]


def _read_turns(stored: list[Any]) -> Turns:
    fields: list[Any] = [Grade(**each) if isinstance(each, dict) else each for each in stored]
    return Turns(*fields)


def _read_tokens(stored: dict[str, Any], arrays: dict[str, np.ndarray], position: int) -> ResponseArrays:
    stored["lengths_after"] = {int(version): each for version, each in stored["lengths_after"].items()}
    stored["turns"] = [_read_turns(each) for each in stored.get("turns") or ()] or None
    stored |= {name: arrays.get(f"{position}/{name}") for name in _ARRAYS}
    tokens = ResponseArrays(**stored)
    if tokens.experts is None or holds_experts():
        return tokens
    return replace(tokens, experts=without_columns(tokens.experts))
