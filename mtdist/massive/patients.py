"""Salted digests of the ids of a model's training patients."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class PatientDigests:
    """A set of patients that does not contain their ids.

    Parameters
    ----------
    salt : str
        Prefixed to each id before hashing.
    digests : tuple of str
        The truncated SHA-256 digests.
    """

    salt: str
    digests: tuple[str, ...]

    @classmethod
    def of(cls, patient_ids: Iterable[str], salt: str) -> Self:
        """Hash patient ids.

        Parameters
        ----------
        patient_ids : iterable of str
            The members.
        salt : str
            Prefixed to each id.

        Returns
        -------
        PatientDigests
        """
        return cls(salt, tuple(sorted({_compute_digest(salt, patient) for patient in patient_ids})))

    def add_members(self, patient_ids: Iterable[str]) -> Self:
        """Return the union of this set and more patients.

        Parameters
        ----------
        patient_ids : iterable of str
            The new members.

        Returns
        -------
        PatientDigests
        """
        digests = {*self.digests, *self.of(patient_ids, self.salt).digests}
        return type(self)(self.salt, tuple(sorted(digests)))

    def select_members(self, patient_ids: Iterable[str]) -> list[str]:
        """Select the ids that are in the set.

        Parameters
        ----------
        patient_ids : iterable of str
            The ids to test.

        Returns
        -------
        list of str
            The distinct members, in order.
        """
        known = set(self.digests)
        return [
            patient_id
            for patient_id in dict.fromkeys(patient_ids)
            if _compute_digest(self.salt, patient_id) in known
        ]


def _compute_digest(salt: str, patient_id: str) -> str:
    return hashlib.sha256(f"{salt}:{patient_id}".encode()).hexdigest()[:32]
