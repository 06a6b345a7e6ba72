"""Selects the statistics with which a run normalizes states and actions."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dvla.embodiment import MIN_STD, Embodiment, NormalizationStats
from dvla.training.config import TrainConfig
from dvla.training.datasets import DatasetSplits

MAX_NORMALIZED_RMS = 4  # In the initial policy's standard deviations. A dimension beyond it gets new statistics.
CONSTANT_STD = MIN_STD * 1.000001  # A dimension with at most this standard deviation was clamped to MIN_STD.
STATISTICS_BLOCK_FRAMES = 4096  # Bounds the memory that the action chunks of a long episode take.
log = logging.getLogger(__name__)


def _iterate_states_and_actions(splits: DatasetSplits, horizon: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields states (frames, state_dim) with action chunks (frames, horizon, action_dim), as training samples them.

    A relabeled frame also contributes the chunk of one of its alternative tasks.
    """
    for indexed in splits.training:
        episode = indexed.episode
        states = episode.states.read()
        for start in range(0, len(episode), STATISTICS_BLOCK_FRAMES):
            stop = min(start + STATISTICS_BLOCK_FRAMES, len(episode))
            yield states[start:stop], episode.get_action_chunks(horizon, start, stop)
        if not episode.alternative_annotations:
            continue
        for frame_index in range(len(episode)):
            if alternatives := episode.get_alternatives(frame_index, horizon):
                alternative = alternatives[frame_index % len(alternatives)]
                yield states[frame_index][None], alternative.actions[None]


def _update_out_of_range_stats(name: str, old: NormalizationStats, new: NormalizationStats) -> NormalizationStats:
    """Returns `old`, with the values of `new` in each dimension that would otherwise dominate the loss."""
    rms_about_old_mean = np.hypot(np.subtract(new.mean, old.mean), new.std)
    is_out_of_range = rms_about_old_mean > MAX_NORMALIZED_RMS * np.maximum(old.scale, MIN_STD)
    was_constant = old.scale < MIN_STD / MAX_NORMALIZED_RMS
    is_out_of_range |= was_constant & (np.array(new.std) > CONSTANT_STD)
    if is_out_of_range.any():
        log.warning(
            f"the {name} leaves the policy's range in dimensions {np.flatnonzero(is_out_of_range)}, "
            "which get new statistics"
        )
    mean = np.where(is_out_of_range, new.mean, old.mean)
    std = np.where(is_out_of_range, new.std, old.std)
    return replace(old, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _warn_about_constant_dimensions(name: str, stats: NormalizationStats) -> None:
    if constant_dims := [index for index, std in enumerate(stats.std) if std <= CONSTANT_STD]:
        log.warning(f"the {name} hardly varies in dimensions {constant_dims}; their standard deviation is {MIN_STD}")


def _can_reuse_statistics(config: TrainConfig, initial: Embodiment, recorded: Embodiment) -> bool:
    field_names = ["name", "state_dim", "action_dim", "control_hz"]
    if config.columns.delta_dims is not None:
        field_names.append("delta_dims")
    has_statistics = initial.action_stats is not None
    return has_statistics and all(getattr(initial, name) == getattr(recorded, name) for name in field_names)


def fit_embodiment(
    config: TrainConfig, initial: Embodiment, splits: DatasetSplits, horizon: int
) -> tuple[Embodiment, Embodiment]:
    """Computes the statistics of the training episodes, for action chunks of length `horizon`.

    If `initial`, the initial policy's embodiment, is the same robot, then training keeps the statistics and the
    conventions that its weights expect.

    Returns:
        The run's embodiment with the datasets' statistics, and the same with the statistics that training will use.
    """
    recorded = splits.embodiment
    states_and_actions = _iterate_states_and_actions(splits, horizon)
    if not _can_reuse_statistics(config, initial, recorded):
        measured = recorded.with_statistics(states_and_actions)
        log.info("the statistics come from the dataset")
        state_stats, action_stats = measured.require_statistics()
        _warn_about_constant_dimensions("state", state_stats)
        _warn_about_constant_dimensions("action", action_stats)
        return measured, measured

    measured = replace(
        initial.with_statistics(states_and_actions),
        cameras=initial.cameras if set(initial.cameras) == set(recorded.cameras) else recorded.cameras,
        camera_shapes=recorded.camera_shapes,
        servo_settings=recorded.servo_settings or initial.servo_settings,
    )
    old_state_stats, old_action_stats = initial.require_statistics()
    new_state_stats, new_action_stats = measured.require_statistics()
    state_stats = _update_out_of_range_stats("state", old_state_stats, new_state_stats)
    action_stats = _update_out_of_range_stats("action", old_action_stats, new_action_stats)
    return measured, replace(measured, state_stats=state_stats, action_stats=action_stats)


def apply_action_floor(embodiment: Embodiment, action_floor: float) -> Embodiment:
    """Returns `embodiment` with each action dimension's standard deviation raised to at least `action_floor`."""
    _, stats = embodiment.require_statistics()
    floored_std = tuple(max(std, action_floor) for std in stats.std)
    return replace(embodiment, action_stats=replace(stats, std=floored_std))
