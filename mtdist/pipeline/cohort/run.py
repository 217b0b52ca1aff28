"""The functions behind `mtdist run`, `ingest`, `detect` and `score`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from mtdist.execution.executor import ClientLike, make_executor
from mtdist.incremental.request import DEFAULT_TIMEOUT_SECONDS, PathLike, RunRequest

if TYPE_CHECKING:
    import pandas as pd

    from mtdist.storage.model.file import Model
    from mtdist.storage.tables import TableSource


def run(
    sources: PathLike | Iterable[PathLike],
    cohort: PathLike,
    model: Model | None = None,
    client: ClientLike = None,
    *,
    manifest: TableSource | None = None,
    masks: PathLike | Literal[False] | None = None,
    candidates: TableSource | Literal[False] | None = None,
    library: PathLike | Literal[False] | None = None,
    threshold: float | Literal[False] | None = None,
    false_marks_per_scan: float | None = None,
    report: bool = True,
    verify: bool = False,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Run every stage that is out of date, for the sources' scans and the cohort's own.

    The cohort remembers `model`, `library`, `threshold`, `masks` and `candidates`. For each, None
    keeps what it remembers, and False resets it.

    Parameters
    ----------
    sources : path-like or iterable of path-like
        Image files, zip archives, or directories or URLs of DICOM or image files. With a
        `manifest` it may be empty.
    cohort : path-like
        The cohort's directory or URL. It is created if it is absent or empty.
    model : path-like or Detector, optional
        A trained model, or "starter". A new cohort uses the starter model.
    client : Cluster or distributed.Client, optional
        Where the tasks run. By default they run on this process's threads.
    manifest : path-like or pandas.DataFrame, optional
        Gives scans their ids, patients and positions.
    masks : path-like or False, optional
        A directory of colon masks that are named by scan id.
    candidates : path-like, pandas.DataFrame or False, optional
        Positions to score in place of mtdist's own candidates.
    library : path-like or False, optional
        A case library that adapts the scores.
    threshold : float or False, optional
        The lowest score that is marked. A new model or library brings its own.
    false_marks_per_scan : float, optional
        Sets `threshold` to the value that gave this rate on the model's held-out scans. It cannot
        be combined with `threshold` or a library.
    report : bool, optional
        Write the HTML report.
    verify : bool, optional
        Read every source and stored file again, whatever their sizes and times.
    timeout : float, optional
        The seconds that one scan may take on a cluster.
    dry_run : bool, optional
        Change nothing, and return the plan: a row for each scan that has work.

    Returns
    -------
    pandas.DataFrame
        The cohort's statuses, with the run's record in ``attrs["run"]``.

    Raises
    ------
    InputError
        If an argument is invalid, a source is missing or empty, the cohort is in use, or the
        storage or the cluster fails. A bad scan raises nothing: its status is `failed`.

    Examples
    --------
    >>> import mtdist
    >>> statuses = mtdist.run("/data/ctc", "study")  # doctest: +SKIP
    >>> marks = mtdist.Cohort("study").findings().query("marked")  # doctest: +SKIP
    """
    request = RunRequest(
        "run",
        cohort,
        _list_sources(sources),
        manifest=manifest,
        masks=masks,
        candidates=candidates,
        model=model,
        library=library,
        threshold=threshold,
        false_marks_per_scan=false_marks_per_scan,
        report=report,
        verify=verify,
        timeout=timeout,
    )
    return _submit_request(request, client, dry_run)


def ingest(
    sources: PathLike | Iterable[PathLike],
    cohort: PathLike,
    client: ClientLike = None,
    *,
    manifest: TableSource | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Store the new and changed scans of the sources as volumes.

    Parameters
    ----------
    sources, cohort, client, manifest, timeout, dry_run
        See `run`.

    Returns
    -------
    pandas.DataFrame
        The cohort's statuses, with the run's record in ``attrs["run"]``.
    """
    request = RunRequest("ingest", cohort, _list_sources(sources), manifest, timeout=timeout)
    return _submit_request(request, client, dry_run)


def detect(
    cohort: PathLike,
    client: ClientLike = None,
    *,
    masks: PathLike | Literal[False] | None = None,
    candidates: TableSource | Literal[False] | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Find the lumen and the candidates in the cohort's volumes.

    Parameters
    ----------
    cohort, client, masks, candidates, timeout, dry_run
        See `run`.

    Returns
    -------
    pandas.DataFrame
        The cohort's statuses, with the run's record in ``attrs["run"]``.
    """
    request = RunRequest("detect", cohort, masks=masks, candidates=candidates, timeout=timeout)
    return _submit_request(request, client, dry_run)


def score(
    cohort: PathLike,
    model: Model | None = None,
    client: ClientLike = None,
    *,
    library: PathLike | Literal[False] | None = None,
    threshold: float | Literal[False] | None = None,
    false_marks_per_scan: float | None = None,
    masks: Literal[False] | None = None,
    candidates: Literal[False] | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Score the cohort's candidates, after detecting those of any scan that has none yet.

    Parameters
    ----------
    cohort, model, client, library, threshold, false_marks_per_scan
        See `run`.
    masks, candidates, timeout, dry_run
        See `run`.

    Returns
    -------
    pandas.DataFrame
        The cohort's statuses, with the run's record in ``attrs["run"]``.
    """
    request = RunRequest(
        "score",
        cohort,
        masks=masks,
        candidates=candidates,
        model=model,
        library=library,
        threshold=threshold,
        false_marks_per_scan=false_marks_per_scan,
        timeout=timeout,
    )
    return _submit_request(request, client, dry_run)


def _list_sources(sources: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def _submit_request(request: RunRequest, client: ClientLike, dry_run: bool) -> pd.DataFrame:
    executor = make_executor(None if dry_run else client)
    # A new cohort surely has work, so its workers start importing before this process does.
    if request.sources and "://" not in str(request.cohort) and not os.path.exists(request.cohort):
        executor.preload_modules(*request.worker_modules)
    from mtdist.pipeline.cohort.update import preview_update, update_cohort

    return preview_update(request, executor) if dry_run else update_cohort(request, executor)
