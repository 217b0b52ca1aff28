"""The anatomy outside the bowel: body wall, lungs, organs, vessels, bones and the table."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.sampling import AIR_HU
from mtdist.imaging.volume import Geometry
from mtdist.simulate import solids
from mtdist.simulate.solids import (
    compute_partial_volume,
    make_capsules,
    make_ellipsoid,
    make_grid_array,
    sample_texture,
)

SIZES = ("tiny", "compact", "full")
_SQUARENESS = 2.6  # the exponent of the body's superelliptic outline
# Rows of z and y as fractions of the cavity, and the radius in mm: coccyx, sacral hollow,
# promontory, lumbar lordosis and thoracic spine.
_SPINE_PROFILE = np.array(
    [
        (-1, 0.85, 4),
        (-0.75, 1.03, 8),
        (-0.55, 0.95, 13),
        (-0.3, 0.55, 20),
        (0, 0.58, 20),
        (1, 0.85, 16),
    ]
)


@dataclass(frozen=True)
class Body:
    """A trunk and its abdominal cavity, both centered on the origin."""

    size: str
    outline: np.ndarray  # half the width and half the depth
    cavity: np.ndarray  # half the width, depth and height
    fat_mm: float
    muscle_mm: float
    fat_hu: float
    lung_mm: float  # the extent of the scan above the cavity, into the lungs

    def locate_spine(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the y coordinate and the radius of the spine at each `z`, in mm."""
        if self.size != "full":
            return np.full(len(z), self.cavity[1] - 0.4 * 13), np.full(len(z), 13.0)
        levels, y, radius = _SPINE_PROFILE.T
        level = z / self.cavity[2]
        return np.interp(level, levels, y) * self.cavity[1], np.interp(level, levels, radius)

    def clamp_to_cavity(self, points: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Move the centers of spheres into the cavity and out of the spine."""
        points = points.copy()
        if self.size != "tiny":
            y, radius = self.locate_spine(points[:, 2])
            spine_offset = np.sqrt(np.maximum((radius + radii + 4) ** 2 - points[:, 0] ** 2, 0))
            points[:, 1] = np.minimum(points[:, 1], y - spine_offset)
        clearance = np.maximum(self.cavity - 1.1 * radii[:, None], 1)
        level = (np.abs(points[:, :2] / clearance[:, :2]) ** _SQUARENESS).sum(1) ** (
            1 / _SQUARENESS
        )
        points[:, :2] /= np.maximum(level, 1)[:, None]
        points[:, 2] = np.clip(points[:, 2], -clearance[:, 2], clearance[:, 2])
        return points


def draw_body(rng: Generator, size: str) -> Body:
    """Draw the dimensions and fat attenuation of a trunk of the given `size`."""
    cavity, fat, muscle, lung = {
        "tiny": ((52, 32, 27), (3, 4), (3, 4), 0),
        "compact": ((100, 66, 58), (4, 11), (5, 8), rng.choice([0, 0, 28])),
        "full": ((142, 96, 185), (8, 35), (8, 14), 60),
    }[size]
    half_size = np.array(cavity) * (1 if size == "tiny" else rng.uniform(0.95, 1.06, 3))
    fat_mm, muscle_mm = rng.uniform(*fat), rng.uniform(*muscle)
    outline = half_size[:2] + fat_mm + muscle_mm
    return Body(size, outline, half_size, fat_mm, muscle_mm, rng.uniform(-120, -75), float(lung))


class BodyRenderer:
    """Renders a body on the table. `gravity` is the sign of gravity along y."""

    def __init__(self, rng: Generator, body: Body, geometry: Geometry, gravity: float) -> None:
        self._body = body
        grid = make_grid_array(geometry)
        x, y = (grid[0, axis] + grid[1, axis] * np.arange(grid[2, axis]) for axis in (0, 1))
        y = y[:, None]
        u, v = np.abs(x / body.outline[0]) + 1e-6, np.abs(y / body.outline[1]) + 1e-6
        level = (u**_SQUARENESS + v**_SQUARENESS) ** (1 / _SQUARENESS)
        slope = np.hypot(
            (u / level) ** (_SQUARENESS - 1) / body.outline[0],
            (v / level) ** (_SQUARENESS - 1) / body.outline[1],
        )
        table_distance = gravity * y - body.outline[1] - 3.5 + (x / body.outline[0]) ** 2
        table = AIR_HU + rng.uniform(900, 1400) * np.clip(1.7 - np.abs(table_distance), 0, 1)
        # The diaphragm is a dome, so each lung extends lowest posteriorly and laterally.
        dome = ((np.abs(x) / body.cavity[0] - 0.4) / 0.6) ** 2 + (y / body.cavity[1] + 0.2) ** 2
        floor = body.cavity[2] + body.lung_mm * (rng.uniform(0.4, 0.8) - 0.8 * dome)
        floor += 8 * np.maximum(0.25 * body.cavity[0] - np.abs(x), 0) + 1e3 * (not body.lung_mm)
        self._maps = np.array([(1 - level) / slope, table, floor], np.float32)
        self._lung_hu = rng.uniform(-900, -760)
        self._organs = np.concatenate([*_draw_organs(rng, body), *_draw_vessels(rng, body)])
        self._over_lungs = np.concatenate([*_draw_bones(rng, body), *_draw_lung_vessels(rng, body)])

    def render_slices(self, geometry: Geometry) -> np.ndarray:
        """Render the HU of a range of slices of the geometry passed to the constructor."""
        body = self._body
        hu = np.full(geometry.shape, body.fat_hu, np.float32)
        solids.paint_solids(hu, geometry, self._organs)
        layers = body.fat_mm, body.muscle_mm, body.fat_hu, self._lung_hu
        _render_body_wall(hu, make_grid_array(geometry), self._maps, *layers)
        solids.paint_solids(hu, geometry, self._over_lungs)
        return hu


def _draw_organs(rng: Generator, body: Body) -> list[np.ndarray]:
    # Center and radii, as fractions of the cavity.
    layouts = [
        ((-0.55, 0.0, 0.95), (0.55, 0.85, 0.42)),  # liver
        ((0.7, 0.45, 0.9), (0.25, 0.4, 0.28)),  # spleen
        ((-0.52, 0.62, 0.35), (0.2, 0.27, 0.3)),  # kidneys
        ((0.52, 0.62, 0.42), (0.2, 0.27, 0.3)),
        ((-0.28, 0.75, -0.4), (0.12, 0.2, 0.8)),  # psoas muscles
        ((0.28, 0.75, -0.4), (0.12, 0.2, 0.8)),
        ((0.0, -0.45, -0.9), (0.3, 0.4, 0.2)),  # bladder
        ((0.08, 0.45, 0.3), (0.075, 0.11, 1.2)),  # aorta
    ]
    enhancement = rng.choice([0, 0, 0, 70])  # intravenous contrast
    return [
        make_ellipsoid(
            (center + rng.normal(0, 0.04, 3)) * body.cavity,
            radii * rng.uniform(0.8, 1.15, 3) * body.cavity,
            hu=rng.uniform(25, 60) + enhancement * rng.random(),
        )
        for center, radii in layouts
    ]


def _draw_random_walk(rng: Generator, start: np.ndarray, steps: int, step_mm: float) -> np.ndarray:
    heading = solids.normalize_vectors(rng.normal(size=3)) + np.cumsum(
        rng.normal(0, 0.3, (steps, 3)), 0
    )
    return start + np.cumsum(solids.normalize_vectors(heading) * step_mm, 0)


def _draw_vessels(rng: Generator, body: Body) -> list[np.ndarray]:
    """Draw mesenteric vessels and loops of empty small bowel."""
    count = int(body.cavity.prod() / 9000 * rng.uniform(0.6, 1.4))
    radii = [*rng.uniform(0.6, 2.2, count), *rng.uniform(5, 10, count // 5)]
    return [
        make_capsules(
            _draw_random_walk(rng, rng.uniform(-1, 1, 3) * body.cavity, 8, 9),
            radius,
            rng.uniform(10, 60),
        )
        for radius in radii
    ]


def _draw_lung_vessels(rng: Generator, body: Body) -> list[np.ndarray]:
    vessels = [np.empty(0, solids.SOLID)]
    for radius in rng.uniform(0.5, 2, int(body.lung_mm * 1.5)):
        start = rng.uniform(-1, 1, 3) * body.cavity
        start[2] = body.cavity[2] + rng.uniform(0.2, 1) * body.lung_mm
        path = _draw_random_walk(rng, start, 5, 7)
        path[:, :2] = body.clamp_to_cavity(path, np.full(5, 4.0))[:, :2]
        vessels.append(make_capsules(path, radius, 30))
    return vessels


def _draw_bones(rng: Generator, body: Body) -> list[np.ndarray]:
    if body.size == "tiny":
        return []
    width, depth, height = body.cavity
    step = 19 if body.size == "full" else 13
    cortex_hu, marrow_hu = rng.uniform(500, 1100), rng.uniform(110, 280)
    shapes = []
    levels = np.arange(-height, height + body.lung_mm + step, 1.7 * step)
    angles = np.linspace(0.25, 1.9, 9)
    contour = np.column_stack([np.sin(angles), np.cos(angles)])
    contour /= ((np.abs(contour) ** _SQUARENESS).sum(1) ** (1 / _SQUARENESS))[:, None]
    contour *= np.array([width, depth]) + body.muscle_mm / 2
    for z, y, radius in zip(levels, *body.locate_spine(levels), strict=True):
        shapes.append(
            make_ellipsoid((0, y, z), (0.9 * radius, 0.9 * radius, 0.75 * step), half_length=2)
        )
        for side in (-1, 1):
            if z > 0.45 * height:
                rib = np.column_stack([contour * (side, 1), z - 1.5 * step * angles])
                shapes.append(make_capsules(rib, 0.45 * body.muscle_mm))
    for side in (-1, 1):
        for (x, y_wing), (x_next, y_next) in zip(contour[1:6], contour[2:7], strict=True):
            along = np.array([side * (x_next - x), y_next - y_wing, 0])
            radii = 1.5 * np.linalg.norm(along), 0.3 * height, 0.6 * body.muscle_mm
            axes = solids.make_frame(along, (0, 0, 1))
            middle = np.array([side * x, y_wing, -0.75 * height]) + along / 2
            shapes.append(make_ellipsoid(middle, radii, axes))
    cortex = np.concatenate(shapes)
    marrow = cortex.copy()
    cortex["hu"], marrow["hu"] = cortex_hu, marrow_hu
    marrow["radii"] -= 1.4
    return [cortex, marrow]


@jit(fastmath=FAST_MATH)
def _render_body_wall(
    hu: np.ndarray,
    grid: np.ndarray,
    maps: np.ndarray,
    fat_mm: float,
    muscle_mm: float,
    fat_hu: float,
    lung_hu: float,
) -> None:
    """Render lungs, muscle, fat, skin and the exterior into `hu`, in that order."""
    width = grid[1, 0]
    for k in range(hu.shape[0]):
        z = grid[0, 2] + k * grid[1, 2]
        for j in range(hu.shape[1]):
            y = grid[0, 1] + j * grid[1, 1]
            for i in range(hu.shape[2]):
                depth, value = maps[0, j, i], np.float64(hu[k, j, i])
                if depth < -width:
                    hu[k, j, i] = maps[1, j, i]
                    continue
                if z > maps[2, j, i] - 6:
                    diaphragm = compute_partial_volume(maps[2, j, i] - 4 - z, 2.0)
                    value += diaphragm * (45 - value)
                    lung = lung_hu + 25 * sample_texture(i * width / 4, y / 4, z / 4)
                    value += compute_partial_volume(maps[2, j, i] - z, 2.0) * (lung - value)
                if depth < fat_mm + muscle_mm + width:
                    value += compute_partial_volume(depth - fat_mm - muscle_mm, width) * (
                        50 - value
                    )
                    value += compute_partial_volume(depth - fat_mm, width) * (fat_hu - value)
                    value += compute_partial_volume(depth - 1.5, width) * (20 - value)
                    value += compute_partial_volume(depth, width) * (AIR_HU - value)
                hu[k, j, i] = value
