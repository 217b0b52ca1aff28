"""Phantoms and implanted polyps."""

from mtdist.simulate.implants import implant
from mtdist.simulate.phantoms import Phantom, phantom
from mtdist.simulate.polyps import KINDS

__all__ = ["KINDS", "Phantom", "implant", "phantom"]
