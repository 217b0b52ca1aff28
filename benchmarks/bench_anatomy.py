"""Centerline, segments and coverage.

The atlas's labels are painted with HU on a 2 mm grid, and collapses of 30 to 150 mm are drawn at
random. Each atlas row gives the worst case. Times are CPU time with the compile cache warm. There
is no peer.
"""

import time

import numpy as np

from benchmarks.harness import Row, format_seconds, get_data_directory
from mtdist.anatomy import trace_colon
from mtdist.colon import find_lumen
from mtdist.schema import POSITION_COLUMNS
from tests.anatomy import painting


def measure_atlas(collapsed_count=10):
    atlas = painting.Atlas(get_data_directory())
    length_mm = atlas.centerline["distance_mm"].max()
    rng = np.random.default_rng(1000)
    cases = [(False, []), (True, [])]
    cases += [(True, painting.draw_collapses(rng, length_mm)) for _ in range(collapsed_count)]
    results = []
    for has_ileum, collapses in cases:
        volume = atlas.paint_volume(has_ileum, collapses)
        lumen = find_lumen(volume)
        start = time.process_time()
        anatomy = trace_colon(lumen, "supine")
        seconds = time.process_time() - start
        colon, ileum = painting.compute_retained_fractions(atlas, volume, lumen, anatomy)
        error = abs(anatomy.centerline["distance_mm"].max() / length_mm - 1)
        accuracy = painting.compute_segment_accuracy(anatomy.centerline, atlas.centerline)
        results.append((error, accuracy, colon, 1 - ileum, seconds))
    errors, *fractions, times = np.array(results).T
    work = f"the atlas colon, {len(cases)} cases"
    yield Row(f"{work}: length error", f"{errors.max():.1%}", target="10%", met=errors.max() <= 0.1)
    targets = {"right segment": 0.9, "colon kept": 0.99, "ileum left out": 0.9}
    for (name, target), values in zip(targets.items(), fractions, strict=True):
        worst = values.min()
        yield Row(f"{work}: {name}", f"{worst:.1%}", target=f"{target:.0%}", met=worst >= target)
    seconds = np.median(times)
    yield Row(f"{work}: median time", format_seconds(seconds), target="0.5 s", met=seconds <= 0.5)


def measure():
    yield from measure_atlas()
    for name in ("edinburgh_60", "visible_female"):
        truth = painting.read_atlas_centerline(get_data_directory(), name)
        volume = painting.paint_tubes([(truth[POSITION_COLUMNS].to_numpy(), 10)])
        centerline = trace_colon(find_lumen(volume)).centerline
        accuracy = painting.compute_segment_accuracy(centerline, truth)
        work = f"a tube along {name}: right segment"
        yield Row(work, f"{accuracy:.1%}", target="85%", met=accuracy >= 0.85)
