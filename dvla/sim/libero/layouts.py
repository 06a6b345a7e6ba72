"""The suites: tasks by id, and a rule that arranges each task's objects. Lengths are in meters."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from dvla.results.suites import SLOT_NAMES
from dvla.sim.libero.environment import LiberoEnvironment
from dvla.sim.libero.task_catalog import BOWL_REGIONS, DRAWER_REGION, GOAL_TASKS, OBJECT_TASKS, SPATIAL_TASKS, Task

MAX_LAYOUT_ATTEMPTS = 50
# The motion that a stable object may have while it settles. A bowl on the ramekin moves 0.015 m and rotates 16°.
MAX_SETTLING_DISTANCE_M = 0.02
MAX_SETTLING_ROTATION_RAD = np.radians(20)
# The six xy positions of LIBERO-Object. Its own tasks have the target only in slot A or B.
_SLOT_CENTERS = ((-0.12, -0.24), (0.05, -0.10), (-0.15, 0.06), (0.10, -0.20), (0.15, 0.03), (-0.20, -0.08))
SLOT_POSITIONS = dict(zip(SLOT_NAMES, _SLOT_CENTERS, strict=True))


@dataclass(frozen=True)
class Suite:
    """A set of tasks, and the distribution of their layouts.

    Attributes:
        tasks: By LIBERO's task id.
        accepts_permutation: Takes whether a permutation of the object positions moves the target, and how many other
            objects it moves. None for a suite that does not permute them.
    """

    tasks: Mapping[int, Task]
    accepts_permutation: Callable[[bool, int], bool] | None = None

    def permute_objects(self, environment: LiberoEnvironment, rng: np.random.Generator) -> None:
        """Applies a uniform sample of the accepted permutations to the xy positions of all objects but the goal."""
        if self.accepts_permutation is None:
            return
        names = [name for name in environment.objects if name != environment.task.goal]
        target_index = names.index(environment.task.target)
        while True:
            permutation = rng.permutation(len(names))
            is_moved = permutation != np.arange(len(names))
            if self.accepts_permutation(is_moved[target_index], is_moved.sum() - is_moved[target_index]):
                break
        positions = np.array([environment.get_pose(name)[:2] for name in names])
        for name, position in zip(names, positions[permutation], strict=True):
            environment.get_pose(name)[:2] = position

    def sample_layout(self, environment: LiberoEnvironment, rng: np.random.Generator, state: np.ndarray) -> None:
        """Resets `environment` to a settled layout, derived from LIBERO's initial `state` unless bowls were added.

        A stock layout is used even if it is unstable. Any other is sampled again.
        """
        has_added_bowls = bool(environment.task.bowl_regions)
        is_stock = self.accepts_permutation is None and not has_added_bowls
        for _ in range(MAX_LAYOUT_ATTEMPTS):
            environment.reset(rng, None if has_added_bowls else state)
            self.permute_objects(environment, rng)
            is_stable = settle_and_check_stability(environment)
            if is_stable or is_stock:
                return
        raise RuntimeError(f"no layout of {environment.task.name} was stable in {MAX_LAYOUT_ATTEMPTS} attempts")


def settle_and_check_stability(environment: LiberoEnvironment) -> bool:
    """Lets the objects settle, and returns whether each kept its horizontal position and its orientation."""
    poses_before = np.array([environment.get_pose(name) for name in environment.objects])
    environment.settle()
    poses_after = np.array([environment.get_pose(name) for name in environment.objects])
    distances = np.linalg.norm(poses_after[:, :2] - poses_before[:, :2], axis=1)
    quaternion_products = (poses_before[:, 3:] * poses_after[:, 3:]).sum(1)
    rotation_angles = 2 * np.arccos(np.minimum(abs(quaternion_products), 1))
    return bool(distances.max() < MAX_SETTLING_DISTANCE_M and rotation_angles.max() < MAX_SETTLING_ROTATION_RAD)


def get_slot(environment: LiberoEnvironment, name: str) -> str | None:
    """Returns the slot nearest to the object `name`, or None outside LIBERO-Object."""
    if environment.task.family != "libero_object":
        return None
    position = environment.get_pose(name)[:2]
    return min(SLOT_POSITIONS, key=lambda slot: float(np.linalg.norm(position - SLOT_POSITIONS[slot])))


def _create_zero_shot_suite(always_uses_drawer: bool) -> Suite:
    """Returns LIBERO-Spatial with a bowl in every region. By default, only the drawer's own task has one in it."""
    regions = [region for region in BOWL_REGIONS.values() if always_uses_drawer or region != DRAWER_REGION]
    tasks = {}
    for task_id, task in SPATIAL_TASKS.items():
        target_region = BOWL_REGIONS[task_id]
        other_regions = [region for region in regions if region != target_region]
        tasks[task_id] = replace(task, bowl_regions=(target_region, *other_regions))
    return Suite(tasks)


SUITES = {
    "object": Suite(OBJECT_TASKS),
    "spatial": Suite(SPATIAL_TASKS),
    "goal": Suite(GOAL_TASKS),
    "object-dist-shuffle": Suite(OBJECT_TASKS, lambda moves_target, other_count: not moves_target and other_count > 0),
    "object-target-swap": Suite(OBJECT_TASKS, lambda moves_target, other_count: moves_target and other_count == 1),
    "object-swap-shuffle": Suite(OBJECT_TASKS, lambda moves_target, other_count: moves_target and other_count > 1),
    "object-full-shuffle": Suite(OBJECT_TASKS, lambda moves_target, other_count: other_count > 0),
    "spatial-zs": _create_zero_shot_suite(always_uses_drawer=False),
    "spatial-zs-nine": _create_zero_shot_suite(always_uses_drawer=True),
}


def create_rng(purpose: str, suite: str, *keys: int) -> np.random.Generator:
    """Returns a generator that depends only on the arguments.

    Generators with different values of `purpose` are independent, so no seed gives a demonstration the random numbers
    of an evaluation.
    """
    return np.random.default_rng([zlib.crc32(f"{purpose}/{suite}".encode()), *keys])
