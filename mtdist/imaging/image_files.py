"""Read NIfTI, NRRD and MetaImage files as slice stacks."""

import os
import re
import threading

import numpy as np

from mtdist._numeric.threads import map_threads, split_range
from mtdist.errors import InputError
from mtdist.imaging.headers import IMAGE_SUFFIX
from mtdist.imaging.image_stream import ImageStream
from mtdist.imaging.intensities import SIGNED_PIXELS_NOTE, correct_signedness, rescale_slice
from mtdist.imaging.itk_formats import open_itk_image
from mtdist.imaging.nifti import open_nifti
from mtdist.imaging.stack import SliceStack, allocate_slices, compute_normal
from mtdist.schema import Problem, ReasonCode

SLAB_VOXELS = 1 << 21
# A CT has lower values than a mask or, if it is shifted, more distinct ones.
MIN_MASK_VALUE = -200
MAX_MASK_LABELS = 256


def read_image(path: str, as_mask: bool = False) -> SliceStack:
    """Read an image file. An `InputError` names the file, but not its directory."""
    name = os.path.basename(path)
    if not IMAGE_SUFFIX.search(name):
        raise InputError("expected a NIfTI, NRRD or MetaImage file")
    is_nifti = re.search(r"\.(nii|hdr)(\.gz)?$", name, re.IGNORECASE)
    try:
        with open_nifti(path) if is_nifti else open_itk_image(path) as image:
            return _read_stack(image, as_mask)
    except InputError as error:
        raise InputError(f"{name}: {error}", error.code) from None
    except MemoryError:
        raise
    except Exception as error:  # parsers raise many types for arbitrary bytes
        cause = getattr(error, "strerror", None) or "the file is corrupt or truncated"
        raise InputError(f"{name}: {cause}", ReasonCode.CORRUPT_SLICES) from None


def _read_stack(image: ImageStream, as_mask: bool) -> SliceStack:
    shape, affine = image.shape, image.affine
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) < 1e-12:
        raise InputError("its spacing or orientation is invalid", ReasonCode.UNKNOWN_GEOMETRY)
    column_step, row_step, slice_step, origin = affine[:3].T
    step_mm = float(slice_step @ compute_normal(row_step, column_step))
    order = np.arange(shape[0])[:: 1 if step_mm > 0 else -1]
    positions_mm = origin + order[:, None] * slice_step
    hu = allocate_slices(shape, positions_mm, row_step, column_step)
    ranges = split_range(shape[0], -(-SLAB_VOXELS // (shape[1] * shape[2])))
    pending_ranges, read_lock = iter(ranges), threading.Lock()
    notes = set()

    def convert_next_slab(_: object) -> int:
        # One thread reads and decompresses the next slab while the others convert theirs.
        with read_lock:
            start, stop = next(pending_ranges)
            slab = image.read_slab(start, stop)
        if as_mask:
            hu[order[start:stop]] = _binarize_mask(slab * image.slope + image.intercept)
            return 0
        invalid_count = 0
        for stored, index in zip(slab, order[start:stop], strict=True):
            corrected = correct_signedness(stored, image.slope, image.intercept)
            if corrected is not stored:
                notes.add(SIGNED_PIXELS_NOTE)
            invalid_count += rescale_slice(corrected, image.slope, image.intercept, hu[index])
        return invalid_count

    problems = []
    if invalid_count := sum(map_threads(convert_next_slab, ranges)):
        message = f"{invalid_count:,} of its voxels are not finite and were not searched"
        problems.append(Problem(ReasonCode.INVALID_INTENSITIES, message))
    if image.geometry_fault:
        message = f"{image.geometry_fault}, so sizes and positions are unreliable"
        problems.append(Problem(ReasonCode.UNKNOWN_GEOMETRY, message))
    return SliceStack(
        hu=hu,
        positions_mm=positions_mm,
        row_step=row_step,
        column_step=column_step,
        thickness_mm=np.full(shape[0], abs(step_mm)),
        slice_numbers=(order + 1).tolist(),
        problems=problems,
        notes=[*image.notes, *notes],
    )


def _binarize_mask(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values)
    sample = values.ravel()[:: values.size // 20_000 | 1]
    if values.min() < MIN_MASK_VALUE or len(np.unique(np.rint(sample))) > MAX_MASK_LABELS:
        raise InputError(
            f"its values ({values.min():g} to {values.max():g}) are those of a CT; expected 0 "
            "outside the lumen and a label inside it"
        )
    return values != 0
