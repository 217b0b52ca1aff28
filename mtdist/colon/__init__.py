"""The lumen, tagged fluid, polyp candidates, their features and size."""

from typing import TYPE_CHECKING

from mtdist.lazy import lazy_names

if TYPE_CHECKING:
    from mtdist.colon.cleansing import cleansed as cleansed
    from mtdist.colon.cubes import CubeSpec as CubeSpec
    from mtdist.colon.cubes import cut_cubes as cut_cubes
    from mtdist.colon.detection import Detection as Detection
    from mtdist.colon.detection import detect as detect
    from mtdist.colon.features import FEATURES as FEATURES
    from mtdist.colon.lumen import find_lumen as find_lumen

# Raise this when detection's results change: stored candidates are then out of date.
VERSION = 1

_HOMES = {
    "cleansed": "cleansing",
    "CubeSpec": "cubes",
    "cut_cubes": "cubes",
    "Detection": "detection",
    "detect": "detection",
    "FEATURES": "features",
    "find_lumen": "lumen",
}


__getattr__ = lazy_names(__name__, _HOMES)
