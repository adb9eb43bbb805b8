"""What the estimate of a run's hours rests on: the hardware's rates, and what a typical step generates."""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean

from prime_megatron.config import Config
from prime_megatron.errors import UserError
from prime_megatron.plan.job import Job

# Assumed rates. Only the two that say so have a measurement behind them, in docs/performance.md.
DEFAULT_MFU = 0.35  # updates on one H100 or H200 reach 29% to 50%
DECODING_BANDWIDTH_SHARE = 0.7
LAYER_SECONDS = {"vllm": 25e-6, "embedded": 100e-6}  # in a decoding step; the second fits a rollout on an H100
CUSTOM_ALL_REDUCE_SECONDS, NCCL_ALL_REDUCE_SECONDS = 10e-6, 25e-6
SAMPLING_BYTES_PER_LOGIT = 24  # a few passes in float32
NETWORK_BYTES_PER_SECOND = 25e9  # for each GPU
HOST_BYTES_PER_SECOND = 20e9  # between a GPU and pinned memory
DISK_BYTES_PER_SECOND = 1e9  # for each node

TYPICAL_LENGTH_SHARE = 0.15
"""A prompt's length and the median response's, as shares of their limits."""
LENGTH_SIGMA = 1.0
TOKENS_PER_REASONING_STEP = 50
DEFAULT_PASS_RATE = 0.5
DEFAULT_EVAL_RESPONSES = 1000
# The prompts of the presets' datasets, rounded and without duplicates, so that presets plan offline.
DATASET_ROWS = {
    "hf:PRIME-RL/Eurus-2-RL-Data@train": 480_000,
    "hf:BytedTsinghua-SIA/DAPO-Math-17k@train": 17_000,
    "hf:DigitalLearningGmbH/MATH-lighteval@train": 7_500,
}
_QUANTILES = 512


def link_rate(job: Job, ranks: int) -> float:
    """Bytes a second for each GPU, in a collective among so many consecutive ranks."""
    in_a_node = ranks <= job.config.cluster.gpus_per_node
    return job.device.card.link_bytes_per_second if in_a_node else NETWORK_BYTES_PER_SECOND


@dataclass(frozen=True)
class LengthDistribution:
    """Response lengths in tokens: log-normal around `median`, and cut off at `limit`."""

    median: float
    limit: int
    sigma: float = LENGTH_SIGMA

    @property
    def mean(self) -> float:
        return _moment(self, 1)

    @property
    def mean_square(self) -> float:
        return _moment(self, 2)

    def quantile(self, share: float) -> float:
        return min(self.median * math.exp(self.sigma * NormalDist().inv_cdf(share)), self.limit)

    def longest_of(self, responses: float) -> float:
        """The median of the longest among so many."""
        return self.quantile(0.5 ** (1 / max(responses, 1)))


@cache
def _moment(lengths: LengthDistribution, power: int) -> float:
    return fmean(lengths.quantile((number + 0.5) / _QUANTILES) ** power for number in range(_QUANTILES))


@dataclass(frozen=True)
class Assumptions:
    lengths: LengthDistribution
    prompt_length: float
    pass_rate: float
    """The share of the groups that pass the filter."""
    train_rows: int | None
    mfu: float
    """The share of the card's peak that a pass through a model reaches, apart from its collectives."""

    @classmethod
    def create(
        cls,
        config: Config,
        response_length: int | None = None,
        pass_rate: float | None = None,
        train_rows: int | None = None,
        mfu: float | None = None,
    ) -> "Assumptions":
        """Fill in the defaults of `plan`'s options. An option that cannot apply to this config is refused."""
        data, has_filter = config.data, config.algorithm.filter != "none"
        limit = data.max_response_length
        for option, share in (("--pass-rate", pass_rate), ("--mfu", mfu)):
            if share is not None and not 1e-3 <= share <= 1:
                raise UserError(f"{option} takes a share from 0.001 to 1, such as 0.4, not {share:g}")
        if response_length and response_length > limit:
            raise UserError(f"--response-length is beyond data.max_response_length, which is {limit:,}")
        if response_length and config.rollout.ignore_eos:
            raise UserError("--response-length has no effect: rollout.ignore_eos gives every response the full length")
        if pass_rate and not has_filter:
            raise UserError("--pass-rate has no effect: algorithm.filter is none")
        if train_rows and config.run.total_steps:
            raise UserError("--train-rows has no effect: run.total_steps sets the run's length")
        if train_rows and train_rows > 10**12:
            raise UserError("--train-rows takes up to a trillion prompts")

        lengths = LengthDistribution(response_length or max(round(TYPICAL_LENGTH_SHARE * limit), 1), limit)
        if not train_rows and data.train_files and all(name in DATASET_ROWS for name in data.train_files):
            repeated = not data.drop_duplicates and any("DAPO-Math" in name for name in data.train_files)
            train_rows = None if repeated else sum(DATASET_ROWS[name] for name in data.train_files)
        return cls(
            lengths=LengthDistribution(limit, limit, sigma=0) if config.rollout.ignore_eos else lengths,
            prompt_length=max(round(TYPICAL_LENGTH_SHARE * data.max_prompt_length), 1),
            pass_rate=pass_rate or (DEFAULT_PASS_RATE if has_filter else 1.0),
            train_rows=train_rows,
            mfu=mfu or DEFAULT_MFU,
        )

    def prompts_drawn(self, config: Config) -> float:
        """How many prompts a step uses up."""
        wanted = config.data.prompts_per_step
        return min(wanted / self.pass_rate, config.algorithm.max_prompts_drawn(wanted))

    def prompts_trained(self, config: Config) -> float:
        """Only the `accuracy` filter fills a step up with groups that failed it."""
        if config.algorithm.filter == "accuracy":
            return config.data.prompts_per_step
        return max(self.prompts_drawn(config) * self.pass_rate, 1)
