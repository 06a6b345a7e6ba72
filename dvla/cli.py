"""The entry point that the three scripts share: logging, subcommand selection and error reporting."""

import logging
import os
import shlex
import sys
from collections.abc import Callable, Mapping

from dvla.errors import MissingDependencyError, UserError, format_install_hint

type Command = Callable[[list[str]], None]

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, as shells report it.

# The top-level modules that each extra of pyproject.toml provides. A shared module is under its smallest extra.
OPTIONAL_MODULES = {
    "train": ("av", "pyarrow", "tensorboard", "tqdm", "tyro"),
    "sim": ("h5py", "jinja2", "libero", "matplotlib", "mujoco", "robosuite", "scipy"),
    "robot": ("aiohttp", "pydantic", "sam2", "segno"),
    "ur5e": ("cv2", "dashboard_client", "dynamixel_sdk", "rtde_control", "rtde_receive"),
    "realsense": ("pyrealsense2",),
    "convert": ("huggingface_hub", "tensorstore"),
    "onnx": ("onnx", "onnxscript"),
}


def quote_argument(value: object) -> str:
    """Quotes `value` as one shell argument, for a command that the user may paste."""
    return shlex.quote(str(value))


def run_command(default_command: Command, subcommands: Mapping[str, Command]) -> None:
    """Runs the command that `sys.argv` selects.

    An error that the user can correct exits with one line, unless DVLA_DEBUG=1. Any other keeps its traceback.

    Args:
        default_command: Called with all the arguments, unless the first one names a subcommand.
        subcommands: Commands by name. Each is called with the arguments after its name.
    """
    _configure_logging()
    arguments = sys.argv[1:]
    command = default_command
    if arguments and arguments[0] in subcommands:
        command = subcommands[arguments.pop(0)]
    try:
        command(arguments)
    except (KeyboardInterrupt, EOFError):
        print("\ninterrupted; the same command resumes", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)
    except Exception as error:
        message = _format_user_error(error)
        if message is None or os.environ.get("DVLA_DEBUG"):
            raise
        sys.exit(f"error: {message}")


def _configure_logging() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dvla").setLevel(logging.INFO)


def _format_user_error(error: Exception) -> str | None:
    """Returns the message of an error that the user can correct, or None for a bug."""
    if isinstance(error, UserError | OSError | MissingDependencyError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        for extra, modules in OPTIONAL_MODULES.items():
            if error.name in modules:
                return f"{error.name} is not installed; {format_install_hint(extra)}"
    return None
