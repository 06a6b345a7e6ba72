"""The environment's physics and rendering, compared with the stock LIBERO environment."""

import numpy as np
import pytest
from PIL import Image
from support.common import mark_slow
from support.simulation import reset_scene

from dvla.sim.demonstrations.expert_episodes import run_expert
from dvla.sim.evaluation.rollout import RolloutSpec, reset_for_trial
from dvla.sim.libero.environment import IDLE_ACTION, LiberoEnvironment, get_bddl_path, load_initial_states
from dvla.sim.libero.layouts import SUITES
from dvla.sim.libero.sensors import CAMERAS, remove_outlier_pixels
from dvla.sim.libero.task_catalog import BOWL, OBJECT_TASKS, RAMEKIN


def get_body_poses(model):
    return np.hstack([model.body_pos, model.body_quat])


def run_stock_environment(spec, actions):
    """Returns the model's body poses, and the observation and the simulator state after each of `actions`."""
    bddl_path = get_bddl_path(spec.definition)
    from libero.libero.envs import OffScreenRenderEnv

    environment = OffScreenRenderEnv(bddl_file_name=str(bddl_path), camera_heights=256, camera_widths=256)
    environment.seed(spec.create_rng("scene", 0).integers(2**32))
    environment.reset()
    environment.set_init_state(load_initial_states(spec.definition)[spec.trial])
    for _ in range(10):
        environment.step(IDLE_ACTION)
    steps = []
    for action in actions:
        observation, *_ = environment.step(action)
        steps.append((observation, environment.get_sim_state()))
    body_poses = get_body_poses(environment.sim.model)
    environment.close()
    return body_poses, steps


@pytest.mark.parametrize(("suite", "task_id"), [mark_slow("object", 0), mark_slow("spatial", 4), ("goal", 9)])
def test_states_and_images_equal_stock_environment(suite, task_id, rng):
    spec = RolloutSpec(suite, task_id, 3, "vi", True)
    actions = rng.uniform(-0.5, 0.5, (6, 7)) + np.array([0.3, -0.4, -0.5, 0, 0, 0, 0])
    expected_body_poses, expected_steps = run_stock_environment(spec, actions)
    from robosuite.utils.transform_utils import quat2axisangle

    reset_scene(suite, task_id, trial=7).step(np.ones(7))  # An earlier episode must have no effect.
    environment = reset_for_trial(spec, 0)
    assert np.array_equal(get_body_poses(environment.model), expected_body_poses)
    for action, (observation, expected_snapshot) in zip(actions, expected_steps, strict=True):
        environment.step(action)
        assert np.array_equal(environment.get_snapshot(), expected_snapshot)
        axis_angle = quat2axisangle(observation["robot0_eef_quat"])
        expected_state = [*observation["robot0_eef_pos"], *axis_angle, *observation["robot0_gripper_qpos"]]
        np.testing.assert_allclose(environment.get_state(), expected_state, atol=1e-6)
        for camera, image in environment.render_images().items():
            assert np.array_equal(image, observation[f"{CAMERAS[camera]}_image"][::-1])


def test_culling_changes_no_pixel(rng):
    environment = reset_scene("goal", 9)
    all_geoms = np.ones(environment.model.ngeom, bool)
    # The gripper moves over the stove, which is reflective, and away from it.
    for direction in ([-0.3, 1, -0.3], [0.8, -0.2, 0.2], [-0.2, -1, 0]):
        for _ in range(14):
            environment.step(np.append(direction, rng.uniform(-1, 1, 4)))
        for camera, image in environment.render_images().items():
            camera_id = environment.model.camera(CAMERAS[camera]).id
            expected_image = environment.renderer._render_geoms(environment.observed_data, camera_id, all_geoms)
            assert np.array_equal(image, expected_image)
        for name, mask in environment.render_masks().items():
            assert np.array_equal(environment.render_masks([name])[name], mask)


def downscale_image(image):
    return np.array(Image.fromarray(image).resize((112, 112), Image.BILINEAR), int)


def test_draft_meshes_give_similar_images_and_identical_physics():
    full = reset_scene("goal", 8)
    draft = LiberoEnvironment(SUITES["goal"].tasks[8], draft=True)
    for environment in (full, draft):
        SUITES["goal"].sample_layout(environment, np.random.default_rng(0), load_initial_states(environment.task)[0])
        steps = run_expert(environment, environment.task, None)
        environment.restore(steps[30].snapshot)
    assert np.array_equal(full.get_snapshot(), draft.get_snapshot())
    assert draft.model.mesh_facenum.sum() < 0.4 * full.model.mesh_facenum.sum()
    for full_image, draft_image in zip(full.render_images().values(), draft.render_images().values(), strict=True):
        assert 0 < abs(downscale_image(full_image) - downscale_image(draft_image)).mean() < 2
    for full_mask, draft_mask in zip(full.render_masks().values(), draft.render_masks().values(), strict=True):
        assert (full_mask & draft_mask).sum() > 0.9 * (full_mask | draft_mask).sum()
    draft.close()


def test_bowl_rests_on_ramekin_as_in_pinned_mujoco():
    environment = reset_scene("spatial", 5)
    offset = environment.get_pose(BOWL)[:2] - environment.get_pose(RAMEKIN)[:2]
    assert np.linalg.norm(offset) == pytest.approx(0.015, abs=0.002)


def test_floor_has_color_of_pinned_mujoco():
    floor_pixels = reset_scene("object", 0).render_images()["base"][220:]
    assert floor_pixels.mean((0, 1)) == pytest.approx([187, 178.3, 169.8], abs=1.5)


def test_outlier_pixel_is_removed_from_mask():
    object_mask = np.zeros((256, 256), bool)
    object_mask[20:40, 30:50] = True
    object_mask[43, 40] = True
    distant_pixel = np.zeros((256, 256), bool)
    distant_pixel[200, 9] = True
    assert np.array_equal(remove_outlier_pixels(object_mask | distant_pixel), object_mask)
    assert np.array_equal(remove_outlier_pixels(distant_pixel), distant_pixel)


def test_scene_is_independent_of_earlier_episodes_and_other_environments():
    environment = reset_scene("spatial-zs", 0)
    expected_snapshot = environment.get_snapshot()
    expected_images = environment.render_images()
    for _ in range(9):
        environment.step(np.ones(7))
    other_environment = LiberoEnvironment(OBJECT_TASKS[0])
    other_environment.reset(np.random.default_rng(0))
    other_image = other_environment.render_images()["base"]

    environment = reset_for_trial(RolloutSpec("spatial-zs", 0, 3, "li", False), 0)
    assert np.array_equal(environment.get_snapshot(), expected_snapshot)
    assert np.array_equal(environment.render_images()["wrist"], expected_images["wrist"])
    assert np.array_equal(other_environment.render_images()["base"], other_image)
    other_environment.close()
    assert np.array_equal(environment.render_images()["base"], expected_images["base"])
    assert not np.array_equal(reset_scene("spatial-zs", 0, seed=1).get_snapshot(), expected_snapshot)


def test_impossible_placement_raises_instead_of_hanging(monkeypatch):
    environment = reset_scene("spatial-zs", 0)
    from robosuite.utils.errors import RandomizationError

    def fail_placement():
        raise RandomizationError

    monkeypatch.setattr(environment.libero.placement_initializer, "sample", fail_placement)
    with pytest.raises(RuntimeError, match="no room"):
        environment.reset(np.random.default_rng(0))
