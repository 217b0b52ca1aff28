"""From a volume to its polyp candidates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from mtdist.colon.caps import CURVEDNESS, NORMAL, POSITION, SCALES, cluster_caps, find_cap_points
from mtdist.colon.coarse import dilate_mask
from mtdist.colon.features import FEATURES, compute_features
from mtdist.colon.lesions import RAYS, Lesions, fit_outlines
from mtdist.colon.lumen import Lumen, find_lumen
from mtdist.colon.overrides import validate_positions
from mtdist.colon.sampling import UNMEASURED_BELOW_HU, interpolate_points, sample_nearest
from mtdist.colon.wall import Wall, resample_wall
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS, Problem

MIN_DIAMETER_MM = 3.5
EDGE_MARGIN_MM = 2.5
BROAD_RADIUS_MM = 7.0


@dataclass(frozen=True, repr=False)
class Detection:
    """The result of searching one scan.

    Attributes
    ----------
    candidates : DataFrame
        One row per candidate: position, diameter, wall normal, `fluid_hu` and `FEATURES`.
    lumen : Volume
        1 in the lumen, on a grid of about 2 mm.
    problems : list of Problem
        Messages with a reason `code`. Any problem makes the scan incomplete.
    notes : list of str
        Remarks that do not.
    """

    candidates: pd.DataFrame
    lumen: Volume
    problems: list[Problem]
    notes: list[str]

    def __repr__(self) -> str:
        codes = [str(problem.code) for problem in self.problems]
        return f"Detection({len(self.candidates)} candidates, problems={codes})"


def detect(
    volume: Volume, mask: Volume | None = None, positions_mm: np.ndarray | None = None
) -> Detection:
    """Validate a scan, and find and measure its polyp candidates.

    Parameters
    ----------
    volume : Volume
        The CT scan.
    mask : Volume, optional
        Nonzero in the lumen, on any grid. It replaces the segmentation.
    positions_mm : ndarray of shape (n, 3), optional
        LPS positions that replace the search for candidates. Each is measured where it is.

    Returns
    -------
    Detection
        The candidates, the lumen and the scan's problems.

    Raises
    ------
    InputError
        If `mask` or `positions_mm` does not fit the scan.

    Examples
    --------
    >>> from mtdist.simulate import phantom
    >>> detection = detect(phantom(0, size="tiny").volume)
    >>> detection.problems, detection.candidates.empty
    ([], False)
    """
    volume = Volume(np.ascontiguousarray(volume.hu[:, :, :]), volume.geometry)
    lumen = find_lumen(volume, mask)
    candidates = find_candidates(volume, lumen, positions_mm)
    return Detection(candidates, lumen.volume, lumen.problems, lumen.notes)


def find_candidates(
    volume: Volume, lumen: Lumen, positions_mm: np.ndarray | None = None
) -> pd.DataFrame:
    """Find and measure the polyp candidates on the wall of a lumen.

    Parameters
    ----------
    volume : Volume
        The CT scan.
    lumen : Lumen
        From `find_lumen`. The wall around `with_clefts` is searched.
    positions_mm : ndarray of shape (n, 3), optional
        LPS positions that replace the search.

    Returns
    -------
    DataFrame
        As `Detection.candidates`.

    Raises
    ------
    InputError
        If a position lies outside the scan, or the positions fit far better as RAS.
    """
    volume = Volume(np.ascontiguousarray(volume.hu[:, :, :]), volume.geometry)
    user_positions_mm = np.asarray([] if positions_mm is None else positions_mm, float).reshape(
        -1, 3
    )
    validate_positions(user_positions_mm, volume.geometry, lumen.mask, lumen.geometry)
    wall = resample_wall(volume, lumen, user_positions_mm)
    if positions_mm is None:
        lesions = _search_wall(volume, lumen, wall)
        positions_mm = wall.volume.geometry.to_mm(lesions.center)
    else:
        lesions, positions_mm = _outline_positions(wall, user_positions_mm), user_positions_mm
    diameter = lesions.diameter_mm
    columns = {
        **dict(zip(POSITION_COLUMNS, positions_mm.T, strict=True)),
        "diameter_mm": diameter,
        **dict(zip(("normal_z", "normal_y", "normal_x"), lesions.normal.T, strict=True)),
        "fluid_hu": lumen.fluid.get_nearest_hu(positions_mm),
    }
    features = compute_features(volume, wall, lesions, diameter)
    return pd.DataFrame(columns | {name: features[name] for name in FEATURES}, dtype=float)


def _search_wall(volume: Volume, lumen: Lumen, wall: Wall) -> Lesions:
    near_lumen = dilate_mask(lumen.with_clefts)

    def faces_colon(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        # The far side of a thin wall may be small bowel, lung or skin.
        faced = wall.volume.geometry.to_mm(points + 2 * normals)
        return sample_nearest(near_lumen, lumen.geometry.to_index(faced))

    seeds = []
    for scale in SCALES:
        points = find_cap_points(wall, scale)
        points = points[faces_colon(points[:, POSITION], points[:, NORMAL])]
        seeds.append(cluster_caps(points[_is_clear_of_edges(volume, points[:, POSITION])], scale))
    lesions = _outline_caps(wall, np.concatenate(seeds))
    is_plausible = (
        (lesions.diameter_mm >= MIN_DIAMETER_MM)
        & (interpolate_points(wall.volume.hu, lesions.center) > -700)
        & (lesions.average_surface(faces_colon(lesions.points, lesions.normals)) > 0.3)
        & _is_clear_of_edges(volume, lesions.center)
    )
    return _merge_duplicates(lesions[is_plausible])


def _outline_caps(wall: Wall, caps: np.ndarray) -> Lesions:
    agreement = np.linalg.norm(caps[:, NORMAL], axis=1)
    normal = caps[:, NORMAL] / (agreement[:, None] + 1e-9)
    radius = np.clip(1 / caps[:, CURVEDNESS], 2, 25)
    # A cap's mean point lies deeper, the further the cap wraps round.
    depth = radius * np.clip(agreement - 0.6, 0, None)
    # A broad cap may be one lobe of a mass, so it is tried again as part of something larger.
    broad = np.flatnonzero(radius > BROAD_RADIUS_MM)
    rows = np.concatenate([np.arange(len(caps)), broad])
    depth = np.concatenate([depth, 0.8 * radius[broad]])
    radius = np.concatenate([radius, np.minimum(1.7 * radius[broad], 25)])
    inside = caps[rows, POSITION] - depth[:, None] * normal[rows]
    return fit_outlines(wall.volume.hu, inside, normal[rows], radius)


def _is_clear_of_edges(volume: Volume, points: np.ndarray) -> np.ndarray:
    """Test whether points of the wall's grid are EDGE_MARGIN_MM inside the measured voxels."""
    steps = EDGE_MARGIN_MM * np.concatenate([np.eye(3), -np.eye(3), np.zeros((1, 3))])
    index = (points[:, None] + steps) / volume.geometry.spacing_zyx_mm
    within = ((index > -0.5) & (index < np.subtract(volume.geometry.shape, 0.5))).all(axis=2)
    return (within & (sample_nearest(volume.hu, index) >= UNMEASURED_BELOW_HU)).all(axis=1)


def _merge_duplicates(lesions: Lesions) -> Lesions:
    """Keep the best outline of each lesion, which its lobes or the two scales may duplicate."""
    diameter, fill_fraction = lesions.diameter_mm, lesions.fill_fraction
    neighbors = KDTree(lesions.center).query_ball_point(
        lesions.center, np.maximum(0.55 * diameter, 3.5)
    )
    is_loose = fill_fraction * lesions.wrap < 0.13
    is_merged = np.zeros(len(diameter), bool)
    selected = []
    for row in np.argsort(-lesions.fit_score, kind="stable"):
        if not is_merged[row]:
            selected.append(row)
            near = np.array(neighbors[row])
            # A loose outline of a bulge must not suppress a well-formed polyp on it.
            is_distinct = (diameter[near] < 0.7 * diameter[row]) & (
                1.15 * fill_fraction[near] > fill_fraction[row]
            )
            is_merged[near[~(is_distinct & is_loose[row])]] = True
    return lesions[np.array(selected, int)]


def _outline_positions(wall: Wall, positions_mm: np.ndarray) -> Lesions:
    """Outline a lesion at each position, trying several radii since its size is unknown."""
    image = wall.volume.hu
    points = wall.volume.geometry.to_index(positions_mm)
    radii = np.array([2.5, 4.0, 7.0, 12.0])
    points, radius = np.repeat(points, len(radii), axis=0), np.tile(radii, len(points))
    toward_gas = (
        -interpolate_points(image, points[:, None] + 1.3 * radius[:, None, None] * RAYS) @ RAYS
    )
    toward_gas[:, 0] += 1e-6  # keeps the norm positive deep in tissue
    normal = toward_gas / np.linalg.norm(toward_gas, axis=1, keepdims=True)
    in_gas = interpolate_points(image, points) < -400
    outlines = fit_outlines(image, points - 1.5 * in_gas[:, None] * normal, normal, radius)
    holds_point = np.linalg.norm(outlines.center - points, axis=1) < 0.6 * outlines.diameter_mm + 1
    best = (outlines.fit_score * holds_point).reshape(-1, len(radii)).argmax(axis=1)
    return outlines[np.arange(len(best)) * len(radii) + best]
