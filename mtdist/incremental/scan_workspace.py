"""The data of one scan while its task runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property
from typing import Any

import pandas as pd

from mtdist._numeric.threads import get_thread_count, limit_threads
from mtdist.imaging.volume import Volume
from mtdist.incremental.config import RunConfig
from mtdist.incremental.scoring import load_detector
from mtdist.incremental.tasks import ScanTask
from mtdist.incremental.worker_access import open_cohort_on_worker
from mtdist.storage.cohort.csv_tables import parse_findings
from mtdist.storage.volumes import DamagedVolume


class ScanWorkspace:
    """The inputs of the stages. A stage assigns what it made, and the rest is read on first use.

    Parameters
    ----------
    config : RunConfig
        The run's configuration.
    task : ScanTask
        The task. Its record stays unchanged, and `record` is a copy of it.
    background : ThreadPoolExecutor
        It writes the volume while the later stages run.
    """

    def __init__(self, config: RunConfig, task: ScanTask, background: ThreadPoolExecutor) -> None:
        self.config, self.task = config, task
        self.cohort = open_cohort_on_worker(config.cohort_url, config.salt_digest)
        self.record = deepcopy(task.record)
        self.directory = self.cohort.get_scan_directory(self.record.scan_id)
        self.volume_write: Future[str] | None = None  # gives the stored volume's name
        self._background = background

    @cached_property
    def volume(self) -> Volume:
        """The CT volume."""
        if self.record.is_volume_corrupt:
            raise DamagedVolume("the stored volume is corrupt")
        return self.directory.open_volume(self.record.files["volume"])

    @cached_property
    def lumen(self) -> Volume:
        """The mask of the searched lumen."""
        return self.directory.read_lumen(self.record.files["lumen"])

    @cached_property
    def centerline(self) -> pd.DataFrame:
        """The centerline from the rectum to the cecum."""
        return self.directory.read_table(self.record.files["centerline"])

    @cached_property
    def candidates(self) -> pd.DataFrame:
        """The candidates' positions, sizes and features."""
        return self.directory.read_table(self.record.files["candidates"])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The model's scores."""
        return self.directory.read_table(self.record.files["scores"])

    @cached_property
    def findings(self) -> pd.DataFrame:
        """The findings, best first, with all columns of the candidates."""
        findings = parse_findings(self.directory.read_bytes(self.record.files["findings"]))
        findings.index = findings["candidate"].to_numpy()
        # The candidates' positions and sizes are not rounded.
        extra_columns = findings.columns.difference(self.candidates.columns)
        return findings[extra_columns].join(self.candidates)

    @cached_property
    def detector(self) -> Any:
        """The run's model."""
        return load_detector(self.cohort, self.config.scoring)

    def start_volume_write(self) -> None:
        """Store `volume`, in the background if the task has more than one thread."""
        thread_count = get_thread_count()

        def write_volume(volume: Volume) -> str:
            with limit_threads(thread_count):
                return self.directory.write_volume(volume)

        self.volume_write = self._background.submit(write_volume, self.volume)
        if thread_count == 1:
            self.volume_write.result()
