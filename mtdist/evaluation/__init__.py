"""ROC, binormal fits, FROC and the bootstrap."""

# Only modules that do not import Numba are exported here, to keep start-up fast.
from mtdist.evaluation.free_response import froc, sensitivity_at
from mtdist.evaluation.matching import (
    Matches,
    match_marks,
    validate_coordinate_system,
    validate_truth_bounds,
)
from mtdist.evaluation.roc import auc, auc_covariance, false_positives_removed, roc_curve
from mtdist.evaluation.unlocated import find_possible_lesions, match_unlocated

__all__ = [
    "Matches",
    "auc",
    "auc_covariance",
    "false_positives_removed",
    "find_possible_lesions",
    "froc",
    "match_marks",
    "match_unlocated",
    "roc_curve",
    "sensitivity_at",
    "validate_coordinate_system",
    "validate_truth_bounds",
]
