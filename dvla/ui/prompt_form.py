"""Converts between the prompt fields of the record and annotate pages and an episode's stored modes."""

import itertools
from collections.abc import Mapping, Sequence

from dvla.data.schema import PromptsByMode, PromptSpec
from dvla.errors import UserError
from dvla.instruction import ROLES, VI_PROMPT
from dvla.robot.control.instruction_validation import DEICTIC_WORD_PATTERN
from dvla.ui.session import FormField

ALL_CLICKED = "all clicked"
NOT_USED = "not used"
ROLE_CHOICES = [*ROLES, *map(" + ".join, itertools.combinations(ROLES, 2))]
PROMPT_FIELDS = {
    "li": FormField("In words alone (LI)"),
    "vli": FormField('With pointing (VLI), such as "put this there"'),
    "vli_roles": FormField("VLI's masks", [ALL_CLICKED, *ROLE_CHOICES]),
    "vi_roles": FormField("VI's masks", [ALL_CLICKED, *ROLE_CHOICES, NOT_USED]),
}
DEFAULT_VALUES = {"li": "", "vli": "", "vli_roles": ALL_CLICKED, "vi_roles": ALL_CLICKED}


def _select_roles(mode: str, prompt: str, choice: str, object_roles: Sequence[str]) -> tuple[str, ...]:
    """Returns the roles that `mode` uses. Raises UserError if one of them has no object."""
    if choice == ALL_CLICKED:
        roles = tuple(role for role in ROLES if role == "target" or role in object_roles)
    else:
        roles = tuple(choice.split(" + "))
    for role in roles:
        if role not in object_roles:
            raise UserError(f"{mode.upper()} has no {role} mask; click the {role}, or choose {mode.upper()}'s masks")
    deictic_count = len(DEICTIC_WORD_PATTERN.findall(prompt))
    if choice == ALL_CLICKED and deictic_count > len(object_roles):
        raise UserError(
            f"{mode.upper()} refers to {deictic_count} objects and has masks for {len(object_roles)}; "
            f"click the others, or choose {mode.upper()}'s masks"
        )
    return roles


def build_modes(values: Mapping[str, str], mask_roles: Sequence[str]) -> PromptsByMode:
    """Returns the modes that the field `values` describe. `mask_roles` has the role of each object with a mask.

    VLI is omitted if its prompt is empty, and VI if it is not used or nothing is clicked.
    """
    values = {**DEFAULT_VALUES, **values}
    object_roles = [role for role in mask_roles if role in ROLES]
    li_prompt = values["li"].strip()
    if not li_prompt:
        raise UserError("type the task in words alone")
    prompts = {}
    vli_prompt = values["vli"].strip()
    if vli_prompt:
        prompts["vli"] = vli_prompt
    if values["vi_roles"] in ROLE_CHOICES or (values["vi_roles"] == ALL_CLICKED and object_roles):
        prompts["vi"] = VI_PROMPT
    modes = {"li": [PromptSpec(li_prompt)]}
    for mode, prompt in prompts.items():
        roles = _select_roles(mode, prompt, values[f"{mode}_roles"], object_roles)
        modes[mode] = [PromptSpec(prompt, roles)]
    return modes


def get_field_values(modes: PromptsByMode, mask_roles: Sequence[str]) -> dict[str, str]:
    """Returns the field values for the first prompt of each of `modes`. It is the inverse of `build_modes`."""
    values = dict(DEFAULT_VALUES)
    for mode, prompt_specs in modes.items():
        first_spec = prompt_specs[0]
        if mode != "vi":
            values[mode] = first_spec.prompt
        choice = " + ".join(role for role in ROLES if role in first_spec.roles)
        if choice in ROLE_CHOICES:
            values[f"{mode}_roles"] = choice
    if "vi" not in modes and set(mask_roles) & set(ROLES):
        values["vi_roles"] = NOT_USED
    return values
