"""Downloads the files of one checkpoint from a repository on the Hugging Face Hub."""

import glob
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from dvla.checkpoints import layout
from dvla.errors import MissingDependencyError, UserError, format_install_hint
from dvla.utils.file_io import read_json
from dvla.utils.sources import HubLocation

MAX_LISTED_CHECKPOINTS = 8  # in an error message


def download_checkpoint(location: HubLocation) -> Path:
    """Returns the local directory of one checkpoint. Its model type is checked before any weights are downloaded."""
    if not find_spec("huggingface_hub"):
        raise MissingDependencyError(
            f"{location.repository} is not an existing path, and a Hub id needs huggingface_hub; "
            f"{format_install_hint('convert')}"
        )
    paths, cached_snapshot = _list_files(location)
    prefix = _select_checkpoint(location, paths)
    if cached_snapshot:
        return cached_snapshot / prefix
    names = layout.select_files([path.removeprefix(prefix) for path in paths if path.startswith(prefix)])
    metadata_paths = [prefix + name for name in names if name in (layout.CONFIG_FILENAME, layout.ORBAX_METADATA_PATH)]
    if metadata_paths:
        _validate_metadata(location, _download_files(location, metadata_paths) / prefix)
    return _download_files(location, [prefix + name for name in names]) / prefix


def _describe_failure(location: HubLocation, error: Exception) -> str:
    hub_id = str(location).removeprefix("hf://")
    return (
        f"{hub_id} is not an existing path, and the Hub request for it failed ({type(error).__name__}); "
        "check the name, the network and your access"
    )


def _list_files(location: HubLocation) -> tuple[list[str], Path | None]:
    """Returns the repository's files and None, or if the Hub fails, the cached files and their snapshot directory."""
    from huggingface_hub import HfApi, snapshot_download

    try:
        return HfApi().list_repo_files(location.repository, revision=location.revision), None
    except Exception as error:  # The errors of the Hub and of its HTTP client have no common base class.
        try:
            cached_path = snapshot_download(
                location.repository, revision=location.revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, ValueError):
            raise FileNotFoundError(_describe_failure(location, error)) from error
    snapshot = Path(cached_path)
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()], snapshot


def _download_files(location: HubLocation, paths: Iterable[str]) -> Path:
    """Returns the snapshot directory, in which all `paths` are of one commit."""
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(path) for path in paths]
    try:
        return Path(snapshot_download(location.repository, revision=location.revision, allow_patterns=patterns))
    except Exception as error:
        raise FileNotFoundError(_describe_failure(location, error)) from error


def _find_checkpoint_prefixes(paths: list[str]) -> set[str]:
    """Returns each directory that has weights, as a path prefix: "" for the root, and else ending in a slash."""
    prefixes = set()
    for path in paths:
        for marker in layout.MARKER_FILES:
            if f"/{path}".endswith(f"/{marker}"):
                prefixes.add(path.removesuffix(marker))
    return prefixes


def _select_checkpoint(location: HubLocation, paths: list[str]) -> str:
    """Returns the path prefix of the checkpoint at `location`, or else of the only checkpoint below it."""
    root = f"{location.subdirectory}/".removeprefix("/")
    if f"/{root}".endswith(f"/{layout.ORBAX_DIRECTORY}/"):
        root = root.removesuffix(f"{layout.ORBAX_DIRECTORY}/")
    paths = [path for path in paths if path.startswith(root)]
    prefixes = _find_checkpoint_prefixes(paths)
    for prefix in (root, f"{root}{layout.LEROBOT_MODEL_DIRECTORY}/"):
        if prefix in prefixes:
            return prefix
    if len(prefixes) == 1:
        return prefixes.pop()
    if prefixes:
        names = sorted(prefix.removesuffix("/") for prefix in prefixes)[-MAX_LISTED_CHECKPOINTS:]
        raise UserError(
            f"{location} holds {len(prefixes)} checkpoints, among them {', '.join(names)}; "
            f"name one, as in {location._replace(subdirectory=names[-1])}"
        )
    if any(f"{layout.DCP_DIRECTORY}/" in path for path in paths):
        raise UserError(layout.describe_dcp_error(location))
    raise FileNotFoundError(f"{location} has no {' or '.join(layout.MARKER_FILES)}; name a π0 checkpoint")


def _validate_metadata(location: HubLocation, directory: Path) -> None:
    config_path = directory / layout.CONFIG_FILENAME
    if config_path.is_file():
        layout.validate_model_type(location, read_json(config_path))
    orbax_metadata_path = directory / layout.ORBAX_METADATA_PATH
    if orbax_metadata_path.is_file():
        tree = read_json(orbax_metadata_path).get("tree_metadata")
        array_paths = str(tree).replace("', '", "/")  # Each key is the text of a tuple, such as "('a', 'b')".
        layout.validate_model_type(location, {}, [array_paths])
