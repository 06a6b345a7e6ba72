"""Measures the samples per second of one loader process on one core, and LeRobot's, on the same AV1 video dataset.

A sample has two cameras and a chunk of 50 actions. dvla's images are also resized for π0; LeRobot's are only decoded,
to uint8. Memory is the increase of the resident set size from opening the dataset and sampling.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

REPOSITORY_ROOT = Path(__file__).parents[2]
FPS = 30
HORIZON = 50
FRAMES_PER_EPISODE = 100
BATCH_SIZE = 8
TIMED_SAMPLE_COUNT = 600
MAX_CACHE_BYTES = 1e10
CASES = (("lerobot", 1), ("dvla", 1), ("dvla", 10), ("dvla", 100), ("cached", 1))  # loader, copies of the dataset


def get_resident_bytes():
    return psutil.Process().memory_info().rss


def write_dataset(root, image_size, episode_count):
    """Uses LeRobot's writer with its defaults. The images are moving crops of rendered scenes."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from PIL import Image

    height, width = image_size
    source_image = np.asarray(Image.open(REPOSITORY_ROOT / "docs/masks.jpg"))
    camera_keys = ("observation.images.top", "observation.images.wrist")
    numeric_keys = ("observation.state", "action")
    features = {}
    for key in camera_keys:
        features[key] = {"dtype": "video", "shape": (height, width, 3), "names": ["height", "width", "channels"]}
    for key in numeric_keys:
        features[key] = {"dtype": "float32", "shape": (7,), "names": None}
    dataset = LeRobotDataset.create("local/bench", FPS, features, root)
    rng = np.random.default_rng(0)
    for episode_index in range(episode_count):
        for frame_index in range(FRAMES_PER_EPISODE):
            frame = {"task": "put it there"}
            for camera_index, key in enumerate(camera_keys):
                top = frame_index + 99 * camera_index + 9 * episode_index
                left = 2 * frame_index + 40 * episode_index
                frame[key] = source_image[top : top + height, left : left + width]
            for key in numeric_keys:
                frame[key] = rng.random(7, np.float32)
            dataset.add_frame(frame)
        dataset.save_episode()
    dataset.finalize()


def open_lerobot_loader(root):
    """Returns a function from an index to a sample, and the baseline of the memory measurement in bytes."""
    baseline_bytes = get_resident_bytes()
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    delta_timestamps = {"action": [step / FPS for step in range(HORIZON)]}
    dataset = LeRobotDataset("local/bench", root, delta_timestamps=delta_timestamps, return_uint8=True)
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    print(f"LeRobot decodes with {dataset._video_backend}", file=sys.stderr)

    def load_sample(index):
        return dataset[order[index % len(order)]]

    return load_sample, baseline_bytes


def open_dvla_loader(root, copy_count, use_cache):
    """Like `open_lerobot_loader`. With `use_cache`, one epoch fills the cache of resized images first."""
    from dvla.data.dataset import Dataset
    from dvla.data.sampler import ExampleSampler, FrameLoader, index_episodes
    from dvla.model.config import PRESETS
    from dvla.preprocessing.preprocessor import Preprocessor
    from dvla.preprocessing.tokenizer import Tokenizer
    from dvla.training.trainer import reuse_freed_memory

    reuse_freed_memory()
    baseline_bytes = get_resident_bytes()
    datasets = [Dataset(root, root) for _ in range(copy_count)]
    episodes = index_episodes(datasets)
    embodiment = datasets[0].embodiment.with_statistics(
        (indexed.episode.states.read(), indexed.episode.get_action_chunks(HORIZON)) for indexed in episodes
    )
    tokenizer = Tokenizer((REPOSITORY_ROOT / "tests/data/tokenizer.model").read_bytes())
    preprocessor = Preprocessor(replace(PRESETS["pi0"], resize="dvla"), embodiment, tokenizer)
    frame_loader = FrameLoader(preprocessor, root, MAX_CACHE_BYTES if use_cache else 0)
    sampler = ExampleSampler(episodes, frame_loader, {"li": 1})
    if use_cache:
        for index in range(sum(map(len, datasets))):
            sampler[index]
    return sampler.__getitem__, baseline_bytes


def measure_loader(root, loader_name, copy_count):
    """Prints the samples per second and the added memory in bytes, as JSON."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    if loader_name == "lerobot":
        load_sample, baseline_bytes = open_lerobot_loader(root)
    else:
        load_sample, baseline_bytes = open_dvla_loader(root, copy_count, use_cache=loader_name == "cached")

    def load_batch(first_index):
        return [load_sample(index) for index in range(first_index, first_index + BATCH_SIZE)]

    load_batch(0)  # warm-up
    start_s = time.perf_counter()
    for first_index in range(BATCH_SIZE, BATCH_SIZE + TIMED_SAMPLE_COUNT, BATCH_SIZE):
        load_batch(first_index)
    duration_s = time.perf_counter() - start_s
    print(json.dumps([TIMED_SAMPLE_COUNT / duration_s, get_resident_bytes() - baseline_bytes]))


def run_subprocess(python, root, job, copy_count=1):
    """Runs this script under `python` for one job, "write" or a loader's name, and returns its output."""
    command = [python, *sys.argv, "--keep", root, "--run", job, "--copies", str(copy_count)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SVT_LOG": "0"}
    return subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL if job == "write" else None)


def compare_loaders(args):
    """Prints a Markdown table with a row for each of CASES."""
    root = args.keep or Path(tempfile.mkdtemp()) / "dataset"
    if not root.exists():
        run_subprocess(args.lerobot, root, "write")
    print("| loader | frames | samples a second | over LeRobot | memory, MB |")
    print("|---|---|---|---|---|")
    rates = []
    for loader_name, copy_count in CASES:
        python = args.lerobot if loader_name == "lerobot" else sys.executable
        output = run_subprocess(python, root, loader_name, copy_count)
        rate, memory_bytes = json.loads(output.splitlines()[-1])
        rates.append(rate)
        frame_count = FRAMES_PER_EPISODE * args.episodes * copy_count
        speedup = rate / rates[0]
        print(f"| {loader_name} | {frame_count} | {rate:.0f} | {speedup:.1f} | {memory_bytes / 1e6:.0f} |", flush=True)
    if not args.keep:
        shutil.rmtree(root.parent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lerobot", required=True, help="the Python of an environment that has LeRobot")
    parser.add_argument("--size", type=int, nargs=2, default=(256, 256), help="image height and width")
    parser.add_argument("--episodes", type=int, default=6)
    parser.add_argument("--keep", type=Path, help="keep the dataset in this directory, and reuse it if it exists")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    parser.add_argument("--copies", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run == "write":
        write_dataset(args.keep, args.size, args.episodes)
    elif args.run:
        measure_loader(args.keep, args.run, args.copies)
    else:
        compare_loaders(args)


if __name__ == "__main__":
    main()
