"""Implant polyps in a scan, and see which of them become candidates.

A phantom with no polyps stands in for a scan of your own, which `mtdist.imaging.read_scan` reads.
"""

import numpy as np

from mtdist import colon
from mtdist.evaluation import match_marks
from mtdist.simulate import implant, phantom

if __name__ == "__main__":
    scan = phantom(1, size="compact", polyps=0, tagged=True, slice_mm=1.25).volume
    result = implant(scan, count=8, seed=0, diameters_mm=(6, 15), position="supine")

    candidates = colon.detect(result.volume).candidates.assign(scan_id="copy")
    matches = match_marks(candidates, result.truth.assign(scan_id="copy"))
    is_hit = np.isfinite(matches.best_scores(np.ones(len(candidates))))
    print(result.truth.assign(is_candidate=is_hit).to_string(index=False))
