"""Describes a robot to a policy: cameras, orientation, dimensions, action convention and statistics."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dvla.errors import UserError

CAMERAS = ("base", "wrist", "wrist2")
MIN_STD = 0.01  # in robot units: bounds the normalized value of a joint that hardly moved in the data
CONSTANT_STD = 1e-5  # A state dimension with a lower std was constant in training. Only other tools store such a std.
MAX_DIMENSIONS = 1024
# The files of release 0.1.0 lack these fields of `Embodiment`.
OPTIONAL_FIELDS = ("camera_shapes", "servo_settings", "gripper_dims", "inference_error")

# A state is accepted within RANGE_STD_COUNT standard deviations of the training mean, or within a margin if that is
# wider. The margins cover the robot's physical range, which a failing policy explores and demonstrations do not.
RANGE_STD_COUNT = 20
ANGLE_MARGIN_RAD = 1.5 * math.pi  # An unwrapped axis-angle stays within 1.3π of a mean near (π, 0, 0).


class StateLayout(NamedTuple):
    """What is known about the dimensions of a robot's state."""

    margins: tuple[float, ...] | None = None  # for each dimension, in robot units
    axis_angle_dims: slice | None = None


# Checkpoints store no layout, so an embodiment's name and state_dim select it.
STATE_LAYOUTS = {
    ("libero", 8): StateLayout((2.5,) * 3 + (ANGLE_MARGIN_RAD,) * 3 + (0.2,) * 2, axis_angle_dims=slice(3, 6)),
    ("ur5e", 7): StateLayout((ANGLE_MARGIN_RAD,) * 6 + (1.5,)),
}


def unwrap_axis_angle(rotation: Any, reference: Any) -> Any:
    """Returns the axis-angle vector of the same rotation that is nearer to `reference`, for NumPy or torch vectors.

    An angle above 2π is returned unchanged: it is in other units, which the range check must see.
    """
    angle = (rotation * rotation).sum() ** 0.5
    is_wrapped = (angle * (angle - math.pi) > (rotation * reference).sum()) & (angle < 2.001 * math.pi)
    return rotation - rotation * is_wrapped * (2 * math.pi / angle.clip(min=1e-6))


@dataclass(frozen=True)
class NormalizationStats:
    """The mean and the standard deviation of each dimension, in robot units."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    epsilon: float = 1e-6  # added to the std; tools differ, which matters where a dimension is constant

    def __post_init__(self) -> None:
        has_equal_lengths = 0 < len(self.mean) == len(self.std)
        if not has_equal_lengths or not np.isfinite([self.mean, self.std]).all() or min(self.std) < 0:
            raise UserError("statistics need a finite mean and a non-negative std for each dimension")
        if not 0 <= self.epsilon < math.inf:
            raise UserError(f"the epsilon of the statistics is {self.epsilon}; it must be finite and non-negative")

    @classmethod
    def from_moments(cls, count: np.ndarray, total: np.ndarray, total_of_squares: np.ndarray) -> Self:
        """Computes statistics from each dimension's count, sum and sum of squares. Each std is at least `MIN_STD`."""
        mean = total / count
        variance = total_of_squares / count - mean**2
        std = np.sqrt(np.maximum(variance, MIN_STD**2))
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    @property
    def scale(self) -> np.ndarray:
        """The divisor of each dimension."""
        return np.array(self.std) + self.epsilon

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Converts `values` (..., dimensions) from robot units to standard scores."""
        return (values - np.array(self.mean)) / self.scale

    def denormalize(self, values: np.ndarray) -> np.ndarray:
        """Converts `values` (..., dimensions) from standard scores to robot units."""
        return values * self.scale + np.array(self.mean)


def _compute_moments(values: np.ndarray) -> np.ndarray:
    """Returns the count, sum and sum of squares of each dimension of `values` (..., D), as float64 (3, D)."""
    rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
    return np.array([np.full(rows.shape[1], len(rows)), rows.sum(0), (rows * rows).sum(0)])


def _parse_json_value(value: Any) -> Any:
    """Converts JSON arrays to tuples and JSON objects to `NormalizationStats`."""
    if isinstance(value, dict):
        return NormalizationStats(tuple(value["mean"]), tuple(value["std"]), value["epsilon"])
    if isinstance(value, list):
        return tuple(_parse_json_value(item) for item in value)
    return value


@dataclass(frozen=True)
class Embodiment:
    """A robot's observations and actions. `EMBODIMENTS` has the built-in ones, and defines their units.

    Attributes:
        name: Identifies the robot in datasets and checkpoints.
        cameras: Names from `CAMERAS`, including "base", in the order that the model reads them.
        state_dim: The size of a state.
        action_dim: The size of an action.
        control_hz: The rate of actions; None if a converted checkpoint does not record it.
        mirror: Whether the model sees the upright view flipped left to right.
        delta_dims: The action dimensions that the model predicts relative to the state at the chunk's start.
        state_stats: The statistics of the training states.
        action_stats: The statistics of the training actions, after the state is subtracted from `delta_dims`.
        camera_shapes: (camera, height, width) of the training images, in pixels; empty if unknown.
        servo_settings: The servo's (lookahead in s, gain) in the training data; None if unknown.
        inference_error: The message that explains why there are no statistics, and the remedy.
        gripper_dims: The action dimensions that command a gripper. Above 0.5, it closes.
    """

    name: str
    cameras: tuple[str, ...]
    state_dim: int
    action_dim: int
    control_hz: float | None = None
    mirror: bool = False
    delta_dims: tuple[int, ...] = ()
    state_stats: NormalizationStats | None = None
    action_stats: NormalizationStats | None = None
    camera_shapes: tuple[tuple[str, int, int], ...] = ()
    servo_settings: tuple[float, float] | None = None
    inference_error: str | None = field(default=None, compare=False)
    gripper_dims: tuple[int, ...] = (-1,)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise UserError(f"the embodiment's name is {self.name!r:.40}; it must be a string")
        if any(len(shape) != 3 or min(shape[1:]) < 1 for shape in self.camera_shapes):
            raise UserError(f"camera_shapes is {self.camera_shapes!r:.80}; each entry must be (camera, height, width)")
        if self.servo_settings is not None and (len(self.servo_settings) != 2 or np.isnan(self.servo_settings).any()):
            raise UserError(f"servo_settings is {self.servo_settings!r:.40}; it must be (lookahead, gain) or None")
        for name, size in (("state_dim", self.state_dim), ("action_dim", self.action_dim)):
            if size not in range(MAX_DIMENSIONS + 1):
                raise UserError(f"{name} is {size!r:.40}; it must be an integer of at most {MAX_DIMENSIONS}")
        if self.control_hz is not None and not 0 < self.control_hz < math.inf:
            raise UserError(f"control_hz is {self.control_hz}; it must be positive and finite, or None if unknown")
        if self.mirror not in (False, True):
            raise UserError(f"mirror is {self.mirror!r:.40}; it must be true or false")
        if "base" not in self.cameras or len(set(self.cameras) & set(CAMERAS)) < len(self.cameras):
            raise UserError(f"cameras must include 'base' and be distinct names from {CAMERAS}, not {self.cameras}")
        if not set(self.delta_dims) <= set(range(min(self.state_dim, self.action_dim))):
            raise UserError(f"delta_dims must index both the state and the action, and {self.delta_dims} do not")
        for stats, size in ((self.state_stats, self.state_dim), (self.action_stats, self.action_dim)):
            if stats and len(stats.mean) != size:
                raise UserError(f"{self.name} needs statistics for {size} dimensions, not {len(stats.mean)}")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict` after JSON serialization. Only `OPTIONAL_FIELDS` may be absent."""
        names = [entry.name for entry in fields(cls) if entry.name in values or entry.name not in OPTIONAL_FIELDS]
        return cls(**{name: _parse_json_value(values[name]) for name in names})

    @property
    def cameras_base_first(self) -> tuple[str, ...]:
        """The cameras in the order of a batch: the base camera first."""
        return "base", *(camera for camera in self.cameras if camera != "base")

    @property
    def axis_angle_dims(self) -> slice | None:
        """The state dimensions that hold an axis-angle rotation, if any are known to."""
        return self._get_state_layout().axis_angle_dims

    def with_statistics(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        """Returns a copy with the statistics of `batches`.

        Args:
            batches: Pairs of states (N, state_dim) and action chunks (N, horizon, action_dim), in robot units.
        """
        state_moments = np.zeros((3, self.state_dim))
        action_moments = np.zeros((3, self.action_dim))
        for states, chunks in batches:
            state_moments += _compute_moments(states)
            action_moments += _compute_moments(chunks - self._get_delta_offset(states))
        return replace(
            self,
            state_stats=NormalizationStats.from_moments(*state_moments),
            action_stats=NormalizationStats.from_moments(*action_moments),
            inference_error=None,
        )

    def without_statistics(self, inference_error: str | None = None) -> Self:
        """Returns a copy that can start a training run, and whose `require_statistics` raises `inference_error`."""
        return replace(self, state_stats=None, action_stats=None, inference_error=inference_error)

    def require_statistics(self) -> tuple[NormalizationStats, NormalizationStats]:
        """Returns `state_stats` and `action_stats`. Raises UserError if either is None."""
        if self.state_stats is None or self.action_stats is None:
            raise UserError(
                self.inference_error
                or "this policy has no statistics, so it cannot use robot units; train it with train.py --init"
            )
        return self.state_stats, self.action_stats

    def compute_state_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the minimum and the maximum of each state dimension that a policy accepts, in robot units."""
        stats, _ = self.require_statistics()
        # With unknown units, the median std gives the scale of the dimensions that hardly varied.
        default_margin = max(ANGLE_MARGIN_RAD, RANGE_STD_COUNT * float(np.median(stats.std)))
        margins = self._get_state_layout().margins or default_margin
        tolerances = np.maximum(RANGE_STD_COUNT * np.array(stats.std), margins)
        return np.array(stats.mean) - tolerances, np.array(stats.mean) + tolerances

    def validate_state(self, state: np.ndarray) -> np.ndarray:
        """Returns `state` with its axis-angle unwrapped as in training. Raises UserError if it is out of bounds."""
        stats, _ = self.require_statistics()
        state = state.copy()
        if dims := self.axis_angle_dims:
            state[dims] = unwrap_axis_angle(state[dims], np.array(stats.mean[dims]))
        minimum, maximum = self.compute_state_bounds()
        is_outside = (state < minimum) | (state > maximum)
        if is_outside.any():
            index = int(is_outside.argmax())
            raise UserError(
                f"state dimension {index} is {state[index]:.6g}, far outside the training range of "
                f"{stats.mean[index]:.3g} ± {stats.std[index]:.3g} (mean ± std), and the policy accepts "
                f"{minimum[index]:.3g} to {maximum[index]:.3g}; check the units and the order of the state"
            )
        return state

    def encode_state(self, states: np.ndarray) -> np.ndarray:
        """Normalizes `states` (..., state_dim). A constant dimension gives 0, as in training, whatever its noise."""
        stats, _ = self.require_statistics()
        return (states - np.array(stats.mean)) / self.compute_state_scale()

    def compute_state_scale(self) -> np.ndarray:
        """Returns the divisor of each state dimension, which is infinite for a constant one."""
        stats, _ = self.require_statistics()
        return np.where(np.array(stats.std) < CONSTANT_STD, np.inf, stats.scale)

    def encode_actions(self, chunks: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Normalizes `chunks` (B, horizon, action_dim) that start at `states` (B, state_dim), both in robot units."""
        _, stats = self.require_statistics()
        return stats.normalize(chunks - self._get_delta_offset(states))

    def decode_actions(self, chunks: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Inverts `encode_actions`. It drops any padding of `chunks` beyond action_dim."""
        _, stats = self.require_statistics()
        return stats.denormalize(chunks[..., : self.action_dim]) + self._get_delta_offset(states)

    def _get_delta_offset(self, states: np.ndarray) -> np.ndarray:
        """Returns (B, 1, action_dim): the state in `delta_dims`, and zero elsewhere."""
        offset = np.zeros((len(states), 1, self.action_dim))
        offset[:, 0, self.delta_dims] = states[:, self.delta_dims]
        return offset

    def _get_state_layout(self) -> StateLayout:
        return STATE_LAYOUTS.get((self.name, self.state_dim), StateLayout())


# LIBERO. State: gripper position (m), axis-angle (rad), two finger joints (m).
#         Action: six OSC_POSE deltas in [-1, 1], then the gripper (-1 open, +1 closed).
# UR5e.   State and action: six joints (rad), then the gripper (0 open, 1 closed).
EMBODIMENTS = {
    "libero": Embodiment("libero", ("base", "wrist"), state_dim=8, action_dim=7, control_hz=20, mirror=True),
    "ur5e": Embodiment(
        "ur5e", ("base", "wrist"), state_dim=7, action_dim=7, control_hz=30, delta_dims=(0, 1, 2, 3, 4, 5)
    ),
}


def is_libero_state(state_mean: Sequence[float]) -> bool:
    """Returns whether the mean of each state dimension is LIBERO's. Zeros after the first 8 are padding.

    LIBERO's gripper points down, with an axis-angle near (π, 0, 0), and its two finger joints mirror each other.
    """
    if len(state_mean) < 8 or any(state_mean[8:]):
        return False
    return 2.5 < state_mean[3] < 3.5 and state_mean[6] > 0 > state_mean[7]


def find_embodiment(embodiment: str | Embodiment) -> Embodiment:
    """Returns the built-in embodiment of this name, or `embodiment` itself if it is an `Embodiment`."""
    if isinstance(embodiment, Embodiment):
        return embodiment
    if embodiment not in EMBODIMENTS:
        raise UserError(
            f"unknown embodiment {embodiment!r}; choose from {', '.join(EMBODIMENTS)}, or pass an Embodiment"
        )
    return EMBODIMENTS[embodiment]
