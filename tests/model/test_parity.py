"""The network against outputs that transformers, openpi and LeRobot recorded with the same random weights."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from support.common import DATA_DIRECTORY, compute_max_error, load_external_policy, load_raw_case

from dvla import Instruction, Policy, UserError
from dvla.checkpoints.checkpoint import LazyTensor
from dvla.checkpoints.importers import weight_mapping
from dvla.model.config import PRESETS, ModelConfig, TransformerConfig
from dvla.model.deictic_vla import DeicticVLA, ModelInputs
from dvla.model.flow_matching import compute_flow_loss
from dvla.model.layers import compute_attention
from dvla.model.siglip import SigLIP

OPENPI_CASES = np.load(DATA_DIRECTORY / "openpi_jax/cases.npz")
TRANSFORMERS_CASES = np.load(DATA_DIRECTORY / "transformers/cases.npz")
TOLERANCE = 3e-4
for_each_case = pytest.mark.parametrize("index", range(3))
assert_close = partial(np.testing.assert_allclose, atol=TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def transformers_policy():
    return load_external_policy(DATA_DIRECTORY / "transformers", embodiment="libero")


@pytest.fixture
def openpi_policy():
    return load_external_policy(DATA_DIRECTORY / "openpi_jax")


def load_openpi_tensor(name, index):
    """Returns an array of one case, with a batch axis."""
    return torch.tensor(OPENPI_CASES[f"{name}_{index}"])[None]


def preprocess_openpi_case(policy, index):
    images, state, prompt = load_raw_case("openpi_jax", index)
    return policy.inputs.collate([policy.inputs.preprocess_observation(images, state, Instruction(prompt))])


@for_each_case
def test_network_matches_transformers(transformers_policy, index):
    load_tensor = partial(load_openpi_tensor, index=index)
    pixels = torch.stack([load_tensor("base224"), load_tensor("wrist224")], 1)
    inputs = ModelInputs(
        images=pixels.permute(0, 1, 4, 2, 3) / 127.5 - 1,
        token_ids=load_tensor("tokens").long(),
        token_mask=load_tensor("token_mask"),
        state=load_tensor("model_state").float(),
    )
    noise = load_tensor("noise")
    target = load_tensor("target").float()
    time = load_tensor("time").view(1, 1)
    pi0 = transformers_policy.model.pi0
    prefix = transformers_policy.model.encode_prefix(inputs)

    assert_close(pi0.sample_actions(prefix, noise)[0], TRANSFORMERS_CASES[f"model_actions_{index}"])
    noisy_actions = time * noise + (1 - time) * target
    velocity = pi0.predict_velocity(prefix, noisy_actions[None], time)
    assert_close(velocity[0, 0], TRANSFORMERS_CASES[f"velocity_{index}"])
    loss = compute_flow_loss(partial(pi0.predict_velocity, prefix), target, noise[None], time)
    assert_close(loss[0, 0], OPENPI_CASES[f"loss_{index}"])


@pytest.mark.parametrize("source", ["openpi_jax", "lerobot"])
def test_raw_observations_give_the_sources_actions(source, tmp_path):
    policy = load_external_policy(DATA_DIRECTORY / source)
    max_error = compute_max_error(policy, source)
    assert max_error < TOLERANCE
    policy.save(tmp_path)
    assert compute_max_error(Policy.load(tmp_path, device="cpu"), source) == max_error


@for_each_case
def test_training_loss_from_raw_data_matches_openpi(openpi_policy, index):
    inputs = preprocess_openpi_case(openpi_policy, index)
    chunks = OPENPI_CASES[f"raw_target_{index}"][None]
    states = OPENPI_CASES[f"state_{index}"][None]
    target = openpi_policy.inputs.normalize_actions(chunks, states)
    noise = load_openpi_tensor("noise", index)[None]
    time = load_openpi_tensor("time", index).view(1, 1)
    model = openpi_policy.model.requires_grad_()
    loss = compute_flow_loss(partial(model.pi0.predict_velocity, model.encode_prefix(inputs)), target, noise, time)
    assert_close(loss[0, 0].detach(), OPENPI_CASES[f"loss_{index}"])


def test_policy_without_statistics_cannot_act(transformers_policy):
    with pytest.raises(UserError, match="no statistics"):
        transformers_policy.act(*load_raw_case("openpi_jax", 0))


def test_noise_samples_share_a_prefix_but_do_not_attend_to_each_other(openpi_policy):
    prefix = openpi_policy.model.encode_prefix(preprocess_openpi_case(openpi_policy, 0))
    predict_velocity = partial(openpi_policy.model.pi0.predict_velocity, prefix)
    actions = torch.randn(1, 3, 50, 32)
    time = torch.rand(1, 3)
    expected = torch.cat([predict_velocity(actions[:, [index]], time[:, [index]]) for index in range(3)], 1)
    torch.testing.assert_close(predict_velocity(actions, time), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(256, 256), (480, 640), (333, 97), (100, 150), (1080, 1920)])
def test_resizing_matches_transformers_processor(transformers_policy, shape, rng):
    from transformers.models.pi0.image_processing_pi0 import PI0ImageProcessor

    image = rng.integers(0, 256, (*shape, 3), np.uint8)
    expected = PI0ImageProcessor()([image], return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    actual = transformers_policy.inputs.resize_image(image[:, ::-1]) / 127.5 - 1
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@torch.no_grad()
def test_vision_tower_matches_a_pretrained_siglip():
    from transformers import SiglipVisionModel

    source_model = SiglipVisionModel.from_pretrained("google/siglip-base-patch16-224")
    source_weights = {"projector.weight": torch.eye(768), "projector.bias": torch.zeros(768)}
    for name, weight in source_model.state_dict().items():
        source_weights[weight_mapping.normalize_key(f"vlm.vision_tower.{name}")] = weight
    weights_by_target = defaultdict(list)  # The query, key and value projections have the same target.
    for name, spec in weight_mapping.build_weight_specs(12, 0).items():
        if spec.target_name.startswith("vision."):
            weights_by_target[spec.target_name.removeprefix("vision.")].append(source_weights[name])

    sizes = TransformerConfig(width=768, depth=12, mlp=3072, heads=12, head_dim=64)
    model = SigLIP(ModelConfig(vision=sizes, vlm=sizes, expert=sizes, patch=16))
    model.load_state_dict(
        {name: torch.cat(weights).view_as(model.get_parameter(name)) for name, weights in weights_by_target.items()}
    )
    images = load_openpi_tensor("base224", 0).permute(0, 3, 1, 2) / 127.5 - 1
    torch.testing.assert_close(model(images), source_model(images).last_hidden_state, atol=5e-4, rtol=1e-4)


def test_every_parameter_of_a_full_size_pi0_is_accounted_for():
    from transformers import PI0Config, PI0ForConditionalGeneration

    with torch.device("meta"):
        source_model = PI0ForConditionalGeneration(PI0Config())
        model = DeicticVLA(PRESETS["pi0"])
    source_tensors = {
        weight_mapping.normalize_key(name): LazyTensor(name, tuple(parameter.shape), None)
        for name, parameter in source_model.named_parameters()
    }
    config, converted_tensors = weight_mapping.convert_weights(source_tensors, {})
    assert config == PRESETS["pi0"]
    sizes = {name: math.prod(tensor.shape) for name, tensor in converted_tensors.items()}
    assert sizes == {name: parameter.numel() for name, parameter in model.named_parameters()}
    unused_names = [name for name, spec in weight_mapping.build_weight_specs(27, 18).items() if not spec.target_name]
    unused_size = sum(math.prod(source_tensors[name].shape) for name in unused_names)
    assert sum(sizes.values()) + unused_size == 3_238_048_528


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_attention_and_its_gradients_match_the_definition(dtype, tolerance):
    """The two dtypes take different code paths on the CPU. The reference drops the masked keys, in float64."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 2, 3, 7, 8, generator=generator).to(dtype).requires_grad_()
    key_counts = [4, 7]
    actual = compute_attention(*inputs, torch.arange(7) < torch.tensor(key_counts).view(2, 1, 1, 1))
    outputs = []
    for query, key, value, key_count in zip(*inputs.double(), key_counts, strict=True):
        weights = (query @ key[:, :key_count].mT / math.sqrt(8)).exp()
        outputs.append(weights / weights.sum(-1, keepdim=True) @ value[:, :key_count])
    expected = torch.stack(outputs)
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)
    gradients = [torch.autograd.grad(output.sum(), inputs)[0] for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)
