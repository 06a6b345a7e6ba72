"""What another tool's files state about the model, the robot and its statistics, in one form for all tools."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dvla.embodiment import Embodiment, NormalizationStats, is_libero_state
from dvla.errors import UserError

DEFAULT_TOKENIZER_NAME = "paligemma"
TIME_EMBEDDING_PERIODS = {"min_period": 0.004, "max_period": 4.0}
TRANSFORM_REMEDY = "apply that in your own code and pass an embodiment= with statistics, or use it with train.py --init"


@dataclass
class SourceMetadata:
    """What a checkpoint records. A field is None or empty where it records nothing."""

    config_fields: dict[str, Any] = field(default_factory=dict)  # values for fields of ModelConfig
    sizes: dict[str, int] = field(default_factory=dict)  # the `recorded_sizes` of `convert_weights`
    embodiment: Embodiment | None = None  # the preset that the files identify
    camera_keys: list[str] | None = None  # the source's names, in the order that the model reads them
    delta_dims: tuple[int, ...] | None = None
    state_stats: NormalizationStats | None = None
    action_stats: NormalizationStats | None = None
    has_libero_state: bool = False
    tokenizer_name: str = DEFAULT_TOKENIZER_NAME
    inference_error: str | None = None  # why the checkpoint cannot act, and the remedy


def build_statistics(mean: Any, std: Any, epsilon: float) -> NormalizationStats | None:
    """Returns the statistics of the arrays `mean` and `std`, or None if they are absent or unset."""
    if mean is None or std is None or np.isposinf(mean).all():  # LeRobot 0.3 stores infinity for "unset".
        return None
    return NormalizationStats(tuple(np.ravel(mean).tolist()), tuple(np.ravel(std).tolist()), epsilon)


def fits_libero_state(stats: NormalizationStats | None) -> bool:
    """Whether `stats` exist and have the mean of LIBERO's state."""
    return stats is not None and is_libero_state(stats.mean)


def validate_time_embedding(source_config: dict[str, Any]) -> None:
    """Raises UserError if the config.json content `source_config` changes the periods of the time embedding."""
    for key, expected in TIME_EMBEDDING_PERIODS.items():
        actual = source_config.get(key, expected)
        if actual != expected:
            raise UserError(
                f"the checkpoint has {key}={actual!r:.40}, and dvla implements only {expected}; "
                "pass a π0 with the standard time embedding"
            )
