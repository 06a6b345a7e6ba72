"""Selects a dataset's camera, state and action columns. An ambiguous choice raises an error that names the flag."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from dvla.data import schema
from dvla.data.metadata import DatasetMetadata
from dvla.embodiment import CAMERAS
from dvla.errors import UserError

SKIP_INVALID = "invalid"  # the value of --skip-episodes that excludes every episode that fails validation
WRIST_CAMERA_PATTERN = "wrist|hand|gripper"
SEGMENTATION_PATTERN = "mask|seg"
NUMERIC_DTYPE_PREFIXES = ("float", "int", "uint", "bool")


@dataclass(frozen=True)
class ColumnMapping:
    """How to read a LeRobot dataset. These are detected automatically; an error names any that you must set."""

    cameras: tuple[str, ...] = ()
    """One to three image columns: the fixed base camera, then the wrist camera, then a second wrist camera."""
    state: tuple[str, ...] = ()
    """The column that holds the robot's state. Several columns are concatenated in the given order."""
    action: tuple[str, ...] = ()
    """The column that holds the actions. Several columns are concatenated in the given order."""
    embodiment: Literal["libero", "ur5e", "custom"] | None = None
    """The robot that the dataset was recorded on. Use custom for any other robot: its actions are used as stored."""
    delta_dims: tuple[int, ...] | None = None
    """Indices of the action dimensions to predict as offsets from the current state, such as absolute joint targets.
    Default: the six joints for ur5e, otherwise none."""
    mirrored: bool | None = None
    """Whether the stored images are flipped left to right. Default: True for LeRobot's and openpi's LIBERO datasets,
    otherwise False."""
    skip_episodes: tuple[str, ...] = ()
    """Episodes to exclude. Each is an episode index, DATASET:INDEX if there are several datasets, or the word invalid
    for every episode that fails validation."""


def _resolve_name(name: str, keys: list[str]) -> str:
    """Expands the last component of a feature key to the whole key, if that is unique. Otherwise returns `name`."""
    matches = [key for key in keys if key.rpartition(".")[2] == name]
    if name not in keys and len(matches) == 1:
        return matches[0]
    return name


def _select_keys(
    metadata: DatasetMetadata,
    flag: str,
    requested_names: tuple[str, ...],
    valid_keys: list[str],
    default_keys: list[str],
) -> list[str]:
    """Resolves the values of `--{flag}` to distinct elements of `valid_keys`. Without any, returns `default_keys`."""
    selected_keys = [_resolve_name(name, valid_keys) for name in requested_names] or default_keys
    is_distinct = len(set(selected_keys)) == len(selected_keys)
    if selected_keys and is_distinct and set(selected_keys) <= set(valid_keys):
        return selected_keys
    if requested_names:
        problem = f"--{flag} {' '.join(requested_names)} is invalid for {metadata.root}"
    else:
        problem = f"cannot determine the {flag} of {metadata.root}"
    raise UserError(f"{problem}; pass --{flag} with names from {', '.join(valid_keys) or 'another dataset'}")


def restrict_overrides(metadata: DatasetMetadata, overrides: ColumnMapping) -> ColumnMapping:
    """Returns the overrides that apply to a native dataset in a mix. The others describe an external dataset."""
    keys = list(metadata.features)

    def restrict_names(names: tuple[str, ...]) -> tuple[str, ...]:
        return names if all(_resolve_name(name, keys) in keys for name in names) else ()

    return replace(
        overrides,
        cameras=restrict_names(overrides.cameras),
        state=restrict_names(overrides.state),
        action=restrict_names(overrides.action),
        mirrored=None,
    )


def _is_color(feature: dict[str, Any]) -> bool:
    """Whether the first or the last axis holds RGB or RGBA channels."""
    shape = feature["shape"]
    return len(shape) == 3 and (shape[0] in (3, 4) or shape[2] in (3, 4))


def _is_depth_map(key: str, feature: dict[str, Any]) -> bool:
    for section_name in ("info", "video_info"):
        section = feature.get(section_name)
        if isinstance(section, dict) and (section.get("is_depth_map") or section.get("video.is_depth_map")):
            return True
    return "depth" in key.lower() and not _is_color(feature)


def _order_cameras(keys: list[str]) -> list[str]:
    """Returns the base camera and then the wrist cameras, or an empty list if the names are ambiguous."""
    if len(keys) == 1:
        return keys
    wrist_keys = [key for key in keys if re.search(WRIST_CAMERA_PATTERN, key.lower()) or key.endswith(".image2")]
    wrist_keys.sort(key=lambda key: ("right" in key.lower(), key))
    fixed_keys = [key for key in keys if key not in wrist_keys]
    if len(fixed_keys) != 1 or len(keys) > len(CAMERAS):
        return []
    return fixed_keys + wrist_keys


def _find_default_cameras(features: dict[str, dict[str, Any]]) -> list[str]:
    """Omits depth maps and segmentations, and also grayscale cameras if they make the order ambiguous."""
    color_keys = []
    grayscale_keys = []
    for key, feature in features.items():
        if _is_color(feature):
            if "depth" not in key.lower():
                color_keys.append(key)
        elif not re.search(SEGMENTATION_PATTERN, key.lower()):
            grayscale_keys.append(key)
    return _order_cameras(color_keys + grayscale_keys) or _order_cameras(color_keys)


def find_cameras(metadata: DatasetMetadata, requested_names: tuple[str, ...], is_native: bool) -> dict[str, str]:
    """Returns the feature key of each camera, in the order of CAMERAS.

    Args:
        metadata: Of the dataset.
        requested_names: The values of --cameras. If empty, the cameras are selected by their names.
        is_native: Whether dvla recorded the dataset. Its cameras keep their names, which identify them on the robot.
    """
    if len(requested_names) > len(CAMERAS):
        raise UserError(
            f"--cameras takes at most {len(CAMERAS)} columns (base, wrist and a second wrist); "
            f"got {len(requested_names)}"
        )
    features = {
        key: feature
        for key, feature in metadata.features.items()
        if feature["dtype"] in ("video", "image") and not _is_depth_map(key, feature)
    }
    selected_keys = _select_keys(metadata, "cameras", requested_names, list(features), _find_default_cameras(features))
    if not is_native:
        return dict(zip(CAMERAS, selected_keys, strict=False))
    native_keys = {camera: schema.IMAGE_COLUMN.format(camera) for camera in CAMERAS}
    cameras = {camera: key for camera, key in native_keys.items() if key in selected_keys}
    if "base" not in cameras or list(cameras.values()) != selected_keys:
        raise UserError(f"--cameras for {metadata.root} must start with base and follow the order {', '.join(CAMERAS)}")
    return cameras


def find_numeric_columns(
    metadata: DatasetMetadata, flag: Literal["state", "action"], requested_names: tuple[str, ...]
) -> list[str]:
    """Returns the feature keys of the state or of the action.

    Args:
        metadata: Of the dataset.
        flag: Which of the two to find.
        requested_names: The values of that flag. If empty, the only column with a matching name is selected.
    """
    numeric_keys = []
    for key, feature in metadata.features.items():
        is_index = key in ("timestamp", "index") or key.endswith("_index")
        if feature["dtype"].startswith(NUMERIC_DTYPE_PREFIXES) and not is_index:
            numeric_keys.append(key)
    candidates = [key for key in numeric_keys if key in (flag, f"{flag}s", f"observation.{flag}")]
    if not candidates:
        candidates = [key for key in numeric_keys if flag in key.lower()]
    default_keys = candidates if len(candidates) == 1 else []
    return _select_keys(metadata, flag, requested_names, numeric_keys, default_keys)
