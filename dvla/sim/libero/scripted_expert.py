"""A scripted pick-and-place expert. It reads ground-truth object poses. Lengths are in meters."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from dvla.sim.libero.environment import GRIPPER_INDEX, LiberoEnvironment
from dvla.sim.libero.grasp_planner import MIN_GRASP_HEIGHT_M, GraspPlan, get_destination, plan_grasp
from dvla.sim.libero.task_catalog import Task

POSITION_GAIN = 18.0  # Action units per meter.
ROTATION_GAIN = 2.0  # Action units per radian.
MAX_ACTION = 0.95
# The motion that one control step achieves with an action of 1.
TRANSLATION_PER_STEP_M = 0.0125
ROTATION_PER_STEP_RAD = 0.125
FINGER_OPENING_PER_STEP_M = 0.01
MAX_FINGER_OPENING_M = 0.08
BASKET_RELEASE_HEIGHT_M = 0.21
MAX_PITCH_RAD = np.radians(12)  # The gripper tilts outward at the end of its reach, to avoid the elbow singularity.
INITIAL_ORIENTATION = Rotation.from_rotvec([3.1403, 0.0, -0.0892])


def _compute_ramp(value: float, start: float, end: float) -> float:
    """Returns 0 at `start` and 1 at `end`, linear between them and constant outside."""
    return min(max((value - start) / (end - start), 0.0), 1.0)


class Waypoint(NamedTuple):
    """A gripper position (3,) to move toward, a factor from 0 to 1 on the horizontal speed, and a finger command."""

    position: np.ndarray
    horizontal_speed: float
    closes_gripper: bool


@dataclass(frozen=True)
class ScriptedExpert:
    """The expert's state at one step, which determines its next action.

    Attributes:
        plan: The grasp and the travel heights.
        gripper_position: In the world frame, (3,).
        orientation_error: The rotation vector from the gripper's orientation to the planned one, (3,) in radians.
        finger_opening: The distance between the fingers.
        grasp_position: Where the gripper must be to hold the target, (3,).
        goal_offset: The vector from the target to its destination, (3,).
        is_goal_basket: Whether the target is dropped into a basket, instead of lowered onto a surface.
        closed_step_count: The consecutive steps in which the fingers have closed on the target.
        has_slipped: Whether the target left the gripper in the last step.
    """

    plan: GraspPlan
    gripper_position: np.ndarray
    orientation_error: np.ndarray
    finger_opening: float
    grasp_position: np.ndarray
    goal_offset: np.ndarray
    is_goal_basket: bool
    closed_step_count: int = 0
    has_slipped: bool = False

    @classmethod
    def from_state(cls, environment: LiberoEnvironment, task: Task, plan: GraspPlan) -> Self:
        """Returns the expert for the current state of `environment`, assuming that the gripper holds nothing."""
        state = environment.get_state().astype(np.float64)
        bottom, top = environment.get_z_range(task.target)
        center = environment.get_pose(task.target)[:2]
        grasp_height = max(top - plan.depth, bottom + MIN_GRASP_HEIGHT_M)
        base_distance = float(np.hypot(*(state[:2] - environment.robot.base_pos[:2])))
        pitch = MAX_PITCH_RAD * _compute_ramp(base_distance, 0.70, 0.80)
        target_orientation = Rotation.from_euler("zy", [plan.yaw, -pitch]) * INITIAL_ORIENTATION
        return cls(
            plan=plan,
            gripper_position=state[:3],
            orientation_error=(target_orientation * Rotation.from_rotvec(state[3:6]).inv()).as_rotvec(),
            finger_opening=state[6] - state[7],
            grasp_position=np.append(center + plan.offset, grasp_height),
            goal_offset=get_destination(environment, task) - np.append(center, bottom),
            is_goal_basket="basket" in task.goal,
        )

    def advance(self, environment: LiberoEnvironment, task: Task, is_closing: bool) -> Self:
        """Returns the expert after a step of `environment`. `is_closing` is the gripper command that was executed."""
        plan = plan_grasp(environment, task) if self.has_slipped else self.plan  # A slip moves the objects.
        expert = self.from_state(environment, task, plan)
        is_at_target = bool((abs(expert.grasp_position - expert.gripper_position) < 0.03).all())
        if is_closing and is_at_target and expert.finger_opening > 0.002:
            return replace(expert, closed_step_count=self.closed_step_count + 1)
        return replace(expert, has_slipped=self.is_carrying)

    @property
    def is_carrying(self) -> bool:
        """Whether the fingers have finished closing on the target."""
        return self.closed_step_count >= self.plan.closing_step_count

    def compute_action(self) -> np.ndarray:
        """Returns the next action, (7,)."""
        waypoint = self._compute_carry_waypoint() if self.is_carrying else self._compute_approach_waypoint()
        translation = POSITION_GAIN * (waypoint.position - self.gripper_position)
        # Scaling both horizontal axes keeps the direction when the action saturates.
        translation[:2] *= waypoint.horizontal_speed * MAX_ACTION / max(abs(translation[:2]).max(), MAX_ACTION)
        rotation = ROTATION_GAIN * self.orientation_error
        motion = np.clip(np.concatenate([translation, rotation]), -MAX_ACTION, MAX_ACTION)
        return np.append(motion, 1.0 if waypoint.closes_gripper else -1.0)

    def _compute_approach_waypoint(self) -> Waypoint:
        if self.is_goal_basket and np.hypot(*self.goal_offset[:2]) < 0.07:  # The target is falling into the basket.
            destination = self.grasp_position + self.goal_offset
            return Waypoint(np.append(destination[:2], BASKET_RELEASE_HEIGHT_M), 1.0, closes_gripper=False)
        distance = float(np.hypot(*(self.grasp_position - self.gripper_position)[:2]))
        alignment_error = max(distance, 0.07 * abs(self.orientation_error[2]))
        height = self.gripper_position[2]
        grasp_height = self.grasp_position[2]
        is_at_grasp = alignment_error < 0.012 and abs(height - grasp_height) < 0.01
        if self.closed_step_count or (is_at_grasp and self.finger_opening > 0.07):
            return Waypoint(self.grasp_position, 1.0, closes_gripper=True)
        # Partly closed fingers would collide with the target, so they stay above it.
        min_height = grasp_height + 0.06 * _compute_ramp(self.finger_opening, 0.072, 0.06)
        # The gripper descends as it aligns, and rises before it moves far horizontally.
        approach_height = self.plan.approach_height
        target_height = min_height + (approach_height - min_height) * _compute_ramp(alignment_error, 0.012, 0.06)
        horizontal_speed = max(
            _compute_ramp(alignment_error, 0.07, 0.04),
            _compute_ramp(height, approach_height - 0.07, approach_height - 0.03),
        )
        return Waypoint(np.append(self.grasp_position[:2], target_height), horizontal_speed, closes_gripper=False)

    def _compute_carry_waypoint(self) -> Waypoint:
        distance = float(np.hypot(*self.goal_offset[:2]))
        height = self.gripper_position[2]
        carry_height = self.plan.carry_height
        if self.is_goal_basket:
            release_height = BASKET_RELEASE_HEIGHT_M
            distance_tolerance = 0.02
            height_tolerance = 0.03
        else:
            release_height = height + self.goal_offset[2] - 0.005
            distance_tolerance = 0.012
            height_tolerance = 0.01
        lift = max(carry_height, release_height) - release_height
        target_height = release_height + lift * _compute_ramp(distance, distance_tolerance, 0.06)
        horizontal_speed = max(
            _compute_ramp(distance, 0.08, 0.05),
            _compute_ramp(height, carry_height - 0.06, carry_height - 0.02),
        )
        closes_gripper = distance > 0.025 or height > release_height + height_tolerance
        destination = self.gripper_position + self.goal_offset
        return Waypoint(np.append(destination[:2], target_height), horizontal_speed, closes_gripper)

    def _predict_next(self, action: np.ndarray) -> Self:
        """Returns the expert after `action`, under a linear model of the arm and without the simulator."""
        translation = TRANSLATION_PER_STEP_M * action[:3]
        expert = replace(
            self,
            gripper_position=self.gripper_position + translation,
            orientation_error=self.orientation_error - ROTATION_PER_STEP_RAD * action[3:6],
        )
        if self.is_carrying:
            expert = replace(
                expert, grasp_position=self.grasp_position + translation, goal_offset=self.goal_offset - translation
            )
        if action[GRIPPER_INDEX] > 0:
            return replace(expert, closed_step_count=self.closed_step_count + 1)
        finger_opening = min(self.finger_opening + FINGER_OPENING_PER_STEP_M, MAX_FINGER_OPENING_M)
        return replace(expert, finger_opening=finger_opening, closed_step_count=0)

    def predict_actions(self, horizon: int) -> np.ndarray:
        """Returns the next actions, (horizon, 7) float32, assuming that the arm follows them undisturbed."""
        actions = []
        expert = self
        for _ in range(horizon):
            action = expert.compute_action()
            actions.append(action)
            expert = expert._predict_next(action)
        return np.array(actions, np.float32)
