"""Read and write NIfTI files with NiBabel's headers.

ITK is not used, because it reads NaN as 0 HU and rejects the affine of a tilted scan. NiBabel is
imported inside the functions, since importing it would slow every run that reads no NIfTI.
"""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from mtdist.errors import InputError
from mtdist.imaging.filesystem import PathLike
from mtdist.imaging.image_stream import (
    IDENTITY_GEOMETRY,
    NO_ORIENTATION,
    NO_VOXEL_SIZE,
    ImageStream,
    get_volume_shape,
    make_slab_reader,
)
from mtdist.imaging.volume import Volume
from mtdist.schema import ReasonCode

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SCANNER_CODE = 1
_MM_BY_UNIT_CODE = {1: 1000, 3: 0.001}
_SCANNER_MATRIX_SHAPES = {(512, 512), (768, 768), (1024, 1024)}


def write_nifti(volume: Volume, path: PathLike) -> None:
    """Write a scan or a mask as NIfTI, atomically.

    Parameters
    ----------
    volume : Volume
    path : str or path-like
        Ends in `.nii`, or in `.nii.gz` for compression. Equal volumes give equal bytes.
    """
    import nibabel

    affine = np.diag([*volume.geometry.spacing_zyx_mm[::-1], 1.0])
    affine[:3, 3] = volume.geometry.origin_zyx_mm[::-1]
    image = nibabel.Nifti1Image(np.asarray(volume.hu[:, :, :]).T, RAS_TO_LPS @ affine)
    image.set_qform(image.affine, "scanner")
    image.set_sform(image.affine, "scanner")
    image.header.set_xyzt_units("mm")
    # Discovery skips this prefix, so a concurrent run never reads a partial file.
    temp_path = Path(path).with_name(f"._{os.getpid()}{Path(path).name}")
    is_compressed = temp_path.suffix.lower() == ".gz"
    try:
        with (
            open(temp_path, "wb") as file,
            igzip.IGzipFile("", "wb", 1, file, mtime=0)
            if is_compressed
            else nullcontext(file) as out,
        ):
            image.to_stream(out)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def open_nifti(path: str) -> Iterator[ImageStream]:
    """Open a NIfTI-1 or NIfTI-2 file, or a pair of `.hdr` and `.img` files."""
    header, has_voxel_size = _read_nifti_header(path)
    dtype = header.get_data_dtype()
    shape = get_volume_shape(header.get_data_shape(), dtype.kind in "iuf")
    affine, notes = _select_affine(header)
    geometry_fault = ""
    if affine is None:
        affine, geometry_fault = np.diag([*header.get_zooms()[:3], 1.0]), NO_ORIENTATION
    elif not has_voxel_size and np.isclose(np.linalg.norm(affine[:3, :3], axis=0), 1).any():
        geometry_fault = NO_VOXEL_SIZE
    affine[:3] *= _MM_BY_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1)
    # An array that is saved with no geometry gets the identity in RAS from NiBabel, and in LPS
    # from ITK. Synthetic volumes have the second too, but not with a scanner's matrix size.
    if np.array_equal(affine, RAS_TO_LPS) or (
        np.array_equal(affine, np.eye(4)) and shape[1:] in _SCANNER_MATRIX_SHAPES
    ):
        geometry_fault = geometry_fault or IDENTITY_GEOMETRY
    slope, intercept = header.get_slope_inter()
    offset = header.get_data_offset()
    if path.lower().endswith((".hdr", ".hdr.gz")):
        data_path = _find_data_file(path)
        # Raw voxels may start with any bytes, so only a file named .gz can be compressed.
        may_be_compressed = data_path.lower().endswith(".gz")
    else:
        data_path, may_be_compressed = path, True
        offset = max(offset, header.single_vox_offset)
    with _open_decompressed(data_path, may_be_compressed) as file:
        file.seek(offset)
        read_slab = make_slab_reader(file, shape, dtype)
        yield ImageStream(
            read_slab, shape, affine, geometry_fault, slope or 1.0, intercept or 0.0, notes
        )


def _open_decompressed(path: str, may_be_compressed: bool = True) -> Any:
    """Detect gzip by content, since the suffix is often wrong. ISA-L is faster than zlib."""
    with open(path, "rb") as file:
        is_compressed = may_be_compressed and file.read(2) == b"\x1f\x8b"
    return igzip.open(path, "rb") if is_compressed else open(path, "rb")


def _find_data_file(header_path: str) -> str:
    stem = glob.escape(re.sub(r"\.hdr(\.gz)?$", "", header_path, flags=re.IGNORECASE))
    paths = glob.glob(f"{stem}.[iI][mM][gG]") + glob.glob(f"{stem}.[iI][mM][gG].[gG][zZ]")
    if not paths:
        raise InputError("its .img file is missing", ReasonCode.MISSING_SLICES)
    return paths[-1] if header_path.lower().endswith(".gz") else paths[0]


def _read_nifti_header(path: str) -> tuple[Any, bool]:
    """Return the header, and whether it had a voxel size before NiBabel replaced zeros."""
    import nibabel

    with _open_decompressed(path) as file:
        data = file.read(nibabel.Nifti2Header.sizeof_hdr)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(data):
            header = header_class(data[: header_class.sizeof_hdr], check=False)
            has_voxel_size = bool(header["pixdim"][1:4].all())
            header.check_fix(logger=logging.Logger("nifti", logging.CRITICAL))
            return header, has_voxel_size
    if nibabel.AnalyzeHeader.may_contain_header(data):
        message = "it is an Analyze file, which does not define the patient's left and right"
        raise InputError(message, ReasonCode.UNKNOWN_GEOMETRY)
    raise ValueError("no NIfTI header")


def _select_affine(header: Any) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Return the LPS affine that is most likely the scanner's, and notes on the choice."""
    sform, sform_code = header.get_sform(coded=True)
    if sform is None:
        qform, _ = header.get_qform(coded=True)
        return (None if qform is None else RAS_TO_LPS @ qform), ()
    is_identity = np.array_equal(np.abs(sform), np.eye(4))
    if header["qform_code"] == _SCANNER_CODE and (sform_code != _SCANNER_CODE or is_identity):
        qform = header.get_qform()
        if not np.allclose(qform, sform, atol=1e-3) and not np.array_equal(qform, np.eye(4)):
            return RAS_TO_LPS @ qform, ("its scanner qform was used, not its different sform",)
    return RAS_TO_LPS @ sform, ()
