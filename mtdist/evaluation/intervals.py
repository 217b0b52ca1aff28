"""95% intervals and two-sided p-values.

The bootstrap gives each metric's standard error, and the interval is computed on a scale that suits
the metric, because percentile intervals undercover near a bound, where good detectors operate.
`samples` has the resamples on its first axis, and NaN where a resample has no value.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, gammaincinv, logit, ndtr, ndtri, stdtr, stdtrit

TAIL = 0.025
Z = float(ndtri(1 - TAIL))
Interval = tuple[np.ndarray, np.ndarray]


@np.errstate(all="ignore")
def compute_standard_error(samples: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the finite resamples."""
    count = np.isfinite(samples).sum(0)
    squares = np.nansum((samples - np.nansum(samples, 0) / count) ** 2, 0)
    # Rounding error must not count as variance.
    return np.where(count > 1, np.sqrt(squares / (count - 1)).round(13), np.nan)


def compute_auc_interval(area: ArrayLike, samples: np.ndarray, patient_count: int) -> Interval:
    """Compute the 95% interval of an area from its resamples.

    Parameters
    ----------
    area : array_like
    samples : numpy.ndarray
    patient_count : int
        The number of patients with a case of the rarer class.

    Returns
    -------
    low, high : numpy.ndarray
        NaN if the resamples do not vary.
    """
    return compute_logit_interval(
        area, _compute_corrected_error(samples, patient_count), patient_count
    )


@np.errstate(all="ignore")
def compute_logit_interval(area: ArrayLike, error: ArrayLike, patient_count: int) -> Interval:
    """Compute Student's interval on the logit scale for an area with standard error `error`."""
    area, error = np.asarray(area), np.asarray(error)
    half_width = np.where(
        error > 0, _compute_t_quantile(patient_count) * error / (area * (1 - area)), np.nan
    )
    return expit(logit(area) - half_width), expit(logit(area) + half_width)


@np.errstate(all="ignore")
def compute_proportion_interval(
    proportion: ArrayLike, samples: np.ndarray, patient_count: ArrayLike, total: ArrayLike
) -> Interval:
    """Compute Wilson's interval for the number of independent cases with the same variance.

    That number is clipped to between `patient_count`, the patients with a case, and the `total` of
    cases. Any remaining variance, which comes from estimating a threshold, is added in quadrature.
    """
    proportion, variance = np.asarray(proportion), compute_standard_error(samples) ** 2
    unit_variance = proportion * (1 - proportion)
    effective_count = np.clip(
        np.where(variance > 0, unit_variance / variance, 0), patient_count, total
    )
    excess = np.where(
        np.greater(patient_count, 1),
        np.maximum(variance - unit_variance / effective_count, 0),
        np.nan,
    )
    shift = Z**2 * (0.5 - proportion) / (effective_count + Z**2)
    half_width = Z * np.sqrt(unit_variance * effective_count + Z**2 / 4) / (effective_count + Z**2)
    below, above = (
        np.sqrt(side**2 + Z**2 * excess) for side in (half_width - shift, half_width + shift)
    )
    return (proportion - below).clip(0, 1), (proportion + above).clip(0, 1)


@np.errstate(all="ignore")
def compute_rate_interval(
    rate: ArrayLike, samples: np.ndarray, patient_count: int, exposure: int
) -> Interval:
    """Compute Student's interval on the log scale for a count of events divided by `exposure`.

    If every patient has the same rate, such as 0, the resamples cannot vary, and the interval is
    the exact Poisson one.
    """
    rate, error = np.asarray(rate), _compute_corrected_error(samples, patient_count)
    factor, events = np.exp(_compute_t_quantile(patient_count) * error / rate), rate * exposure
    is_constant = (error == 0) | ((rate == 0) & (len(samples) > 0))
    low, high = np.where(rate > 0, gammaincinv(events, TAIL), 0), gammaincinv(events + 1, 1 - TAIL)
    return (
        np.where(is_constant, low / exposure, rate / factor),
        np.where(is_constant, high / exposure, rate * factor),
    )


def compute_paired_test(
    difference: ArrayLike, samples: np.ndarray, patient_count: ArrayLike, bound: float = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute Student's interval and two-sided p-value for a paired difference.

    Parameters
    ----------
    difference : array_like
    samples : numpy.ndarray
        The difference within each resample.
    patient_count : array_like
        The number of patients who contribute to the metric.
    bound : float
        The largest possible absolute difference.

    Returns
    -------
    low, high, p : numpy.ndarray
    """
    error = _compute_corrected_error(samples, patient_count)
    half_width = np.where(error > 0, _compute_t_quantile(patient_count) * error, np.nan)
    p = 2 * stdtr(np.subtract(patient_count, 1), -abs(compute_z_score(difference, error)))
    low, high = (np.add(difference, side).clip(-bound, bound) for side in (-half_width, half_width))
    return low, high, p


def bound_by_sign_test(p: ArrayLike, net_count: ArrayLike) -> np.ndarray:
    """Raise a paired p-value to the exact sign test's minimum for a net difference of cases.

    Student's test is too liberal when only a few cases differ.
    """
    return np.maximum(p, np.minimum(2.0 ** (1 - np.abs(net_count).round()), 1))


@np.errstate(all="ignore")
def compute_z_score(difference: ArrayLike, error: ArrayLike) -> np.ndarray:
    """Return the z-score: 0 for no difference, and otherwise NaN if `error` is 0 or unknown."""
    is_zero = (np.abs(difference) < 1e-12) & np.isfinite(error)
    return np.where(
        is_zero, 0, np.where(np.greater(error, 0), np.divide(difference, error), np.nan)
    )


def compute_normal_p_value(z: ArrayLike) -> np.ndarray:
    """Return the two-sided p-value of a z-score."""
    return 2 * ndtr(-np.abs(z))


def _compute_t_quantile(patient_count: ArrayLike) -> np.ndarray:
    return stdtrit(np.subtract(patient_count, 1), 1 - TAIL)


@np.errstate(all="ignore")
def _compute_corrected_error(samples: np.ndarray, patient_count: ArrayLike) -> np.ndarray:
    """Return the standard error, corrected for the bootstrap's variance bias of (n - 1) / n."""
    correction = np.where(
        np.greater(patient_count, 1),
        np.divide(patient_count, np.subtract(patient_count, 1)),
        np.nan,
    )
    return compute_standard_error(samples) * np.sqrt(correction)
