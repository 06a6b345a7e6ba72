"""The invariants of the five mask prompting methods."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import get_tiny_policy, make_observation, make_random_mask, mask_kinds, seeds

from dvla import Instruction, UserError
from dvla.model.config import METHODS, PRESETS
from dvla.ops import native

for_each_method = pytest.mark.parametrize("method", METHODS)
with_few_examples = settings(max_examples=15)


def make_act_options(rng):
    """Returns the keyword arguments of `Policy.act`."""
    return {"noise": rng.normal(size=(4, 8)), "robot_mask": make_random_mask(rng, kind="pixel")}


@for_each_method
@with_few_examples
@given(seeds, st.text(min_size=1, max_size=3).filter(str.strip))
def test_li_is_bit_for_bit_the_unprompted_network(method, seed, text):
    rng = np.random.default_rng(seed)
    images, state = make_observation(rng)
    options = make_act_options(rng)
    policy = get_tiny_policy(method)
    unprompted_policy = get_tiny_policy(None)
    expected = unprompted_policy.act(images, state, text, **options)
    assert np.array_equal(policy.act(images, state, text, **options), expected)

    # In a batch with a prompted sample, LI's empty masks do go through the ops.
    batch_options = {name: [value] * 2 for name, value in options.items()}
    instructions = [text, Instruction(text, target=make_random_mask(rng, kind="pixel"))]
    mixed_actions = policy.act_batch([images] * 2, [state] * 2, instructions, **batch_options)
    unprompted_actions = unprompted_policy.act_batch([images] * 2, [state] * 2, text, **batch_options)
    assert np.array_equal(mixed_actions[0], unprompted_actions[0])
    assert not np.array_equal(mixed_actions[1], unprompted_actions[1])


@for_each_method
@with_few_examples
@given(seeds, st.lists(mask_kinds, min_size=2, max_size=3))
def test_order_and_repetition_of_masks_do_not_matter(method, seed, kinds):
    rng = np.random.default_rng(seed)
    images, state = make_observation(rng)
    options = make_act_options(rng)
    masks = [make_random_mask(rng, kind=kind) for kind in kinds]
    shuffled_masks = [masks[index % len(masks)] for index in rng.permutation(2 * len(masks))]
    policy = get_tiny_policy(method)
    expected = policy.act(images, state, Instruction(target=masks), **options)
    actual = policy.act(images, state, Instruction(goal=shuffled_masks[0], reference=shuffled_masks[1:]), **options)
    assert np.array_equal(actual, expected)


@for_each_method
def test_policy_gives_the_same_actions_without_the_extension(method, rng, monkeypatch):
    images, state = make_observation(rng)
    options = make_act_options(rng)
    instruction = Instruction(target=make_random_mask(rng), goal=make_random_mask(rng))
    policy = get_tiny_policy(method)
    expected = policy.act(images, state, instruction, **options)
    monkeypatch.setattr(native, "NATIVE_DEVICES", ())
    monkeypatch.setattr(native, "dvla_native", None)
    np.testing.assert_allclose(policy.act(images, state, instruction, **options), expected, atol=1e-4)


@pytest.mark.parametrize("method", ["mp-early", "mp-late", "mp-inter"])
def test_mask_prompts_follow_the_papers_equations(method, rng):
    policy = get_tiny_policy(method)
    images, state = make_observation(rng)
    observation = policy.inputs.preprocess_observation(images, state, Instruction(target=make_random_mask(rng)))
    inputs = policy.inputs.collate([observation])
    vision = policy.model.vision
    mask_kernel = policy.model.mask_embedding.T.reshape(16, 1, 14, 14)
    mask_tokens = torch.conv2d(inputs.masks.float(), mask_kernel, stride=14).flatten(2).mT

    image_kernel = vision.embed.weight.view(16, 3, 14, 14)
    x = torch.conv2d(inputs.images[:, 0], image_kernel, vision.embed.bias, stride=14).flatten(2).mT
    x = x + vision.positions
    if method == "mp-early":
        x = x + mask_tokens
    for layer_index, block in enumerate(vision.blocks):
        x = block.apply_attention(x)
        if method == "mp-inter" and layer_index in (0, 1):
            x = x + mask_tokens
        x = block.apply_mlp(x)
    x = vision.norm(x)
    if method == "mp-late":
        x = x + mask_tokens
    image_tokens = torch.cat([vision.projector(x), vision(inputs.images[:, 1])], 1)

    expected = policy.model.pi0.encode_prefix(image_tokens, inputs.token_ids, inputs.token_mask, inputs.state)
    torch.testing.assert_close(policy.model.encode_prefix(inputs).kv_caches, expected.kv_caches, atol=1e-4, rtol=1e-4)


def test_mp_inter_spaces_its_layers_evenly():
    assert replace(PRESETS["pi0"], method="mp-inter").fusion_points == (0, 9, 18)
    with pytest.raises(UserError, match="1 to 2 layers"):
        replace(PRESETS["small"], method="mp-inter", inter_layers=3)


def test_fade_stays_on_while_the_object_is_hidden(rng):
    policy = get_tiny_policy("vp-fade")
    images, state = make_observation(rng)
    instruction = Instruction(target=np.zeros((64, 80)))
    observation = policy.inputs.preprocess_observation(images, state, instruction, make_random_mask(rng, kind="pixel"))
    inputs = policy.inputs.collate([observation])
    rendered = policy.model.render_visual_prompt(inputs)
    assert rendered[0, 0].std() < 0.4 * inputs.images[0, 0].std()
    assert torch.equal(rendered[0, 1], inputs.images[0, 1])
