"""The images, masks and proprioception of a LIBERO model in a given pose."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from dvla.errors import UserError
from dvla.sim.libero.renderer import Renderer

CAMERAS = {"base": "agentview", "wrist": "robot0_eye_in_hand"}  # The values are MuJoCo's camera names.
ROBOT = "robot"  # The name of the robot's mask.
# A connected component is an outlier if it is at most this large, and farther than this from the others.
MAX_OUTLIER_AREA_PX = 2
OUTLIER_DISTANCE_PX = 8


def remove_outlier_pixels(mask: np.ndarray) -> np.ndarray:
    """Returns `mask` (H, W) without outliers, which would enlarge its bounding box.

    Some OpenGL implementations give a pixel on the edge of another geom an incorrect id.
    """
    component_ids, _ = ndimage.label(mask, np.ones((3, 3)))
    component_areas = np.bincount(component_ids[mask], minlength=1)
    large_components = (component_areas > MAX_OUTLIER_AREA_PX)[component_ids]
    if not large_components.any():
        return mask
    (bounding_box,) = ndimage.find_objects(large_components.view(np.uint8))
    padded_box = tuple(
        slice(max(axis.start - OUTLIER_DISTANCE_PX, 0), axis.stop + OUTLIER_DISTANCE_PX) for axis in bounding_box
    )
    filtered_mask = np.zeros_like(mask)
    filtered_mask[padded_box] = mask[padded_box]
    return filtered_mask


class SceneSensors:
    """The robot's sensors in the MjModel `model`.

    Attributes:
        observed_data: The MjData that the sensors read. It is separate from that of the physics.
        geom_masks: For each object, each fixture and ROBOT, a mask of its geoms, (ngeom,).
    """

    def __init__(self, model: Any) -> None:
        import mujoco

        self.mujoco = mujoco
        self.model = model
        self.observed_data = mujoco.MjData(model)
        self._renderer: Renderer | None = None
        geom_root_ids = model.body_rootid[model.geom_bodyid]
        self.geom_masks: dict[str, np.ndarray] = {}
        for root_id in np.unique(geom_root_ids):
            body_name = model.body(root_id).name
            if body_name.endswith("_main"):
                self.geom_masks[body_name.removesuffix("_main")] = geom_root_ids == root_id
        self.geom_masks[ROBOT] = (
            geom_root_ids == model.body("robot0_base").id
        )  # This includes the gripper and the mount.

    @property
    def renderer(self) -> Renderer:
        """The renderer, which is created on first use."""
        if self._renderer is None:
            self._renderer = Renderer(self.model)
        return self._renderer

    def close(self) -> None:
        """Frees the renderer. A later rendering creates a new one."""
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def set_observed_pose(self, body_qpos: np.ndarray, joint_qpos: np.ndarray) -> None:
        """Sets the pose that the sensors read.

        After a physics step, MuJoCo's body poses still correspond to the joint positions before it.

        Args:
            body_qpos: The joint positions from which the body and camera poses are computed, (nq,).
            joint_qpos: The joint positions that are reported, (nq,).
        """
        self.observed_data.qpos[:] = body_qpos
        self.mujoco.mj_kinematics(self.model, self.observed_data)
        self.mujoco.mj_comPos(self.model, self.observed_data)
        self.mujoco.mj_camlight(self.model, self.observed_data)
        self.observed_data.qpos[:] = joint_qpos

    def render_images(self) -> dict[str, np.ndarray]:
        """Returns the upright view of each of CAMERAS, (256, 256, 3) uint8 RGB."""
        return {
            camera: self.renderer.render_image(self.observed_data, self.model.camera(name).id)
            for camera, name in CAMERAS.items()
        }

    def render_masks(self, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Returns the visible pixels in the base camera, (256, 256) bool, of each of `names` (default: all)."""
        names = list(self.geom_masks if names is None else names)
        for name in names:
            if name not in self.geom_masks:
                raise UserError(f"this scene has no {name}; choose from {', '.join(self.geom_masks)}")
        camera_id = self.model.camera(CAMERAS["base"]).id
        geom_ids = self.renderer.render_geom_ids(
            self.observed_data, camera_id, [self.geom_masks[name] for name in names]
        )
        masks = {}
        for name in names:
            lookup_table = np.append(self.geom_masks[name], False)  # The background's id, -1, selects the last entry.
            masks[name] = remove_outlier_pixels(lookup_table[geom_ids])
        return masks

    def get_state(self) -> np.ndarray:
        """Returns the gripper's position (m), axis-angle (rad) and two finger joints (m), (8,) float32.

        As in openpi, the angle is not wrapped at π.
        """
        quaternion = self.observed_data.body("robot0_right_hand").xquat
        angle = 2 * np.arccos(np.clip(quaternion[0], -1, 1))
        axis_angle = quaternion[1:] * angle / max(np.sin(angle / 2), 1e-12)
        position = self.observed_data.site("gripper0_grip_site").xpos
        finger_joints = [self.observed_data.joint(f"gripper0_finger_joint{number}").qpos for number in (1, 2)]
        return np.concatenate([position, axis_angle, *finger_joints]).astype(np.float32)
