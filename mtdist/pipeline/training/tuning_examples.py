"""The examples for fine-tuning: a cohort's own candidates, and lesions implanted in memory."""

import logging
import zlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from mtdist.colon import detect
from mtdist.errors import InputError
from mtdist.execution.executor import Executor
from mtdist.imaging.volume import Volume
from mtdist.massive.detector import Detector
from mtdist.massive.labels import POLYP, label_candidates
from mtdist.pipeline.labelled import LabeledCandidates, label_cohort
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import implant
from mtdist.storage.cohort.cohort import Cohort, Location
from mtdist.storage.model.file import Model, load_model

log = logging.getLogger("mtdist")

IMPLANT_COUNTS = 20, 5, 2  # per scan; the next count is tried if the implants do not fit
AVOIDED_CANDIDATE_COUNT = 10  # the highest-scoring candidates may be polyps, and get no implant


@dataclass(frozen=True)
class TuningExamples:
    """Labeled candidates, with the inputs of the initial model's final classifier.

    Attributes
    ----------
    table : pandas.DataFrame
        The candidates, with `scan_id`, `patient_id`, `label` and `is_implant`.
    inputs : ndarray
        The rows of `Detector.compute_final_inputs`.
    implant_count : int
        The number of implants that count as polyps, including those with no candidate.
    """

    table: pd.DataFrame
    inputs: np.ndarray
    implant_count: int = 0


def label_cohort_as_negative(location: Location) -> LabeledCandidates:
    """Label every candidate of a cohort as a non-polyp."""
    cohort = Cohort(location)
    truth = pd.DataFrame(columns=["scan_id", *POSITION_COLUMNS, "diameter_mm"])
    return label_cohort(cohort, truth, cohort.statuses()[["scan_id"]])


def collect_examples(
    labeled: LabeledCandidates,
    model: Model,
    implant_seed: int | None,
    min_diameter_mm: float,
    executor: Executor,
) -> TuningExamples:
    """Compute the examples with one task per scan. If `implant_seed` is None, implant nothing."""
    if labeled.table.empty:
        raise InputError(f"{labeled.cohort.url}: no candidate has a label")
    collect = partial(_collect_from_scan, labeled.cohort.url, model, implant_seed, min_diameter_mm)
    tables = [table for _, table in labeled.table.groupby("scan_id")]
    results = executor.map_tasks(collect, tables, "examples")
    if implant_seed is not None and (count := sum(not each.implant_count for each in results)):
        log.warning(f"{count} of {len(results)} scans have no wall on which implants fit")
    return concatenate_examples(results)


def concatenate_examples(parts: list[TuningExamples]) -> TuningExamples:
    """Join the examples of several scans."""
    return TuningExamples(
        pd.concat([part.table for part in parts], ignore_index=True),
        np.concatenate([part.inputs for part in parts]),
        sum(part.implant_count for part in parts),
    )


def add_implants(
    own: TuningExamples,
    detector: Detector,
    volume: Volume,
    lumen: Volume,
    position: str,
    seed: int,
    min_diameter_mm: float,
    mask: Volume | None = None,
) -> TuningExamples:
    """Implant polyps in a copy of one scan, search it, and add their candidates to `own`."""
    scores = detector.score_final_inputs(own.inputs, own.table)
    avoided = own.table.iloc[np.argsort(-scores, kind="stable")[:AVOIDED_CANDIDATE_COUNT]]
    avoid_mm = pd.concat([avoided, own.table[own.table["label"] == POLYP]])[POSITION_COLUMNS]
    for count in IMPLANT_COUNTS:
        try:
            copy = implant(volume, count, seed, position=position, lumen=lumen, avoid_mm=avoid_mm)
            break
        except InputError:
            continue
    else:
        return own
    ids = own.table.iloc[0][["scan_id", "patient_id"]].to_dict()
    table = detect(copy.volume, mask).candidates.assign(**ids, label=POLYP, is_implant=True)
    table = table[label_candidates(table, copy.truth.assign(**ids), min_diameter_mm)[0] == POLYP]
    implant_count = int((copy.truth["diameter_mm"] >= min_diameter_mm).sum())
    inputs = detector.compute_final_inputs(copy.volume, table)
    return concatenate_examples([own, TuningExamples(table, inputs, implant_count)])


def _collect_from_scan(
    url: str, model: Model, implant_seed: int | None, min_diameter_mm: float, table: pd.DataFrame
) -> TuningExamples:
    cohort, detector, scan_id = Cohort(url), load_model(model), table["scan_id"].iloc[0]
    volume = cohort.volume(scan_id)
    if implant_seed is not None:
        volume = replace(volume, hu=np.asarray(volume.hu[:, :, :]))  # read each chunk once
    inputs = detector.compute_final_inputs(volume, table)
    own = TuningExamples(table.assign(is_implant=False), inputs)
    if implant_seed is None:
        return own
    record, lumen = cohort.read_record(scan_id), cohort.lumen(scan_id)
    seed = zlib.crc32(scan_id.encode(), implant_seed)
    mask = lumen if record.mask_key else None
    return add_implants(own, detector, volume, lumen, record.position, seed, min_diameter_mm, mask)
