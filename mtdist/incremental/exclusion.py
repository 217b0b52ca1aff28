"""Recognize the scans of removed patients, by salted digests of their ids, files and voxels."""

from collections import defaultdict
from collections.abc import Iterable

from mtdist.incremental.identity import Identity, is_same_person
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.records import ScanRecord
from mtdist.storage.cohort.state import CohortState

VOXELS_PREFIX = "voxels-"


def compute_voxels_digest(cohort: Cohort, volume_digest: str) -> str:
    """Return the digest by which a removed patient's volume is recognized under any name."""
    return VOXELS_PREFIX + cohort.compute_digest("voxels", volume_digest)


def list_record_digests(cohort: Cohort, record: ScanRecord) -> set[str]:
    """Return the digests of a stored scan's id, source files and voxels."""
    digests = {cohort.get_scan_digest(record.scan_id)}
    if record.ingest:
        digests |= {record.fingerprint, compute_voxels_digest(cohort, record.ingest.digest)}
    return digests


def extend_exclusion(cohort: Cohort, patient_key: str, digests: Iterable[str]) -> None:
    """Add digests to those by which a removed patient is recognized."""
    removed = cohort.state.removed_patients
    extended = sorted({*removed[patient_key], *digests})
    cohort.update_state(removed_patients=removed | {patient_key: extended})


class Exclusions:
    """A lookup of the removed patients in a cohort's state.

    Parameters
    ----------
    state : CohortState
        The state, whose `removed_patients` are keyed by the digest of their id.
    """

    def __init__(self, state: CohortState) -> None:
        self._identities = state.removed_identities
        self._keys_by_digest: dict[str, list[str]] = defaultdict(list)
        for patient_key, digests in state.removed_patients.items():
            for digest in digests:
                self._keys_by_digest[digest].append(patient_key)

    def list_identities(self, patient_digest: str) -> list[Identity]:
        """Return the identities of the removed people who had this patient id."""
        keys = self._keys_by_digest.get(patient_digest, ())
        return [identity for key in keys for identity in self._identities.get(key, ())]

    def find_patient_key(
        self,
        scan_digests: Iterable[str],
        patient_digest: str = "",
        identity: Identity | None = None,
    ) -> str | None:
        """Return the key of the removed patient whom a scan belongs to, or None.

        Parameters
        ----------
        scan_digests : iterable of str
            Digests of the scan's id, files or voxels.
        patient_digest : str, optional
            The digest of its patient id.
        identity : sequence of str, optional
            It tells another person with the same patient id from the removed one.
        """
        for digest in scan_digests:
            if digest in self._keys_by_digest:
                return self._keys_by_digest[digest][0]
        for key in self._keys_by_digest.get(patient_digest, ()):
            if identity is None or key not in self._identities:
                return key
            if any(is_same_person(identity, removed) for removed in self._identities[key]):
                return key
        return None
