"""Confidence intervals, against scipy and against Newcombe's published examples."""

import numpy as np
import pytest
from scipy.stats import binomtest

from dvla.results.statistics import estimate_difference, estimate_success_rate


def make_outcomes(successes):
    return {("suite", index): success for index, success in enumerate(successes)}


@pytest.mark.parametrize(("success_count", "scene_count"), [(0, 5), (12, 24), (49, 50), (7, 7)])
def test_success_rate_has_wilson_interval(success_count, scene_count):
    estimate = estimate_success_rate(make_outcomes(np.arange(scene_count) < success_count))
    low, high = binomtest(success_count, scene_count).proportion_ci(method="wilson")
    assert estimate[:3] == pytest.approx(100 * np.array([success_count / scene_count, low, high]))


def test_paired_difference_has_newcombe_interval():
    first = make_outcomes([1] * 48 + [0] * 2)
    second = make_outcomes([1] * 36 + [0] * 12 + [1] * 2)
    assert estimate_difference(first, second)[:3] == pytest.approx((20, 5.69, 34.04), abs=0.01)


def test_unpaired_difference_has_newcombe_interval():
    first = make_outcomes([1] * 56 + [0] * 14)
    second = make_outcomes([1] * 48 + [0] * 32)
    assert estimate_difference(first, second)[:3] == pytest.approx((20, 5.24, 33.39), abs=0.01)


def test_paired_interval_is_narrow_and_covers_true_difference(rng):
    estimates = [
        estimate_difference(make_outcomes(samples < 0.6), make_outcomes(samples < 0.5))
        for samples in rng.random((400, 40))
    ]
    assert np.mean([estimate.low < 10 < estimate.high for estimate in estimates]) > 0.9
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) < 25  # An unpaired interval spans 42.
