"""Validation of scans.

The controls are distended phantoms, and the colon of the Gut Cell Atlas with painted HU at 1.5 mm,
each with four polyps of 10 mm and over. Each copy has one seeded random damage, aimed at a polyp:
a crop, a blank region, clipped, shifted or scaled values, a projection, resampled thick slices,
noise or streaks. A copy is safe if it has a problem, or if the starter model marks all its polyps.
False alarms are counted on other distended phantoms, with the simulator's own range of noise,
kernels, tagging and slice steps (0.6 to 3 mm). In some of them, untagged fluid covers the true
centerline over 40 mm, which hides the wall; the rate is also given without those floods.
"""

from collections import Counter

from scipy import ndimage

from benchmarks.degrading import DAMAGES
from benchmarks.fitness_controls import (
    classify_outcome,
    damage_control,
    make_atlas_control,
    make_phantom_control,
)
from benchmarks.harness import Row, get_data_directory
from mtdist.anatomy.search import search_colon
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import phantom
from mtdist.storage.model.file import STARTER_MODEL, load_model


def measure_damage(name, control, copies_per_damage):
    detector = load_model(STARTER_MODEL)
    outcome = classify_outcome(*control, detector)
    yield Row(f"{name}, undamaged", outcome, "", outcome, "marked", outcome == "marked")
    outcomes = Counter(
        classify_outcome(damage_control(*control, damage, seed), control[1], detector)
        for damage in DAMAGES
        for seed in range(100, 100 + copies_per_damage)
    )
    marked, missed = outcomes["marked"], outcomes["missed"]
    yield Row(
        f"{name}, {outcomes.total()} damaged copies",
        f"{outcomes.total() - marked - missed} incomplete, {marked} ok with every polyp marked",
        result=f"{missed} ok with a polyp missed",
        target="0",
        met=missed == 0,
    )


def is_flooded(scan):
    """Return whether untagged fluid covers the true centerline over 40 mm."""
    indices = scan.volume.geometry.to_index(scan.centerline[POSITION_COLUMNS].to_numpy())
    hu = ndimage.map_coordinates(scan.volume.hu, indices.T, order=0)
    step_mm = scan.centerline["distance_mm"].diff().median()
    is_submerged = (hu > -500) & (hu < 150)
    return ndimage.minimum_filter1d(is_submerged, int(40 / step_mm), mode="constant").any()


def measure_false_alarms(size, seeds):
    results = []
    for seed in seeds:
        position = ("supine", "prone")[seed % 2]
        scan = phantom(seed, position, size=size, collapses=0)
        problems = search_colon(scan.volume, position).problems
        results.append((problems[0].code.value if problems else "ok", is_flooded(scan)))
    all_codes = [code for code, _ in results]
    dry_codes = [code for code, has_flood in results if not has_flood]
    for codes, label in ((all_codes, "with no collapse"), (dry_codes, "of those with no flood")):
        counts = ", ".join(f"{count} {code}" for code, count in Counter(codes).most_common())
        fraction = codes.count("ok") / len(codes)
        work = f"{len(codes)} {size} phantoms {label}"
        yield Row(work, counts, "", f"{fraction:.1%} ok", "95%", fraction >= 0.95)


def measure():
    yield from measure_false_alarms("compact", range(800_000, 800_060))
    yield from measure_false_alarms("full", range(810_000, 810_030))
    yield from measure_damage("a compact phantom", make_phantom_control("compact"), 12)
    yield from measure_damage("the atlas colon", make_atlas_control(get_data_directory()), 3)
    yield from measure_damage("a full-size phantom", make_phantom_control("full"), 1)
