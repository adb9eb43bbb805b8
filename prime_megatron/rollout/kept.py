"""Brings each kept group to the first training rank while the others are still being generated."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.transcript import Transcript
from prime_megatron.rollout.engines.interface import Response
from prime_megatron.rollout.groups import Group

OnKept = Callable[[Prompt, list[Transcript]], None]
"""A function that takes the prompt and the responses of a group which has passed the filter and will be trained on."""


class KeptGroups:
    """A queue in the job's key-value store, so that no rank waits for another. Any rank sends, and one receives."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = dist.PrefixStore("kept", store).clone()  # type: ignore[attr-defined]

    def send(self, group: Group, responses: Sequence[Response]) -> None:
        """Queue a group. Each response has a key of its own, since the store limits the size of a value."""
        key = str(self._store.add("sent", 1))
        transcripts = [Transcript(np.array(each.token_ids, np.int32), each.turns.replies) for each in responses]
        values = [*map(pickle.dumps, transcripts), f"{group.position} {len(responses)}".encode()]
        self._store.multi_set([*_response_keys(key, len(responses)), key], values)
        self._store.check([key])  # setting has no reply, and the group has to be there before the sampling ends

    def deliver(self, stream: PromptStream, on_kept: OnKept) -> None:
        """Call `on_kept` for each group that has arrived. Its prompt is read from `stream`."""
        while self._store.check([key := str(self._store.add("received", 0) + 1)]):
            position, n = map(int, self._store.get(key).split())
            keys = _response_keys(key, n)
            transcripts = list(map(pickle.loads, self._store.multi_get(keys)))
            for each in (*keys, key):
                self._store.delete_key(each)
            self._store.add("received", 1)
            prompt = stream.at(position)
            assert prompt
            on_kept(prompt, transcripts)


def _response_keys(key: str, n: int) -> list[str]:
    return [f"{key}/{sample}" for sample in range(n)]
