"""The simulation, at a small size. It runs the real sampler and `VllmEngine`."""

from benchmarks import rollout
from prime_megatron.config import load_config


def small(*overrides, spread=0):
    settings = ["data.max_response_length=600", "algorithm.overlong_buffer.enable=false", "rollout.max_sequences=16"]
    config = load_config("dapo_32b", [*settings, "rollout.n=2", *overrides])
    return rollout.Scenario(config, engines=2, median=300, spread=spread)


def test_a_lone_group_takes_what_the_costs_say():
    scenario = small("data.prompts_per_step=1", "algorithm.oversample_factor=1")
    result = rollout.simulate(rollout.CURRENT, scenario)
    lengths = [scenario.length_of(rollout.sampler.response_seed("0", 0, number)) for number in range(2)]
    costs, cached = rollout.COSTS, sum(rollout.PROMPT_TOKENS * n + n * (n - 1) / 2 for n in lengths)
    expected = max(lengths) * (costs.weights + costs.fixed) + cached * costs.per_cached_token
    assert result.tokens == sum(lengths) and expected < result.seconds < expected + 0.05


def test_a_fast_engine_makes_up_for_a_slow_one():
    """In step, or with equal shares, they would take 1.5 times as long as two of their mean step time."""
    equal, unequal = (rollout.simulate(rollout.CURRENT, small("data.prompts_per_step=128", spread=s)) for s in (0, 0.5))
    assert unequal.passed == equal.passed and len(equal.passed) == 128 and unequal.seconds < equal.seconds
