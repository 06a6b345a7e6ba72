"""Validates the arrays that a user passes to a policy."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from dvla.errors import UserError
from dvla.instruction import to_array

MAX_IMAGE_SIDE_PX = 8192


def validate_array(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Returns a float32 copy of `value`. Raises a UserError that names `name` unless it is finite and has `shape`."""
    array = to_array(value)
    if array.shape != shape or array.dtype.kind not in "fiu":
        raise UserError(f"the {name} is {array.dtype} of shape {array.shape}; pass numbers of shape {shape}")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)  # Datasets store float32, so a constant dimension equals its mean exactly.
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise UserError(f"the {name} is NaN or infinite at index {index}; check its source and pass finite numbers")
    return array


def validate_image(value: Any, camera: str) -> np.ndarray:
    """Returns `value` as an array. Raises a UserError that names `camera` unless it is uint8 (H, W, 3)."""
    image = to_array(value)
    if image.ndim == 3 and image.shape[0] == 3 and image.shape[2] != 3:
        raise UserError(
            f"the {camera} image is channel-first {image.shape}; pass HxWx3, as in image.transpose(1, 2, 0)"
        )
    if image.dtype != np.uint8:
        raise UserError(f"the {camera} image is {image.dtype}; pass uint8 RGB with values from 0 to 255")
    if image.ndim != 3 or image.shape[2] != 3 or image.size == 0 or max(image.shape) > MAX_IMAGE_SIDE_PX:
        raise UserError(
            f"the {camera} image has shape {image.shape}; pass HxWx3 RGB, at most {MAX_IMAGE_SIDE_PX} px a side"
        )
    return image


def validate_camera_images(images: Mapping[str, Any], cameras: Sequence[str]) -> list[np.ndarray]:
    """Returns the validated images in the order of `cameras`. Raises UserError for a missing or unknown camera."""
    if not isinstance(images, Mapping):
        raise UserError(f"images must map camera names to images; pass a dict with the keys {list(cameras)}")
    for camera in cameras:
        if images.get(camera) is None:
            raise UserError(f"the {camera!r} camera is missing; pass images for {list(cameras)}")
    for camera in images:
        if camera not in cameras:
            raise UserError(f"this policy has no {camera!r} camera; pass images for {list(cameras)} only")
    return [validate_image(images[camera], camera) for camera in cameras]


def validate_batch_size(values: Sized, batch_size: int, name: str) -> None:
    """Raises a UserError that names `name` unless `values` has `batch_size` entries, and at least one."""
    if len(values) != batch_size or batch_size == 0:
        raise UserError(
            f"there are {batch_size} states and {len(values)} {name}; pass one of each for every observation"
        )


def split_images(images: Mapping[str, Any], batch_size: int) -> list[dict[str, Any]]:
    """Converts a mapping from camera to `batch_size` images into one mapping for each observation."""
    observations: list[dict[str, Any]] = [{} for _ in range(batch_size)]
    for camera, camera_images in images.items():
        validate_batch_size(camera_images, batch_size, f"{camera} images")
        for index, observation in enumerate(observations):
            observation[camera] = camera_images[index]
    return observations
