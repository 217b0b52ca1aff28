"""Read a scan that `find_scans` found, or a mask."""

import os
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_128

from mtdist.errors import InputError
from mtdist.imaging.filesystem import PathLike
from mtdist.imaging.image_files import read_image
from mtdist.imaging.metadata import ScanMetadata
from mtdist.imaging.sources import ScanSource
from mtdist.imaging.stack import SliceStack
from mtdist.imaging.validation import find_stack_problems
from mtdist.imaging.volume import Volume
from mtdist.schema import Problem, ReasonCode


@dataclass(frozen=True)
class Scan:
    """A CT volume with the results of validating its source.

    No problem or note holds a directory's name or a DICOM file's name.

    Attributes
    ----------
    volume : Volume
    problems : list of Problem
        Missing slices, corrupt files and the like. Any problem makes the scan incomplete.
    notes : list of str
        Remarks that do not limit the search.
    position : str
        As in `ScanSource`.
    slice_numbers : list of int or None
        The number of the slice at each z index: None in a gap, or if the slices are not axial.
    digest : str
        A digest of the voxels and their geometry.
    metadata : ScanMetadata
    """

    volume: Volume
    problems: list[Problem]
    notes: list[str]
    position: str
    slice_numbers: list[int | None] = field(repr=False)
    digest: str = field(repr=False)
    metadata: ScanMetadata = field(repr=False)


def read_scan(source: ScanSource) -> Scan:
    """Read a scan as Hounsfield units on an LPS grid, and validate its slices.

    Parameters
    ----------
    source : ScanSource
        One of the `scans` that `find_scans` returns.

    Returns
    -------
    Scan

    Raises
    ------
    InputError
        If no slice can be read, the scan is over a size limit, or its files conflict. The `code`
        attribute gives the reason.

    Examples
    --------
    >>> import tempfile
    >>> from mtdist.imaging import Geometry, find_scans, write_nifti
    >>> volume = Volume(np.full((4, 8, 8), -1000, "i2"), Geometry((4, 8, 8), (5, 1, 1), (0, 0, 0)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_nifti(volume, f"{directory}/supine.nii.gz")
    ...     scan = read_scan(find_scans([directory]).scans[0])
    >>> scan.problems
    ['slices are up to 5.0 mm apart between z = 0.0 and 15.0 mm, over the limit of 3.2 mm']
    """
    if source.kind == "dicom":
        # Deferred, because importing pydicom would slow every run that reads no DICOM.
        from mtdist.imaging.dicom.series import read_series

        return _make_scan(read_series(source), source.position)
    scan = _make_scan(read_image(source.files[0]), source.position)
    for path in source.files[1:]:
        if not _are_equal(scan.volume, _make_scan(read_image(path), source.position).volume):
            names = " and ".join(map(os.path.basename, (source.files[0], path)))
            raise InputError(
                f"different content has one id: the images {names}; rename one, or give each a "
                "scan_id in a manifest",
                ReasonCode.SOURCE_CONFLICT,
            )
    return scan


def read_source_metadata(source: ScanSource) -> ScanMetadata:
    """Return a scan's study and scanner attributes without reading its voxels.

    Parameters
    ----------
    source : ScanSource
        A scan from `find_scans`.

    Returns
    -------
    ScanMetadata
        It is empty for an image file, and for a series whose headers cannot be read.
    """
    if source.kind != "dicom":
        return ScanMetadata()
    from mtdist.imaging.dicom.metadata import read_metadata  # pydicom is slow to import

    return read_metadata(source.files, source.position)


def read_mask(path: PathLike) -> Volume:
    """Read an image file as a binary mask on its own LPS grid.

    Parameters
    ----------
    path : str or path-like
        A NIfTI, NRRD or MetaImage file. Every value other than 0 and NaN is inside the mask.

    Returns
    -------
    Volume
        Its `hu` array holds 0 and 1.

    Raises
    ------
    InputError
        With the code `MASK_MISMATCH`, if the file cannot be read or holds CT values.
    """
    try:
        mask = read_image(os.fspath(path), as_mask=True).to_volume()
    except InputError as error:
        raise InputError(f"invalid mask: {error}", ReasonCode.MASK_MISMATCH) from None
    np.maximum(mask.hu, 0, out=mask.hu)
    return mask


def _are_equal(first: Volume, second: Volume) -> bool:
    # Formats store geometry with different precision.
    same_bounds = np.allclose(first.geometry.bounds_mm, second.geometry.bounds_mm, 0, 0.01)
    return same_bounds and np.array_equal(first.hu, second.hu)


def _make_scan(stack: SliceStack, position: str) -> Scan:
    stack.normalize_padding()
    volume = stack.to_volume()
    digest = xxh3_128(volume.hu)
    digest.update(repr(volume.geometry).encode())
    return Scan(
        volume=volume,
        problems=find_stack_problems(stack),
        notes=stack.notes,
        position=position,
        slice_numbers=stack.map_slice_numbers(volume.geometry),
        digest=digest.hexdigest(),
        metadata=stack.metadata,
    )
