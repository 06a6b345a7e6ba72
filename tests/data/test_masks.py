"""The stored encoding of masks, and mask noise."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import make_random_mask, mask_kinds, seeds

from dvla.data.mask_noise import MaskNoise
from dvla.data.schema import decode_masks, encode_masks


@given(seeds, st.lists(mask_kinds, max_size=3), st.integers(1, 40), st.integers(1, 40))
def test_mask_encoding_is_lossless(seed, kinds, height, width):
    rng = np.random.default_rng(seed)
    masks = [make_random_mask(rng, height, width, kind) for kind in kinds]
    np.testing.assert_equal(decode_masks(encode_masks(masks), (height, width)), masks)


def test_mask_encoding_matches_documentation():
    assert encode_masks([np.array([[0, 1, 1], [0, 0, 1]], bool), np.ones((2, 3), bool)]) == "1 2 2 1;0 6"


def test_mask_noise_shifts_erodes_and_drops(rng):
    mask = np.pad(np.ones((10, 10), bool), 10)
    top_left_corners = {tuple(np.argwhere(MaskNoise(shift=1)(mask, rng))[0]) for _ in range(99)}
    assert top_left_corners == set(itertools.product((9, 10, 11), repeat=2))
    areas = {MaskNoise(erosion=2)(mask, rng).sum() for _ in range(30)}
    assert areas == {100, 64, 36}
    is_kept = [MaskNoise(drop=0.25)(mask, rng).any() for _ in range(999)]
    assert np.mean(is_kept) == pytest.approx(0.75, abs=0.05)
