"""Decimates visual meshes by vertex clustering, for `--draft`.

The cost of software OpenGL grows with the number of triangles, most of which are smaller than a small policy's pixel.
"""

from typing import Any, NamedTuple

import numpy as np

MAX_UNSIMPLIFIED_FACE_COUNT = 1500
TEXTURE_SEAM_DISTANCE = 0.06  # Texture coordinates that are farther apart belong to different islands of the texture.


class ClusterSize(NamedTuple):
    """Vertices merge if they share a grid cell, and their unit normals round to the same multiples of `normal_step`."""

    cell_size_m: float
    normal_step: float


def _get_cluster_size(mesh_name: str) -> ClusterSize:
    if mesh_name.startswith(("robot", "mount")):
        return ClusterSize(0.014, 1.5)
    if mesh_name.startswith("basket"):
        return ClusterSize(0.01, 1.5)
    return ClusterSize(0.007, 0.4)


def _find_representatives(vertices: np.ndarray, normals: np.ndarray, size: ClusterSize) -> np.ndarray:
    """Returns for each of `vertices` (V, 3) the index of the vertex nearest to its cluster's centroid, (V,).

    Clustering by `normals` (V, 3) as well as by position preserves edges and rims.
    """
    normal_lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-9)
    normal_bins = np.round(normals / size.normal_step / normal_lengths)
    bins = np.hstack([vertices // size.cell_size_m, normal_bins]).astype(int)
    _, cluster_ids = np.unique(bins @ 512 ** np.arange(6), return_inverse=True)
    coordinate_sums = np.stack([np.bincount(cluster_ids, coordinates) for coordinates in vertices.T], 1)
    centroids = coordinate_sums / np.bincount(cluster_ids)[:, None]
    distances = np.linalg.norm(vertices - centroids[cluster_ids], axis=1)
    order = np.lexsort((distances, cluster_ids))
    return np.asarray(order[np.searchsorted(cluster_ids[order], cluster_ids)])


def _simplify_mesh(model: Any, mesh_id: int) -> None:
    """Merges each cluster of vertices in place, and removes the triangles that become degenerate."""
    face_start = model.mesh_faceadr[mesh_id]
    face_range = slice(face_start, face_start + model.mesh_facenum[mesh_id])
    # Writable views, (F, 3): each corner's index into the mesh's vertices, normals and texture coordinates.
    face_vertices = model.mesh_face[face_range]
    face_normals = model.mesh_facenormal[face_range]
    face_texcoords = model.mesh_facetexcoord[face_range]
    vertex_start = model.mesh_vertadr[mesh_id]
    vertices = model.mesh_vert[vertex_start : vertex_start + model.mesh_vertnum[mesh_id]]

    # Vertices at the same position share the sum of their corners' normals.
    _, position_ids = np.unique(vertices, axis=0, return_inverse=True)
    normal_sums = np.zeros_like(vertices)
    np.add.at(normal_sums, position_ids[face_vertices], model.mesh_normal[model.mesh_normaladr[mesh_id] + face_normals])
    cluster_size = _get_cluster_size(model.mesh(mesh_id).name)
    merged_faces = _find_representatives(vertices, normal_sums[position_ids], cluster_size)[face_vertices]

    texcoord_start = model.mesh_texcoordadr[mesh_id]
    if texcoord_start >= 0:
        texcoords = model.mesh_texcoord[texcoord_start:]
        vertex_texcoords = np.zeros(len(vertices), int)
        vertex_texcoords[face_vertices] = face_texcoords
        merged_texcoords = vertex_texcoords[merged_faces]
        distances = np.linalg.norm(texcoords[merged_texcoords] - texcoords[face_texcoords], axis=-1)
        is_same_island = distances < TEXTURE_SEAM_DISTANCE
        face_texcoords[is_same_island] = merged_texcoords[is_same_island]

    is_kept = (merged_faces != np.roll(merged_faces, 1, 1)).all(1)
    face_count = is_kept.sum()
    model.mesh_facenum[mesh_id] = face_count
    face_vertices[:face_count] = merged_faces[is_kept]
    face_normals[:face_count] = face_normals[is_kept]
    face_texcoords[:face_count] = face_texcoords[is_kept]


def simplify_meshes(model: Any) -> None:
    """Simplifies the non-colliding meshes of the MjModel, and disables multisampling, before rendering."""
    model.vis.quality.offsamples = 0  # Downscaling the image antialiases it anyway.
    mesh_ids = model.geom_dataid
    collision_mesh_ids = mesh_ids[model.geom_contype > 0]
    for mesh_id in np.setdiff1d(mesh_ids[mesh_ids >= 0], collision_mesh_ids):
        if model.mesh_facenum[mesh_id] > MAX_UNSIMPLIFIED_FACE_COUNT:
            _simplify_mesh(model, mesh_id)
