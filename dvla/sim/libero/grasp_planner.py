"""Chooses the scripted expert's grasp pose, travel heights and release position. Lengths are in meters.

In the gripper's frame, x points forward and y is the direction in which the fingers move.
"""

import itertools
from typing import NamedTuple

import numpy as np

from dvla.sim.libero.environment import LiberoEnvironment
from dvla.sim.libero.task_catalog import CABINET, SPATIAL_TASKS, STOVE, Task


class GraspPose(NamedTuple):
    """The gripper's yaw, its xy offset from the target's center in its own frame, and its depth below the top."""

    yaw_deg: float
    offset: tuple[float, float]
    depth: float


# A bowl is grasped by its rim. Each bowl position has one grasp, because a policy trained on several mixes them.
DEFAULT_BOWL_GRASP = GraspPose(0, (0, 0.046), 0.022)
DISTANT_BOWL_GRASP = GraspPose(70, (0, 0.046), 0.022)  # The default would be near the elbow singularity.
BOWL_GRASPS_BY_TASK = {
    SPATIAL_TASKS[3].name: DISTANT_BOWL_GRASP,
    SPATIAL_TASKS[4].name: GraspPose(65, (0.015, 0.035), 0.018),  # In the drawer.
    SPATIAL_TASKS[6].name: GraspPose(85, (0, 0.046), 0.022),  # Next to the cookie box.
    SPATIAL_TASKS[8].name: DISTANT_BOWL_GRASP,
    SPATIAL_TASKS[9].name: DISTANT_BOWL_GRASP,
}
MIN_GRASP_HEIGHT_M = 0.009  # Above the target's bottom.
CANDIDATE_YAWS_DEG = (0, 12, -12, 24, -24, 36, -36)
FIXTURE_DESTINATIONS = {  # The name of a site of each fixture, and the destination's offset from it.
    STOVE: ("cook_region", (0, 0, 0.02)),
    CABINET: ("top_side", (-0.03, 0.02, 0)),
    "wine_rack_1": ("top_region", (0, -0.022, -0.03)),
}

# Points in the gripper's frame that must be free of obstacles: under the hand, and next to the open fingers.
# The hand needs more clearance in front, because a fast descent deflects it 2 cm in that direction.
_HAND_POINTS = itertools.product((-0.045, 0, 0.035, 0.065), np.linspace(-0.115, 0.115, 9), [0.03])
_FINGER_OFFSETS = np.linspace(0.04, 0.085, 13)
_FINGER_POINTS = itertools.product((-0.015, 0.015), [*-_FINGER_OFFSETS, *_FINGER_OFFSETS], [0])
CLEARANCE_POINTS = np.array([*_HAND_POINTS, *_FINGER_POINTS])


class GraspPlan(NamedTuple):
    """The parameters of one pick and place.

    Attributes:
        offset: The grasp's xy offset from the target's center, in the world frame.
        depth: The grasp's distance below the target's top.
        yaw: The gripper's rotation about the vertical, in radians.
        closing_step_count: The control steps that the fingers need to close.
        approach_height: The gripper's height on the way to the target.
        carry_height: The gripper's height on the way to the destination.
    """

    offset: np.ndarray
    depth: float
    yaw: float
    closing_step_count: int
    approach_height: float
    carry_height: float


def get_destination(environment: LiberoEnvironment, task: Task) -> np.ndarray:
    """Returns the position (3,) that the center of the target's underside must reach."""
    if task.goal in FIXTURE_DESTINATIONS:
        site, offset = FIXTURE_DESTINATIONS[task.goal]
        return np.asarray(environment.data.site(f"{task.goal}_{site}").xpos + offset)
    goal_bottom, _ = environment.get_z_range(task.goal)
    return np.append(environment.get_pose(task.goal)[:2], goal_bottom + 0.005)


def _rotate_points(points: np.ndarray, yaw: float) -> np.ndarray:
    """Rotates xy `points` (..., 2) counterclockwise by `yaw` radians."""
    return np.asarray(points @ np.array([[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]]))


def _measure_obstacle_height(environment: LiberoEnvironment, target: str, start: np.ndarray, end: np.ndarray) -> float:
    """Returns the maximum height of anything but `target` within 5 cm of the horizontal path from `start` to `end`."""
    path_points = np.linspace(start[:2], end[:2], 12)
    offsets = 0.05 * np.array(list(itertools.product((-1, 0, 1), repeat=2)))
    return float(environment.raycast_heights(path_points[:, None] + offsets, target).max())


def _find_collision_free_yaw(environment: LiberoEnvironment, target: str, grasp_height: float) -> float:
    """Returns the first of CANDIDATE_YAWS_DEG with the fewest CLEARANCE_POINTS inside other objects."""
    center = environment.get_pose(target)[:2]

    def count_collisions(yaw_deg: float) -> int:
        positions = center + _rotate_points(CLEARANCE_POINTS[:, :2], np.radians(yaw_deg))
        obstacle_heights = environment.raycast_heights(positions, target)
        return int((obstacle_heights > grasp_height + CLEARANCE_POINTS[:, 2]).sum())

    return min(CANDIDATE_YAWS_DEG, key=count_collisions)


def plan_grasp(environment: LiberoEnvironment, task: Task) -> GraspPlan:
    """Plans how to move the target of `task` to its goal, from the current state of `environment`."""
    bottom, top = environment.get_z_range(task.target)
    center = environment.get_pose(task.target)[:2]
    is_bowl = "bowl" in task.target
    if is_bowl:
        grasp = BOWL_GRASPS_BY_TASK.get(task.name, DEFAULT_BOWL_GRASP)
    else:
        depth = min(0.035, top - bottom - MIN_GRASP_HEIGHT_M)
        grasp = GraspPose(_find_collision_free_yaw(environment, task.target, top - depth), (0, 0), depth)
    yaw = np.radians(grasp.yaw_deg)
    gripper_position = environment.get_state()[:3]
    approach_obstacle_height = _measure_obstacle_height(environment, task.target, gripper_position, center)
    destination = get_destination(environment, task)
    carry_obstacle_height = _measure_obstacle_height(environment, task.target, center, destination)
    return GraspPlan(
        offset=_rotate_points(np.array(grasp.offset), yaw),
        depth=grasp.depth,
        yaw=yaw,
        closing_step_count=11 if is_bowl or "wine" in task.target else 7,
        approach_height=max(top + 0.06, approach_obstacle_height + 0.06, gripper_position[2] - 0.02),
        carry_height=max(carry_obstacle_height, bottom) + top - grasp.depth - bottom + 0.05,
    )
