"""The flags of run_robot.py: one dataclass for each subcommand. The docstrings are the text of --help."""

import argparse
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from dvla.data.column_mapping import ColumnMapping
from dvla.errors import UserError
from dvla.grounding.sam2_weights import REPOSITORY

if TYPE_CHECKING:
    from dvla.robot.ur5e.config import WorkcellConfig

LOOPBACK_ADDRESS = "127.0.0.1"
MAX_PORT = 65535
MAX_SEED = 2**64 - 1

# Flags that a subcommand accepts and ignores, so that one set of flags works for all. --help omits them.
IGNORED_FLAGS = {
    "check": ("--robot",),
    "calibrate": ("--robot", "--policy", "--tokenizer", "--device"),
    "record": ("--robot", "--policy", "--tokenizer"),
    "annotate": ("--robot", "--config", "--policy", "--tokenizer"),
    "trials": ("--robot",),
}


@dataclass(frozen=True, kw_only=True)
class RobotConfig:
    """The flag of the commands that use a UR5e cell."""

    config: Path = Path("cell.toml")
    """The file that describes the UR5e, its cameras and its limits. run_robot.py init writes one to fill in."""

    def load_workcell(self) -> "WorkcellConfig":
        """Reads the file `config`, and resolves the cameras' paths against its directory."""
        from dvla.robot.toml_config import load_toml
        from dvla.robot.ur5e.config import WorkcellConfig

        cell = load_toml(self.config, WorkcellConfig)
        cameras = dict(cell.cameras)
        for name, camera in cell.cameras.items():
            if camera.source:
                cameras[name] = replace(camera, source=str(self.config.parent / camera.source))
        return replace(cell, cameras=cameras)


@dataclass(frozen=True, kw_only=True)
class TorchConfig:
    """The flag of the commands that run a neural network."""

    device: str | None = None
    """The device that runs the neural networks, such as cpu or cuda:1. Default: a GPU if there is one."""


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(TorchConfig):
    """The flags of the commands that load a policy."""

    policy: str | None = None
    """The policy: a bundled name, a checkpoint directory or a Hugging Face Hub id."""
    tokenizer: Path | None = None
    """A SentencePiece model file, for a checkpoint from another tool that includes none."""


@dataclass(frozen=True, kw_only=True)
class WebConfig(TorchConfig):
    """The flags of the commands that serve a page."""

    host: str = LOOPBACK_ADDRESS
    """The address to listen on. For a tablet, give this computer's address on the lab's network."""
    port: int = 8765
    """The port to listen on. 0 selects a free one."""
    browser: bool = True
    """Open the page in a browser, if this computer has a display."""
    sam2: str = REPOSITORY
    """The weights of SAM 2.1 hiera-tiny, which tracks the clicked objects: a Hub id, a directory or a file."""
    tracker_size: int | None = None
    """The width and height of SAM 2's input in pixels; smaller is faster. Default: from the camera and the device."""

    def validate_ranges(self) -> None:
        """Raises UserError for a number that is out of range."""
        if not 0 <= self.port <= MAX_PORT:
            raise UserError(f"--port must be from 0 to {MAX_PORT}, got {self.port}")


@dataclass(frozen=True, kw_only=True)
class RunConfig(WebConfig, PolicyConfig, RobotConfig):
    """Tell a robot what to do from a web page, by typing, by clicking objects, or both.

    Other commands, each with its own --help: init, check, calibrate, record, annotate, trials and report.
    """

    robot: Literal["sim", "ur5e"] = "sim"
    """The simulator, whose default policy is small, or a real UR5e, which requires --policy."""
    scene: str = "object-full-shuffle 7"
    """The simulator's first scene: a suite and a task number."""
    seed: int = 0
    """The random seed of the simulator's object layouts."""
    dry_run: bool = False
    """Run everything on the UR5e, but never open the arm's control interface or command the gripper."""

    def validate_ranges(self) -> None:
        super().validate_ranges()
        if not 0 <= self.seed <= MAX_SEED:
            raise UserError(f"--seed must be from 0 to {MAX_SEED}, got {self.seed}")


@dataclass(frozen=True, kw_only=True)
class CheckConfig(PolicyConfig, RobotConfig):
    """Test each device of the UR5e cell and, with --policy, that policy's fit and speed. Nothing moves."""


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(RobotConfig):
    """Measure the joint offsets and trigger angles of the GELLO leader arm. The robot is not used."""


@dataclass(frozen=True, kw_only=True)
class RecordConfig(WebConfig, RobotConfig):
    """Record demonstrations on the UR5e with a GELLO leader arm. Repeat the command to add to the dataset."""

    out: Path
    """The directory of the dataset."""


@dataclass(frozen=True, kw_only=True)
class AnnotateConfig(WebConfig):
    """Add masks and prompts to a LeRobot dataset, without changing its files. Repeat the command to resume."""

    data: Path
    """The directory of the dataset."""
    out: Path | None = None
    """The directory for the masks, which train.py then takes as --data. Default: the dataset's path plus -masks."""
    columns: Annotated[ColumnMapping, tyro.conf.arg(name="")] = field(default_factory=ColumnMapping)


@dataclass(frozen=True, kw_only=True)
class TrialsConfig(WebConfig, PolicyConfig, RobotConfig):
    """Compare policies on the UR5e in blind trials, in a seeded random order. Repeat the command to resume."""

    protocol: Path = Path("trials.toml")
    """The file that lists the tasks, conditions and policies. If it has no policy, --policy runs in all its modes."""
    out: Path = Path("runs/trials")
    """The directory for the scores, reference images and videos."""
    dry_run: bool = False
    """Rehearse the trials, but never open the arm's control interface or command the gripper."""


@dataclass(frozen=True)
class ReportConfig:
    """Print the trials' success rates with confidence intervals, and write them as HTML and CSV."""

    trials: tyro.conf.Positional[Path]
    """A directory that run_robot.py trials wrote."""
    unblind: bool = False
    """Show the results before the last trial is done."""


@dataclass(frozen=True)
class InitConfig:
    """Write a cell.toml to fill in, and a trials.toml with the paper's trials. Existing files are not changed."""

    directory: tyro.conf.Positional[Path] = Path()
    """The directory for the two files."""


def _remove_ignored_flags(subcommand: str, arguments: list[str]) -> list[str]:
    ignored_flags = IGNORED_FLAGS.get(subcommand)
    if ignored_flags is None:
        return arguments
    parser = argparse.ArgumentParser(
        f"run_robot.py {subcommand}", argparse.SUPPRESS, add_help=False, allow_abbrev=False
    )
    for flag in ignored_flags:
        parser.add_argument(flag)
    ignored, remaining_arguments = parser.parse_known_args(arguments)
    if subcommand != "annotate" and ignored.robot not in (None, "ur5e"):
        raise UserError(f"{subcommand} is for a real cell, and --robot is {ignored.robot!r}; pass --robot ur5e")
    return remaining_arguments


def parse_flags[T](config_class: type[T], arguments: list[str], subcommand: str = "") -> T:
    """Parses and validates the command-line `arguments` of `subcommand`, which is empty for the default command."""
    arguments = _remove_ignored_flags(subcommand, arguments)
    flags = tyro.cli(config_class, prog=f"run_robot.py {subcommand}".strip(), args=arguments)
    if isinstance(flags, WebConfig):
        flags.validate_ranges()
    return flags
