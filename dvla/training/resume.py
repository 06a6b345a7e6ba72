"""Checks that an output directory belongs to this run, so that resuming never mixes two sets of settings or data."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dvla.checkpoints import storage
from dvla.checkpoints.checkpoint import Checkpoint
from dvla.errors import UserError
from dvla.preprocessing.tokenizer import Tokenizer
from dvla.training.config import TrainConfig
from dvla.training.datasets import DatasetSplits
from dvla.training.distributed import DistributedContext
from dvla.utils.file_io import read_json, write_json
from dvla.utils.output_directory import lock_output_directory

SETTINGS_VERSION = 1
SETTINGS_FILENAME = "run.json"


def _build_settings(config: TrainConfig, initial: Checkpoint, splits: DatasetSplits) -> dict[str, Any]:
    """Returns all that determines the result, apart from rounding. Ranks, micro-batches and workers may change."""
    datasets = [
        [len(dataset), dataset.content_hash.hexdigest()[:16], dataset.cameras, dataset.episodes[0].is_mirrored]
        for dataset in splits.datasets
    ]
    flag_names = ("preset", "strategy", "first_stage", "skip_first_stage", "mix", "seed", "precision")
    return {
        "version": SETTINGS_VERSION,
        "data": datasets,
        "held_out": len(splits.held_out),
        "model": {name: value for name, value in asdict(initial.config).items() if name != "profile"},
        **{name: getattr(config, name) for name in flag_names},
        "init": initial.fingerprint,
        "tokenizer": hashlib.sha256(initial.tokenizer.model).hexdigest() if config.tokenizer else None,
        "mask_noise": asdict(config.mask_noise),
        "robot": [initial.embodiment.name, initial.embodiment.delta_dims],
        **asdict(config.resolve_hyperparameters(initial.config)),
    }


def _validate_images(settings_path: Path, splits: DatasetSplits) -> None:
    """Compares the datasets' images with the stored fingerprints. A new run, or one of release 0.1.0, stores them."""
    settings = read_json(settings_path)
    if "images" not in settings:
        write_json(settings_path, settings | {"images": [dataset.image_fingerprint for dataset in splits.datasets]})
        return
    for dataset, fingerprint in zip(splits.datasets, settings["images"], strict=True):
        if dataset.image_fingerprint != fingerprint:
            raise UserError(
                f"the images of {dataset.root} have changed since the run in {settings_path.parent} began, or its "
                "frame rate or relabeled tasks have; restore the dataset, or choose another --out"
            )


@contextmanager
def lock_run_directory(
    config: TrainConfig, initial: Checkpoint, splits: DatasetSplits, distributed: DistributedContext
) -> Iterator[None]:
    """Locks `config.out` in the main process. Every rank must call it.

    Raises UserError unless the directory is empty, or holds a run with the same flags, `initial` and `splits`.
    """
    settings = _build_settings(config, initial, splits)
    if any(rank_settings != settings for rank_settings in distributed.gather_objects(settings)):
        raise UserError("--init or --data changed while the ranks were reading it; start from a copy")
    with ExitStack() as stack:

        def acquire_lock() -> None:
            storage.validate_destination(config.out)
            stack.enter_context(lock_output_directory(config.out, SETTINGS_FILENAME, settings))
            _validate_images(config.out / SETTINGS_FILENAME, splits)

        distributed.run_on_main_process(acquire_lock)
        yield


def restore_preprocessing(directory: Path, initial: Checkpoint) -> Checkpoint:
    """Returns `initial` with the statistics saved in `directory`, if any, since recomputed ones might differ."""
    if not storage.is_native_checkpoint(directory):
        return initial
    tokenizer = Tokenizer(storage.open_file(directory, storage.TOKENIZER_FILENAME, Path.read_bytes))
    if tokenizer.pieces != initial.tokenizer.pieces:
        raise UserError(
            f"the tokenizer in {directory} differs from the one that these prompts give now, so the run cannot resume; "
            f"start a new run with --init {directory}"
        )
    embodiment = replace(
        storage.read_embodiment(directory),
        camera_shapes=initial.embodiment.camera_shapes,  # Release 0.1.0 saved neither field.
        servo_settings=initial.embodiment.servo_settings,
    )
    return replace(initial, embodiment=embodiment)
