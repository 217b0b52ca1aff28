"""Centerline and finding tables of one synthetic colon in several positions."""

import numpy as np
import pandas as pd

from mtdist.anatomy.curves import compute_arc_length, normalize_vectors, smooth_curve
from mtdist.anatomy.pairing import ExamScan
from mtdist.schema import POSITION_COLUMNS, SEGMENTS

WAYPOINTS_MM = np.array(
    [
        *[(0, 40, -180), (0, 60, -120), (-30, -30, -90), (20, -50, -20), (60, -30, -110)],
        *[(120, 20, -60), (125, 50, 160), (80, -50, 130), (0, -80, 20), (-70, -50, 110)],
        *[(-115, 30, 110), (-110, 10, -90)],
    ],
    float,
)
# Row i is the same tissue in every position.
NEUTRAL_MM = smooth_curve(WAYPOINTS_MM, 15)
TISSUE_MM = compute_arc_length(NEUTRAL_MM)


def make_centerline(position_seed, collapses=()):
    """Displace and distend the colon, and close each (start_mm, stop_mm) of `TISSUE_MM`."""
    rng = np.random.default_rng(position_seed)
    waves = np.sin(TISSUE_MM[:, None] / rng.uniform(70, 140, 4) + rng.uniform(0, 7, 4))
    positions_mm = NEUTRAL_MM + 14 * waves[:, :3] + rng.uniform(-300, 300, 3)
    folds = np.sin(TISSUE_MM / 4 + 3 * np.sin(TISSUE_MM / 37))
    is_searched = np.ones(len(TISSUE_MM), bool)
    for start_mm, stop_mm in collapses:
        is_searched &= np.abs(TISSUE_MM - (start_mm + stop_mm) / 2) > (stop_mm - start_mm) / 2
    return pd.DataFrame(positions_mm, columns=POSITION_COLUMNS).assign(
        distance_mm=compute_arc_length(positions_mm),
        segment=np.array(SEGMENTS)[np.searchsorted([120, 450, 750, 1020, 1180], TISSUE_MM)],
        is_searched=is_searched,
        reason_code=np.where(is_searched, "", "collapsed"),
        radius_mm=is_searched * (18 + 1.5 * folds) * (1 + 0.15 * waves[:, 3]),
        submerged_fraction=0.0,
    )


def make_scan(position_seed, findings=(), collapses=(), is_fit=True):
    """Make a scan with findings given as (tissue_mm, angle, diameter_mm, score)."""
    centerline = make_centerline(position_seed, collapses)
    tissue_mm, angles, diameters_mm, scores = np.reshape(findings, (-1, 4)).T.astype(float)
    rows = np.searchsorted(TISSUE_MM, tissue_mm)
    axis_mm = centerline[POSITION_COLUMNS].to_numpy()
    tangents = normalize_vectors(np.gradient(axis_mm, axis=0))[rows]
    sides = np.cross(np.gradient(NEUTRAL_MM, axis=0)[rows], (0.1, 1, 0.05))
    sides = normalize_vectors(sides - np.vecdot(sides, tangents)[:, None] * tangents)
    directions = np.cos(angles)[:, None] * sides + np.sin(angles)[:, None] * np.cross(
        tangents, sides
    )
    table = pd.DataFrame(
        np.column_stack([axis_mm[rows] + 16 * directions, -directions]),
        columns=[*POSITION_COLUMNS, "normal_x", "normal_y", "normal_z"],
    ).assign(
        diameter_mm=diameters_mm,
        score=scores,
        marked=scores >= 0.5,
        segment=centerline["segment"].to_numpy()[rows],
        distance_mm=centerline["distance_mm"].to_numpy()[rows],
        morphology="sessile",
        height_mm=diameters_mm / 2,
        volume_mm3=np.pi / 12 * diameters_mm**3,
        mean_hu=40.0,
        fluid_hu=0.0,
    )
    return ExamScan(centerline, table, is_fit)
