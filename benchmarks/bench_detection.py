"""Detection with the starter model.

The model was trained on phantoms alone, and none of these. Lesions count from 6 mm, each scan on
its own. The real scan is one untagged TCIA series; its implanted copies all share its false marks,
so their rate is that of one colon. Marks on its own polyp are ignored. `mtdist simulate`'s implants
are shaped like the training polyps. The plain ones are not: blurred ellipsoids of one HU, laid over
the scan at random points of the wall, with no check that they have room. In the flooded copies,
tagged fluid of 250 to 1,000 HU then fills the lowest quarter of the lumen, as if supine or prone.
The degraded copies have 2.4 mm slices, 50 HU of added noise, and gas that is 40 HU brighter.
"""

import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.degrading import degrade_volume
from benchmarks.flooding import add_tagged_fluid
from benchmarks.harness import Row, get_data_directory
from benchmarks.marking import Marks, mark_scans
from benchmarks.real_series import extract_real_series
from mtdist.colon import find_lumen
from mtdist.imaging import find_scans, read_scan
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import implant, phantom
from mtdist.storage.model.file import STARTER_MODEL, load_model

COPY_COUNT, POLYP_COUNT = 40, 12
PHANTOM_SEEDS = range(700_000, 700_080)


def generate_implanted_copies(volume, lumen, real_truth):
    for seed in range(1000, 1000 + COPY_COUNT):
        copy = implant(
            volume,
            POLYP_COUNT,
            seed,
            kinds=["sessile", "stalked"],
            diameters_mm=(6, 25),
            lumen=lumen.volume,
            avoid_mm=real_truth[[*POSITION_COLUMNS, "diameter_mm"]],
        )
        yield copy.volume, pd.concat([copy.truth, real_truth])


def generate_ellipsoid_copies(volume, lumen, real_truth, polyp_hu):
    rim = lumen.geometry.to_mm(np.argwhere(lumen.mask & ~ndimage.binary_erosion(lumen.mask)))
    low, high = volume.geometry.bounds_mm
    rim = rim[((rim > low + 15) & (rim < high - 15)).all(axis=1)]
    for seed in range(1000, 1000 + COPY_COUNT // 4):
        rng = np.random.default_rng(seed)
        hu, rows = (
            volume.hu.copy(),
            real_truth[[*POSITION_COLUMNS, "diameter_mm"]].to_numpy().tolist(),
        )
        while len(rows) <= POLYP_COUNT:
            center, diameter = rng.choice(rim), 6 * 2.5 ** rng.random()
            if np.linalg.norm(np.array(rows)[:, :3] - center, axis=1).min() < 30:
                continue
            start = np.rint(volume.geometry.to_index(center)).astype(int) - 14
            index = np.moveaxis(np.indices((29, 29, 29)), 0, -1) + start
            axes = np.linalg.qr(rng.normal(size=(3, 3)))[0]
            radii = diameter / 2 * np.array([1, *rng.uniform(0.75, 1, 2)])
            inside = np.linalg.norm((volume.geometry.to_mm(index) - center) @ axes / radii, axis=-1)
            fraction = ndimage.gaussian_filter((inside < 1).astype(float), 0.7)
            box = tuple(map(slice, start, start + 29))
            hu[box] = np.maximum(hu[box], -1000 + fraction * (1000 + rng.uniform(*polyp_hu)))
            rows.append([*center, diameter])
        truth = pd.DataFrame(rows[1:], columns=[*POSITION_COLUMNS, "diameter_mm"]).assign(
            kind="sessile"
        )
        yield Volume(hu, volume.geometry), pd.concat([truth, real_truth])


def make_minimum_row(work, value, target):
    return Row(work, f"{value:.1%}", "", f"{value:.1%}", f"{target:.0%}", value >= target)


def compare_with_discriminant(work, marks):
    """At the discriminant's sensitivity for 5 false marks, about the paper's, and at 95%."""
    for sensitivity in (marks.found_at(5, "qda_score"), 0.95):
        ours, theirs = (
            marks.false_marks_at(sensitivity, column) for column in ("score", "qda_score")
        )
        yield Row(
            f"{work}: false marks per scan at {sensitivity:.1%} found",
            f"{ours:.2f}",
            f"quadratic discriminant {theirs:.2f}",
            f"{ours / theirs:.0%} left",
            "25%",
            ours <= theirs / 4,
        )


def measure_real_scan(detector):
    with extract_real_series() as directory:
        volume = read_scan(find_scans([directory]).scans[0]).volume
    real_truth = pd.read_csv(get_data_directory() / "ct" / "tcia_ctc_0518_truth.csv").assign(
        kind="real"
    )

    marks = mark_scans([(volume, real_truth)], starter=detector)["starter"]
    ranked = marks.findings.assign(hit=marks.matches.true).sort_values("score", ascending=False)
    rank = int(ranked.hit.to_numpy().argmax())
    best, others = ranked.iloc[rank], ranked.marked.sum() - 1
    result = f"rank {rank + 1}, {best.diameter_mm:.1f} mm, {others} other marks"
    meets_target = (
        best.hit and best.marked and rank == 0 and 14 <= best.diameter_mm <= 22 and others <= 4
    )
    distance_mm = np.linalg.norm(
        best[POSITION_COLUMNS].to_numpy(float) - real_truth[POSITION_COLUMNS].to_numpy()[0]
    )
    ours = f"{distance_mm:.1f} mm from its listed center, among {len(ranked)} candidates"
    yield Row(
        "the real 19 mm polyp", ours, "", result, "first, 14 to 22 mm, at most 4", meets_target
    )

    lumen = find_lumen(volume)
    marks = mark_scans(generate_implanted_copies(volume, lumen, real_truth), starter=detector)[
        "starter"
    ]
    work = f"{marks.is_counted.sum()} sessile and stalked implants"
    yield make_minimum_row(f"{work}: found at 2 false marks per scan", marks.found_at(2), 0.95)
    sensitivity, false_marks = marks.measure_at_threshold()
    result = f"{sensitivity:.1%} at {false_marks:.2f}"
    meets_target = sensitivity >= 0.9 and false_marks <= 4
    yield Row(f"{work}: at the model's threshold", result, "", result, "90% at 4", meets_target)
    error = marks.compute_size_errors().abs().median()
    result = f"{error:.2f} mm"
    yield Row(f"{work}: median size error", result, "", result, "1 mm", error <= 1)
    yield from compare_with_discriminant(work, marks)

    floods = [(hu, down) for hu in (250, 400, 600, 800, 1000) for down in (1, -1)]
    wet = (
        (add_tagged_fluid(copy, lumen.volume, hu, 0.25, down), truth)
        for (hu, down), (copy, truth) in zip(
            floods, generate_implanted_copies(volume, lumen, real_truth), strict=False
        )
    )
    degraded_copies = (
        (degrade_volume(copy, np.random.default_rng(seed)), truth)
        for seed, (copy, truth) in zip(
            range(10), generate_implanted_copies(volume, lumen, real_truth), strict=False
        )
    )
    for work, scans in (
        (
            "plain implants of 6 to 15 mm",
            generate_ellipsoid_copies(volume, lumen, real_truth, (20, 70)),
        ),
        (
            "such implants of 0 to 20 HU",
            generate_ellipsoid_copies(volume, lumen, real_truth, (0, 20)),
        ),
        ("implants in flooded copies", wet),
        ("implants in degraded copies", degraded_copies),
    ):
        marks = mark_scans(scans, starter=detector)["starter"]
        sensitivity, false_marks = marks.measure_at_threshold()
        yield Row(
            f"{marks.is_counted.sum()} {work}",
            f"{marks.found_at(2):.1%} at 2; {sensitivity:.1%} at the threshold's {false_marks:.2f}",
        )


def measure_phantoms(detector):
    phantoms = (
        phantom(s, ("supine", "prone")[s % 2], size="compact", polyps=12, tagged=True)
        for s in PHANTOM_SEEDS
    )
    marks = mark_scans(((p.volume, p.truth) for p in phantoms), starter=detector)["starter"]
    work = f"{marks.scans} tagged phantoms"
    polyps = f"{marks.is_counted.sum()} polyps and masses"
    yield make_minimum_row(
        f"{work}: {polyps} found at 2 false marks per scan", marks.found_at(2), 0.95
    )
    wet = marks.is_counted & marks.truth.submerged.to_numpy(bool)
    yield make_minimum_row(
        f"{work}: {wet.sum()} submerged, at 2", marks.found_at(2, among=wet), 0.9
    )
    flat = Marks(marks.findings, marks.truth, marks.scans, ("flat",))
    yield Row(f"{work}: {flat.is_counted.sum()} flat lesions, at 2", f"{flat.found_at(2):.1%}")
    sensitivity, false_marks = marks.measure_at_threshold()
    yield Row(f"{work}: at the model's threshold", f"{sensitivity:.1%} at {false_marks:.2f}")
    yield from compare_with_discriminant(work, marks)


def measure():
    detector = load_model(STARTER_MODEL)
    yield from measure_real_scan(detector)
    yield from measure_phantoms(detector)
