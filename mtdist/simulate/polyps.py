"""Polyp shapes, and their true size and position on a wall."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike

from mtdist.colon.sampling import make_sphere_directions, sample_nearest
from mtdist.errors import InputError
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import solids
from mtdist.simulate.growth import Growth, Site, WallField, make_growth
from mtdist.simulate.solids import make_ellipsoid, make_frame, normalize_vectors

_KIND_PROBABILITIES = {
    "sessile": 0.55,
    "stalked": 0.18,
    "lobulated": 0.12,
    "flat": 0.11,
    "mass": 0.04,
}
KINDS = tuple(_KIND_PROBABILITIES)
_MORPHOLOGY_BY_KIND = {"stalked": "pedunculated", "lobulated": "sessile"}
TRUTH_COLUMNS = [
    *POSITION_COLUMNS,
    *("diameter_mm", "lesion_id", "kind", "submerged", "on_fold"),
    *("segment", "distance_mm", "morphology", "height_mm"),
]
MASS_MM = 27.0, 40.0
_DIRECTIONS = make_sphere_directions(400)[:200].astype(np.float32)


@dataclass(frozen=True)
class Polyp:
    """The parameters of a polyp that do not depend on the wall."""

    lesion_id: str
    kind: str
    diameter_mm: float  # the target for its protruding part
    min_diameter_mm: float  # the limit of shrinking in a crowded colon
    hu: float
    coat_mm: float  # the thickness of its contrast coat in a tagged scan
    seed: int  # of its shape


@dataclass(frozen=True)
class Lesion:
    """A polyp attached to a wall, with its measured size."""

    polyp: Polyp
    site: Site
    growth: Growth
    center: np.ndarray
    diameter_mm: float
    height_mm: float

    @property
    def spheres(self) -> np.ndarray:
        """Rows of x, y, z and radius that cover the head and any stalk."""
        along = np.outer([0, 0.6, 1], self.site.point - self.center)
        return np.column_stack([self.center + along, [0.55 * self.diameter_mm, 3, 3]])

    def compute_material(
        self, coat_hu: float, extra_hu: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute its fraction and HU in each voxel, with a patchy coat if `coat_hu` is not 0."""
        growth, geometry = self.growth, self.growth.geometry
        fraction = growth.compute_fraction()
        hu = self.polyp.hu + extra_hu + 5 * solids.make_texture(geometry, 5)
        if not (coat_hu and self.polyp.coat_mm):
            return fraction, hu
        patches = np.clip(0.8 + 0.5 * solids.make_texture(geometry, 7), 0, 1.2)
        coated = growth.compute_fraction(
            self.polyp.coat_mm * patches * np.clip(2 - growth.solid_distance, 0, 1)
        )
        return coated, coat_hu + (hu - coat_hu) * fraction / np.maximum(coated, 1e-6)

    def measure_fluid_fraction(self, volume: Volume) -> float:
        """Measure the fraction of the adjacent lumen that is fluid."""
        growth = self.growth
        shell = np.argwhere(growth.is_connected & (growth.solid_distance > 0) & (growth.wall < -1))
        index = volume.geometry.to_index(growth.geometry.to_mm(shell))
        return float(np.mean(sample_nearest(volume.hu, index) > -400)) if len(shell) else 0.0


def draw_polyps(
    rng: Generator, count: int, kinds: Sequence[str], diameters_mm: tuple[float, float]
) -> list[Polyp]:
    """Draw polyps with diameters skewed toward the lower bound. Masses use `MASS_MM`."""
    low, high = diameters_mm
    weights = np.array([_KIND_PROBABILITIES[kind] for kind in kinds])
    polyps = []
    for index in range(count):
        kind = kinds[rng.choice(len(kinds), p=weights / weights.sum())]
        skew = 2.0 if kind == "sessile" else 1.3
        diameter = low * (high / low) ** rng.random() ** skew
        # A 3% margin keeps the measured diameter within the range.
        diameter = float(np.clip(diameter, min(1.03 * low, high), max(high / 1.03, low)))
        polyps.append(
            Polyp(
                f"polyp-{index + 1}",
                kind,
                rng.uniform(*MASS_MM) if kind == "mass" else diameter,
                MASS_MM[0] if kind == "mass" else min(1.03 * low, high),
                rng.triangular(20, 45, 90),
                rng.uniform(0.3, 1.0) * (rng.random() < 0.3),
                int(rng.integers(2**32)),
            )
        )
    return polyps


def fit_polyp(polyp: Polyp, wall: WallField, site: Site, gravity: np.ndarray) -> Lesion | None:
    """Fit a polyp to `site` at its target diameter, or return None if it does not fit."""
    size, droop, growth = polyp.diameter_mm, 1.0, None
    for _ in range(6):
        rng = np.random.default_rng(polyp.seed)
        fillet = rng.choice([0.3, 0.8, 1.5, 2.2]) * min(size / 8, 1.2)
        flat_mm = rng.uniform(1.2, min(3, 0.3 * size + 0.4)) if polyp.kind == "flat" else 0
        if polyp.kind == "stalked":
            head, stalk = _draw_stalked(rng, size, site, gravity, droop)
            growth = make_growth(
                wall, site, np.concatenate([head, stalk]), min(fillet, 1.2), 0, growth
            )
        else:
            head = _draw_broad_based(rng, polyp.kind, size, site)
            growth = make_growth(wall, site, head, fillet, flat_mm, growth)
        if growth is None:
            return None
        solid = growth.solid_distance < 0
        if polyp.kind == "stalked":
            solid = solids.compute_distance(head, growth.geometry) < 0
        visible = solid & growth.is_connected & (growth.wall < 0)
        if polyp.kind == "stalked" and visible.sum() < 0.85 * solid.sum():
            droop -= 0.3  # the head would sink into the wall
            if droop < 0:
                return None
            continue
        points = growth.geometry.to_mm(np.argwhere(visible))
        if len(points) < 20:
            return None
        diameter = _measure_max_diameter(points) + 0.3 * growth.geometry.spacing_zyx_mm[0]
        if abs(diameter / polyp.diameter_mm - 1) > 0.03:
            size *= polyp.diameter_mm / diameter
            if not 0.6 < size / polyp.diameter_mm < 1.35:
                return None
            continue
        center = points[np.square(points - points.mean(0)).sum(1).argmin()]
        height_mm = float(-growth.wall[visible].min() + 0.15 * growth.geometry.spacing_zyx_mm[0])
        lesion = Lesion(polyp, site, growth, center, diameter, height_mm)
        return lesion if _has_clearance(lesion, wall, points) else None
    return None


def are_separated(spheres: ArrayLike, others: np.ndarray) -> bool:
    """Return whether two sets of spheres (x, y, z, radius) are over 4 mm apart."""
    spheres = np.atleast_2d(spheres)[:, None]
    distances = np.linalg.norm(spheres[..., :3] - others[:, :3], axis=2)
    return bool((distances > spheres[..., 3] + others[:, 3] + 4).all())


def fit_at_first_site(
    polyp: Polyp,
    sites: Iterable[tuple[WallField, Site]],
    occupied: np.ndarray,
    gravity: np.ndarray,
    is_valid: Callable[[Lesion], bool] = lambda _: True,
) -> Lesion:
    """Fit a polyp at the first usable site, shrinking it after every eight failures."""
    failure_count = 0
    for wall, site in sites:
        if not are_separated([*site.point, 0.45 * polyp.diameter_mm], occupied):
            continue
        lesion = fit_polyp(polyp, wall, site, gravity)
        if lesion is not None and are_separated(lesion.spheres, occupied) and is_valid(lesion):
            return lesion
        if (failure_count := failure_count + 1) % 8 == 0:
            polyp = replace(polyp, diameter_mm=max(0.85 * polyp.diameter_mm, polyp.min_diameter_mm))
    raise InputError(
        f"{polyp.lesion_id} of {polyp.diameter_mm:.0f} mm does not fit in the colon: "
        "reduce the number of polyps or `diameters_mm`"
    )


def make_truth_table(lesions: list[Lesion], fluid_fractions: list[float]) -> pd.DataFrame:
    """Make the truth table, with `segment` and `distance_mm` left empty."""
    table = pd.DataFrame(
        np.reshape([[*lesion.center, lesion.diameter_mm] for lesion in lesions], (-1, 4)).round(2),
        columns=TRUTH_COLUMNS[:4],
    )
    return table.assign(
        lesion_id=pd.Series([lesion.polyp.lesion_id for lesion in lesions], dtype=str),
        kind=pd.Series([lesion.polyp.kind for lesion in lesions], dtype=str),
        submerged=np.array(fluid_fractions) > 0.5,
        on_fold=np.array([lesion.site.on_fold for lesion in lesions], bool),
        segment=pd.Series([""] * len(lesions), dtype=str),
        distance_mm=np.nan,
        morphology=lambda table: table["kind"].replace(_MORPHOLOGY_BY_KIND),
        height_mm=np.round([lesion.height_mm for lesion in lesions], 2),
    )


def _measure_max_diameter(points: np.ndarray) -> float:
    offsets = (points - points.mean(0)).astype(np.float32)
    squared_distance = np.square(offsets).sum(1)
    return float(
        np.ptp(
            offsets[squared_distance >= 0.3 * squared_distance.max()] @ _DIRECTIONS.T, axis=0
        ).max()
    )


def _has_clearance(lesion: Lesion, wall: WallField, points: np.ndarray) -> bool:
    """Return whether lumen surrounds the lesion, so that it neither obstructs nor fills a pouch."""
    growth, normal = lesion.growth, lesion.site.normal
    surface_voxels = (
        growth.is_connected & (np.abs(growth.solid_distance - 0.5) < 0.5) & (growth.wall < -0.5)
    )
    exposed_mm2 = np.count_nonzero(surface_voxels) * growth.geometry.voxel_mm3
    if exposed_mm2 < (0.35 if lesion.polyp.kind == "flat" else 0.7) * lesion.diameter_mm**2:
        return False
    top = lesion.center + normal * ((points - lesion.center) @ normal).max()
    probe = top + normal * max(2.5, 0.2 * lesion.diameter_mm)
    geometry = solids.make_box_geometry(probe - 3, probe + 3, 0.75)
    return bool(wall(geometry)[4, 4, 4] < 0)


def _draw_noisy_ellipsoid(
    rng: Generator, center: np.ndarray, radii: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    size = 2 * radii.max()
    noise_mm = (
        min(size, 3 * radii.min()) * rng.choice([0.004, 0.015, 0.028, 0.04]) * rng.uniform(0.5, 1.2)
    )
    scale_mm = size * rng.uniform(0.45, 0.9)
    return make_ellipsoid(
        center, radii, axes, noise_mm=noise_mm, noise_scale_mm=scale_mm, phase=rng.uniform(0, 8)
    )


def _add_lobes(rng: Generator, body: np.ndarray, min_count: int, max_count: int) -> np.ndarray:
    """Add smaller ellipsoids to the luminal side of the ellipsoid `body`."""
    center, radii, axes = (body[name][0] for name in ("center", "radii", "axes"))
    count, lobes = rng.integers(min_count, max_count + 1), []
    for direction in normalize_vectors(rng.normal((0.45, 0, 0), (0.45, 1, 1), (count, 3))):
        radius = radii.mean() * rng.uniform(0.45, 0.75)
        lobe_center = center + (direction * (1.22 * radii - 0.8 * radius)) @ axes
        lobes.append(
            _draw_noisy_ellipsoid(rng, lobe_center, radius * rng.uniform(0.85, 1.1, 3), axes)
        )
    return np.concatenate([body, *lobes])


def _draw_broad_based(rng: Generator, kind: str, size: float, site: Site) -> np.ndarray:
    half_size = size / 2
    axes = make_frame(site.normal + rng.normal(0, 0.1, 3), rng.normal(size=3))
    aspect_ratio = 1 - 0.38 * rng.random() ** 1.5
    if kind == "flat":
        # Tall, so that the flat layer within it can follow a curved wall.
        return _draw_noisy_ellipsoid(
            rng, site.point, half_size * np.array([0.9, 1, aspect_ratio]), axes
        )
    if kind == "sessile":
        height = size * rng.triangular(0.35, 0.5, 0.95)
        # The shape ranges from a spherical cap through a half ellipsoid to a necked sphere.
        vertical_radius = max(min(height, half_size), height / 1.9) * rng.uniform(
            1, 1.45 if height < half_size else 1
        )
        vertical_radius = (
            min(vertical_radius, half_size * 1.2)
            if height < half_size
            else half_size * rng.uniform(height / size, 1.03)
        )
        buried_fraction = max(1 - height / vertical_radius, 0)
        lateral_radius = half_size / np.sqrt(1 - buried_fraction**2)
        center = site.point + site.normal * (height - vertical_radius)
        return _draw_noisy_ellipsoid(
            rng,
            center,
            np.array([vertical_radius, lateral_radius, lateral_radius * aspect_ratio]),
            axes,
        )
    vertical_radius = half_size * (
        rng.uniform(0.5, 0.7) if kind == "mass" else rng.uniform(0.6, 0.8)
    )
    center = site.point + site.normal * vertical_radius * rng.uniform(
        0.1, 0.4 if kind == "mass" else 0.7
    )
    body = _draw_noisy_ellipsoid(
        rng,
        center,
        np.array([vertical_radius, 0.8 * half_size, 0.8 * half_size * aspect_ratio]),
        axes,
    )
    return _add_lobes(rng, body, 5, 10) if kind == "mass" else _add_lobes(rng, body, 2, 6)


def _draw_stalked(
    rng: Generator, size: float, site: Site, gravity: np.ndarray, droop: float
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the head and stalk. The stalk bends with gravity, and the head may touch the wall."""
    half_size, normal = size / 2, site.normal
    length = rng.uniform(1.5, 4 + 0.8 * size)
    pull = gravity + rng.normal(0, 0.35, 3)
    sideways = pull - normal * (pull @ normal)
    slack = droop * min(length / 6, 1) * rng.uniform(0.4, 1.6)
    direction = normalize_vectors(normal * max(1 + slack * (pull @ normal), 0.1) + slack * sideways)
    center = site.point + direction * (length + half_size) * (0.7 + 0.3 * droop)
    center += normal * max(half_size * (1.35 - 0.4 * droop) - (center - site.point) @ normal, 0)
    radii = half_size * rng.permutation([1, rng.uniform(0.8, 1), rng.uniform(0.72, 1)])
    axes = make_frame(direction, rng.normal(size=3))
    if rng.random() < 0.25:
        head = _add_lobes(rng, _draw_noisy_ellipsoid(rng, center, 0.83 * radii, axes), 2, 5)
    else:
        head = _draw_noisy_ellipsoid(rng, center, radii, axes)
    knee = (site.point + center) / 2 + normal * 0.12 * length
    path = np.array([site.point - normal, knee, center])
    return head, solids.make_capsules(path, max(size * rng.uniform(0.11, 0.24), 1.1))
