"""Synthetic polyps in a real scan."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import ndimage

from mtdist._numeric.validation import make_choice_rule
from mtdist.colon.cleansing import MARGIN_VOXELS, cleanse_block
from mtdist.colon.fluid import TAGGED_ABOVE_HU
from mtdist.colon.lumen import find_lumen
from mtdist.colon.sampling import SURFACE_HU, UNMEASURED_BELOW_HU, sample_nearest
from mtdist.errors import InputError
from mtdist.imaging.volume import Geometry, Volume
from mtdist.schema import Problem, ReasonCode
from mtdist.simulate.growth import (
    Site,
    WallField,
    blend_growth,
    find_nearest_site,
    resample_gaussian,
)
from mtdist.simulate.image_quality import make_noise_sampler, measure_blur
from mtdist.simulate.options import validate_polyp_options
from mtdist.simulate.phantoms import Phantom
from mtdist.simulate.polyps import (
    KINDS,
    Lesion,
    Polyp,
    are_separated,
    draw_polyps,
    fit_at_first_site,
    make_truth_table,
)

_GRAVITY_BY_POSITION = {
    "supine": (0, 1, 0),
    "prone": (0, -1, 0),
    "left decubitus": (1, 0, 0),
    "right decubitus": (-1, 0, 0),
}
_AVOID_MM = 15.0  # the minimum radius around a known lesion without implants
# These leave a wall to implant on, and are measured from the voxels, so a copy has them too.
_ACCEPTED_CODES = {
    ReasonCode.OUTSIDE_VOLUME,
    ReasonCode.COLLAPSED,
    ReasonCode.UNTAGGED_FLUID,
    ReasonCode.UNKNOWN_ORDER,
    ReasonCode.NOISE,
    ReasonCode.METAL,
    ReasonCode.LOW_RESOLUTION,
}


def implant(
    volume: Volume,
    count: int,
    seed: int,
    *,
    kinds: Sequence[str] | None = None,
    diameters_mm: tuple[float, float] | None = None,
    position: str = "",
    lumen: Volume | None = None,
    avoid_mm: ArrayLike = (),
) -> Phantom:
    """Copy a scan, and implant polyps at random sites on the wall of its colon.

    Parameters
    ----------
    volume : Volume
        The scan, which is not modified.
    count : int
        The number of polyps, from 0 to 100.
    seed : int
        The random seed.
    kinds : sequence of str, optional
        The polyp shapes, from `KINDS`. The default is all but "mass".
    diameters_mm : (float, float), optional
        The range of polyp diameters, within 3 to 30. The default is (5, 25).
    position : str, optional
        "supine" (if empty), "prone", "left decubitus" or "right decubitus". It sets the
        direction in which stalked polyps hang.
    lumen : Volume, optional
        The colon's mask, on any grid. By default the scan is segmented.
    avoid_mm : array-like, optional
        Known lesions, as rows of x, y, z and optionally diameter.

    Returns
    -------
    Phantom
        The copy, its truth and the measured blur.

    Raises
    ------
    InputError
        If a parameter is invalid, the scan has no usable colon, or the polyps do not fit.

    Examples
    --------
    >>> from mtdist.simulate import phantom
    >>> scan = phantom(0, size="tiny", polyps=0, lumen=True)
    >>> len(implant(scan.volume, 1, seed=0, diameters_mm=(6, 8), lumen=scan.lumen).truth)
    1
    """
    validate_polyp_options(seed, count, kinds, diameters_mm, count_name="count")
    if position:
        make_choice_rule(*_GRAVITY_BY_POSITION).check("position", position)
    rng = np.random.default_rng(seed)
    kinds = [kind for kind in KINDS if kind != "mass"] if kinds is None else kinds
    polyps = draw_polyps(rng, count, kinds, diameters_mm or (5, 25))
    volume = Volume(np.asarray(volume.hu[:, :, :]), volume.geometry)
    lumen = find_host_lumen(volume) if lumen is None else lumen
    host = _HostScan(
        volume, lumen, np.array(_GRAVITY_BY_POSITION[position or "supine"], float), avoid_mm
    )
    blur = measure_blur([volume.around(host.draw_boundary_point(rng), 15) for _ in range(40)])

    result = Volume(volume.hu.copy(), volume.geometry)
    lesions, fluid_fractions = [], []
    for polyp in polyps:
        lesion = host.add_polyp(rng, polyp)
        fluid_hu = host.measure_fluid_hu(lesion.center, 25)
        fluid_fraction = lesion.measure_fluid_fraction(volume)
        noise = make_noise_sampler(volume.around(lesion.site.point, 20), rng)
        blend_growth(result, lesion.growth, *lesion.compute_material(fluid_hu), blur, noise)
        lesions.append(lesion)
        fluid_fractions.append(fluid_fraction)
    settings = dict(zip(("blur_z_mm", "blur_y_mm", "blur_x_mm"), blur.tolist(), strict=True))
    return Phantom(result, make_truth_table(lesions, fluid_fractions), settings=settings)


def find_host_lumen(volume: Volume) -> Volume:
    """Segment the lumen of a scan that is to receive implants.

    Parameters
    ----------
    volume : Volume
        The scan.

    Returns
    -------
    Volume
        The mask of the colon.

    Raises
    ------
    InputError
        If the scan has no usable colon.
    """
    lumen = find_lumen(volume)
    validate_host_problems(lumen.problems)
    return lumen.volume


def validate_host_problems(problems: Iterable[Problem]) -> None:
    """Reject a scan with a problem that prevents implanting or that an image file would hide.

    Parameters
    ----------
    problems : iterable of Problem
        The problems found in reading or segmenting the scan.

    Raises
    ------
    InputError
        If there is such a problem. The error has the first one's reason code.
    """
    if rejected := [problem for problem in problems if problem.code not in _ACCEPTED_CODES]:
        raise InputError(f"polyps cannot be implanted: {'; '.join(rejected)}", rejected[0].code)


class _HostScan:
    """The wall of a scan, and the spheres on it that lesions occupy."""

    def __init__(
        self, volume: Volume, lumen: Volume, gravity: np.ndarray, avoid: ArrayLike
    ) -> None:
        self._volume, self._gravity, self._grid = volume, gravity, lumen.geometry
        self._lumen = np.asarray(lumen.hu[:, :, :]) > 0
        if not self._lumen.any():
            raise InputError("`lumen` must contain at least one nonzero voxel")
        self._boundary = np.argwhere(self._lumen & ~ndimage.binary_erosion(self._lumen))
        known_lesions = (
            np.atleast_2d(np.asarray(avoid, float)) if np.size(avoid) else np.empty((0, 3))
        )
        if known_lesions.shape[1] not in (3, 4):
            raise InputError(f"`avoid_mm` must have 3 or 4 columns, got {known_lesions.shape[1]}")
        radii = np.max(known_lesions[:, 3:] / 2 + 5, axis=1, initial=_AVOID_MM)
        self._occupied = np.column_stack([known_lesions[:, :3], radii])

    def draw_boundary_point(self, rng: Generator) -> np.ndarray:
        """Draw a point uniformly from the boundary of the lumen mask."""
        return self._grid.to_mm(
            self._boundary[rng.integers(len(self._boundary))] + rng.uniform(-0.5, 0.5, 3)
        )

    def add_polyp(self, rng: Generator, polyp: Polyp) -> Lesion:
        """Fit a polyp at a random free site, and record the space that it occupies."""
        sites = self._iterate_sites(rng, polyp.diameter_mm)
        lesion = fit_at_first_site(polyp, sites, self._occupied, self._gravity, self._is_scanned)
        self._occupied = np.vstack([self._occupied, lesion.spheres])
        return lesion

    def _iterate_sites(
        self, rng: Generator, diameter_mm: float
    ) -> Iterator[tuple[WallField, Site]]:
        for _ in range(400):
            point = self.draw_boundary_point(rng)
            if are_separated([*point, 0], self._occupied):
                wall = partial(
                    self._compute_wall_distance, self.measure_fluid_hu(point, diameter_mm + 15)
                )
                if (site := find_nearest_site(wall, point)) and not self._is_fluid_surface(site):
                    yield wall, site

    def measure_fluid_hu(self, point: np.ndarray, radius_mm: float) -> float:
        """Measure the HU of tagged fluid within `radius_mm` of `point`, or return 0 if none."""
        block = self._volume.around(point, radius_mm)
        bright = np.argwhere(block.hu[::2, ::2, ::2] > TAGGED_ABOVE_HU) * 2
        inside = sample_nearest(self._lumen, self._grid.to_index(block.geometry.to_mm(bright)))
        values = block.hu[tuple(bright[inside].T)]
        is_sufficient = 8 * len(values) * block.geometry.voxel_mm3 > 150
        return float(np.percentile(values, 60)) if is_sufficient else 0.0

    def _compute_wall_distance(self, fluid_hu: float, geometry: Geometry) -> np.ndarray:
        low, high = self._volume.geometry.to_index(geometry.bounds_mm).astype(int)
        margin = MARGIN_VOXELS if fluid_hu else 3
        block = self._volume.block(low - margin, high + margin)
        hu = resample_gaussian(cleanse_block(block, fluid_hu), block.geometry, geometry, 0)
        inside, voxel = hu < SURFACE_HU, geometry.spacing_zyx_mm[0]
        if inside.all() or not inside.any():
            return np.full(geometry.shape, -9 if inside.any() else 9, np.float32)
        coarse_distance = ndimage.distance_transform_edt(~inside) - ndimage.distance_transform_edt(
            inside
        )
        coarse_distance = ndimage.gaussian_filter(
            (coarse_distance - 0.3 * np.sign(coarse_distance)).astype(np.float32), 0.7
        )
        # Beside the surface, the HU values locate it with subvoxel precision.
        fine_distance = (hu - SURFACE_HU) / (np.sqrt(sum(g * g for g in np.gradient(hu))) + 1)
        return voxel * np.where(
            np.abs(coarse_distance) < 1, np.clip(fine_distance, -1.5, 1.5), coarse_distance
        )

    def _is_fluid_surface(self, site: Site) -> bool:
        """Detect the surface of untagged fluid, which is horizontal and has no fat beneath it."""
        if np.abs(site.normal[:2]).max() < 0.97:
            return False
        beneath = self._volume.around(site.point - 4.5 * site.normal, 1.5).hu
        above = self._volume.around(site.point + 3 * site.normal, 1).hu
        return bool(-30 < beneath.mean() < 45 and above.mean() < SURFACE_HU)

    def _is_scanned(self, lesion: Lesion) -> bool:
        """Return whether the lesion faces the colon's lumen and is 6 mm from unscanned voxels."""
        around = self._volume.around(lesion.center, lesion.diameter_mm / 2 + 6)
        front = self._grid.to_index(lesion.site.point + np.outer([1, 2, 3], lesion.site.normal))
        return bool(
            around.hu.min() > UNMEASURED_BELOW_HU and sample_nearest(self._lumen, front).any()
        )
