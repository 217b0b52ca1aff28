"""A synthetic CT colonography scan with known polyps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtdist._numeric.threads import map_threads, split_range
from mtdist.imaging.volume import Geometry, Volume
from mtdist.schema import POSITION_COLUMNS, SEGMENTS
from mtdist.simulate import solids
from mtdist.simulate.body import BodyRenderer
from mtdist.simulate.collapse import COLLAPSED_RADIUS_MM, Collapses
from mtdist.simulate.fluid import render_bowel
from mtdist.simulate.growth import Growth, blend_growth, find_overlap, resample_gaussian
from mtdist.simulate.options import validate_phantom_options, validate_polyp_options
from mtdist.simulate.patient import draw_patient, make_rng
from mtdist.simulate.polyps import make_truth_table
from mtdist.simulate.scanner import draw_scanner
from mtdist.simulate.scene import POSITIONS, Scene


@dataclass(frozen=True)
class Phantom:
    """A simulated scan with its ground truth.

    Attributes
    ----------
    volume : Volume
        The image, in HU.
    truth : DataFrame
        One row per polyp: `x_mm`, `y_mm`, `z_mm`, `diameter_mm`, `lesion_id`, `kind`,
        `submerged`, `on_fold`, `segment`, `distance_mm`, `morphology` and `height_mm`.
    decoys : DataFrame or None
        One row per structure that mimics a polyp: `x_mm`, `y_mm`, `z_mm`, `diameter_mm`, `kind`.
    lumen : Volume or None
        1 in the colon's gas and fluid, if requested.
    settings : dict
        The scanner parameters drawn for a phantom, or the blur measured for implants.
    centerline : DataFrame or None
        Points from the rectum to the cecum: `x_mm`, `y_mm`, `z_mm`, `distance_mm`, `segment`,
        `radius_mm` and `is_collapsed`. Row i is the same tissue in both positions.
    ileum : Volume or None
        1 in the lumen of a distended ileum, if `lumen` was requested.
    """

    volume: Volume
    truth: pd.DataFrame
    decoys: pd.DataFrame | None = None
    lumen: Volume | None = None
    settings: dict[str, float] | None = None
    centerline: pd.DataFrame | None = None
    ileum: Volume | None = None

    def __repr__(self) -> str:
        return f"Phantom(shape={self.volume.geometry.shape}, lesion_count={len(self.truth)})"


def phantom(
    seed: int,
    position: str = "supine",
    *,
    size: str = "full",
    polyps: int | None = None,
    kinds: Sequence[str] | None = None,
    diameters_mm: tuple[float, float] | None = None,
    tagged: bool | None = None,
    slice_mm: float | None = None,
    noise_hu: float | None = None,
    collapses: Collapses = None,
    ileum: bool | None = None,
    lumen: bool = False,
) -> Phantom:
    """Simulate one scan of a synthetic patient. Options left as None are drawn from `seed`.

    Parameters
    ----------
    seed : int
        Selects the patient.
    position : {"supine", "prone"}, default "supine"
        Both positions have the same anatomy and polyps.
    size : {"tiny", "compact", "full"}, default "full"
        A short closed tube, a short colon in a small abdomen, or an adult colon.
    polyps : int, optional
        The number of polyps, from 0 to 100.
    kinds : sequence of str, optional
        The polyp shapes, from `KINDS`.
    diameters_mm : (float, float), optional
        The range of polyp diameters, within 3 to 30. Masses are always 27 to 40 mm.
    tagged : bool, optional
        Whether fluid and stool have oral contrast.
    slice_mm : float, optional
        The slice step, from 0.5 to 5.
    noise_hu : float, optional
        The standard deviation of the noise, from 0 to 200.
    collapses : int or list of (start_fraction, length_mm), optional
        The number of collapsed stretches (0 to 6), at different sites in the two positions, or
        the stretches that are collapsed in both. 0 gives a fully distended colon.
    ileum : bool, optional
        Whether a distended ileum joins the colon at the valve. It requires ``size="full"``.
    lumen : bool, default False
        Whether to compute the masks `Phantom.lumen` and `Phantom.ileum`.

    Returns
    -------
    Phantom

    Raises
    ------
    InputError
        If a parameter is invalid, or the polyps or collapses do not fit in the colon.

    Examples
    --------
    >>> phantom(0, size="tiny", polyps=2).truth["lesion_id"].tolist()
    ['polyp-1', 'polyp-2']
    """
    validate_polyp_options(seed, polyps, kinds, diameters_mm)
    validate_phantom_options(position, size, slice_mm, noise_hu, collapses, ileum)
    patient = draw_patient(seed, size, tagged, polyps, kinds, diameters_mm, collapses, ileum)
    scanner = draw_scanner(make_rng(seed, "scanner"), patient.body, slice_mm, noise_hu)
    scene = Scene(seed, patient, position)
    geometry, sharp_geometry = scanner.make_geometries(patient.body)
    sharp, fluid_fractions = _render_sharp_image(seed, scene, sharp_geometry)
    hu = scanner.acquire_image(make_rng(seed, "noise", POSITIONS.index(position)), sharp.hu)

    truth = make_truth_table(scene.lesions, fluid_fractions)
    centerline = _make_centerline(scene.colon)
    lesion_rows = centerline.iloc[[scene.locate_lesion(lesion) for lesion in scene.lesions]]
    for column in ("segment", "distance_mm"):
        truth[column] = lesion_rows[column].array
    decoys = pd.DataFrame(
        [[*mimic.center, mimic.diameter_mm, mimic.kind] for mimic in scene.mimics],
        columns=[*truth.columns[:4], "kind"],
    )
    mask, ileum_mask = _make_lumen_masks(scene, geometry) if lumen else (None, None)
    settings = {name: float(value) for name, value in vars(scanner).items()}
    settings["fluid_hu"] = patient.fluid_hu
    return Phantom(Volume(hu, geometry), truth, decoys, mask, settings, centerline, ileum_mask)


def _make_centerline(rings: np.ndarray) -> pd.DataFrame:
    distance_mm = rings["distance_mm"]
    # The lumen is a union of balls, so a wide ring also opens its narrower neighbors.
    radius_mm = (rings["radius"] - np.abs(distance_mm[:, None] - distance_mm)).max(1)
    return pd.DataFrame(rings["center"].round(2), columns=POSITION_COLUMNS).assign(
        distance_mm=distance_mm.round(2),
        segment=np.array([*SEGMENTS, ""])[rings["segment"]],
        radius_mm=np.maximum(radius_mm, 0).round(2),
        is_collapsed=radius_mm < COLLAPSED_RADIUS_MM,
    )


def _make_slab_geometry(geometry: Geometry, first: int, stop: int) -> Geometry:
    origin = tuple(geometry.to_mm([first, 0, 0])[::-1])
    return replace(geometry, shape=(stop - first, *geometry.shape[1:]), origin_zyx_mm=origin)


def _render_sharp_image(seed: int, scene: Scene, geometry: Geometry) -> tuple[Volume, list[float]]:
    """Render the image before blur and noise, and measure each polyp's fluid fraction."""
    patient, rng, gravity_y = scene.patient, make_rng(seed, "organs"), scene.gravity[1]
    renderer = BodyRenderer(rng, patient.body, geometry, gravity_y)
    meniscus_mm, enhancement_fraction = rng.uniform(0.8, 2.5), rng.uniform(0.02, 0.14)
    sharp = Volume(np.empty(geometry.shape, np.int16), geometry)

    def render_slab(slices: tuple[int, int]) -> None:
        slab = _make_slab_geometry(geometry, *slices)
        hu, grid = renderer.render_slices(slab), solids.make_grid_array(slab)
        field, ring_index = scene.wall.compute_with_ring_indices(slab)
        render_bowel(
            hu,
            grid,
            field,
            ring_index,
            scene.rings,
            gravity_y,
            patient.wall_hu,
            meniscus_mm,
            enhancement_fraction,
        )
        solids.paint_solids(hu, slab, scene.painted_solids)
        sharp.hu[slice(*slices)] = hu

    map_threads(render_slab, split_range(geometry.shape[0], 12))
    voxel_blur = solids.EDGE_BLUR * max(geometry.spacing_zyx_mm)
    fluid_fractions = [lesion.measure_fluid_fraction(sharp) for lesion in scene.lesions]
    for mimic in scene.mimics:
        if mimic.growth is not None:
            blend_growth(sharp, mimic.growth, mimic.growth.compute_fraction(), mimic.hu, voxel_blur)
    for lesion, fluid_fraction in zip(scene.lesions, fluid_fractions, strict=True):
        enhancement = (
            fluid_fraction
            * enhancement_fraction
            * patient.fluid_hu
            * min(5 / lesion.diameter_mm, 0.8)
        )
        blend_growth(
            sharp,
            lesion.growth,
            *lesion.compute_material(patient.fluid_hu, enhancement),
            voxel_blur,
        )
    return sharp, fluid_fractions


def _make_lumen_masks(scene: Scene, geometry: Geometry) -> tuple[Volume, Volume]:
    """Make the masks of the colon's lumen and of the distended ileum's."""
    mask, ileum_mask = np.zeros(geometry.shape, np.int16), np.zeros(geometry.shape, np.int16)
    for first, stop in split_range(len(mask), 12):
        field, ring_index = scene.wall.compute_with_ring_indices(
            _make_slab_geometry(geometry, first, stop)
        )
        mask[first:stop] = (field < 0) & (ring_index < len(scene.colon))
        if len(scene.ileum):
            is_ileum = (ring_index >= len(scene.colon)) & (
                ring_index < len(scene.colon) + len(scene.ileum)
            )
            ileum_mask[first:stop] = (field < 0) & is_ileum
    growths: list[Growth] = [lesion.growth for lesion in scene.lesions]
    growths += [mimic.growth for mimic in scene.mimics if mimic.growth and mimic.kind == "valve"]
    for growth in growths:
        region, target = find_overlap(geometry, growth.geometry)
        mask[region] &= (
            resample_gaussian(growth.compute_fraction(), growth.geometry, target, 0) < 0.5
        )
    return Volume(mask, geometry), Volume(ileum_mask, geometry)
