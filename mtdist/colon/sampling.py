"""Reference values in HU, interpolation and directions."""

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit

AIR_HU = -1000.0
TISSUE_HU = 40.0
SURFACE_HU = -480.0  # half way: where a blurred edge between the two lies
NON_GAS_ABOVE_HU = -400  # a coarse voxel above this is mostly tissue or fluid
# Below this nothing was measured: a gap, or the padding outside the field of view.
UNMEASURED_BELOW_HU = -1500


@jit(fastmath=FAST_MATH)
def interpolate_point(image: np.ndarray, z: float, y: float, x: float) -> float:
    """Interpolate an image trilinearly at one point.

    Parameters
    ----------
    image : ndarray
        A three-dimensional image.
    z, y, x : float
        A fractional index, which is clamped to the image.

    Returns
    -------
    float
        The value there.
    """
    nz, ny, nx = image.shape
    z, y, x = min(max(z, 0.0), nz - 1.0), min(max(y, 0.0), ny - 1.0), min(max(x, 0.0), nx - 1.0)
    k, j, i = int(z), int(y), int(x)
    k1, j1, i1 = min(k + 1, nz - 1), min(j + 1, ny - 1), min(i + 1, nx - 1)
    fz, fy, fx = z - k, y - j, x - i
    a = image[k, j, i] * (1 - fx) + image[k, j, i1] * fx
    b = image[k, j1, i] * (1 - fx) + image[k, j1, i1] * fx
    c = image[k1, j, i] * (1 - fx) + image[k1, j, i1] * fx
    d = image[k1, j1, i] * (1 - fx) + image[k1, j1, i1] * fx
    return (a * (1 - fy) + b * fy) * (1 - fz) + (c * (1 - fy) + d * fy) * fz


@jit
def _fill_values(image: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(out)):
        out[n] = interpolate_point(image, index[n, 0], index[n, 1], index[n, 2])


def interpolate_points(image: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Interpolate an image trilinearly at many points.

    Parameters
    ----------
    image : ndarray
        A three-dimensional image.
    index : ndarray of shape (..., 3)
        Fractional indices, which are clamped to the image.

    Returns
    -------
    ndarray of float32
        One value per index.
    """
    out = np.empty(index.shape[:-1], np.float32)
    _fill_values(image, np.ascontiguousarray(index, float).reshape(-1, 3), out.reshape(-1))
    return out


def sample_nearest(image: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Read the voxels nearest to fractional indices.

    Parameters
    ----------
    image : ndarray
        A three-dimensional image.
    index : ndarray of shape (..., 3)
        Fractional indices, which are clamped to the image.

    Returns
    -------
    ndarray
        One value per index.
    """
    rounded = np.clip(np.rint(index).astype(int), 0, np.subtract(image.shape, 1))
    return image[rounded[..., 0], rounded[..., 1], rounded[..., 2]]


def apply_along_axes(block: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Apply a separable linear filter by matrix products.

    Parameters
    ----------
    block : ndarray
        A three-dimensional image.
    matrices : list of ndarray
        One (outputs, inputs) matrix per axis.

    Returns
    -------
    ndarray
        The filtered image.
    """
    along_z, along_y, along_x = matrices
    nz, ny, nx = block.shape
    block = along_y @ (along_z @ block.reshape(nz, -1)).reshape(-1, ny, nx)
    return (block.reshape(-1, nx) @ along_x.T).reshape(len(along_z), len(along_y), -1)


def make_sphere_directions(count: int) -> np.ndarray:
    """Distribute unit vectors evenly over the sphere, on a Fibonacci spiral.

    Parameters
    ----------
    count : int
        The number of vectors.

    Returns
    -------
    ndarray of shape (count, 3)
        The vectors.
    """
    height = 1 - (2 * np.arange(count) + 1) / count
    angle = np.arange(count) * np.pi * (3 - np.sqrt(5))
    across = np.sqrt(1 - height**2)
    return np.column_stack([height, across * np.sin(angle), across * np.cos(angle)])


def make_orthonormal_bases(normals: np.ndarray) -> np.ndarray:
    """Complete unit vectors to orthonormal bases.

    Parameters
    ----------
    normals : ndarray of shape (n, 3)
        Unit vectors.

    Returns
    -------
    ndarray of shape (n, 3, 3)
        Bases whose first rows are `normals`.
    """
    second = np.cross(normals, np.eye(3)[np.abs(normals).argmin(axis=1)])
    second /= np.linalg.norm(second, axis=1, keepdims=True)
    return np.stack([normals, second, np.cross(normals, second)], axis=1)
