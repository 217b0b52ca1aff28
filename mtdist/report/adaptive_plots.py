"""The case-adaptive experiment, plotted like Figures 3 to 5 of its paper."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mtdist.report.plots import COLORS, literal, new_figure

# Each prior's name in the paper, and its marker.
_STYLES = {
    "uniform": ("Ada-Reg-Uni", "o"),
    "varying": ("Ada-Reg-Var", "s"),
    "hessian": ("equation 5", "D"),
    "retrain": ("Ada-LR", "^"),
    "none": ("Ada-Reg-Non", "v"),
}
_SIZE = (7.4, 4.4)


def plot_experiment(
    runs: pd.DataFrame, data_name: str, test_case_count: int, split_count: int
) -> dict[str, Figure]:
    """Plot the AUC by k, the AUC by alpha, and the time by k.

    Parameters
    ----------
    runs : DataFrame
        The experiment's table of runs.
    data_name : str
        The title of every figure.
    test_case_count, split_count : int

    Returns
    -------
    dict of str to Figure
    """
    figures = {}
    by_k, by_alpha, baselines = (runs[runs["sweep"] == name] for name in ("k", "alpha", "none"))
    if split_count > 1:
        area, band = "split_auc_mean", ["split_auc_p10", "split_auc_p90"]
        area_label = f"Mean test AUC of {split_count} splits"
        band_label = "bands: 10th to 90th percentile of the splits"
    else:
        area, band = "auc", ["auc_low", "auc_high"]
        area_label, band_label = f"AUC on {test_case_count:,} test cases", "bands: 95% intervals"

    figures["auc_by_k"], (panel,) = new_figure(size=_SIZE)
    _plot_priors(panel, by_k, by_k[area], band)
    _plot_baselines(panel, baselines["method"], baselines[area])
    panel.set_ylabel(area_label)
    panel.set_title(f"AUC by k; {band_label}", fontsize="medium")

    figures["auc_by_alpha"], (panel,) = new_figure(size=_SIZE)
    k, alphas = by_alpha["k"].iloc[0], by_alpha["alpha"]
    panel.plot(alphas, by_alpha[area], marker="o", label=_format_label("uniform"))
    panel.fill_between(alphas, *by_alpha[band].to_numpy().T, alpha=0.14, lw=0)
    _plot_baselines(panel, baselines["method"], baselines[area])
    for value in by_k.loc[(by_k["method"] == "none") & (by_k["k"] == k), area]:
        panel.axhline(value, color=COLORS[4], linewidth=1.2, label=_format_label("none"))
    panel.set(xscale="log", xlabel="Strength of the prior, alpha", ylabel=area_label)
    panel.set_title(f"AUC at k = {k}; {band_label}", fontsize="medium")

    figures["time_by_k"], (panel,) = new_figure(size=_SIZE)
    _plot_priors(panel, by_k, 1000 * by_k["seconds"])
    _plot_baselines(panel, baselines["method"][:1], 1000 * baselines["seconds"][:1])
    panel.set(yscale="log", ylabel="Milliseconds on one core, after retrieval")
    panel.set_title(f"Time to classify {test_case_count:,} test cases", fontsize="medium")

    for figure in figures.values():
        figure.suptitle(literal(data_name))
        figure.legend(loc="outside right center", frameon=False)
    return figures


def _format_label(prior: str) -> str:
    return f"{prior} ({_STYLES[prior][0]})"


def _plot_priors(
    panel: Axes, runs: pd.DataFrame, values: pd.Series, band: list[str] | None = None
) -> None:
    for color, (prior, (_, marker)) in zip(COLORS, _STYLES.items(), strict=False):
        if (is_prior := runs["method"] == prior).any():
            ks = runs.loc[is_prior, "k"].astype(int)
            panel.plot(
                ks, values[is_prior], color=color, marker=marker, ms=4, label=_format_label(prior)
            )
            if band:
                low, high = runs.loc[is_prior, band].to_numpy().T
                panel.fill_between(ks, low, high, color=color, alpha=0.08, lw=0)
    ks = sorted(set(runs["k"]))
    panel.set(xscale="log", xlabel="Cases retrieved, k")
    panel.set_xticks(ks, map(str, ks))
    panel.tick_params("x", which="minor", bottom=False, labelbottom=False)


def _plot_baselines(panel: Axes, names: pd.Series, values: pd.Series) -> None:
    for name, value, dashes in zip(names, values, ("--", ":"), strict=False):
        panel.axhline(value, color="0.25", linestyle=dashes, linewidth=1.2, label=name)
