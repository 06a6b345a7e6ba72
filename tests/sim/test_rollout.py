"""Single rollouts: their pairing, their failure types, and errors of the policy, whether local or shared."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.common import make_observation, make_random_mask

from dvla import Instruction, Policy
from dvla.data.mask_noise import MaskNoise
from dvla.embodiment import EMBODIMENTS
from dvla.policy_protocol import PolicyMetadata
from dvla.sim.evaluation.policy_errors import PolicyError
from dvla.sim.evaluation.rollout import RolloutOptions, RolloutSpec, run_rollout
from dvla.sim.evaluation.shared_policy import ActionRequest, PolicyProxy, handle_requests
from dvla.sim.libero.environment import GRIPPER_INDEX, IDLE_ACTION, LiberoEnvironment, get_environment
from dvla.sim.libero.grasp_planner import plan_grasp
from dvla.sim.libero.scripted_expert import ScriptedExpert
from dvla.sim.libero.task_catalog import MAX_STEPS, OBJECT_TASKS_BY_TARGET

VI_SPEC = RolloutSpec("object", 2, 0, "vi", True)
LI_SPEC = RolloutSpec("object", 2, 0, "li", False)


class RecordedCall(NamedTuple):
    base_image: np.ndarray
    state: np.ndarray
    instruction: Instruction
    noise: np.ndarray


class FakePolicy:
    """Records its inputs, and returns chunks that repeat the result of `get_action`."""

    metadata = PolicyMetadata(EMBODIMENTS["libero"], noise_shape=(4, 8))

    def __init__(self, get_action=lambda: IDLE_ACTION):
        self.get_action = get_action
        self.calls = []

    def act(self, images, state, instruction, *, robot_mask, noise):
        self.calls.append(RecordedCall(images["base"], state, instruction, noise))
        return np.array([self.get_action()] * 8)


class FailingExpert:
    """Follows the scripted expert until it has lifted `target`, and then causes `failure`, unless that is None."""

    def __init__(self, environment, target, failure):
        self.environment = environment
        self.task = OBJECT_TASKS_BY_TARGET[target]
        self.failure = failure
        self.expert = None
        self.has_lifted = False

    def get_action(self):
        if self.failure == "no grasp":
            return IDLE_ACTION
        target_pose = self.environment.get_pose(self.task.target)
        self.has_lifted |= target_pose[2] > 0.15
        if self.failure and self.has_lifted:
            if self.failure == "dropped":
                target_pose[:3] = (0.3, -0.3, 0.1)
            return np.append(IDLE_ACTION[:GRIPPER_INDEX], -1 if self.failure == "wrong place" else 1)
        if self.expert is None:
            plan = plan_grasp(self.environment, self.task)
            self.expert = ScriptedExpert.from_state(self.environment, self.task, plan)
        else:
            was_closing = self.expert.compute_action()[GRIPPER_INDEX] > 0
            self.expert = self.expert.advance(self.environment, self.task, was_closing)
        return self.expert.compute_action()


@pytest.fixture
def short_episodes(monkeypatch):
    monkeypatch.setitem(MAX_STEPS, "libero_object", 12)


@pytest.fixture
def disabled_rendering(monkeypatch):
    monkeypatch.setattr(LiberoEnvironment, "render_images", lambda self: {"base": None})


def raise_error(error):
    raise error


def test_batched_responses_match_single_calls_despite_invalid_request(rng):
    policy = Policy.load("small", device="cpu")
    mask = make_random_mask(rng)
    instructions = [
        Instruction("put the milk in the basket"),
        Instruction(target=mask, goal=~mask),
        Instruction("a" * 999),
    ]
    requests = [
        ActionRequest(*make_observation(rng), instruction, None, rng.normal(size=policy.noise_shape))
        for instruction in instructions
    ]
    expected_actions = [
        policy.act(request.images, request.state, request.instruction, noise=request.noise) for request in requests[:2]
    ]
    np.testing.assert_allclose(handle_requests(policy, 4, requests[:2]), expected_actions, atol=1e-4)
    *actions, error = handle_requests(policy, 4, requests)
    np.testing.assert_allclose(actions, expected_actions, atol=1e-4)
    assert "too long" in str(error)


def test_out_of_range_state_fails_only_its_own_request(rng):
    policy = Policy.load("small", device="cpu")
    images, _ = make_observation(rng)
    state = np.array(policy.embodiment.state_stats.mean)
    instruction = Instruction("put the milk in the basket")
    noise = rng.normal(size=policy.noise_shape)
    request = ActionRequest(images, state, instruction, None, noise)
    request_in_mm = request._replace(state=1000 * state)
    first, second, third = handle_requests(policy, 4, [request, request_in_mm, request])
    assert isinstance(second, PolicyError)
    assert str(second).startswith("ValueError: ")
    expected_actions = policy.act(images, state, instruction, noise=noise)
    np.testing.assert_allclose([first, third], [expected_actions, expected_actions], atol=1e-4)


@pytest.mark.usefixtures("short_episodes", "disabled_rendering")
@pytest.mark.parametrize(
    ("get_second_action", "message"),
    [
        (lambda: IDLE_ACTION * np.nan, "FloatingPointError: the policy's actions are not finite"),
        (lambda: IDLE_ACTION[:6], "ValueError: the policy's actions have shape (8, 6); expected (horizon, 7)"),
        (lambda: raise_error(ValueError("state[0] is out of range")), "ValueError: state[0] is out of range"),
        (lambda: raise_error(RuntimeError("shape mismatch")), "RuntimeError: shape mismatch"),
    ],
)
def test_policy_error_ends_rollout_as_failure(get_second_action, message):
    policy = FakePolicy(lambda: IDLE_ACTION if len(policy.calls) == 1 else get_second_action())
    row = run_rollout(policy, LI_SPEC, RolloutOptions())
    assert (row["success"], row["failure"], row["steps"], row["policy_error"]) == (False, "policy error", 5, message)


@pytest.mark.usefixtures("short_episodes")
def test_nan_from_shared_policy_is_failure_in_worker():
    policy = Policy.load("small", device="cpu")
    for parameter in policy.model.parameters():
        parameter.data.fill_(np.nan)

    def send_request(request):
        (response,) = handle_requests(policy, 2, [request])
        raise pickle.loads(pickle.dumps(response))

    row = run_rollout(PolicyProxy(policy.metadata, send_request), VI_SPEC, RolloutOptions())
    assert (row["success"], row["failure"]) == (False, "policy error")
    assert row["policy_error"].startswith("FloatingPointError: ")


@pytest.mark.usefixtures("short_episodes", "disabled_rendering")
@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError(), BrokenPipeError()])
def test_system_error_is_not_scored_as_failure(error):
    with pytest.raises(type(error)):
        run_rollout(FakePolicy(lambda: raise_error(error)), LI_SPEC, RolloutOptions())


@pytest.mark.usefixtures("short_episodes")
def test_paired_rollouts_differ_only_in_masks(monkeypatch):
    masks_on = FakePolicy()
    assert run_rollout(masks_on, VI_SPEC, RolloutOptions())["steps"] == 12
    assert len(masks_on.calls) == 3
    noisy_masks = FakePolicy()
    options = RolloutOptions(mask_noise=MaskNoise(shift=9))
    run_rollout(noisy_masks, VI_SPEC, options, add_video_frame=[].append, video_every=4)
    other_trial = FakePolicy()
    with monkeypatch.context() as patch:  # An early success must not affect later rollouts.
        patch.setattr(LiberoEnvironment, "is_goal_satisfied", lambda self, name: True)
        assert run_rollout(other_trial, VI_SPEC._replace(trial=1), RolloutOptions())["steps"] == 1
    masks_off = FakePolicy()
    run_rollout(masks_off, VI_SPEC._replace(masks=False), RolloutOptions())

    for on_call, off_call, noisy_call in zip(masks_on.calls, masks_off.calls, noisy_masks.calls, strict=True):
        for call in (off_call, noisy_call):
            assert np.array_equal(call.base_image, on_call.base_image)
            assert np.array_equal(call.state, on_call.state)
            assert np.array_equal(call.noise, on_call.noise)
        assert off_call.instruction.prompt == on_call.instruction.prompt
        assert not off_call.instruction.masks
        assert not np.array_equal(noisy_call.instruction.masks["target"], on_call.instruction.masks["target"])
    assert not np.array_equal(other_trial.calls[0].noise, masks_on.calls[0].noise)


@pytest.mark.usefixtures("disabled_rendering")
@pytest.mark.parametrize("failure", [None, "wrong object", "no grasp", "dropped", "wrong place", "still holding"])
def test_failure_is_classified(failure, monkeypatch):
    monkeypatch.setattr("dvla.sim.evaluation.rollout.REPLAN_STEPS", 1)
    monkeypatch.setitem(MAX_STEPS, "libero_object", 190 if failure is None else 110)
    environment = get_environment(LI_SPEC.definition)
    target = "milk_1" if failure == "wrong object" else environment.task.target
    policy = FakePolicy(FailingExpert(environment, target, failure).get_action)
    row = run_rollout(policy, LI_SPEC, RolloutOptions())
    assert (row["success"], row["failure"]) == (failure is None, failure)
    assert row["grasped"] == (None if failure == "no grasp" else target)


@pytest.mark.usefixtures("short_episodes")
def test_draft_rollout_differs_only_in_images():
    full = FakePolicy()
    draft = FakePolicy()
    assert run_rollout(full, VI_SPEC, RolloutOptions()) == run_rollout(draft, VI_SPEC, RolloutOptions(draft=True))
    assert not np.array_equal(full.calls[0].base_image, draft.calls[0].base_image)
