"""Converts clicks to object masks, and tracks them through a video stream of unbounded length."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dvla.errors import UserError
from dvla.grounding.mask_validation import MAX_AREA_FRACTION, MaskStatus, find_interior_point, validate_mask
from dvla.grounding.sam2_model import ImageFeatures, MemoryBank, StreamingSam2, convert_mask_to_logits
from dvla.grounding.sam2_weights import REPOSITORY, load_sam
from dvla.instruction import ROLES, to_array, to_mask
from dvla.preprocessing.validation import validate_image
from dvla.utils.device import resolve_device, supports_bfloat16

ROBOT_ROLE = "robot"
MAX_OBJECTS = 16
MAX_POINTS_PER_OBJECT = 64  # On one frame. A box counts as two.
IOU_MARGIN = 0.2  # A candidate mask is eligible if its predicted IoU is within this of the highest.

# SAM 2's point labels.
NEGATIVE_LABEL = 0
POSITIVE_LABEL = 1
BOX_TOP_LEFT_LABEL = 2
BOX_BOTTOM_RIGHT_LABEL = 3


class PointPrompt(NamedTuple):
    """A SAM 2 prompt: a position in pixels and one of the point labels."""

    x: float
    y: float
    label: int


@dataclass(eq=False)
class TrackedObject:
    """One object of a `Tracker`, which updates it in place.

    Attributes:
        role: "target", "goal" or "robot".
        mask: (height, width) bool, for the latest frame. Empty unless `status` is "ok".
        status: "ok", "lost" (not visible), "exploded" (implausibly large) or "jumped" (implausibly far).
    """

    # The tracker assigns new values to these fields and never mutates the old ones, so a shallow copy is independent.
    role: str
    mask: np.ndarray = field(repr=False)
    status: MaskStatus = "lost"
    _memory_bank: MemoryBank | None = field(default=None, repr=False)
    _last_valid_mask: np.ndarray | None = field(default=None, repr=False)
    _max_valid_area: int = field(default=0, repr=False)
    _prompts: list[PointPrompt] = field(default_factory=list, repr=False)  # Only those on the frame of `mask`.


# Maps each object of a tracker, in order, to a copy of its state.
type TrackerSnapshot = dict[TrackedObject, TrackedObject]


def get_default_size(image_shape: tuple[int, ...], device: torch.device) -> int:
    """Returns SAM 2's input side in pixels: the image's longer side, rounded up to a multiple of 64.

    The lower limit keeps small objects resolvable. The upper one bounds the latency, which is superlinear in the area.
    """
    size = math.ceil(max(image_shape[:2]) / 64) * 64
    max_size = 640 if device.type == "cpu" else 1024
    return min(max(size, 512), max_size)


def _raise_outside_image(name: str, coordinates: np.ndarray, image_shape: tuple[int, ...]) -> None:
    height, width = image_shape[:2]
    raise UserError(f"{name}={coordinates.tolist()} lies outside the image (width={width}, height={height})")


def _parse_box(box: Any, image_shape: tuple[int, ...]) -> list[PointPrompt]:
    if box is None:
        return []
    coordinates = to_array(box)
    if coordinates.shape != (4,) or coordinates.dtype.kind not in "iuf":
        raise UserError(f"box must be (left, top, right, bottom); got {box!r}")
    height, width = image_shape[:2]
    corners = np.sort(coordinates.reshape(2, 2), axis=0)
    if not ((corners >= 0) & (corners < np.array([width, height]) + 1e-6)).all():
        _raise_outside_image("box", coordinates, image_shape)
    (left, top), (right, bottom) = corners.tolist()
    return [PointPrompt(left, top, BOX_TOP_LEFT_LABEL), PointPrompt(right, bottom, BOX_BOTTOM_RIGHT_LABEL)]


def _parse_points(name: str, points: Any, label: int, image_shape: tuple[int, ...]) -> list[PointPrompt]:
    """Returns a prompt at the center of each pixel in `points`."""
    if points is None:
        return []
    coordinates = to_array(points)
    if coordinates.shape[-1:] != (2,) or coordinates.ndim > 2 or coordinates.dtype.kind not in "iuf":
        raise UserError(f"{name} must be (x, y), or a list of them; got {points!r}")
    height, width = image_shape[:2]
    if not ((coordinates >= 0) & (coordinates < np.array([width, height]))).all():
        _raise_outside_image(name, coordinates, image_shape)
    return [PointPrompt(x + 0.5, y + 0.5, label) for x, y in coordinates.reshape(-1, 2).tolist()]


def _parse_prompts(
    image_shape: tuple[int, ...], point: Any, negative: Any = None, box: Any = None
) -> list[PointPrompt]:
    return [
        *_parse_box(box, image_shape),
        *_parse_points("point", point, POSITIVE_LABEL, image_shape),
        *_parse_points("negative", negative, NEGATIVE_LABEL, image_shape),
    ]


def _upsample_logits(logits: Tensor, image_shape: tuple[int, ...]) -> np.ndarray:
    """Converts (count, side, side) logits to (count, height, width) bool masks."""
    upsampled = F.interpolate(logits[:, None], image_shape[:2], mode="bilinear")[:, 0]
    return (upsampled > 0).cpu().numpy()


def _select_candidate(masks: np.ndarray, predicted_ious: np.ndarray) -> int:
    """Returns the index of the largest eligible mask, since a click usually means an object and not a part of it."""
    area_fractions = masks.mean((1, 2))
    scores = predicted_ious - (area_fractions > MAX_AREA_FRACTION)  # Ranks oversized masks last.
    is_eligible = scores >= scores.max() - IOU_MARGIN
    return int(np.where(is_eligible, area_fractions, -1).argmax())


class Tracker:
    """Segments objects from clicks with SAM 2, and tracks them from frame to frame. Not thread-safe.

    Images are (height, width, 3) uint8 RGB, all of one size. Points are (x, y) in image pixels.

    Attributes:
        network: The SAM 2 model.
        size: The side of the model's input in pixels, or None for `get_default_size`.
        objects: The tracked objects, in the order in which they were added.
    """

    def __init__(self, network: StreamingSam2, size: int | None = None) -> None:
        self.network = network
        self.size = size
        self.objects: list[TrackedObject] = []
        self._latest_image: np.ndarray | None = None
        self._latest_features: ImageFeatures | None = None

    @classmethod
    def load(
        cls, source: str | Path = REPOSITORY, *, device: str | torch.device | None = None, size: int | None = None
    ) -> Self:
        """Loads SAM 2.1 hiera-tiny.

        Args:
            source: A Hugging Face Hub id, a directory or a weights file.
            device: The torch device. None selects the fastest available.
            size: The side of the model's input in pixels. None derives it from the image size.
        """
        if size is not None and size not in range(128, 2049, 32):
            raise UserError(f"size must be a multiple of 32 from 128 to 2048; got {size}")
        device = resolve_device(device)
        dtype = torch.bfloat16 if supports_bfloat16(device) else torch.float32
        return cls(StreamingSam2(load_sam(source), device, dtype), size)

    @property
    def masks(self) -> dict[str, Any]:
        """The arguments for `Instruction(**masks)`: each role's mask, or a list of masks if it has several objects."""
        masks_by_role: dict[str, Any] = {}
        for role in ROLES:
            if masks := self._get_role_masks(role):
                masks_by_role[role] = masks if len(masks) > 1 else masks[0]
        return masks_by_role

    @property
    def robot_mask(self) -> np.ndarray | None:
        """The (height, width) union of the masks with role "robot", or None if there are none."""
        masks = self._get_role_masks(ROBOT_ROLE)
        return np.any(masks, axis=0) if masks else None

    @torch.inference_mode()
    def add(
        self, role: str, image: Any, *, point: Any = None, negative: Any = None, box: Any = None, mask: Any = None
    ) -> TrackedObject:
        """Segments a new object and starts to track it.

        Args:
            role: "target", "goal" or "robot".
            image: The frame that the prompts refer to. It may be older than the last one passed to `update`.
            point: (x, y) on the object, or a list of them.
            negative: (x, y) outside the object, or a list of them.
            box: (left, top, right, bottom) around the object.
            mask: The object's (height, width) mask, instead of `point` and `box`.
        """
        if role not in (*ROLES, ROBOT_ROLE):
            raise UserError(f"unknown role {role!r}; choose from {', '.join(ROLES)}, {ROBOT_ROLE}")
        if len(self.objects) >= MAX_OBJECTS:
            raise UserError(f"a tracker holds at most {MAX_OBJECTS} objects; remove one first")
        image_shape = validate_image(image, "tracker's").shape[:2]
        if mask is not None:
            if point is not None or box is not None:
                raise UserError("a new object needs a point or a box, or else a mask; got both")
            mask = to_mask(mask, role)
            if mask.shape != image_shape or not mask.any():
                raise UserError(
                    f"the {role} mask must be nonempty and have the image's size {image_shape}; "
                    f"got {mask.sum()} set pixels and size {mask.shape}"
                )
            point = find_interior_point(mask)
        prompts = _parse_prompts(image_shape, point, negative, box)
        if not prompts or (point is None and box is None):
            raise UserError("a new object needs a point or a box, or else a mask")

        tracked_object = TrackedObject(role, np.zeros(image_shape, bool))
        features = self._encode_image(image)
        predicted_mask, pointer = self._segment_object(features, image_shape, prompts, prior_mask=mask)
        self._initialize_object(tracked_object, features, prompts, predicted_mask if mask is None else mask, pointer)
        self.objects.append(tracked_object)
        return tracked_object

    def add_lost_object(self, role: str, image_shape: tuple[int, ...]) -> TrackedObject:
        """Adds an object with an empty mask of `image_shape` (height, width). It stays "lost" until `refine`."""
        tracked_object = TrackedObject(role, np.zeros(image_shape[:2], bool))
        self.objects.append(tracked_object)
        return tracked_object

    @torch.inference_mode()
    def refine(
        self,
        tracked_object: TrackedObject,
        image: Any = None,
        *,
        point: Any = None,
        negative: Any = None,
        box: Any = None,
        discard_mask: bool = False,
    ) -> TrackedObject:
        """Corrects the mask of `tracked_object` and returns that object. If it raises, the object is unchanged.

        Args:
            tracked_object: An object that `add` returned.
            image: The frame that the prompts refer to. None means the latest frame.
            point: (x, y) to include in the mask, or a list of them.
            negative: (x, y) to exclude from the mask, or a list of them.
            box: (left, top, right, bottom) around the object.
            discard_mask: Segments from these prompts alone. Implied by `box`, and by a status other than "ok".
        """
        self._require_object(tracked_object)
        image_shape = tracked_object.mask.shape
        prompts = _parse_prompts(image_shape, point, negative, box)
        if not prompts:
            raise UserError("a correction needs a point, a negative point or a box")
        features = self._encode_image(self._latest_image if image is None else image)

        prior_mask = None
        if tracked_object.status == "ok" and box is None and not discard_mask:
            prior_mask = tracked_object.mask
            prompts = _get_prior_prompts(tracked_object, prompts) + prompts
        elif point is None and box is None:
            raise UserError(
                f"the {tracked_object.role} is {tracked_object.status}; correct it with a point on it or a box"
            )
        mask, pointer = self._segment_object(features, image_shape, prompts, prior_mask)
        self._initialize_object(tracked_object, features, prompts, mask, pointer)
        return tracked_object

    @torch.inference_mode()
    def update(self, image: Any) -> dict[str, Any]:
        """Tracks every object into the next frame, `image`, and returns `masks`."""
        if not self.objects:
            return {}
        features = self._encode_image(image)
        memory_banks = {
            tracked_object: tracked_object._memory_bank
            for tracked_object in self.objects
            if tracked_object._memory_bank is not None
        }
        if not memory_banks:
            return self.masks

        logits, pointers = self.network.track_objects(features, list(memory_banks.values()))
        predicted_masks = _upsample_logits(logits, self.objects[0].mask.shape)
        for tracked_object, predicted_mask in zip(memory_banks, predicted_masks, strict=True):
            tracked_object.mask, tracked_object.status = validate_mask(
                predicted_mask, tracked_object._last_valid_mask, tracked_object._max_valid_area
            )
            tracked_object._prompts = []

        frame_memories = self._encode_masks(features, [tracked_object.mask for tracked_object in memory_banks])
        for index, (tracked_object, memory_bank) in enumerate(memory_banks.items()):
            if tracked_object.status == "ok":  # An invalid mask in the memory bank would corrupt later frames.
                tracked_object._memory_bank = memory_bank.with_frame(frame_memories[index], pointers[index])
                tracked_object._last_valid_mask = tracked_object.mask.copy()
                tracked_object._max_valid_area = max(tracked_object._max_valid_area, int(tracked_object.mask.sum()))
        return self.masks

    def remove(self, tracked_object: TrackedObject) -> None:
        """Stops tracking `tracked_object`."""
        self._require_object(tracked_object)
        self.objects.remove(tracked_object)

    def reset(self) -> None:
        """Removes all objects and the cached frame, so that the next image may have another size."""
        self.objects = []
        self._latest_image = None
        self._latest_features = None

    def create_snapshot(self) -> TrackerSnapshot:
        """Returns a dictionary from each object to a copy of its current state. It copies no arrays or tensors.

        The tracker never changes the copies, so any thread may read them.
        """
        return {tracked_object: copy.copy(tracked_object) for tracked_object in self.objects}

    def restore_snapshot(self, snapshot: TrackerSnapshot) -> None:
        """Makes the keys of `snapshot` the tracker's objects, each in its saved state. `snapshot` stays reusable.

        To roll back one object only, restore `tracker.create_snapshot() | {tracked_object: snapshot[tracked_object]}`.
        """
        for tracked_object, saved_state in snapshot.items():
            vars(tracked_object).update(vars(saved_state))
        self.objects = list(snapshot)

    def _get_role_masks(self, role: str) -> list[np.ndarray]:
        return [tracked_object.mask for tracked_object in self.objects if tracked_object.role == role]

    def _require_object(self, tracked_object: TrackedObject) -> None:
        if tracked_object not in self.objects:
            raise UserError(f"{tracked_object!r} is not in this tracker; pass an object that add() returned")

    def _encode_image(self, image: Any) -> ImageFeatures:
        """Caches the latest image's features, so that clicks on it need no second encoder pass."""
        image = validate_image(image, "tracker's")
        if self.objects and image.shape[:2] != self.objects[0].mask.shape:
            raise UserError(
                f"the image has size {image.shape[:2]}, but the tracked masks have size {self.objects[0].mask.shape}; "
                "call reset() before changing cameras"
            )
        if self._latest_image is None or not np.array_equal(self._latest_image, image):
            size = self.size or get_default_size(image.shape, self.network.device)
            if size != self.network.size:
                self.network.set_input_size(size)
            self._latest_features = self.network.encode_image(image)
            self._latest_image = image.copy()
        assert self._latest_features is not None
        return self._latest_features

    def _encode_masks(self, features: ImageFeatures, masks: list[np.ndarray]) -> Tensor:
        """Returns one memory bank frame for each of `masks`."""
        return self.network.encode_memory(features, torch.from_numpy(np.stack(masks)).to(self.network.device).float())

    def _segment_object(
        self,
        features: ImageFeatures,
        image_shape: tuple[int, ...],
        prompts: list[PointPrompt],
        prior_mask: np.ndarray | None,
    ) -> tuple[np.ndarray, Tensor]:
        """Returns the (height, width) mask that `prompts` and `prior_mask` select, and its object pointer."""
        if len(prompts) > MAX_POINTS_PER_OBJECT:
            raise UserError(f"an object takes at most {MAX_POINTS_PER_OBJECT} points on one frame; got {len(prompts)}")
        prior_logits = None
        if prior_mask is not None:
            prior_logits = convert_mask_to_logits(torch.tensor(prior_mask, device=self.network.device).float())
            side = self.network.size // 4
            prior_logits = F.interpolate(prior_logits[None, None], (side, side), mode="bilinear", antialias=True)[0, 0]
        height, width = image_shape
        points = np.array([(prompt.x / width, prompt.y / height) for prompt in prompts])
        labels = [prompt.label for prompt in prompts]
        logits, predicted_ious, pointers = self.network.segment_object(features, points, labels, prior_logits)
        masks = _upsample_logits(logits, image_shape)
        best_index = _select_candidate(masks, predicted_ious.cpu().numpy())
        return masks[best_index], pointers[best_index]

    def _initialize_object(
        self,
        tracked_object: TrackedObject,
        features: ImageFeatures,
        prompts: list[PointPrompt],
        mask: np.ndarray,
        pointer: Tensor,
    ) -> None:
        """Replaces the state of `tracked_object`, so that tracking restarts from `mask` in this frame."""
        tracked_object.mask, tracked_object.status = validate_mask(mask)
        tracked_object._prompts = prompts
        tracked_object._max_valid_area = int(tracked_object.mask.sum())
        tracked_object._last_valid_mask = None
        tracked_object._memory_bank = None
        if tracked_object.status == "ok":
            (frame_memory,) = self._encode_masks(features, [tracked_object.mask])
            tracked_object._last_valid_mask = tracked_object.mask.copy()
            tracked_object._memory_bank = MemoryBank.from_prompted_frame(frame_memory, pointer)


def _get_prior_prompts(tracked_object: TrackedObject, new_prompts: list[PointPrompt]) -> list[PointPrompt]:
    """Returns the object's prompts on this frame, or else a point inside its mask that is far from `new_prompts`."""
    if tracked_object._prompts:
        return tracked_object._prompts
    mask = tracked_object.mask.copy()
    for prompt in new_prompts:
        mask[int(prompt.y), int(prompt.x)] = False
    return _parse_prompts(mask.shape, find_interior_point(mask))
