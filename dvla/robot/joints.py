"""The joints of a six-axis arm, which the UR5e and its GELLO leader share."""

JOINT_NAMES = ("base", "shoulder", "elbow", "wrist 1", "wrist 2", "wrist 3")
JOINT_COUNT = len(JOINT_NAMES)
GRIPPER_INDEX = JOINT_COUNT  # in a state or an action, the gripper follows the joints
