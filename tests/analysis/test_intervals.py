import math
import random

import pytest

from torchprof.analysis.intervals import mean_error, percentile_error, ratio_interval


def test_welch_by_hand():
    # Both sides' logarithms have variance 1, so there are 4 degrees of freedom.
    old, new = ([math.exp(shift + x) for x in (-1, 0, 1)] for shift in (0, 3))
    margin = 2.132 * math.sqrt(2 / 3)
    assert ratio_interval(old, new, 9) == pytest.approx(
        (math.exp(3 - margin), math.exp(3 + margin))
    )


@pytest.mark.parametrize("runs", [3, 5, 20])
def test_the_lower_bound_is_wrong_at_most_once_in_twenty(runs):
    draw = random.Random(0).lognormvariate
    sides = ([[draw(0, 0.2) for _ in range(runs)] for _ in "ab"] for _ in range(1000))
    assert 15 <= sum(ratio_interval(old, new, 0)[0] > 1 for old, new in sides) <= 65


def test_few_runs_get_the_allowance_or_their_own_spread():
    assert ratio_interval([10], [20], math.log(1.25)) == pytest.approx((1.6, 2.5))
    assert ratio_interval([5, 20], [20], math.log(1.25)) == pytest.approx((0.5, 8))


def test_no_interval_from_one_step_or_no_time():
    assert ratio_interval([1], [2], percentile_error([1])) is None
    assert ratio_interval([1], [2], mean_error([1])) is None
    assert ratio_interval([0, 0, 0], [1, 2, 3], 0) is None
