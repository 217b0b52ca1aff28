"""The record that a run leaves of itself. It has no paths, which may hold patients' names."""

import platform
import time
from collections import Counter
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from mtdist import __version__, schema
from mtdist.incremental.request import RunRequest
from mtdist.storage.cohort.runs import list_run_numbers, write_run
from mtdist.storage.file_store import FileStore


class RunRecord:
    """A run's run.json. It is written at once as `running`, which is how a killed run leaves it.

    Parameters
    ----------
    store : FileStore
        The cohort.
    request : RunRequest
        The run's arguments.
    """

    def __init__(self, store: FileStore, request: RunRequest) -> None:
        self._store, self._start_time = store, time.perf_counter()
        self._scan_counts: Counter[str] = Counter()
        self._stage_seconds: Counter[str] = Counter()
        self.number = max(list_run_numbers(store), default=0) + 1
        self.document: dict[str, Any] = {
            "run": self.number,
            "command": request.command,
            "state": "running",
            "started": _format_current_time(),
            "versions": {
                "mtdist": __version__,
                "python": platform.python_version(),
                **{name: version(name) for name in ("numpy", "scipy", "numba", "zarr", "dask")},
                "stages": {
                    "ingest": schema.INGEST_VERSION,
                    "detect": schema.DETECT_VERSION,
                    "score": schema.SCORE_VERSION,
                },
            },
            "parameters": {
                "sources": len(request.sources),
                "manifest": request.manifest is not None,
                "report": request.report,
                "verify": request.verify,
                "timeout": request.timeout,
            },
            **dict.fromkeys(["model", "model_description", "library", "threshold"]),
        }
        self.write_document()

    def write_document(self, **changes: Any) -> None:
        """Change fields of the record, and write it."""
        self.document |= changes
        write_run(self._store, self.document)

    def add_scan(self, stage_seconds: dict[str, float]) -> None:
        """Count the stages that one scan went through."""
        self._scan_counts.update(stage_seconds.keys())
        self.add_seconds(stage_seconds)

    def add_seconds(self, stage_seconds: dict[str, float]) -> None:
        """Add to the time of each stage."""
        self._stage_seconds.update(stage_seconds)

    def finish_run(self, state: str, **changes: Any) -> None:
        """Write the record with its final state, counts and times."""
        self.write_document(
            state=state,
            ended=_format_current_time(),
            seconds=round(time.perf_counter() - self._start_time, 3),
            done=dict(self._scan_counts),
            stage_seconds={stage: round(total, 3) for stage, total in self._stage_seconds.items()},
            **changes,
        )


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
