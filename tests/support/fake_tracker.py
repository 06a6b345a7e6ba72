"""Synthetic camera frames with two colored squares, and a tracker that segments them by color."""

import numpy as np
import torch

from dvla.grounding import Tracker
from dvla.grounding.sam2_model import ImageFeatures
from dvla.robot.clock import get_clock

IMAGE_SHAPE = (96, 128)
# The default centers (x, y) of the squares, as fractions of the image.
RED = (0.25, 0.5)
BLUE = (0.75, 0.5)


def make_frame(frame_index=0, shape=IMAGE_SHAPE, red=RED, blue=BLUE):
    """Draws squares at `red` and `blue`, or omits one for None. The top rows vary by frame, like sensor noise."""
    height, width = shape
    half_side = height // 10
    image = np.full((height, width, 3), 128, np.uint8)
    image[:8] = 100 + 7 * (frame_index % 9)
    for color, center in (((220, 30, 30), red), ((30, 30, 220), blue)):
        if center:
            column = round(center[0] * width)
            row = round(center[1] * height)
            image[row - half_side : row + half_side, column - half_side : column + half_side] = color
    return image


class FakeSam2:
    """Replaces StreamingSam2: an object consists of all the pixels that have the clicked color."""

    device = torch.device("cpu")

    def __init__(self):
        self.size = 0
        self.delay_s = 0
        self.encode_count = 0

    def set_input_size(self, size):
        self.size = size

    def encode_image(self, image):
        if self.delay_s:
            get_clock().sleep(self.delay_s)
        self.encode_count += 1
        stride = max(len(image) // IMAGE_SHAPE[0], 1)
        return ImageFeatures(torch.tensor(image[::stride, ::stride].copy()).float(), [])

    def segment_object(self, features, points, labels, hint):
        positive_points = points[[label != 0 for label in labels]]
        height, width = features.coarse.shape[:2]
        column, row = (positive_points.mean(0) * (width, height)).astype(int)
        colors = features.coarse[row, column][None]
        return self._compute_logits(features, colors), torch.ones(1), colors

    def track_objects(self, features, memories):
        colors = torch.stack([memory.pointers[0] for memory in memories])
        return self._compute_logits(features, colors), colors

    def encode_memory(self, features, masks):
        return torch.zeros(len(masks), 99, 64)

    def _compute_logits(self, features, colors):
        return 60 - (features.coarse - colors[:, None, None]).abs().amax(-1)


def make_color_tracker():
    return Tracker(FakeSam2())
