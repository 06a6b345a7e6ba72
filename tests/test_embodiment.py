"""Normalization statistics and delta actions."""

import numpy as np
import pytest

from dvla.embodiment import EMBODIMENTS


@pytest.mark.parametrize("name", EMBODIMENTS)
def test_actions_round_trip(name, rng):
    states = rng.normal(size=(20, EMBODIMENTS[name].state_dim))
    chunks = rng.normal(size=(20, 5, 7))
    embodiment = EMBODIMENTS[name].with_statistics([(states[:7], chunks[:7]), (states[7:], chunks[7:])])
    np.testing.assert_allclose(embodiment.state_stats.mean, states.mean(0))
    np.testing.assert_allclose(embodiment.state_stats.std, states.std(0))
    np.testing.assert_allclose(embodiment.decode_actions(embodiment.encode_actions(chunks, states), states), chunks)
    shift = embodiment.decode_actions(chunks, states + 1) - embodiment.decode_actions(chunks, states)
    np.testing.assert_allclose(shift[0, 0], [1, 1, 1, 1, 1, 1, 0] if name == "ur5e" else 0, atol=1e-9)


def test_constant_dimension_is_normalized_by_the_minimum_std():
    embodiment = EMBODIMENTS["ur5e"].with_statistics([(np.ones((9, 7)), np.ones((9, 2, 7)))])
    assert embodiment.encode_state(np.full(7, 1.01)) == pytest.approx(1, abs=1e-3)
