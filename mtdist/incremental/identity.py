"""Tell apart people who share a PatientID, by salted digests of issuer, birth date and sex."""

import re
from collections.abc import Iterable, Sequence

from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.records import compute_key

Identity = Sequence[str]  # a digest for each attribute; "" where the files lack it

SUFFIX_SEPARATOR = "~"
_PLACEHOLDER_ID = re.compile(
    r"anon(ymous|ymi[sz]ed)?|de-?identified|unknown|none|null|removed|no[ _]?id|patient[ _]?id|0+",
    re.IGNORECASE,
)


def compute_identity(cohort: Cohort, patient_id: str, attributes: Iterable[str]) -> list[str]:
    """Return the digests of a patient's issuer, birth date and sex."""
    return [
        value and cohort.compute_digest("identity", f"{patient_id} {value.casefold()}")[:8]
        for value in attributes
    ]


def is_same_person(first: Identity, second: Identity) -> bool:
    """Return whether no attribute that both identities have differs."""
    return all(not a or not b or a == b for a, b in zip(first, second, strict=True))


def is_placeholder_id(patient_id: str) -> bool:
    """Return whether an id is one that anonymizers give to everybody."""
    return _PLACEHOLDER_ID.fullmatch(patient_id.strip()) is not None


def make_suffix(*parts: object) -> str:
    """Return a suffix for a patient id, which is a digest of `parts`."""
    return SUFFIX_SEPARATOR + compute_key(*parts)[:8]


def assign_suffixes(identities: Iterable[Identity]) -> dict[tuple[str, ...], str]:
    """Group the identities that share one patient id into people.

    Returns
    -------
    dict
        The suffix of each identity's person. An identity with gaps that fits two people is a
        person of its own.
    """
    people: list[tuple[str, ...]] = []
    suffixes = {}
    for identity in sorted(set(map(tuple, identities)), key=lambda each: (each.count(""), each)):
        matches = [person for person in people if is_same_person(person, identity)]
        if not matches:
            people.append(identity)
        suffixes[identity] = make_suffix(matches[0] if len(matches) == 1 else identity)
    return suffixes
