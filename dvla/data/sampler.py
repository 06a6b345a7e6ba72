"""Samples training examples. Each one is a function of its index, so resuming or adding workers does not change it."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dvla.data.dataset import Dataset
from dvla.data.disk_cache import DiskCache
from dvla.data.episode import Episode, FrameAnnotation
from dvla.data.mask_noise import MaskNoise
from dvla.data.schema import PromptSpec, decode_masks
from dvla.preprocessing.augmentation import PARAMETER_COUNT
from dvla.preprocessing.preprocessor import Preprocessor, ProcessedObservation

FEISTEL_ROUND_COUNT = 4
ALTERNATIVE_PROBABILITY = 0.5  # of training a relabeled frame on one of its alternative tasks


class TrainingExample(NamedTuple):
    """One observation with its labels and its random parameters."""

    observation: ProcessedObservation
    actions: np.ndarray  # (horizon, action_dim), in robot units
    mode: str
    target_mask: np.ndarray | None  # the resized target mask, as the label of the localization loss in any mode
    augmentation_parameters: np.ndarray  # the image augmentation parameters in [-1, 1], (PARAMETER_COUNT,)
    flow_seed: int  # of the flow-matching noise and times


def permute_index(index: int, size: int, key: object) -> int:
    """Returns element `index` of a pseudorandom permutation of range(size), which `repr(key)` selects.

    A Feistel network permutes a power-of-four range in constant memory. It is reapplied until the result is in range.
    """
    half_bit_count = (size.bit_length() + 1) // 2
    half_range = 1 << half_bit_count
    while True:
        left, right = divmod(index, half_range)
        for round_index in range(FEISTEL_ROUND_COUNT):
            digest = hashlib.blake2s(repr((key, round_index, right)).encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) % half_range)
        index = left * half_range + right
        if index < size:
            return index


class IndexedEpisode(NamedTuple):
    """An episode, and its position in the concatenation of all datasets."""

    episode: Episode
    image_shape: tuple[int, ...]  # (height, width) of the base camera
    first_global_index: int  # of its first frame


def index_episodes(datasets: Sequence[Dataset]) -> list[IndexedEpisode]:
    """Returns the episodes of all `datasets`, with their frames numbered consecutively."""
    indexed_episodes = []
    frame_count = 0
    for dataset in datasets:
        for episode in dataset.episodes:
            indexed_episodes.append(IndexedEpisode(episode, dataset.image_shape, frame_count))
            frame_count += len(episode)
    return indexed_episodes


class FrameLoader:
    """Decodes and resizes images on demand, and caches the results on disk.

    Args:
        preprocessor: Determines the cameras and the resizing.
        cache_directory: Selects the file system of the cache.
        max_cache_bytes: The size limit of the cache.
    """

    def __init__(self, preprocessor: Preprocessor, cache_directory: Path, max_cache_bytes: float) -> None:
        self.preprocessor = preprocessor
        self._cameras = preprocessor.embodiment.cameras_base_first
        resized_image = preprocessor.resize_image(np.zeros((2, 2, 3), np.uint8))
        template = np.stack([resized_image] * len(self._cameras))
        self._cache = DiskCache(cache_directory, template, max_cache_bytes)

    def load_images(self, indexed_episode: IndexedEpisode, frame_index: int) -> np.ndarray:
        """Returns one frame's resized images, (camera count, size, size, 3), with the base camera first."""

        def decode_images() -> np.ndarray:
            images = (indexed_episode.episode.read_image(camera, frame_index) for camera in self._cameras)
            return np.stack([self.preprocessor.resize_image(image) for image in images])

        return self._cache.get_or_compute(indexed_episode.first_global_index + frame_index, decode_images)


@dataclass
class ExampleSampler:
    """An infinite sequence of examples. Each epoch visits every frame once, in a new order.

    The order of the random draws is part of a seeded run: changing it changes the losses of a resumed one.
    """

    episodes: Sequence[IndexedEpisode]
    frame_loader: FrameLoader
    mode_weights: Mapping[str, float]  # the sampling weight of each mode
    seed: int = 0
    use_paraphrases: bool = False  # whether to sample among all paraphrases, instead of using the first prompt
    include_target_mask: bool = False  # whether to provide `TrainingExample.target_mask`
    mask_noise: MaskNoise = field(default_factory=MaskNoise)  # applied to the instruction's masks

    def __post_init__(self) -> None:
        self._cumulative_weights = list(itertools.accumulate(self.mode_weights.values()))
        self._episodes_by_mode: dict[str, list[IndexedEpisode]] = {}
        self._cumulative_lengths: dict[str, list[int]] = {}
        for mode in self.mode_weights:
            episodes = [indexed for indexed in self.episodes if mode in indexed.episode.modes]
            self._episodes_by_mode[mode] = episodes
            self._cumulative_lengths[mode] = list(itertools.accumulate(len(indexed.episode) for indexed in episodes))

    def locate_frame(self, mode: str, example_index: int) -> tuple[IndexedEpisode, int]:
        """Returns the episode and the frame index that `example_index` has among the episodes that support `mode`."""
        cumulative_lengths = self._cumulative_lengths[mode]
        frame_count = cumulative_lengths[-1]
        epoch, index_in_epoch = divmod(example_index, frame_count)
        shuffled_index = permute_index(index_in_epoch, frame_count, (self.seed, epoch))
        position = bisect.bisect(cumulative_lengths, shuffled_index)
        indexed_episode = self._episodes_by_mode[mode][position]
        episode_start = cumulative_lengths[position] - len(indexed_episode.episode)
        return indexed_episode, shuffled_index - episode_start

    def _sample_mode(self, rng: np.random.Generator) -> str:
        threshold = rng.random() * self._cumulative_weights[-1]
        return list(self.mode_weights)[bisect.bisect(self._cumulative_weights, threshold)]

    def _sample_annotation(self, episode: Episode, frame_index: int, rng: np.random.Generator) -> FrameAnnotation:
        horizon = self.frame_loader.preprocessor.config.horizon
        if rng.random() < ALTERNATIVE_PROBABILITY:
            alternatives = episode.get_alternatives(frame_index, horizon)
            if alternatives:
                return alternatives[rng.integers(len(alternatives))]
        return episode.get_annotation(frame_index, horizon)

    def _sample_prompt(self, prompts: list[PromptSpec], rng: np.random.Generator) -> PromptSpec:
        index = int(rng.random() * len(prompts))  # Always drawn, so that the later draws do not depend on the flag.
        return prompts[index] if self.use_paraphrases else prompts[0]

    def __getitem__(self, example_index: int) -> TrainingExample:
        preprocessor = self.frame_loader.preprocessor
        rng = np.random.default_rng([self.seed, example_index])
        mode = self._sample_mode(rng)
        indexed_episode, frame_index = self.locate_frame(mode, example_index)
        annotation = self._sample_annotation(indexed_episode.episode, frame_index, rng)
        prompt, roles = self._sample_prompt(annotation.prompts_by_mode[mode], rng)
        augmentation_parameters = rng.uniform(-1, 1, PARAMETER_COUNT).astype(np.float32)
        flow_seed = int(rng.integers(2**63))

        def load_masks(role: str, noise: MaskNoise) -> list[np.ndarray]:
            decoded_masks = decode_masks(annotation.masks.get(role, ""), indexed_episode.image_shape)
            return [preprocessor.resize_mask(noise(mask, rng)) for mask in decoded_masks]

        masks = []
        for role in roles:
            masks += load_masks(role, self.mask_noise)
        robot_mask = None
        if masks and preprocessor.config.prompting.requires_robot_mask:
            robot_mask = np.any(load_masks("robot", MaskNoise()), 0)
        target_masks = load_masks("target", MaskNoise()) if self.include_target_mask else []
        target_mask = np.any(target_masks, 0) if target_masks else None

        images = self.frame_loader.load_images(indexed_episode, frame_index)
        state = indexed_episode.episode.states.read(frame_index, frame_index + 1)[0]
        observation = ProcessedObservation(images, state, prompt, masks, robot_mask)
        return TrainingExample(observation, annotation.actions, mode, target_mask, augmentation_parameters, flow_seed)
