"""Replays LIBERO's demonstrations, and OpenVLA's regenerated ones, from their stored simulator states."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dvla.data import schema
from dvla.data.writer import EpisodeData
from dvla.errors import UserError
from dvla.sim.demonstrations.recorder import SceneRecorder
from dvla.sim.libero.assets import find_assets, find_package_directory
from dvla.sim.libero.bootstrap import initialize_libero
from dvla.sim.libero.environment import GRIPPER_INDEX, IDLE_ACTION, get_environment
from dvla.sim.libero.sensors import SceneSensors
from dvla.sim.libero.task_catalog import TASKS, Task

FIXTURE_SAMPLE_COUNT = 16
NOOP_THRESHOLD = 1e-4  # OpenVLA's bound on the norm of an action without motion.
logger = logging.getLogger(__name__)


class Hdf5Demonstration(NamedTuple):
    """One demonstration of `task`: the group data/`name` in the file at `path`."""

    path: Path
    name: str
    task: Task


@contextmanager
def _open_group(path: Path, name: str = "") -> Iterator[Any]:
    """Yields the group data/`name`. Errors that invalid content causes in the block become a UserError."""
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            yield file[f"data/{name}"]
    except (OSError, KeyError, ValueError, ElementTree.ParseError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"cannot replay {name or 'the demonstrations'} of {path}: {reason}") from None


def _find_files(sources: Sequence[Path]) -> list[Path]:
    paths = []
    for source in sources:
        if not source.exists():
            raise FileNotFoundError(f"{source} does not exist; pass LIBERO's .hdf5 files or their directories")
        paths += sorted(source.rglob("[!.]*.hdf5")) if source.is_dir() else [source]
    return list(dict.fromkeys(path.resolve() for path in paths))


def find_demonstrations(sources: Sequence[Path]) -> list[Hdf5Demonstration]:
    """Lists the demonstrations in the files and directories `sources`. Each file must be named after its task."""
    tasks_by_name = {task.name: task for task in TASKS}
    demonstrations = []
    for path in _find_files(sources):
        task = tasks_by_name.get(path.stem.removesuffix("_demo"))
        if task is None:
            logger.warning(f"skipping {path.name}, which is not named after one of the paper's 25 tasks")
            continue
        with _open_group(path) as group:
            indices = sorted(int(name.removeprefix("demo_")) for name in group if re.fullmatch(r"demo_\d+", name))
        demonstrations += [Hdf5Demonstration(path, f"demo_{index}", task) for index in indices]
    if not demonstrations:
        raise UserError(f"{sources[0]} has no demonstration of the paper's tasks; pass files named <task>_demo.hdf5")
    return demonstrations


def _load_stored_scene(model_xml: str | bytes) -> SceneSensors:
    """Builds a demonstration's own model, with the asset paths of its author's computer replaced by local ones."""
    import mujoco

    root = ElementTree.fromstring(model_xml if isinstance(model_xml, str) else model_xml.decode())
    robosuite_assets = Path(str(find_package_directory("robosuite"))) / "models/assets"
    for element in root.iterfind(".//*[@file]"):
        stored_path = posixpath.normpath(element.attrib["file"].replace("\\", "/"))
        prefix, _, relative_path = stored_path.rpartition("/assets/")
        asset_directory = robosuite_assets if prefix.endswith("/models") else find_assets()
        element.set("file", str(asset_directory / relative_path))
    return SceneSensors(mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode")))


def _reconstruct_scene(task: Task, first_state: np.ndarray) -> tuple[SceneSensors, np.ndarray]:
    """Returns a scene and the settled first state for OpenVLA's files, which store no model and an unsettled state.

    The fixture poses are not stored. Each is set to the mean of LIBERO's samples, within about 1 cm of any of them.
    """
    environment = get_environment(task)
    fixtures = environment.libero.fixtures_dict
    sampled_positions = []
    for seed in range(FIXTURE_SAMPLE_COUNT if fixtures else 1):
        environment.reset(np.random.default_rng(seed))
        sampled_positions.append(environment.model.body_pos.copy())
    mean_positions = np.mean(sampled_positions, 0)
    for fixture in fixtures.values():
        body = environment.model.body(fixture.root_body)
        body.pos = mean_positions[body.id]
    if len(first_state) != len(environment.get_snapshot()):  # The caller reports the mismatch.
        return environment, first_state
    environment.restore(first_state)
    environment.robot.controller.update(force=True)
    environment.settle()
    return environment, environment.get_snapshot()


def _find_noops(actions: np.ndarray) -> np.ndarray:
    """Returns a mask (T,) of the `actions` (T, 7) that have no motion and repeat the previous gripper command."""
    is_stationary = np.linalg.norm(actions[:, :GRIPPER_INDEX], axis=1) < NOOP_THRESHOLD
    gripper_commands = actions[:, GRIPPER_INDEX]
    gripper_changes = np.diff(gripper_commands, prepend=gripper_commands[0])
    return np.asarray(is_stationary & (gripper_changes == 0))


def replay_demonstration(demonstration: Hdf5Demonstration, drop_noops: bool) -> EpisodeData:
    """Renders `demonstration` as an episode, without its no-op steps if `drop_noops` is set.

    Stored state t precedes action t. The file's own images follow the action, and are not used.
    """
    initialize_libero()
    with _open_group(demonstration.path, demonstration.name) as group, ExitStack() as stack:
        states = group["states"][()]
        actions = group["actions"][()]
        if len(states) == 0 or actions.shape != (len(states), len(IDLE_ACTION)):
            raise UserError(f"it has {len(states)} states, and actions of shape {actions.shape}")
        if not (np.isfinite(states).all() and np.isfinite(actions).all()):
            raise UserError("a state or an action is NaN or infinite")
        model_xml = group.attrs.get("model_file")
        if model_xml is None:
            scene, states[0] = _reconstruct_scene(demonstration.task, states[0])
        else:
            scene = _load_stored_scene(model_xml)
            stack.callback(scene.close)
        state_size = 1 + scene.model.nq + scene.model.nv
        if states.shape[1] != state_size:
            raise UserError(f"its states have {states.shape[1]} values, and its task's scene has {state_size}")
        if drop_noops:
            is_kept = ~_find_noops(actions)
            states = states[is_kept]
            actions = actions[is_kept]
        recorder = SceneRecorder(scene, demonstration.task)
        for state, action in zip(states, actions, strict=True):
            qpos = state[1 : 1 + scene.model.nq]
            scene.set_observed_pose(qpos, qpos)
            recorder.add_frame({schema.ACTION_COLUMN: action.astype(np.float32)})
        return recorder.build_episode()
