"""`train.py demos`: writes a dataset of scripted or replayed demonstrations."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dvla.data import schema
from dvla.data.dataset import Dataset
from dvla.data.video import encode_video
from dvla.data.writer import DatasetWriter, EpisodeData
from dvla.embodiment import EMBODIMENTS
from dvla.instruction import ROLES, Instruction
from dvla.sim.demonstrations.config import EXPERT_OPTIONS, DemonstrationConfig
from dvla.sim.demonstrations.expert_episodes import record_episode
from dvla.sim.evaluation.video_overlay import draw_frame
from dvla.sim.libero.bootstrap import PINNED_VERSIONS, initialize_libero
from dvla.sim.libero.environment import CONTROL_HZ
from dvla.sim.libero.hdf5_import import Hdf5Demonstration, find_demonstrations, replay_demonstration
from dvla.sim.worker_pool import map_in_workers
from dvla.utils.file_io import atomic_write, read_json, write_json
from dvla.utils.output_directory import lock_output_directory

EMBODIMENT = EMBODIMENTS["libero"]
PREVIEW_FILENAME = "preview.mp4"
PREVIEW_FRAME_STRIDE = 2


def _describe_expert(config: DemonstrationConfig) -> dict[str, Any]:
    options = {name: getattr(config, name) for name in EXPERT_OPTIONS}
    return {"source": "scripted expert", "suites": [config.suite], **options}


def _describe_replay(demonstrations: Sequence[Hdf5Demonstration], drop_noops: bool) -> dict[str, Any]:
    paths = dict.fromkeys(demonstration.path for demonstration in demonstrations)
    return {
        "source": "replayed demonstrations",
        "files": [f"{path.name}, {path.stat().st_size} bytes" for path in paths],
        "drop_noops": drop_noops,
        "suites": sorted({demonstration.task.family.removeprefix("libero_") for demonstration in demonstrations}),
    }


def _store_episode_count(directory: Path, episode_count: int) -> None:
    """Readers reject a dataset with fewer episodes than this. Release 0.1.0 did not store it for --hdf5."""
    provenance = read_json(directory / schema.PROVENANCE_PATH)
    if "episodes" not in provenance:
        write_json(directory / schema.PROVENANCE_PATH, provenance | {"episodes": episode_count})


def _write_preview(directory: Path) -> None:
    """Writes a video of the first episode of each task with all its masks, read back as training reads it."""
    dataset = Dataset(directory, directory)
    first_episodes = {}  # By prompt, in reverse order.
    for episode in reversed(dataset.episodes):
        first_episodes[episode.get_annotation(0, 1).prompts_by_mode["li"][0].prompt] = episode
    frames = []
    for prompt, episode in reversed(first_episodes.items()):
        label = f"episode {episode.files.episode_index}"
        for frame_index in range(0, len(episode), PREVIEW_FRAME_STRIDE):
            encoded_masks = episode.get_annotation(frame_index, 1).masks
            masks = {role: schema.decode_masks(encoded_masks[role], dataset.image_shape) or None for role in ROLES}
            images = {camera: episode.read_image(camera, frame_index) for camera in EMBODIMENT.cameras}
            frames.append(draw_frame(images, Instruction(prompt, **masks), label))
    with atomic_write(directory / PREVIEW_FILENAME) as temporary_path:
        temporary_path.write_bytes(encode_video(frames, CONTROL_HZ // PREVIEW_FRAME_STRIDE, is_preview=True))


def generate_dataset(config: DemonstrationConfig) -> DatasetWriter:
    """Appends the episodes that `config.out` does not yet have, and returns the dataset's writer."""
    config.validate()
    initialize_libero()
    provenance: dict[str, Any] = {
        "version": schema.VERSION,
        "embodiment": EMBODIMENT.name,
        "simulator": PINNED_VERSIONS,
    }
    jobs: Sequence[Any]
    create_episode: Callable[[Any], EpisodeData]
    if config.hdf5:
        jobs = find_demonstrations(config.hdf5)
        create_episode = partial(replay_demonstration, drop_noops=config.drop_noops)
        provenance |= _describe_replay(jobs, config.drop_noops)
    else:
        jobs = range(config.episodes)
        create_episode = partial(record_episode, config)
        provenance |= _describe_expert(config)
    with lock_output_directory(config.out, schema.PROVENANCE_PATH, provenance):
        _store_episode_count(config.out, len(jobs))
        writer = DatasetWriter(config.out, EMBODIMENT.name, CONTROL_HZ)
        with closing(map_in_workers(create_episode, jobs[writer.episode_count :], config.workers)) as episodes:
            for episode in tqdm(episodes, "recording", len(jobs), initial=writer.episode_count, unit="episode"):
                writer.append(episode)
        if config.hdf5:
            _write_preview(config.out)
    return writer
