"""The native format: a directory of config.json, model.safetensors and tokenizer.model. Nothing in it is pickled.

A save takes a lock, writes its files to STAGING_DIRECTORY, and commits them by renaming that to COMMITTED_DIRECTORY.
It then moves them up into the checkpoint's directory. A file's current version is the one in COMMITTED_DIRECTORY if
there is one, so the current files form one complete checkpoint at every moment, and none is ever modified in place.

A load takes no lock and writes nothing. It opens the config, then the other files, and then checks that the config is
still current. If so, no commit came between, and the open files belong together whatever is saved afterwards.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dvla.checkpoints import layout
from dvla.checkpoints.checkpoint import (
    Checkpoint,
    DtypeSelector,
    LazyTensor,
    materialize_tensors,
    translate_field_errors,
)
from dvla.checkpoints.layout import CONFIG_FILENAME, TOKENIZER_FILENAME, WEIGHTS_FILENAME
from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.model.config import ModelConfig
from dvla.policy_protocol import TrainedPrompt
from dvla.preprocessing.tokenizer import Tokenizer
from dvla.utils.file_io import MAX_JSON_BYTES, compute_sha256, fsync_file, hold_lock, parse_json_object, write_json

FORMAT_NAME = "dvla"
FORMAT_VERSION = 1
STAGING_DIRECTORY = ".staging"
COMMITTED_DIRECTORY = ".committed"
LOCK_FILENAME = ".save.lock"
MAX_READ_ATTEMPTS = 100  # A read is repeated only if a commit came while it was opening its files.
EXTERNAL_WEIGHTS_FILENAMES = (
    WEIGHTS_FILENAME,
    layout.SHARD_INDEX_FILENAME,
    layout.ADAPTER_WEIGHTS_FILENAME,
    "pytorch_model.bin",
)


def has_file(directory: Path, name: str) -> bool:
    """Whether the checkpoint in `directory` has the file `name`, even while a save is moving it."""
    return (directory / COMMITTED_DIRECTORY / name).is_file() or (directory / name).is_file()


def open_file[File](directory: Path, name: str, open_path: Callable[[Path], File]) -> File:
    """Returns `open_path` of the current version of the file `name`, even while a save is moving it."""
    for path in (directory / COMMITTED_DIRECTORY / name, directory / name):
        try:
            return open_path(path)
        except FileNotFoundError:
            continue
    raise FileNotFoundError(_describe_missing_file(directory / name))


def _describe_missing_file(path: Path) -> str:
    return f"the checkpoint {path.parent} has no {path.name}; copy the whole directory again"


def _open_binary(directory: Path, name: str) -> BufferedReader:
    return open_file(directory, name, lambda path: path.open("rb"))


def _read_metadata(directory: Path, version: int | None) -> dict[str, Any]:
    with _open_binary(directory, CONFIG_FILENAME) as file:
        return parse_json_object(file.read(MAX_JSON_BYTES + 1), directory / CONFIG_FILENAME, version)


def is_native_checkpoint(directory: Path) -> bool:
    """Whether `directory` has a config.json of the native format, of any version."""
    if not has_file(directory, CONFIG_FILENAME):
        return False
    return _read_metadata(directory, version=None).get("format") == FORMAT_NAME


def read_embodiment(directory: Path) -> Embodiment:
    """Returns the embodiment of a native checkpoint, without reading its weights."""
    metadata = _read_metadata(directory, FORMAT_VERSION)
    with translate_field_errors(directory / CONFIG_FILENAME):
        return Embodiment.from_dict(metadata["embodiment"])


def _combine_digests(*digests: str) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def compute_fingerprint(directory: Path) -> str:
    """Identifies the checkpoint now in `directory`. For weights that were already read, use Checkpoint.fingerprint."""
    if is_native_checkpoint(directory):  # Its config holds the other files' checksums.
        return _combine_digests(open_file(directory, CONFIG_FILENAME, compute_sha256))
    paths = sorted(layout.list_paths(directory, "*.*"))
    return _combine_digests(*(compute_sha256(path) for path in paths if path.is_file()))


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors of a safetensors file by name, unread.

    They share one descriptor, so replacing `path` does not affect them. It closes when the last of them is freed.
    """
    if not path.is_file():
        raise FileNotFoundError(_describe_missing_file(path))
    try:
        file = safe_open(path, "pt", backend="pread")  # A memory map would keep every page that was read resident.
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt ({error}); restore it from a copy") from None
    return {name: LazyTensor(name, shape, partial(_read_tensor, file, path, name)) for name, shape in shapes.items()}


def _read_tensor(file: Any, path: Path, name: str, dtype: torch.dtype) -> Tensor:
    """Copies into memory that torch allocated, because alignment affects rounding."""
    try:
        return file.get_tensor(name).to(dtype, copy=True)
    except SafetensorError as error:
        raise UserError(f"cannot read the tensor {name} from {path} ({error})") from None


def load_checkpoint(directory: Path, select_dtype: DtypeSelector = lambda _: torch.float32) -> Checkpoint:
    """Reads one complete native checkpoint with its fingerprint, even while other processes save to `directory`.

    Args:
        directory: Holds the checkpoint's files. It may be read-only.
        select_dtype: Returns the dtype of the large matrices, given the checkpoint's config.
    """
    for _ in range(MAX_READ_ATTEMPTS):
        with _open_binary(directory, CONFIG_FILENAME) as config_file:
            try:
                return _read_snapshot(directory, config_file, select_dtype)
            except (OSError, UserError):
                # A save can also cause a later error: NFS invalidates an open file that another host replaces.
                if _is_current(directory, config_file):
                    raise
    raise OSError(f"{directory} was replaced during each of {MAX_READ_ATTEMPTS} attempts to read it; save less often")


def _is_current(directory: Path, config_file: BufferedReader) -> bool:
    """Whether no save has been committed since `config_file` was opened."""
    with _open_binary(directory, CONFIG_FILENAME) as current_file:
        try:
            return os.path.sameopenfile(config_file.fileno(), current_file.fileno())
        except OSError:  # NFS reports a stale file handle.
            return False


def _validate_checksum(file: BufferedReader, path: Path, checksums: dict[str, str]) -> None:
    if hashlib.file_digest(file, "sha256").hexdigest() != checksums[path.name]:
        raise UserError(f"{path} is corrupt (its SHA-256 differs from the one in {CONFIG_FILENAME}); copy it again")


def _read_snapshot(directory: Path, config_file: BufferedReader, select_dtype: DtypeSelector) -> Checkpoint:
    """Reads the checkpoint that `config_file` belongs to. Raises if a save replaces it before all files are open."""
    config_path = directory / CONFIG_FILENAME
    with (
        _open_binary(directory, WEIGHTS_FILENAME) as weights_file,
        _open_binary(directory, TOKENIZER_FILENAME) as tokenizer_file,
    ):
        tensors = open_file(directory, WEIGHTS_FILENAME, open_tensors)
        if not _is_current(directory, config_file):
            raise OSError(f"{config_path} was replaced while the other files were being opened")
        config_bytes = config_file.read(MAX_JSON_BYTES + 1)
        metadata = parse_json_object(config_bytes, config_path, FORMAT_VERSION)
        with translate_field_errors(config_path):
            _validate_checksum(weights_file, directory / WEIGHTS_FILENAME, metadata["sha256"])
            _validate_checksum(tokenizer_file, directory / TOKENIZER_FILENAME, metadata["sha256"])
            config = ModelConfig.from_dict(metadata["model"])
            embodiment = Embodiment.from_dict(metadata["embodiment"])
            modes = tuple(metadata["modes"])
            roles = tuple(metadata["roles"])
            suites = tuple(metadata["suites"])
            examples = tuple(
                TrainedPrompt(mode, prompt, tuple(prompt_roles)) for mode, prompt, prompt_roles in metadata["examples"]
            )
        tokenizer_file.seek(0)
        tokenizer = Tokenizer(tokenizer_file.read())
    weights = materialize_tensors(tensors, config, select_dtype(config))
    fingerprint = _combine_digests(hashlib.sha256(config_bytes).hexdigest())
    return Checkpoint(config, weights, tokenizer, embodiment, modes, roles, suites, examples, fingerprint)


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Replaces the checkpoint in `directory` atomically. An interrupted save leaves the earlier one intact."""
    with open_transaction(directory, checkpoint):
        pass


@contextmanager
def open_transaction(directory: Path, checkpoint: Checkpoint) -> Iterator[None]:
    """Writes `checkpoint` to STAGING_DIRECTORY. Unless the block raises, commits it with any files added there."""
    validate_destination(directory)
    directory.mkdir(parents=True, exist_ok=True)
    staging_directory = directory / STAGING_DIRECTORY
    with hold_lock(directory / LOCK_FILENAME):
        # A killed save may have left either subdirectory.
        _finish_commit(directory)
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            _write_files(staging_directory, checkpoint)
            yield
        except BaseException:
            shutil.rmtree(staging_directory, ignore_errors=True)
            raise
        staging_directory.rename(directory / COMMITTED_DIRECTORY)
        _finish_commit(directory)


def _finish_commit(directory: Path) -> None:
    committed_directory = directory / COMMITTED_DIRECTORY
    if not committed_directory.exists():
        return
    for path in list(committed_directory.iterdir()):
        path.replace(directory / path.name)
    committed_directory.rmdir()


def _write_files(directory: Path, checkpoint: Checkpoint) -> None:
    (directory / TOKENIZER_FILENAME).write_bytes(checkpoint.tokenizer.model)
    fsync_file(directory / TOKENIZER_FILENAME)
    save_tensors(directory / WEIGHTS_FILENAME, checkpoint.weights)
    metadata = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "model": asdict(checkpoint.config),
        "embodiment": asdict(checkpoint.embodiment),
        "modes": checkpoint.modes,
        "roles": checkpoint.roles,
        "suites": checkpoint.suites,
        "examples": checkpoint.examples,
        "sha256": {name: compute_sha256(directory / name) for name in (WEIGHTS_FILENAME, TOKENIZER_FILENAME)},
    }
    write_json(directory / CONFIG_FILENAME, metadata)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Writes `tensors`, from any device, to a safetensors file with `metadata` in its header, and flushes it."""
    path.touch()
    default_mode = path.stat().st_mode
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(cpu_tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path} ({error}); the earlier checkpoint, if any, is intact") from None
    path.chmod(default_mode)  # safetensors makes its files readable by their owner only.
    fsync_file(path)


def validate_destination(directory: Path) -> None:
    """Raises FileExistsError if a new checkpoint in `directory` would overwrite, or be inside, another tool's."""
    if is_native_checkpoint(directory):
        return
    if _contains_external_files(directory):
        raise FileExistsError(f"{directory} holds another tool's model files; save to a new directory")
    resolved_directory = directory.resolve()
    for ancestor in (resolved_directory, *resolved_directory.parents):
        if _is_external_checkpoint(ancestor):
            raise FileExistsError(f"{directory} is inside another tool's checkpoint, {ancestor}; save outside it")


def _contains_external_files(directory: Path) -> bool:
    """Whether a save to `directory` would overwrite or shadow another tool's files."""
    names = (
        CONFIG_FILENAME,
        TOKENIZER_FILENAME,
        *EXTERNAL_WEIGHTS_FILENAMES,
        layout.ORBAX_METADATA_FILENAME,
        layout.ORBAX_METADATA_PATH,
        f"{layout.LEROBOT_MODEL_DIRECTORY}/{CONFIG_FILENAME}",
        f"{layout.LEROBOT_MODEL_DIRECTORY}/{WEIGHTS_FILENAME}",
    )
    return any(has_file(directory, name) for name in names) and not is_native_checkpoint(directory)


def _is_external_checkpoint(directory: Path) -> bool:
    """Whether all of `directory` belongs to another tool: openpi's params/ or assets/, or a PyTorch model."""
    orbax_directory = directory.with_name(layout.ORBAX_DIRECTORY) if directory.name == "assets" else directory
    if (orbax_directory / layout.ORBAX_METADATA_FILENAME).is_file():
        return True
    has_config = has_file(directory, CONFIG_FILENAME) or has_file(directory, layout.ADAPTER_CONFIG_FILENAME)
    has_weights = any(has_file(directory, name) for name in EXTERNAL_WEIGHTS_FILENAMES)
    return has_config and has_weights and not is_native_checkpoint(directory)
