"""Patches of real CT for the regressors' benchmarks, at the massive-training paper's size."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from benchmarks.harness import get_data_directory
from benchmarks.real_series import extract_real_series
from mtdist import colon, imaging, simulate
from mtdist.massive import patches
from mtdist.schema import POSITION_COLUMNS


class Patches(NamedTuple):
    X: np.ndarray  # of 10 polyps and 10 non-polyps
    y: np.ndarray
    held_out: dict[str, tuple[np.ndarray, np.ndarray]]
    candidate: np.ndarray  # the 9,261 patches that score one held-out polyp


def read_real_scan():
    with extract_real_series() as directory:
        return imaging.read_scan(imaging.find_scans([directory]).scans[0]).volume


def make_ct_patches(volume):
    """Extract patches from wall-aligned cubes of implanted polyps and of non-polyps."""
    known = pd.read_csv(get_data_directory() / "ct" / "tcia_ctc_0518_truth.csv")[
        POSITION_COLUMNS
    ].to_numpy()
    implanted = simulate.implant(volume, 30, seed=0, avoid_mm=known)
    candidates = colon.detect(implanted.volume).candidates
    distances = cdist(
        candidates[POSITION_COLUMNS], np.vstack([implanted.truth[POSITION_COLUMNS], known])
    )
    polyps = candidates.iloc[distances.argmin(axis=0)[distances.min(axis=0) < 6]]
    others = candidates[distances.min(axis=1) > 15]
    cubes = [
        colon.cut_cubes(implanted.volume, group.sample(20, random_state=0), colon.CubeSpec())
        for group in (polyps, others)
    ]
    teaching = patches.evaluate_gaussian(patches.make_window_offsets(15, 2), 4.5)
    y = np.concatenate([np.tile(teaching, 10), np.zeros(10 * len(teaching))])
    training, testing = (np.vstack([group[half::2] for group in cubes]) for half in (0, 1))
    between = np.outer(
        np.repeat([1, 0], 10), patches.evaluate_gaussian(patches.make_window_offsets(13, 2), 4.5)
    )
    held_out = {
        "other candidates": (_extract_patches(testing, 15, 2), y),
        "voxels between the training voxels": (_extract_patches(training, 13, 2), between.ravel()),
    }
    return Patches(
        _extract_patches(training, 15, 2), y, held_out, _extract_patches(testing[:1], 21, 1)
    )


def _extract_patches(cubes, width, step):
    shape = cubes.shape[1:]
    centers = patches.flatten_offsets(
        shape, patches.make_window_offsets(width, step) + shape[0] // 2
    )
    index = centers[:, None] + patches.flatten_offsets(shape, patches.make_ball_offsets(3.4))
    return cubes.reshape(len(cubes), -1).take(index, axis=1).reshape(-1, index.shape[1])
