"""What goes from one step to the next, and its form as bytes: in a checkpoint, and on the way to other ranks."""

import json
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import safetensors.numpy

from prime_megatron.data.stream import PromptStream
from prime_megatron.errors import RunError
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import CacheUse, Turns
from prime_megatron.rollout.experts import holds_experts, without_columns
from prime_megatron.rollout.groups import Draw, Outcome
from prime_megatron.rollout.tokens import Tokens

_ARRAYS = ("ids", "log_probs", "experts")


@dataclass(frozen=True)
class Carry:
    next_position: int
    """Of the first prompt in the stream that has not been drawn."""
    draws: list[Draw] = field(default_factory=list)
    cache_use: CacheUse = CacheUse()  # noqa: RUF009 - immutable
    """While the groups were last worked on, if no step has reported that yet."""

    def to_bytes(self, with_experts: bool = True) -> bytes:
        """Safetensors: the arrays of each group that has tokens, and the rest as JSON. Prompts go by position.

        Only rank 0 has the experts to put in.
        """
        arrays: dict[str, np.ndarray] = {}
        entries = []
        for draw in self.draws:
            tokens = dict(vars(draw.tokens)) if draw.tokens else None
            if tokens:
                if not with_experts and tokens["experts"] is not None:
                    tokens["experts"] = without_columns(tokens["experts"])
                own = {f"{draw.position}/{name}": tokens.pop(name) for name in _ARRAYS}
                arrays |= {name: array for name, array in own.items() if array is not None}
            outcome = asdict(draw.outcome) if draw.outcome else None
            entries.append({"position": draw.position, "outcome": outcome, "verdict": draw.verdict, "tokens": tokens})
        use = {"cache_use": self.cache_use} if self.cache_use.steps else {}
        index = json.dumps({"next_position": self.next_position, "draws": entries, **use}).encode()
        return safetensors.numpy.save(arrays | {"index": np.frombuffer(index, np.uint8)})

    @classmethod
    def from_bytes(cls, data: bytes, stream: PromptStream) -> "Carry":
        arrays = safetensors.numpy.load(data)
        index, draws = json.loads(arrays["index"].tobytes()), []
        for entry in index["draws"]:
            position, outcome, tokens = entry["position"], entry["outcome"], entry["tokens"]
            if stream.is_held_out(position):  # an earlier release trained on those
                continue
            if not (prompt := stream.at(position)):
                raise RunError(f"The carried group at position {position} has a prompt that is now over-long.")
            if outcome:
                outcome = Outcome(**outcome | {"grades": [Grade(**grade) for grade in outcome["grades"]]})
            if tokens:
                tokens["lengths_after"] = {int(version): each for version, each in tokens["lengths_after"].items()}
                tokens["turns"] = [Turns(*each) for each in tokens.get("turns") or ()] or None
                tokens = Tokens(**tokens | {name: arrays.get(f"{position}/{name}") for name in _ARRAYS})
                if tokens.experts is not None and not holds_experts():
                    tokens = replace(tokens, experts=without_columns(tokens.experts))
            draws.append(Draw(position, prompt, outcome, entry["verdict"], tokens))
        return cls(index["next_position"], draws, CacheUse(*index.get("cache_use", ())))


def oldest_position(data: bytes) -> int:
    """Where a run goes on that cannot use these groups, so that none of their prompts is skipped."""
    return json.loads(safetensors.numpy.load(data)["index"].tobytes())["draws"][0]["position"]
