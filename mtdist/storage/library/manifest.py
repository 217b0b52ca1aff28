"""The manifest of a stored library, and the mapping between its stored names and Python's.

The manifest is an attribute of the root Zarr group. It lists the shards in case order. A shard is a
group with one array per column; it is named by a hash of its content, and never changes.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mtdist.adaptive.moments import Moments
from mtdist.errors import InputError
from mtdist.storage.file_store import FileStore

FORMAT_VERSION = 1
ROOT_FILE = "zarr.json"
_ROOT_ATTRIBUTE = "mtdist_library"


class LibraryNotFoundError(InputError):
    """A location has no library."""


class Shard(NamedTuple):
    """One shard's entry in the manifest."""

    name: str
    label_counts: list[int]  # by index in the manifest's classes
    moments: Moments


@dataclass
class Manifest:
    """The layout, shards and metadata of a library. A new library has no `columns` yet."""

    feature_count: int = 0
    feature_names: list[str] | None = None
    columns: list[str] = field(default_factory=list)
    is_standardized: bool = True
    classes: list[Any] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values, by their stored names

    def compute_digest(self) -> str:
        """Return a hash of the whole library; the shards' names stand for their content."""
        return _compute_digest(_encode_manifest(self))


def read_manifest(store: FileStore) -> Manifest:
    """Read and verify the manifest, or raise InputError."""
    try:
        stored = json.loads(store.read(ROOT_FILE))["attributes"][_ROOT_ATTRIBUTE]
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{store.url} has library format {version}, and this version of mtdist reads "
                f"format {FORMAT_VERSION}; upgrade mtdist"
            )
        if stored.pop("digest") != _compute_digest(stored):
            raise ValueError("the digest does not match")
        return _decode_manifest(stored)
    except FileNotFoundError:
        raise LibraryNotFoundError(
            f"{store.url} has no library; create one with `mtdist library build`"
        ) from None
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{store.url} is not an mtdist library, or it is corrupt") from None


def write_manifest(store: FileStore, manifest: Manifest) -> None:
    """Replace the manifest in one atomic write."""
    stored = _encode_manifest(manifest)
    attributes = {_ROOT_ATTRIBUTE: stored | {"digest": _compute_digest(stored)}}
    root = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    store.write(ROOT_FILE, json.dumps(root).encode(), durable=True)


def _encode_manifest(manifest: Manifest) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "width": manifest.feature_count,
        "feature_names": manifest.feature_names,
        "columns": manifest.columns,
        "standardise": manifest.is_standardized,
        "classes": manifest.classes,
        "about": manifest.metadata,
        "shards": [
            {
                "name": shard.name,
                "labels": shard.label_counts,
                "cases": shard.moments.case_count,
                "mean": shard.moments.mean.tolist(),
                "squares": shard.moments.sum_of_squares.tolist(),
            }
            for shard in manifest.shards
        ],
    }


def _decode_manifest(stored: dict[str, Any]) -> Manifest:
    return Manifest(
        feature_count=stored["width"],
        feature_names=stored["feature_names"],
        columns=stored["columns"],
        is_standardized=stored["standardise"],
        classes=stored["classes"],
        metadata=stored["about"],
        shards=[
            Shard(
                shard["name"],
                shard["labels"],
                Moments(shard["cases"], np.array(shard["mean"]), np.array(shard["squares"])),
            )
            for shard in stored["shards"]
        ],
    )


def _compute_digest(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
