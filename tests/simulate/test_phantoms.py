import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist

from mtdist import InputError, colon
from mtdist._numeric.threads import limit_threads
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import KINDS, phantom


def sample_hu(volume, positions):
    index = volume.geometry.to_index(positions).T
    return ndimage.map_coordinates(volume.hu, index, np.float32, order=1)


def measure_volume_ml(mask, scan):
    return np.count_nonzero(mask) * scan.volume.geometry.voxel_mm3 / 1000


@pytest.fixture(scope="module")
def compact_pair():
    options = {"polyps": 10, "tagged": True, "slice_mm": 1.25, "noise_hu": 10, "lumen": True}
    return [phantom(51, position, size="compact", **options) for position in ("supine", "prone")]


def test_phantom_is_independent_of_thread_count():
    with limit_threads(1):
        first = phantom(3, size="tiny")
    with limit_threads(2):
        second = phantom(3, size="tiny")
    assert np.array_equal(first.volume.hu, second.volume.hu)
    assert first.truth.equals(second.truth)
    assert not first.truth.equals(phantom(4, size="tiny").truth)


@settings(max_examples=6)
@given(st.integers(0, 2**40), st.sampled_from(["supine", "prone"]))
def test_phantom_tiny_is_closed_with_separate_polyps(seed, position):
    scan = phantom(seed, position, size="tiny", noise_hu=0, lumen=True)
    hu, lumen, truth = scan.volume.hu, scan.lumen.hu > 0, scan.truth
    assert hu.size < 1.1e6
    assert hu[:, 0, 0].max() < -990
    assert measure_volume_ml(lumen, scan) > 55
    assert 2 * ndimage.distance_transform_edt(lumen[::2, ::2, ::2]).max() * 2 * 0.88 > 22
    air = ndimage.label(hu < -500)[0]
    assert air[0, 0, 0] not in air[lumen]
    assert truth["diameter_mm"].between(6, 14).all()
    radii = truth["diameter_mm"].to_numpy() / 2
    assert (pdist(truth[POSITION_COLUMNS]) > pdist(radii[:, None], lambda a, b: a[0] + b[0])).all()


@pytest.mark.parametrize("kind", ["sessile", "lobulated"])
def test_phantom_truth_matches_lumen_difference(kind):
    options = {"size": "tiny", "lumen": True, "kinds": [kind], "diameters_mm": (9, 14)}
    for seed in range(3):
        bare, scan = (phantom(seed, polyps=count, **options) for count in (0, 1))
        points = scan.volume.geometry.to_mm(np.argwhere(bare.lumen.hu > scan.lumen.hu))
        lesion = scan.truth.iloc[0]
        assert pdist(points).max() == pytest.approx(lesion["diameter_mm"], abs=1.5)
        assert np.linalg.norm(points.mean(0) - lesion[POSITION_COLUMNS].to_numpy(float)) < 1.2
        assert sample_hu(scan.volume, scan.truth[POSITION_COLUMNS]) > -100


@pytest.mark.parametrize("kind", KINDS)
def test_phantom_makes_requested_kind(kind):
    truth = phantom(2, size="tiny", polyps=1, kinds=[kind], diameters_mm=(8, 10)).truth
    assert list(truth["kind"]) == [kind]
    assert truth["diameter_mm"].between(*((25, 42) if kind == "mass" else (8, 10))).all()


@pytest.mark.parametrize("slice_mm", [0.6, 3])
def test_phantom_scanner_options_keep_patient(slice_mm):
    clean, noisy = (phantom(5, size="tiny", slice_mm=slice_mm, noise_hu=n) for n in (0, 40))
    assert noisy.volume.geometry.spacing_zyx_mm[0] == slice_mm
    assert noisy.truth.equals(phantom(5, size="tiny").truth)
    noise = (noisy.volume.hu - clean.volume.hu).astype(float)
    tissue = clean.volume.hu > -200
    assert noise[tissue].std() == pytest.approx(40, rel=0.05)
    assert (noise[..., 1:] * noise[..., :-1])[tissue[..., 1:]].mean() > 0.05 * 40**2
    assert noisy.volume.hu.min() == -1024


def test_phantom_thick_slices_keep_volume_and_centroid():
    def measure_gas(slice_mm):
        scan = phantom(6, size="tiny", slice_mm=slice_mm, noise_hu=0, lumen=True)
        near = ndimage.binary_dilation(scan.lumen.hu > 0, iterations=2)
        fraction = np.clip((-150 - scan.volume.hu) / 700, 0, 1) * near
        geometry = scan.volume.geometry
        return fraction.sum() * geometry.voxel_mm3, geometry.to_mm(ndimage.center_of_mass(fraction))

    (thin, thin_center), (thick, thick_center) = measure_gas(0.6), measure_gas(3)
    assert thick == pytest.approx(thin, rel=0.02)
    assert thick_center == pytest.approx(thin_center, abs=0.15)


def test_phantom_positions_have_same_polyps(compact_pair):
    supine, prone = (scan.truth for scan in compact_pair)
    assert supine[["lesion_id", "kind"]].equals(prone[["lesion_id", "kind"]])
    assert np.median(np.abs(supine["diameter_mm"] - prone["diameter_mm"])) < 0.5
    assert (
        2
        < np.median(np.linalg.norm(supine[POSITION_COLUMNS] - prone[POSITION_COLUMNS], axis=1))
        < 35
    )


def test_phantom_fluid_lies_below_gas(compact_pair):
    for scan, down in zip(compact_pair, (1, -1), strict=True):
        hu, lumen = scan.volume.hu[:, ::down], scan.lumen.hu[:, ::down] > 0
        gas, fluid = lumen & (hu < -800), lumen & (hu > 160)
        assert measure_volume_ml(gas, scan) > 280
        under, over = (gas[:, :-4] & fluid[:, 4:]).sum(), (fluid[:, :-4] & gas[:, 4:]).sum()
        assert under > 1000
        assert under > 5 * over


def test_phantom_submerged_polyps_are_in_fluid(compact_pair):
    flags, fluid_fractions = [], []
    for scan in compact_pair:
        for row in scan.truth.itertuples():
            ball = (row.x_mm, row.y_mm, row.z_mm), row.diameter_mm / 2 + 1
            hu = scan.volume.around(*ball).hu[scan.lumen.around(*ball).hu == 1]
            flags.append(row.submerged)
            fluid_fractions.append(np.mean(hu > -400))
    flags, fluid_fractions = np.array(flags), np.array(fluid_fractions)
    assert flags.any()
    assert (fluid_fractions[flags] > 0.35).all()
    assert (fluid_fractions[~flags] < 0.65).all()


def test_phantom_lumen_matches_segmentation(compact_pair):
    scan = compact_pair[0]
    segmentation = colon.find_lumen(scan.volume)
    assert segmentation.quality_problems == []
    inside = scan.volume.geometry.to_mm(np.argwhere(ndimage.binary_erosion(scan.lumen.hu))[::50])
    assert np.mean(sample_hu(segmentation.volume, inside) > 0.3) > 0.85
    assert {"valve", "tube"} <= set(scan.decoys["kind"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": -1}, "seed"),
        ({"position": "sitting"}, "supine, prone"),
        ({"size": "huge"}, "tiny"),
        ({"kinds": ["round"]}, "sessile"),
        ({"kinds": []}, "sessile"),
        ({"diameters_mm": (9, 6)}, "smaller"),
        ({"slice_mm": float("nan")}, "slice_mm"),
        ({"collapses": 1}, "`collapses` requires `size`"),
        ({"collapses": [(1.5, 50)], "size": "compact"}, "start_fraction"),
        ({"collapses": 6, "size": "compact"}, "`collapses` must fit"),
        ({"ileum": True}, "`ileum` requires `size`"),
        ({"polyps": 10**9}, "0 to 100"),
        ({"polyps": 30, "diameters_mm": (25, 25)}, "does not fit"),
    ],
)
def test_phantom_rejects_invalid_options(options, cause):
    with pytest.raises(InputError, match=cause):
        phantom(**{"seed": 0, "size": "tiny"} | options)
