"""Drive one run: plan, send the scans to workers, commit their records, and publish the tables."""

import logging
import os
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from typing import Any

from mtdist.errors import InputError
from mtdist.execution.executor import Executor, TaskFailure
from mtdist.imaging.filesystem import format_error, get_entry, is_url, make_absolute
from mtdist.incremental.cohort_plan import CohortPlan
from mtdist.incremental.config import RunConfig, ScoringConfig
from mtdist.incremental.entry_points import run_scan_task
from mtdist.incremental.exam_plan import plan_exams, run_exams
from mtdist.incremental.exclusion import VOXELS_PREFIX, Exclusions, extend_exclusion
from mtdist.incremental.manifest import Manifest, resolve_links
from mtdist.incremental.monitoring import compare_with_last_run, register_scans
from mtdist.incremental.overrides import CohortOverrides
from mtdist.incremental.request import RunRequest
from mtdist.incremental.run_record import RunRecord
from mtdist.incremental.scoring import delete_unused_models, install_model, resolve_scoring
from mtdist.incremental.source_index import SourceIndex
from mtdist.incremental.tasks import ScanOutcome
from mtdist.incremental.worker_access import find_access_error
from mtdist.schema import Problem, Stage
from mtdist.storage.cohort.candidate_lists import read_candidate_lists, write_candidate_lists
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.publishing import publish_tables, write_statuses
from mtdist.storage.cohort.result_tables import CorruptFindingsError, ResultTables
from mtdist.storage.cohort.scan_index import read_scan_index, write_scan_index
from mtdist.storage.cohort.scans import ScanDirectory
from mtdist.storage.cohort.status import make_waiting_row
from mtdist.storage.file_store import StorageError

log = logging.getLogger("mtdist")


class RunDriver:
    """The part of a run that executes in the command's process.

    Constructing it validates the request, and changes nothing.

    Parameters
    ----------
    request : RunRequest
        The run's arguments.
    cohort : Cohort
        The cohort. `execute_plan` needs its lease.
    executor : Executor
        Where the tasks run.
    """

    def __init__(self, request: RunRequest, cohort: Cohort, executor: Executor) -> None:
        self.request, self.cohort, self.executor = request, cohort, executor
        self.source_paths = [_resolve_source(os.fspath(source)) for source in request.sources]
        self.manifest = Manifest(request.manifest, self.source_paths)
        if request.reads_sources and not self.source_paths:
            if not self.manifest.rows:
                raise InputError("give at least one source, or a `manifest`")
            self.source_paths = [
                path for path in self.manifest.rows if is_url(path) or os.path.exists(path)
            ]
        self.overrides = CohortOverrides(request, cohort)
        self.scoring = resolve_scoring(request, cohort) if request.computes_scores else None
        self.config = RunConfig(
            cohort.url,
            cohort.compute_digest("salt", ""),
            request.last_stage,
            self.scoring.config if self.scoring else ScoringConfig(),
            self.overrides.mask_setting,
            frozenset(each for each in cohort.state.excluded_digests if VOXELS_PREFIX in each),
        )
        scoring_key = self.scoring.config.key if self.scoring else cohort.state.scoring_key
        self.tables = ResultTables(cohort.store, cohort.state, scoring_key)
        self.sources = SourceIndex(
            cohort, self.manifest, self._start_workers, self._preload_modules
        )
        self.plan = CohortPlan(cohort, self.config, self.sources, self.overrides, self.tables)
        self._origins = {
            path: cohort.compute_digest("origin", resolve_links(path)) for path in self.source_paths
        }
        self._are_workers_validated = False
        self._commit_count = 0

    def make_plan(self) -> CohortPlan:
        """Discover the scans in the sources, and compare them with the cohort's records."""
        exclude = [self.cohort.url, *self._list_setting_paths()]
        self.sources.discover_scans(self.source_paths, exclude, use_cache=not self.request.verify)
        self.plan.plan_all(set(self._origins.values()), self.request.verify)
        if not len(self.tables) and not self.plan.plans:
            self.validate_sources()
        return self.plan

    def validate_sources(self) -> None:
        """Raise if the sources hold no scan, or if one that held scans is now empty."""
        empty_paths = [path for path in self._origins if path not in self.sources.nonempty_roots]
        # A source inside another is listed as a part of that one.
        lost_paths = [
            path
            for path in empty_paths
            if self._origins[path] in self.plan.known_origins
            and not any(path.startswith(root + os.sep) for root in self.sources.nonempty_roots)
        ]
        if lost_paths:
            raise InputError(
                f"{lost_paths[0]} held scans and now holds none: is it mounted? The cohort's "
                "results are kept"
            )
        if self.request.reads_sources and not self.sources.scan_digests:
            paths = self.source_paths or list(self.manifest.rows)
            raise InputError(f"no CT scan was found in {', '.join(paths[:3])}")

    def execute_plan(self, record: RunRecord) -> None:
        """Run the planned tasks, and publish the tables even if the run is interrupted."""
        cohort, plan = self.cohort, self.plan
        self._describe_plan(record)
        self._clean_up_records()
        if plan.plans:
            self._start_workers(len(plan))
        if self.request.verify:
            self.tables.exam_summaries.clear()
        if self.scoring:
            install_model(cohort, self.scoring, self.config, self.executor)
        if plan.plans:
            self._show_waiting_scans()
        previous_state, previous_lists = cohort.state, read_candidate_lists(cohort.store)
        self._remember_settings()
        try:
            invalidated = self._run_tasks(record)
            # The one repair rule: a checksum failure invalidates its stage, which is planned again.
            # The first pass repairs what the scans' tasks found, the second what later steps found.
            for _ in range(2):
                plan.plan_again(invalidated)
                self._run_tasks(record)
                if not (invalidated := self._run_exams(record) or self._publish_tables(record)):
                    break
            else:
                raise InputError("stored results were corrupt: run again to make them anew")
        except BaseException as error:
            with suppress(InputError):
                if isinstance(error, StorageError) and not self._commit_count:
                    cohort.update_state(**vars(previous_state))
                    write_candidate_lists(cohort.store, previous_lists)
                    self.tables = ResultTables.from_records(cohort.store, cohort.state)
                    record.document["model"] = cohort.state.model_digest
                self._publish_tables(record)
            raise
        record.write_document()
        delete_unused_models(cohort)

    def record_problems(self, record: RunRecord) -> None:
        """Count new and old problems in the run's record, and remember them for the next run."""
        counts, index = compare_with_last_run(
            self.cohort, self.tables, self.plan.vanished, self.sources.scan_digests
        )
        record.write_document(**counts)
        write_scan_index(self.cohort.store, index)

    def _list_setting_paths(self) -> list[str]:
        """Return the local masks and library, which workers read and discovery skips."""
        paths = [self.request.masks or self.overrides.mask_directory, self.config.scoring.library]
        return [os.path.abspath(path) for path in paths if path and os.path.exists(path)]

    def _preload_modules(self) -> None:
        self.executor.preload_modules(*self.request.worker_modules)

    def _start_workers(self, task_count: int | None = None) -> Executor:
        self._preload_modules()
        if not self._are_workers_validated:
            paths = self.sources.sample_files | {path: path for path in self._list_setting_paths()}
            check = partial(find_access_error, self.cohort.url, self.config.salt_digest, paths)
            self.executor.validate_workers(check, task_count)
            self._are_workers_validated = True
        return self.executor

    def _describe_plan(self, record: RunRecord) -> None:
        reason_counts = Counter(plan.reason.value for plan in self.plan.plans.values())
        changes: dict[str, Any] = {
            "planned": dict(reason_counts),
            "exams_done": 0,
            "skipped_files": dict(self.sources.skipped_counts),
            "unreadable_files": self.sources.unreadable_count,
            "scans_of_removed_patients": self.plan.excluded_count,
        }
        record.document["parameters"] |= {
            "masks": self.overrides.has_masks,
            "candidates": bool(self.overrides.candidate_lists),
        }
        if self.scoring:
            log.info("Scoring with %s: %s", self.scoring.label, self.scoring.description)
            changes |= {
                "model": self.config.scoring.model_digest,
                "model_description": self.scoring.description,
                "library": self.config.scoring.library_key or None,
                "threshold": self.config.scoring.threshold,
            }
        record.write_document(**changes)
        if self.plan.excluded_count:
            log.info("Scans of removed patients, which are left out: %d", self.plan.excluded_count)
        if reason_counts:
            log.info("To do: %s", ", ".join(f"{n} {reason}" for reason, n in reason_counts.items()))
        else:
            log.info("No scan is new or out of date")

    def _clean_up_records(self) -> None:
        """Delete what killed tasks left, and forget degraded sources that have gone."""
        self.cohort.check_lease()
        for scan_digest, names in self.plan.orphans.items():
            ScanDirectory(self.cohort.store, scan_digest).delete_orphans(names)
        for scan_digest in self.plan.recovered:
            directory = ScanDirectory(self.cohort.store, scan_digest)
            if record := directory.read_record():
                record.source_problem = None
                directory.write_record(record)
                self.tables.add_record(scan_digest, record)

    def _show_waiting_scans(self) -> None:
        """Until its task is done, a scan's earlier status and findings are not current."""
        for scan_digest, plan in self.plan.plans.items():
            if set(plan.stages) - {Stage.RENDER}:
                record = self.plan.make_task(scan_digest).record
                self.tables.add_row(scan_digest, make_waiting_row(record, plan.reason))
        register_scans(self.cohort, self.tables)
        write_statuses(self.cohort, self.tables)

    def _remember_settings(self) -> None:
        """Store the run's settings. From here on, only findings made with them are current."""
        if self.request.library:
            self.cohort.add_library(self.request.library)
        excluded_digests = self.cohort.state.excluded_digests
        lists = self.overrides.candidate_lists
        write_candidate_lists(
            self.cohort.store, {key: lists[key] for key in lists if key not in excluded_digests}
        )
        self.cohort.update_state(
            mask_directory=self.overrides.mask_directory,
            mask_setting=self.overrides.mask_setting,
            **(self.scoring.to_state_changes() if self.scoring else {}),
        )

    def _run_tasks(self, run_record: RunRecord) -> list[str]:
        """Run the plan, and return the digests of the scans that must be planned again."""
        scan_digests, invalidated = list(self.plan.plans), []
        if scan_digests:
            self._start_workers(len(scan_digests))
        function = partial(run_scan_task, self.config)
        stream = self.executor.stream_tasks(function, self.plan, "Scans", self.request.timeout)
        with closing(stream):
            for index, result in stream:
                scan_digest = scan_digests[index]
                if isinstance(result, TaskFailure):
                    result = self._make_failed_outcome(scan_digest, result)
                if result.excluded_digest:
                    self._exclude_source(scan_digest, result)
                    run_record.document["scans_of_removed_patients"] += 1
                    continue
                self.cohort.commit_record(result.record)
                self._commit_count += 1
                run_record.add_scan(result.stage_seconds)
                self.tables.add_record(scan_digest, result.record)
                if result.is_invalidated:
                    invalidated.append(scan_digest)
        return invalidated

    def _run_exams(self, run_record: RunRecord) -> list[str]:
        """Run the outdated exams, and return the digests of the scans to plan again."""
        if not (tasks := plan_exams(self.tables)):
            return []
        executor = self._start_workers(len(tasks))
        corrupt_stages = run_exams(self.cohort, self.tables, self.config, executor, tasks)
        run_record.document["exams_done"] += len(tasks)
        return self._invalidate_stages(
            {
                self.cohort.get_scan_digest(scan_id): stage
                for scan_id, stage in corrupt_stages.items()
            }
        )

    def _invalidate_stages(self, stages: dict[str, Stage]) -> list[str]:
        for scan_digest, stage in stages.items():
            if record := ScanDirectory(self.cohort.store, scan_digest).read_record():
                self.tables.exam_summaries.pop(
                    self.tables.get_row(record.scan_id)["exam_digest"], None
                )
                record.invalidate_from(stage)
                self.cohort.commit_record(record)
                self.tables.add_record(scan_digest, record)
        return list(stages)

    def _make_failed_outcome(self, scan_digest: str, failure: TaskFailure) -> ScanOutcome:
        task = self.plan.make_task(scan_digest)
        stage = task.plan.stages[0] if task.plan.stages else Stage.DETECT
        task.record.set_failure(stage, Problem(failure.code, f"the task {failure.reason}"))
        return ScanOutcome(task.record)

    def _exclude_source(self, scan_digest: str, outcome: ScanOutcome) -> None:
        """Remember files that hold a removed patient's voxels, so that they are not read again."""
        patient_key = Exclusions(self.cohort.state).find_patient_key([outcome.excluded_digest])
        source = self.sources.get_scan(scan_digest)
        assert patient_key and source
        extend_exclusion(self.cohort, patient_key, [source.fingerprint])
        self.tables.discard_scan(outcome.record.scan_id)
        ScanDirectory(self.cohort.store, scan_digest).delete_all()
        index = read_scan_index(self.cohort.store)
        index.pop(scan_digest, None)
        write_scan_index(self.cohort.store, index)

    def _publish_tables(self, run_record: RunRecord) -> list[str]:
        """Publish the tables, or invalidate and return the scans whose findings are corrupt."""
        try:
            run_number = publish_tables(self.cohort, self.tables, run_record.number)
        except CorruptFindingsError as error:
            return self._invalidate_stages(dict.fromkeys(error.scan_digests, Stage.CLASSIFY))
        run_record.document["tables"] = run_number
        return []


def _resolve_source(source: str) -> str:
    """Return a source as an absolute path or a URL, and raise if it is not there."""
    path = make_absolute(source)
    try:
        get_entry(path)
    except FileNotFoundError:
        raise InputError(f"{source!r}: there is no such file or directory") from None
    except Exception as error:  # each remote file system has its own exception classes
        raise InputError(f"{source!r} cannot be read: {format_error(error)}") from None
    return path
