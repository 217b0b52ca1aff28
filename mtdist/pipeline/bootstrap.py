"""Bootstrap resamples in blocks, over Dask workers or this process's threads."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mtdist._numeric.threads import get_thread_count, map_threads, split_range
from mtdist.errors import InputError
from mtdist.evaluation.resampling import (
    Statistic,
    compute_observed_metrics,
    compute_resampled_metrics,
    get_batch_size,
)
from mtdist.evaluation.roc_statistic import AUC, AZ, RocStatistic
from mtdist.execution.executor import ClientLike, make_executor

# `bootstrap` with its resamples, seed and client bound.
Resampler = Callable[[Statistic], np.ndarray]
RESAMPLES = 2000
MAX_RESAMPLES = 100_000
_RESAMPLES_PER_TASK = 250  # each task carries the sorted data, so they are few


def bootstrap(
    statistic: Statistic, resamples: int = RESAMPLES, seed: int = 0, client: ClientLike = None
) -> np.ndarray:
    """Compute a statistic on resamples of the patients.

    Parameters
    ----------
    statistic : Statistic
    resamples : int
        The number of bootstrap resamples; 0 for none.
    seed : int
        The bootstrap's seed.
    client : Cluster or distributed.Client, optional
        Where the resamples run. By default they run on this process's threads.

    Returns
    -------
    numpy.ndarray
        The metrics, with the resamples on the first axis. They do not depend on `client`.

    Raises
    ------
    InputError
        If a parameter is out of range.
    """
    if not 0 <= resamples <= MAX_RESAMPLES:
        raise InputError(f"`resamples` must be 0 to {MAX_RESAMPLES:,}, got {resamples}")
    if seed < 0:
        raise InputError(f"`seed` must be >= 0, got {seed}")
    if not resamples:
        return compute_observed_metrics(statistic)[None][:0]
    # The kernels release the GIL, so a default local cluster would only add its start-up time.
    executor = make_executor(client)
    task_count = (
        max(resamples // _RESAMPLES_PER_TASK, 8) if executor.requested else get_thread_count()
    )
    batch_size = get_batch_size(len(statistic.class_flags))
    spans = split_range(resamples, batch_size * math.ceil(resamples / (batch_size * task_count)))
    compute_block = partial(compute_resampled_metrics, statistic, seed)
    if not executor.requested:
        return np.concatenate(map_threads(compute_block, spans))
    with warnings.catch_warnings():
        # Each task carries four bytes per mark, as scattered data would be lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return np.concatenate(executor.map_tasks(compute_block, spans, "bootstrap"))


def bootstrap_areas(
    labels: ArrayLike,
    scores: ArrayLike,
    groups: ArrayLike | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    binormal: bool = False,
    client: ClientLike = None,
) -> np.ndarray:
    """Compute the ROC areas of several score columns on the same resamples.

    Parameters
    ----------
    labels, scores, groups
        As for `mtdist.evaluation.auc_covariance`.
    resamples, seed, client
        As for `bootstrap`.
    binormal : bool
        Whether to return Az. A resample with no finite fit gets its empirical area.

    Returns
    -------
    numpy.ndarray of shape (resamples, score columns)

    Raises
    ------
    InputError
        If a parameter is out of range.
    """
    statistic = RocStatistic(labels, scores, groups, binormal)
    return bootstrap(statistic, resamples, seed, client)[..., AZ if binormal else AUC]
