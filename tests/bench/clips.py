"""Simulated video clips with ground-truth masks, for the tracker's benchmark."""

from typing import NamedTuple

import numpy as np

from dvla import Policy
from dvla.sim.evaluation.rollout import RolloutOptions, RolloutSpec, run_rollout
from dvla.sim.libero.environment import get_environment

WIDTH = 640
HEIGHT = 480
SMALL_OBJECT_SIZE_PX = 20


class Clip(NamedTuple):
    frames: np.ndarray  # (frame_count, height, width, 3) uint8
    masks: np.ndarray  # (frame_count, object_count, height, width) bool


def record_rollout_clip(task_index, trial_index):
    """Returns the base images that the bundled policy receives in one rollout, with the target and goal masks."""
    policy = Policy.load("small", device="cpu")
    act = policy.act
    frames = []
    masks = []

    def record_and_act(images, state, instruction, **options):
        frames.append(images["base"])
        masks.append([role_masks[0] for role_masks in instruction.masks.values()])
        return act(images, state, instruction, **options)

    policy.act = record_and_act
    run_rollout(policy, RolloutSpec("object-full-shuffle", task_index, trial_index, "vi", True), RolloutOptions(seed=7))
    return Clip(np.array(frames), np.array(masks))


def render_small_object_clip(task_index, trial_index, frame_count=20):
    """Returns a clip in which the task's target, SMALL_OBJECT_SIZE_PX at its longest, crosses a wide view."""
    environment = get_environment(RolloutSpec("object", task_index, trial_index, "vi", True).definition)
    environment.close()  # Frees its OpenGL context, since this clip needs a renderer of another size.
    rng = np.random.default_rng([task_index, trial_index])
    environment.reset(rng)
    environment.settle()
    mujoco = environment.mujoco
    target = environment.task.target
    model = environment.model
    model.vis.global_.offwidth = WIDTH
    model.vis.global_.offheight = HEIGHT
    scene_options = mujoco.MjvOption()
    scene_options.geomgroup[0] = 0  # Hides the collision geometry.
    scene_options.sitegroup[:] = 0
    camera = model.camera("agentview")
    original_fovy = camera.fovy.copy()

    frames = []
    masks = []
    with mujoco.Renderer(model, HEIGHT, WIDTH) as renderer:

        def render_image_and_mask():
            mujoco.mj_forward(model, environment.data)
            renderer.update_scene(environment.data, "agentview", scene_options)
            image = renderer.render()
            renderer.enable_segmentation_rendering()
            geom_ids = renderer.render()[..., 0]
            renderer.disable_segmentation_rendering()
            is_target_geom = np.append(environment.geom_masks[target], False)  # The background's id is -1.
            return image, is_target_geom[geom_ids]

        environment.get_pose(target)[:2] = (0.25, -0.15 + 0.05 * rng.random())
        for _ in range(2):  # Zooms out until the target has the requested size.
            _, mask = render_image_and_mask()
            size_px = np.ptp(np.argwhere(mask), axis=0).max() + 1
            half_tangent = np.tan(np.radians(camera.fovy / 2)) * size_px / SMALL_OBJECT_SIZE_PX
            camera.fovy[:] = np.degrees(2 * np.arctan(half_tangent))
        for _ in range(frame_count):
            environment.get_pose(target)[:2] += (-0.002, 0.012)
            environment.step(np.array([0.3, 0.2, -0.1, 0, 0, 0, -1]))
            image, mask = render_image_and_mask()
            frames.append(image)
            masks.append([mask])
    camera.fovy[:] = original_fovy
    return Clip(np.array(frames), np.array(masks))
