"""Simulation.

One core, compile cache warm, in memory. Phantoms are the median over seeds with every option drawn
at random. Implants go into the real scan, and include finding its lumen. There is no peer.
"""

import statistics
import time

from benchmarks.harness import Row, format_seconds
from benchmarks.real_series import extract_real_series
from mtdist._numeric.threads import limit_threads
from mtdist.imaging import find_scans, read_scan
from mtdist.simulate import implant, phantom


def measure_call(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result.volume.hu.size


def measure():
    with limit_threads(1):
        implant(phantom(0, size="tiny", polyps=0, tagged=True).volume, 1, 0)
        for size, count in (("tiny", 9), ("compact", 7), ("full", 1)):
            runs = [measure_call(phantom, seed, size=size) for seed in range(100, 100 + count)]
            times, voxels = (statistics.median(column) for column in zip(*runs, strict=True))
            yield Row(f"a {size} phantom, {voxels / 1e6:.3g} million voxels", format_seconds(times))
        with extract_real_series() as directory:
            volume = read_scan(find_scans([directory]).scans[0]).volume
        yield Row(
            "20 implants in the real scan", format_seconds(measure_call(implant, volume, 20, 0)[0])
        )
