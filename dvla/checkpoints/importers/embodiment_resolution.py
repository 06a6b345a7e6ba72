"""Resolves a checkpoint's embodiment from its files, its statistics and the caller's arguments.

A convention that changes the actions is never guessed. If it is undetermined, the embodiment gets no statistics and an
`inference_error` that names the argument to pass, so the checkpoint can start a training run but cannot act.
"""

import logging
import re
from dataclasses import replace

import numpy as np

from dvla.checkpoints.importers.metadata import SourceMetadata
from dvla.embodiment import CAMERAS, EMBODIMENTS, Embodiment, NormalizationStats, find_embodiment
from dvla.errors import UserError

UNKNOWN_EMBODIMENT = Embodiment("unknown", ("base",), 0, 0)
LIBERO_POSE_DIMS = (0, 1, 2, 3, 4, 5)
LIBERO_RELATIVE_ROTATION_THRESHOLD = -1.5  # The first rotation's mean is near -π if relative, and else near 0.
MEAN_TOLERANCE = 0.02  # in robot units, added to the state's std; covers the tracking error of a stationary joint
MAX_GRIPPER_FRACTION = 0.25  # of the action dimensions; grippers are absolute under either convention
DELTA_DIMS_REMEDY = (
    "load the original checkpoint with delta_dims= set to the indices of the actions that are offsets from the state, "
    "or delta_dims=() if none is"
)
log = logging.getLogger(__name__)


class UndeterminedConventionError(UserError):
    """The checkpoint loads but cannot act. The message becomes the embodiment's `inference_error`."""


def resolve_embodiment(
    metadata: SourceMetadata, requested: Embodiment | None, delta_dims: tuple[int, ...] | None
) -> Embodiment:
    """Returns the embodiment of another tool's checkpoint.

    Args:
        metadata: What the checkpoint's files record.
        requested: The caller's embodiment, if any. One that has statistics overrides the files.
        delta_dims: The caller's relative action dimensions, if any.
    """
    if requested and requested.state_stats and requested.action_stats:
        return requested if delta_dims is None else replace(requested, delta_dims=delta_dims)
    is_user_defined = requested is not None and requested is not EMBODIMENTS.get(requested.name)
    embodiment = UNKNOWN_EMBODIMENT
    try:
        embodiment = requested or _select_embodiment(metadata)
        if embodiment is EMBODIMENTS["ur5e"]:  # openpi's ran at 20 Hz and the paper's at 30, and no file records which.
            embodiment = replace(embodiment, control_hz=None)
        embodiment = _attach_statistics(embodiment, metadata)
        cameras = _resolve_cameras(metadata.camera_keys, embodiment, is_user_defined)
        delta_dims = _resolve_delta_dims(embodiment, metadata.delta_dims, delta_dims)
    except UndeterminedConventionError as error:
        return embodiment.without_statistics(str(error))
    log.info(f"embodiment: {embodiment.name}, with mirror={embodiment.mirror} and delta_dims={delta_dims}")
    return replace(embodiment, cameras=cameras, delta_dims=delta_dims)


def resolve_native_embodiment(
    stored: Embodiment, requested: str | Embodiment | None, delta_dims: tuple[int, ...] | None
) -> Embodiment:
    """Returns the embodiment of a native checkpoint. Raises UserError for an argument that contradicts it.

    Args:
        stored: The embodiment in the checkpoint's config.
        requested: The caller's embodiment or preset name, if any.
        delta_dims: The caller's relative action dimensions, if any.
    """
    if stored.action_stats is None:  # A converted base model suits any robot.
        embodiment = stored if requested is None else find_embodiment(requested)
        if embodiment.action_stats is None:
            return replace(embodiment, inference_error=stored.inference_error)
        return embodiment if delta_dims is None else replace(embodiment, delta_dims=delta_dims)
    untrained = replace(stored.without_statistics(), camera_shapes=(), servo_settings=None)
    if requested not in (None, stored.name, stored, untrained):
        raise UserError(f"the checkpoint was trained for its own {stored.name} embodiment; omit embodiment=")
    # Release 0.1.0 converted every openpi UR5e checkpoint as relative, even one with absolute targets.
    if stored.delta_dims and _infer_joint_delta_dims(stored, stored.delta_dims) == ():
        if delta_dims is not None:
            return replace(stored, delta_dims=delta_dims)
        return stored.without_statistics(
            f"the checkpoint records delta_dims={stored.delta_dims}, but has the statistics of absolute targets; "
            f"{DELTA_DIMS_REMEDY}"
        )
    if delta_dims not in (None, stored.delta_dims):
        raise UserError(f"the checkpoint records delta_dims={stored.delta_dims}; omit delta_dims=")
    return stored


def _select_embodiment(metadata: SourceMetadata) -> Embodiment:
    """Returns the embodiment that the files identify, without statistics."""
    if metadata.embodiment:
        return metadata.embodiment
    if metadata.inference_error or metadata.state_stats is None or metadata.action_stats is None:
        return UNKNOWN_EMBODIMENT
    if metadata.has_libero_state:
        raise UndeterminedConventionError(
            "the checkpoint has LIBERO's state, but does not show whether its images are mirrored; load the original "
            "with embodiment='libero' if they are, as in openpi's and LeRobot's data, or else with an Embodiment"
        )
    if metadata.camera_keys is None:
        raise UserError("the checkpoint does not name its robot; pass embodiment='libero', 'ur5e' or an Embodiment")
    return Embodiment("custom", ("base",), len(metadata.state_stats.mean), len(metadata.action_stats.mean))


def _attach_statistics(embodiment: Embodiment, metadata: SourceMetadata) -> Embodiment:
    if metadata.inference_error:
        raise UndeterminedConventionError(metadata.inference_error)
    state_stats = _remove_padding(metadata.state_stats, embodiment.state_dim)
    action_stats = _remove_padding(metadata.action_stats, embodiment.action_dim)
    recorded = metadata.embodiment
    is_other_preset = recorded is not None and embodiment.name in EMBODIMENTS and recorded.name != embodiment.name
    if state_stats is None or action_stats is None or is_other_preset:
        robot_name = "any robot" if embodiment is UNKNOWN_EMBODIMENT else embodiment.name
        raise UndeterminedConventionError(
            f"the checkpoint has no statistics for {robot_name}, so it cannot use robot units; "
            "pass an embodiment= with statistics, or use it with train.py --init"
        )
    return replace(embodiment, state_stats=state_stats, action_stats=action_stats, inference_error=None)


def _remove_padding(stats: NormalizationStats | None, size: int) -> NormalizationStats | None:
    """Returns the first `size` dimensions of `stats`, or None if they belong to a robot of another size.

    openpi's older files are padded to 32 dimensions with zeros.
    """
    if stats is None or len(stats.mean) < size or any(stats.mean[size:] + stats.std[size:]):
        return None
    is_last_dimension_padding = len(stats.mean) > size and stats.mean[size - 1] == stats.std[size - 1] == 0
    if is_last_dimension_padding:
        return None
    return replace(stats, mean=stats.mean[:size], std=stats.std[:size])


def _resolve_cameras(keys: list[str] | None, embodiment: Embodiment, is_user_defined: bool) -> tuple[str, ...]:
    """Returns dvla's camera name for each of the source's `keys`."""
    if keys is None:
        return embodiment.cameras
    if not 1 <= len(keys) <= len(CAMERAS):
        raise UndeterminedConventionError(
            f"the checkpoint reads {len(keys)} cameras, {keys}, and dvla supports 1 to {len(CAMERAS)}; "
            "use it with train.py --init"
        )
    cameras = _infer_cameras(keys, embodiment.name)
    if cameras is None and is_user_defined and len(embodiment.cameras) == len(keys):
        cameras = embodiment.cameras
    if cameras is None:
        raise UndeterminedConventionError(
            f"the names {keys} do not show which camera is which; load the original checkpoint with "
            f"embodiment=dvla.Embodiment(...), whose cameras gives one of {CAMERAS} to each, in that order"
        )
    log.info("cameras: " + ", ".join(f"{camera} = {key}" for camera, key in zip(cameras, keys, strict=True)))
    return cameras


def _infer_cameras(keys: list[str], embodiment_name: str) -> tuple[str, ...] | None:
    """Returns None unless `keys` name one fixed camera, and wrist cameras that can be distinguished."""
    if len(keys) == 1:
        return ("base",)
    wrist_pattern = "wrist|hand|gripper|image2$" if embodiment_name == "libero" else "wrist|hand|gripper"
    wrist_keys = [key for key in keys if re.search(wrist_pattern, key.lower())]
    if len(keys) != len(wrist_keys) + 1:
        return None
    camera_by_key = dict.fromkeys(wrist_keys, "wrist")
    if len(wrist_keys) > 1:
        right_keys = [key for key in wrist_keys if "right" in key.lower()]
        if len(right_keys) != 1:
            return None
        camera_by_key[right_keys[0]] = "wrist2"
    return tuple(camera_by_key.get(key, "base") for key in keys)


def _resolve_delta_dims(
    embodiment: Embodiment, recorded_dims: tuple[int, ...] | None, requested_dims: tuple[int, ...] | None
) -> tuple[int, ...]:
    if requested_dims is not None:
        if recorded_dims and requested_dims != recorded_dims:
            raise UserError(f"the checkpoint records delta_dims={recorded_dims}; omit delta_dims=")
        return requested_dims
    if embodiment.axis_angle_dims and not recorded_dims:
        # openpi's pi0_libero subtracts the pose from its commands. Those lie in [-1, 1], and the rotation is near π.
        _, action_stats = embodiment.require_statistics()
        return LIBERO_POSE_DIMS if action_stats.mean[3] < LIBERO_RELATIVE_ROTATION_THRESHOLD else ()
    delta_dims = _infer_delta_dims(embodiment) if recorded_dims is None else recorded_dims
    if delta_dims is None:
        raise UndeterminedConventionError(
            "the checkpoint does not record which actions are relative to the state, and its statistics do not confirm "
            f"delta_dims={embodiment.delta_dims}; {DELTA_DIMS_REMEDY}"
        )
    return delta_dims


def _infer_delta_dims(embodiment: Embodiment) -> tuple[int, ...] | None:
    """Returns the relative dimensions of a checkpoint that does not record them, or None if they are undetermined."""
    preset_dims = EMBODIMENTS[embodiment.name].delta_dims if embodiment.name in EMBODIMENTS else ()
    if joint_dims := embodiment.delta_dims or preset_dims:
        inferred_dims = _infer_joint_delta_dims(embodiment, joint_dims)
        if embodiment.delta_dims == preset_dims:
            return inferred_dims
        # The caller chose these dimensions. They are accepted unless the statistics contradict them.
        return embodiment.delta_dims if inferred_dims in (None, embodiment.delta_dims) else None
    # A mean near 0 fits both offsets and velocities, so for an unknown robot only absolute targets can be recognized.
    fits_absolute, fits_relative = _compare_means(embodiment)
    is_mostly_absolute = np.mean(fits_absolute & ~fits_relative) > MAX_GRIPPER_FRACTION
    has_relative_dimension = (fits_relative & ~fits_absolute).any()
    return () if is_mostly_absolute and not has_relative_dimension else None


def _infer_joint_delta_dims(embodiment: Embodiment, joint_dims: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns `joint_dims` if the statistics fit only offsets, () if they fit only absolute targets, or else None."""
    fits_absolute, fits_relative = _compare_means(embodiment)
    all_fit_absolute = fits_absolute[list(joint_dims)].all()
    all_fit_relative = fits_relative[list(joint_dims)].all()
    if all_fit_absolute == all_fit_relative:
        return None
    return joint_dims if all_fit_relative else ()


def _compare_means(embodiment: Embodiment) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each dimension, whether the action's mean fits an absolute target, and whether it fits an offset."""
    state_stats, action_stats = embodiment.require_statistics()
    size = min(embodiment.state_dim, embodiment.action_dim)
    tolerance = np.array(state_stats.std[:size]) + MEAN_TOLERANCE
    action_mean = np.array(action_stats.mean[:size])
    fits_absolute = abs(action_mean - state_stats.mean[:size]) <= tolerance
    fits_relative = abs(action_mean) <= tolerance
    return fits_absolute, fits_relative
