"""Size classes of findings and lesions, and the text form of a diameter."""

import numpy as np
from numpy.typing import ArrayLike

# Each class includes its lower bound and excludes its upper bound.
SIZES_MM = {"under 6 mm": (0, 6), "6-9 mm": (6, 10), "10 mm and over": (10, np.inf)}


def classify_size(diameter_mm: ArrayLike) -> np.ndarray:
    """Return the size class of each diameter, without rounding: 9.97 mm is "6-9 mm".

    Parameters
    ----------
    diameter_mm : array_like

    Returns
    -------
    numpy.ndarray of str
        Keys of `SIZES_MM`.
    """
    upper_bounds = [upper for _, upper in SIZES_MM.values()]
    indices = np.digitize(np.asarray(diameter_mm, float), upper_bounds[:-1])
    return np.array(list(SIZES_MM))[indices]


def round_diameter(diameter_mm: ArrayLike) -> np.ndarray:
    """Round diameters to the nearest 0.1 mm that lies in the same size class.

    Parameters
    ----------
    diameter_mm : array_like

    Returns
    -------
    numpy.ndarray
    """
    diameters = np.asarray(diameter_mm, float)
    rounded = diameters.round(1)
    changes_class = classify_size(rounded) != classify_size(diameters)
    return np.where(changes_class, rounded - 0.1, rounded).round(1)


def format_diameter(diameter_mm: float) -> str:
    """Format a diameter with one decimal, so that the text agrees with its size class.

    Parameters
    ----------
    diameter_mm : float

    Returns
    -------
    str
        The number, without a unit.

    Examples
    --------
    >>> format_diameter(9.97), format_diameter(7.96), format_diameter(10)
    ('9.9', '8.0', '10.0')
    """
    return f"{round_diameter(diameter_mm):.1f}"


def compute_size_agreement(measured_mm: ArrayLike, reference_mm: ArrayLike) -> dict[str, float]:
    """Compare measured diameters with the reference's, by Bland and Altman's method.

    Parameters
    ----------
    measured_mm, reference_mm : array_like
        One pair per lesion. A pair with NaN is skipped.

    Returns
    -------
    dict
        The number of `lesions`; of measured minus reference, the mean `bias_mm`, the standard
        deviation `sd_mm`, the 95% limits of agreement `low_mm` and `high_mm`, and the
        `mean_absolute_error_mm`; and the `same_class_fraction`. Undefined values are NaN.
    """
    pairs = np.array([measured_mm, reference_mm], float)
    measured, reference = pairs[:, np.isfinite(pairs).all(0)]
    errors = measured - reference
    count = len(errors)
    divisor = count or np.nan
    bias = errors.sum() / divisor
    deviation = errors.std(ddof=1) if count > 1 else np.nan
    is_same_class = classify_size(measured) == classify_size(reference)
    return {
        "lesions": count,
        "bias_mm": bias,
        "sd_mm": deviation,
        "low_mm": bias - 1.96 * deviation,
        "high_mm": bias + 1.96 * deviation,
        "mean_absolute_error_mm": np.abs(errors).sum() / divisor,
        "same_class_fraction": is_same_class.sum() / divisor,
    }
