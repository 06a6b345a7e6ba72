"""Reads the metadata of an openpi checkpoint, JAX or PyTorch: the statistics in assets/, and the robot they name."""

import re
from pathlib import Path
from typing import Any

from dvla.checkpoints.importers.metadata import TRANSFORM_REMEDY, SourceMetadata, build_statistics, fits_libero_state
from dvla.embodiment import EMBODIMENTS, Embodiment
from dvla.utils.file_io import read_json

EPSILON = 1e-6  # which openpi adds to each std
DROID_HORIZON = 10


def read_metadata(directory: Path, source_config: dict[str, Any], requested: Embodiment | None) -> SourceMetadata:
    """Returns what the checkpoint in `directory` records.

    Args:
        directory: The parent of assets/.
        source_config: The content of config.json, which only a PyTorch checkpoint has; else empty.
        requested: The caller's embodiment. Its name selects among the statistics of several robots.
    """
    metadata = SourceMetadata()
    if "action_horizon" in source_config:
        metadata.config_fields["horizon"] = source_config["action_horizon"]
    assets = _select_assets(directory, requested.name if requested else None)
    if not assets:
        metadata.inference_error = (
            f"the openpi checkpoint {directory} has no statistics, as assets/**/norm_stats.json is missing; "
            "copy assets/ into it from the JAX checkpoint, which openpi's PyTorch conversion can fail to do"
        )
        return metadata
    if len(assets) > 1:
        metadata.inference_error = (
            f"the checkpoint has no statistics for one robot, but for each of {', '.join(assets)}; "
            "load the original with an embodiment= of one of those names, or use it with train.py --init"
        )
        return metadata

    asset_id, path = assets.popitem()
    statistics = read_json(path)["norm_stats"]
    metadata.state_stats = build_statistics(statistics["state"]["mean"], statistics["state"]["std"], EPSILON)
    metadata.action_stats = build_statistics(statistics["actions"]["mean"], statistics["actions"]["std"], EPSILON)
    metadata.has_libero_state = fits_libero_state(metadata.state_stats)
    # The asset id alone does not identify LIBERO, because other robots reuse the id of openpi's example.
    if "libero" in asset_id.lower() and metadata.has_libero_state:
        metadata.embodiment = EMBODIMENTS["libero"]
    elif re.search(r"ur5(?!e?_dual)", asset_id.lower()):
        metadata.embodiment = EMBODIMENTS["ur5e"]
    elif re.search("trossen|aloha", asset_id.lower()):
        metadata.inference_error = (
            f"the statistics of {asset_id} follow openpi's ALOHA joint and gripper transform (adapt_to_pi), "
            f"which dvla does not implement; {TRANSFORM_REMEDY}"
        )
    elif asset_id == "droid":
        metadata.config_fields.setdefault("horizon", DROID_HORIZON)
    return metadata


def _select_assets(directory: Path, embodiment_name: str | None) -> dict[str, Path]:
    """Returns the statistics files by asset id: those named `embodiment_name` if there are any, or else all."""
    paths = sorted(directory.glob("assets/**/norm_stats.json"))
    assets = {path.parent.relative_to(directory / "assets").as_posix(): path for path in paths}
    if embodiment_name in assets:
        return {embodiment_name: assets[embodiment_name]}
    matching_assets = {asset_id: path for asset_id, path in assets.items() if Path(asset_id).name == embodiment_name}
    return matching_assets or assets
