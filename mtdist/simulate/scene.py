"""A simulated patient in one position: the shape and content of the bowel."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from mtdist.simulate import centerline, fluid, folds, mimics, solids
from mtdist.simulate.centerline import RING_MM, draw_smooth_noise, get_radial_direction
from mtdist.simulate.collapse import apply_radius_limit
from mtdist.simulate.full_colon import pose_full_colon
from mtdist.simulate.growth import Site
from mtdist.simulate.mimics import cast_ray_to_wall
from mtdist.simulate.patient import Patient, WallLocation, make_rng
from mtdist.simulate.polyps import Lesion, are_separated, fit_at_first_site
from mtdist.simulate.wall import Wall

POSITIONS = ("supine", "prone")


class Scene:
    """The posed bowel of a patient, with its wall, lesions, mimics and fluid."""

    def __init__(self, seed: int, patient: Patient, position: str) -> None:
        self.patient, position_index = patient, POSITIONS.index(position)
        self.gravity = np.array([0.0, 1.0 if position == "supine" else -1.0, 0.0])
        limit = None if patient.radius_limits is None else patient.radius_limits[position_index]
        pose_rng, neighbor_rng = (
            make_rng(seed, "pose", position_index),
            make_rng(seed, "neighbours", position_index),
        )
        body, min_radii, ileum = patient.body, patient.compute_min_radii(), None
        if patient.ileum is None:
            colon = centerline.pose_colon(pose_rng, patient.colon, body, min_radii, limit)
            neighbors = centerline.draw_neighbors(neighbor_rng, colon, body)
        else:
            colon, ileum = pose_full_colon(
                pose_rng, patient.colon, patient.ileum, body, min_radii, self.gravity[1]
            )
            neighbors = centerline.draw_neighbors(neighbor_rng, np.append(colon, ileum), body)
            if limit is not None:
                apply_radius_limit(colon, limit)
        if ileum is None or not patient.is_ileum_distended:
            organs = [colon, colon[:0], *neighbors]
        else:
            organs = [colon, ileum, *neighbors]
        self.rings = np.concatenate(organs)
        starts = np.cumsum([len(rings) for rings in organs])[:-1]
        self.colon, self.ileum, *self._neighbors = np.split(self.rings, starts)  # views
        all_folds = [patient.folds]
        for start, rings in zip(starts, organs[1:], strict=True):
            if len(rings):
                all_folds.append(folds.draw_circular_folds(neighbor_rng, start, len(rings)))
        pouches, self.painted_solids, self.mimics = mimics.draw_diverticula(
            make_rng(seed, "diverticula"), self.rings, len(colon), patient.diverticulum_count
        )
        posed_folds = folds.pose_folds(np.concatenate(all_folds), self.rings)
        indentations = mimics.draw_indentations(make_rng(seed, "dents", position_index), self.colon)
        self.wall = Wall(self.rings, posed_folds, pouches, indentations, patient.undulation_mm)

        if patient.valve_ring is not None:
            self._add_valve(make_rng(seed, "valve"), self.colon[patient.valve_ring], ileum)
            bottom_mm = -patient.body.cavity[2] - 20
            tube, tube_mimics = mimics.draw_rectal_tube(
                make_rng(seed, "tube"), self.colon, bottom_mm
            )
            self.painted_solids = np.concatenate([self.painted_solids, tube])
            self.mimics += tube_mimics
        self.lesions: list[Lesion] = []
        occupied = np.reshape([mimic.sphere for mimic in self.mimics], (-1, 4))
        for index, (polyp, location) in enumerate(patient.polyps):
            sites = self._iterate_sites(
                make_rng(seed, "sites", index), location, polyp.diameter_mm, occupied
            )
            self.lesions.append(fit_at_first_site(polyp, sites, occupied, self.gravity))
            occupied = np.vstack([occupied, self.lesions[-1].spheres])
        self._add_fluid(make_rng(seed, "fluid", position_index))
        self._add_residue(make_rng(seed, "residue", position_index))
        self._add_ileal_fluid(make_rng(seed, "ileal fluid", position_index))

    def locate_lesion(self, lesion: Lesion) -> int:
        """Find the index of the centerline point nearest to a lesion, within its own loop."""
        point = lesion.site.point + lesion.site.normal
        ring_index = self.wall.compute_with_ring_indices(
            solids.make_box_geometry(point, point, 1.0)
        )[1].item()
        nearby = np.arange(max(ring_index - 12, 0), min(ring_index + 13, len(self.colon)))
        distances = np.linalg.norm(self.colon["center"][nearby] - lesion.center, axis=1)
        return int(nearby[distances.argmin()])

    def _add_valve(self, rng: Generator, ring: np.ndarray, ileum: np.ndarray | None) -> None:
        """Add the ileocecal valve, with a channel through it if the ileum is distended."""
        direction = get_radial_direction(ring, rng.uniform(0, 2 * np.pi))
        if ileum is not None:
            direction = solids.normalize_vectors(ileum["center"][0] - ring["center"])
        lips = mimics.draw_valve(rng, self.wall, ring, direction, self.patient.body.fat_hu)
        self.mimics += lips
        if len(self.ileum):
            ends = np.array([ring["center"], self.ileum["center"][0]])
            channel = solids.make_capsules(ends, rng.uniform(2.5, 4.5))
            self.wall.add_pouches(channel)
            for growth in (mimic.growth for mimic in lips if mimic.growth):
                channel_distance = solids.compute_distance(channel, growth.geometry)
                np.maximum(growth.surface, -channel_distance, out=growth.surface)

    def _add_ileal_fluid(self, rng: Generator) -> None:
        ileum, gravity_y = self.ileum, self.gravity[1]
        ileum["fluid_hu"] = self.patient.fluid_hu or 15
        floor = gravity_y * ileum["center"][:, 1] + ileum["radius"]
        for index in np.flatnonzero(rng.random(len(ileum)) < 0.03):
            level = floor[index] - rng.uniform(2, 8)
            fluid.fill_pool(ileum, gravity_y, int(index), level, floor - 1.2 * ileum["radius"])

    def _iterate_sites(
        self, rng: Generator, location: WallLocation, diameter_mm: float, occupied: np.ndarray
    ) -> Iterator[tuple[Wall, Site]]:
        """Yield the polyp's own site, and then random sites at increasing distances from it."""
        last = len(self.colon) - 1
        for attempt in range(400):
            index = round(location.ring + rng.normal(0, 0.4 * attempt + 0.02 * attempt**2))
            index = last - abs(last - index % (2 * last))  # reflected at the ends
            ring = self.colon[index]
            direction = get_radial_direction(ring, location.angle + rng.normal(0, 0.25 * attempt))
            direction += ring["axes"][0] * location.slant
            if index in (0, last):  # the blind ends have a wall too
                direction += ring["axes"][0] * rng.uniform(0, 2) * (1 if index else -1)
            direction = solids.normalize_vectors(direction)
            estimate = ring["center"] + 0.9 * ring["radius"] * direction
            is_wide = ring["radius"] > 0.55 * diameter_mm + 3 - attempt / 40
            if (
                is_wide
                and are_separated([*estimate, 0], occupied)
                and (site := cast_ray_to_wall(self.wall, ring, direction))
            ):
                yield self.wall, site

    def _add_fluid(self, rng: Generator) -> None:
        patient, colon, gravity_y = self.patient, self.colon, self.gravity[1]
        count, min_levels = len(colon), np.full(len(colon), -np.inf)
        starts = rng.integers(0, count, count // 12)
        if patient.fluid_hu:
            colon["fluid_hu"] = np.clip(
                patient.fluid_hu * np.exp(0.12 * draw_smooth_noise(rng, count, 30)), 200, 1000
            )
            # Iodine mixes evenly. Barium is heterogeneous and sediments.
            barium = rng.choice([0.15, rng.random()])
            colon["sedimentation"], colon["heterogeneity"] = 0.015 * barium, 0.13 * barium
            colon["coat_mm"] = patient.coat_mm * np.clip(
                0.5 + draw_smooth_noise(rng, count, 15), 0, 1.3
            )
        else:
            colon["fluid_hu"] = rng.uniform(0, 25)
            # A polyp under untagged fluid is invisible, so the level stays below its center.
            for lesion in self.lesions:
                distance = np.linalg.norm(colon["center"] - lesion.center, axis=1)
                is_near = distance < 1.2 * colon["radius"] + lesion.diameter_mm
                level = gravity_y * lesion.center[1] + 0.15 * lesion.diameter_mm + 1
                min_levels[is_near] = np.maximum(min_levels[is_near], level)
        floor = gravity_y * colon["center"][:, 1] + colon["radius"]
        pools = []
        for lesion in self.lesions if patient.fluid_hu else []:
            # Submerge some dependent polyps fully or partly.
            ring = np.linalg.norm(colon["center"] - lesion.center, axis=1).argmin()
            level = gravity_y * lesion.center[1] - rng.uniform(0, lesion.diameter_mm + 10)
            if floor[ring] - level < 28 and rng.random() < 0.8:
                pools.append((ring, level))
        for start in starts:
            ring = max(start - 10, 0) + floor[max(start - 10, 0) : start + 11].argmax()
            pools.append((ring, floor[ring] - rng.uniform(2, 26)))
        volume = centerline.compute_volume_ml(colon["radius"])
        max_fraction = min(
            patient.max_fluid_fraction, max(1 - centerline.MIN_GAS_ML / volume, 0.03)
        )
        max_fraction = patient.max_fluid_fraction if patient.body.size == "tiny" else max_fraction
        for ring, level in pools:
            previous_levels = colon["level"].copy()
            fluid.fill_pool(colon, gravity_y, ring, level, min_levels)
            if fluid.estimate_fluid_fraction(colon, gravity_y) > max_fraction:
                colon["level"] = previous_levels
        for rings in self._neighbors:
            is_tagged = patient.fluid_hu and rng.random() < 0.7
            rings["fluid_hu"] = patient.fluid_hu * rng.uniform(0.5, 1.1) if is_tagged else 15
            is_stomach = patient.body.lung_mm and rings is self._neighbors[-1]
            rings["level"] = gravity_y * rings["center"][:, 1].mean() + rng.uniform(
                -5 if is_stomach else -25, 25
            )

    def _add_residue(self, rng: Generator) -> None:
        patient = self.patient
        polyps = np.reshape([lesion.spheres for lesion in self.lesions], (-1, 4))
        # Even without tagging, some stool is dense, from tablets or an earlier examination.
        tagged_probability = rng.uniform(0.6, 1) if patient.fluid_hu else rng.choice([0, 0.1, 0.4])
        for _ in range(rng.poisson(patient.residue_per_m * len(self.colon) * RING_MM / 1000)):
            kind = "tagged stool" if rng.random() < tagged_probability else "stool"
            kind = "mucus" if rng.random() < 0.35 else kind
            ring = self.colon[rng.integers(len(self.colon))]
            mimic = mimics.draw_residue(rng, self.wall, ring, self.gravity, kind)
            if mimic is not None and are_separated(mimic.sphere * (1, 1, 1, 1.6), polyps):
                self.mimics.append(mimic)
