"""Saves and restores the training state: the weights, their EMA and the optimizers' tensors.

Each shard is a safetensors file with a range of every tensor's rows, so a run can resume on any number of ranks.
"""

import math
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor

from dvla.checkpoints import storage
from dvla.checkpoints.checkpoint import Checkpoint
from dvla.errors import UserError
from dvla.training.distributed import DistributedContext, get_local_shard
from dvla.training.train_state import TrainState

SHARD_FILENAME = "training-{}.safetensors"
# A stored tensor is named PREFIX/PARAMETER. An optimizer's prefixes are its state keys, such as "exp_avg".
WEIGHTS_PREFIX = "weights"
EMA_PREFIX = "average"


def format_divergence_message(step: int) -> str:
    """Returns the error message for a loss, gradient or weight that is not finite at `step`."""
    return f"training diverged at step {step}; the last checkpoint is intact; lower --lr"


def _collect_tensors(state: TrainState) -> dict[str, Tensor]:
    """Returns the live tensors of `state` by stored name."""
    tensors = {}
    for name, weight in state.weights.items():
        tensors[f"{WEIGHTS_PREFIX}/{name}"] = weight
        tensors[f"{EMA_PREFIX}/{name}"] = state.ema_weights[name]
        for optimizer in state.optimizers:
            for state_key, tensor in optimizer.state.get(weight, {}).items():
                tensors[f"{state_key}/{name}"] = tensor
    return tensors


def _remove_extra_shards(directory: Path, shard_count: int) -> None:
    """Deletes the shards that an earlier run on more ranks left."""
    current_filenames = {SHARD_FILENAME.format(index) for index in range(shard_count)}
    for path in directory.glob(SHARD_FILENAME.format("*")):
        if path.name not in current_filenames:
            path.unlink()


def save_training_state(directory: Path, state: TrainState, checkpoint: Checkpoint, completed_steps: int) -> None:
    """Commits the policy `checkpoint` and every rank's shard of `state` to `directory` atomically.

    Every rank must call it. It raises UserError, and writes nothing, if any tensor of `state` is not finite.
    """
    distributed = state.distributed
    shard_count = distributed.world_size if state.plan.sharded else 1
    tensors = {name: get_local_shard(tensor) for name, tensor in _collect_tensors(state).items()}
    is_finite = torch.stack([tensor.isfinite().all().to(distributed.device) for tensor in tensors.values()])
    if distributed.reduce_any(not is_finite.all()):
        raise UserError(format_divergence_message(completed_steps))

    def write_shard() -> None:
        if distributed.rank < shard_count:
            path = directory / storage.STAGING_DIRECTORY / SHARD_FILENAME.format(distributed.rank)
            storage.save_tensors(path, tensors, {"step": str(completed_steps), "shards": str(shard_count)})

    with ExitStack() as stack:
        distributed.run_on_main_process(lambda: stack.enter_context(storage.open_transaction(directory, checkpoint)))
        distributed.run_on_all_ranks(write_shard)
        distributed.run_on_main_process(stack.close)  # Commits. Every rank raises if that fails.
    if distributed.is_main_process:
        _remove_extra_shards(directory, shard_count)


def _allocate_optimizer_state(state: TrainState) -> None:
    """Optimizers create their tensors, sharded like the weights, in their first step. This step changes no weight."""
    for weight in state.weights.values():
        weight.grad = torch.zeros_like(weight)
    state.step_optimizers(learning_rate=0.0)


def _open_shard(directory: Path, index: int) -> safe_open:
    return storage.open_file(directory, SHARD_FILENAME.format(index), lambda path: safe_open(path, "pt"))


def _load_tensor(destination: Tensor, name: str, shards: list[safe_open], distributed: DistributedContext) -> None:
    if destination.ndim == 0:
        destination.copy_(shards[0].get_tensor(name))
        return
    stored = torch.cat([shard.get_tensor(name) for shard in shards])
    if isinstance(destination, DTensor):
        rows_per_rank = math.ceil(len(destination) / distributed.world_size)  # As torch.chunk splits them.
        first_row = distributed.rank * rows_per_rank
        stored = stored[first_row : first_row + rows_per_rank]
    get_local_shard(destination).copy_(stored)


@torch.no_grad()
def restore_training_state(directory: Path, state: TrainState) -> int:
    """Loads the shards in `directory` into `state`. Returns the number of completed steps, or 0 for a new run."""
    if not storage.has_file(directory, storage.CONFIG_FILENAME):
        return 0
    _allocate_optimizer_state(state)
    try:
        with ExitStack() as stack:
            shards = [stack.enter_context(_open_shard(directory, 0))]
            metadata = shards[0].metadata()
            for index in range(1, int(metadata["shards"])):
                shards.append(stack.enter_context(_open_shard(directory, index)))
            if any(shard.metadata() != metadata for shard in shards):
                raise UserError(f"the shards in {directory} are from different steps; restore it from a copy")
            for name, tensor in _collect_tensors(state).items():
                _load_tensor(tensor, name, shards, state.distributed)
            return int(metadata["step"])
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"the training state in {directory} is missing or corrupt ({error}); restore it from a copy, "
            "or start a new run from its policy with --init"
        ) from None
