"""Parallel slices at their true positions, and their conversion to a regular LPS grid."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np

from mtdist._numeric.threads import map_threads, split_range
from mtdist.errors import InputError
from mtdist.imaging.intensities import replace_padding
from mtdist.imaging.metadata import ScanMetadata
from mtdist.imaging.volume import NOT_SCANNED, Geometry, Volume
from mtdist.schema import Problem, ReasonCode

MAX_VOXELS = 1_000_000_000
# The longest side, then the other two. A whole-body scan with the widest field of view fits.
MAX_EXTENT_MM = (2500, 1200, 1200)
# A longer step is not interpolated, unless the slices are thick enough to touch.
MAX_INTERPOLATED_STEP_MM = 5.0
# Positions that are rounded to one decimal still form a regular grid.
TOLERANCE_MM = 0.1


def validate_shape(shape: tuple[int, ...]) -> None:
    """Raise `InputError` if an array of `shape` has over `MAX_VOXELS` elements."""
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        size = " x ".join(str(int(length)) for length in shape[::-1])
        message = f"{size} voxels is over the limit of {MAX_VOXELS:,} per scan"
        raise InputError(message, ReasonCode.TOO_LARGE)


def allocate_slices(
    shape: tuple[int, ...], positions_mm: np.ndarray, row_step: np.ndarray, column_step: np.ndarray
) -> np.ndarray:
    """Validate a stack's size in voxels and in mm, and return an uninitialized array for it."""
    validate_shape(shape)
    sides = [column_step * shape[2], row_step * shape[1], np.ptp(positions_mm, axis=0)]
    extent_mm = np.linalg.norm(sides, axis=1)
    if (np.sort(extent_mm)[::-1] > MAX_EXTENT_MM).any():
        raise InputError(
            f"its extent of {' x '.join(f'{side:.0f}' for side in extent_mm)} mm is over the limit "
            f"of {' x '.join(map(str, MAX_EXTENT_MM[::-1]))} mm: check the unit of its spacing",
            ReasonCode.TOO_LARGE,
        )
    # Axes that run against LPS are reversed in memory, which saves a copy later.
    row_sign, column_sign = (
        int(np.sign(step[np.abs(step).argmax()])) for step in (row_step, column_step)
    )
    return np.empty(shape, np.int16)[:, ::row_sign, ::column_sign]


def compute_normal(row_step: np.ndarray, column_step: np.ndarray) -> np.ndarray:
    """Return the slices' unit normal, with the sign that makes its largest component positive."""
    normal = np.cross(column_step, row_step)
    return normal / np.linalg.norm(normal) * np.sign(normal[np.abs(normal).argmax()])


@dataclass
class SliceStack:
    """The output of every reader. Vectors are LPS x, y, z in mm."""

    hu: np.ndarray  # (slices, rows, columns), sorted along `normal`
    positions_mm: np.ndarray  # of each slice's first voxel
    row_step: np.ndarray  # from one row to the next
    column_step: np.ndarray  # from one column to the next
    thickness_mm: np.ndarray  # of each slice; 0 if unknown
    slice_numbers: list[int | None]
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    metadata: ScanMetadata = field(default_factory=ScanMetadata)
    declared_padding_hu: tuple[float, float] | None = None

    @cached_property
    def normal(self) -> np.ndarray:
        """The slices' unit normal."""
        return compute_normal(self.row_step, self.column_step)

    @cached_property
    def steps_mm(self) -> np.ndarray:
        """The distance from each slice to the next, along the normal."""
        return np.diff(self.positions_mm @ self.normal)

    @cached_property
    def number_steps(self) -> np.ndarray:
        """The absolute difference of consecutive slice numbers, or NaN if one is unknown."""
        return np.abs(np.diff(np.array(self.slice_numbers, float)))

    @cached_property
    def coverage_mm(self) -> np.ndarray:
        """The part of each step that the slices on its two sides can cover."""
        return (self.thickness_mm[:-1] + self.thickness_mm[1:]) / 2

    @cached_property
    def is_uneven(self) -> np.ndarray:
        """Whether each step is over 1.5 times both adjacent steps, or skips slice numbers.

        The numbers reveal a case that the first rule cannot: every other slice lost in a range.
        """
        steps, number_steps = self.steps_mm, self.number_steps
        if len(steps) < 2:
            return np.zeros(len(steps), bool)
        is_uneven = steps > 1.5 * np.maximum(np.r_[0, steps[:-1]], np.r_[steps[1:], 0])
        if (number_steps == 1).any():
            median = np.median(steps[number_steps == 1])
            matches_numbers = np.isclose(steps, number_steps * median, 0.2)
            is_uneven |= (number_steps > 1) & (steps > 1.5 * median) & matches_numbers
        return is_uneven

    @cached_property
    def is_gap(self) -> np.ndarray:
        """Whether each step is filled with `NOT_SCANNED` instead of being interpolated."""
        is_long = self.steps_mm > MAX_INTERPOLATED_STEP_MM + 0.01
        return self.is_uneven | (is_long & (self.steps_mm > 1.1 * self.coverage_mm))

    def normalize_padding(self) -> None:
        """Make the padding around the field of view dark, with a note if it was not."""
        axial_slices = np.moveaxis(self.hu, self._get_patient_axes().index(2), 0)
        value = replace_padding(axial_slices, self.declared_padding_hu)
        if value is not None:
            self.notes.append(f"padding of {value} HU outside the field of view was replaced")

    def to_volume(self) -> Volume:
        """Reorder the voxels if they lie on an LPS grid, and otherwise resample them once."""
        if (volume := self._reorder_voxels()) is not None:
            return volume
        # Deferred, because importing Numba would slow every command that resamples nothing.
        from mtdist.imaging.resample import resample_slices

        self.notes.append("resampled, because its slices are tilted, oblique or uneven")
        basis = np.column_stack([self.normal, self.row_step, self.column_step])
        geometry = self._compute_bounding_grid()
        return resample_slices(self.hu, self.positions_mm, basis, self.is_gap, geometry)

    def map_slice_numbers(self, geometry: Geometry) -> list[int | None]:
        """Return the number of the slice nearest each axial plane's center, or None if far."""
        plane_count = geometry.shape[0]
        if np.abs(self.normal).argmax() != 2:
            return [None] * plane_count
        centers = np.tile(np.subtract(geometry.shape, 1) / 2, (plane_count, 1))
        centers[:, 0] = range(plane_count)
        slice_depths = self.positions_mm @ self.normal
        plane_depths = geometry.to_mm(centers) @ self.normal
        nearest = np.searchsorted((slice_depths[1:] + slice_depths[:-1]) / 2, plane_depths)
        max_distance = np.maximum(self.thickness_mm[nearest], geometry.spacing_zyx_mm[0]) / 2
        is_near = np.abs(slice_depths[nearest] - plane_depths) <= max_distance + TOLERANCE_MM
        return [
            self.slice_numbers[index] if near else None
            for index, near in zip(nearest, is_near, strict=True)
        ]

    def _get_regular_steps(self) -> np.ndarray:
        if not len(self.steps_mm):
            return np.array([self.thickness_mm[0] or 1.0])
        if self.is_gap.all():
            return self.steps_mm.min(keepdims=True)
        return self.steps_mm[~self.is_gap]

    def _get_patient_axes(self) -> list[int]:
        """Return the patient axes (x is 0) nearest to the slice, row and column axes."""
        slice_axis = int(np.abs(self.normal).argmax())
        row_axis, column_axis = (axis for axis in range(3) if axis != slice_axis)
        if abs(self.row_step[row_axis]) < abs(self.row_step[column_axis]):
            row_axis, column_axis = column_axis, row_axis
        return [slice_axis, row_axis, column_axis]

    def _compute_corners(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices (4, 2) of a slice's corners, and their positions (slices, 4, 3)."""
        indices = np.array(list(product(*((0, length - 1) for length in self.hu.shape[1:]))))
        return indices, self.positions_mm[:, None] + indices @ [self.row_step, self.column_step]

    def _reorder_voxels(self) -> Volume | None:
        """Return None unless every slice lies within `TOLERANCE_MM` of a regular LPS grid."""
        step = float(self._get_regular_steps().mean())
        plane_steps = np.where(self.is_gap, np.maximum(np.rint(self.steps_mm / step), 1), 1)
        planes = np.r_[0, np.cumsum(plane_steps)].astype(np.int64)
        axes = self._get_patient_axes()
        start = np.median(self.positions_mm, axis=0)
        if len(planes) > 1:
            step, start[axes[0]] = np.polyfit(planes, self.positions_mm[:, axes[0]], 1)
        # Rounding drops the last digits of the fit, which would differ between machines.
        spacing = np.round([step, self.row_step[axes[1]], self.column_step[axes[2]]], 9)
        grid = np.eye(3)[axes] * spacing[:, None]
        corner_indices, corners_mm = self._compute_corners()
        fitted_mm = (start + planes[:, None] * grid[0])[:, None] + corner_indices @ grid[1:]
        if np.abs(corners_mm - fitted_mm).max() > TOLERANCE_MM:
            return None
        shape = np.array([planes[-1] + 1, *self.hu.shape[1:]])
        validate_shape(tuple(shape))
        hu = self.hu
        if len(hu) < shape[0]:
            hu = np.full(shape, NOT_SCANNED, np.int16)
            hu[planes] = self.hu
        order = np.argsort(axes)[::-1]
        hu = np.flip(hu, tuple(np.flatnonzero(spacing < 0))).transpose(order)
        origin = np.round(start + np.where(spacing < 0, shape - 1, 0) @ grid, 6)
        geometry = Geometry(hu.shape, tuple(np.abs(spacing)[order]), tuple(origin[::-1]))
        return Volume(_make_contiguous(hu), geometry)

    def _compute_bounding_grid(self) -> Geometry:
        # The finer part of an uneven scan sets the step, but one short step does not.
        step = np.quantile(self._get_regular_steps(), 0.25, method="higher")
        pixel_spacing = np.linalg.norm(self.row_step), np.linalg.norm(self.column_step)
        spacing = np.empty(3)
        spacing[self._get_patient_axes()] = step, *pixel_spacing
        corners_mm = self._compute_corners()[1].reshape(-1, 3)
        origin, spacing = corners_mm.min(0).round(6), spacing.round(9)
        shape = tuple(np.floor((corners_mm.max(0) - origin) / spacing + 1.5)[::-1])
        validate_shape(shape)
        return Geometry(shape, tuple(spacing[::-1]), tuple(origin[::-1]))


def _make_contiguous(hu: np.ndarray) -> np.ndarray:
    """Copy in blocks, so that swapping axes stays within the CPU cache."""
    if hu.flags.c_contiguous:
        return hu
    out = np.empty(hu.shape, hu.dtype)
    blocks = product(*([slice(*span) for span in split_range(size, 64)] for size in hu.shape))
    map_threads(lambda block: np.copyto(out[block], hu[block].copy("K")), blocks)
    return out
