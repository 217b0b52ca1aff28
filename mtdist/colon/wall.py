"""The colon and its wall, cleansed and resampled to a 1 mm grid, in tiles near the lumen alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from mtdist._numeric.threads import map_threads
from mtdist.colon.cleansing import MARGIN_VOXELS, cleanse_block
from mtdist.colon.coarse import dilate_mask
from mtdist.colon.lumen import Lumen
from mtdist.colon.sampling import apply_along_axes
from mtdist.imaging.volume import Geometry, Volume

TILE_SIZE = 40
BLUR_MM = 0.5


@dataclass(frozen=True)
class Wall:
    """The wall on a 1 mm grid, which makes later steps independent of the scanner's voxels."""

    volume: Volume  # 0 HU, which passes for tissue, away from the colon
    tiles: np.ndarray  # (n, 3) first voxels of the tiles that the colon's surface may cross


def resample_wall(volume: Volume, lumen: Lumen, extra_positions_mm: np.ndarray) -> Wall:
    """Cleanse and resample the tiles near the lumen, and those around `extra_positions_mm`."""
    scan = volume.geometry
    shape = np.floor(np.subtract(scan.shape, 1) * scan.spacing_zyx_mm).astype(int) + 1
    grid = Geometry(tuple(shape), (1.0, 1.0, 1.0), scan.origin_zyx_mm)
    hu = np.zeros(shape, np.int16)
    near = dilate_mask(lumen.with_clefts, 2)
    surface = set(_find_tiles(near, lumen.geometry, grid))
    needed = set(_find_tiles(dilate_mask(near, 2), lumen.geometry, grid))
    for offset in product((-20, 0, 20), repeat=3):
        index = np.clip(grid.to_index(extra_positions_mm) + offset, 0, shape - 1)
        needed |= set(map(tuple, (index // TILE_SIZE * TILE_SIZE).astype(int).tolist()))
    tiles = np.array(sorted(needed), int).reshape(-1, 3)
    filters = [
        {
            start: _make_resampling_matrix(start, min(start + TILE_SIZE, size), spacing)
            for start in set(starts)
        }
        for starts, size, spacing in zip(tiles.T.tolist(), shape, scan.spacing_zyx_mm, strict=True)
    ]

    def fill_tile(job: tuple[np.ndarray, float]) -> None:
        tile, fluid_hu = job
        first_voxels, matrices = zip(*(filters[axis][tile[axis]] for axis in range(3)), strict=True)
        margin = MARGIN_VOXELS if fluid_hu else 0
        sizes = [matrix.shape[1] for matrix in matrices]
        block = volume.block(
            np.subtract(first_voxels, margin), np.add(first_voxels, sizes) + margin
        )
        inner = cleanse_block(block, fluid_hu)[
            tuple(slice(margin, margin + size) for size in sizes)
        ]
        smooth = apply_along_axes(inner, list(matrices))
        hu[tuple(map(slice, tile, tile + TILE_SIZE))] = np.clip(smooth, -1024, 3000, out=smooth)

    map_threads(
        fill_tile,
        zip(tiles, lumen.fluid.get_nearest_hu(grid.to_mm(tiles + TILE_SIZE / 2)), strict=True),
    )
    return Wall(Volume(hu, grid), np.array(sorted(surface), int).reshape(-1, 3))


def _find_tiles(mask: np.ndarray, coarse: Geometry, grid: Geometry) -> Iterator[tuple[int, ...]]:
    numbers = []
    for axis in range(3):
        first_mm = coarse.origin_zyx_mm[axis] - grid.origin_zyx_mm[axis]
        tile = (first_mm + np.arange(coarse.shape[axis]) * coarse.spacing_zyx_mm[axis]) // TILE_SIZE
        number, starts = np.unique(tile.astype(int), return_index=True)
        mask = np.stack([part.any(axis=axis) for part in np.split(mask, starts[1:], axis)], axis)
        numbers.append(number * TILE_SIZE)
    for index in np.argwhere(mask):
        yield tuple(int(numbers[axis][index[axis]]) for axis in range(3))


def _make_resampling_matrix(start: int, stop: int, spacing: float) -> tuple[int, np.ndarray]:
    """Return the first scan voxel read, and a matrix of cubic interpolation and light blur.

    Linear interpolation would leave a kink, and so a false curvature, at each thick slice.
    """
    radius_mm = 2 * spacing + 2 * BLUR_MM
    voxels = np.arange(
        np.ceil((start - radius_mm) / spacing), np.floor((stop - 1 + radius_mm) / spacing) + 1
    )
    blur = np.linspace(-2.5, 2.5, 21)
    offsets = np.arange(start, stop)[:, None, None] + blur * BLUR_MM - voxels[:, None] * spacing
    distance = np.abs(offsets) / spacing
    cubic = np.where(
        distance < 1,
        (1.5 * distance - 2.5) * distance**2 + 1,
        (distance < 2) * (((2.5 - 0.5 * distance) * distance - 4) * distance + 2),
    )
    weights = cubic @ np.exp(-(blur**2) / 2)
    return int(voxels[0]), (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
