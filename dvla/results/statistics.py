"""Success rates and their differences, in percent, with 95% confidence intervals."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import norm

Z_95 = norm.ppf(0.975)
type Outcomes = Mapping[Any, float]  # Success from 0 to 1, by scene. A scene is a tuple that starts with its suite.


class IntervalEstimate(NamedTuple):
    """A value and the bounds of its 95% confidence interval, in percent, from `scene_count` scenes."""

    value: float
    low: float
    high: float
    scene_count: int

    def format_value(self, sign: str = "") -> str:
        """Returns the value with one decimal. `sign` is "+" to show the sign of a positive number."""
        return f"{self.value:{sign}.1f}"

    def format_interval(self, sign: str = "") -> str:
        """Returns the rounded bounds, such as "61 to 100". `sign` is as in `format_value`."""
        return f"{self.low:{sign}.0f} to {self.high:{sign}.0f}"


def _compute_scene_weights(outcomes: Outcomes) -> np.ndarray:
    """Returns weights that sum to 1, with the same total for each suite."""
    suite_sizes = Counter(scene[0] for scene in outcomes)
    return np.array([1 / (len(suite_sizes) * suite_sizes[scene[0]]) for scene in outcomes])


def estimate_success_rate(outcomes: Outcomes) -> IntervalEstimate:
    """Returns the mean of the suites' success rates, with Wilson's interval at the effective number of scenes."""
    weights = _compute_scene_weights(outcomes)
    rate = np.clip(weights @ list(outcomes.values()), 0, 1)
    effective_count = 1 / (weights @ weights)
    center = rate + Z_95**2 / (2 * effective_count)
    half_width = Z_95 * np.sqrt(rate * (1 - rate) / effective_count + Z_95**2 / (4 * effective_count**2))
    denominator = 1 + Z_95**2 / effective_count
    low = np.clip((center - half_width) / denominator, 0, rate)
    high = np.clip((center + half_width) / denominator, rate, 1)
    return IntervalEstimate(100 * float(rate), 100 * float(low), 100 * float(high), len(outcomes))


def _estimate_correlation(first: Outcomes, second: Outcomes, first_rate: float, second_rate: float) -> float:
    """Returns the phi coefficient with Newcombe's continuity correction; 0 if unpaired. Rates are from 0 to 1."""
    std_product = np.sqrt(first_rate * (1 - first_rate) * second_rate * (1 - second_rate))
    if first.keys() != second.keys() or std_product <= 1e-6:
        return 0.0
    joint_rate = _compute_scene_weights(first) @ [first[scene] * second[scene] for scene in first]
    covariance = joint_rate - first_rate * second_rate
    if covariance > 0:
        covariance = max(covariance - 0.5 / len(first), 0)
    return float(covariance / std_product)


def _combine_margins(first_margin: float, second_margin: float, correlation: float) -> float:
    variance = first_margin**2 - 2 * correlation * first_margin * second_margin + second_margin**2
    return float(np.sqrt(max(variance, 0)))


def estimate_difference(first: Outcomes, second: Outcomes) -> IntervalEstimate:
    """Returns the success rate of `first` minus that of `second`, with Newcombe's score interval.

    The interval is the paired one if both have the same scenes.
    """
    minuend = estimate_success_rate(first)
    subtrahend = estimate_success_rate(second)
    correlation = _estimate_correlation(first, second, minuend.value / 100, subtrahend.value / 100)
    difference = minuend.value - subtrahend.value
    lower_margin = _combine_margins(minuend.value - minuend.low, subtrahend.high - subtrahend.value, correlation)
    upper_margin = _combine_margins(minuend.high - minuend.value, subtrahend.value - subtrahend.low, correlation)
    return IntervalEstimate(difference, difference - lower_margin, difference + upper_margin, minuend.scene_count)
