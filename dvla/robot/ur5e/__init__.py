"""A UR5e workcell: its configuration, motion limits and servo process."""
