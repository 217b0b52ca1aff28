"""Tagged fluid added to a real, untagged colon, independently of the simulator."""

import numpy as np
from scipy import ndimage
from scipy.special import ndtr

from mtdist.imaging.volume import Volume


def add_tagged_fluid(volume, lumen, fluid_hu, fraction, down=1):
    """Fill the lowest `fraction` of the lumen, up to one level. `down` is -1 for prone.

    Components that lie wholly under that level fill completely.
    """
    near = ndimage.binary_dilation(lumen.hu > 0, iterations=3)
    level = np.quantile(down * lumen.geometry.to_mm(np.argwhere(lumen.hu > 0))[:, 1], 1 - fraction)
    diagonal = np.arange(max(volume.hu.shape))[:, None].repeat(3, axis=1)
    mm = volume.geometry.to_mm(diagonal)
    index = np.rint(lumen.geometry.to_index(mm)).astype(int).clip(0, np.subtract(near.shape, 1))
    near = near[np.ix_(*(index[:size, axis] for axis, size in enumerate(volume.hu.shape)))]
    under = ndtr((down * mm[np.nonzero(near)[1], 1] - level) / 0.7)
    hu = volume.hu.copy()
    gas = np.clip((-60 - hu[near]) / 900, 0, 1)
    hu[near] = hu[near] + under * gas * (fluid_hu + 1000)
    return Volume(hu, volume.geometry)
