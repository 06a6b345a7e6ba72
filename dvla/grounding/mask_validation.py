"""Removes spurious components from a tracked mask, and detects tracking failures."""

from typing import Literal

import numpy as np
from scipy import ndimage

MaskStatus = Literal["ok", "lost", "exploded", "jumped"]

MIN_COMPONENT_FRACTION = 0.1  # Of the largest connected component's area.
MAX_AREA_FRACTION = 0.5  # Of the image's area.
MAX_AREA_GROWTH = 4  # Multiplies the object's largest valid area so far.
AREA_GROWTH_MARGIN_FRACTION = 0.01  # Of the image's area. Added to the growth limit, which is tight for small objects.
MAX_DISPLACEMENT_FRACTION = 0.05  # Of the image's diagonal. Limits the gap between consecutive bounding boxes.


def find_interior_point(mask: np.ndarray) -> tuple[int, int]:
    """Returns the pixel (x, y) of the (height, width) `mask` that is farthest from its boundary."""
    distances = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(distances.argmax(), mask.shape)
    return int(x), int(y)


def _compute_component_gaps(labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the distance in pixels from each labeled component's bounding box to that of the nonempty `mask`."""
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    boxes = ndimage.find_objects(labels)
    component_min = np.array([(row_slice.start, column_slice.start) for row_slice, column_slice in boxes])
    component_max = np.array([(row_slice.stop - 1, column_slice.stop - 1) for row_slice, column_slice in boxes])
    gaps = np.maximum(component_min - (rows[-1], columns[-1]), (rows[0], columns[0]) - component_max).clip(min=0)
    return np.hypot(gaps[:, 0], gaps[:, 1])


def validate_mask(
    mask: np.ndarray, last_valid_mask: np.ndarray | None = None, max_valid_area: int = 0
) -> tuple[np.ndarray, MaskStatus]:
    """Drops the components of `mask` that are too small or too far away, and classifies the rest.

    Args:
        mask: The predicted mask, (height, width) bool.
        last_valid_mask: The object's latest "ok" mask, if any.
        max_valid_area: The largest area of its "ok" masks in pixels, or 0 if there were none.

    Returns:
        The filtered mask and its status. The mask is empty unless the status is "ok".
    """
    labels, component_count = ndimage.label(mask, np.ones((3, 3)))
    if component_count == 0:
        return mask, "lost"
    areas = np.bincount(labels[mask], minlength=component_count + 1)  # Index 0 is the background, with area 0.
    is_kept = areas >= MIN_COMPONENT_FRACTION * areas.max()
    if last_valid_mask is not None:
        max_gap = MAX_DISPLACEMENT_FRACTION * np.hypot(*mask.shape)
        is_kept[1:] &= _compute_component_gaps(labels, last_valid_mask) <= max_gap

    area = areas[is_kept].sum()
    max_area = MAX_AREA_FRACTION * mask.size
    if max_valid_area:
        max_area = min(max_area, MAX_AREA_GROWTH * max_valid_area + AREA_GROWTH_MARGIN_FRACTION * mask.size)
    if area > max_area:
        return np.zeros_like(mask), "exploded"
    return is_kept[labels], "ok" if area else "jumped"
