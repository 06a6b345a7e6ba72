"""The process group under torchrun. Without torchrun there is one rank, and the collectives do nothing."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.tensor import DTensor

from dvla.errors import UserError
from dvla.utils.device import resolve_device

COLLECTIVE_TIMEOUT = timedelta(hours=1)  # The other ranks wait while the main process writes tens of GB.


def get_local_world_size() -> int:
    """Returns the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_local_shard(x: Tensor) -> Tensor:
    """Returns this rank's rows of `x`, or `x` itself if it is not sharded."""
    return x.to_local() if isinstance(x, DTensor) else x


def gather_tensor(x: Tensor) -> Tensor:
    """Returns all ranks' rows of `x`, or `x` itself if it is not sharded. Every rank must call it."""
    return x.full_tensor() if isinstance(x, DTensor) else x


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Every rank must call each method, in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which writes the logs and the policy."""
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sums `values` over the ranks in place, and returns it."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def gather_objects[Value](self, value: Value) -> list[Value]:
        """Returns each rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def reduce_any(self, condition: bool) -> bool:
        """Returns whether `condition` is true on any rank."""
        return bool(self.all_reduce_sum(torch.tensor(int(condition), device=self.device)))

    def run_on_all_ranks(self, function: Callable[[], object]) -> None:
        """Calls `function` and waits for the other ranks. An OSError or UserError on any rank is raised on all."""
        local_error: Exception | None = None
        try:
            function()
        except (OSError, UserError) as error:
            local_error = error
        if self.reduce_any(local_error is not None):
            raise next(error for error in self.gather_objects(local_error) if error is not None)

    def run_on_main_process(self, function: Callable[[], object]) -> None:
        """Like `run_on_all_ranks`, but the other ranks only wait."""
        self.run_on_all_ranks(function if self.is_main_process else lambda: None)


@contextmanager
def init_distributed(device_name: str | None) -> Iterator[DistributedContext]:
    """Joins torchrun's process group, if there is one. Ranks other than the main process then log only errors.

    Args:
        device_name: A torch device, or None for CUDA if it is available. Under torchrun, each rank gets its own GPU.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(resolve_device(device_name))
        return
    uses_cuda = device_name.startswith("cuda") if device_name else torch.cuda.is_available()
    device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}" if uses_cuda else device_name)
    if uses_cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if uses_cuda else "gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        context = DistributedContext(device, dist.get_rank(), dist.get_world_size())
        if not context.is_main_process:
            logging.getLogger("dvla").setLevel(logging.ERROR)
        yield context
    finally:
        dist.destroy_process_group()
