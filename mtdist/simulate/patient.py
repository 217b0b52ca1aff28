"""The properties of a simulated patient that are the same in both positions."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from mtdist.simulate import centerline
from mtdist.simulate.body import Body, draw_body
from mtdist.simulate.centerline import RING_MM
from mtdist.simulate.collapse import Collapses, draw_radius_limits, draw_screening_radius_limits
from mtdist.simulate.folds import draw_folds
from mtdist.simulate.full_colon import CECUM, draw_full_colon
from mtdist.simulate.polyps import KINDS, Polyp, are_separated, draw_polyps


def make_rng(seed: int, name: str, *indices: int) -> Generator:
    """Make the generator of one named stream, so that fixing an option changes no other stream.

    The names seed the generators: changing one changes every phantom.
    """
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *indices])


@dataclass(frozen=True)
class WallLocation:
    """A location on the colon's wall, as a ring index and an angle around that ring."""

    ring: int
    angle: float
    slant: float = 0  # the ray's tilt along the bowel, to reach the side of a fold


@dataclass(frozen=True)
class Patient:
    """The anatomy, bowel preparation and polyps of a simulated patient."""

    body: Body
    colon: np.ndarray  # rings
    folds: np.ndarray
    undulation_mm: float
    wall_hu: float
    valve_ring: int | None
    diverticulum_count: int
    fluid_hu: float  # 0 without oral contrast
    max_fluid_fraction: float
    residue_per_m: float
    coat_mm: float
    polyps: list[tuple[Polyp, WallLocation]]
    radius_limits: np.ndarray | None
    ileum: np.ndarray | None  # rings; in full-size phantoms only
    is_ileum_distended: bool

    def compute_min_radii(self) -> np.ndarray:
        """Compute the radius that each ring needs for the polyps, the tube and the valve."""
        requirements = [
            (0.65 * polyp.diameter_mm + 5, location.ring) for polyp, location in self.polyps
        ]
        if self.valve_ring is not None:
            requirements += [(17, self.valve_ring), (14, 6)]
        min_radii = np.full(len(self.colon), -5.0)
        for radius, ring in requirements:
            distance = np.abs(np.arange(len(min_radii)) - ring) * RING_MM
            min_radii = np.maximum(
                min_radii, min(radius, 30) - 0.4 * np.maximum(distance - radius, 0)
            )
        return min_radii


def draw_patient(
    seed: int,
    size: str,
    tagged: bool | None,
    count: int | None,
    kinds: Sequence[str] | None,
    diameters_mm: tuple[float, float] | None,
    collapses: Collapses,
    ileum: bool | None,
) -> Patient:
    """Draw a patient from `seed`. The parameters are those of `phantom`."""
    is_tiny = size == "tiny"
    rng = make_rng(seed, "anatomy")
    body = draw_body(rng, size)
    if size == "full":
        colon, ileum_rings = draw_full_colon(rng, body)
    else:
        colon, ileum_rings = centerline.draw_colon(rng, body), None
    if ileum is None:
        ileum = size == "full" and make_rng(seed, "ileum").random() < 0.4
    folds = draw_folds(rng, colon)
    undulation_mm, wall_hu = rng.uniform(0.15, 0.6), rng.uniform(-25, 55)
    valve_ring = None if is_tiny else len(colon) - int(rng.uniform(25, 50) / RING_MM)
    if size == "full":
        valve_ring = int(np.searchsorted(colon["segment"], CECUM))
    elif size == "compact":
        colon["segment"][valve_ring:] = CECUM
    limits = None
    if collapses is not None:
        limits = draw_radius_limits(make_rng(seed, "collapses"), colon["distance_mm"], collapses)
    elif size == "full":
        limits = draw_screening_radius_limits(make_rng(seed, "collapses"), colon["distance_mm"])
    diverticulum_count = int(rng.choice([0, 0, 0.02, 0.08]) * len(colon))

    rng = make_rng(seed, "preparation")
    is_tagged_by_default, fluid_hu = (
        rng.random() < 0.55 and not is_tiny,
        200 * 5 ** rng.uniform(0.05, 1),
    )
    tagged = is_tagged_by_default if tagged is None else tagged
    max_fluid_fraction = rng.uniform(0.03, 0.3) if tagged else rng.uniform(0, 0.12)
    residue_per_m = rng.choice([6, 16, 30, 50]) * rng.uniform(0.7, 1.3)
    coat_mm = rng.uniform(0.2, 0.8) * (rng.random() < 0.5) * tagged

    rng = make_rng(seed, "polyps")
    default_count = {"tiny": 3, "compact": rng.poisson(4), "full": rng.poisson(3)}[size]
    if kinds is None:
        kinds = [kind for kind in KINDS if kind != "mass" or not (is_tiny or diameters_mm)]
    diameters_mm = diameters_mm or ((6, 14) if is_tiny else (5, 25))
    polyps = draw_polyps(rng, default_count if count is None else count, kinds, diameters_mm)
    locations = _draw_locations(rng, polyps, colon, folds, tagged, limits)
    return Patient(
        body=body,
        colon=colon,
        folds=folds,
        undulation_mm=undulation_mm,
        wall_hu=wall_hu,
        valve_ring=valve_ring,
        diverticulum_count=diverticulum_count,
        fluid_hu=fluid_hu if tagged else 0.0,
        max_fluid_fraction=max_fluid_fraction,
        residue_per_m=residue_per_m,
        coat_mm=coat_mm,
        polyps=list(zip(polyps, locations, strict=True)),
        radius_limits=limits,
        ileum=ileum_rings,
        is_ileum_distended=ileum,
    )


def _draw_locations(
    rng: Generator,
    polyps: list[Polyp],
    colon: np.ndarray,
    folds: np.ndarray,
    tagged: bool,
    radius_limits: np.ndarray | None,
) -> list[WallLocation]:
    """Draw separate locations outside the collapses, so that few move in only one position."""
    max_radii = np.full(len(colon), np.inf) if radius_limits is None else radius_limits.min(0)
    locations, occupied = [], np.empty((0, 4))
    for polyp in polyps:
        radius_mm = polyp.diameter_mm * (1.2 if polyp.kind == "stalked" else 0.6) + 1
        for _ in range(30):
            location = _draw_location(rng, polyp, colon, folds, tagged)
            ring = colon[location.ring]
            point = ring["center"] + 0.8 * ring["radius"] * centerline.get_radial_direction(
                ring, location.angle
            )
            sphere = np.append(point, radius_mm)
            if max_radii[location.ring] >= 1.3 * polyp.diameter_mm + 10 and are_separated(
                sphere, occupied
            ):
                break
        locations.append(location)
        occupied = np.vstack([occupied, sphere])
    return locations


def _draw_location(
    rng: Generator, polyp: Polyp, colon: np.ndarray, folds: np.ndarray, tagged: bool
) -> WallLocation:
    clearance = np.clip(colon["radius"] - 0.65 * polyp.diameter_mm - 3, 0.01, 4)
    ring, angle, choice = (
        rng.choice(len(colon), p=clearance / clearance.sum()),
        rng.uniform(0, 7),
        rng.random(),
    )
    if choice < 0.3:
        fold = folds[np.abs(folds["ring"] - ring).argmin()]
        return WallLocation(int(fold["ring"]), fold["angle"] + fold["half_arc"] * (angle / 7 - 0.5))
    if tagged and choice < 0.6:  # on the dependent wall of one position
        floor = np.array([0, 1 if choice < 0.45 else -1, 0])
        return WallLocation(
            int(ring), centerline.compute_ring_angle(colon[ring], floor) + 0.2 * (angle - 3.5)
        )
    return WallLocation(int(ring), angle * 2 * np.pi / 7, rng.normal(0, 0.6))
