"""Renders the same pixels as the stock environment, with frustum culling.

Software OpenGL spends its time on triangles, whether or not they are visible.
"""

import atexit
import itertools
from typing import Any, NamedTuple

import numpy as np

IMAGE_SIZE = 256
UNIT_BOX_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


class PixelBounds(NamedTuple):
    """A rectangle of an image, by default all of it. `bottom` and `right` are exclusive."""

    top: int = 0
    bottom: int = IMAGE_SIZE
    left: int = 0
    right: int = IMAGE_SIZE


class CameraFrustum:
    """The projection of one camera in the current pose.

    Attributes:
        geom_boxes: The corners of each geom's bounding box in the world frame, (ngeom, 8, 3).
    """

    def __init__(self, model: Any, data: Any, camera_id: int) -> None:
        geom_rotations = data.geom_xmat.reshape(-1, 3, 3)
        local_corners = model.geom_aabb[:, None, :3] + UNIT_BOX_CORNERS * model.geom_aabb[:, None, 3:]
        self.geom_boxes = local_corners @ geom_rotations.transpose(0, 2, 1) + data.geom_xpos[:, None]
        self.position = data.cam_xpos[camera_id]
        self.rotation = data.cam_xmat[camera_id].reshape(3, 3)
        self.focal_length_px = IMAGE_SIZE / 2 / np.tan(np.radians(model.cam_fovy[camera_id] / 2))

    def _project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the homogeneous pixel coordinates of world `points` (..., 3): row × depth, column × depth, depth."""
        right, up, backward = np.moveaxis((points - self.position) @ self.rotation, -1, 0)
        depth = -backward
        row = -self.focal_length_px * up + depth * IMAGE_SIZE / 2
        column = self.focal_length_px * right + depth * IMAGE_SIZE / 2
        return row, column, depth

    def find_visible_boxes(self, boxes: np.ndarray, bounds: PixelBounds) -> np.ndarray:
        """Returns a mask (N,) of the `boxes` (N, 8, 3) that may be visible within `bounds`."""
        row, column, depth = self._project_points(boxes)
        plane_distances = np.array(  # Positive on the inner side of each plane of the frustum.
            [
                row - (bounds.top - 1) * depth,
                (bounds.bottom + 1) * depth - row,
                column - (bounds.left - 1) * depth,
                (bounds.right + 1) * depth - column,
                depth,
            ]
        )
        return np.asarray((plane_distances.max(2) > 0).all(0))

    def compute_pixel_bounds(self, points: np.ndarray) -> PixelBounds:
        """Returns a rectangle that contains the image of the convex hull of world `points` (..., 3)."""
        row, column, depth = self._project_points(points)
        if depth.min() <= 0:
            return PixelBounds()
        rows = row / depth
        columns = column / depth
        edges = np.clip([rows.min() - 1, rows.max() + 2, columns.min() - 1, columns.max() + 2], 0, IMAGE_SIZE)
        return PixelBounds._make(int(edge) for edge in edges)


class Renderer:
    """Owns an OpenGL context for an MjModel. It culls geoms by changing their groups, which the physics ignores."""

    def __init__(self, model: Any) -> None:
        import mujoco

        self.model = model
        self.is_visual = model.geom_group == 1  # The other geoms are for collisions.
        self.options = mujoco.MjvOption()
        self.options.geomgroup[0] = 0
        self.options.sitegroup[:] = 0
        is_flat = np.isin(model.geom_type, (mujoco.mjtGeom.mjGEOM_PLANE, mujoco.mjtGeom.mjGEOM_BOX))
        is_reflective = (model.geom_matid >= 0) & (model.mat_reflectance[model.geom_matid] > 0)
        self.is_mirror = self.is_visual & is_flat & is_reflective
        model.vis.global_.offwidth = IMAGE_SIZE
        model.vis.global_.offheight = IMAGE_SIZE
        self.mujoco_renderer = mujoco.Renderer(model, IMAGE_SIZE, IMAGE_SIZE, max_geom=model.ngeom)
        atexit.register(self.close)  # Registered last, so it runs before MuJoCo shuts OpenGL down.

    def close(self) -> None:
        """Frees the OpenGL context."""
        atexit.unregister(self.close)
        # MuJoCo frees its buffers in the current OpenGL context, so that must be this one.
        self.mujoco_renderer._gl_context.make_current()
        self.mujoco_renderer._mjr_context.free()
        self.mujoco_renderer.close()

    def _render_geoms(self, data: Any, camera_id: int, geom_mask: np.ndarray) -> np.ndarray:
        self.model.geom_group[:] = self.is_visual & geom_mask
        self.mujoco_renderer.update_scene(data, camera_id, self.options)
        self.model.geom_group[:] = self.is_visual
        return np.asarray(self.mujoco_renderer.render())

    def render_image(self, data: Any, camera_id: int) -> np.ndarray:
        """Returns the camera's upright view of the MjData, (IMAGE_SIZE, IMAGE_SIZE, 3) uint8 RGB."""
        frustum = CameraFrustum(self.model, data, camera_id)
        boxes = frustum.geom_boxes
        is_visible = frustum.find_visible_boxes(boxes, PixelBounds())
        for mirror_id in np.flatnonzero(self.is_mirror & is_visible):
            # MuJoCo renders reflections on a geom's +z face.
            face_corners = boxes[mirror_id, 1::2]
            normal = data.geom_xmat[mirror_id, 2::3]
            heights = (boxes - face_corners[0]) @ normal
            reflected_boxes = boxes - 2 * heights[..., None] * normal
            is_visible |= frustum.find_visible_boxes(reflected_boxes, frustum.compute_pixel_bounds(face_corners))
        return self._render_geoms(data, camera_id, is_visible)

    def render_geom_ids(self, data: Any, camera_id: int, geom_masks: list[np.ndarray]) -> np.ndarray:
        """Returns each pixel's geom id or -1, (IMAGE_SIZE, IMAGE_SIZE).

        The result is valid only within the pixel bounds of each object in `geom_masks`, each of shape (ngeom,).
        """
        frustum = CameraFrustum(self.model, data, camera_id)
        is_needed = np.zeros(self.model.ngeom, bool)
        for geom_mask in geom_masks:
            bounds = frustum.compute_pixel_bounds(frustum.geom_boxes[geom_mask & self.is_visual])
            is_needed |= frustum.find_visible_boxes(frustum.geom_boxes, bounds)
        self.mujoco_renderer.enable_segmentation_rendering()
        geom_ids = self._render_geoms(data, camera_id, is_needed)[..., 0]
        self.mujoco_renderer.disable_segmentation_rendering()
        return geom_ids
