"""Reads the metadata of a LeRobot checkpoint: its features, normalization statistics, cameras and resizing.

LeRobot 0.3 and earlier keep the statistics as buffers among the weights. Later releases keep them in the state files
of their processor pipelines. Either way, a statistic is named FEATURE.KIND here, as in "action.mean".
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dvla.checkpoints.checkpoint import LazyTensor
from dvla.checkpoints.importers.lerobot_processors import ProcessorPipelines
from dvla.checkpoints.importers.metadata import (
    DEFAULT_TOKENIZER_NAME,
    TRANSFORM_REMEDY,
    SourceMetadata,
    build_statistics,
    fits_libero_state,
    validate_time_embedding,
)
from dvla.checkpoints.storage import open_tensors
from dvla.embodiment import EMBODIMENTS, NormalizationStats
from dvla.errors import UserError
from dvla.model.config import validate_size
from dvla.preprocessing.resizing import UNDETERMINED_RESIZE

STATE_FEATURE = "observation.state"
ACTION_FEATURE = "action"
DEFAULT_EPSILON = 1e-8
BOUNDS_BY_MODE = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
BUFFER_PREFIX_PATTERN = re.compile(r"^(model\.)?(normalize_inputs|normalize_targets|unnormalize_outputs)\.buffer_")
LIBERO_CAMERA_NAMES = {"image", "image2", "wrist_image"}


def pop_statistics_buffers(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Removes the statistics of LeRobot 0.3 and earlier from `tensors`, and returns them by FEATURE.KIND."""
    buffers = {}
    for name in sorted(tensors):
        if BUFFER_PREFIX_PATTERN.match(name):
            statistic_name = BUFFER_PREFIX_PATTERN.sub("", name).replace("observation_state", STATE_FEATURE)
            buffers[statistic_name] = tensors.pop(name)
    return buffers


def read_metadata(directory: Path, source_config: dict[str, Any], buffers: dict[str, LazyTensor]) -> SourceMetadata:
    """Returns what the checkpoint in `directory` records.

    Args:
        directory: Holds config.json and the processors' files.
        source_config: The content of config.json.
        buffers: From `pop_statistics_buffers`. As in LeRobot, they are ignored with the config of a later release.
    """
    validate_time_embedding(source_config)
    pipelines = ProcessorPipelines.read(directory)
    features = source_config["input_features"] | source_config["output_features"]
    statistics = _open_processor_statistics(directory, pipelines)
    if _is_legacy_config(source_config):
        statistics = buffers | statistics
    modes = _get_normalization_modes(source_config, pipelines)
    epsilon = pipelines.normalizer_config.get("eps", DEFAULT_EPSILON)

    def read_statistics(feature: str, feature_type: str) -> NormalizationStats | None:
        size = features[feature]["shape"][0] if feature in features else source_config["max_state_dim"]
        validate_size("pad_dim", size)
        values = _read_feature_values(statistics, feature)
        return _convert_normalization(values, modes.get(feature_type, "IDENTITY"), size, epsilon)

    metadata = SourceMetadata(
        config_fields=_get_config_fields(source_config),
        tokenizer_name=str(source_config.get("text_tokenizer_name", DEFAULT_TOKENIZER_NAME)),
        state_stats=read_statistics(STATE_FEATURE, "STATE"),
        action_stats=read_statistics(ACTION_FEATURE, "ACTION"),
    )
    if metadata.state_stats is None or metadata.action_stats is None:
        return metadata  # It is a base model, whose features describe no robot.

    unsupported = "adapt_to_pi_aloha" if source_config.get("adapt_to_pi_aloha") else pipelines.find_unsupported_step()
    if unsupported:
        metadata.inference_error = (
            f"the checkpoint uses {unsupported}, which dvla does not implement; {TRANSFORM_REMEDY}"
        )
    action_dim = len(metadata.action_stats.mean)
    metadata.camera_keys = _find_camera_keys(features, statistics, pipelines.rename_map)
    metadata.delta_dims = pipelines.compute_delta_dims(source_config, action_dim)

    # Under another normalization mode, `state_stats` are not the dataset's mean and std, so prefer the stored ones.
    state_values = _read_feature_values(statistics, STATE_FEATURE)
    dataset_state_stats = build_statistics(state_values.get("mean"), state_values.get("std"), epsilon=0)
    metadata.has_libero_state = fits_libero_state(dataset_state_stats or metadata.state_stats)
    has_libero_cameras = {key.rpartition(".")[2] for key in metadata.camera_keys} <= LIBERO_CAMERA_NAMES
    if has_libero_cameras and metadata.has_libero_state and action_dim == EMBODIMENTS["libero"].action_dim:
        metadata.embodiment = EMBODIMENTS["libero"]
    return metadata


def _is_legacy_config(source_config: dict[str, Any]) -> bool:
    """Whether LeRobot 0.3 or earlier wrote `source_config`."""
    return "proj_width" in source_config or "resize_imgs_with_padding" in source_config


def _get_config_fields(source_config: dict[str, Any]) -> dict[str, Any]:
    if _is_legacy_config(source_config):
        resize = "lerobot-0.3"
    elif "use_relative_actions" in source_config:
        resize = "lerobot"
    else:
        resize = UNDETERMINED_RESIZE
    flow_steps_key = "num_inference_steps" if "num_inference_steps" in source_config else "num_steps"
    return {
        "horizon": source_config["chunk_size"],
        "flow_steps": source_config[flow_steps_key],
        "max_tokens": source_config["tokenizer_max_length"],
        "clean_prompt": False,
        "resize": resize,
    }


def _open_processor_statistics(directory: Path, pipelines: ProcessorPipelines) -> dict[str, LazyTensor]:
    """Returns the normalizer's statistics. For the action, the unnormalizer's take precedence."""
    statistics = {}
    if "state_file" in pipelines.normalizer:
        statistics = open_tensors(directory / pipelines.normalizer["state_file"])
    if "state_file" in pipelines.unnormalizer:
        output_statistics = open_tensors(directory / pipelines.unnormalizer["state_file"])
        statistics |= {name: tensor for name, tensor in output_statistics.items() if name.startswith(ACTION_FEATURE)}
    return statistics


def _get_normalization_modes(source_config: dict[str, Any], pipelines: ProcessorPipelines) -> dict[str, str]:
    """Returns the mode, such as "MEAN_STD", by feature type: "STATE", "ACTION" or "VISUAL"."""
    modes: dict[str, str] = pipelines.normalizer_config.get("norm_map") or source_config["normalization_mapping"]
    if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
        raise UserError(
            f"the checkpoint normalizes its images with the mode {modes['VISUAL']!r:.40}; pass a π0 with 'IDENTITY'"
        )
    normalized_keys = pipelines.normalizer_config.get("normalize_observation_keys")
    if normalized_keys is not None and STATE_FEATURE not in normalized_keys:
        return modes | {"STATE": "IDENTITY"}
    return modes


def _read_feature_values(statistics: dict[str, LazyTensor], feature: str) -> dict[str, np.ndarray]:
    """Returns the statistics of `feature` by kind, such as "mean" or "q01"."""
    values = {}
    for name, tensor in statistics.items():
        tensor_feature, _, kind = name.rpartition(".")
        if tensor_feature == feature:
            values[kind] = tensor.read(torch.float64).numpy()
    return values


def _convert_normalization(
    values: dict[str, np.ndarray], mode: str, size: int, epsilon: float
) -> NormalizationStats | None:
    """Returns the shift and scale of `mode` as a mean and a std, or None if `values` lacks those that it needs."""
    if mode == "IDENTITY":
        return NormalizationStats((0.0,) * size, (1.0,) * size, 0.0)
    if mode == "MEAN_STD":
        return build_statistics(values.get("mean"), values.get("std"), epsilon)
    lower_kind, upper_kind = BOUNDS_BY_MODE[mode]
    lower = values.get(lower_kind)
    upper = values.get(upper_kind)
    if lower is None or upper is None or np.isposinf(lower).all():
        return None
    half_range = np.where(upper == lower, epsilon, upper - lower) / 2
    return build_statistics(lower + half_range, half_range, 0.0)


def _find_camera_keys(
    features: dict[str, Any], statistics: dict[str, LazyTensor], rename_map: dict[str, str]
) -> list[str]:
    """Returns the dataset's key for each camera that the model reads, in the model's order.

    A fine-tune keeps its base model's camera features. Those that its dataset had have statistics, or were renamed.
    """
    model_keys = [key for key, feature in features.items() if feature["type"] == "VISUAL" and "empty_camera" not in key]
    dataset_keys = [name.rpartition(".")[0] for name in statistics] + list(rename_map)
    dataset_key_by_model_key = {rename_map.get(key, key): key for key in dataset_keys}
    camera_keys = [dataset_key_by_model_key[key] for key in model_keys if key in dataset_key_by_model_key]
    return camera_keys or model_keys
