"""Small labeled inputs that need no scan: balls for polyps, and ridges or walls for the rest."""

import numpy as np
import pandas as pd

from mtdist.colon import FEATURES
from mtdist.massive import make_recipe
from mtdist.massive.settings import with_settings

# Few patches and examples, for fast fits.
FAST_SETTINGS = {"train_width": 9, "train_step": 4, "score_width": 9, "score_step": 4, "size": 15}
FAST_SETTINGS |= {"sigma_t": 4.5, "sigma_w": 1.5}
FAST_METHOD_SETTINGS = {
    "gpr": {"n_search": 48, "n_active": 128},
    "ann": {"max_iter": 30},
    "experts": {"max_iter": 30, "kinds": 2},
    "compact": {"n_centres": 64},
}


def make_cubes(labels, size=27, seed=0):
    rng = np.random.default_rng(seed)
    z, y, x = np.indices((size,) * 3) - size // 2
    cubes = []
    for label in labels:
        radius = rng.uniform(4, 5)
        other = np.hypot(z, y) < radius / 2 if rng.random() < 0.5 else z < 0
        solid = np.sqrt(z**2 + y**2 + x**2) < radius if label else other
        cubes.append(np.clip(0.5 * (solid | (z < -2)) + rng.normal(0.02, 0.02, z.shape), 0, 1))
    return np.array(cubes, np.float32)


def make_small_recipe(method=None, preset="default", reduction=None, **settings):
    counts = {"polyps": 6, "non_polyps": 6, "hard_negatives": 2, "copies": 2, "folds": 3}
    recipe = make_recipe(method, preset, reduction)
    recipe.views = recipe.views[:1]
    return with_settings(recipe, FAST_SETTINGS | counts | settings)


def make_training_data(patients=9, candidates_per_patient=12, seed=0):
    """Return (table, labels, patients, cubes). The features separate the classes only weakly."""
    rng = np.random.default_rng(seed)
    labels = np.tile(np.arange(candidates_per_patient) < 2, patients).astype(int)
    patient_ids = np.repeat([f"patient {n}" for n in range(patients)], candidates_per_patient)
    X = rng.normal(size=(len(labels), len(FEATURES)))
    X[:, 0] += 1.5 * labels
    table = pd.DataFrame(X, columns=list(FEATURES)).assign(scan_id=patient_ids)
    cubes = make_cubes(labels, FAST_SETTINGS["size"], seed)
    return table, labels, patient_ids, [np.stack([cubes, cubes[..., ::-1]], axis=1)]
