"""The errors that a user can correct, and the install commands that their messages suggest."""

import json
import re
import shlex
from importlib import metadata
from pathlib import Path

SOURCE_ROOT = Path(__file__).resolve().parent.parent


class UserError(ValueError):
    """An invalid argument, flag, file or request. The scripts print its message as one line, with no traceback."""


class MissingDependencyError(ImportError):
    """An optional package is absent or has an unsupported version. The scripts print its message as one line."""


def format_install_hint(extra: str) -> str:
    """Returns a clause for an error message that tells the user how to install an extra.

    dvla is not on PyPI, so the command never leaves it to pip to resolve that name. It names the checkout or the git
    commit that is in use, or else the extra's own requirements.

    Args:
        extra: An extra of pyproject.toml, or several separated by commas, such as "sim,assets".

    Returns:
        Text such as "run pip install -e '/home/me/dvla[convert]'".
    """
    if (SOURCE_ROOT / "csrc").is_dir() and (SOURCE_ROOT / "pyproject.toml").is_file():
        return _format_pip_command(["-e", f"{SOURCE_ROOT}[{extra}]"])
    try:
        distribution = metadata.distribution("dvla")
    except metadata.PackageNotFoundError:
        return f"install the packages that dvla's pyproject.toml lists for [{extra}]"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return _format_pip_command([f"dvla[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"])
    return _format_pip_command(_list_requirements(distribution, extra.split(",")))


def _format_pip_command(arguments: list[str]) -> str:
    return f"run pip install {shlex.join(arguments)}"


def _list_requirements(distribution: metadata.Distribution, extras: list[str]) -> list[str]:
    """Returns the requirements of `extras`, each with its environment markers except `extra == ...`."""
    requirements = []
    for requirement in distribution.requires or []:
        match = re.fullmatch(r"""(.*?)\s*(?:;|\band)\s*extra == ["'](.+)["']""", requirement)
        if match and match[2] in extras and match[1] not in requirements:
            requirements.append(match[1])
    return requirements
