"""The emulated arm and gripper. They are plausible models, not identified from hardware."""

import math
from collections import deque

TICK_S = 0.002
HOME_POSE_RAD = [0, -math.pi / 2, math.pi / 2, -math.pi / 2, -math.pi / 2, 0]
MAX_JOINT_SPEED_RAD_S = math.pi
FINGER_SPEED_COUNTS_S = 230
ACTIVATION_DURATION_S = 0.3
MIN_RESET_DURATION_S = 0.4  # an earlier activation is ignored

# Values of the gripper's STA and OBJ registers.
STATUS_RESET = 0
STATUS_ACTIVATING = 1
STATUS_ACTIVE = 3
OBJECT_MOVING = 0
OBJECT_CONTACT = 2
OBJECT_AT_TARGET = 3
OPEN_POSITION = 3


class ArmModel:
    """Follows its command with a dead time and a first-order lag. The speed slider slows both down."""

    def __init__(self, dead_time_s=0.006):
        self.pose = list(HOME_POSE_RAD)  # the joint angles, in rad
        self.speed_fraction = 1.0  # the pendant's speed slider
        self.blocked_joints = []  # indices of joints that cannot move
        self.obstacle = None  # (joint index, angle): the whole arm stops where that joint would exceed the angle
        self.commands = deque(maxlen=1 + round(dead_time_s / TICK_S))

    def step(self, command, time_constant_s):
        """Advances by `TICK_S`. `command` is six joint angles in rad."""
        self.commands.append(command)
        fraction = min(TICK_S * self.speed_fraction / time_constant_s, 1)
        max_step = MAX_JOINT_SPEED_RAD_S * self.speed_fraction * TICK_S
        pose = list(self.pose)
        for joint_index, target in enumerate(self.commands[0]):
            if joint_index not in self.blocked_joints:
                step = fraction * (target - pose[joint_index])
                pose[joint_index] += min(max(step, -max_step), max_step)
        if self.obstacle:
            joint_index, max_angle = self.obstacle
            if pose[joint_index] > max_angle:
                return
        self.pose = pose


class GripperModel:
    """A Robotiq 2F-85's registers. A major fault clears only by a reset and a new activation."""

    def __init__(self):
        self.registers = {
            "ACT": 1,
            "STA": STATUS_ACTIVE,
            "FLT": 0,
            "GTO": 0,
            "OBJ": OBJECT_AT_TARGET,
            "POS": OPEN_POSITION,
            "PRE": OPEN_POSITION,
        }
        self.object_position = 255  # closing fingers make contact here
        self.ignored_reset_count = 0  # this many of the next resets have no effect
        self.reset_time = -math.inf
        self.activation_time = math.inf

    def set_registers(self, assignments, now):
        """Applies the register values of one SET request at the time `now`."""
        if assignments.get("ACT") == 0 and self.ignored_reset_count:
            self.ignored_reset_count -= 1
        elif assignments.get("ACT") == 0:
            self.registers |= {"ACT": 0, "STA": STATUS_RESET, "GTO": 0}
            self.reset_time = now
        elif assignments.get("ACT") == 1 and not self.registers["ACT"]:
            self.registers["ACT"] = 1
            if now - self.reset_time >= MIN_RESET_DURATION_S:
                self.registers |= {"STA": STATUS_ACTIVATING, "FLT": 0}
                self.activation_time = now + ACTIVATION_DURATION_S
        if "POS" in assignments:
            self.registers["PRE"] = assignments["POS"]
        if "GTO" in assignments:
            self.registers["GTO"] = assignments["GTO"]

    def step(self, now):
        """Advances by `TICK_S`, to the time `now`."""
        registers = self.registers
        if registers["STA"] == STATUS_ACTIVATING and now >= self.activation_time:
            registers |= {"STA": STATUS_ACTIVE, "POS": OPEN_POSITION}
        if registers["STA"] != STATUS_ACTIVE or registers["FLT"] or not registers["GTO"]:
            return
        distance = min(registers["PRE"], self.object_position) - registers["POS"]
        if abs(distance) > FINGER_SPEED_COUNTS_S * TICK_S:
            registers["POS"] += math.copysign(FINGER_SPEED_COUNTS_S * TICK_S, distance)
            registers["OBJ"] = OBJECT_MOVING
        else:
            registers["POS"] += distance
            registers["OBJ"] = OBJECT_CONTACT if registers["PRE"] > self.object_position else OBJECT_AT_TARGET
