"""The files that make up a checkpoint of each format, and the check that they hold a π0."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dvla.errors import UserError

# The native format. Other tools use the same three names.
CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
TOKENIZER_FILENAME = "tokenizer.model"

# Other tools' formats.
SHARD_INDEX_FILENAME = f"{WEIGHTS_FILENAME}.index.json"
ADAPTER_CONFIG_FILENAME = "adapter_config.json"
ADAPTER_WEIGHTS_FILENAME = "adapter_model.safetensors"
LEROBOT_MODEL_DIRECTORY = "pretrained_model"  # inside the directory of one training step
DCP_DIRECTORY = "pytorch_model_fsdp_0"
ORBAX_DIRECTORY = "params"
ORBAX_METADATA_FILENAME = "_METADATA"
ORBAX_METADATA_PATH = f"{ORBAX_DIRECTORY}/{ORBAX_METADATA_FILENAME}"

# A directory with any of these has weights.
MARKER_FILES = (WEIGHTS_FILENAME, SHARD_INDEX_FILENAME, ORBAX_METADATA_PATH, ADAPTER_CONFIG_FILENAME)
METADATA_PATTERN = r"[^/]+\.(json|model)|assets/.+\.json|policy_[^/]+\.safetensors|adapter_model\.safetensors"


def describe_dcp_error(source: object) -> str:
    """Returns the error message for a `source` whose only weights are in DCP_DIRECTORY."""
    return (
        f"{source} has its weights only as PyTorch distributed checkpoint (DCP) shards; "
        "merge them with LeRobot's lerobot-convert-dcp --checkpoint_dir=DIRECTORY"
    )


def select_files(paths: Collection[str]) -> list[str]:
    """Returns those of `paths`, relative to a checkpoint's directory, that loading reads. Omits optimizer state."""
    if WEIGHTS_FILENAME in paths:
        weights_pattern = re.escape(WEIGHTS_FILENAME)
    elif ORBAX_METADATA_PATH in paths:
        weights_pattern = f"{ORBAX_DIRECTORY}/.+"
    else:
        weights_pattern = r"(?!optim)[^/]+\.safetensors"
    return [path for path in paths if re.fullmatch(f"{METADATA_PATTERN}|{weights_pattern}", path)]


def list_paths(directory: Path, top_level_pattern: str) -> list[Path]:
    """Returns the entries of `directory` that match `top_level_pattern`, and all below openpi's subdirectories."""
    return [
        *directory.glob(top_level_pattern),
        *directory.glob(f"{ORBAX_DIRECTORY}/**/*"),
        *directory.glob("assets/**/*"),
    ]


def get_file_versions(directory: Path) -> dict[str, tuple[int, ...]]:
    """Returns, for each file that loading reads, a value that changes when the file is written or replaced."""
    names = [path.relative_to(directory).as_posix() for path in list_paths(directory, "*")]
    versions: dict[str, tuple[int, ...]] = {}
    for name in select_files(names):
        with suppress(FileNotFoundError):
            status = (directory / name).stat()
            versions[name] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return versions


def validate_model_type(source: object, config: dict[str, Any], tensor_names: Iterable[str] = ()) -> None:
    """Raises UserError if the config.json content `config`, or `tensor_names`, belong to a model other than π0."""
    model_type = config.get("type") or config.get("model_type")
    names = " ".join(tensor_names)
    if model_type == "pi05" or re.search(r"(?<!action_)time_mlp_in|layernorm\.dense", names):
        raise UserError(f"{source} is π0.5, which is another network; pass a π0 checkpoint")
    lacks_expert = re.search(r"PaliGemma/llm|vlm\.", names) and not re.search("action_|expert", names)
    if model_type in ("pi0fast", "pi0_fast") or lacks_expert:
        raise UserError(f"{source} is π0-FAST, or a PaliGemma with no action expert; pass a π0 checkpoint")
    if model_type not in ("pi0", None):
        raise UserError(f"{source} has the model type {model_type!r:.80}; pass a π0 checkpoint")
