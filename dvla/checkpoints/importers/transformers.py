"""Reads the metadata of a transformers checkpoint: config.json, and the statistics in processor_config.json."""

from pathlib import Path
from typing import Any

from dvla.checkpoints.importers.metadata import (
    SourceMetadata,
    build_statistics,
    fits_libero_state,
    validate_time_embedding,
)
from dvla.utils.file_io import read_json

EPSILON = 1e-8  # which transformers adds to each std


def read_metadata(directory: Path, source_config: dict[str, Any]) -> SourceMetadata:
    """Returns what the checkpoint in `directory` records. `source_config` is the content of its config.json."""
    validate_time_embedding(source_config)
    vision_config = source_config["vlm_config"]["vision_config"]
    metadata = SourceMetadata(
        config_fields={
            "horizon": source_config["chunk_size"],
            "flow_steps": source_config["num_inference_steps"],
            "resize": "transformers",
            "clean_prompt": False,
        },
        sizes={
            "vision_depth": vision_config["num_hidden_layers"],
            "vision_heads": vision_config["num_attention_heads"],
            "depth": source_config["dit_config"]["num_hidden_layers"],
        },
    )
    processor_path = directory / "processor_config.json"
    if not processor_path.is_file():
        return metadata
    processor = read_json(processor_path)
    metadata.state_stats = build_statistics(processor.get("state_mean"), processor.get("state_std"), EPSILON)
    metadata.action_stats = build_statistics(processor.get("actions_mean"), processor.get("actions_std"), EPSILON)
    metadata.delta_dims = () if metadata.action_stats else None
    metadata.has_libero_state = fits_libero_state(metadata.state_stats)
    return metadata
