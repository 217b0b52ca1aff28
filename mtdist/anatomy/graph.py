"""The lumen as a graph of cells: the connected parts of blocks of 3 x 3 x 3 voxels.

The graph has about 20 times fewer nodes than the mask has voxels, and keeps its topology: two
loops that share a block are in different cells.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from mtdist._numeric.jit import jit
from mtdist.colon.lumen import Lumen
from mtdist.colon.sampling import UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Geometry

_BLOCK_SIZE = 3


@dataclass(frozen=True)
class LumenGraph:
    """Cells of a lumen, each represented by its voxel farthest from the wall."""

    geometry: Geometry
    distance_mm: np.ndarray  # to the wall, on `geometry`; 0 outside the lumen
    voxel_indices: np.ndarray  # flat indices of the lumen's voxels
    cell_map: np.ndarray  # on `geometry`: the cell's index + 1, or 0 outside the lumen
    positions_mm: np.ndarray
    radii_mm: np.ndarray
    volumes_mm3: np.ndarray
    cut_areas_mm2: np.ndarray  # (n, 3) outward area vector of faces that border unscanned space
    edges: np.ndarray  # (m, 2) adjacent cells
    edge_radii_mm: np.ndarray  # of the largest ball that passes between them
    edge_lengths_mm: np.ndarray

    def make_matrix(self, weights: np.ndarray) -> csr_array:
        """Make the adjacency matrix with one weight for each edge."""
        return csr_array((weights, tuple(self.edges.T)), shape=(len(self.radii_mm),) * 2)

    def count_voxels(self, flat_indices: np.ndarray) -> np.ndarray:
        """Count how many of the given voxels each cell contains."""
        cells = self.cell_map.ravel()[flat_indices]
        return np.bincount(cells, minlength=len(self.radii_mm) + 1)[1:]


def sample_grid(
    values: np.ndarray, geometry: Geometry, positions_mm: np.ndarray, fill_value: float = 0
) -> np.ndarray:
    """Read the nearest voxel of each position, or `fill_value` outside the grid."""
    index = np.rint(geometry.to_index(positions_mm)).astype(np.intp)
    is_inside = ((index >= 0) & (index < geometry.shape)).all(axis=-1)
    result = np.full(is_inside.shape, fill_value, values.dtype)
    result[is_inside] = values[tuple(index[is_inside].T)]
    return result


def build_graph(lumen: Lumen) -> LumenGraph:
    """Build the cell graph of a lumen that is not empty."""
    geometry, shape = lumen.geometry, lumen.geometry.shape
    spacing = np.array(geometry.spacing_zyx_mm)
    voxel_indices = np.flatnonzero(lumen.mask)
    distance_mm = np.zeros(shape, np.float32)
    _transform_distance(voxel_indices, shape, spacing, distance_mm.ravel())
    cell_map = np.zeros(shape, np.int32)
    centers, sizes, cut_faces, edges, edge_radii_mm = _label_cells(
        voxel_indices, shape, distance_mm.ravel(), lumen.coarse_hu.ravel(), cell_map.ravel()
    )
    positions_mm = geometry.to_mm(np.column_stack(np.unravel_index(centers, shape)))
    return LumenGraph(
        geometry=geometry,
        distance_mm=distance_mm,
        voxel_indices=voxel_indices,
        cell_map=cell_map,
        positions_mm=positions_mm,
        radii_mm=distance_mm.ravel()[centers].astype(float),
        volumes_mm3=sizes * geometry.voxel_mm3,
        cut_areas_mm2=(cut_faces * geometry.voxel_mm3 / spacing)[:, ::-1],
        edges=edges,
        edge_radii_mm=edge_radii_mm.astype(float),
        edge_lengths_mm=np.linalg.norm(
            positions_mm[edges[:, 0]] - positions_mm[edges[:, 1]], axis=1
        ),
    )


@jit
def _transform_distance(
    indices: np.ndarray, shape: tuple[int, int, int], spacing: np.ndarray, out: np.ndarray
) -> None:
    """Compute the exact Euclidean distance transform, visiting foreground voxels only.

    The lumen fills about 3% of the grid, all of which SciPy's transform would process.
    """
    strides = (shape[1] * shape[2], shape[2], 1)
    squares = np.full(len(indices), 1e9, np.float32)
    for axis in (2, 1, 0):
        for n, index in enumerate(indices):
            out[index] = squares[n]
        stride, size = strides[axis], shape[axis]
        for n, index in enumerate(indices):
            coordinate = index // stride % size
            max_step = min(coordinate, size - 1 - coordinate)
            minimum, step = squares[n], 1
            offset = np.float32(spacing[axis] ** 2)
            while offset < minimum:
                if step > max_step:
                    minimum = offset
                    break
                neighbor = min(out[index - step * stride], out[index + step * stride])
                minimum = min(minimum, neighbor + offset)
                step += 1
                offset = np.float32((step * spacing[axis]) ** 2)
            squares[n] = minimum
    for n, index in enumerate(indices):
        out[index] = np.sqrt(squares[n])


@jit
def _label_cells(
    indices: np.ndarray,
    shape: tuple[int, int, int],
    distance: np.ndarray,
    hu: np.ndarray,
    labels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Flood-fill each cell, and record its edges to the cells that were filled before it."""
    strides = (shape[1] * shape[2], shape[2], 1)
    centers, sizes = np.empty(len(indices), np.int64), np.zeros(len(indices), np.int64)
    cut_faces = np.zeros((len(indices), 3), np.int32)
    edges = np.empty((3 * len(indices), 2), np.int32)
    edge_radii = np.empty(3 * len(indices), np.float32)
    stack = np.empty((_BLOCK_SIZE**3, 4), np.int64)  # z, y, x and the flat index
    cell = edge_count = 0
    for seed in indices:
        if labels[seed]:
            continue
        for axis in range(3):
            stack[0, axis] = seed // strides[axis] % shape[axis]
        stack[0, 3], centers[cell], labels[seed] = seed, seed, cell + 1
        head, tail, first_edge = 0, 1, edge_count
        while head < tail:
            index = stack[head, 3]
            if distance[index] > distance[centers[cell]]:
                centers[cell] = index
            for axis in range(3):
                for sign in (-1, 1):
                    coordinate, neighbor = stack[head, axis] + sign, index + sign * strides[axis]
                    if not 0 <= coordinate < shape[axis]:
                        cut_faces[cell, axis] += sign
                    elif distance[neighbor] == 0:
                        if hu[neighbor] < UNMEASURED_BELOW_HU:
                            cut_faces[cell, axis] += sign
                    elif labels[neighbor] == 0:
                        if coordinate // _BLOCK_SIZE == stack[head, axis] // _BLOCK_SIZE:
                            labels[neighbor] = cell + 1
                            for column in range(3):
                                stack[tail, column] = stack[head, column]
                            stack[tail, axis], stack[tail, 3] = coordinate, neighbor
                            tail += 1
                    elif labels[neighbor] != cell + 1:
                        edge = first_edge
                        while edge < edge_count and edges[edge, 1] != labels[neighbor] - 1:
                            edge += 1
                        if edge == edge_count:
                            edges[edge, 0], edges[edge, 1] = cell, labels[neighbor] - 1
                            edge_radii[edge] = 0
                            edge_count += 1
                        radius = min(distance[index], distance[neighbor])
                        edge_radii[edge] = max(edge_radii[edge], radius)
            head += 1
        sizes[cell] = tail
        cell += 1
    return (
        centers[:cell],
        sizes[:cell],
        cut_faces[:cell],
        edges[:edge_count].copy(),
        edge_radii[:edge_count],
    )
