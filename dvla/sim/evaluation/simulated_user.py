"""A simulated user who gives SAM 2 one click on each object."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from dvla.grounding import TrackedObject, Tracker
from dvla.grounding.mask_validation import find_interior_point
from dvla.sim.libero.sensors import SceneSensors

MIN_CLICKABLE_AREA_PX = 10


@cache
def load_tracker(source: str, device: str) -> Tracker:
    """Returns this process's tracker for the SAM 2 weights at `source`."""
    return Tracker.load(source, device=device)


class SimulatedUser:
    """Clicks the interior of each object in `names` when it first becomes visible, and never corrects a mask.

    Attributes:
        mask_ious: The IoU of each returned mask with the exact one, unless both are empty.
    """

    def __init__(self, scene: SceneSensors, names: Sequence[str], tracker: Tracker) -> None:
        self.scene = scene
        self.names = names
        self.tracker = tracker
        self.tracked_objects: dict[str, TrackedObject] = {}
        self.mask_ious: list[float] = []
        tracker.reset()

    def track_masks(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each object's mask (H, W) in the base camera's current `image`. It is empty before the click."""
        self.tracker.update(image)
        masks = {}
        for name, exact_mask in self.scene.render_masks(self.names).items():
            if name not in self.tracked_objects and exact_mask.sum() >= MIN_CLICKABLE_AREA_PX:
                self.tracked_objects[name] = self.tracker.add("target", image, point=find_interior_point(exact_mask))
            mask = self.tracked_objects[name].mask if name in self.tracked_objects else np.zeros_like(exact_mask)
            union_area = (mask | exact_mask).sum()
            if union_area > 0:
                self.mask_ious.append((mask & exact_mask).sum() / union_area)
            masks[name] = mask
        return masks
