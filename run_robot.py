#!/usr/bin/env python
"""Operate a simulated or a real robot from a web page; check a cell; record, annotate, and run blind trials.

Each command imports its own modules, so it needs only its own optional packages.
"""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dvla import cli
from dvla.errors import UserError

if TYPE_CHECKING:
    from dvla.grounding import Tracker
    from dvla.policy_protocol import PolicyProtocol
    from dvla.ui.config import PolicyConfig, RunConfig, WebConfig

DEFAULT_SIMULATION_POLICY = "small"


def load_policy(source: str, flags: "PolicyConfig") -> "PolicyProtocol":
    """Loads the policy `source` onto `flags.device`."""
    from dvla.policy import Policy
    from dvla.utils.device import resolve_device

    print(f"Loading the policy {source}...", flush=True)
    return Policy.load(source, device=resolve_device(flags.device), tokenizer=flags.tokenizer)


def load_tracker(flags: "WebConfig") -> "Tracker":
    """Loads SAM 2 onto `flags.device`."""
    from dvla.grounding import Tracker

    note = "" if Path(flags.sam2).exists() else " The first use downloads its weights (156 MB)."
    print(f"Loading SAM 2 from {flags.sam2}...{note}", flush=True)
    return Tracker.load(flags.sam2, device=flags.device, size=flags.tracker_size)


def operate_robot(arguments: list[str]) -> None:
    """The default command: serves the page on which a policy follows the operator's instructions."""
    from dvla.ui.config import RunConfig, parse_flags

    flags = parse_flags(RunConfig, arguments)
    if flags.robot == "sim":
        operate_simulator(flags)
    else:
        operate_ur5e(flags)


def operate_simulator(flags: "RunConfig") -> None:
    """`--robot sim`."""
    from dvla.robot.simulated import SCENES, SimulatedRobot
    from dvla.ui.launcher import serve_page
    from dvla.ui.operation import SimulationSession

    if flags.scene not in SCENES:
        raise UserError(f'--scene must be a suite and a task, such as "{min(SCENES)}"; got {flags.scene!r}')
    policy = load_policy(flags.policy or DEFAULT_SIMULATION_POLICY, flags)
    tracker = load_tracker(flags)
    print(f"Starting the simulator with the scene {flags.scene}...", flush=True)
    with closing(SimulatedRobot(flags.scene, flags.seed)) as robot:
        print("Warming up the policy and SAM 2...", flush=True)
        serve_page(SimulationSession(robot, tracker, policy, list(SCENES)), flags)


def operate_ur5e(flags: "RunConfig") -> None:
    """`--robot ur5e`."""
    from dvla.robot.protocol import validate_embodiment
    from dvla.robot.ur5e.robot import UR5e
    from dvla.ui.launcher import serve_page
    from dvla.ui.operation import OperationSession

    cell = flags.load_workcell()
    if not flags.policy:
        raise UserError("a real robot has no default policy; pass --policy")
    policy = load_policy(flags.policy, flags)
    validate_embodiment(policy.metadata.embodiment, cell.embodiment)
    tracker = load_tracker(flags)
    print("Connecting to the cell, and warming up the policy and SAM 2...", flush=True)
    with closing(UR5e(cell, flags.dry_run)) as robot:
        serve_page(OperationSession(robot, tracker, policy), flags)


def write_examples(arguments: list[str]) -> None:
    """`init`: writes the example cell.toml and trials.toml."""
    from dvla import robot
    from dvla.ui.config import InitConfig, parse_flags
    from dvla.utils.file_io import atomic_write

    flags = parse_flags(InitConfig, arguments, "init")
    example_directory = Path(robot.__file__).with_name("examples")
    for example_path in sorted(example_directory.glob("*.toml")):
        path = flags.directory / example_path.name
        if path.exists():
            print(f"{path} exists, and is not changed")
            continue
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(example_path.read_bytes())
        print(f"wrote {path}")


def check_cell(arguments: list[str]) -> None:
    """`check`: tests each device without moving it, and exits with status 1 if any test fails."""
    from dvla.robot.ur5e.diagnostics import run_diagnostics
    from dvla.ui.config import CheckConfig, parse_flags

    flags = parse_flags(CheckConfig, arguments, "check")
    source = flags.policy
    policy_loader = (lambda: load_policy(source, flags)) if source else None
    exit_status = 0
    for name, has_passed, message in run_diagnostics(flags.load_workcell(), policy_loader):
        print(f"{'ok' if has_passed else 'FAILED':6}  {name}: {message}", flush=True)
        if not has_passed:
            exit_status = 1
    sys.exit(exit_status)


def calibrate_leader(arguments: list[str]) -> None:
    """`calibrate`: prints GELLO's settings for cell.toml."""
    from dvla.robot.devices.gello import GelloDevice, calibrate_gello
    from dvla.ui.config import CalibrateConfig, parse_flags

    flags = parse_flags(CalibrateConfig, arguments, "calibrate")
    cell = flags.load_workcell()
    with closing(GelloDevice(cell.gello)) as gello:
        settings = calibrate_gello(gello, input)
    print(f"\nPut these under [gello] in {flags.config}:\n\n{settings}")


def record_demonstrations(arguments: list[str]) -> None:
    """`record`: serves the page that records teleoperated episodes."""
    from dvla.robot.ur5e.robot import UR5e
    from dvla.ui.config import RecordConfig, parse_flags
    from dvla.ui.launcher import serve_page
    from dvla.ui.recording import RecordingSession, open_dataset_directory

    flags = parse_flags(RecordConfig, arguments, "record")
    cell = flags.load_workcell()
    tracker = load_tracker(flags)
    print("Connecting to the cell, and warming up SAM 2...", flush=True)
    with closing(UR5e(cell)) as robot, open_dataset_directory(cell, flags.out):
        serve_page(RecordingSession(robot, tracker, flags.out), flags)


def annotate_dataset(arguments: list[str]) -> None:
    """`annotate`: serves the page that adds masks and prompts to a dataset."""
    from dvla.data.dataset import Dataset
    from dvla.ui.annotation import AnnotationSession, open_annotation_directory
    from dvla.ui.config import AnnotateConfig, parse_flags
    from dvla.ui.launcher import serve_page

    flags = parse_flags(AnnotateConfig, arguments, "annotate")
    output_directory = flags.out or Path(f"{flags.data.resolve()}-masks")
    dataset = Dataset(flags.data, output_directory, flags.columns)
    tracker = load_tracker(flags)
    with open_annotation_directory(dataset, output_directory):
        serve_page(AnnotationSession(dataset, output_directory, tracker), flags)
    print(f"\nTrain on the finished episodes' masks with: train.py --data {cli.quote_argument(output_directory)}")


def run_trials(arguments: list[str]) -> None:
    """`trials`: serves the page that runs and scores blind trials, and prints the report after the last one."""
    from dvla.results.robot_report import build_report
    from dvla.robot.toml_config import load_toml
    from dvla.robot.trial_schedule import PolicyEntry, TrialProtocol
    from dvla.robot.ur5e.robot import UR5e
    from dvla.ui.config import TrialsConfig, parse_flags
    from dvla.ui.launcher import serve_page
    from dvla.ui.trials import TrialSession, open_results_directory

    flags = parse_flags(TrialsConfig, arguments, "trials")
    cell = flags.load_workcell()
    protocol = load_toml(flags.protocol, TrialProtocol)
    if bool(protocol.policies) == bool(flags.policy):
        raise UserError(f"name the policies either in {flags.protocol} or with --policy")

    policies = {}
    for name, entry in protocol.policies.items():
        policies[name] = load_policy(entry.resolve_source(flags.protocol.parent), flags)
    if flags.policy:
        policies[flags.policy] = load_policy(flags.policy, flags)
        modes = policies[flags.policy].metadata.modes
        protocol = replace(protocol, policies={flags.policy: PolicyEntry(flags.policy, modes)})  # type: ignore[arg-type]
    suffix = " in a dry run" if flags.dry_run else ""  # Prevents a real run from resuming a rehearsal.
    fingerprints = {name: f"{policy.metadata.fingerprint}{suffix}" for name, policy in policies.items()}
    tracker = load_tracker(flags)

    print("Connecting to the cell, and warming up the policies and SAM 2...", flush=True)
    with closing(UR5e(cell, flags.dry_run)) as robot, open_results_directory(protocol, fingerprints, flags.out):
        session = TrialSession(robot, tracker, protocol, policies, flags.out)
        serve_page(session, flags)
    print(f"\n{build_report(flags.out)}" if session.trial is None else "\nThe same command resumes.")


def print_report(arguments: list[str]) -> None:
    """`report`: prints the results of trials, and writes them as HTML and CSV."""
    from dvla.results.robot_report import build_report
    from dvla.ui.config import ReportConfig, parse_flags

    flags = parse_flags(ReportConfig, arguments, "report")
    print(build_report(flags.trials, flags.unblind))


SUBCOMMANDS = {
    "init": write_examples,
    "check": check_cell,
    "calibrate": calibrate_leader,
    "record": record_demonstrations,
    "annotate": annotate_dataset,
    "trials": run_trials,
    "report": print_report,
}

if __name__ == "__main__":
    cli.run_command(operate_robot, SUBCOMMANDS)
