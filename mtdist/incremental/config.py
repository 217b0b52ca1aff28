"""The configuration of one run, and the cache key that it implies for each stage."""

from dataclasses import dataclass
from typing import Any

from mtdist import schema
from mtdist.schema import Stage
from mtdist.storage.cohort.records import STAGES, ScanRecord, compute_key


@dataclass(frozen=True)
class ScoringConfig:
    """The model, library and threshold that a run scores with."""

    model_digest: str = ""
    model_name: str | None = None  # of the cohort's copy
    detector: Any = None  # the model itself, if no file can hold it
    library: str | None = None
    library_key: str = ""
    threshold: float | None = None

    @property
    def key(self) -> str:
        """Findings with the same key may share a table."""
        versions = schema.DETECT_VERSION, schema.SCORE_VERSION, schema.CLASSIFY_VERSION
        return compute_key(self.model_digest, self.library_key, self.threshold, versions)


@dataclass(frozen=True)
class RunConfig:
    """What every task of a run shares. It is sent with each task, so it holds only small values."""

    cohort_url: str
    salt_digest: str  # tells this cohort from another at the same path on a worker
    last_stage: Stage
    scoring: ScoringConfig = ScoringConfig()
    mask_setting: str = ""
    excluded_voxels: frozenset[str] = frozenset()  # digests of removed patients' volumes

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages up to `last_stage`."""
        return STAGES[: STAGES.index(self.last_stage) + 1]

    def compute_stage_keys(self, record: ScanRecord, overrides_key: str) -> dict[Stage, str]:
        """Return the key that the result of each stage after ingest must have."""
        volume_digest = record.ingest.digest if record.ingest else None
        detect_key = compute_key(
            volume_digest, schema.DETECT_VERSION, overrides_key, record.position
        )
        score_key = compute_key(detect_key, self.scoring.model_digest, schema.SCORE_VERSION)
        classify_key = compute_key(score_key, self.scoring.key, record.scan_id, record.patient_id)
        return {
            Stage.DETECT: detect_key,
            Stage.SCORE: score_key,
            Stage.CLASSIFY: classify_key,
            Stage.RENDER: compute_key(classify_key, schema.RENDER_VERSION),
        }


def compute_ingest_key(fingerprint: str, change_stamp: str) -> str:
    """Return the key of a volume that is read from files with these digests."""
    return compute_key(fingerprint, change_stamp, schema.INGEST_VERSION)
