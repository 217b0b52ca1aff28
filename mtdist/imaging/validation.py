"""Check whether a stack's slices sample the patient completely and finely enough."""

import numpy as np

from mtdist.imaging.stack import SliceStack
from mtdist.imaging.volume import NOT_SCANNED
from mtdist.schema import Problem, ReasonCode

# Slices of 3 mm pass, with a margin.
MAX_SPACING_MM = 3.2
MIN_SPACING_MM = 0.1
MIN_INTERLEAVED_SLICES = 10
_SAMPLES_PER_SIDE = 48


def find_stack_problems(stack: SliceStack) -> list[Problem]:
    """Return the problems that the reader recorded, and those of the sampling and content."""
    return [
        *_check_slice_profile(stack),
        *stack.problems,
        *_check_pixel_spacing(stack),
        *_check_slice_content(stack.hu),
    ]


def _check_slice_profile(stack: SliceStack) -> list[Problem]:
    """Check the original steps and thickness, which the volume's spacing no longer shows."""
    steps, coverage = stack.steps_mm, stack.coverage_mm
    skips_numbers = stack.number_steps > 1
    is_missing = stack.is_uneven | (stack.is_gap & skips_numbers)
    problems = []
    for index in np.flatnonzero(is_missing).tolist():
        subject = "slices are"
        if skips_numbers[index]:
            low, high = np.sort(np.array(stack.slice_numbers[index : index + 2])) + [1, -1]
            subject = f"slice {low} is" if low == high else f"slices {low}-{high} are"
        message = f"{subject} missing {_format_range(stack, index, index + 1)}"
        problems.append(Problem(ReasonCode.MISSING_SLICES, message))

    limit = f"over the limit of {MAX_SPACING_MM:g} mm"
    is_coarse = ~is_missing & (steps > MAX_SPACING_MM + 0.01)
    if len(indices := np.flatnonzero(is_coarse)):
        location = _format_range(stack, indices[0], indices[-1] + 1)
        message = f"slices are up to {steps[indices].max():.1f} mm apart {location}, {limit}"
        problems.append(Problem(ReasonCode.THICK_SLICES, message))
    elif len(indices := np.flatnonzero(stack.thickness_mm > MAX_SPACING_MM + 0.01)):
        location = _format_range(stack, indices[0], indices[-1])
        message = f"slices are up to {stack.thickness_mm.max():g} mm thick {location}, {limit}"
        problems.append(Problem(ReasonCode.THICK_SLICES, message))

    # Skipped numbers confirm that slices were dropped, so less unsampled tissue is needed.
    max_steps = np.where(skips_numbers, 1.1, 1.5) * coverage + 0.1
    is_sparse = ~is_missing & ~is_coarse & (coverage > 0) & (steps > max_steps)
    if len(indices := np.flatnonzero(is_sparse)):
        index = indices[steps[indices].argmax()]
        message = (
            f"slices are missing {_format_range(stack, indices[0], indices[-1] + 1)}: they are "
            f"{steps[index]:.1f} mm apart but only {coverage[index]:g} mm thick"
        )
        problems.append(Problem(ReasonCode.MISSING_SLICES, message))
    return problems


def _format_range(stack: SliceStack, first_index: int, last_index: int) -> str:
    axis = int(np.abs(stack.normal).argmax())
    center = np.subtract(stack.hu.shape[1:], 1) / 2 @ [stack.row_step, stack.column_step]
    first, last = (stack.positions_mm[[first_index, last_index]] + center)[:, axis]
    return f"between {'xyz'[axis]} = {first:.1f} and {last:.1f} mm"


def _check_pixel_spacing(stack: SliceStack) -> list[Problem]:
    spacing_mm = np.linalg.norm([stack.row_step, stack.column_step], axis=1).max()
    if spacing_mm < MIN_SPACING_MM:
        message = f"its pixels are {spacing_mm:.2g} mm apart: check the unit of its spacing"
        return [Problem(ReasonCode.UNKNOWN_GEOMETRY, message)]
    return []


def _check_slice_content(hu: np.ndarray) -> list[Problem]:
    row_stride, column_stride = (-(-length // _SAMPLES_PER_SIDE) for length in hu.shape[1:])
    sample = hu[:, ::row_stride, ::column_stride].copy()
    minima = sample.min((1, 2), where=sample > NOT_SCANNED, initial=2**15 - 1)
    maxima = sample.max((1, 2))
    problems = []

    # Uncompressed pixels have no checksum, and an interrupted copy can leave zeros instead.
    # Blank slices at the ends may be padding.
    nonblank = np.flatnonzero(minima < maxima)
    inner = range(nonblank[0], nonblank[-1]) if len(nonblank) else ()
    blank_count = sum(minima[index] == maxima[index] and not np.ptp(hu[index]) for index in inner)
    if blank_count:
        message = f"{blank_count} of its inner slices are blank"
        problems.append(Problem(ReasonCode.BLANK_SLICES, message))

    # Two acquisitions that were saved as one series interleave when they are sorted by position.
    lag_1, lag_2 = (
        np.abs(np.subtract(sample[lag:], sample[:-lag], dtype=np.int32)).mean((1, 2))
        for lag in (1, 2)
    )
    interleaved_count = np.count_nonzero(np.minimum(lag_1[1:], lag_1[:-1]) > 2 * lag_2 + 10)
    if interleaved_count >= MIN_INTERLEAVED_SLICES:
        message = f"{interleaved_count} of its slices alternate between two different scans"
        problems.append(Problem(ReasonCode.MIXED_ACQUISITIONS, message))
    return problems
