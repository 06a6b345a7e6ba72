"""Cameras, the gripper and the teleoperation leader, each with its table of cell.toml."""
