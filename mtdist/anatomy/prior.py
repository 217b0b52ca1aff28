"""The anatomical prior: where each region of the colon lies, and in which direction it runs.

The four regions are the rectosigmoid, descending, transverse and right colon. Scores are in mm:
1 mm of lumen of a typical caliber in a typical position scores 1.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from mtdist._numeric.jit import jit
from mtdist.anatomy.curves import STEP_MM
from mtdist.anatomy.graph import LumenGraph
from mtdist.colon.lumen import Lumen

REGION_COUNT = 4
# The score per mm of displacement in LPS. It depends only on where a region starts and ends, so
# redundant loops are free, and the flexures fall on the highest lateral points.
DIRECTION_WEIGHTS = np.array([(0.15, 0, 0), (0, 0, 0.7), (-0.3, 0, 0), (0, 0, -0.7)])
# About three standard deviations above the mean length of each region.
MAX_REGION_LENGTHS_MM = np.array([1000.0, 700.0, 950.0, 500.0])
# The anorectal junction, the three boundaries between regions and the cecum, in frame coordinates.
_LANDMARKS = np.array(
    [(0, 0.8, 0), (0.7, -0.1, 0.3), (0.8, 0.4, 0.95), (-0.75, 0, 0.85), (-0.7, -0.2, 0.35)]
)


@dataclass(frozen=True)
class BodyFrame:
    """Coordinates relative to the patient's size.

    x is -1 to 1 from the right flank to the left, y is -1 to 1 from front to back, and z is 0 to
    1 from the lowest lumen to the highest.
    """

    origin_mm: np.ndarray
    scale_mm: np.ndarray
    radius_mm: float  # of well-distended colon in this scan

    def normalize_positions(self, positions_mm: np.ndarray) -> np.ndarray:
        """Convert LPS positions to frame coordinates."""
        return (positions_mm - self.origin_mm) / self.scale_mm

    @property
    def landmarks_mm(self) -> np.ndarray:
        """The typical LPS positions at which the regions start and end."""
        return self.origin_mm + self.scale_mm * _LANDMARKS


def estimate_frame(lumen: Lumen, graph: LumenGraph, axis_points: np.ndarray) -> BodyFrame:
    """Estimate the frame from the body's outline and the skeleton's points."""
    radii_mm = np.sort(axis_points[:, 3])
    volumes = np.cumsum(radii_mm**2)
    radius_mm = radii_mm[np.searchsorted(volumes, 0.6 * volumes[-1])]
    positions_mm = axis_points[axis_points[:, 3] >= 0.3 * radius_mm, :3]
    lower_mm, upper_mm = positions_mm.min(axis=0), positions_mm.max(axis=0)

    # The midline comes from the body, because one side of the colon may be missing.
    tissue_indices = 4 * np.argwhere(lumen.coarse_hu[::4, ::4, ::4] > -400)
    body_mm = lumen.geometry.to_mm(tissue_indices) if len(tissue_indices) else positions_mm
    right_mm, left_mm = np.percentile(body_mm[:, 0], [3, 97])
    midline_mm = (right_mm + left_mm) / 2
    half_width_mm = max(
        upper_mm[0] - midline_mm, midline_mm - lower_mm[0], 0.2 * (left_mm - right_mm), 20
    )
    half_depth_mm = max((upper_mm[1] - lower_mm[1]) / 2, 0.4 * half_width_mm)

    # Where the scan cuts the colon, its height is assumed to be that of a typical colon.
    cut_areas = graph.cut_areas_mm2[:, 2]
    is_cut = np.array([-cut_areas[cut_areas < 0].sum(), cut_areas[cut_areas > 0].sum()]) > 500
    height_mm = upper_mm[2] - lower_mm[2]
    min_height_mm = (2.6 if is_cut.any() else 0.7) * half_width_mm
    missing_mm = max(min_height_mm - height_mm, 0)
    bottom_mm = lower_mm[2] - missing_mm * is_cut[0] / max(is_cut.sum(), 1)
    return BodyFrame(
        np.array([midline_mm, (lower_mm[1] + upper_mm[1]) / 2, bottom_mm]),
        np.array([half_width_mm, half_depth_mm, height_mm + missing_mm]),
        float(radius_mm),
    )


def score_calibers(frame: BodyFrame, axis_points: np.ndarray) -> np.ndarray:
    """Score each point of the skeleton, per mm and in each region, for being colon.

    Poorly distended colon is as narrow as small bowel, but it is not surrounded by other narrow
    loops, and the right colon is seldom narrow.
    """
    narrowness = np.clip((0.85 - axis_points[:, 3] / frame.radius_mm) / 0.25, 0, 1)
    # A rectal tube and its balloon divide the rectum into narrow channels.
    anus_distances_mm = np.linalg.norm(axis_points[:, :3] - frame.landmarks_mm[0], axis=1)
    narrowness[anus_distances_mm < 65] = 0
    stride, radius_mm = 3, 60.0
    narrow_tree = KDTree(axis_points[narrowness > 0.5, :3][::stride])
    counts = narrow_tree.query_ball_point(axis_points[:, :3], radius_mm, return_length=True)
    loop_counts = counts * stride * STEP_MM / (2 * radius_mm)
    crowding = np.clip((loop_counts - 1.5) / 2, 0, 1)
    wideness = np.clip(2 * (axis_points[:, 3:] / frame.radius_mm - 0.85), 0, 0.6)
    return 1 + wideness - narrowness[:, None] * (np.array([0.8, 0.6, 0.6, 1.2]) + crowding[:, None])


def score_steps(frame: BodyFrame, positions_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score the steps of polylines (..., n, 3) by position and direction.

    Return the score of each step in each region, and that of entering the region at that step,
    both of shape (..., n - 1, 4).
    """
    steps_mm = np.diff(positions_mm, axis=-2)
    x, y, z = np.moveaxis(frame.normalize_positions(positions_mm[..., 1:, :] - steps_mm / 2), -1, 0)
    width_mm, _, height_mm = frame.scale_mm

    def clip_excess(excess: np.ndarray, limit: float = 0.6) -> np.ndarray:
        return np.minimum(np.maximum(excess, 0), limit)

    costs_per_mm = [
        3 * clip_excess(z - 0.5, 0.4) + 2 * clip_excess(-x - 0.55) + 2 * clip_excess(x - 0.75),
        3 * clip_excess(0.35 - x) + 3 * clip_excess(0.2 - z) + clip_excess(-y - 0.5),
        4 * clip_excess(0.4 - z) + clip_excess(y - 0.4),
        4 * clip_excess(x + 0.25) + 2 * clip_excess(0.1 - z),
    ]
    # A route that changes region away from the flexure pays for the detour that it implies.
    detours_mm = [
        np.zeros_like(x),
        width_mm * clip_excess(-x, 2),
        width_mm * clip_excess(0.3 - x, 2) + height_mm * clip_excess(0.7 - z, 1),
        width_mm * clip_excess(x + 0.3, 2) + height_mm * clip_excess(0.55 - z, 1),
    ]
    lengths_mm = np.linalg.norm(steps_mm, axis=-1, keepdims=True)
    step_scores = steps_mm @ DIRECTION_WEIGHTS.T - np.stack(costs_per_mm, axis=-1) * lengths_mm
    return step_scores, -2 * np.stack(detours_mm, axis=-1)


@jit
def compute_transitions(step_scores: np.ndarray, entry_scores: np.ndarray) -> np.ndarray:
    """Compute the best score of each polyline for each pair of first and last region."""
    result = np.full((len(step_scores), REGION_COUNT, REGION_COUNT), -np.inf)
    for n in range(len(step_scores)):
        for first in range(REGION_COUNT):
            scores = result[n, first]
            scores[first] = 0
            for step in range(step_scores.shape[1]):
                for region in range(REGION_COUNT - 1, first, -1):
                    entry_score = scores[region - 1] + entry_scores[n, step, region]
                    scores[region] = max(scores[region], entry_score) + step_scores[n, step, region]
                scores[first] += step_scores[n, step, first]
    return result


def label_regions(frame: BodyFrame, positions_mm: np.ndarray) -> np.ndarray:
    """Find the best-scoring region of each point of a path from the rectum to the cecum."""
    step_scores, entry_scores = score_steps(frame, np.vstack([positions_mm[0], positions_mm]))
    totals = step_scores.cumsum(axis=0)
    scores, boundary_scores = totals[:, 0], []
    for region in range(1, REGION_COUNT):
        boundary_scores.append(scores + entry_scores[:, region] - totals[:, region])
        scores = np.maximum.accumulate(boundary_scores[-1]) + totals[:, region]
    regions, boundary = np.zeros(len(positions_mm), int), len(positions_mm) - 1
    for scores in boundary_scores[::-1]:
        boundary = int(scores[: boundary + 1].argmax())
        regions[boundary:] += 1
    return regions
