"""Configures OpenGL, LIBERO's paths and its assets, which must happen before the first import of the simulator."""

import logging
import os
import sys
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from dvla.errors import MissingDependencyError, format_install_hint
from dvla.sim.libero.assets import find_assets, find_package_directory, verify_assets
from dvla.sim.libero.opengl import find_opengl_variables
from dvla.utils.file_io import get_cache_directory, write_json

# Other versions change the images or the physics.
PINNED_VERSIONS = {"hf-libero": "0.1.6", "robosuite": "1.4.0", "mujoco": "3.3.2"}


def _validate_versions() -> None:
    if sys.version_info >= (3, 14):
        raise MissingDependencyError(
            f"the simulator needs Python 3.13, the last version that MuJoCo {PINNED_VERSIONS['mujoco']} was built for"
        )
    for name, expected_version in PINNED_VERSIONS.items():
        try:
            actual_version = metadata.version(name)
        except metadata.PackageNotFoundError:
            actual_version = "none"
        if actual_version != expected_version:
            hint = format_install_hint("sim,assets")
            raise MissingDependencyError(
                f"the simulator needs {name} {expected_version}, found {actual_version}; {hint}"
            )


def _write_libero_config(benchmark_directory: Path, asset_directory: Path) -> None:
    """Writes and selects LIBERO's configuration file, without which its import prompts on the terminal."""
    paths = {
        "benchmark_root": benchmark_directory,
        "bddl_files": benchmark_directory / "bddl_files",
        "init_states": benchmark_directory / "init_files",
        "datasets": benchmark_directory.parent / "datasets",
        "assets": asset_directory,
    }
    config_directory = get_cache_directory() / "libero"
    write_json(config_directory / "config.yaml", {name: str(path) for name, path in paths.items()})
    os.environ["LIBERO_CONFIG_PATH"] = str(config_directory)


@cache
def initialize_libero() -> Path:
    """Makes `libero` safe to import, and returns the directory of its task and initial-state files."""
    _validate_versions()
    os.environ.update(find_opengl_variables())
    # torch may import triton later, and triton's LLVM crashes if that of software OpenGL was loaded first.
    if find_spec("triton"):
        import_module("triton")
    asset_directory = find_assets()
    verify_assets(asset_directory)
    benchmark_directory = Path(str(find_package_directory("libero"))) / "libero"
    _write_libero_config(benchmark_directory, asset_directory)
    logging.getLogger("robosuite_logs").setLevel(logging.ERROR)
    # LIBERO reads the asset directory from this variable, and ignores the entry in its configuration.
    vars(import_module("libero.libero"))["_assets_path_cache"] = str(asset_directory)
    return benchmark_directory
