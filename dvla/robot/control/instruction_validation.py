"""Builds an instruction from the operator's text and tracked masks, and checks that a policy can follow it."""

import re
from collections.abc import Iterable

import numpy as np

from dvla.instruction import Instruction
from dvla.policy_protocol import PolicyMetadata, PolicyProtocol
from dvla.robot.control.async_tracker import ObjectMask, TrackingResult
from dvla.robot.protocol import Hold

DEICTIC_WORD_PATTERN = re.compile(r"\b(this|these|those|there|here)\b", re.IGNORECASE)
MASK_STATUS_MESSAGES = {
    "lost": "is out of sight",
    "exploded": "covers too much of the image",
    "jumped": "jumped to another object",
}


def build_instruction(text: str, tracking_result: TrackingResult) -> tuple[Instruction, np.ndarray | None]:
    """Returns the instruction, and the union (height, width) of the robot's masks or None if it has none."""
    masks = tracking_result.get_masks_by_role()
    robot_masks = masks.pop("robot", None)
    robot_mask = np.any(robot_masks, axis=0) if robot_masks else None
    return Instruction(text, **masks), robot_mask


def describe_mask_status(object_mask: ObjectMask) -> str:
    """Returns text such as "the target is out of sight", for a mask whose status is not "ok"."""
    return f"the {object_mask.role} {MASK_STATUS_MESSAGES[object_mask.status]}"


def validate_masks(object_masks: Iterable[ObjectMask]) -> None:
    """Raises Hold for the first of `object_masks` whose status is not "ok"."""
    for object_mask in object_masks:
        if object_mask.status != "ok":
            raise Hold(f"{describe_mask_status(object_mask)}; click it again")


def _validate_roles(metadata: PolicyMetadata, instruction: Instruction) -> None:
    """Requires a set of roles that the policy was trained on: with this prompt if it is known, else in this mode."""
    roles = set(instruction.masks)
    words = instruction.prompt.lower().split()
    role_sets = [set(example.roles) for example in metadata.examples if example.prompt.lower().split() == words]
    if not role_sets:
        deictic_word = DEICTIC_WORD_PATTERN.search(instruction.prompt)
        if deictic_word and metadata.roles and not roles:
            raise Hold(f'click what "{deictic_word[0]}" stands for')
        role_sets = [set(example.roles) for example in metadata.examples if example.mode == instruction.mode]
    if not role_sets or roles in role_sets:
        return
    nearest_roles = min(role_sets, key=lambda role_set: (len(roles - role_set), len(role_set - roles)))
    missing_roles = nearest_roles - roles
    if missing_roles:
        raise Hold(f"click the {min(missing_roles)}")
    raise Hold(f"this instruction takes no {min(roles - nearest_roles)}; undo that click, or change the words")


def validate_instruction(policy: PolicyProtocol, text: str, tracking_result: TrackingResult) -> None:
    """Raises UserError, naming the operator's next step, unless `policy` was trained on such `text` and masks."""
    metadata = policy.metadata
    validate_masks(tracking_result.object_masks)
    object_roles = set(tracking_result.get_masks_by_role()) - {"robot"}
    if not text.strip() and not object_roles:
        raise Hold("type an instruction, click an object, or both" if metadata.roles else "type an instruction")
    instruction, robot_mask = build_instruction(text, tracking_result)
    policy.validate_prompt(instruction.prompt)
    metadata.validate_mode(instruction.mode, list(instruction.masks))
    _validate_roles(metadata, instruction)
    if instruction.masks and metadata.requires_robot_mask and robot_mask is None:
        raise Hold("click the robot, which this policy keeps unfaded")
