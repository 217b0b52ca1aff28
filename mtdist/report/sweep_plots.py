"""Plots of a sweep's results."""

import textwrap

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from mtdist.report.plots import COLORS, literal, new_figure

MAX_ROWS = 40
MEASURES = {
    "auc": "Held-out AUC",
    "false_positives_removed": "False positives removed with no polyp lost",
}


def rank_grid_points(sweep: xr.Dataset) -> xr.Dataset:
    """Select each point's best `sigma_w`, and sort by AUC, then by false positives removed.

    Parameters
    ----------
    sweep : xarray.Dataset
        The result of `mtdist.sweep`.

    Returns
    -------
    xarray.Dataset
    """
    ranking = (sweep["auc"] + 1e-9 * sweep["false_positives_removed"]).fillna(-1)
    best = sweep.isel(sigma_w=ranking.argmax("sigma_w"))
    return best.isel(point=np.argsort(-ranking.max("sigma_w").to_numpy(), kind="stable"))


def plot_grid_points(sweep: xr.Dataset) -> Figure:
    """Plot the areas and the fit time of the best points.

    Parameters
    ----------
    sweep : xarray.Dataset
        The result of `mtdist.sweep`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    best = rank_grid_points(sweep).isel(point=slice(MAX_ROWS))
    rows = np.arange(best.sizes["point"])
    figure, axes = new_figure(3, size=(4.6, 1.4 + 0.25 * len(rows)))
    columns = {label: best[name] for name, label in MEASURES.items()}
    columns["Seconds per fit"] = best["fit_seconds"].mean("fold")
    for panel, (label, values) in zip(axes, columns.items(), strict=True):
        panel.plot(values, rows, "o")
        panel.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5), yticks=rows, yticklabels=[])
    names = zip(_format_point_names(best), best["sigma_w"].to_numpy(), strict=True)
    axes[0].set_yticklabels([f"{name}, σw {width:g}" for name, width in names], fontsize=9)
    axes[2].set_xlim(left=0)
    figure.suptitle(f"The best {len(rows)} of {sweep.sizes['point']} points, each at its best σw")
    return figure


def plot_scoring_widths(sweep: xr.Dataset) -> Figure:
    """Plot the best points' areas against `sigma_w`.

    Parameters
    ----------
    sweep : xarray.Dataset
        The result of `mtdist.sweep`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    best = sweep.sel(point=rank_grid_points(sweep)["point"].to_numpy()[: len(COLORS)])
    figure, axes = new_figure(2)
    for panel, (name, label) in zip(axes, MEASURES.items(), strict=True):
        lines = panel.plot(best["sigma_w"], best[name].T, "o-", markersize=3)
        panel.set(xlabel="σw (voxels)", ylabel=label)
    figure.legend(
        lines, _format_point_names(best), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _format_point_names(sweep: xr.Dataset) -> list[str]:
    return [literal(textwrap.shorten(name, 60)) for name in sweep["point"].to_numpy()]
