"""The beginning of a response, from which the policy generates new endings, and what comes of those."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.transcript import Transcript
from prime_megatron.rollout.engines.interface import Response, Turns


class Prefix(NamedTuple):
    """The first `length` of the model's own tokens in a response, which has more than that."""

    prompt: Prompt
    response: Transcript
    length: int
    address: int
    """A number from which the completions' seeds are computed. Prefixes with different ones are independent."""

    def as_response(self) -> Response:
        """Return the unfinished response that ends just before the next own token, so after any observation."""
        end = int(np.flatnonzero(self.response.is_own)[self.length])
        replies = [span for span in self.response.replies if span[1] <= end]
        token_ids = np.asarray(self.response.token_ids[:end], dtype=int).tolist()
        turns = Turns(replies, environment_seed=self.response.environment_seed) if replies else Turns()
        return Response(token_ids, [0.0] * end, truncated=False, finished=False, turns=turns)


class Completions(NamedTuple):
    """The grades of `n` completions of each of some prefixes."""

    acc: Tensor
    """Each completion's accuracy, [prefixes, n], or NaN if the reward function gave none."""
    tokens: int
    """How many tokens the policy generated for all of them."""
