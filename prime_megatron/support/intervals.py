"""95% confidence intervals: of a mean, of a share, and of the difference between two means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A value, and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@cache
def t_quantile(freedom: float) -> float:
    """Return the 97.5% quantile of Student's t for 1 or more degrees of freedom, which need not be whole.

    With t = sqrt(freedom) tan(angle), the density is proportional to cos(angle) ** (freedom - 1). Newton's method finds
    the angle, and Simpson's rule the integral.
    """
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    weights = [1, *[4, 2] * 99, 4, 1]
    angle = math.atan(_Z / math.sqrt(freedom))
    for _ in range(8):
        width = angle / (len(weights) - 1)
        heights = [scale * math.cos(index * width) ** (freedom - 1) for index in range(len(weights))]
        angle += (0.475 - width / 3 * sum(map(math.prod, zip(weights, heights, strict=True)))) / heights[-1]
    return math.sqrt(freedom) * math.tan(angle)


def mean_estimate(values: Sequence[float]) -> Estimate:
    """Compute Student's interval, for values of any range. A single value gives none, so its bounds are equal."""
    mean = fmean(values)
    radius = t_quantile(len(values) - 1) * _standard_error(values) if len(values) > 1 else 0
    return Estimate(mean, mean - radius, mean + radius)


def difference_estimate(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Compute Welch's interval of the first mean less the second. Each sample needs two values or more."""
    difference, samples = fmean(first) - fmean(second), (first, second)
    if not (error := math.hypot(*map(_standard_error, samples))):
        return Estimate(difference, difference, difference)
    freedom = 1 / sum((_standard_error(values) / error) ** 4 / (len(values) - 1) for values in samples)
    radius = t_quantile(freedom) * error
    return Estimate(difference, difference - radius, difference + radius)


def share_estimate(values: Sequence[float]) -> Estimate:
    """Compute Wilson's interval of the mean of independent values between 0 and 1, such as each prompt's accuracy.

    Such values vary less than coin flips do, which counts as a larger sample. One imagined coin flip among them keeps
    a few that happen to agree from giving an interval of no width.
    """
    count, mean = len(values), fmean(values)
    coin_variance = max(0.0, mean * (1 - mean))
    variance = (sum((value - mean) ** 2 for value in values) + coin_variance) / (count + 1)
    size = count * coin_variance / variance if variance > 0 and coin_variance > 0 else count
    pull = _Z**2 / size
    centre = (mean + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * coin_variance + pull**2 / 4) / (1 + pull)
    return Estimate(mean, max(0.0, min(mean, centre - radius)), min(1.0, max(mean, centre + radius)))


def average_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """Average independent estimates with equal weights. On each side their margins add as standard errors do."""
    mean = fmean(each.value for each in estimates)
    below = math.hypot(*(each.value - each.low for each in estimates)) / len(estimates)
    above = math.hypot(*(each.high - each.value for each in estimates)) / len(estimates)
    return Estimate(mean, mean - below, mean + above)


def _standard_error(values: Sequence[float]) -> float:
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) * (len(values) - 1))
