"""Finds the local directory of a checkpoint from its path, bundled name or Hub id."""

from pathlib import Path

from dvla.checkpoints import hub, layout, storage
from dvla.utils.sources import BUNDLED_POLICIES, HubLocation, Source, get_bundled_directory, resolve_source


def find_checkpoint(source: Source) -> Path:
    """Returns the directory that has the checkpoint files of `source`, after downloading them for a Hub id.

    `source` may also name the parent of LeRobot's pretrained_model/, or openpi's params/.
    """
    location = resolve_source(source)
    directory = hub.download_checkpoint(location) if isinstance(location, HubLocation) else location
    candidates = [directory, directory / layout.LEROBOT_MODEL_DIRECTORY]
    if directory.name == layout.ORBAX_DIRECTORY:
        candidates.append(directory.parent)
    for candidate in candidates:
        if any(storage.has_file(candidate, name) for name in (layout.CONFIG_FILENAME, *layout.MARKER_FILES)):
            return candidate
    if isinstance(source, str) and source in BUNDLED_POLICIES and Path(source).exists():
        remedy = f"the path ./{source} hides the bundled policy, so rename it or pass {get_bundled_directory(source)}"
    else:
        remedy = f"name a checkpoint's directory, a Hub id or a bundled policy ({', '.join(BUNDLED_POLICIES)})"
    raise FileNotFoundError(f"there is no policy at {source}; {remedy}")
