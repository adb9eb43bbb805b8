from dataclasses import astuple

import pytest

from prime_megatron.support.intervals import Estimate, average_estimate, difference_estimate, mean_estimate, t_quantile


@pytest.mark.parametrize(
    ("freedom", "tabulated"),
    [(1, 12.706205), (2, 4.302653), (3, 3.182446), (7, 2.364624), (30, 2.042272), (1e6, 1.959966)],
)
def test_the_quantile_is_the_tabulated_one(freedom, tabulated):
    assert t_quantile(freedom) == pytest.approx(tabulated, abs=1e-6)


def test_a_mean_of_three():
    assert astuple(mean_estimate([1, 2, 3])) == pytest.approx((2, 2 - 4.302653 / 3**0.5, 2 + 4.302653 / 3**0.5))


def test_welchs_interval_of_students_sleep_data():
    """R's `t.test(extra ~ group, data = sleep)` gives these bounds, with 17.776 degrees of freedom."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    assert astuple(difference_estimate(first, second)) == pytest.approx((-1.58, -3.3654832, 0.2054832), abs=1e-6)
    assert not difference_estimate([1, 1], [1, 1]).excludes_zero()


def test_margins_of_an_average_add_in_quadrature():
    assert astuple(average_estimate([Estimate(1, -2, 7), Estimate(3, -1, 11)])) == pytest.approx((2, -0.5, 7))
