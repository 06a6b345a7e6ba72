"""Reads a checkpoint of any supported format, and builds its network."""

import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dvla.checkpoints import storage
from dvla.checkpoints.checkpoint import Checkpoint, DtypeSelector, build_meta_model
from dvla.checkpoints.importers.embodiment_resolution import resolve_native_embodiment
from dvla.checkpoints.importers.pipeline import Overrides, import_checkpoint
from dvla.checkpoints.sources import find_checkpoint
from dvla.embodiment import Embodiment, find_embodiment
from dvla.errors import UserError
from dvla.model.config import ModelConfig
from dvla.model.deictic_vla import DeicticVLA
from dvla.preprocessing.resizing import UNDETERMINED_RESIZE
from dvla.preprocessing.tokenizer import Tokenizer
from dvla.utils.device import supports_bfloat16
from dvla.utils.sources import Source

log = logging.getLogger(__name__)


def read_checkpoint(
    source: Source,
    tokenizer: Source | None = None,
    embodiment: str | Embodiment | None = None,
    horizon: int | None = None,
    select_dtype: DtypeSelector = lambda _: torch.float32,
    delta_dims: Sequence[int] | None = None,
) -> Checkpoint:
    """Reads a native checkpoint, or one of openpi, LeRobot or transformers, onto the CPU.

    Args:
        source: A directory, a bundled name or a Hub id.
        tokenizer: A SentencePiece file, for another tool's checkpoint.
        embodiment: A preset's name or an Embodiment, for a checkpoint that does not identify its robot.
        horizon: The number of actions in a chunk, for another tool's checkpoint that does not record it.
        select_dtype: Returns the dtype of the large matrices, given the checkpoint's config.
        delta_dims: The action dimensions that are relative to the state, for a checkpoint that does not record them.
    """
    directory = find_checkpoint(source)
    overrides = Overrides(
        tokenizer=None if tokenizer is None else Tokenizer.read(Path(tokenizer).expanduser()),
        embodiment=None if embodiment is None else find_embodiment(embodiment),
        horizon=horizon,
        delta_dims=None if delta_dims is None else tuple(sorted({operator.index(index) for index in delta_dims})),
    )
    if not storage.is_native_checkpoint(directory):
        return import_checkpoint(directory, overrides, select_dtype)
    checkpoint = _remove_inherited_modes(storage.load_checkpoint(directory, select_dtype))
    if overrides.tokenizer is not None and overrides.tokenizer.model != checkpoint.tokenizer.model:
        raise UserError(f"{source} was trained with a tokenizer of its own; omit tokenizer=")
    resolved_embodiment = resolve_native_embodiment(checkpoint.embodiment, embodiment, overrides.delta_dims)
    return replace(checkpoint, embodiment=resolved_embodiment)


def _remove_inherited_modes(checkpoint: Checkpoint) -> Checkpoint:
    """Release 0.1.0 kept a LIBERO policy's modes, roles and suites on another robot. Only `examples` was reset."""
    if checkpoint.embodiment.name == "libero" or not checkpoint.suites:
        return checkpoint
    trained_modes = {"li"}
    trained_roles: set[str] = set()
    for example_mode, _, example_roles in checkpoint.examples:
        trained_modes.add(example_mode)
        trained_roles.update(example_roles)
    modes = tuple(mode for mode in checkpoint.modes if mode in trained_modes)
    roles = tuple(role for role in checkpoint.roles if role in trained_roles)
    return replace(checkpoint, modes=modes, roles=roles, suites=())


def override_resize(config: ModelConfig, resize: str | None) -> ModelConfig:
    """Returns `config` with the convention `resize`. Raises UserError if the checkpoint records a different one."""
    if resize is None or resize == config.resize:
        return config
    if config.resize != UNDETERMINED_RESIZE:
        raise UserError(f"the checkpoint was trained with resize={config.resize!r}; omit resize=")
    if resize not in ("lerobot", "lerobot-0.4"):
        raise UserError(f"resize is {resize!r}; pass 'lerobot-0.4' for LeRobot 0.4, or 'lerobot' for later releases")
    return replace(config, resize=resize)


def resolve_dtype(config: ModelConfig, device: torch.device, dtype: torch.dtype | None) -> torch.dtype:
    """Returns `dtype` if given, or else bfloat16 where `config` prefers it and `device` supports it, or float32."""
    if dtype is None:
        return torch.bfloat16 if supports_bfloat16(device) and config.defaults.prefers_bfloat16 else torch.float32
    if dtype not in (torch.float32, torch.bfloat16):
        raise UserError(f"dtype={dtype!r} is not supported; pass torch.float32 or torch.bfloat16")
    return dtype


def build_model(checkpoint: Checkpoint) -> DeicticVLA:
    """Returns a network whose parameters share memory with `checkpoint.weights`. It draws no random numbers."""
    config = checkpoint.config
    model = build_meta_model(config)
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    actual_shapes = {name: tuple(tensor.shape) for name, tensor in checkpoint.weights.items()}
    for name in expected_shapes | actual_shapes:
        if expected_shapes.get(name) != actual_shapes.get(name):
            raise UserError(
                f"the checkpoint is corrupt: its tensor {name} is {actual_shapes.get(name, 'missing')} and should be "
                f"{expected_shapes.get(name, 'absent')}; restore it from a copy"
            )
    if len(checkpoint.tokenizer) > config.vocab:
        raise UserError(
            f"the tokenizer has {len(checkpoint.tokenizer)} pieces, but the model's vocab is {config.vocab}; "
            "pass the tokenizer that the model was trained with"
        )
    model.load_state_dict(checkpoint.weights, assign=True)
    return model


def restore_precision(weights: dict[str, Tensor], read_source: Callable[[], Checkpoint]) -> dict[str, Tensor]:
    """Returns `weights`, with the source's float32 tensor in place of each that is a rounded copy of it.

    Args:
        weights: A state dict that was loaded in bfloat16, and may have been modified since.
        read_source: Reads the same checkpoint again, in float32.
    """
    try:
        source_weights = read_source().weights
    except (UserError, OSError) as error:
        log.warning(f"the weights are saved in bfloat16, as their source can no longer be read: {error}")
        return weights
    restored_weights = dict(weights)
    modified_count = 0
    for name, tensor in weights.items():
        original = source_weights.pop(name, None)
        rounded = tensor.cpu()
        if original is None or not torch.equal(original.to(rounded.dtype), rounded):
            modified_count += 1
        elif not torch.equal(original, rounded.float()):
            restored_weights[name] = original
    if modified_count:
        log.warning(f"{modified_count} tensors differ from their source, and are saved as they are in memory")
    return restored_weights
