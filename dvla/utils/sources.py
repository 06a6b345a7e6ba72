"""Resolves the name of a model: an existing path, or else a bundled policy, or else a Hub id."""

import logging
import re
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

type Source = str | PathLike[str]  # Only a str can be a bundled name or a Hub id.

BUNDLED_POLICIES = ("small",)
HUB_ID_PATTERN = re.compile(
    r"(?P<scheme>hf://)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/pr/\d+|\w[\w.%-]*))?"
    r"(?P<subdirectory>(/[^/]+)*)/?"
)
log = logging.getLogger(__name__)


class HubLocation(NamedTuple):
    """A directory in a model repository on the Hugging Face Hub."""

    repository: str  # OWNER/NAME
    revision: str | None = None  # a branch, tag or commit; None for the default branch
    subdirectory: str = ""

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.subdirectory}".removesuffix("/")


def parse_hub_id(source: Source) -> HubLocation | None:
    """Returns the location of `[hf://]OWNER/NAME[@REVISION][/SUBDIRECTORY]`, or None if `source` is a path.

    An existing path takes precedence. A subdirectory needs `hf://` or a revision, so that `runs/a/b` remains a path.
    """
    if not isinstance(source, str):
        return None
    match = HUB_ID_PATTERN.fullmatch(source)
    if match is None or Path(source).exists():
        return None
    if match["subdirectory"] and not (match["scheme"] or match["revision"]):
        return None
    revision = unquote(match["revision"]) if match["revision"] else None
    return HubLocation(match["repository"], revision, match["subdirectory"].strip("/"))


def get_bundled_directory(name: str) -> Path:
    """Returns the directory of the bundled policy `name`, in an installed package or in a checkout."""
    package_directory = Path(__file__).parent.parent
    if (package_directory / "weights").is_dir():
        return package_directory / "weights" / name
    return package_directory.parent / "weights" / name


def resolve_source(source: Source) -> Path | HubLocation:
    """Returns the path, the bundled policy's directory or the Hub location that `source` names. Downloads nothing."""
    path = Path(source).expanduser()
    if isinstance(source, str) and source in BUNDLED_POLICIES:
        if not path.exists():
            return get_bundled_directory(source)
        log.warning(f"{source} is the local path {path.absolute()}, not the bundled policy")
    return parse_hub_id(source) or path
