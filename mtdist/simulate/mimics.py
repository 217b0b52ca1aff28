"""Structures that mimic polyps: stool, mucus, the valve, the rectal tube and diverticula."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from mtdist.colon.sampling import AIR_HU, interpolate_points
from mtdist.simulate import solids
from mtdist.simulate.centerline import RING_MM, compute_ring_angle, get_radial_direction
from mtdist.simulate.growth import Growth, Site, WallField, find_nearest_site, make_growth
from mtdist.simulate.solids import make_capsules, make_ellipsoid, make_frame, normalize_vectors


@dataclass(frozen=True)
class Mimic:
    """A structure that resembles a polyp."""

    kind: str
    center: np.ndarray
    diameter_mm: float
    growth: Growth | None = None  # None if it is painted or is part of the wall
    hu: float | np.ndarray = 0.0

    @property
    def sphere(self) -> np.ndarray:
        """The bounding sphere, as x, y, z and radius."""
        return np.append(self.center, self.diameter_mm / 2)


def cast_ray_to_wall(wall: WallField, ring: np.ndarray, direction: np.ndarray) -> Site | None:
    """Find the site where a ray from a ring's center first hits the wall."""
    steps = np.arange(0, 1.35 * max(float(ring["radius"]), 0) + 2, 0.5)
    ray = ring["center"] + steps[:, None] * direction
    geometry = solids.make_box_geometry(ray.min(0) - 1, ray.max(0) + 1, 1.0)
    outside = interpolate_points(wall(geometry), geometry.to_index(ray)) > -0.5
    return (
        find_nearest_site(wall, ray[outside.argmax()]) if outside.any() and not outside[0] else None
    )


def draw_valve(
    rng: Generator, wall: WallField, ring: np.ndarray, direction: np.ndarray, fat_hu: float
) -> list[Mimic]:
    """Draw the ileocecal valve in `direction` from `ring`: two fatty lips around a slit."""
    site = cast_ray_to_wall(wall, ring, direction)
    if site is None:
        return []
    axes = make_frame(site.normal, ring["axes"][0] + rng.normal(0, 0.15, 3))
    height, thickness = rng.uniform(7, 13), rng.uniform(4, 6.5)
    length = thickness * rng.uniform(1.7, 3.2)
    lips = [
        make_ellipsoid(
            site.point + side * 0.65 * thickness * axes[1],
            np.array([height, thickness, length]) * rng.uniform(0.85, 1.1, 3),
            axes,
            noise_mm=0.35,
            noise_scale_mm=9,
            phase=rng.uniform(0, 8),
        )
        for side in (-1, 1)
    ]
    if (growth := make_growth(wall, site, np.concatenate(lips), rng.uniform(1, 3))) is None:
        return []
    orifice = site.point + axes[0] * height
    slit = make_ellipsoid(
        orifice, (rng.uniform(0.3, 0.9) * height, rng.uniform(0.4, 1.5), 0.45 * length), axes
    )
    np.maximum(growth.surface, -solids.compute_distance(slit, growth.geometry), out=growth.surface)
    fat = np.clip(-growth.surface - rng.uniform(1.2, 2.2), 0, 1) * rng.uniform(0.35, 1)
    fat *= np.clip(0.8 + 0.3 * solids.make_texture(growth.geometry, 5), 0, 1)
    center = site.point + axes[0] * height / 2
    return [Mimic("valve", center, 2 * length, growth, 35 + fat * (fat_hu - 35))]


def draw_residue(
    rng: Generator, wall: WallField, ring: np.ndarray, gravity: np.ndarray, kind: str
) -> Mimic | None:
    """Draw "stool" or "tagged stool", usually on the dependent wall, or a speck of "mucus"."""
    is_adherent = kind == "mucus" or rng.random() < 0.2
    angle = (
        rng.uniform(0, 2 * np.pi)
        if is_adherent
        else compute_ring_angle(ring, gravity) + rng.normal(0, 0.45)
    )
    if (
        ring["radius"] < 6
        or (site := cast_ray_to_wall(wall, ring, get_radial_direction(ring, angle))) is None
    ):
        return None
    size = rng.uniform(1.5, 3.8) if kind == "mucus" else 4 * 4.5 ** rng.random() ** 1.6
    size = min(size, 0.9 * ring["radius"])
    if (depth_mm := site.point @ gravity - ring["level"]) > 0 and rng.random() < 0.35:
        fluid_surface = site.point - gravity * min(depth_mm, 1.6 * ring["radius"])
        site = Site(fluid_surface, -gravity, False)
    fragments = [
        make_ellipsoid(
            site.point + size * (site.normal * rng.uniform(0, 0.3) + rng.normal(0, 0.17, 3)),
            size * rng.uniform(0.18, 0.48, 3),
            make_frame(rng.normal(size=3)),
            noise_mm=size * rng.uniform(0.03, 0.07),
            noise_scale_mm=size * rng.uniform(0.3, 0.6),
            phase=rng.uniform(0, 8),
        )
        for _ in range(rng.integers(1, 3) if kind == "mucus" else rng.integers(2, 6))
    ]
    if kind == "tagged stool" and rng.random() < 0.3:  # a pellet with the shape of a polyp
        center = site.point + site.normal * size * rng.uniform(0, 0.4)
        fragments = [make_ellipsoid(center, size * rng.uniform(0.38, 0.5, 3), noise_mm=0.01 * size)]
    if kind == "mucus" and rng.random() < 0.25:  # a strand
        path = site.point + np.cumsum(rng.normal(0.8 * site.normal, 2.5, (4, 3)), 0)
        fragments.append(make_capsules(np.vstack([site.point, path]), rng.uniform(0.5, 1.0)))
    if (
        growth := make_growth(wall, site, np.concatenate(fragments), rng.uniform(0.3, 1.2))
    ) is None:
        return None
    grain = solids.make_texture(growth.geometry, rng.uniform(1.8, 3.5))
    if kind == "tagged stool":
        # Barium tags stool and iodine tags fluid, so one may be far brighter than the other.
        level = 170 * 10 ** rng.random() ** 1.4
        level = rng.choice([level, max(level, ring["fluid_hu"] * rng.uniform(0.55, 1.3))])
        hu = level * (1 + rng.uniform(0.03, 0.3) * grain)
    else:
        hu = rng.uniform(-60, 50) + rng.uniform(25, 70) * grain
    if kind != "mucus":
        bubbles = rng.uniform(0.9, 3.5) if kind == "tagged stool" else rng.uniform(0.5, 1.6)
        bubbles -= 1.2 * (rng.random() < 0.15)  # froth
        hu += np.clip(2 * (-grain - bubbles), 0, 1) * (AIR_HU - hu)
    return Mimic(kind, site.point + 0.2 * size * site.normal, size, growth, hu)


def draw_rectal_tube(
    rng: Generator, rings: np.ndarray, bottom_mm: float
) -> tuple[np.ndarray, list[Mimic]]:
    """Draw the solids and mimics of a hollow tube with side holes and an optional balloon."""
    radius, tip_ring = rng.uniform(2.8, 5), rings[int(rng.uniform(15, 70) / RING_MM)]
    start, offset = rings[0]["center"], get_radial_direction(tip_ring, rng.uniform(0, 2 * np.pi))
    tip = (
        tip_ring["center"]
        + offset * max(0.9 * tip_ring["radius"] - radius, 0) * rng.random() ** 0.5
    )
    entry = np.array([start[0], start[1] + 4, bottom_mm - 10])
    t = np.linspace(0, 1, 12)[:, None]
    path = (1 - t) ** 2 * entry + 2 * t * (1 - t) * start + t**2 * tip
    tube_hu = rng.choice([rng.uniform(60, 200), rng.uniform(200, 700)])
    parts, mimics = [], [Mimic("tube", point, 2 * radius) for point in path[:5:-1]]
    if rng.random() < 0.5:
        size = rng.uniform(0.55, 0.8) * max(rings[0]["radius"], 8)
        balloon_center = path[np.linalg.norm(path[:9] - start, axis=1).argmin()]
        inside = AIR_HU if rng.random() < 0.7 else 5
        parts += [
            make_ellipsoid(balloon_center, size, hu=60),
            make_ellipsoid(balloon_center, size - rng.uniform(0.3, 0.7), hu=inside),
        ]
        mimics.append(Mimic("balloon", balloon_center, 2 * size))
    along, bore = normalize_vectors(tip - path[-2]), radius - rng.uniform(1.0, 1.7)
    hollow = path.copy()
    hollow[-1] += along * rng.choice([-1.5, 0, 2.5])  # a thick tip, a thin one, or an open end
    parts += [make_capsules(path, radius, tube_hu), make_capsules(hollow, bore, AIR_HU)]
    if rng.random() < 0.4:  # a solid, radio-opaque tip
        cap = make_ellipsoid(tip, radius * rng.uniform(1, 1.3), hu=rng.uniform(400, 3000))
        parts.append(cap)
    for offset_mm in (7, 15):
        side = make_frame(along, rng.normal(size=3))[1]
        hole = tip - offset_mm * along + np.outer([0, radius - 0.5 * bore], side)
        parts.append(make_capsules(hole, 0.75 * bore, AIR_HU))
    return np.concatenate(parts), mimics


def draw_diverticula(
    rng: Generator, rings: np.ndarray, colon_ring_count: int, count: int
) -> tuple[np.ndarray, np.ndarray, list[Mimic]]:
    """Draw pouches to add to the lumen, solids for the impacted ones, and their mimics."""
    pouches, impacted, mimics = [np.empty(0, solids.SOLID)], [np.empty(0, solids.SOLID)], []
    for _ in range(count):
        ring = rings[int(colon_ring_count * rng.triangular(0.08, 0.2, 0.9))]
        angle, radius, neck = (
            rng.uniform(0, 2 * np.pi),
            rng.uniform(1.8, 3.8),
            rng.uniform(0.4, 0.8),
        )
        is_impacted, hu = rng.random() < 0.25, rng.uniform(90, 400)
        direction = get_radial_direction(ring, angle)
        shape = 1 + ring["ovality"] * np.cos(2 * angle) - ring["triangularity"] * np.cos(3 * angle)
        orifice = ring["center"] + direction * ring["radius"] * shape
        center = orifice + direction * (0.8 * radius + 0.7)
        others = rings[np.abs(rings["distance_mm"] - ring["distance_mm"]) > 2 * ring["radius"]]
        clearance = np.linalg.norm(others["center"] - center, axis=1) - 1.2 * others["radius"]
        if ring["radius"] < 6 or (clearance < radius + 3).any():
            continue
        pouches += [
            make_ellipsoid(center, radius),
            make_capsules(np.array([orifice - 3 * direction, center]), neck * radius),
        ]
        if is_impacted:
            impacted.append(make_ellipsoid(center - direction, radius + 0.7, hu=hu))
        mimics.append(Mimic("diverticulum", center, 2 * radius))
    return np.concatenate(pouches), np.concatenate(impacted), mimics


def draw_indentations(rng: Generator, rings: np.ndarray) -> np.ndarray:
    """Draw solids that indent the colon from outside, as vessels, bones and other bowel do."""
    shapes = [np.empty(0, solids.SOLID)]
    for ring in rng.choice(rings, rng.poisson(len(rings) / 70)):
        direction, radius = (
            get_radial_direction(ring, rng.uniform(0, 2 * np.pi)),
            rng.uniform(6, 22),
        )
        depth = min(rng.uniform(0.12, 0.3) * ring["radius"], 0.4 * radius)
        axes = make_frame(np.cross(direction, rng.normal(size=3)))
        center = ring["center"] + direction * (ring["radius"] + radius - depth)
        others = rings[np.abs(rings["distance_mm"] - ring["distance_mm"]) > 2 * ring["radius"]]
        if (
            np.linalg.norm(others["center"] - center, axis=1) > 0.7 * others["radius"] + radius
        ).all():
            shapes.append(make_ellipsoid(center, radius, axes, half_length=rng.uniform(3, 14)))
    return np.concatenate(shapes)
