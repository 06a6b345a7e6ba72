"""The conversion of the prompt fields to an episode's modes."""

import pytest

from dvla import UserError
from dvla.ui.prompt_form import build_modes


@pytest.mark.parametrize(
    ("values", "mask_roles", "message"),
    [
        ({}, ["goal"], "VI has no target mask"),
        ({"vli": "put this there"}, ["goal", "goal"], "VLI has no target mask"),
        ({"vli": "put this there"}, ["robot"], "VLI has no target mask"),
        ({"vli": "put this there"}, ["target", "robot"], "VLI refers to 2 objects and has masks for 1"),
        ({"vli": "put it on this", "vli_roles": "goal"}, ["goal"], "VI has no target mask"),
        ({"vi_roles": "target + goal"}, ["target"], "VI has no goal mask"),
        ({"vi_roles": "target"}, [], "VI has no target mask"),
    ],
)
def test_a_mode_without_its_masks_is_rejected(values, mask_roles, message):
    with pytest.raises(UserError, match=f"^{message}"):
        build_modes({"li": "go"} | values, mask_roles)


def test_a_mode_without_a_target_can_be_chosen_explicitly():
    values = {"li": "go", "vli": "put the block into this bowl", "vli_roles": "goal", "vi_roles": "not used"}
    assert build_modes(values, ["goal"]) == {"li": [("go", ())], "vli": [(values["vli"], ("goal",))]}
