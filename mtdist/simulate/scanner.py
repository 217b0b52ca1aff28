"""The scanner model: blur, slice averaging and noise."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import fft
from scipy.special import ndtr

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist._numeric.threads import map_threads, split_range
from mtdist.imaging.volume import Geometry
from mtdist.simulate.body import Body
from mtdist.simulate.solids import EDGE_BLUR

_TAPS = np.arange(-3, 4)


@dataclass(frozen=True)
class Scanner:
    """The acquisition and reconstruction parameters of a scan."""

    pixel_mm: float
    slice_mm: float  # the step between slices
    thickness_mm: float  # more than the step, if slices overlap
    blur_mm: float  # the standard deviation of the kernel within a slice
    sharpening: float
    noise_hu: float  # the standard deviation in soft tissue

    @property
    def substeps(self) -> int:
        """The number of thin slices that are averaged into one slice."""
        return math.ceil(self.slice_mm / 1.26)

    def make_geometries(self, body: Body) -> tuple[Geometry, Geometry]:
        """Make the geometry of the scan, and the thin-slice geometry of the sharp image."""
        columns, rows = np.ceil(2 * (body.outline + np.array([4, 6])) / self.pixel_mm)
        if body.size == "full":
            columns = rows = max(512, columns)
        bottom = -body.cavity[2] - (20 if body.size == "full" else 6)
        slices = math.ceil((body.cavity[2] + 6 + body.lung_mm - bottom) / self.slice_mm)
        pixel = self.pixel_mm
        scan, sharp = (
            Geometry(
                (slices * substeps, rows, columns),
                (self.slice_mm / substeps, pixel, pixel),
                (
                    bottom + self.slice_mm / substeps / 2,
                    (1 - rows) * pixel / 2,
                    (1 - columns) * pixel / 2,
                ),
            )
            for substeps in (1, self.substeps)
        )
        return scan, sharp

    def acquire_image(self, rng: Generator, sharp: np.ndarray) -> np.ndarray:
        """Blur the sharp image, average it into slices and add noise."""
        substeps, step = self.substeps, self.slice_mm / self.substeps
        # The sharp image is already averaged over a voxel.
        width = math.sqrt(max(self.thickness_mm**2 - step**2, 0.01))
        margin = math.ceil((width / 2 + 0.6 - self.slice_mm / 2) / step)
        z = (np.arange(-margin, substeps + margin) - (substeps - 1) / 2) * step
        z_weights = ndtr((z + width / 2) / 0.4) - ndtr((z - width / 2) / 0.4)
        sigma = math.sqrt(max(self.blur_mm**2 - (EDGE_BLUR * max(step, self.pixel_mm)) ** 2, 0.05))
        narrow, wide = (np.exp(-0.5 * (_TAPS * self.pixel_mm / s) ** 2) for s in (sigma, 0.9))
        xy_weights = (
            1 + self.sharpening
        ) * narrow / narrow.sum() - self.sharpening * wide / wide.sum()
        weights = (z_weights / z_weights.sum()).astype(np.float32), xy_weights.astype(np.float32)
        hu = np.empty((len(sharp) // substeps, *sharp.shape[1:]), np.int16)
        noise = self._draw_noise(rng)
        shifts = rng.integers(0, noise.shape[1], (len(hu) // len(noise) + 1, 2))
        # Repeated along x, so that each row of the image reads one contiguous run.
        noise = np.tile(noise, hu.shape[2] // noise.shape[2] + 2)
        map_threads(
            lambda slices: _filter_slices(hu, sharp, *slices, substeps, *weights, noise, shifts),
            split_range(len(hu), 32),
        )
        return hu

    def _draw_noise(self, rng: Generator) -> np.ndarray:
        """Draw a periodic block of noise with the spectrum of filtered back-projection."""
        shape = 24, 96, 96
        z = fft.fftfreq(shape[0], self.slice_mm)[:, None, None]
        y, x = fft.fftfreq(shape[1], self.pixel_mm)[:, None], fft.rfftfreq(shape[2], self.pixel_mm)
        radial = np.hypot(x, y)
        # Rays from side to side cross the most tissue, and leave streaks along their path.
        streaks = 1 + rng.uniform(0, 2) * np.sin(np.arctan2(y, x) + rng.normal(0, 0.3)) ** 4
        kernel = np.exp(-2 * (np.pi * radial * self.blur_mm * (0.95 - 0.3 * self.sharpening)) ** 2)
        gain = (
            np.sqrt((radial + 0.02) * streaks)
            * kernel
            * np.exp(-((1.3 * z * self.thickness_mm) ** 2))
        )
        white = fft.rfftn(rng.standard_normal(shape, np.float32))
        noise = fft.irfftn(white * gain.astype(np.float32), shape)
        return noise * np.float32(self.noise_hu / noise.std())


def draw_scanner(
    rng: Generator, body: Body, slice_mm: float | None, noise_hu: float | None
) -> Scanner:
    """Draw a scanner, with the slice step and noise fixed unless they are None."""
    is_tiny = body.size == "tiny"
    pixel = rng.uniform(0.88, 0.95) if is_tiny else rng.triangular(0.55, 0.78, 0.95)
    if body.size == "full":
        pixel = max(pixel, 2 * (body.outline[0] + 4.5) / 512)
    steps = [0.6, 0.7, 0.8, 0.8, 1, 1, 1, 1, 1.25, 1.25, 1.25, 1.5, 2, 2.5, 3]
    default_step = rng.choice(steps if body.size == "compact" else [1.0])
    step = float(default_step if slice_mm is None else slice_mm)
    thickness = step * (rng.choice([1, 1.25, 1.6]) if step <= 1.5 else 1)
    blur, sharpening = rng.uniform(0.42, 0.8), rng.choice([0, 0, 0.3, 0.7]) * rng.random()
    noise = np.exp(rng.triangular(np.log(8), np.log(26), np.log(30 if is_tiny else 70)))
    return Scanner(
        pixel, step, thickness, blur, sharpening, noise if noise_hu is None else noise_hu
    )


@jit(fastmath=FAST_MATH)
def _filter_slices(
    hu: np.ndarray,
    sharp: np.ndarray,
    first: int,
    stop: int,
    substeps: int,
    z_weights: np.ndarray,
    xy_weights: np.ndarray,
    noise: np.ndarray,
    shifts: np.ndarray,
) -> None:
    rows, columns = hu.shape[1:]
    depth, side = noise.shape[:2]
    plane, line = np.empty((rows, columns), np.float32), np.empty(columns + 6, np.float32)
    for k in range(first, stop):
        plane[:] = 0
        for tap in range(len(z_weights)):
            source = min(
                max(k * substeps + tap - (len(z_weights) - substeps) // 2, 0), len(sharp) - 1
            )
            weight = z_weights[tap]
            for j in range(rows):
                for i in range(columns):
                    plane[j, i] += weight * np.float32(sharp[source, j, i])
        for j in range(rows):
            line[:] = 0
            for tap in range(7):
                source, weight = min(max(j + tap - 3, 0), rows - 1), xy_weights[tap]
                for i in range(columns):
                    line[i + 3] += weight * plane[source, i]
            line[:3], line[columns + 3 :] = line[3], line[columns + 2]
            noise_row = (j + shifts[k // depth, 0]) % side
            noise_line = noise[k % depth, noise_row, shifts[k // depth, 1] :]
            for i in range(columns):
                value = np.float32(0)
                for tap in range(7):
                    value += xy_weights[tap] * line[i + tap]
                hu[k, j, i] = max(np.rint(value + noise_line[i]), np.float32(-1024))
