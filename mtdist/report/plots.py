"""ROC and FROC curves with their bands, and score histograms, as PNG and SVG."""

import io
import os
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr, ndtri

from mtdist.storage.atomic import write_atomically

# Okabe and Ito's colors, which color-blind readers can tell apart.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]


def new_figure(
    panels: int = 1, size: tuple[float, float] = (5.2, 4.6)
) -> tuple[Figure, list[Axes]]:
    """Create a figure in the project's style. No display is needed.

    Parameters
    ----------
    panels : int
        The number of axes, up to three per row.
    size : (float, float)
        The width and height of each, in inches.

    Returns
    -------
    figure : matplotlib.figure.Figure
    axes : list of matplotlib.axes.Axes
    """
    rows = -(-panels // 3)
    columns = -(-panels // rows)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for panel in axes:
        panel.set_prop_cycle(color=COLORS)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
        panel.set_axisbelow(True)
    return figure, axes


def save_figure(figure: Figure, stem: str | os.PathLike[str]) -> None:
    """Save a figure as PNG and SVG.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
    stem : path
        The path of both files without the suffix.
    """
    for suffix, data in encode_figure(figure).items():
        write_atomically(f"{os.fspath(stem)}.{suffix}", data)


def encode_figure(figure: Figure) -> dict[str, bytes]:
    """Render a figure as "png" and "svg". The same figure gives the same bytes."""
    settings: Any = {"svg.hashsalt": "mtdist", "svg.fonttype": "none"}
    images = {}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for suffix, metadata in (("png", {}), ("svg", {"Date": None})):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=150, metadata=metadata)
            images[suffix] = buffer.getvalue()
            figure.set_layout_engine("none")  # reuse the first layout
    return images


def literal(text: str) -> str:
    """Escape a user's text, so that a label is neither parsed as math nor hidden for a "_"."""
    prefix = "\N{ZERO WIDTH SPACE}" if text.startswith("_") else ""
    return prefix + text.replace("$", r"\$")


def plot_roc(curves: pd.DataFrame, bands: pd.DataFrame, scores: Mapping[str, Any]) -> Figure:
    """Plot each score's empirical curve, pointwise band and binormal curve."""
    figure, (panel,) = new_figure(size=(5.6, 5.4))
    panel.plot([0, 1], [0, 1], color="0.7", linewidth=0.8)
    for name, result in scores.items():
        curve, band = (table[table["score"] == name] for table in (curves, bands))
        fit, label = result["binormal"], f"{literal(name)}: AUC {result['auc']:.3f}"
        label += "" if fit["problem"] else f", Az {fit['az']:.3f}"
        (line,) = panel.plot(np.r_[0, curve["fpf"]], np.r_[0, curve["tpf"]], label=label)
        color = line.get_color()
        panel.fill_between(band["fpf"], band["low"], band["high"], color=color, alpha=0.14, lw=0)
        fpf = ndtr(np.linspace(-5, 5, 300))
        panel.plot(fpf, ndtr(fit["a"] + fit["b"] * ndtri(fpf)), "--", color=color, linewidth=1)
    panel.set(xlabel="False-positive fraction", ylabel="True-positive fraction")
    panel.set(xlim=(-0.01, 1), ylim=(0, 1.01), aspect="equal")
    panel.set_title("Empirical (solid) and binormal (dashed), pointwise 95% bands", fontsize=10)
    panel.legend(loc="lower right", frameon=False)
    return figure


def plot_froc(bands: pd.DataFrame) -> Figure:
    """Plot sensitivity by polyp with pointwise bands: a panel per size, a curve per detector."""
    bands = bands[(bands["by"] == "polyp") & (bands["total"] > 0)]
    sizes = bands.groupby("size", sort=False)
    figure, axes = new_figure(max(len(sizes), 1), size=(4.6, 4.2))
    for panel, (size, members) in zip(axes, sizes, strict=False):
        for name, band in members.groupby("findings", sort=False):
            (line,) = panel.plot(band["rate"], band["value"], label=literal(str(name)))
            color = line.get_color()
            panel.fill_between(
                band["rate"], band["low"], band["high"], color=color, alpha=0.14, lw=0
            )
        title = "All sizes" if size == "all" else size
        panel.set_title(f"{title} (n = {members['total'].iloc[0]:,})", fontsize=10)
    for panel in axes:
        panel.set_xscale("log", base=2)
        panel.set(ylim=(0, 1.01), xlabel="False marks per scan")
        panel.xaxis.set_major_formatter("{x:g}")
    axes[0].set_ylabel("Sensitivity by polyp, with pointwise 95% band")
    if bands["findings"].nunique() > 1:
        axes[0].legend(frameon=False)
    return figure


def plot_patient_roc(curves: pd.DataFrame) -> Figure:
    """Plot the patient-level ROC curves: a panel per size, a curve per detector."""
    sizes = curves.groupby("min_diameter_mm")
    figure, axes = new_figure(max(len(sizes), 1), size=(4.6, 4.4))
    for panel, (size_mm, members) in zip(axes, sizes, strict=False):
        panel.plot([0, 1], [0, 1], color="0.7", linewidth=0.8)
        for name, curve in members.groupby("findings", sort=False):
            panel.plot(np.r_[0, curve["fpf"]], np.r_[0, curve["tpf"]], label=literal(str(name)))
        panel.set_title(f"Patients with a lesion of {size_mm:g} mm or more", fontsize=10)
        if members["findings"].nunique() > 1:
            panel.legend(loc="lower right", frameon=False)
    for panel in axes:
        panel.set(xlabel="1 - specificity", ylabel="Sensitivity", xlim=(-0.01, 1), ylim=(0, 1.01))
    return figure


def histogram_figure(scores: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """Plot normalized histograms of scores by class.

    Parameters
    ----------
    scores : mapping
        For each panel's name, the scores of each class by its name.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, axes = new_figure(len(scores), size=(4.6, 3.6))
    for panel, (name, classes) in zip(axes, scores.items(), strict=True):
        pooled = np.concatenate([*classes.values()])
        # The outermost bins take the outliers, which would squeeze all else into one.
        quantiles = [
            np.quantile(values, [0.005, 0.995]) for values in classes.values() if len(values)
        ]
        span = (np.min(quantiles), np.max(quantiles)) if quantiles else (0, 1)
        edges = np.histogram_bin_edges(pooled, int(np.clip(len(pooled) ** 0.5, 10, 40)), span)
        for color, (label, values) in zip(COLORS, classes.items(), strict=False):
            fractions = np.histogram(values.clip(*span), edges)[0] / max(len(values), 1)
            label = f"{label} ({len(values):,})"
            panel.stairs(fractions, edges, fill=True, color=color, alpha=0.5, label=label)
        panel.set(xlabel=literal(name), ylabel="Fraction of the class")
        panel.legend(frameon=False)
    return figure
