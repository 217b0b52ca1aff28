"""Convert stored pixel values to Hounsfield units, and correct their signedness and padding."""

import numpy as np

from mtdist._numeric.threads import map_threads
from mtdist.imaging.volume import NOT_SCANNED

# Padding above MAX_DARK_HU is replaced with PADDING_HU, a value that scanners use for it.
PADDING_HU = -2048
MAX_DARK_HU = -900
SIGNED_PIXELS_NOTE = "its pixels are signed but marked unsigned, and were read as signed"
_MAX_HU = 2**15 - 1
_PADDING_SAMPLE_SLICES = 9


def rescale_slice(stored: np.ndarray, slope: float, intercept: float, out: np.ndarray) -> int:
    """Write one slice's rounded HU to `out`, and return the number of non-finite values."""
    if (
        slope == 1
        and intercept == int(intercept)
        and float(stored.min()) + intercept >= NOT_SCANNED + 1
        and float(stored.max()) + intercept <= _MAX_HU
    ):
        integers = np.rint(stored).astype(np.int32) if stored.dtype.kind == "f" else stored
        # The sum fits in int16, so it is correct even if a term overflows.
        offset = np.array(int(intercept)).astype(np.int16)
        np.add(integers, offset, out=out, dtype=np.int16, casting="unsafe")
        return 0
    values = stored.astype(np.float64) * slope + intercept
    is_invalid = ~np.isfinite(values)
    np.rint(values, out=values).clip(NOT_SCANNED + 1, _MAX_HU, out=values)
    values[is_invalid] = NOT_SCANNED
    out[...] = values
    return int(np.count_nonzero(is_invalid))


def correct_signedness(
    stored: np.ndarray, slope: float, intercept: float, bit_count: int = 16
) -> np.ndarray:
    """Reinterpret an unsigned slice that holds two's complement values, or return it as it is."""
    if stored.dtype.kind != "u" or stored.dtype.itemsize != 2 or not 12 <= bit_count <= 16:
        return stored
    sign_bit = 1 << (bit_count - 1)
    # With another scale, the upper half of the range may hold ordinary values.
    min_intercept = -4096 if bit_count == 16 else -500
    if slope != 1 or intercept < min_intercept or stored.max() < sign_bit:
        return stored
    signed = (stored.astype(np.int32) ^ sign_bit) - sign_bit
    if bit_count == 16:
        # Metal on an extended scale passes through these values, and air and padding do not.
        is_signed = not np.any((signed > -sign_bit + 1) & (signed < -8192))
    else:
        is_signed = bool(np.mean(np.abs(signed + intercept + 1000) < 100) > 0.05)
    return signed if is_signed else stored


def replace_padding(hu: np.ndarray, declared_hu: tuple[float, float] | None) -> int | None:
    """Set padding that is not dark to `PADDING_HU`, in place.

    Otherwise the padding would enclose the air around the patient, which would look like a lumen.
    Only runs of pixels from the ends of a row are replaced, so tissue and metal of the same value
    are kept.

    Parameters
    ----------
    hu : ndarray
        Axial slices.
    declared_hu : (float, float) or None
        The range of padding values that the header declares.

    Returns
    -------
    int or None
        The value that was replaced, or None if the slices have no such padding.
    """
    corners = hu[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    if corners.max() <= MAX_DARK_HU:
        return None
    # Blank slices are reported elsewhere. They are neither evidence of padding nor padding.
    indices = [index for index, plane in enumerate(hu) if plane.min() < plane.max()]
    corners = corners[indices].ravel()
    values, counts = np.unique(corners[corners > MAX_DARK_HU], return_counts=True)
    if not len(values):
        return None
    value = int(values[counts.argmax()])
    is_declared = declared_hu is not None and declared_hu[0] <= value <= declared_hu[1]
    low, high = declared_hu if declared_hu and is_declared else (value, value)
    if np.mean((corners >= low) & (corners <= high)) < 0.2:
        return None
    sample = hu[indices[:: -(-len(indices) // _PADDING_SAMPLE_SLICES)]]
    mask = _find_edge_runs(sample, low, high)
    if mask.mean() < 0.01 or not (is_declared or _resembles_padding(sample, mask, value)):
        return None

    def replace_in_slice(index: int) -> None:
        hu[index][_find_edge_runs(hu[index], low, high)] = PADDING_HU

    map_threads(replace_in_slice, indices)
    return value


def _find_edge_runs(hu: np.ndarray, low: float, high: float) -> np.ndarray:
    """Mask the runs of values in [low, high] that start at either end of a row."""
    in_range = (hu >= low) & (hu <= high)
    from_start = np.logical_and.accumulate(in_range, axis=-1)
    from_end = np.logical_and.accumulate(in_range[..., ::-1], axis=-1)[..., ::-1]
    return from_start | from_end


def _resembles_padding(hu: np.ndarray, mask: np.ndarray, value: int) -> bool:
    """Distinguish padding from the uniform tissue of a noise-free, cropped phantom.

    Padding surrounds an image of a body. It is brighter than bone, or meets air with no blur.
    """
    interior = hu[~mask]
    tissue = interior[(interior > -300) & (interior < 300)]
    if len(tissue) < 0.1 * len(interior) or len(np.unique(tissue)) < 10:
        return False
    is_boundary = np.zeros_like(mask)
    is_boundary[:, :, 1:] |= mask[:, :, :-1]
    is_boundary[:, :, :-1] |= mask[:, :, 1:]
    is_boundary[:, 1:] |= mask[:, :-1]
    is_boundary[:, :-1] |= mask[:, 1:]
    return value > 1000 or bool(np.mean(hu[is_boundary & ~mask] < -700) > 0.1)
