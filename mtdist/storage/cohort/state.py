"""The content of cohort.json, and the names of a cohort's files."""

import hashlib
import json
import secrets
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

from mtdist.errors import InputError
from mtdist.storage.cohort.format_1 import upgrade_state
from mtdist.storage.cohort.stored_names import stored_as, to_arguments, to_document

FORMAT_VERSION = 2
STATE = "cohort.json"


@dataclass(frozen=True)
class CohortState:
    """The settings that a cohort remembers, and its removed patients."""

    format_version: int = stored_as("format_version", FORMAT_VERSION)
    salt: str = stored_as("salt", factory=lambda: secrets.token_hex(16))

    model_name: str | None = stored_as("model", None)  # of its copy in models/, if it has one
    model_digest: str | None = stored_as("model_digest", None)
    model_description: str = stored_as("model_description", "")
    uses_starter: bool = stored_as("starter", True)
    library: str | None = stored_as("library", None)
    library_key: str = stored_as("library_key", "")
    threshold: float | None = stored_as("threshold", None)  # None for the model's or library's
    scoring_key: str | None = stored_as("scoring", None)  # findings with another are outdated
    mask_directory: str | None = stored_as("masks", None)
    mask_setting: str = stored_as("mask_setting", "")  # changes with each use of `masks`

    # By the digest of each removed patient: the digests of their ids, files and voxels.
    removed_patients: dict[str, list[str]] = stored_as("removed", factory=dict)
    # By the same key: the digests of issuer, birth date and sex of each of their scans.
    removed_identities: dict[str, list[list[str]]] = stored_as("removed_identities", factory=dict)
    # By the same key: the digests of the models that were trained on them.
    removed_models: dict[str, list[str]] = stored_as("removed_models", factory=dict)
    removal_time: float = stored_as("removal_time", 0.0)  # by the storage's clock
    pending_removal: list[str] = stored_as("pending_removal", factory=list)  # what is left to do

    published_tables: dict[str, Any] | None = stored_as("tables", None)
    report_key: list[Any] | None = stored_as("report", None)

    @classmethod
    def from_bytes(cls, data: bytes, url: str) -> Self:
        """Parse the cohort.json, of any released format, of the cohort at `url`."""
        try:
            document = json.loads(data)
            if (version := document["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{url} has format {version}, which needs a newer mtdist")
            arguments = to_arguments(cls, upgrade_state(document))
            return cls(**arguments | {"salt": arguments["salt"]})
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise InputError(f"{url}/{STATE} is corrupt: restore it from a backup") from None

    def to_bytes(self) -> bytes:
        """Encode the state as JSON."""
        return json.dumps(to_document(self), indent=1).encode()

    def compute_digest(self, kind: str, text: str) -> str:
        """Return a salted digest of an id or a path, which means nothing outside this cohort."""
        if kind == "patient":  # a removed patient stays excluded however their accents are typed
            text = unicodedata.normalize("NFC", text)
        salted = f"{self.salt} {kind} {text}".encode(errors="backslashreplace")
        return hashlib.sha256(salted).hexdigest()[:20]

    def compute_exam_digest(self, patient_id: str, exam_id: str) -> str:
        """Return the name of an exam's result."""
        return self.compute_digest("exam", f"{patient_id}\0{exam_id}")

    @property
    def excluded_digests(self) -> set[str]:
        """The digests by which removed patients and their scans are recognized."""
        return {digest for digests in self.removed_patients.values() for digest in digests}
