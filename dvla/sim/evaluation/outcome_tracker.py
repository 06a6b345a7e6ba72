"""Scores a rollout from the simulator's ground truth."""

import hashlib

import numpy as np

from dvla.results.evaluation_schema import Row
from dvla.sim.libero.environment import LiberoEnvironment
from dvla.sim.libero.layouts import get_slot

MIN_CARRY_DISTANCE_M = 0.02  # An object counts as grasped once it has moved this far between the fingers.


class OutcomeTracker:
    """Detects the end of a rollout that must move the object `target` to the goal, and classifies a failure."""

    def __init__(self, environment: LiberoEnvironment, target: str) -> None:
        self.environment = environment
        self.target = target
        self.target_slot = get_slot(environment, target)
        self.step_count = 0
        self.is_success = False
        self.is_done = False
        self.first_grasped_object: str | None = None
        self.first_contact_positions: dict[str, np.ndarray] = {}  # Of each object, when both fingers first touched it.
        self.grasp_status = "no grasp"  # The failure type, if the rollout ended now with no other object grasped.

    def _find_carried_object(self) -> str | None:
        name = self.environment.get_grasped_object()
        if name is None:
            return None
        position = self.environment.get_pose(name)[:3]
        contact_position = self.first_contact_positions.setdefault(name, position.copy())
        return name if np.linalg.norm(position - contact_position) > MIN_CARRY_DISTANCE_M else None

    def record_step(self, is_closing: bool) -> None:
        """Updates the outcome after a control step. `is_closing` is the gripper command that was executed."""
        carried_object = self._find_carried_object() if is_closing else None
        if carried_object:
            self.first_grasped_object = self.first_grasped_object or carried_object
            self.grasp_status = "still holding"
        elif self.grasp_status == "still holding":
            self.grasp_status = "dropped" if is_closing else "wrong place"
        self.step_count += 1
        task = self.environment.task
        self.is_success = self.environment.is_goal_satisfied(self.target)
        # In the wrong-mask control, delivering the task's own target ends the rollout as a failure.
        self.is_done = (
            self.is_success or self.step_count == task.max_steps or self.environment.is_goal_satisfied(task.target)
        )

    def _classify_failure(self) -> str | None:
        if self.is_success:
            return None
        if self.first_grasped_object not in (None, self.target):
            return "wrong object"
        return self.grasp_status

    def build_row(self) -> Row:
        """Returns the outcome fields of the rollout's row."""
        return {
            "success": self.is_success,
            "steps": self.step_count,
            "grasped": self.first_grasped_object,
            "target": self.target,
            "slot": self.target_slot,
            "failure": self._classify_failure(),
            "end_state": hashlib.sha256(self.environment.get_snapshot().tobytes()).hexdigest()[:12],
        }
