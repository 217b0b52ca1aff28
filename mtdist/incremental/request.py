"""The arguments of one run. This module imports nothing heavy."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from mtdist.errors import InputError
from mtdist.schema import Stage

if TYPE_CHECKING:
    from mtdist.storage.model.file import Model
    from mtdist.storage.tables import TableSource

PathLike = str | os.PathLike[str]

DEFAULT_TIMEOUT_SECONDS = 1800.0


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `run`, `ingest`, `detect` or `score`.

    For a setting that the cohort remembers, None keeps it and False resets it.
    """

    command: Literal["run", "ingest", "detect", "score"]
    cohort: PathLike
    sources: list[PathLike] = field(default_factory=list)
    manifest: TableSource | None = None
    masks: PathLike | Literal[False] | None = None
    candidates: TableSource | Literal[False] | None = None
    model: Model | None = None
    library: PathLike | Literal[False] | None = None
    threshold: float | Literal[False] | None = None
    false_marks_per_scan: float | None = None
    report: bool = False
    verify: bool = False
    timeout: float = DEFAULT_TIMEOUT_SECONDS

    def __post_init__(self) -> None:
        if not self.timeout > 0:
            raise InputError(f"`timeout` must be > 0 seconds, got {self.timeout:g}")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise InputError(f"`threshold` must be finite, got {self.threshold:g}")
        if (rate := self.false_marks_per_scan) is not None:
            if not 0 < rate < math.inf:
                raise InputError(f"`false_marks_per_scan` must be finite and > 0, got {rate}")
            if self.threshold is not None:
                raise InputError("give only one of `threshold` and `false_marks_per_scan`")
        # A shell script passes an empty string for a variable that is not set.
        for name in ("cohort", "manifest", "masks", "candidates", "model", "library"):
            if isinstance(value := getattr(self, name), str) and not value:
                raise InputError(f"`{name}` must be a path, got an empty string")
        if "" in self.sources:
            raise InputError("a source must be a path, got an empty string")

    @property
    def reads_sources(self) -> bool:
        """Whether the command discovers and ingests scans."""
        return self.command in ("run", "ingest")

    @property
    def computes_scores(self) -> bool:
        """Whether the command needs a model."""
        return self.command in ("run", "score")

    @property
    def last_stage(self) -> Stage:
        """The last stage that the command runs."""
        if not self.computes_scores:
            return Stage(self.command)
        return Stage.RENDER if self.report else Stage.CLASSIFY

    @property
    def worker_modules(self) -> list[str]:
        """The modules that local workers should import before they fork."""
        modules = ["mtdist.incremental.exam_stage", "pyarrow.parquet", "scipy.linalg", "joblib"]
        if self.reads_sources:
            modules.append("mtdist.imaging.dicom.series")
        if self.computes_scores:
            modules += ["mtdist.massive.detector", "mtdist.regression.inference"]
        if self.report:
            modules.append("mtdist.report.assets")
        return modules
