"""Opens a run's datasets, checks that they are compatible, and splits their episodes for validation."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dvla.data import schema
from dvla.data.column_mapping import SKIP_INVALID
from dvla.data.dataset import Dataset
from dvla.data.provenance import validate_recording_is_complete
from dvla.data.sampler import IndexedEpisode, index_episodes
from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.policy_protocol import TrainedPrompt
from dvla.training.config import TrainConfig

DEFAULT_HELD_OUT_FRACTION = 0.02
MAX_STORED_PROMPTS = 256  # For each mode and set of roles.
log = logging.getLogger(__name__)


def _group_skipped_episodes(values: tuple[str, ...], roots: tuple[Path, ...]) -> dict[Path, tuple[str, ...]]:
    """Splits the values of --skip-episodes by resolved dataset directory."""
    skipped: dict[Path, tuple[str, ...]] = {root.resolve(): () for root in roots}
    for value in values:
        directory, _, episode = value.rpartition(":")
        if directory and Path(directory).resolve() not in skipped:
            raise UserError(f"--skip-episodes {value} names a directory that is not in --data")
        if not directory and episode != SKIP_INVALID and len(skipped) > 1:
            raise UserError(f"--skip-episodes {value} is ambiguous; name the dataset, as in {roots[0]}:{value}")
        selected_roots = [Path(directory).resolve()] if directory else list(skipped)
        for root in selected_roots:
            skipped[root] += (episode,)
    return skipped


def _open_datasets(config: TrainConfig) -> list[Dataset]:
    for root in config.data:
        validate_recording_is_complete(root)
    skipped = _group_skipped_episodes(config.columns.skip_episodes, config.data)
    has_external_dataset = any(not (root / schema.PROVENANCE_PATH).is_file() for root in config.data)
    datasets = []
    for root in config.data:
        columns = replace(config.columns, skip_episodes=skipped[root.resolve()])
        datasets.append(Dataset(root, config.out, columns, has_external_dataset))
    return datasets


def _get_robot_description(dataset: Dataset) -> dict[str, Any]:
    """Returns what meta/info.json states about the robot. None is unknown."""
    if dataset.embodiment.name == "libero":  # Identified by its values. Each port uses other names.
        return {}
    robot_type = str(dataset.metadata.info.get("robot_type") or "unknown").lower()
    return {
        "robot_type": None if robot_type == "unknown" else robot_type,
        "state names": dataset.metadata.get_dimension_names(dataset.state_keys),
        "action names": dataset.metadata.get_dimension_names(dataset.action_keys),
    }


def _validate_same_robot(first: Dataset, second: Dataset) -> None:
    prefix = f"{first.root} and {second.root} differ in"
    for key, value in vars(first.embodiment).items():
        other_value = getattr(second.embodiment, key)
        if value != other_value and key not in ("camera_shapes", "servo_settings"):
            raise UserError(f"{prefix} {key} ({value} against {other_value}); use datasets of one robot")
    other_description = _get_robot_description(second)
    for key, value in _get_robot_description(first).items():
        if value and other_description[key] and value != other_description[key]:
            raise UserError(
                f"{prefix} {key} ({value} against {other_description[key]}); use datasets of one robot, or, if the "
                "robot, dimension order and units are the same, make their meta/info.json agree"
            )


def _select_embodiment(datasets: list[Dataset]) -> Embodiment:
    """Takes the camera shapes and servo settings of one workcell: the first that dvla recorded in, else the first."""
    primary = next((dataset for dataset in datasets if dataset.embodiment.servo_settings), datasets[0])
    if any(dataset.embodiment != primary.embodiment for dataset in datasets):
        log.warning(
            "the datasets differ in camera shapes or servo settings; the policy will require a workcell that matches "
            f"{primary.root}"
        )
    return primary.embodiment


def _split_episodes(
    episodes: list[IndexedEpisode], held_out_fraction: float | None
) -> tuple[list[IndexedEpisode], list[IndexedEpisode]]:
    """Returns the training episodes (at least one) and the held-out episodes. The split is independent of --seed."""
    if held_out_fraction is None:
        held_out_count = round(len(episodes) * DEFAULT_HELD_OUT_FRACTION + 1e-9)  # Rounds a half up.
    else:
        held_out_count = math.ceil(len(episodes) * held_out_fraction)
    held_out_count = min(held_out_count, len(episodes) - 1)
    held_out_indices = set(np.random.default_rng(0).permutation(len(episodes))[:held_out_count].tolist())
    training = [episode for index, episode in enumerate(episodes) if index not in held_out_indices]
    held_out = [episode for index, episode in enumerate(episodes) if index in held_out_indices]
    return training, held_out


def _validate_modes(config: TrainConfig, episodes: list[IndexedEpisode]) -> None:
    available_modes = {mode for indexed in episodes for mode in indexed.episode.modes}
    missing_modes = [mode for mode in config.get_trained_modes() if mode not in available_modes]
    if not missing_modes:
        return
    if available_modes == {"li"}:
        raise UserError(
            f"{config.data[0]} has no masks, which --strategy {config.strategy} needs; add them with "
            "run_robot.py annotate (LIBERO: train.py demos --hdf5), or pass --strategy li"
        )
    raise UserError(f"no episode has a prompt for the mode {missing_modes[0].upper()}; set its --mix weight to 0")


class DatasetSplits:
    """The datasets of `config.data`. Raises UserError if they are of different robots, or lack a mode to train.

    Attributes:
        datasets: One for each directory.
        embodiment: Their robot, without statistics.
        training: The episodes to train on.
        held_out: The episodes to validate on.
        prompt_specs: Each distinct pair of a mode and a `PromptSpec`, in both splits.
        suites: The simulation suites that the datasets were recorded in.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.datasets = _open_datasets(config)
        for first, second in itertools.combinations(self.datasets, 2):
            _validate_same_robot(first, second)
        self.embodiment = _select_embodiment(self.datasets)
        episodes = index_episodes(self.datasets)
        self.training, self.held_out = _split_episodes(episodes, config.held_out)
        _validate_modes(config, self.training)
        prompt_groups = {group for indexed in episodes for group in indexed.episode.prompt_groups}
        self.prompt_specs = {
            (mode, prompt_spec) for mode, prompt_specs in prompt_groups for prompt_spec in prompt_specs
        }
        self.suites = {suite for dataset in self.datasets for suite in dataset.provenance.get("suites", ())}

    def get_prompts(self) -> set[str]:
        """Returns the text of every prompt, in both splits."""
        return {prompt_spec.prompt for _, prompt_spec in self.prompt_specs}

    def validate_horizon(self, horizon: int) -> None:
        """Raises UserError if a dataset stores action chunks that are shorter than `horizon`."""
        for dataset in self.datasets:
            if dataset.stored_horizon and dataset.stored_horizon < horizon:
                raise UserError(
                    f"{dataset.root} stores {dataset.stored_horizon} actions per frame, but the horizon is {horizon}; "
                    f"record it with --horizon {horizon} or without --every"
                )

    def validate_robot_masks(self, method: str | None) -> None:
        """Raises UserError, naming `method`, if an episode has object masks but no mask of the robot."""
        for dataset in self.datasets:
            for episode in dataset.episodes:
                if episode.modes != {"li"} and "robot" not in episode.roles:
                    raise UserError(
                        f"{method} needs the robot's mask, which episode {episode.files.episode_index} of "
                        f"{dataset.root} lacks; add it, or choose another --method"
                    )

    def list_trained_prompts(self, modes: Collection[str], reword: bool) -> list[TrainedPrompt]:
        """Returns the prompts that training samples in `modes`, up to MAX_STORED_PROMPTS for each mode and role set.

        With `reword`, that is each of an episode's prompts for a mode, and otherwise only the first.
        """
        prompts_by_mode_and_roles: dict[tuple[str, tuple[str, ...]], set[str]] = defaultdict(set)
        for indexed in self.training:
            for mode, prompt_specs in indexed.episode.prompt_groups:
                if mode in modes and mode in indexed.episode.modes:
                    sampled_specs = prompt_specs if reword else prompt_specs[:1]
                    for prompt, roles in sampled_specs:
                        prompts_by_mode_and_roles[mode, tuple(roles)].add(prompt)
        trained_prompts = []
        for (mode, roles), prompts in sorted(prompts_by_mode_and_roles.items()):
            trained_prompts += [TrainedPrompt(mode, prompt, roles) for prompt in sorted(prompts)[:MAX_STORED_PROMPTS]]
        return trained_prompts
