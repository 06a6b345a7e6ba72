"""Detects an arm that does not follow its commands, from the commanded and the measured pose alone."""

import numpy as np

from dvla.robot.joints import JOINT_COUNT, JOINT_NAMES
from dvla.robot.ur5e.config import ArmConfig, MotionLimits

TOLERANCE_RAD = 0.005  # a joint this close to its command counts as following it
MIN_PROGRESS_RAD = 0.001  # any other joint must move this far toward its command within each timeout
TIMEOUT_MARGIN_S = 0.05  # the timeout is arm.lookahead plus this, divided by the speed slider's fraction
MAX_TRACKING_ERROR_RAD = 0.1  # in addition to the lag that arm.lookahead causes at limits.speed


class BlockageDetector:
    """Reports a joint that makes no progress toward its command, or that is too far from it.

    The progress test tolerates any servo lag up to the timeout, and also detects small errors at rest.

    Args:
        arm: The [arm] table.
        limits: The [limits] table.
        pose: The initial measured joint angles, (6,) in rad.
        timestamp: The time of `pose` on the controller's clock, in seconds.
    """

    def __init__(self, arm: ArmConfig, limits: MotionLimits, pose: np.ndarray, timestamp: float) -> None:
        self.timeout_s = arm.lookahead + TIMEOUT_MARGIN_S
        self.max_error_rad = MAX_TRACKING_ERROR_RAD + arm.lookahead * limits.speed
        # Each joint's angle and time when it last made progress.
        self.progress_pose = pose
        self.progress_times = np.full(JOINT_COUNT, timestamp)

    def find_blockage(
        self, command: np.ndarray, pose: np.ndarray, timestamp: float, speed_fraction: float
    ) -> str | None:
        """Records one servo step, and returns an error message while a joint is blocked.

        Args:
            command: The last commanded joint angles, (6,) in rad.
            pose: The measured joint angles, (6,) in rad.
            timestamp: The time of `pose` on the controller's clock, so that a delayed state is not a stall.
            speed_fraction: The pendant's speed slider, in (0, 1].
        """
        error = command - pose
        distance = abs(error)
        progress = np.sign(error) * (pose - self.progress_pose)
        is_following = (distance <= TOLERANCE_RAD) | (progress >= MIN_PROGRESS_RAD)
        self.progress_pose = np.where(is_following, pose, self.progress_pose)
        self.progress_times[is_following] = timestamp
        is_stalled = timestamp - self.progress_times > self.timeout_s / speed_fraction
        is_blocked = is_stalled | (distance > self.max_error_rad)
        if not is_blocked.any():
            return None
        joint_index = np.where(is_blocked, distance, 0).argmax()
        return f"the {JOINT_NAMES[joint_index]} is {distance[joint_index]:.2f} rad behind its command; is it blocked?"
