"""Compare two detectors' scores on the same candidates, several of which come from each patient."""

import numpy as np
import pandas as pd

import mtdist

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(80), 6)
    polyp = rng.random(len(patient)) < 0.2
    difficulty = rng.normal(size=80)[patient] + rng.normal(size=len(patient))
    candidates = pd.DataFrame({"patient_id": patient, "polyp": polyp})
    for name, separation in (("old", 1.8), ("new", 2.4)):
        candidates[name] = separation * polyp + difficulty + 0.5 * rng.normal(size=len(patient))

    areas = mtdist.roc(candidates, "polyp", ["new", "old"], group="patient_id", out="roc")
    print(areas[["score", "auc", "auc_bootstrap_low", "auc_bootstrap_high", "az"]].round(3))
    (test,) = areas.attrs["summary"]["comparisons"]
    print(f"The new detector gains {test['auc_difference']:.3f} (p = {test['delong_p']:.2g}).")
    print("Plots and tables are in roc/.")
