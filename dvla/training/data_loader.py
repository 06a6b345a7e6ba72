"""Loads each rank's examples for each step, optionally in worker processes."""

import os
import signal
from collections.abc import Generator
from dataclasses import dataclass

from torch.utils.data import DataLoader, Dataset

from dvla.data.sampler import ExampleSampler, TrainingExample
from dvla.errors import UserError
from dvla.training.distributed import DistributedContext, get_local_world_size

MAX_DEFAULT_WORKERS = 8


@dataclass
class _BatchDataset(Dataset):
    """Maps a step to this rank's examples."""

    sampler: ExampleSampler
    batch_size: int
    distributed: DistributedContext

    def __getitem__(self, step: int) -> list[TrainingExample] | UserError:
        offsets = range(self.distributed.rank, self.batch_size, self.distributed.world_size)
        try:
            return [self.sampler[step * self.batch_size + offset] for offset in offsets]
        except UserError as error:  # If it were raised, DataLoader would put the worker's traceback in its message.
            return error


def _ignore_termination_signals(worker_index: int) -> None:
    """A job scheduler signals every process, and the trainer needs its workers until it has saved a checkpoint."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _get_default_worker_count(distributed: DistributedContext) -> int:
    if distributed.device.type == "cpu":
        return 0
    cores_per_rank = (os.cpu_count() or 1) // get_local_world_size()
    return max(min(cores_per_rank - 1, MAX_DEFAULT_WORKERS), 0)


def iterate_batches(
    sampler: ExampleSampler, steps: range, batch_size: int, distributed: DistributedContext, worker_count: int | None
) -> Generator[list[TrainingExample]]:
    """Yields this rank's examples for each of `steps`.

    Args:
        sampler: The source of the examples.
        steps: Zero-based step indices.
        batch_size: The examples per step, summed over all ranks.
        distributed: This process's rank.
        worker_count: The number of worker processes. None selects a default for the device.
    """
    if worker_count is None:
        worker_count = _get_default_worker_count(distributed)
    loader = DataLoader(
        _BatchDataset(sampler, batch_size, distributed),
        batch_size=None,
        sampler=steps,
        collate_fn=lambda examples: examples,
        num_workers=worker_count,
        worker_init_fn=_ignore_termination_signals,
        multiprocessing_context="fork" if worker_count else None,
    )
    for examples in loader:
        if isinstance(examples, UserError):
            raise examples
        yield examples
