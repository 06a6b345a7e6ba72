"""Converts arbitrary targets into joint commands that satisfy `MotionLimits`. servoJ itself enforces no limit.

A pose is six joint angles in rad, and a velocity is six joint speeds in rad/s.
"""

import numpy as np

from dvla.robot.joints import JOINT_COUNT, JOINT_NAMES
from dvla.robot.ur5e.config import MotionLimits
from dvla.robot.ur5e.kinematics import compute_forward_kinematics

SERVO_PERIOD_S = 0.002
MAX_TARGET_DISTANCE_RAD = 0.6  # from the last command; a more distant target is an error, and is not approached
POSITION_GAIN_PER_S = 40  # the ratio of speed to distance near the setpoint
APPROACH_ACCELERATION_FRACTION = 0.8  # of limits.acceleration, for slowing down toward the setpoint
CRUISE_SPEED_FRACTION = 0.98  # of limits.tool_speed: the speed that the limiter steers to
BRAKING_PATH_SPEED_FRACTION = 0.99  # of limits.tool_speed: the maximum at each sample of a predicted braking path
BRAKING_STEP_SPEED_FRACTION = 0.999  # of limits.tool_speed: the maximum in an actual braking step
SAMPLE_SPACING_RAD = 0.03  # along a braking path
POSITION_RESOLUTION_RAD = 1e-9
RETREAT_TOLERANCE_RAD = 1e-4
WORKSPACE_MARGIN_M = 0.002  # for the curvature of a braking path between its samples
MIN_DIVISOR = 1e-12


def find_limit_violation(limits: MotionLimits, poses: np.ndarray, positions: np.ndarray | None = None) -> str | None:
    """Returns the name of a joint or workspace limit that any of `poses` violates, or None.

    Args:
        limits: The [limits] table.
        poses: (N, 6) in rad.
        positions: `compute_forward_kinematics` of `poses`, if the caller already has it.
    """
    is_joint_outside = ((poses < limits.joint_min) | (poses > limits.joint_max)).any(axis=0)
    if is_joint_outside.any():
        return f"the {JOINT_NAMES[is_joint_outside.argmax()]} joint's limit"

    if positions is None:
        positions = compute_forward_kinematics(poses, limits.tool_length)
    lower_bounds, upper_bounds = np.array([limits.x, limits.y, limits.z]).T
    if positions[..., 2].min() < lower_bounds[2] + WORKSPACE_MARGIN_M:
        return "the table (limits.z)"

    fingertips = positions[:, -1]
    is_below = fingertips < lower_bounds + WORKSPACE_MARGIN_M
    is_above = fingertips > upper_bounds - WORKSPACE_MARGIN_M
    is_axis_outside = (is_below | is_above).any(axis=0)
    if is_axis_outside.any():
        return f"the edge of the workspace (limits.{'xyz'[is_axis_outside.argmax()]})"
    return None


def _get_max_norm(vector: np.ndarray) -> float:
    return float(abs(vector).max())


def _clip_max_norm(vector: np.ndarray, maximum: float) -> np.ndarray:
    """Scales all joints by one factor, which preserves the direction."""
    return vector * min(1, maximum / max(_get_max_norm(vector), MIN_DIVISOR))


class MotionLimiter:
    """Takes a step only if braking from there would satisfy every limit, so braking is always safe.

    It starts in the holding state; `resume_tracking` leaves it.

    Args:
        limits: The [limits] table.
        pose: The arm's initial pose, at rest.
        action_interval_s: The expected time between two targets, over which each is interpolated.
    """

    def __init__(self, limits: MotionLimits, pose: np.ndarray, action_interval_s: float) -> None:
        self.limits = limits
        self.steps_per_action = max(round(action_interval_s / SERVO_PERIOD_S), 1)
        self.pose = pose  # the last command
        self.velocity = np.zeros(JOINT_COUNT)
        self.target = pose
        self.setpoint = pose  # moves linearly to `target` in `remaining_steps`
        self.remaining_steps = 0
        self.retreat_pose: np.ndarray | None = None
        self.is_retreating = False  # false while it brakes before a retreat
        self.is_holding = True
        self.hold_reason = ""

    @property
    def is_moving(self) -> bool:
        """Whether the command is still changing, or a retreat is pending."""
        return bool(self.velocity.any()) or self.retreat_pose is not None

    @property
    def backlog_rad(self) -> float:
        """The distance to the setpoint, minus the distance that following it at the current speed requires."""
        if self.is_holding:
            return 0.0
        speed = _get_max_norm(self.velocity)
        approach_distance = speed**2 / (2 * APPROACH_ACCELERATION_FRACTION * self.limits.acceleration)
        following_distance = max(speed / POSITION_GAIN_PER_S, approach_distance)
        return max(_get_max_norm(self.setpoint - self.pose) - following_distance, 0.0)

    def resume_tracking(self) -> None:
        """Accepts targets again. A retreat in progress is completed first."""
        self.target = self.pose
        self.setpoint = self.pose
        self.remaining_steps = 0
        self.is_holding = False
        self.hold_reason = ""

    def hold(self, reason: str = "") -> None:
        """Brakes, and ignores targets until `resume_tracking`. `hold_reason` keeps the first `reason`."""
        if not self.is_holding:
            self.hold_reason = reason
        self.is_holding = True

    def request_retreat(self, measured_pose: np.ndarray, reason: str) -> None:
        """Holds, and after braking moves the command back to `measured_pose`, which unloads a blocked arm."""
        self.hold(reason)
        self.retreat_pose = measured_pose

    def set_target(self, target: np.ndarray) -> None:
        """Sets the pose to move to. Holds instead if `target` is malformed or beyond `MAX_TARGET_DISTANCE_RAD`."""
        if target.shape != (JOINT_COUNT,) or not np.isfinite(target).all():
            self.hold("a target was not six finite numbers")
            return
        distance = abs(target - self.pose)
        if distance.max() > MAX_TARGET_DISTANCE_RAD:
            self.hold(
                f"the target for the {JOINT_NAMES[distance.argmax()]} is {distance.max():.3g} rad from the last "
                f"command, and the maximum is {MAX_TARGET_DISTANCE_RAD:g} rad"
            )
            return
        self.target = target
        self.remaining_steps = self.steps_per_action

    def step(self, speed_fraction: float = 1.0) -> np.ndarray:
        """Advances by `SERVO_PERIOD_S` and returns the next command. `speed_fraction` scales both speed limits."""
        velocity = None
        if self.retreat_pose is not None:
            velocity = self._plan_retreat(self.retreat_pose, speed_fraction)
        elif not self.is_holding:
            self.setpoint = self.setpoint + (self.target - self.setpoint) / max(self.remaining_steps, 1)
            self.remaining_steps -= 1
            velocity = self._plan_step(self.setpoint, speed_fraction)
        if velocity is None:
            velocity = self._plan_braking()
        self.velocity = velocity
        self.pose = self.pose + SERVO_PERIOD_S * velocity
        return self.pose

    def _plan_retreat(self, retreat_pose: np.ndarray, speed_fraction: float) -> np.ndarray | None:
        """Returns the next velocity toward `retreat_pose`, or None to brake, as it does before and after a retreat."""
        if not self.velocity.any():
            self.is_retreating = True
        if not self.is_retreating:
            return None
        if _get_max_norm(retreat_pose - self.pose) > RETREAT_TOLERANCE_RAD:
            return self._plan_step(retreat_pose, speed_fraction)
        self.retreat_pose = None
        self.is_retreating = False
        if self.remaining_steps <= 0:  # no target has arrived since `resume_tracking`
            self.target = self.pose
        self.setpoint = self.pose
        return None

    def _plan_step(self, setpoint: np.ndarray, speed_fraction: float) -> np.ndarray | None:
        """Returns the next velocity toward `setpoint`, or None if the limiter must brake instead."""
        error = setpoint - self.pose
        if not self.velocity.any() and _get_max_norm(error) < POSITION_RESOLUTION_RAD:
            return None
        velocity = self._compute_tracking_velocity(error, speed_fraction)
        poses, velocities = self._sample_braking_path(velocity)
        positions, tool_speed = self._simulate_steps(poses, velocities)
        # A retreat ends where the arm already is, which can be slightly outside the position limits.
        if not self.is_retreating and (violated_limit := find_limit_violation(self.limits, poses, positions)):
            self.hold(f"the arm was heading into {violated_limit}")
            return None
        if tool_speed <= BRAKING_PATH_SPEED_FRACTION * self.limits.tool_speed:
            return velocity
        return None

    def _compute_tracking_velocity(self, error: np.ndarray, speed_fraction: float) -> np.ndarray:
        """Returns a velocity that reduces the pose `error`, within the speed and acceleration limits."""
        limits = self.limits
        approach_speed = np.sqrt(2 * APPROACH_ACCELERATION_FRACTION * limits.acceleration * _get_max_norm(error))
        max_joint_speed = min(speed_fraction * limits.speed, approach_speed)
        max_tool_speed = CRUISE_SPEED_FRACTION * speed_fraction * limits.tool_speed
        desired_velocity = _clip_max_norm(POSITION_GAIN_PER_S * error, max_joint_speed)
        desired_velocity = self._clip_tool_speed(desired_velocity, max_tool_speed)
        return self.velocity + _clip_max_norm(desired_velocity - self.velocity, limits.acceleration * SERVO_PERIOD_S)

    def _sample_braking_path(self, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the poses and velocities, each (N, 6), of one step at `velocity` followed by braking to rest."""
        speed = _get_max_norm(velocity)
        braking_time_s = speed / self.limits.acceleration
        braking_distance = speed * braking_time_s / 2
        sample_count = 2 + int(braking_distance / SAMPLE_SPACING_RAD)
        distance_fractions = np.arange(sample_count)[:, None] / (sample_count - 1)
        poses = self.pose + (SERVO_PERIOD_S + distance_fractions * braking_time_s / 2) * velocity
        velocities = np.sqrt(1 - distance_fractions) * velocity
        return poses, velocities

    def _plan_braking(self) -> np.ndarray:
        """Returns the next velocity at the maximum deceleration."""
        velocity = self.velocity - _clip_max_norm(self.velocity, self.limits.acceleration * SERVO_PERIOD_S)
        if not velocity.any():
            return velocity
        return self._clip_tool_speed(velocity, BRAKING_STEP_SPEED_FRACTION * self.limits.tool_speed)

    def _clip_tool_speed(self, velocity: np.ndarray, max_tool_speed: float) -> np.ndarray:
        """Scales `velocity` so that no point of the arm exceeds `max_tool_speed`, in m/s, in the next step."""
        next_pose = self.pose + SERVO_PERIOD_S * velocity
        _, tool_speed = self._simulate_steps(next_pose[None], velocity[None])
        return velocity * min(1, max_tool_speed / max(tool_speed, MIN_DIVISOR))

    def _simulate_steps(self, poses: np.ndarray, velocities: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the positions at `poses`, and the highest speed of any of those points in the steps to `poses`."""
        pose_count = len(poses)
        previous_poses = poses - SERVO_PERIOD_S * velocities
        all_positions = compute_forward_kinematics(np.concatenate([poses, previous_poses]), self.limits.tool_length)
        positions = all_positions[:pose_count]
        previous_positions = all_positions[pose_count:]
        squared_distances = np.square(positions - previous_positions).sum(axis=-1)
        return positions, float(squared_distances.max()) ** 0.5 / SERVO_PERIOD_S
