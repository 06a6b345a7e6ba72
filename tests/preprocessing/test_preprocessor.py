"""Resizing and augmentation, and the alignment of masks with their images."""

import colorsys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.common import get_tiny_policy, make_random_mask, seeds

from dvla import Instruction
from dvla.preprocessing.augmentation import PARAMETER_COUNT, apply_color_jitter

image_sides = st.integers(20, 400)


def sample_augmentation_parameters(seed):
    return torch.rand(1, PARAMETER_COUNT, generator=torch.Generator().manual_seed(seed)) * 2 - 1


@given(seeds)
def test_color_jitter_matches_openpi(seed):
    color = np.random.default_rng(seed).random(3)
    parameters = sample_augmentation_parameters(seed)
    selector, brightness, contrast, hue_shift = parameters[0, 3:7].numpy() * [1, 0.3, 0.4, 0.1]
    hue, saturation, value = colorsys.rgb_to_hsv(*color)
    value = value * (1 + brightness) if brightness < 0 else value * (1 - brightness) + brightness
    slope = np.tan((contrast + 1) * np.pi / 4)
    knee = slope / (2 + 2 * slope)
    value = np.interp(value, [0, knee, 1 - knee, 1], [0, knee / slope, 1 - knee / slope, 1])
    expected = colorsys.hsv_to_rgb((hue + hue_shift) % 1, saturation, value) if selector > 0 else tuple(color)
    image = torch.tensor(color).float().view(1, 1, 3, 1, 1)
    assert apply_color_jitter(image, parameters).flatten().tolist() == pytest.approx(expected, abs=1e-5)


@given(seeds, image_sides, image_sides)
def test_resize_matrices_and_the_fast_filter_match_pillow(seed, height, width):
    preprocessor = get_tiny_policy(None).inputs
    image = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    expected = preprocessor.resize_image(image)
    row_matrix, column_matrix = preprocessor.get_resize_matrices((height, width))
    assert abs(row_matrix @ image[..., 0] @ column_matrix.T - expected[..., 0]).max() < 1.01
    fast_preprocessor = replace(preprocessor, config=replace(preprocessor.config, resize="dvla"))
    assert abs(fast_preprocessor.resize_image(image).astype(int) - expected).max() <= 2


@given(seeds, image_sides, image_sides, st.booleans(), st.booleans())
def test_masks_stay_aligned_with_their_image(seed, height, width, mirror, augment):
    """The image is gray exactly where the mask is set, before preprocessing and after it."""
    preprocessor = get_tiny_policy("vp-fade").inputs
    preprocessor = replace(preprocessor, embodiment=replace(preprocessor.embodiment, mirror=mirror))
    rng = np.random.default_rng(seed)
    top = rng.integers(height // 2)
    left = rng.integers(width // 2)
    mask = np.zeros((height, width), bool)
    mask[top : top + height // 2, left : left + width // 3] = True
    image = np.zeros((height, width, 3), np.uint8)
    image[mask] = 120  # The color jitter would clip white.
    images = {"base": image, "wrist": image}
    observation = preprocessor.preprocess_observation(images, np.zeros(8), Instruction(target=mask), robot_mask=mask)
    parameters = sample_augmentation_parameters(seed) if augment else None
    inputs = preprocessor.collate([observation], augmentation_parameters=parameters)

    channel = inputs.images[0, 0, 0]
    intensity = (channel - channel.min()) / (channel.max() - channel.min())
    transformed_mask = inputs.masks[0, 0]
    assert transformed_mask[intensity > 0.9].all()
    assert not transformed_mask[intensity < 0.1].any()
    assert torch.equal(inputs.keep_mask[0], transformed_mask)


def test_affine_augmentation_applies_to_the_base_camera_only():
    preprocessor = get_tiny_policy("mp-late").inputs
    image = np.zeros((56, 56, 3), np.uint8)
    image[5:20, 5:20] = 200
    observation = preprocessor.preprocess_observation({"base": image, "wrist": image}, np.zeros(8), Instruction("x"))
    original = preprocessor.collate([observation])
    augmented = preprocessor.collate([observation], augmentation_parameters=sample_augmentation_parameters(0))
    original_base, original_wrist = original.images[0, :, 0] > -0.2
    augmented_base, augmented_wrist = augmented.images[0, :, 0] > -0.2
    assert not torch.equal(original_base, augmented_base)
    assert torch.equal(original_wrist, augmented_wrist)


@given(seeds, st.integers(1, 1500), st.integers(1, 1500))
def test_single_pixel_mask_is_not_empty_after_resizing(seed, height, width):
    mask = make_random_mask(np.random.default_rng(seed), height, width, "pixel")
    assert get_tiny_policy(None).inputs.resize_mask(mask).any()
