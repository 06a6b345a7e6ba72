"""The UR5e's forward kinematics, from its nominal Denavit-Hartenberg (DH) parameters."""

import numpy as np

from dvla.robot.joints import JOINT_COUNT

LINK_OFFSETS_M = (0.1625, 0, 0, 0.1333, 0.0997, 0.0996)  # DH d
LINK_LENGTHS_M = (0, -0.425, -0.3922, 0, 0, 0)  # DH a
LINK_TWISTS_RAD = np.radians([90, 0, 0, 90, -90, 0])  # DH alpha


def _build_link_transforms() -> np.ndarray:
    """Returns each link's homogeneous transform at a joint angle of zero, (6, 4, 4)."""
    transforms = []
    parameters = zip(LINK_LENGTHS_M, LINK_OFFSETS_M, np.cos(LINK_TWISTS_RAD), np.sin(LINK_TWISTS_RAD), strict=True)
    for length, offset, cosine, sine in parameters:
        transforms.append([[1, 0, 0, length], [0, cosine, -sine, 0], [0, sine, cosine, offset], [0, 0, 0, 1]])
    return np.array(transforms)


LINK_TRANSFORMS = _build_link_transforms()


def compute_forward_kinematics(poses: np.ndarray, tool_length_m: float) -> np.ndarray:
    """Computes the positions of the points that the motion limits apply to.

    Args:
        poses: Joint angles, (N, 6) in rad.
        tool_length_m: From the flange to the fingertips, along the flange's z axis.

    Returns:
        (N, 6, 3) in meters in the Base frame: the elbow, the three wrist joints, the flange and the fingertips.
    """
    cosines = np.cos(poses)[..., None]
    sines = np.sin(poses)[..., None]
    transforms = np.empty((*poses.shape, 4, 4))  # each link's transform, rotated about z by its joint angle
    transforms[:, :, 0] = cosines * LINK_TRANSFORMS[:, 0] - sines * LINK_TRANSFORMS[:, 1]
    transforms[:, :, 1] = sines * LINK_TRANSFORMS[:, 0] + cosines * LINK_TRANSFORMS[:, 1]
    transforms[:, :, 2:] = LINK_TRANSFORMS[:, 2:]
    for joint_index in range(1, JOINT_COUNT):
        transforms[:, joint_index] = transforms[:, joint_index - 1] @ transforms[:, joint_index]
    origins = transforms[:, 1:, :3, 3]
    flange_axis = transforms[:, -1:, :3, 2]
    fingertips = origins[:, -1:] + tool_length_m * flange_axis
    return np.concatenate([origins, fingertips], axis=1)
