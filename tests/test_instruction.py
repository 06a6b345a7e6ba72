"""The canonicalization invariants of `Instruction` (Eq. 3-6)."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.common import make_random_mask, mask_kinds, seeds

from dvla import Instruction, UserError
from dvla.instruction import ROLES

texts = st.text(min_size=1).filter(str.strip)


@st.composite
def masks_by_role(draw):
    rng = np.random.default_rng(draw(seeds))
    kind_lists = st.lists(mask_kinds, min_size=1, max_size=3)
    kinds_by_role = draw(st.dictionaries(st.sampled_from(ROLES), kind_lists, min_size=1))
    masks = {}
    for role, kinds in kinds_by_role.items():
        masks[role] = [make_random_mask(rng, 9, 7, kind) for kind in kinds]
    return masks


@given(texts)
def test_li_keeps_its_text(text):
    instruction = Instruction(text)
    assert instruction.mode == "li"
    assert instruction.prompt == text
    assert instruction.masks == {}


@given(texts, masks_by_role())
def test_vli_keeps_its_text_and_masks(text, masks):
    instruction = Instruction(text, **masks)
    assert instruction.mode == "vli"
    assert instruction.prompt == text
    np.testing.assert_equal(instruction.masks, masks)


@given(st.sampled_from([None, "", " \n"]), masks_by_role())
def test_vi_has_the_fixed_prompt_even_if_its_masks_are_empty(text, masks):
    instruction = Instruction(text, **masks)
    assert instruction.mode == "vi"
    assert instruction.prompt == "follow visual instruction"


@given(seeds, mask_kinds)
def test_every_representation_of_a_mask_gives_the_same_mask(seed, kind):
    mask = make_random_mask(np.random.default_rng(seed), 9, 7, kind)
    uint8_mask = mask.astype(np.uint8)
    for value in (uint8_mask, uint8_mask * 255, mask * 1.0, torch.tensor(mask), mask.tolist(), [mask], mask[None]):
        np.testing.assert_equal(Instruction(target=value).masks, {"target": (mask,)})


def test_masks_are_copied():
    mask = np.ones((4, 4), bool)
    instruction = Instruction(target=mask)
    mask[:] = False
    assert instruction.masks["target"][0].all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "empty"),
        ({"text": "  "}, "empty"),
        ({"text": np.ones((4, 4))}, "must be a string"),
        ({"target": []}, "target has 0 masks"),
        ({"target": np.ones((65, 8, 8))}, "65 masks"),
        ({"goal": np.full((4, 4), 0.7)}, "goal mask is not bool"),
        ({"goal": np.full((4, 4), np.nan)}, "goal mask is not bool"),
        ({"goal": np.array([[0, 1], [255, 0]])}, "goal mask is not bool"),
        ({"target": np.ones((32, 32, 3))}, "with channels"),
        ({"target": (120, 40)}, "HxW"),
        ({"target": "mask.png"}, "HxW"),
        ({"target": [[0, 1], [1]]}, "not a rectangular array"),
    ],
)
def test_invalid_instruction_is_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        Instruction(**arguments)
